"""The loss: a clipped policy gradient, a KL penalty and an entropy bonus.

Every term is a sum over tokens with weights that were fixed for the whole optimizer step, so micro-batches add up to
the same loss however the samples are cut into them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LossInputs:
    """One value per sampled token, sample after sample."""

    logprobs: Tensor
    sampled_logprobs: Tensor  # the old policy's: they are exact, so nothing recomputes or corrects them
    advantages: Tensor
    weights: Tensor
    lengths: Sequence[int]  # one per sample
    base_logprobs: Tensor | None = None
    entropies: Tensor | None = None


@dataclass(frozen=True)
class LossOutputs:
    loss: Tensor
    pg_loss: Tensor
    kl_loss: Tensor
    entropy_loss: Tensor
    num_clipped: Tensor  # tokens


def token_ratio(x: LossInputs) -> Tensor:
    return (x.logprobs - x.sampled_logprobs).exp()


def sequence_ratio(x: LossInputs) -> Tensor:
    """For every token, the geometric mean of the ratios in its sample."""
    samples = (x.logprobs - x.sampled_logprobs).split(list(x.lengths))
    return torch.cat([gaps.mean().expand(len(gaps)) for gaps in samples]).exp()


@dataclass(frozen=True)
class Objective:
    ratio: Callable[[LossInputs], Tensor] = token_ratio
    clip_low: float = 0.2
    clip_high: float = 0.2
    kl_coef: float = 0.0
    entropy_coef: float = 0.0
    mtp_depth: int = 1  # these two are for an adapter that has pairs on the MTP head
    mtp_lr: float | None = None


def policy_loss(x: LossInputs, objective: Objective) -> LossOutputs:
    ratio = objective.ratio(x)
    plain = -x.advantages * ratio
    clipped = -x.advantages * ratio.clamp(1 - objective.clip_low, 1 + objective.clip_high)
    kl = entropy = torch.zeros_like(ratio)
    if x.base_logprobs is not None:
        gap = x.base_logprobs - x.logprobs
        kl = gap.expm1() - gap  # an unbiased estimate that is never negative
    if x.entropies is not None:
        entropy = x.entropies
    pg, kl, entropy = ((x.weights * term).sum() for term in (torch.maximum(plain, clipped), kl, entropy))
    loss = pg + objective.kl_coef * kl - objective.entropy_coef * entropy
    return LossOutputs(loss, pg, kl, entropy, (clipped > plain).sum(dtype=torch.float32))
