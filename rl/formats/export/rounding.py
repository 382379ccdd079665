"""Adds an adapter's update to bf16 weights without losing it.

A step of RL moves a weight by far less than the gap between two bf16 values, so rounding the sum to the nearest would
give the old weight back. Here it is rounded up or down at random, with the odds that make its mean the exact sum.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

VALUES_AT_ONCE = 1 << 20
DROPPED_BITS = 16  # a bf16 value is the upper half of an fp32 one


@dataclass
class Tally:
    """Sums over the merged weights, from which the fraction of the update that they keep follows."""

    overlap: float = 0.0  # the inner product of what was added and the update
    squared_norm: float = 0.0  # of the update

    @property
    def fraction_kept(self) -> float:
        """The projection of what was added on the update, as a fraction of the update."""
        return self.overlap / self.squared_norm if self.squared_norm else 1.0


def add_update(weight: Tensor, a: Tensor, b: Tensor, scale: float, seed: int, tally: Tally) -> None:
    """Adds `scale * b @ a` to a bf16 matrix in place. Where that is zero the stored bits stay, also those of -0."""
    bits = np.random.PCG64(seed)
    num_rows = max(1, VALUES_AT_ONCE // weight.shape[1])
    exact_a = a.double()  # products of bf16 factors add up exactly in fp64, so no order of summation shows
    for rows, b_rows in zip(weight.split(num_rows), b.split(num_rows), strict=True):
        update = (b_rows.double() @ exact_a).mul_(scale).float()
        before = rows.float()
        after = torch.where(update == 0, before, round_stochastically(before + update, bits))
        rows.copy_(after)
        tally.overlap += float(((after - before) * update).sum())
        tally.squared_norm += float(update.square().sum())


def round_stochastically(values: Tensor, bits: np.random.BitGenerator) -> Tensor:
    """Rounds fp32 values to ones that bf16 holds, by adding random bits to those that are then cut off."""
    count = values.numel()
    draws = bits.random_raw(math.ceil(count / 4)).view(np.uint16)[:count]
    noise = torch.from_numpy(draws.astype(np.int32)).view(values.shape)
    noisy_bits = values.view(torch.int32) + noise
    kept_bits = noisy_bits & -(1 << DROPPED_BITS)
    return kept_bits.view(torch.float32)
