"""What is measured at each step, under Miles' names."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from statistics import fmean

from rl.samples import Scored
from rl.workers import TrainStats

type Metrics = dict[str, float]


def _parts(prefix: str, scored: Sequence[Scored]) -> Metrics:
    names = dict.fromkeys(name for one in scored for name in one.parts)
    return {f"{prefix}/{name}": fmean(one.parts.get(name, 0) for one in scored) for name in names}


def rollout_metrics(step: int, scored: Sequence[Scored], group_size: int, num_skipped: int) -> Metrics:
    return {
        "rollout/step": step,
        "rollout/raw_reward": fmean(one.reward for one in scored),
        **_parts("rollout/reward", scored),
        "rollout/response_len/mean": fmean(len(one.sample.response_tokens) for one in scored),
        "rollout/truncated_ratio": fmean(one.sample.truncated for one in scored),
        "rollout/zero_std_ratio": fmean(len({one.reward for one in g}) == 1 for g in batched(scored, group_size)),
        "rollout/skipped_prompts": num_skipped,
    }


def train_metrics(step: int, stats: TrainStats, lr: float) -> Metrics:
    return {
        "train/step": step,
        "train/train_rollout_logprob_abs_diff": stats.logprob_abs_diff,
        "train/train_rollout_logprob_max_diff": stats.logprob_max_diff,
        "train/loss": stats.loss,
        "train/pg_loss": stats.pg_loss,
        "train/pg_clipfrac": stats.pg_clipfrac,
        "train/kl_loss": stats.kl_loss,
        "train/grad_norm": stats.grad_norm,
        "train/lr": lr,
    }


def eval_metrics(step: int, name: str, scored: Sequence[Scored]) -> Metrics:
    return {"eval/step": step, f"eval/{name}": fmean(one.reward for one in scored), **_parts(f"eval/{name}", scored)}


class Stopwatch:
    """Times one step. Only the `perf/` metrics may differ between two runs of the same command."""

    def __init__(self, announce: Callable[[str], None]) -> None:
        self.announce, self.start = announce, time.perf_counter()
        self.times: Metrics = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        self.announce(phase.replace("_", " "))
        start = time.perf_counter()
        yield
        self.times[f"perf/{phase}_time"] = time.perf_counter() - start

    def metrics(self, scored: Sequence[Scored], trainer_peak: int, sampler_peak: int) -> Metrics:
        num_tokens = sum(len(one.sample.response_tokens) for one in scored)
        return self.times | {
            "perf/step_time": time.perf_counter() - self.start,
            "perf/tokens_per_gpu_per_sec": num_tokens / self.times["perf/rollout_time"],
            "perf/trainer_peak_memory_gib": trainer_peak / 2**30,
            "perf/rollout_peak_memory_gib": sampler_peak / 2**30,
        }
