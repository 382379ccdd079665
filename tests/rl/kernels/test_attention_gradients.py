"""Each of attention's three gradients by itself, row by row, across the edges of tiles and of sequences."""

from functools import partial
from importlib import import_module

import pytest
import torch

from lockstep.rl.kernels import reference
from lockstep.rl.kernels.backend import for_device
from lockstep.rl.kernels.records import Sequences
from tests.dry_card import DRY, dry_card
from tests.rl.kernels.support import noise, relative_error

LENGTHS = [1, 31, 32, 33, 127, 128, 129, 2, 700]
HEADS = [(4, 4, 256), (2, 8, 256), (1, 6, 256), (2, 4, 128), (3, 1, 80), (3, 3, 64), (2, 2, 32), (1, 2, 24), (2, 2, 16)]


def operands(device, lengths, num_groups, per_group, dim, sharpness=1):
    counts = num_groups * per_group, num_groups * per_group, num_groups, num_groups
    grad, q, k, v = (noise(device, sum(lengths), count, dim, seed=seed) for seed, count in enumerate(counts))
    q = q * sharpness
    sequences = Sequences.whole(lengths, device)
    return grad, q, k, v, for_device(device).attention(q, k, v, sequences), sequences


def assert_close_to_fp64(given, limit):
    grad, *inputs, _, sequences = given
    formula = partial(reference.attention, sequences=sequences)
    wanted = reference.gradients(formula, [grad.double()], *(t.double() for t in inputs))
    for got, exact in zip(for_device(grad.device).attention_gradients(*given), wanted, strict=True):
        sizes, errors = (t.flatten(1).norm(dim=1) for t in (exact, got - exact))
        assert relative_error(got, exact) < limit
        assert (errors < 4 * limit * sizes.clamp(min=sizes.median())).all()


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_every_row_matches_fp64(device, heads):
    assert_close_to_fp64(operands(device, LENGTHS, *heads), 0.006)


def test_scores_that_overflow_an_exponential_and_a_batch_of_one_row(device):
    assert_close_to_fp64(operands(device, [300], 2, 4, 128, sharpness=40), 0.03)
    grad, *_ = given = operands(device, [1], 2, 4, 128)
    *of_scores, of_values = for_device(device).attention_gradients(*given)
    assert all(gradient.abs().max() < 1e-4 for gradient in of_scores)
    assert relative_error(of_values, grad.double().unflatten(1, (2, 4)).sum(2)) < 0.004


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("as_other_card", "dim"), [(False, 256), (True, 256), (False, 100)], ids=["this-card", "other-cards", "odd-size"]
)
def test_long_sequences_match_fp64_and_repeat(as_other_card, dim, monkeypatch):
    if as_other_card:
        monkeypatch.setattr(import_module("lockstep.rl.kernels.gpu.attention_gradients"), "is_hopper", lambda _: False)
    device = torch.device("cuda")
    given = operands(device, [*LENGTHS, 4000], 2, 8, dim)
    torch.use_deterministic_algorithms(True)
    try:
        assert_close_to_fp64(given, 0.006)
        first, *others = (for_device(device).attention_gradients(*given) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(all(map(torch.equal, first, other)) for other in others)


def test_the_widest_heads_fit_hopper():
    with dry_card(compiles=True) as launches:
        q, k = (torch.empty(300, count, 256, dtype=torch.bfloat16, device=DRY) for count in (16, 4))
        for_device(DRY).attention_gradients(q, q, k, k, q, Sequences.whole([200, 100], DRY))
    assert [launch.grid for launch in launches] == [(16, 2, 2), (4, 2, 2), (4, 2, 2)]
