"""A reward for benchmarks. It never ties within a group, so the adapter moves and no sample skips the backward pass."""

import random

from rl.samples import Sample


def reward(sample: Sample) -> float:
    return random.Random(sample.seed).random()
