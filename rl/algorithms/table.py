"""GRPO and its variants. Each is a row of `ALGORITHMS`: an advantage, a weighting of tokens and an objective."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lockstep.rl.algorithms.losses import Objective, sequence_ratio
from lockstep.rl.config import Config
from lockstep.rl.samples import Example, Group

STD_EPS = 1e-6


def centred(rewards: Sequence[float]) -> list[float]:
    """The mean is exact, so equal rewards give exactly 0."""
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def standardized(rewards: Sequence[float]) -> list[float]:
    spread = statistics.stdev(rewards) if len(rewards) > 1 else 0
    return [advantage / (spread + STD_EPS) for advantage in centred(rewards)]


# From the lengths of one optimizer step's samples and the limit on a length: the weight of a token in each sample.


def mean_of_samples(lengths: Sequence[int], limit: int) -> list[float]:
    return [1 / (len(lengths) * length) for length in lengths]


def mean_of_tokens(lengths: Sequence[int], limit: int) -> list[float]:
    total = sum(lengths)
    return [1 / total for _ in lengths]


def fixed_length(lengths: Sequence[int], limit: int) -> list[float]:
    return [1 / (len(lengths) * limit) for _ in lengths]


@dataclass(frozen=True)
class Algorithm:
    advantages: Callable[[Sequence[float]], list[float]]
    weights: Callable[[Sequence[int], int], list[float]]
    objective: Objective
    dynamic_sampling: bool = False


ALGORITHMS = {
    "grpo": Algorithm(standardized, mean_of_samples, Objective()),
    "dr_grpo": Algorithm(centred, fixed_length, Objective()),
    "dapo": Algorithm(standardized, mean_of_tokens, Objective(clip_high=0.28), dynamic_sampling=True),
    "gspo": Algorithm(standardized, mean_of_samples, Objective(sequence_ratio, clip_low=3e-4, clip_high=4e-4)),
}


def algorithm_of(config: Config) -> Algorithm:
    """The table's row, with whatever the settings override."""
    row = ALGORITHMS[config.algorithm]
    loss = config.loss
    low = row.objective.clip_low if loss.clip is None else loss.clip
    high = next(clip for clip in (loss.clip_high, loss.clip, row.objective.clip_high) if clip is not None)
    dynamic = row.dynamic_sampling if config.dynamic_sampling is None else config.dynamic_sampling
    mtp = config.mtp.depth or config.rollout.speculate or 1, config.mtp.lr
    objective = Objective(row.objective.ratio, low, high, loss.kl_coef, loss.entropy_coef, *mtp)
    return replace(row, objective=objective, dynamic_sampling=dynamic)


def has_variance(group: Group) -> bool:
    return len({one.reward for one in group} - {None}) > 1


def groups_to_train(groups: Sequence[Group], config: Config) -> list[int]:
    """Their places. Dynamic sampling passes over the groups that teach nothing."""
    dynamic = algorithm_of(config).dynamic_sampling
    places = [place for place, group in enumerate(groups) if not dynamic or has_variance(group)]
    return places[: config.prompts_per_step]


def to_examples(groups: Sequence[Group], config: Config) -> list[Example]:
    """One per sample, in order. Those left out or in a dropped group have no weight, but are still checked."""
    algorithm = algorithm_of(config)
    chosen = groups_to_train(groups, config)
    examples = {
        (place, index): Example(s.prompt_tokens, s.response_tokens, s.logprobs, 0.0, s.loss_mask, weight=0.0)
        for place, group in enumerate(groups)
        for index, s in enumerate(one.sample for one in group)
    }
    num_updates = min(config.updates_per_step, len(chosen))
    for update in range(num_updates):
        advantages: dict[tuple[int, int], float] = {}
        for place in chosen[update::num_updates]:
            rewards = {(place, index): one.reward for index, one in enumerate(groups[place]) if one.reward is not None}
            if rewards:
                advantages.update(zip(rewards, algorithm.advantages(list(rewards.values())), strict=True))
        weights = algorithm.weights([len(examples[key].sampled) for key in advantages], config.max_new_tokens)
        for (key, advantage), weight in zip(advantages.items(), weights, strict=True):
            examples[key] = replace(examples[key], advantage=advantage, weight=weight, update=update)
    return list(examples.values())


DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def learning_rate(config: Config, step: int) -> float:
    """Steps count from 1. The peak is at the end of the warm-up, and the floor right after the end of the decay."""
    if step < config.warmup_steps:
        return config.lr * step / config.warmup_steps
    peak = max(config.warmup_steps, 1)
    end = config.lr_decay_steps or config.steps
    share = DECAYS[config.lr_decay](min(1.0, (step - peak) / max(end + 1 - peak, 1)))
    return config.lr * share + config.min_lr * (1 - share)
