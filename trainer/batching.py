"""Packs examples into micro-batches under a token budget, and shares them out to data-parallel ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rl.kernels.records import Sequences
from rl.samples import Example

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
    shares, totals = [list[int]() for _ in range(num_ranks)], [0] * num_ranks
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
        chosen, tokens, rows = [examples[index] for index in indices] or [FILLER], list[int](), list[int]()
        sampled = [example.sampled for example in chosen]
        for example, places in zip(chosen, sampled, strict=True):
            first = len(tokens) + len(example.prompt_tokens) - 1
            rows += [first + place for place in places]
            tokens += example.inputs
        padding = [0] * (-len(tokens) % multiple)
        each = [(example, place) for example, places in zip(chosen, sampled, strict=True) for place in places]

        def floats(values: list[float]) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        return cls(
            indices=indices,
            lengths=list(map(len, sampled)),
            tokens=torch.tensor(tokens + padding, device=device),
            sequences=Sequences.whole([len(e.inputs) for e in chosen] + [len(padding)] * bool(padding), device),
            rows=torch.tensor(rows, device=device),
            targets=torch.tensor([e.response_tokens[place] for e, place in each], device=device),
            sampled_logprobs=floats([e.logprobs[place] for e, place in each]),
            advantages=floats([e.advantage for e, _ in each]),
            weights=floats([e.weight for e, _ in each]),
        )
