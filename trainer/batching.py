"""Packs data into micro-batches under a token budget, and deals them out to data-parallel ranks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from lockstep.rl.datum import Datum
from lockstep.rl.kernels.records import Sequences

FILLER = Datum([0], [0])  # stands in an empty micro-batch, and never reaches the loss


def pack(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Return the indices in each micro-batch. The longest go first, each into the first one that has room."""
    bins: list[list[int]] = []
    free_tokens: list[int] = []
    for index in _longest_first(lengths):
        chosen = next((i for i, free in enumerate(free_tokens) if lengths[index] <= free), len(bins))
        if chosen == len(bins):
            bins.append([])
            free_tokens.append(budget)
        bins[chosen].append(index)
        free_tokens[chosen] -= lengths[index]
    return bins


def pack_for_ranks(lengths: Sequence[int], budget: int, num_ranks: int) -> list[list[list[int]]]:
    """Return each rank's micro-batches. The longest go first, each to the rank with the fewest tokens so far.

    Ranks exchange experts' rows in step, so all get as many micro-batches, if need be empty ones.
    """
    shards: list[list[int]] = [[] for _ in range(num_ranks)]
    num_tokens = [0] * num_ranks
    for index in _longest_first(lengths):
        rank = num_tokens.index(min(num_tokens))
        shards[rank].append(index)
        num_tokens[rank] += lengths[index]

    packed = []
    for shard in shards:
        bins = pack([lengths[index] for index in shard], budget)
        packed.append([[shard[i] for i in members] for members in bins])
    num_bins = max(map(len, packed))
    return [bins + [[]] * (num_bins - len(bins)) for bins in packed]


@dataclass(frozen=True)
class MicroBatch:
    indices: list[int]  # of its data in the call
    lengths: list[int]  # each datum's scored tokens
    tokens: Tensor
    sequences: Sequences
    rows: Tensor  # for each scored token, the row that predicts it
    targets: Tensor  # the scored tokens
    arrays: list[dict[str, Tensor]]  # each datum's, for the loss

    @classmethod
    def of(
        cls,
        data: Sequence[Datum],
        indices: list[int],
        device: torch.device,
        row_multiple: int = 1,
        with_arrays: bool = False,
    ) -> "MicroBatch":
        """Pack some of the data. One more sequence pads the rows to a multiple, for the ranks that shard them."""
        members = [data[index] for index in indices] or [FILLER]
        sizes = [datum.num_input_tokens for datum in members]
        inputs = [datum.input_tokens for datum in members]
        rows = []
        for datum, start in zip(members, accumulate(sizes, initial=0), strict=False):
            rows.append(start + len(datum.prompt_tokens) - 1 + np.flatnonzero(datum.mask))
        padding = -sum(sizes) % row_multiple
        if padding:
            sizes.append(padding)
            inputs.append(np.zeros(padding, np.int64))
        return cls(
            indices=indices,
            lengths=[datum.num_scored_tokens for datum in members],
            tokens=_joined(inputs, device),
            sequences=Sequences.whole(sizes, device),
            rows=_joined(rows, device),
            targets=_joined([datum.response_tokens[datum.mask] for datum in members], device),
            arrays=_loss_arrays(members, device) if with_arrays else [],
        )


def _loss_arrays(data: Sequence[Datum], device: torch.device) -> list[dict[str, Tensor]]:
    """Move every datum's tokens and arrays to the device, in one copy for each dtype."""
    by_dtype: dict[np.dtype, dict[tuple[int, str], np.ndarray]] = defaultdict(dict)
    for index, datum in enumerate(data):
        arrays = {name: array[datum.mask] for name, array in datum.arrays.items()}
        arrays["prompt_tokens"] = datum.prompt_tokens
        arrays["response_tokens"] = datum.response_tokens[datum.mask]
        for name, array in arrays.items():
            by_dtype[array.dtype][index, name] = array

    tensors: list[dict[str, Tensor]] = [{} for _ in data]
    for same_dtype in by_dtype.values():
        sizes = [len(array) for array in same_dtype.values()]
        # With `split`, autograd would take a loss's in-place change of one piece for a change of them all.
        pieces = _joined(list(same_dtype.values()), device).unsafe_split_with_sizes(sizes)
        for (index, name), piece in zip(same_dtype, pieces, strict=True):
            tensors[index][name] = piece
    return tensors


def _joined(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays)).to(device)


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])
