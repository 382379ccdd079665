import pytest
import torch

from lockstep.rl.kernels import ops, reference
from lockstep.rl.kernels.backend import for_device
from tests.rl.kernels.support import RANDOM_PACKED, noise, product, relative_error

EXPERTS = 10
TOP_K = 3
OUTPUTS = 328
INPUTS = 256


def routed(device, num_rows):
    """Expert 0 is crowded and expert 7 idle."""
    logits = noise(device, num_rows, EXPERTS, seed=5, dtype=torch.float32)
    logits[:, 0] += 2
    logits[:, 7] -= 99
    choices, _ = for_device(device).route(logits, TOP_K)
    return choices.flatten(), ops.sort_pairs(choices, EXPERTS)


def stack(device, bits):
    weight, _ = RANDOM_PACKED[min(bits, 8)](device, EXPERTS * OUTPUTS, INPUTS, 64)
    dense = reference.expand(weight)
    return weight if bits < 16 else dense, dense.unflatten(0, (EXPERTS, OUTPUTS))


def test_router_ties_go_to_the_lower_expert(device):
    choices, weights = for_device(device).route(torch.tensor([[1.0, 1, 1, 0], [0, 2, 0, 2]], device=device), 2)
    assert (choices.tolist(), weights.tolist()) == ([[0, 1], [1, 3]], [[0.5, 0.5]] * 2)


def test_a_row_of_nan_still_names_experts_that_exist(device):
    choices, _ = for_device(device).route(torch.full((1, EXPERTS), torch.nan, device=device), TOP_K)
    assert 0 <= choices.min() <= choices.max() < EXPERTS


@pytest.mark.parametrize("num_rows", [1, 40, 1000])
def test_pairs_are_sorted_by_expert_and_then_keep_their_order(device, num_rows):
    experts, routes = routed(device, num_rows)
    experts = experts.tolist()
    assert routes.order.tolist() == sorted(range(len(experts)), key=experts.__getitem__)
    assert routes.starts.tolist() == [sum(chosen < expert for chosen in experts) for expert in range(EXPERTS + 1)]


def test_every_gradient_of_combining_matches_fp64(device):
    weights = noise(device, 40, 8, dtype=torch.float32).softmax(1)
    inputs = [noise(device, 40 * 8, 96, seed=1), weights, noise(device, 40, 96, seed=2), noise(device, 40, 1, seed=3)]
    grad = noise(device, 40, 96, seed=4)
    found = reference.gradients(ops.combine, [grad], *inputs)
    wanted = reference.gradients(reference.combine, [grad.double()], *(x.double() for x in inputs))
    assert max(map(relative_error, found, wanted)) < 0.003


def test_routing_and_combining_match_fp64_and_rows_are_independent(device):
    x = noise(device, 40, 128).requires_grad_()
    router = noise(device, 256, 128, seed=1) / 8
    others = [noise(device, *shape, seed=2 + i) for i, shape in enumerate([(40 * 8, 96), (40, 96), (40, 1)])]
    choices, weights = ops.route(x, router, 8)
    got = ops.combine(others[0], weights, *others[1:])
    wide = x.detach().double().requires_grad_()
    assert torch.equal(choices, (wide @ router.double().T).topk(8).indices)
    wanted = reference.combine(others[0].double(), reference.route_weights(wide, router, choices), *others[1:])
    seed = noise(device, 40, 96, seed=9)
    assert relative_error(got.detach(), wanted.detach()) < 0.003
    assert relative_error(*torch.autograd.grad(got, x, seed), *torch.autograd.grad(wanted, wide, seed.double())) < 0.005
    alone = ops.combine(others[0][24:32], ops.route(x[3:4], router, 8)[1], others[1][3:4], others[2][3:4])
    assert torch.equal(alone, got[3:4])


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("num_rows", [1, 9, 40, 300, 1000])
def test_a_pair_has_the_bits_of_its_own_experts_product(device, bits, num_rows):
    experts, routes = routed(device, num_rows)
    weight, dense = stack(device, bits)
    x = noise(device, num_rows, INPUTS)
    h = noise(device, len(experts), 8, seed=1)
    b = noise(device, *dense.shape[:2], 8)
    per_pair = x.repeat_interleave(TOP_K, 0)
    for rows in (x, per_pair):
        out = torch.full((len(experts), OUTPUTS), torch.nan, device=device)
        for_device(device).grouped_matmul(rows, weight, out, routes, (h, b.flatten(0, 1)))
        for e in experts.unique():
            own = experts == e
            assert torch.equal(out[own], product(per_pair[own], dense[e], (h[own], b[e])))


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_the_backward_products_match_fp64(device, bits):
    experts, routes = routed(device, 150)
    weight, dense = stack(device, bits)
    backend = for_device(device)
    grad = noise(device, len(experts), OUTPUTS)
    x = noise(device, 150, 8, seed=1)
    wanted = torch.einsum("pn,enk->pek", grad.double(), dense.double())[torch.arange(len(experts)), experts]
    assert relative_error(backend.grouped_mm(grad, weight, routes), wanted) < 0.003
    belongs = torch.nn.functional.one_hot(experts, EXPERTS).double()
    wanted = torch.einsum("pe,pn,pk->enk", belongs, grad.double(), x.repeat_interleave(TOP_K, 0).double())
    assert relative_error(backend.grouped_outer(grad, x, routes), wanted) < 1e-5
