"""What is measured at each step, under Miles' names."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from statistics import fmean

from lockstep.rl.algorithms.batch import Batch, has_variance
from lockstep.rl.algorithms.losses import PolicyLoss, Skipped
from lockstep.rl.algorithms.user_loss import METRIC_PREFIX, UserLoss
from lockstep.rl.exactness import Check
from lockstep.rl.memory.units import GIB
from lockstep.rl.policy import ForwardBackwardResult, Policy
from lockstep.rl.protocols import OptimStats
from lockstep.rl.rewards.failures import is_agents_failure
from lockstep.rl.samples import Branch, Group, PartialStep, Rollout, Sample, Scored, Trace

log = logging.getLogger(__name__)

type Metrics = dict[str, float]

NO_VARIANCE = (
    "In step %d no group's rewards differ, so they give no gradient. The mean reward is %.3g and %.0f%% of the "
    "responses were cut off. `lockstep check` tries the reward on a label."
)


class StepMetrics:
    """Collects one step's metrics. Only those under `perf/` may differ between two runs of the same command."""

    def __init__(self, step: int, announce: Callable[[str], None], has_reward: bool, loss: PolicyLoss) -> None:
        """Without a reward that has a weight, there is no metric of the rewards' sum."""
        self._step = step
        self._has_reward = has_reward
        self._is_loss_built_in = not isinstance(loss, UserLoss)
        self._announce = announce
        self._started_at = time.perf_counter()
        self._row: Metrics = {}
        self._times: Metrics = {}
        self._sums = Counter[str]()  # over the step's updates
        self._checks: list[Check] = []
        self._grad_norms: list[float] = []
        self._num_trained_tokens = 0

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Announce a phase and time it."""
        self._announce(phase.replace("_", " "))
        started_at = time.perf_counter()
        yield
        self._times[f"perf/{phase}_time"] = time.perf_counter() - started_at

    def add_rollout(self, rollout: Rollout, batch: Batch, num_prompts_taken: int) -> None:
        """Record each of the step's groups, whether or not it is trained on. Warn if no rewards differ."""
        num_started_groups = rollout.partial.num_started_groups if rollout.partial else len(rollout.groups)
        self._row |= rollout_metrics(self._step, rollout, self._has_reward)
        self._row["rollout/dropped_groups"] = batch.num_dropped_groups
        self._row["rollout/skipped_prompts"] = num_prompts_taken - num_started_groups
        self._row["train/sampled_tokens"] = _num_drawn_in(self._step, [*rollout.samples, *rollout.waiting])
        self._times["perf/rollout_time"] = rollout.sampling_seconds
        self._times["perf/reward_time"] = rollout.reward_seconds
        if _traces(rollout.groups):
            self._times["perf/repeated_calls"] = rollout.num_repeated_calls
        if _traces(rollout.groups) or any(sample.turns for sample in rollout.samples):
            self._times["perf/tokens_prefilled_again"] = rollout.num_prefilled_again
        self._num_trained_tokens = sum(batch.data[index].num_scored_tokens for index in batch.trained)
        mean_reward = self._row.get("rollout/raw_reward")
        if mean_reward is not None and not any(map(has_variance, rollout.groups)) and not any(batch.advantages):
            percent_truncated = 100 * self._row["rollout/truncated_ratio"]
            log.warning(NO_VARIANCE, self._step, mean_reward, percent_truncated)

    def add_check(self, check: Check) -> None:
        self._checks.append(check)

    def add_teacher_kl(self, kl: float) -> None:
        self._row["train/teacher_kl"] = kl

    def add_update(self, result: ForwardBackwardResult, skipped: Skipped, stats: OptimStats, lr: float) -> None:
        """Record one optimizer step."""
        if result.check:
            self.add_check(result.check)
        self._sums.update({"loss": result.loss, **result.metrics})
        for numbers in skipped.metrics.values():
            self._sums.update(numbers)
        self._grad_norms.append(stats.grad_norm)
        self._row["train/lr"] = lr
        if stats.mtp_loss is not None:
            self._row["train/mtp_loss"] = stats.mtp_loss

    def training_row(self) -> Metrics:
        """Return all but the timings. The losses and the gradient's norm are means over the step's updates."""
        row = self._row | _check_metrics(self._checks) | {"train/step": self._step}
        users_names = sorted(name for name in self._sums if name.startswith(METRIC_PREFIX))
        for name in ("loss", "pg_loss", "kl_loss", "entropy_loss", *users_names):
            row[f"train/{name}"] = self._sums[name] / len(self._grad_norms)
        row["train/trained_tokens"] = self._num_trained_tokens
        if self._is_loss_built_in:
            row["train/pg_clipfrac"] = self._sums["num_clipped"] / max(1, self._num_trained_tokens)
        row["train/grad_norm"] = fmean(self._grad_norms)
        return row

    def performance_row(self, policy: Policy, num_gpus: int) -> Metrics:
        """Return the timings and the memory. `num_gpus` are the sampler's."""
        trainer_bytes, sampler = policy.usage()
        num_sampled_tokens = self._row["train/sampled_tokens"]  # 0 if enough whole groups were waiting
        tokens_per_second = num_sampled_tokens / self._times["perf/rollout_time"] if num_sampled_tokens else 0.0
        return self._times | {
            "perf/step_time": time.perf_counter() - self._started_at,
            "perf/tokens_per_gpu_per_sec": tokens_per_second / num_gpus,
            "perf/trainer_peak_memory_gib": trainer_bytes / GIB,
            "perf/rollout_peak_memory_gib": sampler.peak_bytes / GIB,
            "perf/rollout_peak_batch": sampler.peak_batch,
        }


def rollout_metrics(step: int, rollout: Rollout, has_reward: bool = True) -> Metrics:
    groups = rollout.groups
    samples = rollout.samples
    lengths = [sample.num_sampled_tokens for sample in samples]
    lines: list[Sample | Branch] = [*samples, *(branch for sample in samples for branch in sample.branches)]
    metrics: Metrics = {
        "rollout/step": step,
        **_rewards("rollout/raw_reward", "rollout/reward", groups),
        "rollout/reward_failures": _num_failures(groups),
        "rollout/left_out": _num_left_out(groups),
        "rollout/response_len/mean": fmean(lengths),
        "rollout/entropy": -math.fsum(math.fsum(line.logprobs) for line in lines) / sum(lengths),
        "rollout/truncated_ratio": fmean(sample.truncated for sample in samples),
        "rollout/zero_std_ratio": fmean(not has_variance(group) for group in groups),
        "rollout/staleness": step - 1 - min(sample.weight_version for sample in samples),
    }
    if not has_reward:
        metrics.pop("rollout/raw_reward", None)
        del metrics["rollout/zero_std_ratio"]
    mean_turns = fmean(sum(turn["role"] == "assistant" for turn in sample.turns) for sample in samples)
    if mean_turns:
        metrics["rollout/turns/mean"] = mean_turns
    if traces := _traces(groups):
        metrics["rollout/calls/mean"] = fmean(trace.num_calls for trace in traces)
        metrics["rollout/branches/mean"] = fmean(bool(trace.num_calls) + len(trace.branches) for trace in traces)
        metrics["rollout/refused_calls"] = sum(trace.num_refused_calls for trace in traces)
        metrics["rollout/agent_failures"] = sum(map(is_agents_failure, rollout.scored))
    if rollout.num_verifications:  # the tokens that a pass of the model gives: 1 if no draft is ever right
        metrics["rollout/spec_accept_length"] = rollout.num_verified_tokens / rollout.num_verifications
    if rollout.partial:
        metrics |= _partial_metrics(step, samples, rollout.partial)
    return metrics


def pass_at(k: int, passes: Sequence[bool]) -> float:
    """Return the chance that k of these samples, drawn without replacement, hold a pass."""
    k = min(k, len(passes))
    return 1 - math.comb(len(passes) - sum(passes), k) / math.comb(len(passes), k)


def eval_metrics(step: int, name: str, groups: Sequence[Group], pass_reward: float, has_reward: bool = True) -> Metrics:
    """Return an evaluation's scores. pass@k is for the powers of 2 below the size of a group, and for that size."""
    key = f"eval/{name}"
    size = len(groups[0])
    metrics = {"eval/step": step, **_rewards(key, key, groups)}
    passes = [[_passes(one, pass_reward) for one in group if one.reward is not None] for group in groups]
    if not has_reward:
        del metrics[key]
    elif size > 1:
        powers_of_two = {1 << power for power in range(size.bit_length())}
        for k in sorted(powers_of_two | {size}):
            metrics[f"{key}/pass@{k}"] = fmean(pass_at(k, group) for group in passes if group)
    metrics[f"{key}/truncated_ratio"] = fmean(one.sample.truncated for group in groups for one in group)
    counts = {"reward_failures": _num_failures(groups), "left_out": _num_left_out(groups)}
    counts["agent_failures"] = sum(map(is_agents_failure, chain(*groups)))
    return metrics | {f"{key}/{name}": count for name, count in counts.items() if count}


def _partial_metrics(step: int, samples: Sequence[Sample], partial: PartialStep) -> Metrics:
    spans = [span for sample in samples for span in sample.spans]
    num_stale_tokens = sum(span.num_tokens for span in spans if span.weight_version < step - 1)
    return {
        "rollout/stale_token_ratio": num_stale_tokens / sum(span.num_tokens for span in spans),
        "rollout/waiting_groups": partial.num_waiting_groups,
        "rollout/waiting_tokens": sum(len(sample.response_tokens) for sample in partial.waiting),
        "rollout/resumed_tokens": partial.num_resumed_tokens,
        "rollout/rounds": partial.num_rounds,
        "rollout/span_tokens": partial.span_tokens,
    }


def _num_drawn_in(step: int, samples: Sequence[Sample]) -> int:
    return sum(sample.num_sampled_tokens - sample.num_tokens_before(step) for sample in samples)


def _check_metrics(checks: Sequence[Check]) -> Metrics:
    num_tokens = sum(check.num_tokens for check in checks)
    total_difference = math.fsum(check.mean_difference * check.num_tokens for check in checks)
    return {
        "train/train_rollout_logprob_abs_diff": total_difference / max(1, num_tokens),
        "train/train_rollout_logprob_max_diff": max((check.max_difference for check in checks), default=0.0),
        "train/checked_tokens": num_tokens,
    }


def _passes(one: Scored, pass_reward: float) -> bool:
    return one.failure is None and one.reward is not None and one.reward >= pass_reward


def _rewards(mean_key: str, parts_key: str, groups: Sequence[Group]) -> Metrics:
    """Average the samples that were not left out. One whose reward failed counts with its penalty and no parts.

    A number that is only logged is averaged over all the samples that have it.
    """
    scored = [one for group in groups for one in group if one.reward is not None]
    names = dict.fromkeys(name for one in scored for name in one.parts)
    parts = {f"{parts_key}/{name}": fmean(one.parts.get(name, 0) for one in scored) for name in names}
    logged = defaultdict[str, list[float]](list)
    for one in chain(*groups):
        for name, value in one.metrics.items():
            logged[f"{parts_key}/{name}"].append(value)
    means = {name: fmean(values) for name, values in logged.items()}
    total = {mean_key: fmean(one.reward or 0 for one in scored)} if scored else {}
    return total | parts | means


def _traces(groups: Sequence[Group]) -> list[Trace]:
    return [one.sample.trace for one in chain(*groups) if one.sample.trace]


def _num_failures(groups: Sequence[Group]) -> int:
    return sum(one.failure is not None for group in groups for one in group)


def _num_left_out(groups: Sequence[Group]) -> int:
    return sum(one.reward is None for group in groups for one in group)
