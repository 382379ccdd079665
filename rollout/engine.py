"""An SGLang engine that serves the policy."""

import asyncio
import json
import os
import tempfile
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lockstep.rl.config import RolloutConfig
from lockstep.rl.errors import RunError, SyncError, WorkerLost
from lockstep.rl.flat_tensors import AdapterUpdate
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.weights import ModelSpec, weight_bytes
from lockstep.rl.memory import total_memory
from lockstep.rl.model.sharding import rank_geometry
from lockstep.rl.protocols import Completion, Request
from lockstep.rollout import server_args
from lockstep.rollout.patches.hooks import HookedEngine
from lockstep.rollout.patches.scheduler_processes import SpareProcesses

SYNC_TIMEOUT = 120.0
MIN_SHARED_PROMPT = 16  # tokens; below this, one more request costs more than it saves
# SGLang is given a full batch and another to follow it. A prompt prefilled long before its turn would be evicted.
ADMITTED_BATCHES = 2


@dataclass
class _SharedPrompt:
    num_requests: int = 0  # that have not ended
    prefill: asyncio.Task[Any] | None = None


class SglangSampler:
    """An `rl.protocols.Sampler`. It needs a process of its own: when the engine fails, SGLang kills that too.

    Its coroutines run on `loop`, which is the one that it was built in, if any was running.
    """

    def __init__(
        self,
        spec: ModelSpec,
        config: RolloutConfig,
        context: int,
        timeout: float,
        device: torch.device,
        schedulers: SpareProcesses,
    ) -> None:
        """`context` is the length of the longest prompt and response together."""
        checkpoint = Checkpoint(spec.folder)
        geometry = checkpoint.geometry
        speculates = config.speculate > 0
        if speculates:
            checkpoint.require_mtp("--rollout.speculate")
        assert config.memory_fraction is not None
        assert speculates or not spec.adapter.mtp.modules
        device_bytes = total_memory(device)
        budget = int(config.memory_fraction * device_bytes)
        weights = weight_bytes(checkpoint, spec.storage, device_bytes, config.tp, config.tp, with_mtp=speculates)
        sizes = server_args.size_caches(rank_geometry(geometry, config.tp, 1), config, context, budget, weights)
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None

        self.scratch = tempfile.TemporaryDirectory(prefix="lockstep-")
        Path(self.scratch.name, "config.json").write_text(json.dumps(server_args.cache_config(geometry, context)))
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{self.scratch.name}/store"  # TCP would listen
        arguments = server_args.engine_arguments(geometry, config, sizes, capability, timeout)
        self.engine = HookedEngine(spec, schedulers, model_path=self.scratch.name, **arguments)
        cached_tokens = self.engine.report["max_total_num_tokens"]
        if cached_tokens < server_args.slots_of_a_request(config, context):
            raise RunError(f"The free memory holds only {cached_tokens} cached tokens; one sample may need {context}.")

        self.loop: asyncio.AbstractEventLoop = self.engine.loop
        self.max_batch = sizes.max_batch
        self.adapter = spec.adapter
        self.context = context
        self.stall_timeout = config.stall_timeout
        self.weight_version = -1
        self._peak_bytes = 0
        self._busy_since = 0.0
        self._admission = asyncio.Semaphore(ADMITTED_BATCHES * sizes.max_batch)
        self._prompts: dict[bytes, _SharedPrompt] = {}  # of the requests that have not ended

    async def sample(self, request: Request) -> Completion:
        """Draw one completion. It is admitted as soon as any other request ends, whatever their groups."""
        assert self.weight_version >= 0, "no adapter has been loaded"
        assert 0 < len(request.prompt_tokens) <= self.context - request.params.max_new_tokens
        if not self._prompts:
            self._busy_since = time.time()
        key = request.prompt_tokens.tobytes()
        shared = self._prompts.setdefault(key, _SharedPrompt())
        shared.num_requests += 1
        try:
            await asyncio.sleep(0)  # the requests that arrived with this one count themselves too
            async with self._admission:
                await self._prefill_once(request.prompt_tokens, shared)
                return await self._generate(request)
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
        flushed = await _in_time(manager.flush_cache(SYNC_TIMEOUT / 2), "dropping cached prefixes")
        if not flushed.success:
            raise SyncError(f"The sampler could not drop its cached prefixes: {flushed.message}")
        request = self.engine.post_adapter(adapter)
        is_loaded, message = await _in_time(manager.update_weights_from_tensor(request), "loading the adapter")
        if not is_loaded:
            raise SyncError(f"{refusal}: {message}.")
        self.weight_version = adapter.version
        self._peak_bytes = int(message)

    def check_progress(self) -> None:
        """Raise if the engine has stalled. A working one reports every few dozen tokens of each response."""
        last_sign_of_life = max(self._busy_since, self.engine.tokenizer_manager.last_receive_tstamp)
        if self._prompts and time.time() - last_sign_of_life > self.stall_timeout:
            raise WorkerLost(f"SGLang has drawn nothing for {self.stall_timeout:g} s, the --rollout.stall-timeout.")

    def peak_memory(self) -> int:
        return self._peak_bytes

    def features(self) -> dict[str, bool]:
        """Return which of SGLang's optimizations are running."""
        return self.engine.report["features"]

    def close(self) -> None:
        self.engine.shutdown()
        self.scratch.cleanup()

    async def _prefill_once(self, prompt: np.ndarray, shared: _SharedPrompt) -> None:
        """Put a prompt that several requests have in the prefix cache. Arriving together, each would prefill it."""
        if shared.prefill is None and shared.num_requests > 1 and len(prompt) >= MIN_SHARED_PROMPT:
            prefix = prompt[:-1].tolist()  # each request needs the last token for its logits
            generating = self.engine.async_generate(input_ids=prefix, sampling_params={"max_new_tokens": 1})
            shared.prefill = asyncio.create_task(generating)
        if shared.prefill:
            await asyncio.shield(shared.prefill)

    async def _generate(self, request: Request) -> Completion:
        params = request.params
        sampling_params = {
            "max_new_tokens": params.max_new_tokens,
            "stop_token_ids": list(params.stop_tokens),
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": params.top_k or -1,
            "sampling_seed": request.seed,
        }
        output = await self.engine.async_generate(
            input_ids=request.prompt_tokens.tolist(), sampling_params=sampling_params, return_logprob=True
        )
        info = output["meta_info"]
        if info["finish_reason"]["type"] not in ("stop", "length"):
            raise RunError(f"SGLang gave up on a request: {info['finish_reason']}")
        logprobs, tokens, _ = zip(*info["output_token_logprobs"], strict=True)
        # Where one step's tokens reach the length limit, SGLang overlooks a stop token among them.
        length = next((count for count, token in enumerate(tokens, 1) if token in params.stop_tokens), len(tokens))
        return Completion(
            tokens=np.array(tokens[:length], np.int64),
            logprobs=np.array(logprobs[:length], np.float32),
            weight_version=self.weight_version,
            num_cached_tokens=info["cached_tokens"],
            num_retractions=info["num_retractions"],
            num_verifications=info.get("spec_verify_ct", 0),
        )


async def _in_time[T](pending: Awaitable[T], activity: str) -> T:
    try:
        return await asyncio.wait_for(pending, SYNC_TIMEOUT)
    except TimeoutError:
        raise WorkerLost(f"SGLang did not finish {activity} in {SYNC_TIMEOUT:g} s.") from None
