"""The MTP head learns from the policy, and the policy not from it."""

from dataclasses import replace
from itertools import pairwise
from statistics import median

import pytest
import torch

from lockstep.rl.algorithms.losses import PolicyLoss
from lockstep.rl.config import MtpConfig
from lockstep.rl.errors import RunError, UserError
from lockstep.rl.formats.weights import Weights
from lockstep.rl.kernels import ops
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model.decoder import Decoder, MtpHead
from lockstep.rl.model.names import is_mtp
from lockstep.rl.model.projection import projections
from tests.models import EVERYTHING, model_spec, random_adapter, random_tokens, with_mtp
from tests.policies import fingerprint, with_mask
from tests.rl.kernels.support import relative_error
from tests.trainer import inside

PAIRS = [(random_tokens(n), random_tokens(3 + n % 7, seed=n)) for n in (1, 2, 70, 9)]
ADVANTAGES = [1.0, -1.0, 0.0, -0.25]


@pytest.fixture(scope="module", params=[("vision", "awq"), ("moe", "awq+mtp"), ("moe", None)], ids=str)
def spec(request, models):
    return with_mtp(model_spec(models(*request.param), EVERYTHING if "moe" in request.param else ("all-linear",)))


@pytest.fixture(scope="module")
def shared_policy(build, spec):
    return build(spec)


@pytest.fixture
def policy(shared_policy, spec):
    shared_policy.restart(random_adapter(spec))
    return shared_policy


def tensors(flat, of_mtp):
    return {name: tensor for name, tensor in flat.tensors().items() if is_mtp(name) == of_mtp}


def five_steps(policy):
    """Return the updates, and the policy's masters and moments after them."""
    updates = []
    for _ in range(5):
        data = policy.on_policy(PAIRS, ADVANTAGES)
        updates += policy.train_minibatches(data, [[0, 2], [1, 3]], 1e-3, PolicyLoss(kl_coef=0.1))
    state = policy.export_state()
    return updates, [tensors(flat, of_mtp=False) for flat in (state.masters, *state.moments)]


def test_five_steps_leave_the_same_policy_bytes_and_the_mtp_loss_falls(build, spec):
    """With a clip that acts, two updates a step and a KL pass, since each could carry the head into the policy."""
    settings = {"mtp": MtpConfig(depth=2, lr=3e-3), "max_grad_norm": 0.01, "tokens_per_batch": 80}
    policy = build(spec, **settings)
    updates, state = five_steps(policy)
    plain_updates, plain_state = five_steps(build(replace(spec, adapter=spec.adapter.policy), **settings))
    torch.testing.assert_close(state, plain_state, rtol=0, atol=0)
    assert [replace(update, mtp_loss=None) for update in updates] == plain_updates
    assert updates[0].grad_norm > 0.01
    assert all(later.mtp_loss < earlier.mtp_loss for earlier, later in pairwise(updates[::2]))
    assert policy.export_state().num_mtp_updates == 5  # one for each sync


def test_without_advantages_every_mtp_tensor_has_a_gradient_and_no_other(policy):
    assert policy.train(policy.on_policy(PAIRS, [0.0] * len(PAIRS)), 1e-3).grad_norm == 0
    means = policy.export_state().moments[0]
    assert not any(mean.any() for mean in tensors(means, of_mtp=False).values())
    assert [bool(mean.any()) for mean in tensors(means, of_mtp=True).values()] == [True] * 16


def loss_sample_by_sample(spec, device, data, depth):
    """On the sampler's modules, with no rows but those that a target needs. Returns the gradients too."""
    weights = Weights(spec, device)
    masters = {}
    terms = []
    decoder = Decoder(weights)
    head = MtpHead(weights)
    for projection in projections(decoder) + projections(head):
        projection.load_adapter(random_adapter(spec))
    for projection in projections(head):
        projection.add_masters()
        masters |= projection.masters()
    for datum in data:
        tokens = torch.tensor(datum.prompt_tokens.tolist() + datum.response_tokens.tolist(), device=device)
        is_sampled = torch.tensor([False] * len(datum.prompt_tokens) + datum.mask.tolist())
        with torch.no_grad():
            hidden = decoder(tokens[:-1], Sequences.whole([len(tokens) - 1], device))
        for ahead in range(1, min(depth, len(tokens) - 2) + 1):
            rows = Sequences.whole([len(hidden) - 1], device)
            hidden = head(decoder.embedding[tokens[ahead:-1]], hidden[:-1], rows)
            terms.append(ops.token_logprobs(hidden, decoder.head, tokens[ahead + 1 :], 0.7)[is_sampled[ahead + 1 :]])
    loss = -torch.cat(terms).mean()
    loss.backward()
    return float(loss.detach()), {name: master.grad.cpu() for name, master in masters.items()}


@pytest.mark.parametrize(("depth", "budget"), [(1, 1000), (3, 1000), (3, 10)])
def test_the_loss_stops_at_sample_boundaries_and_skips_observations(build, spec, device, depth, budget):
    policy = build(spec, MtpConfig(depth=depth), tokens_per_batch=budget, max_grad_norm=0)
    data = policy.on_policy(PAIRS, ADVANTAGES)
    data = [with_mask(datum, [position != 1 for position in range(len(datum.mask))]) for datum in data]
    loss, gradients = loss_sample_by_sample(spec, device, data, depth)
    assert policy.train(data, 0.0).mtp_loss == pytest.approx(loss, rel=1e-6)
    means = tensors(policy.export_state().moments[0], of_mtp=True)
    assert max(relative_error(means[name] * 10, gradient) for name, gradient in gradients.items()) < 0.02


def test_samples_that_are_neither_checked_nor_backpropagated_still_teach_the_head(policy):
    data = policy.on_policy(PAIRS, ADVANTAGES)
    assert policy.train(data, 0.0, check=False).mtp_loss == policy.train(data, 0.0).mtp_loss


def test_a_transaction_that_fails_takes_back_the_heads_step_too(policy):
    data = policy.on_policy(PAIRS, ADVANTAGES)
    before = fingerprint(policy.export_state())
    with pytest.raises(UserError, match="ZeroDivisionError"), policy.transaction(num_steps=2):
        policy.forward_backward(data, PolicyLoss())
        assert policy.optim_step(1e-2, sync=False).mtp_loss > 0
        policy.forward_backward(data, lambda logprobs, datum: 1 / 0, check=False)
    assert fingerprint(policy.export_state()) == before


def test_a_gradient_that_is_not_finite_moves_neither_adapter(build, spec):
    policy = build(spec)
    before = fingerprint(policy.export_state())
    policy.trainer.apply(inside.poison_gradient, -1)
    with pytest.raises(RunError, match="MTP head's gradient is not finite"):
        policy.train(policy.on_policy(PAIRS, ADVANTAGES), 1e-3)
    assert fingerprint(policy.export_state()) == before


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True, scope="session")
@pytest.mark.parametrize("depth", [1, 3])
def test_on_one_batch_the_heads_gradients_on_a_gpu_are_those_on_a_cpu(build, spec, device, depth):
    policy = build(spec, MtpConfig(depth=depth), max_grad_norm=0)
    data = policy.on_policy(PAIRS, ADVANTAGES)
    loss, gradients = loss_sample_by_sample(spec, torch.device("cpu"), data, depth)
    assert policy.train(data, 0.0).mtp_loss == pytest.approx(loss, rel=2e-3)
    means = tensors(policy.export_state().moments[0], of_mtp=True)
    errors = [relative_error(means[name] * 10, gradient) for name, gradient in gradients.items()]
    print(f"relative errors: median {median(errors):.4f}, largest {max(errors):.4f}")
    assert max(errors) < 0.1
