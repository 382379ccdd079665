"""Finds the prefixes that data have in common, such as a group's prompt, and joins the data that should share them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lockstep.rl.config import MAX_DRAFTS
from lockstep.rl.datum import Datum
from lockstep.rl.memory.plans import TrainerPlan

MIN_SHARED = 64  # tokens between two forks; each fork on a path costs every recurrent layer another call
BRANCH_TOKENS = 32  # as many tokens' activations take the memory of a branch's recurrent states and their gradients
LOOKAHEAD = MAX_DRAFTS  # the MTP head reads the tokens after a row, so those must be shared too, with or without it


@dataclass(frozen=True)
class Pack:
    """Data that go through the model together."""

    indices: tuple[int, ...] = ()
    shared: tuple[int, ...] = ()  # for each, how many rows it has in common with the one before
    num_tokens: int = 0  # the unshared tokens that would take as much memory

    @classmethod
    def alone(cls, data: Sequence[Datum], index: int) -> "Pack":
        return cls((index,), (0,), data[index].num_input_tokens)

    def __add__(self, other: "Pack") -> "Pack":
        return Pack(self.indices + other.indices, self.shared + other.shared, self.num_tokens + other.num_tokens)

    def forking_into(self, other: "Pack", num_shared: int, num_saved: int) -> "Pack":
        """Add a pack whose first datum has `num_shared` rows in common with this one's last."""
        return self + Pack(other.indices, (num_shared, *other.shared[1:]), other.num_tokens - num_saved)


def find_trees(data: Sequence[Datum], indices: Sequence[int], plan: TrainerPlan) -> list[Pack]:
    """Join the chosen data into trees that each fit a micro-batch, those with the most in common first."""
    tokens = {index: data[index].input_tokens for index in indices}
    order = sorted(indices, key=lambda index: tokens[index].tobytes())
    common = [_num_common(tokens[one], tokens[other]) for one, other in pairwise(order)]
    shared = _without_short_branches(np.array([0, *common]) - LOOKAHEAD).tolist()

    trees = {first: Pack.alone(data, index) for first, index in enumerate(order)}  # by their first place in `order`
    firsts = {first + 1: first for first in trees}  # by the place after their last
    forks = [place for place in trees if shared[place]]
    for fork in sorted(forks, key=lambda place: -shared[place]):
        left = trees[firsts[fork]]
        right = trees[fork]
        datum = data[order[fork]]
        # The head needs memory for each scored token, also where several come from one row.
        num_saved = min(shared[fork] - BRANCH_TOKENS, datum.num_input_tokens - datum.num_scored_tokens)
        joined = left.forking_into(right, shared[fork], num_saved)
        saves_much = 2 * num_saved >= min(left.num_tokens, right.num_tokens)
        if joined.num_tokens <= plan.tokens_per_batch or (saves_much and joined.num_tokens <= plan.tokens_per_tree):
            first = firsts.pop(fork)
            del trees[fork]
            trees[first] = joined
            firsts[first + len(joined.indices)] = first
    return list(trees.values())


def _num_common(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length


def _without_short_branches(common: np.ndarray) -> np.ndarray:
    """Move each fork that comes too soon after another back to that one.

    `common[i]` is the position at which sequence i forks from sequence i - 1.
    """
    shared = np.zeros_like(common)
    subtrees = [(0, len(common), 0)]  # some sequences, and the rows that they share already
    while subtrees:
        start, stop, num_shared = subtrees.pop()
        if stop - start < 2:
            continue
        positions = common[start + 1 : stop]
        earliest = positions.min()
        if earliest - num_shared >= MIN_SHARED:
            num_shared = earliest
        forks = start + 1 + np.flatnonzero(positions == earliest)
        shared[forks] = num_shared
        subtrees += [(first, end, num_shared) for first, end in pairwise([start, *forks, stop])]
    return shared
