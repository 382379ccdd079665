import numpy as np
import pytest
import torch

from lockstep.rl.kernels import ops, reference
from lockstep.rl.kernels.cpu import scalar
from tests.rl.kernels.support import noise, relative_error


def gain(x, width):
    return noise(x.device, width, seed=1, dtype=torch.float32)


CASES = {
    "norm": (2560, lambda f, x: f.rms_norm(x, gain(x, 2560), 1e-6)),
    "gated norm": (2 * 240, lambda f, x: f.rms_norm(x[:, :240], gain(x, 24), 1e-6, x[:, 240:])),
    "gates": (60, lambda f, x: torch.cat(f.delta_gates(x[:, 12:], gain(x, 24), gain(x, 24).flip(0)), 1)),
    "swiglu": (2 * 1100, lambda f, x: f.swiglu(x)),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_match_fp64_and_rows_are_independent(device, case):
    width, apply = CASES[case]
    x = (3 * noise(device, 37, width)).requires_grad_()
    wide = x.detach().double().requires_grad_()
    got = apply(ops, x)
    wanted = apply(reference, wide)
    seed = noise(device, *got.shape, seed=2)
    assert relative_error(got.detach(), wanted.detach()) < 0.003
    assert relative_error(*torch.autograd.grad(got, x, seed), *torch.autograd.grad(wanted, wide, seed.double())) < 0.003
    assert torch.equal(got, torch.cat([apply(ops, row.clone()) for row in x.split(1)]))


@pytest.mark.parametrize("width", [64, 100, 576, 2048, 2560, 5120])
@torch.no_grad()
def test_a_sum_and_its_norm_have_the_bits_of_one_after_the_other(device, width):
    x = noise(device, 300, width)
    update = noise(device, 300, width, seed=2)
    x[0], update[0] = -0.0, -0.0
    wanted = x + update, ops.rms_norm(x + update, gain(x, width), 1e-6)
    found = ops.add_and_norm(x, update, gain(x, width), 1e-6)
    assert torch.equal(torch.cat(found).view(torch.int16), torch.cat(wanted).view(torch.int16))


def test_the_cpu_exponential_is_accurate_over_its_range():
    points = np.linspace(-87, 88, 5001, dtype=np.float32)
    got = np.array([scalar.exp(x) for x in points])
    assert np.abs(got / np.exp(points.astype(np.float64)) - 1).max() < 2e-7
    assert scalar.exp(np.float32(0)) == 1 and scalar.exp(np.float32("-inf")) == 0
    assert np.isnan(scalar.exp(np.float32("nan")))
