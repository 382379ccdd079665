"""Lockstep's sampler and trainer, each alone. Whatever a sampler draws, a trainer scores again."""

import asyncio
import pickle
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pynvml
import torch

from benchmarks.cards import find_cards
from benchmarks.comparison.profiles import Profile, profile_calls, profile_engine
from benchmarks.comparison.timing import timed, timed_on
from benchmarks.comparison.workload import PROMPT_TOKENS, Figures, Model
from benchmarks.comparison.works import MAX_BATCH, Work
from lockstep.rl.algorithms.losses import PolicyLoss
from lockstep.rl.config import Config
from lockstep.rl.datum import Datum
from lockstep.rl.exactness import Check, compare_logprobs
from lockstep.rl.flat_tensors import AdapterUpdate, FlatTensors
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.weights import ModelSpec
from lockstep.rl.memory.plans import ROOMY_TOKENS_PER_BATCH, USUAL_TOKENS_PER_BATCH, TrainerPlan
from lockstep.rl.memory.units import GIB
from lockstep.rl.protocols import Completion, PassOptions, Request, SamplingParams, TrainerState
from lockstep.rollout.actor import start_sampler
from lockstep.rollout.sizing import CONTEXT_MARGIN, SamplerSizing
from lockstep.trainer.actor import start_trainer

TIMEOUT = 900.0
ROOMY_BYTES = 120 * GIB


def generate(sampler: Any, requests: Sequence[Request]) -> list[Completion]:
    """Draw all requests together, on a sampler in this process."""
    tasks = [sampler.loop.create_task(sampler.sample(request)) for request in requests]
    return sampler.loop.run_until_complete(asyncio.gather(*tasks))


def cache_tokens(works: Sequence[Work]) -> int:
    """The size of a key-value cache that holds any of these works whole."""
    return max(work.num_tokens(CONTEXT_MARGIN) for work in works)


class Sampler:
    def __init__(
        self, model: Model, config: Config, works: Sequence[Work], chosen: Sequence[Work], drawn: Path
    ) -> None:
        """Size an engine for `works`, and warm it up for the `chosen` ones. What it samples is kept under `drawn`."""
        self.model = model
        self.drawn = drawn
        adapter, tensors = model.adapter()
        self.adapter = AdapterUpdate.of(0, FlatTensors.of(tensors, torch.bfloat16))
        rollout = replace(config.rollout, cache_tokens=config.rollout.cache_tokens or cache_tokens(works))
        if (most_samples := max(work.num_samples for work in works)) > MAX_BATCH:
            rollout = replace(rollout, max_batch=most_samples)
        context = max(work.context for work in works)
        group_size = min((work.group_size for work in works if work.group_size > 1), default=config.samples_per_prompt)
        sizing = SamplerSizing(Checkpoint(model.folder).geometry, rollout, context, group_size, is_multi_turn=False)
        spec = ModelSpec(model.folder, adapter, config.weights, config.split or 1)
        self.sampler: Any = start_sampler(spec, rollout, sizing.largest(), TIMEOUT, model.device)
        self._empty_prefix_cache()
        for work in chosen:
            generate(self.sampler, self._requests(work.warm_up()))
            self._empty_prefix_cache()

    def run(self, work: Work) -> Figures:
        requests = self._requests(work)
        with timed() as figures:
            completions = generate(self.sampler, requests)
        assert tuple(len(completion.tokens) for completion in completions) == work.response_lengths
        self._empty_prefix_cache()
        self._keep(work, requests, completions)
        usage = self.sampler.usage()
        return figures | {
            "peak_gib": usage.peak_bytes / GIB,
            "batch": usage.peak_batch,
            "cached_tokens": sum(completion.num_cached_tokens for completion in completions),
        }

    def profile(self, work: Work) -> Profile:
        sample = partial(generate, self.sampler, self._requests(work))
        profile = profile_engine(self.sampler.engine, sample, self.model.device)
        self._empty_prefix_cache()
        return profile

    def _requests(self, work: Work) -> list[Request]:
        pairs = zip(work.prompts(self.model.num_ids), work.response_lengths, strict=True)
        return [
            Request(np.array(prompt), SamplingParams(length, 1.0, ()), seed=index, group=index // work.group_size)
            for index, (prompt, length) in enumerate(pairs)
        ]

    def _keep(self, work: Work, requests: Sequence[Request], completions: Sequence[Completion]) -> None:
        pairs = zip(requests, completions, strict=True)
        data = [Datum(request.prompt_tokens, drawn.tokens, sampled_logprobs=drawn.logprobs) for request, drawn in pairs]
        folder = self.drawn / work.name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{time.time_ns()}.pickle").write_bytes(pickle.dumps(data))

    def _empty_prefix_cache(self) -> None:
        self.sampler.loop.run_until_complete(self.sampler.load_adapter(self.adapter))


def tokens_per_batch(config: Config) -> int:
    """The micro-batch that `lockstep train` plans for the 4B model on this machine's GPU."""
    is_roomy = any(pynvml.nvmlDeviceGetMemoryInfo(card).total >= ROOMY_BYTES for card in find_cards())
    return config.trainer.tokens_per_batch or (ROOMY_TOKENS_PER_BATCH if is_roomy else USUAL_TOKENS_PER_BATCH)


def load_trainer(model: Model, config: Config) -> Any:
    """Start a trainer in this process, with the samplers' adapter and no limit on its memory."""
    adapter, tensors = model.adapter()
    spec = ModelSpec(model.folder, adapter, config.weights, config.split or 1)
    plan = TrainerPlan(tokens_per_batch(config))
    trainer = start_trainer(spec, config.trainer, config.mtp, plan, model.device)
    masters = FlatTensors.of(tensors, torch.float32).renamed(Checkpoint(model.folder).names.to_megatron)
    trainer.load_state(TrainerState(masters))
    return trainer


class Checker:
    """Scores again what the samplers drew."""

    def __init__(self, model: Model, config: Config) -> None:
        self.trainer = load_trainer(model, config)

    def check(self, folder: Path) -> Figures:
        """Check and remove the runs in a folder, if any. Raise unless every logprob has the trainer's bits."""
        checks = []
        with timed() as figures:
            for path in sorted(folder.glob("*.pickle")):
                data = pickle.loads(path.read_bytes())
                check = compare_logprobs(data, dict(enumerate(self.trainer.logprobs(data, 1.0))))
                check.raise_if_failed()
                checks.append(check)
                path.unlink()
        torch.cuda.empty_cache()
        if not checks:
            return {}
        return {"seconds": figures["seconds"], "max_diff": max(check.max_difference for check in checks)}


class Trainer:
    def __init__(self, model: Model, config: Config, first_work: Work) -> None:
        """Compile most kernels on two short samples, which take little memory while other sides start."""
        self.model = model
        self.recompute = config.trainer.recompute
        self.trainer = load_trainer(model, config)
        self.data: dict[Work, list[Datum]] = {}
        pair = Work("pair", 1, min(first_work.prompt_length, PROMPT_TOKENS), first_work.response_lengths[:2])
        self._step(self._scored(pair.cut(2 * PROMPT_TOKENS)))
        torch.cuda.empty_cache()

    def run(self, work: Work) -> Figures:
        """Time a whole call: packing, both passes, the exactness check and Adam at a learning rate of 0."""
        data = self._warm_up(work)
        with timed_on(self.model.device) as figures:
            check = self._step(data)
        return figures | {"max_diff": check.max_difference}

    def profile(self, work: Work) -> Profile:
        profile = profile_calls(partial(self._step, self._warm_up(work)), self.model.device)
        torch.cuda.empty_cache()
        return profile

    def _warm_up(self, work: Work) -> list[Datum]:
        """Compile a work's kernels, take back the memory that other sides used meanwhile, and return its data.

        A single long sequence recomputes every layer, unless the settings say otherwise.
        """
        passes = self.trainer.passes
        recompute = work.num_samples == 1 if self.recompute is None else self.recompute
        passes.sizing = replace(passes.sizing, recompute=recompute)
        if work not in self.data:
            self.data[work] = self._scored(work)
        self._step(self.data[work])
        return self.data[work]

    def _step(self, data: Sequence[Datum]) -> Check:
        options = PassOptions(backward=range(len(data)), forward_only=(), temperature=1.0)
        output = self.trainer.forward_backward(data, PolicyLoss(), options)
        check = compare_logprobs(data, output.logprobs)
        check.raise_if_failed()
        self.trainer.optim_step(0.0)
        return check

    def _scored(self, work: Work) -> list[Datum]:
        """Make a work's data, with the logprobs of a forward pass in place of a sampler's."""
        pairs = zip(work.prompts(self.model.num_ids), work.responses(self.model.num_ids), strict=True)
        data = [Datum(prompt, response, advantages=1.0, weights=1.0) for prompt, response in pairs]
        scored = zip(data, self.trainer.logprobs(data, 1.0), strict=True)
        return [datum.with_arrays(sampled_logprobs=logprobs) for datum, logprobs in scored]
