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
    response_lengths: list[int]
    tokens: Tensor
    sequences: Sequences
    # The rest have one value per response token.
    rows: Tensor  # the row that predicts it
    targets: Tensor
    sampled_logprobs: Tensor
    advantages: Tensor
    weights: Tensor

    @classmethod
    def of(cls, examples: Sequence[Example], indices: list[int], device: torch.device) -> "MicroBatch":
        chosen = [examples[index] for index in indices]
        tokens: list[int] = []
        rows: list[int] = []
        for example in chosen:
            tokens += example.inputs
            rows += range(len(tokens) - len(example.response_tokens), len(tokens))

        def floats(values: list[float]) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        return cls(
            indices=indices,
            response_lengths=[len(e.response_tokens) for e in chosen],
            tokens=torch.tensor(tokens, device=device),
            sequences=Sequences.whole([len(e.inputs) for e in chosen], device),
            rows=torch.tensor(rows, device=device),
            targets=torch.tensor([token for e in chosen for token in e.response_tokens], device=device),
            sampled_logprobs=floats([logprob for e in chosen for logprob in e.logprobs]),
            advantages=floats([e.advantage for e in chosen for _ in e.logprobs]),
            weights=floats([1 / len(e.logprobs) for e in chosen for _ in e.logprobs]),
        )
