"""Packs data into micro-batches under a token budget, and deals them out to data-parallel ranks."""

from collections.abc import Sequence

from lockstep.rl.datum import Datum
from lockstep.rl.memory.plans import TrainerPlan
from lockstep.trainer.prefixes import Pack, find_trees

TREE_OVERHEAD = 1.25  # a tree's copies and extra calls make a row about that much slower on a GPU


def micro_batches(
    data: Sequence[Datum], indices: Sequence[int], plan: TrainerPlan, num_ranks: int, shares_prefixes: bool
) -> list[list[Pack]]:
    """Return each rank's micro-batches of the chosen data. Prefixes are shared if the busiest rank gains by it."""

    def dealt_out(packs: Sequence[Pack]) -> list[list[Pack]]:
        ranks = pack_for_ranks([one.num_tokens for one in packs], plan.tokens_per_batch, num_ranks)
        return [[sum((packs[i] for i in members), Pack()) for members in bins] for bins in ranks]

    def most_tokens(ranks: Sequence[Sequence[Pack]]) -> int:
        return max(sum(batch.num_tokens for batch in batches) for batches in ranks)

    separate = dealt_out([Pack.alone(data, index) for index in indices])
    if not shares_prefixes:
        return separate
    trees = dealt_out(find_trees(data, indices, plan))
    return trees if TREE_OVERHEAD * most_tokens(trees) < most_tokens(separate) else separate


def first_fit(lengths: Sequence[int], budget: int) -> list[list[int]]:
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
        bins = first_fit([lengths[index] for index in shard], budget)
        packed.append([[shard[i] for i in members] for members in bins])
    num_bins = max(map(len, packed))
    return [bins + [[]] * (num_bins - len(bins)) for bins in packed]


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])
