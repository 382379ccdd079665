"""Lockstep's sampler and trainer, each alone. Whatever a sampler draws, a trainer scores again."""

import asyncio
import pickle
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.comparison.workload import (
    FEW_REQUESTS,
    NEW_TOKENS,
    PROMPT_TOKENS,
    REQUESTS,
    Figures,
    Model,
    random_tokens,
)
from lockstep.rl.algorithms.losses import PolicyLoss
from lockstep.rl.config import MtpConfig, RolloutConfig, TrainerConfig
from lockstep.rl.datum import Datum
from lockstep.rl.exactness import compare_logprobs
from lockstep.rl.flat_tensors import AdapterUpdate, FlatTensors
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.weight_layout import Storage
from lockstep.rl.formats.weights import ModelSpec
from lockstep.rl.memory.plans import TrainerPlan
from lockstep.rl.memory.units import GIB
from lockstep.rl.protocols import Completion, PassOptions, Request, SamplingParams, TrainerState
from lockstep.rollout.actor import start_sampler
from lockstep.rollout.sizing import SamplerSizing
from lockstep.trainer.actor import start_trainer

DEVICE = "cuda"
TIMEOUT = 900.0
KERNEL_KINDS = {
    "attention_seconds": ("_attention", "flash"),
    "delta_rule_seconds": ("delta_rule", "chunk_", "recompute_w_u", "wy_"),
}


def samples_folder(model: Model) -> Path:
    return model.work / "samples" / model.folder.name


def generate(sampler: Any, requests: Sequence[Request]) -> list[Completion]:
    """Draw all requests together, on a sampler in this process."""
    tasks = [sampler.loop.create_task(sampler.sample(request)) for request in requests]
    return sampler.loop.run_until_complete(asyncio.gather(*tasks))


class Sampler:
    def __init__(self, model: Model, storage: Storage, max_batch: int, longest: int = NEW_TOKENS) -> None:
        """FEW_REQUESTS may have `longest` new tokens."""
        self.model = model
        self.storage = storage
        adapter, tensors = model.adapter()
        cached = max(max_batch * (PROMPT_TOKENS + NEW_TOKENS + 8), FEW_REQUESTS * (PROMPT_TOKENS + longest + 8))
        config = RolloutConfig(max_batch=max_batch, cache_tokens=cached)
        spec = ModelSpec(model.folder, adapter, storage)
        self.adapter = AdapterUpdate.of(0, FlatTensors.of(tensors, torch.bfloat16))
        geometry = Checkpoint(model.folder).geometry
        plan = SamplerSizing(geometry, config, PROMPT_TOKENS + longest, group_size=8, is_multi_turn=False).largest()
        self.sampler: Any = start_sampler(spec, config, plan, TIMEOUT, DEVICE)
        self._empty_prefix_cache()
        for count in (FEW_REQUESTS, max_batch):
            self.rollout(count, 8)

    def rollout(self, count: int, new_tokens: int = NEW_TOKENS) -> Figures:
        params = SamplingParams(new_tokens, 1.0, ())
        prompts = random_tokens(count, PROMPT_TOKENS)
        requests = [Request(np.array(prompt), params, seed) for seed, prompt in enumerate(prompts)]
        start = time.perf_counter()
        completions = generate(self.sampler, requests)
        seconds = time.perf_counter() - start
        assert all(len(c.tokens) == new_tokens and not c.num_cached_tokens for c in completions)
        if new_tokens >= NEW_TOKENS:  # not the warm-up
            pairs = zip(requests, completions, strict=True)
            path = (
                samples_folder(self.model) / f"{self.storage}-{self.sampler.plan.max_batch}-{count}-{new_tokens}.pickle"
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            data = [
                Datum(request.prompt_tokens, drawn.tokens, sampled_logprobs=drawn.logprobs) for request, drawn in pairs
            ]
            path.write_bytes(pickle.dumps(data))
        self._empty_prefix_cache()
        return {
            "seconds": seconds,
            "peak_gib": self.sampler.usage().peak_bytes / GIB,
            "batch": min(count, self.sampler.plan.max_batch),
        }

    def _empty_prefix_cache(self) -> None:
        self.sampler.loop.run_until_complete(self.sampler.load_adapter(self.adapter))


class Trainer:
    def __init__(self, model: Model) -> None:
        self.model = model
        adapter, tensors = model.adapter()
        config = TrainerConfig()
        plan = TrainerPlan(config.tokens_per_batch)
        self.trainer: Any = start_trainer(ModelSpec(model.folder, adapter), config, MtpConfig(), plan, DEVICE)
        masters = FlatTensors.of(tensors, torch.float32).renamed(Checkpoint(model.folder).names.to_megatron)
        self.trainer.load_state(TrainerState(masters))
        self._step(self._data(2, PROMPT_TOKENS + NEW_TOKENS))
        torch.cuda.empty_cache()

    def train(
        self, count: int = REQUESTS, length: int = PROMPT_TOKENS + NEW_TOKENS, recompute: bool = False
    ) -> Figures:
        """A whole call of the trainer: packing, both passes, the exactness check and Adam at a learning rate of 0."""
        data = self._data(count, length)
        self.trainer.passes.sizing = replace(self.trainer.passes.sizing, recompute=recompute)
        self._step(data[: 1 + self.trainer.passes.config.tokens_per_batch // length])  # takes its memory back
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.synchronize()
        start = time.perf_counter()
        self._step(data)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        torch.cuda.empty_cache()
        return {"seconds": seconds, "peak_gib": torch.cuda.max_memory_allocated() / GIB}

    def profile(self, length: int) -> Figures:
        """How long the card works while one sequence is trained on, and on what."""
        data = self._data(1, length)
        self.trainer.passes.sizing = replace(self.trainer.passes.sizing, recompute=True)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._step(data)
            torch.cuda.synchronize()
        kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        figures = defaultdict[str, float](float)
        busy_until = 0.0
        for kernel in sorted(kernels, key=lambda event: event.time_range.start):
            own = max(0, kernel.time_range.end - max(busy_until, kernel.time_range.start)) / 1e6
            busy_until = max(busy_until, kernel.time_range.end)
            figures["seconds"] += own
            for kind, marks in KERNEL_KINDS.items():
                figures[kind] += own * any(mark in kernel.name for mark in marks)
        return dict(figures)

    def check(self) -> Figures:
        """Raises ExactnessError unless every sampled logprob has the trainer's bits. No figures if no sampler ran."""
        if not (paths := sorted(samples_folder(self.model).glob("*.pickle"))):
            return {}
        data = [datum for path in paths for datum in pickle.loads(path.read_bytes())]
        start = time.perf_counter()
        check = compare_logprobs(data, dict(enumerate(self.trainer.logprobs(data, 1.0))))
        check.raise_if_failed()
        return {"seconds": time.perf_counter() - start, "tokens": check.num_tokens, "max_diff": check.max_difference}

    def _step(self, data: Sequence[Datum]) -> None:
        options = PassOptions(backward=range(len(data)), forward_only=(), temperature=1.0)
        output = self.trainer.forward_backward(data, PolicyLoss(), options)
        compare_logprobs(data, output.logprobs).raise_if_failed()
        self.trainer.optim_step(0.0)

    def _data(self, count: int, length: int) -> list[Datum]:
        sequences = random_tokens(count, length)
        data = [Datum(one[:PROMPT_TOKENS], one[PROMPT_TOKENS:], advantages=1.0, weights=1.0) for one in sequences]
        scored = zip(data, self.trainer.logprobs(data, 1.0), strict=True)
        return [datum.with_arrays(sampled_logprobs=logprobs) for datum, logprobs in scored]
