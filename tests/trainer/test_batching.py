from hypothesis import given
from hypothesis import strategies as st

from lockstep.trainer.batching import pack, pack_for_ranks


@given(lengths=st.lists(st.integers(1, 150), min_size=1, max_size=30), budget=st.integers(1, 200))
def test_packing_keeps_every_sample_and_the_budget(lengths, budget):
    bins = pack(lengths, budget)
    assert sorted(index for indices in bins for index in indices) == list(range(len(lengths)))
    assert all(len(indices) == 1 or sum(lengths[i] for i in indices) <= budget for indices in bins)
    assert sum(sum(lengths[i] for i in indices) <= budget / 2 for indices in bins) <= 1


@given(lengths=st.lists(st.integers(1, 150), max_size=30), budget=st.integers(1, 400), num_ranks=st.integers(1, 5))
def test_ranks_get_as_many_micro_batches_and_nearly_as_many_tokens(lengths, budget, num_ranks):
    shards = pack_for_ranks(lengths, budget, num_ranks)
    totals = [sum(lengths[index] for indices in bins for index in indices) for bins in shards]
    assert sorted(index for bins in shards for indices in bins for index in indices) == list(range(len(lengths)))
    assert len(set(map(len, shards))) == 1
    assert max(totals) - min(totals) <= max(lengths, default=0)
