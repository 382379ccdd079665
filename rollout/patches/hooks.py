"""Every hook into SGLang, with its reason.

They are applied only in the processes of Lockstep's own engine, so stock SGLang in the same environment is untouched.
SGLang merely logs a hook that fails, so each is checked, and the scheduler reports which classes are live.
"""

import json
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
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
from lockstep.rl.memory import freeze_garbage_collector, leave_spare_memory, peak_memory, reuse_freed_memory
from lockstep.rollout.draw import ExactSampler
from lockstep.rollout.model import ServedModel
from lockstep.rollout.patches.batch_reader import BatchReader
from lockstep.rollout.patches.outbox import Outbox
from lockstep.rollout.patches.scheduler_processes import SpareProcesses
from lockstep.rollout.speculation import worker as spec_worker

type Hooks = dict[str, Callable[..., Any]]
LIVE_CLASSES = [ServedModel.__name__, BatchReader.__name__, ExactSampler.__name__]


def scheduler_hooks(spec: ModelSpec, mailbox: np.ndarray, speculates: bool) -> Hooks:
    def load_model(*, device_config: Any, **_: Any) -> ServedModel:
        return ServedModel(spec, torch.device(device_config.device_type), speculates).eval()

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


def speculation_hooks() -> tuple[Hooks, Hooks]:
    """Those that come before SGLang's functions, and those that replace them."""

    def setting(**values: Any) -> Callable[..., Any]:
        return lambda *args, **options: (args, options | values)

    before = {
        # SGLang would keep, and plan memory for, a recurrent state for every draft. We go over the accepted rows again.
        "mem_cache.memory_pool.HybridReqToTokenPool.__init__": setting(speculative_num_draft_tokens=None),
        "mem_cache.kv_cache_configurator.KVCacheConfigurator.__init__": setting(
            spec_algorithm=SpeculativeAlgorithm.NONE
        ),
        # In a chain the accepted keys and values are in place already, so the kernel that moves them is not needed.
        "mem_cache.memory_pool.MHATokenToKVPool.__init__": setting(enable_kv_cache_copy=False),
    }
    # It assumes that a draft has a model runner of its own, to hand its cache to other machines.
    return before, {"mem_cache.kv_cache_builder.get_draft_kv_pool": lambda **_: None}


def apply(hooks: Hooks, kind: HookType = HookType.REPLACE) -> None:
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, kind)
    HookRegistry.apply_hooks()
    if failed := [target for target in hooks if f"sglang.srt.{target}" not in HookRegistry._patched]:
        raise RunError(f"This SGLang has no {failed[0]} to hook. Lockstep needs sglang==0.5.17.")


def run_on_cpu() -> None:
    """Lets a CPU run what a GPU does: seeds, the overlap scheduler and the prefix cache for recurrent state."""
    server_args.add_deterministic_attention_backend_choices(["torch_native"])
    server_args.add_radix_supported_deterministic_attention_backend_choices(["torch_native"])
    # This check assumes that SGLang's own GPU kernels write the snapshots.
    apply({"server_args.ServerArgs._validate_mamba_extra_buffer": lambda *_: None})


def _ignore_pinning() -> None:
    """Some indices are put in pinned memory, or tied to a stream, whatever the device. Both need an NVIDIA driver."""
    create = torch.tensor
    torch.tensor = lambda *args, pin_memory=False, **options: create(*args, **options)  # type: ignore[assignment]
    torch.Tensor.pin_memory = lambda self, *_: self  # type: ignore[assignment, method-assign]
    torch.Tensor.record_stream = lambda *_: None  # type: ignore[assignment, method-assign]


def _reserve_slots(requests: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _: int) -> None:
    """SGLang does this for a speculative step with a Triton kernel."""
    for request, start, end, own in zip(requests, starts, ends, slots.split((ends - starts).tolist()), strict=True):
        table[request, start:end] = own


def _over_gloo(*args: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Ranks would set up NCCL whatever their device."""
    return args, options | {"use_pynccl": False, "use_custom_allreduce": False}


def _load_adapter(mailbox: np.ndarray, worker: Any, request: Any) -> tuple[bool, str]:
    """Every rank reads the same mailbox, so all refuse it or none does."""
    model = worker.model_runner.model
    shapes = dict[str, tuple[int, ...]]()
    start = 0
    for described, size, checksum in json.loads(*request.serialized_named_tensors):
        own = {name: tuple(shape) for name, shape in described.items()}
        if FlatTensors(own, torch.bfloat16, mailbox[start : start + size]).checksum() != checksum:
            return False, "it was damaged on the way"
        shapes = shapes | own
        start = start + size
    model.adapter.load(FlatTensors(shapes, torch.bfloat16, mailbox))
    leave_spare_memory(model.device)
    return True, str(peak_memory(model.device))


def _report(info: dict[str, Any], scheduler: Any) -> dict[str, Any]:
    runner = scheduler.tp_worker.model_runner
    worker = scheduler.model_worker
    has_graphs = getattr(runner.decode_cuda_graph_runner, "max_bs", None) and runner.attn_backend.graph_tables
    speculates = isinstance(worker, spec_worker.SpecWorker)
    return info | {
        "live_classes": [type(part).__name__ for part in (runner.model, runner.attn_backend, runner.sampler)],
        "features": {
            "cuda_graphs": worker.graphs.are_recorded if speculates else bool(has_graphs),
            **({"speculation": True} if speculates else {}),
            "overlap_scheduler": bool(scheduler.enable_overlap),
            "chunked_prefill": bool(scheduler.chunked_prefill_size),
            "prefix_cache": not scheduler.tree_cache.disable,
        },
    }


def _run_scheduler(spec: ModelSpec, mailbox: np.ndarray, arguments: Any, *others: Any) -> None:
    """The scheduler's process."""
    if arguments.device == "cpu":
        _ignore_pinning()
        reuse_freed_memory()
        apply({"distributed.parallel_state.GroupCoordinator.__init__": _over_gloo}, HookType.BEFORE)
        apply({"mem_cache.allocation.assign_req_to_token_pool_func": _reserve_slots})
    if speculates := arguments.speculative_algorithm is not None:
        spec_worker.register()
        for hooks, kind in zip(speculation_hooks(), (HookType.BEFORE, HookType.REPLACE), strict=True):
            apply(hooks, kind)
    apply(scheduler_hooks(spec, mailbox, speculates))
    # A flush would also free torch's cached memory, which is slow and which the next prefill needs again.
    apply({"managers.scheduler.Scheduler.flush_cache": lambda flush, self, **_: flush(self, False)}, HookType.AROUND)
    apply({"managers.scheduler.Scheduler.get_init_info": _report}, HookType.AFTER)
    apply({"managers.scheduler.Scheduler.run_event_loop": lambda _: freeze_garbage_collector()}, HookType.BEFORE)
    run_scheduler_process(arguments, *others)


class HookedEngine(Engine):
    def __init__(self, spec: ModelSpec, schedulers: SpareProcesses, **arguments: Any) -> None:
        if arguments["device"] == "cpu":
            run_on_cpu()
        spec_worker.register()
        self.run_scheduler_process_func = partial(_run_scheduler, spec)
        self.mailbox = schedulers.mailbox
        stock = engine.mp
        engine.mp = schedulers
        try:
            super().__init__(**arguments)
        finally:
            engine.mp = stock
        self.report = (reports := self._scheduler_init_result.scheduler_infos)[0]
        if stock_ones := [live for report in reports if (live := report.get("live_classes")) != LIVE_CLASSES]:
            self.shutdown()
            raise RunError(f"SGLang is running {stock_ones[0]}, not Lockstep's {LIVE_CLASSES}.")
        self.outbox = Outbox(self.tokenizer_manager._dispatch_to_scheduler)
        self.tokenizer_manager._dispatch_to_scheduler = self.outbox.post

    def post_adapter(self, adapter: AdapterUpdate) -> UpdateWeightsFromTensorReqInput:
        """The request that makes the schedulers load it."""
        header = []
        start = 0
        for bucket, checksum in zip(adapter.buckets, adapter.checksums, strict=True):
            bucket.copy_to(self.mailbox[start : start + len(bucket.data)])
            header.append((bucket.shapes, len(bucket.data), checksum))
            start += len(bucket.data)
        return UpdateWeightsFromTensorReqInput(
            serialized_named_tensors=[json.dumps(header).encode()], flush_cache=False
        )

    @classmethod
    def _launch_detokenizer_subprocesses(cls, **_: Any) -> tuple[list[Any], list[str]]:
        """Only token ids come back, so this process would spend a gigabyte on nothing."""
        return [], []
