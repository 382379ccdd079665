"""Packs examples into micro-batches under a token budget."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rl.kernels.records import Sequences
from rl.samples import Example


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

    @classmethod
    def of(cls, examples: Sequence[Example], indices: list[int], device: torch.device) -> "MicroBatch":
        chosen, tokens, rows = [examples[index] for index in indices], list[int](), list[int]()
        sampled = [example.sampled for example in chosen]
        for example, places in zip(chosen, sampled, strict=True):
            first = len(tokens) + len(example.prompt_tokens) - 1
            rows += [first + place for place in places]
            tokens += example.inputs
        each = [(example, place) for example, places in zip(chosen, sampled, strict=True) for place in places]

        def floats(values: list[float]) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        return cls(
            indices=indices,
            lengths=list(map(len, sampled)),
            tokens=torch.tensor(tokens, device=device),
            sequences=Sequences.whole([len(e.inputs) for e in chosen], device),
            rows=torch.tensor(rows, device=device),
            targets=torch.tensor([e.response_tokens[place] for e, place in each], device=device),
            sampled_logprobs=floats([e.logprobs[place] for e, place in each]),
            advantages=floats([e.advantage for e, _ in each]),
            weights=floats([e.weight for e, _ in each]),
        )
