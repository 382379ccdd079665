"""An SGLang engine that serves the policy."""

import asyncio
import json
import os
import tempfile
import time
import uuid
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sglang.srt.managers.io_struct import ReleaseMemoryOccupationReqInput, ResumeMemoryOccupationReqInput

from lockstep.rl.config import RolloutConfig
from lockstep.rl.encoding.inputs import Spans
from lockstep.rl.errors import RunError, SyncError, WorkerLost
from lockstep.rl.flat_tensors import AdapterUpdate
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.weights import ModelSpec
from lockstep.rl.memory.plans import OutOfMemory, SamplerPlan
from lockstep.rl.model.sharding import rank_geometry
from lockstep.rl.protocols import Completion, FinishReason, OnTokens, Request, SamplerUsage
from lockstep.rl.vision.layout import find_spans
from lockstep.rl.vision.records import encoded_only
from lockstep.rollout import server_args
from lockstep.rollout.patches.hooks import HookedEngine
from lockstep.rollout.patches.images import IMAGES, ImageNumbers
from lockstep.rollout.patches.prefix_cache import SHARED_PROMPT
from lockstep.rollout.patches.scheduler_processes import SpareProcesses
from lockstep.rollout.patches.stop_strings import custom_params
from lockstep.rollout.sizing import ADMITTED_BATCHES, SamplerSizing

SYNC_TIMEOUT = 120.0
MIN_SHARED_PROMPT = 16  # tokens; below this, one more request costs more than it saves
POLL_SECONDS = 0.5


@dataclass
class _SharedPrompt:
    num_requests: int = 0  # that have not ended
    prefill: asyncio.Task[Any] | None = None


class SglangSampler:
    """One replica of the sampler. It needs a process of its own: when the engine fails, SGLang kills that too.

    Its coroutines run on `loop`, which is the one that it was built in, if any was running.
    """

    def __init__(
        self,
        spec: ModelSpec,
        config: RolloutConfig,
        plan: SamplerPlan,
        timeout: float,
        device: torch.device,
        schedulers: SpareProcesses,
    ) -> None:
        checkpoint = Checkpoint(spec.folder)
        geometry = checkpoint.geometry
        speculates = config.speculate > 0
        if speculates:
            checkpoint.require_mtp("--rollout.speculate")
        assert speculates or not spec.adapter.mtp.modules
        self.plan = plan
        self._sizing = SamplerSizing(rank_geometry(geometry, config.tp, 1), config, plan.context)
        self._mailbox = schedulers.mailbox
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None

        self.scratch = tempfile.TemporaryDirectory(prefix="lockstep-")
        cache_config = server_args.cache_config(geometry, plan.context)
        Path(self.scratch.name, "config.json").write_text(json.dumps(cache_config))
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{self.scratch.name}/store"  # TCP would listen
        arguments = server_args.engine_arguments(geometry, config, plan, capability, timeout)
        try:
            self.engine = HookedEngine(spec, plan, schedulers, model_path=self.scratch.name, **arguments)
        except Exception:
            self._check_memory()
            raise
        assert self.engine.report["max_total_num_tokens"] == plan.num_tokens

        self.loop: asyncio.AbstractEventLoop = self.engine.loop
        self.adapter = spec.adapter
        self.stall_timeout = config.stall_timeout
        self.weight_version = -1
        self._usage = SamplerUsage()
        self._has_caches = not plan.takes_turns
        self._acquiring: asyncio.Task[None] | None = None
        self._busy_since = 0.0
        self._admission = asyncio.Semaphore(ADMITTED_BATCHES * plan.max_batch)
        self._prompts: dict[bytes, _SharedPrompt] = {}  # of the requests that have not ended
        self._image_numbers = ImageNumbers(geometry.vocab_size)

    async def sample(self, request: Request, on_tokens: OnTokens | None = None) -> Completion:
        """Draw one completion. It is admitted as soon as any other request ends, whatever their groups."""
        assert self.weight_version >= 0, "no adapter has been loaded"
        assert 0 < len(request.prompt_tokens) <= self.plan.context - request.params.max_new_tokens
        assert 0 <= request.num_response_tokens <= len(request.prompt_tokens)
        spans = find_spans(request.prompt_tokens, encoded_only(request.images)) if request.images else []
        if spans:
            request = replace(request, prompt_tokens=self._image_numbers.renumbered(request.prompt_tokens, spans))
        if not self._prompts:
            self._busy_since = time.time()
        key = request.prompt_tokens.tobytes()
        shared = self._prompts.setdefault(key, _SharedPrompt())
        shared.num_requests += 1
        try:
            await asyncio.sleep(0)  # the requests that arrived with this one count themselves too
            await self._acquire_caches()
            async with self._admission:
                await self._prefill_once(request.prompt_tokens, spans, shared)
                if on_tokens is None:
                    return await self._generate(request, spans)
                with self.engine.token_receiver.streaming(on_tokens) as request_id:
                    return await self._generate(request, spans, request_id)
        finally:
            shared.num_requests -= 1
            if not shared.num_requests:
                del self._prompts[key]
                if shared.prefill:
                    shared.prefill.cancel()

    async def load_adapter(self, adapter: AdapterUpdate) -> None:
        assert not self._prompts, "a request is running, and could refill the cache between the flush and the copy"
        manager = self.engine.tokenizer_manager
        refusal = f"The sampler refused adapter version {adapter.version} and kept the old one"
        if problem := self.adapter.mismatch(adapter.shapes):
            raise SyncError(f"{refusal}: {problem}.")
        await self._drop_prefixes()
        request = self.engine.post_adapter(adapter)
        is_loaded, message = await self._in_time(manager.update_weights_from_tensor(request), "loading the adapter")
        if not is_loaded:
            raise SyncError(f"{refusal}: {message}.")
        self.weight_version = adapter.version
        self._usage = SamplerUsage(int(message), self._mailbox.peak_batch.value)
        self._mailbox.peak_batch.value = 0

    async def release_memory(self) -> None:
        assert not self._prompts, "a request is running"
        if self._acquiring:
            await asyncio.shield(self._acquiring)
        if self._has_caches:
            await self._drop_prefixes()
            releasing = self.engine.tokenizer_manager.release_memory_occupation(ReleaseMemoryOccupationReqInput())
            await self._in_time(releasing, "releasing its caches")
            self._has_caches = False

    def check_progress(self) -> None:
        """Raise if the engine has stalled. A working one reports every few dozen tokens of each response."""
        self._check_memory()
        last_sign_of_life = max(self._busy_since, self.engine.tokenizer_manager.last_receive_tstamp)
        if self._prompts and time.time() - last_sign_of_life > self.stall_timeout:
            raise WorkerLost(f"SGLang has drawn nothing for {self.stall_timeout:g} s, the --rollout.stall-timeout.")

    def usage(self) -> SamplerUsage:
        return self._usage

    def features(self) -> dict[str, bool]:
        """Return which of SGLang's optimizations are running."""
        return self.engine.report["features"]

    def close(self) -> None:
        self.engine.shutdown()
        self.scratch.cleanup()

    async def _acquire_caches(self) -> None:
        """Take the caches' memory back. All requests wait for one task, which outlasts any that are cancelled."""

        async def acquire() -> None:
            acquiring = self.engine.tokenizer_manager.resume_memory_occupation(ResumeMemoryOccupationReqInput())
            await self._in_time(acquiring, "taking its caches back")
            self._has_caches = True
            self._acquiring = None

        if not self._has_caches:
            self._acquiring = self._acquiring or asyncio.create_task(acquire())
            await asyncio.shield(self._acquiring)

    async def _drop_prefixes(self) -> None:
        """This also waits for the scheduler to drop the requests that were cancelled."""
        flushing = self.engine.tokenizer_manager.flush_cache(SYNC_TIMEOUT / 2)
        flushed = await self._in_time(flushing, "dropping cached prefixes")
        if not flushed.success:
            raise SyncError(f"The sampler could not drop its cached prefixes: {flushed.message}")

    async def _in_time[T](self, pending: Awaitable[T], activity: str) -> T:
        task = asyncio.ensure_future(pending)
        deadline = time.monotonic() + SYNC_TIMEOUT
        try:
            while not task.done():
                self._check_memory()
                if time.monotonic() > deadline:
                    raise WorkerLost(f"SGLang did not finish {activity} in {SYNC_TIMEOUT:g} s.")
                await asyncio.wait([task], timeout=POLL_SECONDS)
            return task.result()
        finally:
            task.cancel()

    def _check_memory(self) -> None:
        """Raise if a scheduler has run out of memory."""
        if not self._mailbox.out_of_memory.value:
            return
        smaller = self._sizing.shrunk(self.plan)
        if smaller is None:
            raise RunError(
                "The sampler ran out of memory with one request at a time. "
                "See whether another program has taken some of the GPU, or lower --max-new-tokens."
            )
        message = f"The sampler ran out of memory with {self.plan.max_batch} requests, and goes on with smaller caches."
        raise OutOfMemory(message, smaller)

    async def _prefill_once(self, prompt: np.ndarray, spans: Spans, shared: _SharedPrompt) -> None:
        """Put a prompt that several requests have in the prefix cache. Arriving together, each would prefill it."""
        if shared.prefill is None and shared.num_requests > 1 and len(prompt) >= MIN_SHARED_PROMPT:
            prefix = prompt[:-1].tolist()  # each request needs the last token for its logits
            params = {"max_new_tokens": 1, "custom_params": {IMAGES: spans} if spans else None}
            generating = self.engine.async_generate(
                input_ids=prefix, sampling_params=params, rid=SHARED_PROMPT + uuid.uuid4().hex
            )
            shared.prefill = asyncio.create_task(generating)
        if shared.prefill:
            await asyncio.shield(shared.prefill)

    async def _generate(self, request: Request, spans: Spans, request_id: str | None = None) -> Completion:
        params = request.params
        custom = custom_params(request) | ({IMAGES: spans} if spans else {})
        sampling_params = {
            "max_new_tokens": params.max_new_tokens,
            "stop_token_ids": list(params.stop_tokens),
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": params.top_k or -1,
            "sampling_seed": request.seed,
            "custom_params": custom or None,
        }
        output = await self.engine.async_generate(
            input_ids=request.prompt_tokens.tolist(),
            sampling_params=sampling_params,
            return_logprob=True,
            rid=request_id,
        )
        info = output["meta_info"]
        if info["finish_reason"]["type"] not in ("stop", "length"):
            raise RunError(f"SGLang gave up on a request: {info['finish_reason']}")
        logprobs, tokens, _ = zip(*info["output_token_logprobs"], strict=True)
        # Where one step's tokens reach the length limit, SGLang overlooks a stop token among them.
        length = next((count for count, token in enumerate(tokens, 1) if token in params.stop_tokens), len(tokens))
        reason: FinishReason = "length"
        if tokens[length - 1] in params.stop_tokens:
            reason = "stop_token"
        elif info["finish_reason"].get("matched") in params.stop:
            reason = "stop_string"
        return Completion(
            tokens=np.array(tokens[:length], np.int64),
            logprobs=np.array(logprobs[:length], np.float32),
            weight_version=self.weight_version,
            num_cached_tokens=info["cached_tokens"],
            num_retractions=info["num_retractions"],
            num_verifications=info.get("spec_verify_ct", 0),
            finish_reason=reason,
        )
