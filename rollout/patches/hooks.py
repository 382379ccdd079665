"""Every hook into SGLang, with its reason.

They are applied only in the processes of Lockstep's own engine, so stock SGLang in the same environment is untouched.
SGLang merely logs a hook that fails, so each is checked, and the scheduler reports which classes are live.
"""

import json
import logging
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from sglang.srt import server_args
from sglang.srt.entrypoints import engine
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.io_struct import UpdateWeightsFromTensorReqInput
from sglang.srt.managers.scheduler import run_scheduler_process
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from torch import Tensor

from lockstep.rl.errors import RunError
from lockstep.rl.flat_tensors import AdapterUpdate, FlatTensors
from lockstep.rl.formats.weights import ModelSpec
from lockstep.rl.memory.plans import SamplerPlan
from lockstep.rl.memory.usage import limit_allocator, peak_memory, reuse_freed_memory
from lockstep.rollout.caches import CacheMemory
from lockstep.rollout.draw import ExactSampler
from lockstep.rollout.model import ServedModel
from lockstep.rollout.patches.batch_reader import BatchReader
from lockstep.rollout.patches.images import ImageReceiver
from lockstep.rollout.patches.memory_hooks import Hooks, memory_hooks
from lockstep.rollout.patches.outbox import Outbox
from lockstep.rollout.patches.scheduler_processes import Mailbox, SpareProcesses
from lockstep.rollout.patches.stop_strings import StopStrings
from lockstep.rollout.patches.streaming import TokenReceiver, TokenSender
from lockstep.rollout.speculation import worker as spec_worker

LIVE_CLASSES = [ServedModel.__name__, BatchReader.__name__, ExactSampler.__name__]


def scheduler_hooks(spec: ModelSpec, caches: CacheMemory, mailbox: Mailbox, speculates: bool) -> Hooks:
    """The replacements of SGLang's functions that every scheduler needs, by their path under `sglang.srt`."""

    def load_model(**_: Any) -> ServedModel:
        limit_allocator(caches.device, caches.limit)  # SGLang has chosen this rank's GPU by now
        return ServedModel(spec, caches.device, speculates, caches).eval()

    return {
        # Our model reads the checkpoint itself. This also spares importing SGLang's two hundred model files.
        "model_loader.utils.get_model_architecture": lambda config: (ServedModel, config.hf_config.architectures[0]),
        "model_loader.loader.get_model_loader": lambda **_: SimpleNamespace(load_model=load_model),
        # Our kernels use SGLang's pools directly, so none of its attention or linear-attention backends is built.
        "model_executor.model_runner_components.attention_backend_setup._build_backend_from_str": (
            lambda *, model_runner, **_: BatchReader(model_runner, model_runner.model.geometry)
        ),
        # Deterministic mode forces the stock sampler whatever backend is registered.
        "layers.sampler.create_sampler": lambda backend=None: ExactSampler(),
        # Deterministic mode is on for its seeds. Its replacements of torch's ops are not needed and fail on a CPU.
        "model_executor.model_runner.ModelRunner.maybe_enable_batch_invariant_mode": lambda self: None,
        # After a retraction SGLang would score the decoded tokens again by prefill, only to throw the scores away.
        "managers.schedule_batch.compute_extend_logprob_start_len": lambda *, extend_len, **_: extend_len,
        # On a GPU SGLang builds this one with nvcc at the first decode, and Lockstep needs no CUDA toolkit.
        "model_executor.forward_batch_info.clamp_position": lambda lengths: (lengths - 1).clamp(min=0).long(),
        # The stock update unpickles its tensors, dies on a bad one, and cannot confirm what arrived.
        "managers.tp_worker.TpModelWorker.update_weights_from_tensor": partial(_load_adapter, mailbox),
    }


def apply(hooks: Hooks, kind: HookType = HookType.REPLACE) -> None:
    """Apply hooks of one kind, and raise if SGLang lacks one of their targets."""
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, kind)
    HookRegistry.apply_hooks()
    for target in hooks:
        if f"sglang.srt.{target}" not in HookRegistry._patched:
            raise RunError(f"This SGLang has no {target} to hook. Lockstep needs sglang==0.5.17.")


def _override(**values: Any) -> Callable[..., Any]:
    """Make a hook that runs before a function and sets some of its keyword arguments."""
    return lambda *args, **options: (args, options | values)


def _hook_speculation() -> None:
    spec_worker.register()
    overrides = {
        # SGLang would keep, and plan memory for, a recurrent state for every draft. We go over the accepted rows again.
        "mem_cache.memory_pool.HybridReqToTokenPool.__init__": _override(speculative_num_draft_tokens=None),
        "mem_cache.kv_cache_configurator.KVCacheConfigurator.__init__": _override(
            spec_algorithm=SpeculativeAlgorithm.NONE
        ),
        # In a chain the accepted keys and values are in place already, so the kernel that moves them is not needed.
        "mem_cache.memory_pool.MHATokenToKVPool.__init__": _override(enable_kv_cache_copy=False),
    }
    apply(overrides, HookType.BEFORE)
    # This function assumes that a draft has a model runner of its own, to hand its cache to other machines.
    apply({"mem_cache.kv_cache_builder.get_draft_kv_pool": lambda **_: None})


def _hook_cpu_scheduler() -> None:
    _ignore_pinning()
    reuse_freed_memory()
    # Ranks would set up NCCL whatever their device.
    over_gloo = _override(use_pynccl=False, use_custom_allreduce=False)
    apply({"distributed.parallel_state.GroupCoordinator.__init__": over_gloo}, HookType.BEFORE)
    apply({"mem_cache.allocation.assign_req_to_token_pool_func": _reserve_slots})


def _hook_arguments(device: str) -> None:
    # Our prefix cache needs none of SGLang's extra states to work with the overlap scheduler.
    apply({"server_args.ServerArgs._validate_mamba_no_buffer": lambda *_: None})
    if device == "cpu":  # let it have seeds and the prefix cache together, as a GPU does
        server_args.add_deterministic_attention_backend_choices(["torch_native"])
        server_args.add_radix_supported_deterministic_attention_backend_choices(["torch_native"])


def _ignore_pinning() -> None:
    """Make pinning and `record_stream` do nothing. SGLang uses both on any device, and they need an NVIDIA driver."""
    create = torch.tensor
    torch.tensor = lambda *args, pin_memory=False, **options: create(*args, **options)  # type: ignore[assignment]
    torch.Tensor.pin_memory = lambda self, *_: self  # type: ignore[assignment, method-assign]
    torch.Tensor.record_stream = lambda *_: None  # type: ignore[assignment, method-assign]


def _reserve_slots(requests: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _: int) -> None:
    """Write a speculative step's slots into the page table. SGLang does this with a Triton kernel."""
    slots_by_request = slots.split((ends - starts).tolist())
    for request, start, end, request_slots in zip(requests, starts, ends, slots_by_request, strict=True):
        table[request, start:end] = request_slots


def _load_adapter(mailbox: Mailbox, worker: Any, request: Any) -> tuple[bool, str]:
    """Load the adapter that `post_adapter` left in the mailbox. Return success, and the peak memory or the problem.

    Every rank reads the same mailbox, so all refuse the adapter or none does.
    """
    model = worker.model_runner.model
    (header,) = request.serialized_named_tensors
    shapes: dict[str, tuple[int, ...]] = {}
    start = 0
    for listed_shapes, num_bytes, checksum in json.loads(header):
        bucket_shapes = {name: tuple(shape) for name, shape in listed_shapes.items()}
        bucket = FlatTensors(bucket_shapes, torch.bfloat16, mailbox.adapter[start : start + num_bytes])
        if bucket.checksum() != checksum:
            return False, "it was damaged on the way"
        shapes |= bucket_shapes
        start += num_bytes
    model.adapter.load(FlatTensors(shapes, torch.bfloat16, mailbox.adapter))
    return True, str(peak_memory(model.device, model.shared_bytes + model.caches.num_bytes))


def _count_batch(mailbox: Mailbox, _scheduler: Any, batch: Any, *_: Any) -> None:
    if batch.forward_mode.is_decode() and len(batch.reqs) > mailbox.peak_batch.value:
        mailbox.peak_batch.value = len(batch.reqs)


def _report(info: dict[str, Any], scheduler: Any) -> dict[str, Any]:
    """Add the classes and the features that are live to the scheduler's report of its start."""
    runner = scheduler.tp_worker.model_runner
    worker = scheduler.model_worker
    if isinstance(worker, spec_worker.SpecWorker):
        features = {"cuda_graphs": worker.graphs.are_recorded, "speculation": True}
    else:
        max_graph_size = getattr(runner.decode_cuda_graph_runner, "max_bs", None)
        features = {"cuda_graphs": bool(max_graph_size and runner.attn_backend.graph_tables)}
    features["overlap_scheduler"] = bool(scheduler.enable_overlap)
    features["chunked_prefill"] = bool(scheduler.chunked_prefill_size)
    features["prefix_cache"] = not scheduler.tree_cache.disable
    live_classes = [type(part).__name__ for part in (runner.model, runner.attn_backend, runner.sampler)]
    return info | {"live_classes": live_classes, "features": features}


def _flush_prefixes_only(flush_cache: Callable[..., Any], scheduler: Any, **_: Any) -> Any:
    """Flush the prefix cache, but keep torch's cached memory: freeing it is slow, and the next prefill needs it."""
    return flush_cache(scheduler, empty_cache=False)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """SGLang logs an error for the last output of each request that was cancelled, as any is whose client has gone."""
    return "but the state was deleted" not in str(record.msg)


def _run_scheduler(spec: ModelSpec, plan: SamplerPlan, mailbox: Mailbox, arguments: Any, *other_args: Any) -> None:
    """Apply the hooks and run SGLang's scheduler. This is the main function of a scheduler's process."""
    speculates = arguments.speculative_algorithm is not None
    if arguments.device == "cpu":
        _hook_cpu_scheduler()
    if speculates:
        _hook_speculation()
    caches = CacheMemory(torch.device(arguments.device), plan.limit)
    apply(scheduler_hooks(spec, caches, mailbox, speculates))
    for kind, hooks in memory_hooks(plan, caches, mailbox, speculates).items():
        apply(hooks, kind)
    apply({"managers.scheduler.Scheduler.flush_cache": _flush_prefixes_only}, HookType.AROUND)
    stop_strings = StopStrings(spec.folder)
    apply({"managers.schedule_batch.Req.update_finish_state": stop_strings.update_finish_state}, HookType.AROUND)
    apply({"managers.schedule_batch.Req.__init__": ImageReceiver().init_request}, HookType.AROUND)
    stream_output = "managers.scheduler_components.output_streamer.SchedulerOutputStreamer.stream_output"
    apply({stream_output: TokenSender(mailbox).stream_output}, HookType.AFTER)
    apply({"managers.scheduler.Scheduler.get_init_info": _report}, HookType.AFTER)
    apply({"managers.scheduler.Scheduler.run_batch": partial(_count_batch, mailbox)}, HookType.BEFORE)
    run_scheduler_process(arguments, *other_args)


class HookedEngine(Engine):
    """SGLang's engine, with schedulers that run Lockstep's model and sampler."""

    def __init__(self, spec: ModelSpec, plan: SamplerPlan, schedulers: SpareProcesses, **arguments: Any) -> None:
        _hook_arguments(arguments["device"])
        spec_worker.register()
        self.run_scheduler_process_func = partial(_run_scheduler, spec, plan)
        self.mailbox = schedulers.mailbox
        with mock.patch.object(engine, "mp", schedulers):
            super().__init__(**arguments)
        reports = self._scheduler_init_result.scheduler_infos
        self.report = reports[0]
        for report in reports:
            live_classes = report.get("live_classes")
            if live_classes != LIVE_CLASSES:
                self.shutdown()
                raise RunError(f"SGLang is running {live_classes}, not Lockstep's {LIVE_CLASSES}.")
        self.outbox = Outbox(self.tokenizer_manager._dispatch_to_scheduler)
        self.tokenizer_manager._dispatch_to_scheduler = self.outbox.post
        self.token_receiver = TokenReceiver(self.tokenizer_manager, self.mailbox)
        logging.getLogger(type(self.tokenizer_manager).__module__).addFilter(_is_worth_logging)

    def post_adapter(self, adapter: AdapterUpdate) -> UpdateWeightsFromTensorReqInput:
        """Copy an adapter into the mailbox, and return the request that makes the schedulers load it."""
        buckets = []
        start = 0
        for bucket, checksum in zip(adapter.buckets, adapter.checksums, strict=True):
            num_bytes = len(bucket.data)
            bucket.copy_to(self.mailbox.adapter[start : start + num_bytes])
            buckets.append((bucket.shapes, num_bytes, checksum))
            start += num_bytes
        header = json.dumps(buckets).encode()
        return UpdateWeightsFromTensorReqInput(serialized_named_tensors=[header], flush_cache=False)

    @classmethod
    def _launch_detokenizer_subprocesses(cls, **_: Any) -> tuple[list[Any], list[str]]:
        """Start no detokenizer. Only token ids come back, so it would spend a gigabyte on nothing."""
        return [], []
