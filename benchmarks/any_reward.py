"""A reward for random weights. It only has to vary within a group, so that the adapter moves."""

from statistics import fmean

from rl.samples import Sample


def reward(sample: Sample) -> float:
    return fmean(token % 2 for token in sample.response_tokens)
