"""GRPO: advantages within a group, and the clipped policy-gradient loss."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import torch
from torch import Tensor

from rl.config import LossConfig

STD_EPS = 1e-6


def group_advantages(rewards: Sequence[float], group_size: int) -> list[float]:
    """Each reward's distance from its group's mean, in standard deviations. Equal rewards give exactly 0."""
    advantages: list[float] = []
    for group in batched(rewards, group_size):
        mean, spread = statistics.mean(group), statistics.stdev(group) + STD_EPS
        advantages += [(reward - mean) / spread for reward in group]
    return advantages


@dataclass(frozen=True)
class LossInputs:
    """One value per response token."""

    logprobs: Tensor
    sampled_logprobs: Tensor  # the old policy's: they are exact, so nothing recomputes or corrects them
    base_logprobs: Tensor | None
    advantages: Tensor
    weights: Tensor  # 1 / the length of the token's response


@dataclass(frozen=True)
class LossOutputs:
    """Sums over samples of each sample's mean over tokens, so they add up over micro-batches."""

    loss: Tensor
    pg_loss: Tensor
    pg_clipfrac: Tensor
    kl_loss: Tensor


def grpo_loss(x: LossInputs, config: LossConfig) -> LossOutputs:
    ratio = (x.logprobs - x.sampled_logprobs).exp()
    plain, clipped = -x.advantages * ratio, -x.advantages * ratio.clamp(1 - config.clip, 1 + config.clip)
    kl = torch.zeros_like(ratio)
    if x.base_logprobs is not None:
        gap = x.base_logprobs - x.logprobs
        kl = gap.expm1() - gap  # an unbiased estimate that is never negative
    pg, clipfrac, kl = ((x.weights * term).sum() for term in (torch.maximum(plain, clipped), clipped > plain, kl))
    return LossOutputs(pg + config.kl_coef * kl, pg, clipfrac, kl)
