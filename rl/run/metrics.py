"""What is measured at each step, under Miles' names."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

from lockstep.rl.algorithms.table import has_variance
from lockstep.rl.protocols import TrainStats
from lockstep.rl.samples import DraftCount, Example, Group, Sample, Scored

type Metrics = dict[str, float]


def _rewards(mean_key: str, parts_key: str, groups: Sequence[Group]) -> Metrics:
    """Means over the samples that were not left out. One whose reward failed counts with its penalty and no parts."""
    scored = [one for group in groups for one in group if one.reward is not None]
    names = dict.fromkeys(name for one in scored for name in one.parts)
    parts = {f"{parts_key}/{name}": fmean(one.parts.get(name, 0) for one in scored) for name in names}
    return {mean_key: fmean(one.reward or 0 for one in scored), **parts}


def _num_failures(groups: Sequence[Group]) -> int:
    return sum(one.failure is not None for group in groups for one in group)


def _num_left_out(groups: Sequence[Group]) -> int:
    return sum(one.reward is None for group in groups for one in group)


def _num_sampled(sample: Sample) -> int:
    return sum(sample.loss_mask) or len(sample.response_tokens)


def rollout_metrics(step: int, groups: Sequence[Group], num_trained: int, num_skipped: int) -> Metrics:
    """Of every group that was sampled, whether or not it was trained on."""
    samples = [one.sample for group in groups for one in group]
    turns = fmean(sum(turn["role"] == "assistant" for turn in sample.turns) for sample in samples)
    return {
        "rollout/step": step,
        **_rewards("rollout/raw_reward", "rollout/reward", groups),
        "rollout/reward_failures": _num_failures(groups),
        "rollout/left_out": _num_left_out(groups),
        "rollout/response_len/mean": fmean(map(_num_sampled, samples)),
        **({"rollout/turns/mean": turns} if turns else {}),
        "rollout/entropy": -math.fsum(math.fsum(s.logprobs) for s in samples) / sum(map(_num_sampled, samples)),
        "rollout/truncated_ratio": fmean(sample.truncated for sample in samples),
        "rollout/zero_std_ratio": fmean(not has_variance(group) for group in groups),
        "rollout/staleness": step - 1 - samples[0].weight_version,
        "rollout/dropped_groups": len(groups) - num_trained,
        "rollout/skipped_prompts": num_skipped,
    }


def speculation_metrics(counts: Sequence[DraftCount]) -> Metrics:
    """The accept length is the tokens that a pass of the model gives: 1 if no draft is ever right."""
    passes = sum(count.passes for count in counts)
    return {"rollout/spec_accept_length": sum(count.tokens for count in counts) / passes} if passes else {}


def train_metrics(step: int, stats: TrainStats, lr: float, examples: Sequence[Example]) -> Metrics:
    return {
        "train/step": step,
        "train/train_rollout_logprob_abs_diff": stats.logprob_abs_diff,
        "train/train_rollout_logprob_max_diff": stats.logprob_max_diff,
        "train/checked_tokens": stats.num_checked_tokens,
        "train/sampled_tokens": sum(len(example.sampled) for example in examples),
        "train/loss": stats.loss,
        "train/pg_loss": stats.pg_loss,
        "train/pg_clipfrac": stats.pg_clipfrac,
        "train/kl_loss": stats.kl_loss,
        "train/entropy_loss": stats.entropy_loss,
        "train/grad_norm": stats.grad_norm,
        "train/lr": lr,
        **({} if stats.mtp_loss is None else {"train/mtp_loss": stats.mtp_loss}),
    }


def pass_at(k: int, passes: Sequence[bool]) -> float:
    """The chance that k of these samples, drawn without replacement, hold a pass."""
    k = min(k, len(passes))
    return 1 - math.comb(len(passes) - sum(passes), k) / math.comb(len(passes), k)


def eval_metrics(step: int, name: str, groups: Sequence[Group], pass_reward: float) -> Metrics:
    """pass@k is for the powers of 2 below the size of a group, and for that size."""
    key = f"eval/{name}"
    size = len(groups[0])
    metrics = {"eval/step": step, **_rewards(key, key, groups)}
    passes = [[_passes(one, pass_reward) for one in group if one.reward is not None] for group in groups]
    for k in sorted({size, *(1 << power for power in range(size.bit_length()))}) if size > 1 else ():
        metrics[f"{key}/pass@{k}"] = fmean(pass_at(k, group) for group in passes if group)
    metrics[f"{key}/truncated_ratio"] = fmean(one.sample.truncated for group in groups for one in group)
    counts = {"reward_failures": _num_failures(groups), "left_out": _num_left_out(groups)}
    return metrics | {f"{key}/{name}": count for name, count in counts.items() if count}


def _passes(one: Scored, pass_reward: float) -> bool:
    return one.failure is None and one.reward is not None and one.reward >= pass_reward


class Stopwatch:
    """Times one step. Only the `perf/` metrics may differ between two runs of the same command."""

    def __init__(self, announce: Callable[[str], None]) -> None:
        self.announce = announce
        self.start = time.perf_counter()
        self.times: Metrics = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        self.announce(phase.replace("_", " "))
        start = time.perf_counter()
        yield
        key = f"perf/{phase}_time"
        self.times[key] = self.times.get(key, 0) + time.perf_counter() - start

    def metrics(self, groups: Sequence[Group], num_gpus: int, trainer_peak: int, sampler_peak: int) -> Metrics:
        """`num_gpus` are the sampler's."""
        num_tokens = sum(_num_sampled(one.sample) for group in groups for one in group)
        return self.times | {
            "perf/step_time": time.perf_counter() - self.start,
            "perf/tokens_per_gpu_per_sec": num_tokens / self.times["perf/rollout_time"] / num_gpus,
            "perf/trainer_peak_memory_gib": trainer_peak / 2**30,
            "perf/rollout_peak_memory_gib": sampler_peak / 2**30,
        }
