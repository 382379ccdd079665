"""The MTP head learns from the policy, and the policy not from it."""

from dataclasses import replace
from itertools import pairwise
from statistics import median

import pytest
import torch

from lockstep.rl.algorithms.losses import Objective
from lockstep.rl.errors import RunError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.weights import Weights
from lockstep.rl.kernels import ops
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model.decoder import Decoder, MtpHead
from lockstep.rl.model.names import is_mtp
from lockstep.rl.model.projection import projections
from tests.hosts import make_trainer, on_policy
from tests.models import EVERYTHING, model_spec, random_adapter, random_tokens, with_mtp
from tests.rl.kernels.support import relative_error
from tests.trainer import inside

PAIRS = [(random_tokens(n), random_tokens(3 + n % 7, seed=n)) for n in (1, 2, 70, 9)]
ADVANTAGES = [1.0, -1.0, 0.0, -0.25]


@pytest.fixture(scope="module", params=[("vision", "awq"), ("moe", "awq+mtp"), ("moe", None)], ids=str)
def spec(request, models):
    return with_mtp(model_spec(models(*request.param), EVERYTHING if "moe" in request.param else ("all-linear",)))


@pytest.fixture
def build(trainer_host, device):
    def build(spec, objective=None, **config):
        return make_trainer(trainer_host, spec, device, random_adapter(spec), 0.7, objective, **config)

    return build


def tensors(bundle, spec, of_mtp):
    named = bundle.renamed(Checkpoint(spec.folder).names.to_serving).tensors()
    return {name: tensor for name, tensor in named.items() if is_mtp(name) == of_mtp}


def test_five_steps_leave_the_same_policy_bytes_and_the_mtp_loss_falls(build, spec):
    """With a clip that acts, two updates a step and a KL pass, since each could carry the head into the policy."""
    objective = Objective(kl_coef=0.1, mtp_depth=2, mtp_lr=3e-3)
    runs = []
    for own in (spec, replace(spec, adapter=spec.adapter.policy)):
        trainer = build(own, objective, max_grad_norm=0.01, tokens_per_batch=80)
        stats = []
        for _ in range(5):
            batch = [replace(e, update=i % 2) for i, e in enumerate(on_policy(trainer, PAIRS, ADVANTAGES))]
            stats.append(trainer.train(batch, 1e-3))
        state = trainer.export_state()
        runs.append((stats, [tensors(bundle, spec, False) for bundle in (state.masters, *state.moments)]))
    (stats, policy), (plain_stats, plain_policy) = runs
    torch.testing.assert_close(policy, plain_policy, rtol=0, atol=0)
    assert [replace(one, mtp_loss=None) for one in stats] == plain_stats and stats[0].grad_norm > 0.01
    assert all(later.mtp_loss < earlier.mtp_loss for earlier, later in pairwise(stats))


def test_without_advantages_every_mtp_tensor_has_a_gradient_and_no_other(build, spec):
    trainer = build(spec)
    assert trainer.train(on_policy(trainer, PAIRS, [0.0] * len(PAIRS)), 1e-3).grad_norm == 0
    means = trainer.export_state().moments[0]
    assert not any(mean.any() for mean in tensors(means, spec, False).values())
    assert [bool(mean.any()) for mean in tensors(means, spec, True).values()] == [True] * 16


def loss_sample_by_sample(spec, device, batch, depth):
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
    for example in batch:
        tokens = torch.tensor(example.prompt_tokens + example.response_tokens, device=device)
        is_sampled = torch.tensor([False] * len(example.prompt_tokens) + list(map(bool, example.loss_mask)))
        with torch.no_grad():
            hidden = decoder(tokens[:-1], Sequences.whole([len(tokens) - 1], device))
        for ahead in range(1, min(depth, len(tokens) - 2) + 1):
            rows = Sequences.whole([len(hidden) - 1], device)
            hidden = head(decoder.embedding[tokens[ahead:-1]], hidden[:-1], rows)
            terms.append(ops.token_logprobs(hidden, decoder.head, tokens[ahead + 1 :], 0.7)[is_sampled[ahead + 1 :]])
    (loss := -torch.cat(terms).mean()).backward()
    return float(loss.detach()), {name: master.grad.cpu() for name, master in masters.items()}


@pytest.mark.parametrize(("depth", "budget"), [(1, 1000), (3, 1000), (3, 10)])
def test_the_loss_stops_at_sample_boundaries_and_skips_observations(build, spec, device, depth, budget):
    trainer = build(spec, Objective(mtp_depth=depth), tokens_per_batch=budget, max_grad_norm=0)
    batch = on_policy(trainer, PAIRS, ADVANTAGES)
    batch = [replace(e, loss_mask=tuple(int(i != 1) for i in range(len(e.logprobs)))) for e in batch]
    loss, gradients = loss_sample_by_sample(spec, device, batch, depth)
    assert trainer.train(batch, 0.0).mtp_loss == pytest.approx(loss, rel=1e-6)
    means = tensors(trainer.export_state().moments[0], spec, True)
    assert max(relative_error(means[name] * 10, gradient) for name, gradient in gradients.items()) < 0.02


def test_stale_samples_all_teach_the_head(build, spec):
    trainer = build(spec)
    batch = on_policy(trainer, PAIRS, ADVANTAGES)
    fresh = trainer.train(batch, 0.0, 0, 1)
    stale = trainer.train([replace(e, is_checked=i == 0) for i, e in enumerate(batch)], 0.0, 1, 1)
    assert stale.mtp_loss == fresh.mtp_loss


def test_a_gradient_that_is_not_finite_moves_neither_adapter(build, spec):
    trainer = build(spec)
    before = trainer.export_state().masters.checksum()
    trainer.apply(inside.poison_gradient, -1)
    with pytest.raises(RunError, match="MTP head's gradient is not finite"):
        trainer.train(on_policy(trainer, PAIRS, ADVANTAGES), 1e-3)
    assert trainer.export_state().masters.checksum() == before


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True, scope="session")
@pytest.mark.parametrize("depth", [1, 3])
def test_on_one_batch_the_heads_gradients_on_a_gpu_are_those_on_a_cpu(build, spec, device, depth):
    trainer = build(spec, Objective(mtp_depth=depth), max_grad_norm=0)
    batch = [replace(e, loss_mask=(1,) * len(e.logprobs)) for e in on_policy(trainer, PAIRS, ADVANTAGES)]
    loss, gradients = loss_sample_by_sample(spec, torch.device("cpu"), batch, depth)
    assert trainer.train(batch, 0.0).mtp_loss == pytest.approx(loss, rel=2e-3)
    means = tensors(trainer.export_state().moments[0], spec, True)
    errors = [relative_error(means[name] * 10, gradient) for name, gradient in gradients.items()]
    print(f"relative errors: median {median(errors):.4f}, largest {max(errors):.4f}")
    assert max(errors) < 0.1
