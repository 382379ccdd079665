"""The built-in loss: a clipped policy gradient, a KL penalty and an entropy bonus."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.rl.datum import DatumTensors


def token_ratio(log_ratios: Tensor) -> Tensor:
    return log_ratios.exp()


def sequence_ratio(log_ratios: Tensor) -> Tensor:
    """Give every token the geometric mean of its sample's ratios."""
    return log_ratios.mean().expand(len(log_ratios)).exp()


@dataclass(frozen=True)
class PolicyLoss:
    """A `Loss` for data with `sampled_logprobs`, `advantages` and `weights`, and for a KL term `reference_logprobs`.

    The sampler's logprobs are those of the old policy. They are exact, so nothing recomputes or corrects them.
    """

    ratio: Callable[[Tensor], Tensor] = token_ratio
    clip_low: float = 0.2
    clip_high: float = 0.2
    kl_coef: float = 0.0
    entropy_coef: float = 0.0

    def __call__(self, logprobs: Tensor, datum: DatumTensors) -> tuple[Tensor, dict[str, Tensor]]:
        ratio = self.ratio(logprobs - datum.sampled_logprobs)
        costs = -datum.advantages
        unclipped = costs * ratio
        clipped = costs * ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        loss = (datum.weights * torch.maximum(unclipped, clipped)).sum()
        metrics = {"pg_loss": loss, "num_clipped": (clipped > unclipped).sum(dtype=torch.float32)}

        if self.kl_coef:
            log_ratio = datum.reference_logprobs - logprobs
            kl = log_ratio.expm1() - log_ratio  # an unbiased estimate that is never negative
            metrics["kl_loss"] = (datum.weights * kl).sum()
            loss = loss + self.kl_coef * metrics["kl_loss"]
        if self.entropy_coef:
            metrics["entropy_loss"] = (datum.weights * datum.entropies).sum()
            loss = loss - self.entropy_coef * metrics["entropy_loss"]
        return loss, metrics

    def has_gradient(self, advantage: float) -> bool:
        """Whether a sample with this advantage needs a backward pass."""
        return bool(advantage or self.kl_coef or self.entropy_coef)
