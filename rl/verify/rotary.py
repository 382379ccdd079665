"""Asks a trained model whether the rotary settings in its config are those that it was trained with.

A short text hides a `rope_theta` that is ten times off, and both readers take it from the same file. So the text is
read twice more. With its second half moved far from the first, a theta that is too small gives angles that the model
has never seen. With a tenth of theta, a model whose theta is too large reads better.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.rl.verify.reference import Reference, Rotary

MAX_DISTANCE = 16384
THETA_FACTOR = 0.1
# In nats a token. benchmarks/README.md has the measurements on both sides of them.
MAX_DISTANCE_COST = 2.5
MAX_THETA_GAIN = 0.1


@dataclass(frozen=True)
class RotaryFit:
    distance: int
    distance_cost: float  # how much worse the second half reads at that distance
    theta_gain: float  # how much better the text reads with a tenth of rope_theta

    @classmethod
    def of(cls, logprobs: Tensor, distance: int) -> "RotaryFit":
        """Measure the fit from the logprobs of the three readings of `three_readings`."""
        plain, distant, smaller_theta = logprobs
        half = len(plain) // 2
        distance_cost = (plain[half:] - distant[half:]).mean().item()
        theta_gain = (smaller_theta - plain).mean().item()
        return cls(distance, distance_cost, theta_gain)

    @property
    def problem(self) -> str | None:
        advice = "Compare the rotary settings and max_position_embeddings in config.json with the original model's."
        if self.distance_cost > MAX_DISTANCE_COST:
            found = f"The model loses {self.distance_cost:.2f} nats a token at a distance of {self.distance:,}"
            return f"{found} positions, so its rope_theta is too small or its rope scaling is missing. {advice}"
        if self.theta_gain > MAX_THETA_GAIN:
            found = f"The model gains {self.theta_gain:.2f} nats a token with a tenth of its rope_theta"
            return f"{found}, so that is too large. {advice}"
        return None

    def __str__(self) -> str:
        return (
            f"loss {self.distance_cost:+.2f} nats a token at a distance of {self.distance:,}, "
            f"and {-self.theta_gain:+.2f} with a tenth of rope_theta"
        )


def probe_distance(max_positions: int, num_tokens: int) -> int:
    """A distance that is well within the context that the config promises."""
    return min(MAX_DISTANCE, max_positions // 2, max_positions - num_tokens)


def three_readings(reference: Reference, positions: Tensor, num_tokens: int, distance: int) -> Rotary:
    """A batch of rotary embeddings: the config's, one with a jump in the middle, and one with a smaller theta.

    The text is the first `num_tokens` of the positions.
    """
    with_jump = positions + distance * (torch.arange(positions.shape[-1]) >= num_tokens // 2)
    readings = [reference.rotary(positions), reference.rotary(with_jump), reference.rotary(positions, THETA_FACTOR)]
    cosines, sines = zip(*readings, strict=True)
    return torch.cat(cosines), torch.cat(sines)
