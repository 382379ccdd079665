from dataclasses import replace

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.rl.datum import Datum
from lockstep.rl.memory.plans import TrainerPlan
from lockstep.trainer.batching import MicroBatch
from lockstep.trainer.packing import first_fit, micro_batches, pack_for_ranks
from lockstep.trainer.prefixes import LOOKAHEAD
from tests.models import random_tokens

CPU = torch.device("cpu")


@given(lengths=st.lists(st.integers(1, 150), min_size=1, max_size=30), budget=st.integers(1, 200))
def test_packing_keeps_every_sample_and_the_budget(lengths, budget):
    bins = first_fit(lengths, budget)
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


def group(prompt, num_samples, response_length):
    return [Datum(prompt, (index, *random_tokens(response_length - 1, index))) for index in range(num_samples)]


def rows_by_rank(data, plan, num_ranks=1):
    ranks = micro_batches(data, range(len(data)), plan, num_ranks, shares_prefixes=True)
    return [[len(MicroBatch.of(data, one, CPU).tokens) for one in packs] for packs in ranks]


@st.composite
def forking_data(draw):
    """Data of which each begins with some of an earlier one's tokens, or all of them."""
    texts = [()]
    data = []
    for seed in range(draw(st.integers(1, 12))):
        earlier = draw(st.sampled_from(texts))
        kept = len(earlier) - draw(st.integers(0, len(earlier)))
        tokens = earlier[:kept] + random_tokens(draw(st.integers(0 if kept > 1 else 2, 300)), seed)
        prompt_length = draw(st.integers(1, len(tokens) - 1))
        mask = np.arange(len(tokens) - prompt_length) % draw(st.integers(1, 3)) == 0
        texts.append(tokens)
        data.append(Datum(tokens[:prompt_length], tokens[prompt_length:], mask=mask))
    return data


@settings(max_examples=60)
@given(data=forking_data(), budget=st.integers(100, 3000), num_ranks=st.integers(1, 3), multiple=st.integers(1, 4))
def test_every_scored_row_of_a_tree_continues_its_own_sample_within_the_budget(data, budget, num_ranks, multiple):
    plan = TrainerPlan(budget, tokens_per_tree=budget + 200)
    ranks = micro_batches(data, range(len(data)), plan, num_ranks, shares_prefixes=True)
    packs = [one for own in ranks for one in own if one.indices]
    assert sorted(index for one in packs for index in one.indices) == list(range(len(data)))
    for one in packs:
        batch = MicroBatch.of(data, one, CPU, multiple)
        sequences = batch.sequences
        assert len(one.indices) == 1 or one.num_tokens <= plan.tokens_per_tree
        assert max(len(batch.tokens), len(batch.rows)) <= batch.num_tokens
        assert len(batch.tokens) % multiple == 0
        for index, rows in zip(one.indices, batch.rows.split(batch.lengths), strict=True):
            datum = data[index]
            positions = sequences.positions[rows]
            assert positions.tolist() == (len(datum.prompt_tokens) - 1 + np.flatnonzero(datum.mask)).tolist()
            for row, position in zip(rows, positions, strict=True):
                wanted = datum.input_tokens[: position + 1 + LOOKAHEAD]
                path = sequences.pages[sequences.owners[row], : len(wanted)]
                assert np.array_equal(batch.tokens[path], wanted)


def test_a_groups_prompt_is_computed_once_wherever_its_samples_are():
    groups = [group(random_tokens(4096, seed), 8, 256) for seed in range(8)]
    data = [datum for same_place in zip(*groups, strict=True) for datum in same_place]
    assert rows_by_rank(data, TrainerPlan(10240)) == [[4096 + 8 * 255 + 7 * LOOKAHEAD] * 8]


def test_a_common_system_prompt_does_not_tear_a_group_apart():
    system = random_tokens(200)
    data = [datum for seed in range(3) for datum in group((*system, seed, *random_tokens(999)), 4, 101)]
    assert rows_by_rank(data, TrainerPlan(3000)) == [[1200 + 4 * 100 + 3 * LOOKAHEAD] * 3]


def test_only_a_long_prefix_takes_a_micro_batch_beyond_its_budget():
    plan = TrainerPlan(1000, tokens_per_tree=4000)
    long_prompt = group(random_tokens(2000), 4, 101)
    assert rows_by_rank(long_prompt, plan) == [[2000 + 4 * 100 + 3 * LOOKAHEAD]]
    assert rows_by_rank(long_prompt, replace(plan, tokens_per_tree=0)) == [[2100] * 4]
    assert rows_by_rank(group(random_tokens(200), 4, 701), plan) == [[900] * 4]


def test_data_stay_apart_if_a_tree_would_save_little_or_leave_ranks_idle():
    plan = TrainerPlan(10240)
    assert rows_by_rank(group(random_tokens(40), 8, 11), plan) == [[8 * 50]]
    assert rows_by_rank(group(random_tokens(100), 2, 4001), plan) == [[2 * 4100]]
    assert rows_by_rank(group(random_tokens(200), 4, 201), plan, num_ranks=4) == [[400]] * 4


def test_a_tree_is_charged_for_its_branches_states_and_for_every_scored_token():
    def num_tokens(data):
        ((only,),) = micro_batches(data, range(len(data)), TrainerPlan(10240), 1, shares_prefixes=True)
        return only.num_tokens

    assert num_tokens(group(random_tokens(1000), 5, 1)) == 1000 + 4 * 40
    assert num_tokens([Datum(random_tokens(800), random_tokens(1001))] * 5) == 1800 + 4 * 1001


def test_a_fork_soon_after_another_costs_no_further_level():
    prompt = random_tokens(200)
    data = group(prompt, 2, 20) + group(prompt + random_tokens(10), 2, 20)
    ((only,),) = micro_batches(data, range(4), TrainerPlan(10240), 1, shares_prefixes=True)
    assert only.shared == (0, *[200 - LOOKAHEAD] * 3)
