"""Lays sequences out as a tree, in which the rows that several of them begin with exist once."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, pairwise

import numpy as np
import torch

from lockstep.rl.kernels.records import RowSpan, Sequences, Tree

NO_PARENT = -1


@dataclass(frozen=True)
class _Branch:
    """A run of positions that some consecutive sequences have in common."""

    positions: range
    members: range
    parent: int  # the index of the branch that it continues


def lay_out(lengths: Sequence[int], shared: Sequence[int], device: torch.device) -> tuple[Sequences, list[np.ndarray]]:
    """Describe a batch in which sequence i has its first `shared[i]` rows in common with sequence i - 1.

    It also returns each sequence's path, the row of each of its positions. Each must end in a row of its own.
    """
    if not any(shared):
        starts = accumulate(lengths, initial=0)
        return Sequences.whole(lengths, device), [np.arange(start, end) for start, end in pairwise(starts)]

    levels = _levels(lengths, shared)
    branches = list(chain.from_iterable(levels))
    assert all(branch.positions for branch in branches)
    relatives = _relatives(levels)
    leaves = relatives[-len(lengths) :]
    paths = [np.concatenate([np.arange(*span) for span in spans]) for spans in leaves]

    pages = np.zeros((len(branches), max(lengths)), np.int32)
    for page, branch in zip(pages, branches, strict=True):
        path = paths[branch.members.start]
        page[: len(path)] = path
    tree = Tree(
        levels=_level_batches(levels, device),
        relatives=torch.tensor(relatives, dtype=torch.int32).to(device),
        host_relatives=relatives,
    )
    sequences = replace(
        Sequences.whole([len(branch.positions) for branch in branches], device),
        positions=_positions(branches, device),
        pages=torch.from_numpy(pages).to(device),
        tree=tree,
    )
    return sequences, paths


def _positions(branches: Sequence[_Branch], device: torch.device) -> torch.Tensor:
    positions = np.concatenate([np.arange(branch.positions.start, branch.positions.stop) for branch in branches])
    return torch.from_numpy(positions).to(device)


def _levels(lengths: Sequence[int], shared: Sequence[int]) -> list[list[_Branch]]:
    """The shared branches by their depth, and then one level with every sequence's own."""
    levels = []
    leaves = []
    num_shared = 0
    parents = [(NO_PARENT, _Branch(range(0), range(len(lengths)), NO_PARENT))]
    while parents:
        level = []
        for index, parent in parents:
            first = parent.positions.stop
            forks = [member for member in parent.members[1:] if shared[member] == first]
            for start, stop in pairwise([parent.members.start, *forks, parent.members.stop]):
                if stop - start == 1:
                    leaves.append(_Branch(range(first, lengths[start]), range(start, stop), index))
                else:
                    level.append(_Branch(range(first, min(shared[start + 1 : stop])), range(start, stop), index))
        parents = list(enumerate(level, num_shared))
        num_shared += len(level)
        if level:
            levels.append(level)
    return [*levels, sorted(leaves, key=lambda leaf: leaf.members.start)]


def _relatives(levels: Sequence[Sequence[_Branch]]) -> list[list[RowSpan]]:
    """For each branch and each level, the rows of the branches there that have a sequence in common with it."""
    branches = list(chain.from_iterable(levels))
    relatives: list[list[RowSpan]] = [[] for _ in branches]
    starts = [0]
    for level in levels:
        starts = list(accumulate((len(branch.positions) for branch in level), initial=starts[-1]))
        for spans, branch in zip(relatives, branches, strict=True):
            first = bisect_right(level, branch.members.start, key=lambda other: other.members.stop)
            end = bisect_left(level, branch.members.stop, key=lambda other: other.members.start)
            spans.append((starts[first], starts[end]))
    return relatives


def _level_batches(levels: Sequence[Sequence[_Branch]], device: torch.device) -> list[Sequences]:
    """Describe each level as a batch. A branch reads its parent's recurrent state, and a shared one stores its own."""
    slots = partial(torch.tensor, dtype=torch.int32, device=device)
    batches = []
    first = 0
    for level in levels:
        lengths = [len(branch.positions) for branch in level]
        batch = replace(
            Sequences.whole(lengths, device),
            positions=_positions(level, device),
            states=slots([branch.parent for branch in level]),
            keeps_state=False,
        )
        if level is not levels[-1]:
            batch = replace(batch, snapshots=slots(range(first, first + len(level))), snapshot_rows=slots(lengths))
        batches.append(batch)
        first += len(level)
    return batches
