"""Attention and Gated DeltaNet: right, and the same bits however a sequence is batched, cut or cached."""

import gc
from dataclasses import replace
from importlib import import_module
from itertools import pairwise, product
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime import Autotuner, JITFunction

from lockstep.rl.kernels import ops, reference
from lockstep.rl.kernels.backend import for_device
from lockstep.rl.kernels.records import Sequences
from tests.rl.kernels.mixers import MIXERS, assert_gradients_repeat
from tests.rl.kernels.support import noise, relative_error

LENGTHS = [1, 63, 64, 65, 130]


@pytest.fixture(params=MIXERS)
def mixer(request):
    return MIXERS[request.param]


def continuing(device, spans):
    """A batch of (sequence, first position, end) spans. Sequence i has state slot i and scattered key-value slots."""
    batch = Sequences.whole([end - first for _, first, end in spans], device)
    table = torch.randperm(1024, generator=torch.Generator().manual_seed(0)).view(4, 256).to(device)
    owners = torch.tensor([owner for owner, _, _ in spans], device=device)
    positions = torch.cat([torch.arange(first, end) for _, first, end in spans]).to(device)
    written = table[owners[batch.owners], positions]
    return replace(batch, positions=positions, pages=table[owners].int(), written=written, states=owners.int())


def decoding(device, positions):
    """A decode step, given each sequence's position."""
    spans = [(owner, position, position + 1) for owner, position in positions.items()]
    return replace(continuing(device, spans), is_decode=True)


def test_values_and_gradients_match_fp64(device, mixer):
    x = noise(device, sum(LENGTHS), mixer.width).requires_grad_()
    sequences = Sequences.whole(LENGTHS, device)
    wide = x.detach().double().requires_grad_()
    got = mixer(x, sequences)
    wanted = mixer.formula(wide, sequences)
    seed = noise(device, *got.shape, seed=9)
    assert relative_error(got.detach(), wanted.detach()) < 0.01
    assert relative_error(*torch.autograd.grad(got, x, seed), *torch.autograd.grad(wanted, wide, seed.double())) < 0.015


def test_packed_sequences_do_not_see_each_other(device, mixer):
    x = noise(device, sum(LENGTHS), mixer.width)
    alone = [mixer(rows.clone(), Sequences.whole([len(rows)], device)) for rows in x.split(LENGTHS)]
    assert torch.equal(mixer(x, Sequences.whole(LENGTHS, device)), torch.cat(alone))


@torch.no_grad()
def test_decoding_equals_one_pass(device, mixer):
    x = noise(device, 200, mixer.width)
    pools = mixer.pools(device)
    steps = [mixer(x[i : i + 1].clone(), decoding(device, {1: i}), pools) for i in range(200)]
    assert torch.equal(torch.cat(steps), mixer(x, Sequences.whole([200], device)))


@torch.no_grad()
def test_sequences_that_decode_together_after_prompts_of_other_lengths_go_on_as_one_pass(device, mixer):
    prompts = {0: 5, 2: 16, 3: 31}
    x = noise(device, 4, 60, mixer.width)
    whole = mixer(x.flatten(0, 1), Sequences.whole([60] * 4, device)).unflatten(0, (4, 60))
    pools = mixer.pools(device)

    def rows(tensor, spans):
        return torch.cat([tensor[owner, first:end] for owner, first, end in spans])

    spans = [(owner, 0, length) for owner, length in prompts.items()]
    mixer(rows(x, spans), continuing(device, spans), pools)
    for step in range(20):
        positions = {owner: length + step for owner, length in prompts.items()}
        spans = [(owner, position, position + 1) for owner, position in positions.items()]
        assert torch.equal(mixer(rows(x, spans), decoding(device, positions), pools), rows(whole, spans))
    spans = [(owner, length + 20, 60) for owner, length in prompts.items()]
    assert torch.equal(mixer(rows(x, spans), continuing(device, spans), pools), rows(whole, spans))


@torch.no_grad()
def test_the_delta_rule_stays_accurate_when_keys_repeat_and_nothing_decays(device):
    """Then a chunk's triangle is as far from the identity as it can be, and no rounding of the state fades.

    Products in bf16 make an error of about 0.02 here, in FLA's form too.
    """
    length = 500
    directions = torch.nn.functional.normalize(noise(device, 3, 128, dtype=torch.float32), dim=1).bfloat16()
    k = directions[torch.arange(length) // 21 % 3]
    q = directions[torch.arange(length) % 3]
    v = noise(device, length, 128, seed=1)
    log_decay = torch.zeros(length, 1, device=device)
    beta = torch.full_like(log_decay, 0.99)
    sequences = Sequences.whole([length], device)
    got = ops.delta_rule(torch.cat([q, k, v], 1), log_decay, beta, 1, 128, sequences)
    wanted = reference.delta_rule(*(x[:, None].double() for x in (q, k, v)), log_decay, beta, sequences)
    assert relative_error(got, wanted[:, 0]) < 0.04


@settings(max_examples=6)
@given(cuts=st.lists(st.lists(st.integers(1, 139), min_size=3, max_size=3, unique=True), min_size=2, max_size=2))
@torch.no_grad()
def test_any_cut_into_chunks_equals_one_pass(device, mixer, cuts):
    x = noise(device, 2, 140, mixer.width)
    pools = mixer.pools(device)
    whole = mixer(x.flatten(0, 1), Sequences.whole([140, 140], device)).unflatten(0, (2, 140))
    for pair in zip(*(pairwise([0, *sorted(own), 140]) for own in cuts), strict=True):
        spans = [(owner, *span) for owner, span in enumerate(pair)]
        got = mixer(torch.cat([x[i, a:b] for i, a, b in spans]), continuing(device, spans), pools)
        assert torch.equal(got, torch.cat([whole[i, a:b] for i, a, b in spans]))


@pytest.mark.parametrize("name", ["qwen-attention", "odd-attention"])
@torch.no_grad()
def test_decoding_over_several_segments_of_keys_equals_one_pass(device, name):
    mixer = MIXERS[name]
    length = 1600
    x = noise(device, length, mixer.width)
    whole = Sequences.whole([length], device)
    pools = tuple(x.new_empty(length, mixer.heads.num_groups, mixer.heads.dim) for _ in range(2))
    wanted = mixer(x, whole, pools)
    rows = torch.tensor([0, 510, 511, 512, 513, 1023, 1024, 1599], device=device)
    steps = replace(Sequences.whole([1] * 8, device), positions=rows, written=rows, pages=whole.pages.repeat(8, 1))
    assert torch.equal(mixer(x[rows], steps, pools), wanted[rows])
    assert relative_error(wanted[1024:], mixer.formula(x.double(), whole)[1024:]) < 0.01


@pytest.mark.parametrize("name", ["qwen-delta", "odd-delta"])
@pytest.mark.parametrize("kept", [1, 2, 6, 64, 90])
@torch.no_grad()
def test_a_snapshot_resumes_like_the_sequence_it_was_taken_from(device, name, kept):
    mixer = MIXERS[name]
    x = noise(device, 120, mixer.width)
    pools = mixer.pools(device)
    mixer(x[:10], continuing(device, [(0, 0, 10)]), pools)
    slot, rows = (torch.tensor([n], dtype=torch.int32, device=device) for n in (3, kept))
    mixer(x[10:100].clone(), replace(continuing(device, [(0, 10, 100)]), snapshots=slot, snapshot_rows=rows), pools)
    resumed = mixer(x[10 + kept :].clone(), continuing(device, [(3, 10 + kept, 120)]), pools)
    assert torch.equal(resumed, mixer(x, Sequences.whole([120], device))[10 + kept :])


@torch.no_grad()
def test_a_snapshot_after_a_single_new_row_resumes_too(device):
    mixer = MIXERS["odd-delta"]
    x = noise(device, 20, mixer.width)
    pools = mixer.pools(device)
    mixer(x[:10], continuing(device, [(0, 0, 10)]), pools)
    slot, rows = (torch.tensor([n], dtype=torch.int32, device=device) for n in (3, 1))
    mixer(x[10:11].clone(), replace(continuing(device, [(0, 10, 11)]), snapshots=slot, snapshot_rows=rows), pools)
    resumed = mixer(x[11:].clone(), continuing(device, [(3, 11, 20)]), pools)
    assert torch.equal(resumed, mixer(x, Sequences.whole([20], device))[11:])


@pytest.mark.parametrize("name", ["qwen-delta", "odd-delta"])
@given(width=st.integers(1, 9), counts=st.lists(st.integers(1, 9), min_size=3, max_size=3))
@torch.no_grad()
def test_a_trial_leaves_the_state_and_accepting_some_rows_equals_decoding_them(device, name, width, counts):
    mixer = MIXERS[name]
    counts = [min(count, width) for count in counts]
    start = 11  # so that some trials cross into the next chunk of 16
    x = noise(device, 3, start + width, mixer.width)
    pools = mixer.pools(device)
    mixer(x[:, :start].flatten(0, 1), continuing(device, [(i, 0, start) for i in range(3)]), pools)
    before, decoded = ([pool.clone() for pool in pools] for _ in range(2))
    trial = replace(continuing(device, [(i, start, start + width) for i in range(3)]), keeps_state=False)
    drafts = x[:, start:].flatten(0, 1).contiguous()
    tried = mixer(drafts, trial, pools).unflatten(0, (3, width))
    for pool, copy in zip(pools, before, strict=True):
        assert torch.equal(pool.view(torch.uint8), copy.view(torch.uint8))

    accepted = torch.tensor(counts, dtype=torch.int32, device=device)
    mixer(drafts, replace(trial, snapshots=trial.states, snapshot_rows=accepted), pools)
    for i, row in ((i, row) for i, count in enumerate(counts) for row in range(count)):
        plain = mixer(x[i, start + row][None].clone(), decoding(device, {i: start + row}), decoded)
        assert torch.equal(plain[0], tried[i, row])
    if device.type == "cpu":  # a GPU's slots keep the tokens of finished chunks, which nothing reads
        assert all(map(torch.equal, pools, decoded))
    onward = continuing(device, [(i, start + count, start + count + 20) for i, count in enumerate(counts)])
    more = noise(device, 3 * 20, mixer.width, seed=1)
    assert torch.equal(mixer(more, onward, pools), mixer(more, onward, decoded))


def test_the_convolution_stops_at_a_sample_boundary(device):
    ones = torch.ones(6, 16, dtype=torch.bfloat16, device=device)
    got = ops.causal_conv(ones, torch.ones(16, 4, device=device), 0, 16, Sequences.whole([3, 3], device))
    assert torch.equal(got[:, 0].cpu(), torch.nn.functional.silu(torch.tensor([1.0, 2, 3, 1, 2, 3])).bfloat16())


def test_gradients_repeat_bit_for_bit(device, mixer):
    assert_gradients_repeat(mixer, Sequences.whole([700, 3, 321], device))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen-attention", "llama-attention", "qwen2-attention", "qwen3-attention"])
@torch.no_grad()
def test_every_attention_tile_that_can_be_chosen_gives_the_same_bits(name, monkeypatch):
    from lockstep.rl.kernels.gpu import tiles

    mixer = MIXERS[name]
    device = torch.device("cuda")
    choices = set()
    for large_memory in {False, tiles.has_large_shared_memory(device)}:
        with monkeypatch.context() as patch:
            patch.setattr(tiles, "has_large_shared_memory", lambda _, answer=large_memory: answer)
            choices |= {
                tiles.attention_tile_for(*sizes, mixer.heads.dim, device)
                for sizes in product((4, 99), (1, 99, 999), (2, 4))
            }
    x = noise(device, 2000, mixer.width)
    sequences = Sequences.whole([1700, 300], device)
    wanted = mixer(x, sequences)
    assert {tile.splits for tile in choices} >= {1, 2, 4}
    for tile in choices:
        monkeypatch.setattr(
            import_module("lockstep.rl.kernels.gpu.attention"), "attention_tile_for", lambda *_, tile=tile: tile
        )
        assert torch.equal(mixer(x, sequences), wanted), tile


@pytest.mark.gpu
def test_fla_passes_its_check_and_is_not_tuned_by_timing(monkeypatch):
    from lockstep.rl.kernels.gpu import backward

    assert for_device(torch.device("cuda")).redo_delta_rule is backward.redo_delta_rule
    assert backward.fla_is_accurate(2, 4)
    tuners = [found for found in gc.get_objects() if Autotuner in type(found).__mro__]
    timings = [timing for tuner in tuners for timing in getattr(tuner, "configs_timings", {}).values()]
    assert timings and not any(isinstance(value, float) for timing in timings for value in timing)

    def binaries():
        launched = []
        run = JITFunction.run

        def launch(*args, **options):
            launched.append(run(*args, **options))
            return launched[-1]

        with mock.patch.object(JITFunction, "run", launch):
            assert backward.fla_is_accurate.__wrapped__(2, 4)
        return [kernel.hash for kernel in launched]

    with mock.patch.object(Autotuner, "run", side_effect=AssertionError("a configuration was looked up again")):
        remembered = binaries()
    for tuner in tuners:
        monkeypatch.delitem(vars(tuner), "run", raising=False)
    assert remembered and remembered == binaries()
