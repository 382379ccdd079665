"""Packs examples into micro-batches under a token budget, and shares them out to data-parallel ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from lockstep.rl.kernels.records import Sequences
from lockstep.rl.samples import Example

FILLER = Example((0,), (0,), (0.0,), advantage=0.0, weight=0.0)


def pack(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Indices per micro-batch: longest first, each into the first one that has room."""
    bins: list[list[int]] = []
    room: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        place = next((i for i, free in enumerate(room) if lengths[index] <= free), len(bins))
        if place == len(bins):
            bins.append([])
            room.append(budget)
        bins[place].append(index)
        room[place] -= lengths[index]
    return bins


def share_out(lengths: Sequence[int], budget: int, num_ranks: int) -> list[list[list[int]]]:
    """Each rank's micro-batches. The longest go first, each to the rank with the fewest tokens so far.

    Ranks exchange experts' rows and gradients in step, so all get as many micro-batches, if need be empty ones.
    """
    shares = [list[int]() for _ in range(num_ranks)]
    totals = [0] * num_ranks
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        shares[rank := totals.index(min(totals))].append(index)
        totals[rank] += lengths[index]
    packed = [[[share[i] for i in own] for own in pack([lengths[i] for i in share], budget)] for share in shares]
    return [bins + [[]] * (max(map(len, packed)) - len(bins)) for bins in packed]


@dataclass(frozen=True)
class MicroBatch:
    indices: list[int]  # of its examples in the step
    lengths: list[int]  # in sampled tokens
    tokens: Tensor
    sequences: Sequences
    # The rest have one value per sampled token.
    rows: Tensor  # the row that predicts it
    targets: Tensor
    sampled_logprobs: Tensor
    advantages: Tensor
    weights: Tensor
    base_logprobs: Tensor | None = None

    @classmethod
    def of(
        cls, examples: Sequence[Example], indices: list[int], device: torch.device, multiple: int = 1
    ) -> "MicroBatch":
        """One more sequence makes the rows a `multiple`, for the ranks that share them."""
        chosen = [examples[index] for index in indices] or [FILLER]
        sampled = [np.array(e.sampled, np.int64) for e in chosen]
        sizes = [len(e.inputs) for e in chosen]
        padding = -sum(sizes) % multiple
        starts = accumulate(sizes, initial=0)
        each = list(zip(chosen, sampled, starts, strict=False))

        def joined(pieces: Iterable[ArrayLike], dtype: DTypeLike) -> Tensor:
            """Through NumPy, since the card waits meanwhile and torch reads Python's numbers several times slower."""
            return torch.from_numpy(np.concatenate([np.asarray(piece, dtype) for piece in pieces])).to(device)

        return cls(
            indices=indices,
            lengths=list(map(len, sampled)),
            tokens=joined([*(e.inputs for e in chosen), [0] * padding], np.int64),
            sequences=Sequences.whole(sizes + [padding] * bool(padding), device),
            rows=joined((start + len(e.prompt_tokens) - 1 + places for e, places, start in each), np.int64),
            targets=joined((np.take(e.response_tokens, places) for e, places, _ in each), np.int64),
            sampled_logprobs=joined((np.take(e.logprobs, places) for e, places, _ in each), np.float32),
            advantages=joined((np.full(len(places), e.advantage) for e, places, _ in each), np.float32),
            weights=joined((np.full(len(places), e.weight) for e, places, _ in each), np.float32),
        )
