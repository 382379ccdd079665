"""The learning rate of each step."""

import math
from collections.abc import Callable

from lockstep.rl.config import ScheduleConfig

# From the progress of the decay, between 0 and 1, to the share of the peak that is left.
DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def learning_rate(config: ScheduleConfig, step: int) -> float:
    """Return the rate of a step, counted from 1. It peaks as the warm-up ends, and is lowest right after the decay."""
    if step < config.warmup_steps:
        return config.lr * step / config.warmup_steps
    peak_step = max(config.warmup_steps, 1)
    last_step = config.lr_decay_steps or config.steps
    progress = min(1.0, (step - peak_step) / max(last_step + 1 - peak_step, 1))
    share = DECAYS[config.lr_decay](progress)
    return config.lr * share + config.min_lr * (1 - share)
