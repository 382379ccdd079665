"""An SGLang engine that serves the policy."""

import asyncio
import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from lockstep.rl.config import RolloutConfig
from lockstep.rl.errors import RunError, SyncError, WorkerLost
from lockstep.rl.flat_tensors import AdapterUpdate
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.weights import ModelSpec, weight_bytes
from lockstep.rl.memory import total_memory
from lockstep.rl.model.sharding import rank_geometry
from lockstep.rl.samples import Completion, Request, Sampling, Tokens
from lockstep.rollout import server_args as settings
from lockstep.rollout.patches.hooks import HookedEngine
from lockstep.rollout.patches.scheduler_processes import SpareProcesses

SYNC_TIMEOUT = 120.0
MIN_SHARED_PROMPT = 16  # tokens; below this, one more request costs more than it saves


class SglangSampler:
    """Implements `rl.protocols.Sampler`. It needs a process of its own: when the engine fails, SGLang kills that too."""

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
        memory = total_memory(device)
        g = checkpoint.geometry
        speculates = config.speculate > 0
        if speculates:
            checkpoint.require_mtp("--rollout.speculate")
        assert config.memory_fraction is not None and (speculates or not spec.adapter.mtp.modules)
        held = weight_bytes(checkpoint, spec.storage, memory, config.tp, config.tp, with_mtp=speculates)
        budget = int(config.memory_fraction * memory)
        sizes = settings.size_caches(rank_geometry(g, config.tp, 1), config, context, budget, held)
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None

        self.scratch = tempfile.TemporaryDirectory(prefix="lockstep-")
        (Path(self.scratch.name) / "config.json").write_text(json.dumps(settings.cache_config(g, context)))
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{self.scratch.name}/store"  # TCP would listen
        arguments = settings.engine_arguments(g, config, sizes, capability, timeout)
        self.engine = HookedEngine(spec, schedulers, model_path=self.scratch.name, **arguments)
        if (granted := self.engine.report["max_total_num_tokens"]) < settings.slots_of_a_request(config, context):
            raise RunError(f"The free memory holds only {granted} cached tokens; one sample may need {context}.")
        self.max_batch = sizes.max_batch
        self.adapter = spec.adapter
        self.context = context
        self.version = -1
        self.peak = 0
        self.stall_timeout = config.stall_timeout
        self.busy_since = 0.0
        self.running: set[asyncio.Task[dict[int, Completion]]] = set()

    def advance(self, new: Mapping[int, Request], sampling: Sampling, wait: float) -> dict[int, Completion]:
        """The scheduler goes on decoding between calls."""
        assert self.version >= 0, "no adapter has been loaded"
        groups: dict[Tokens, dict[int, Request]] = defaultdict(dict)
        for key, request in new.items():
            groups[request.prompt_tokens][key] = request
        # A prompt that is prefilled long before its turn would be evicted again.
        turns = asyncio.Semaphore(1 + 2 * self.max_batch * len(groups) // max(len(new), 1))
        if not self.running:
            self.busy_since = time.time()
        self.running |= {self.engine.loop.create_task(self._sample(g, sampling, turns)) for g in groups.values()}
        some = asyncio.wait(self.running, timeout=wait, return_when=asyncio.FIRST_COMPLETED)
        done, self.running = self.engine.loop.run_until_complete(some)
        self.engine.outbox.flush()  # the loop stands still until the next call
        # A working scheduler reports every few dozen tokens, however long the responses are.
        if time.time() - max(self.busy_since, self.engine.tokenizer_manager.last_receive_tstamp) > self.stall_timeout:
            raise WorkerLost(f"SGLang has drawn nothing for {self.stall_timeout:g} s, the --rollout.stall-timeout.")
        return {key: completion for task in done for key, completion in task.result().items()}

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        completions = self.advance(dict(enumerate(requests)), sampling, 1.0)
        while self.running:
            completions |= self.advance({}, sampling, 1.0)
        return [completions[index] for index in range(len(requests))]

    def load_adapter(self, adapter: AdapterUpdate) -> None:
        """Calls do not overlap, so nothing can refill the cache between the flush and the copy."""
        manager = self.engine.tokenizer_manager
        refusal = f"The sampler refused adapter version {adapter.version}"
        if problem := self.adapter.mismatch(adapter.shapes):
            raise SyncError(f"{refusal} and kept the old one: {problem}.")
        if self.running:
            self._wait(self._abort(), SYNC_TIMEOUT, "dropping unfinished requests")
        flushed = self._wait(manager.flush_cache(SYNC_TIMEOUT / 2), SYNC_TIMEOUT, "dropping cached prefixes")
        if not flushed.success:
            raise SyncError(f"The sampler could not drop its cached prefixes: {flushed.message}")
        request = self.engine.post_adapter(adapter)
        loaded, message = self._wait(manager.update_weights_from_tensor(request), SYNC_TIMEOUT, "loading the adapter")
        if not loaded:
            raise SyncError(f"{refusal} and kept the old one: {message}.")
        self.version = adapter.version
        self.peak = int(message)

    def peak_memory(self) -> int:
        return self.peak

    def features(self) -> dict[str, bool]:
        """Which of SGLang's optimizations are running."""
        return self.engine.report["features"]

    def close(self) -> None:
        self.engine.shutdown()
        self.scratch.cleanup()

    async def _abort(self) -> None:
        for task in self.running:
            task.cancel()
        await asyncio.gather(*self.running, return_exceptions=True)
        self.running = set()
        self.engine.tokenizer_manager.abort_request(abort_all=True)

    async def _sample(
        self, group: Mapping[int, Request], sampling: Sampling, turns: asyncio.Semaphore
    ) -> dict[int, Completion]:
        """Requests that share a prompt."""
        prompt = list(next(iter(group.values())).prompt_tokens)
        options = []
        for request in group.values():
            limit = request.max_new_tokens or sampling.max_new_tokens
            assert 0 < len(prompt) <= self.context - limit
            narrowing = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k or -1}
            ends = {"max_new_tokens": limit, "stop_token_ids": list(sampling.stop_tokens)}
            options.append(narrowing | ends | {"sampling_seed": request.seed})
        async with turns:
            if len(group) > 1 and len(prompt) >= MIN_SHARED_PROMPT:
                # Requests that arrive together would each prefill it. They need the last token for its logits.
                await self.engine.async_generate(input_ids=prompt[:-1], sampling_params={"max_new_tokens": 1})
            outputs = await self.engine.async_generate(
                input_ids=[prompt] * len(group), sampling_params=options, return_logprob=True
            )
        return {
            key: self._completion(output["meta_info"], sampling) for key, output in zip(group, outputs, strict=True)
        }

    def _wait(self, pending: Awaitable[Any], timeout: float, activity: str) -> Any:
        try:
            return self.engine.loop.run_until_complete(asyncio.wait_for(pending, timeout))
        except TimeoutError:
            raise WorkerLost(f"SGLang did not finish {activity} in {timeout:g} s.") from None

    def _completion(self, meta: dict[str, Any], sampling: Sampling) -> Completion:
        if meta["finish_reason"]["type"] not in ("stop", "length"):
            raise RunError(f"SGLang gave up on a request: {meta['finish_reason']}")
        logprobs, tokens, _ = zip(*meta["output_token_logprobs"], strict=True)
        # Where one step's tokens reach the length limit, SGLang overlooks a stop token among them.
        end = next((place for place, token in enumerate(tokens, 1) if token in sampling.stop_tokens), len(tokens))
        counts = meta["cached_tokens"], meta["num_retractions"], meta.get("spec_verify_ct", 0)
        return Completion(tokens[:end], logprobs[:end], self.version, *counts)
