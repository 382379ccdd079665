"""Each algorithm through the real trainer, against its paper's loss differentiated by transformers + PEFT."""

from dataclasses import replace
from itertools import batched

import pytest
import torch
from safetensors.torch import load_file

from lockstep.rl.algorithms.losses import Objective
from lockstep.rl.algorithms.table import ALGORITHMS, algorithm_of, to_examples
from lockstep.rl.config import Config, LossConfig
from lockstep.rl.errors import ExactnessError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.peft_format import write_adapter
from lockstep.rl.kernels import ops
from tests import peft_reference
from tests.hosts import make_trainer, on_policy
from tests.models import model_spec, random_adapter, random_tokens
from tests.papers import paper_loss
from tests.rl.kernels.support import relative_error
from tests.samples import scored
from tests.trainer import inside

PAIRS = [(random_tokens(n), random_tokens(length, seed=n)) for n, length in ((3, 4), (9, 30), (20, 17), (5, 8))]
REWARDS = [0.0, 3.0, 0.5, 0.0]


@pytest.fixture(scope="module")
def spec(models):
    return model_spec(models("text"))


@pytest.fixture
def build(trainer_host, device, spec):
    return lambda **config: make_trainer(trainer_host, spec, device, random_adapter(spec), **config)


@pytest.fixture
def peft(spec, tmp_path):
    write_adapter(
        tmp_path, random_adapter(spec), spec.adapter, str(spec.folder), Checkpoint(spec.folder).geometry.family
    )
    return peft_reference.load(spec.folder, tmp_path, torch.float32)


def flat_gradient(trainer, spec, folder):
    """In the order of PEFT's names."""
    checkpoint = Checkpoint(spec.folder)
    found = trainer.apply(inside.gradients).renamed(checkpoint.names.to_serving).tensors()
    write_adapter(folder, found, spec.adapter, str(spec.folder), checkpoint.geometry.family)
    return flat(load_file(folder / "adapter_model.safetensors"))


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_algorithms_gradient_is_its_papers_under_any_token_budget(build, peft, spec, tmp_path_factory, algorithm):
    config = Config(algorithm=algorithm, max_new_tokens=64)
    gradients = []
    losses = []
    for budget in (1000, 40, 1):
        trainer = build(objective=algorithm_of(config).objective, tokens_per_batch=budget, max_grad_norm=0.0)
        drawn = zip(REWARDS, on_policy(trainer, PAIRS, REWARDS), strict=True)
        samples = [scored(reward, e.logprobs, e.prompt_tokens, e.response_tokens) for reward, e in drawn]
        losses.append(trainer.train(to_examples(list(batched(samples, 2)), config), 0.0).loss)
        gradients.append(flat_gradient(trainer, spec, tmp_path_factory.mktemp("gradient")))

    new = [list(peft_reference.logprobs(peft, *pair, 0.7)) for pair in PAIRS]
    old = [[logprob.detach() for logprob in sample] for sample in new]
    wanted = paper_loss(algorithm, *(list(batched(values, 2)) for values in (REWARDS, new, old)), 64, torch.exp)
    wanted.backward()
    assert losses == pytest.approx([wanted.item()] * 3, abs=1e-6)
    assert relative_error(gradients[0], flat(peft_reference.gradients(peft))) < 0.04
    assert all(relative_error(other, gradients[0]) < 0.01 for other in gradients[1:])


@pytest.mark.parametrize("term", ["kl", "entropy"])
def test_kl_and_entropy_and_their_gradients_leave_out_observations(build, peft, spec, tmp_path_factory, term):
    objective = algorithm_of(Config(loss=LossConfig(**{f"{term}_coef": 0.5}))).objective
    masks = [tuple(int(i % 4 in (0, 3)) for i in range(len(response))) for _, response in PAIRS]
    wanted = 0
    for (prompt, response), mask in zip(PAIRS, masks, strict=True):
        if term == "kl":
            with peft.disable_adapter(), torch.no_grad():
                base = peft_reference.logprobs(peft, prompt, response, 0.7)
            ratio = (base - peft_reference.logprobs(peft, prompt, response, 0.7)).exp()
            values = ratio - ratio.log() - 1
        else:
            logits = peft(input_ids=torch.tensor([prompt + response]), use_cache=False).logits[0, len(prompt) - 1 : -1]
            values = -torch.distributions.Categorical(logits=logits / 0.7).entropy()
        wanted = wanted + 0.5 * values[torch.tensor(mask).bool()].mean() / len(PAIRS)
    wanted.backward()
    for budget in (1000, 1):
        trainer = build(objective=objective, tokens_per_batch=budget, max_grad_norm=0.0)
        examples = [
            replace(e, loss_mask=mask, weight=1 / (sum(mask) * len(PAIRS)))
            for e, mask in zip(on_policy(trainer, PAIRS, [0.0] * 4), masks, strict=True)
        ]
        stats = trainer.train(examples, 0.0)
        assert stats.loss == pytest.approx(wanted.item(), rel=0.03)
        assert stats.loss == pytest.approx(0.5 * (stats.kl_loss - stats.entropy_loss))
        found = flat_gradient(trainer, spec, tmp_path_factory.mktemp("gradient"))
        assert relative_error(found, flat(peft_reference.gradients(peft))) < 0.06


def test_entropy_and_its_gradient_across_chunks(device):
    generator = torch.Generator().manual_seed(0)
    hidden, head = (torch.randn(n, 32, generator=generator).bfloat16() for n in (ops.LOGITS_CHUNK + 5, 100))
    ours = hidden.to(device, copy=True).requires_grad_()
    exact = hidden.double().requires_grad_()
    found = ops.entropies(ours, head.to(device), 3.0)
    wanted = torch.distributions.Categorical(logits=exact @ head.double().T / 3).entropy()
    (found.sum() + wanted.sum().to(device)).backward()
    assert (
        relative_error(found.detach().cpu(), wanted.detach()) < 1e-5
        and relative_error(ours.grad.cpu(), exact.grad) < 0.01
    )


def test_later_updates_are_off_policy_and_checked_before_the_first(build):
    trainer = build(objective=Objective(clip_low=0.01, clip_high=0.01))
    twin = build()
    first = on_policy(trainer, PAIRS, [1.0, -1.0, 1.0, -1.0])
    second = [replace(example, update=1) for example in first]
    planted = replace(second[3], logprobs=(-1.0, *second[3].logprobs[1:]))
    with pytest.raises(ExactnessError, match="sample 7, response token 0"):
        trainer.train([*first, *second[:3], planted], 1e-3)
    assert trainer.export_state().num_updates == 0

    twin.train(first, 1e-3)
    moved = zip(first, twin.logprobs(first), strict=True)
    ratios = [(e, (now - torch.tensor(e.logprobs)).exp()) for e, now in moved]
    clipped = sum(int((e.advantage * (ratio - 1) > 0.01).sum()) for e, ratio in ratios)
    gains = [e.weight * torch.minimum(e.advantage * r, e.advantage * r.clamp(0.99, 1.01)).sum() for e, r in ratios]
    stats = trainer.train([*first, *second], 1e-3)
    assert (trainer.export_state().num_updates, stats.logprob_max_diff) == (2, 0)
    assert stats.pg_clipfrac == clipped / (2 * sum(len(response) for _, response in PAIRS)) > 0
    assert stats.pg_loss == pytest.approx(-float(sum(gains)) / 2, abs=1e-6)


def test_the_gradient_is_clipped_to_its_norm(build):
    trainer = build(max_grad_norm=0.01)
    assert trainer.train(on_policy(trainer, PAIRS, REWARDS), 0.0).grad_norm > 0.1
    assert float(flat(trainer.apply(inside.gradients).tensors()).norm()) == pytest.approx(0.01, rel=1e-4)
