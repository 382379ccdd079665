"""A tree's rows have the bits of whole sequences, and a shared row the sum of their gradients."""

import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.rl.kernels import reference
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.kernels.tree_layout import lay_out
from tests.rl.kernels.mixers import MIXERS, assert_gradients_repeat
from tests.rl.kernels.support import noise, relative_error

# Each sequence's length, and what it shares with the one before.
TREES = {
    "group": [(150, 0), (131, 130), (200, 130)],
    "forest": [(5, 0), (140, 0), (161, 129), (70, 33), (34, 33), (9, 0), (66, 0), (130, 64)],
    "branches shorter than the convolution": [(4, 0), (5, 3), (3, 2), (2, 1), (9, 1), (8, 7)],
}


@st.composite
def trees(draw):
    shared = [0, *draw(st.lists(st.integers(0, 70), min_size=1, max_size=6))]
    longest_shared = map(max, shared, [*shared[1:], 0])
    return [(most + draw(st.integers(1, 70)), own) for most, own in zip(longest_shared, shared, strict=True)]


def laid_out(tree, device):
    """Return the tree, the same sequences whole, and for each row of those the tree's."""
    lengths, shared = zip(*tree, strict=True)
    sequences, paths = lay_out(lengths, shared, device)
    return sequences, Sequences.whole(lengths, device), torch.from_numpy(np.concatenate(paths)).to(device)


def assert_rows_are_close(got, wanted, limit):
    """Row by row too, since the few at a fork would vanish in the whole."""
    sizes, errors = (t.flatten(1).norm(dim=1) for t in (wanted, got - wanted))
    assert relative_error(got, wanted) < limit
    assert (errors < 4 * limit * sizes.clamp(min=sizes.median())).all()


def assert_like_whole_sequences(mixer, tree, device):
    sequences, whole, rows = laid_out(tree, device)
    x = noise(device, len(sequences.positions), mixer.width).requires_grad_()
    got = mixer(x, sequences)
    assert torch.equal(got[rows], mixer(x[rows], whole))

    wide = x.detach().double().requires_grad_()
    grad = noise(device, *got.shape, seed=9)
    share_of_each_copy = (grad.double() / rows.bincount()[:, None])[rows]
    wanted = torch.autograd.grad(mixer.formula(wide[rows], whole), wide, share_of_each_copy)
    assert_rows_are_close(*torch.autograd.grad(got, x, grad), *wanted, limit=0.015)


@given(tree=trees())
def test_a_shared_row_exists_once_and_every_path_is_in_order(tree):
    lengths, shared = zip(*tree, strict=True)
    sequences, paths = lay_out(lengths, shared, torch.device("cpu"))
    assert len(sequences.positions) == sum(lengths) - sum(shared) == len(np.unique(np.concatenate(paths)))
    assert [sequences.positions[path].tolist() for path in paths] == [list(range(length)) for length in lengths]
    for before, path, num_shared in zip(paths, paths[1:], shared[1:], strict=False):
        assert np.intersect1d(before, path).tolist() == path[:num_shared].tolist()


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("name", MIXERS)
def test_values_have_the_same_bits_and_gradients_match_fp64(device, name, tree):
    assert_like_whole_sequences(MIXERS[name], TREES[tree], device)


@pytest.mark.parametrize("name", ["odd-attention", "odd-delta"])
@settings(max_examples=10)
@given(tree=trees())
def test_so_do_those_of_any_tree(device, name, tree):
    assert_like_whole_sequences(MIXERS[name], tree, device)


@pytest.mark.parametrize("name", ["qwen-attention", "qwen-delta"])
def test_gradients_repeat_bit_for_bit(device, name):
    sequences, _, _ = laid_out(TREES["forest"], device)
    assert_gradients_repeat(MIXERS[name], sequences)


@pytest.mark.gpu
@pytest.mark.parametrize("as_other_card", [False, True], ids=["this-card", "other-cards"])
def test_attention_over_a_prompt_of_several_segments(as_other_card, monkeypatch):
    if as_other_card:
        monkeypatch.setattr(import_module("lockstep.rl.kernels.gpu.attention_gradients"), "is_hopper", lambda _: False)
    tree = [(1500, 0), (1201, 1200), (1900, 1200), (700, 513)]
    assert_like_whole_sequences(MIXERS["qwen-attention"], tree, torch.device("cuda"))


@pytest.mark.gpu
def test_fla_passes_its_check_on_a_tree():
    from lockstep.rl.kernels.gpu import backward

    assert backward.fla_is_accurate(2, 4, in_tree=True)


def test_hoppers_attention_gradients_in_tritons_interpreter():
    """It shows which rows the kernels visit, without a GPU. Triton reads the variable when a kernel is defined."""
    program = f"from {__name__} import interpret_hoppers_kernels; interpret_hoppers_kernels()"
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run(
        [sys.executable, "-c", program], env=variables, cwd=Path(__file__).parents[3], timeout=300, check=True
    )


def interpret_hoppers_kernels():
    from lockstep.rl.kernels.gpu.attention_gradients import _hopper_gradients

    cpu = torch.device("cpu")
    sequences, whole, rows = laid_out(TREES["forest"], cpu)
    shapes = [(len(sequences.positions), num_heads, 16) for num_heads in (2, 2, 1, 1)]
    grad, *inputs = (noise(cpu, *shape, seed=seed, dtype=torch.float32) for seed, shape in enumerate(shapes))

    def attention(queries, keys, values):
        out = reference.attention(queries[rows], keys[rows], values[rows], whole)
        return torch.zeros_like(queries).index_add(0, rows, out) / rows.bincount()[:, None, None]

    found = _hopper_gradients(grad, *inputs, attention(*inputs), sequences)
    for got, wanted in zip(found, reference.gradients(attention, [grad], *inputs), strict=True):
        assert_rows_are_close(got, wanted, limit=1e-5)
