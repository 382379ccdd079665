"""A reward for benchmarks. It never ties within a group, so the adapter moves and no sample skips the backward pass."""

import random

from lockstep.rl.samples import Sample

REWARD = f"{__file__}:reward"  # as --reward takes it


def reward(sample: Sample) -> float:
    return random.Random(sample.seed).random()
