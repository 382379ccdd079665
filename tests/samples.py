"""Scored samples for tests that need no sampler."""

from lockstep.rl.samples import Sample, Scored


def scored(reward, logprobs=(-1.0,), prompt=(1,), response=None, loss_mask=()):
    tokens = tuple(response or (2,) * len(logprobs))
    sample = Sample("Q", "Q", "A", None, {}, False, tuple(prompt), tokens, tuple(logprobs), 0, 0, "", (), loss_mask)
    return Scored(sample, reward, {}, "failed" if reward is None else None)


def groups_of(*rewards):
    return [[scored(reward) for reward in group] for group in rewards]
