from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.algorithms.losses import Objective
from lockstep.rl.errors import ExactnessError, RunError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.trainer.batching import pack, share_out
from tests.hosts import make_trainer, on_policy
from tests.models import CONFIGS, EVERYTHING, make_model, model_spec, random_adapter, random_tokens
from tests.rl.kernels.support import relative_error
from tests.trainer import inside

PAIRS = [(random_tokens(n), random_tokens(3 + n % 7, seed=n)) for n in (1, 20, 70, 9)]
ADVANTAGES = [1.0, -1.0, 0.5, -0.25]


@pytest.fixture(scope="module")
def spec(models):
    return model_spec(models("vision", "awq"))


@pytest.fixture
def build(trainer_host, device, spec):
    return lambda adapter=None, **config: make_trainer(
        trainer_host, spec, device, adapter or random_adapter(spec), **config
    )


def step(trainer, lr, advantages=ADVANTAGES):
    return trainer.train(on_policy(trainer, PAIRS, advantages), lr)


def flat(bundle):
    return torch.tensor(bundle.data).view(bundle.dtype)


@given(lengths=st.lists(st.integers(1, 150), min_size=1, max_size=30), budget=st.integers(1, 200))
def test_packing_keeps_every_sample_and_the_budget(lengths, budget):
    bins = pack(lengths, budget)
    assert sorted(index for indices in bins for index in indices) == list(range(len(lengths)))
    assert all(len(indices) == 1 or sum(lengths[i] for i in indices) <= budget for indices in bins)
    assert sum(sum(lengths[i] for i in indices) <= budget / 2 for indices in bins) <= 1


@given(lengths=st.lists(st.integers(1, 150), max_size=30), budget=st.integers(1, 400), num_ranks=st.integers(1, 5))
def test_ranks_get_as_many_micro_batches_and_nearly_as_many_tokens(lengths, budget, num_ranks):
    shares = share_out(lengths, budget, num_ranks)
    totals = [sum(lengths[index] for indices in bins for index in indices) for bins in shares]
    assert sorted(index for bins in shares for indices in bins for index in indices) == list(range(len(lengths)))
    assert len(set(map(len, shares))) == 1 and max(totals) - min(totals) <= max(lengths, default=0)


@pytest.mark.parametrize(("config", "targets"), [("vision", ("all-linear",)), ("moe", EVERYTHING)])
def test_recompute_changes_no_gradient_bit_and_reaches_every_tensor(trainer_host, device, models, config, targets):
    spec = model_spec(models(config, "awq"), targets)
    with_it, without = (
        make_trainer(trainer_host, spec, device, random_adapter(spec), recompute=r) for r in (True, False)
    )
    assert step(with_it, 0.0) == step(without, 0.0)
    assert with_it.apply(inside.gradients).checksum() == without.apply(inside.gradients).checksum()
    assert all(gradient.any() for gradient in with_it.apply(inside.gradients).tensors().values())


def test_recomputing_some_layers_changes_no_gradient_bit(build, device):
    default = build()
    some = build()
    some.apply(inside.recompute_only, 3)
    examples = on_policy(some, PAIRS, ADVANTAGES)
    assert some.apply(inside.layer_calls, examples) == [2, 2, 2, 1]
    assert default.apply(inside.layer_calls, examples) == [2 if device.type == "cpu" else 1] * 4
    assert some.apply(inside.gradients).checksum() == default.apply(inside.gradients).checksum()


@pytest.mark.parametrize(
    "device", [pytest.param(torch.device("cuda"), marks=pytest.mark.gpu)], indirect=True, ids=["cuda"]
)
def test_the_host_does_not_wait_for_the_card_in_a_micro_batch(trainer_host, device, models):
    spec = model_spec(models("real-heads"))
    trainer = make_trainer(trainer_host, spec, device, random_adapter(spec))
    trainer.train(examples := on_policy(trainer, PAIRS, ADVANTAGES), 0.0)
    assert (
        0 < trainer.apply(inside.waits_for_the_card, examples) == trainer.apply(inside.waits_for_the_card, examples[:1])
    )


def test_the_token_budget_changes_no_logprob_and_hardly_the_gradient(build):
    whole = build()
    cut = build(tokens_per_batch=16)
    examples = on_policy(whole, PAIRS, ADVANTAGES)
    assert whole.train(examples, 0.0).logprob_max_diff == cut.train(examples, 0.0).logprob_max_diff == 0
    assert relative_error(flat(cut.apply(inside.gradients)), flat(whole.apply(inside.gradients))) < 0.01


def test_changing_one_packed_sample_leaves_its_neighbours_alone(build):
    trainer = build()
    before = on_policy(trainer, PAIRS, ADVANTAGES)
    after = on_policy(trainer, [*PAIRS[:2], (random_tokens(70, seed=5), PAIRS[2][1]), PAIRS[3]], ADVANTAGES)
    assert [a.logprobs == b.logprobs for a, b in zip(before, after, strict=True)] == [True, True, False, True]


def test_a_step_moves_logprobs_the_way_of_their_advantages(build):
    trainer = build()
    before = on_policy(trainer, PAIRS, ADVANTAGES)
    step(trainer, 1e-3)
    changes = [
        sum(a.logprobs) - sum(b.logprobs) for a, b in zip(on_policy(trainer, PAIRS, ADVANTAGES), before, strict=True)
    ]
    assert all(change * advantage > 0 for change, advantage in zip(changes, ADVANTAGES, strict=True))


def test_loaded_masters_survive_a_step_at_learning_rate_zero(build, spec):
    trainer = build(
        {name: torch.full_like(t, 0.5) if "lora_B" in name else t for name, t in random_adapter(spec).items()}
    )
    assert step(trainer, 0.0).grad_norm > 0
    for bundle in (trainer.export_state().masters, trainer.export_adapter(list(trainer.export_state().masters.shapes))):
        assert all((tensor == 0.5).all() for key, tensor in bundle.tensors().items() if "lora_B" in key)


def test_another_trainer_continues_from_the_state_bit_for_bit(build, spec):
    first = build()
    second = build(random_adapter(spec, seed=1))
    step(first, 1e-3), step(first, 1e-3), step(second, 1e-2)
    second.load_state(first.export_state())
    assert [step(first, 1e-3) for _ in range(2)] == [step(second, 1e-3) for _ in range(2)]
    a = first.export_state()
    b = second.export_state()
    assert [x.checksum() for x in (a.masters, *a.moments)] == [x.checksum() for x in (b.masters, *b.moments)]
    assert a.num_updates == b.num_updates == 4


def test_zero_advantages_give_exactly_no_gradient_though_the_checkpoint_has_mtp(build, spec):
    trainer = build()
    assert Checkpoint(spec.folder).geometry.num_mtp_layers == 1 and not trainer.apply(inside.has_mtp_block)
    assert step(trainer, 1e-3, advantages=[0.0] * 4).grad_norm == 0


def test_samples_without_an_advantage_skip_the_backward_pass_but_not_the_check(build):
    trainer = build(max_grad_norm=0.0)
    examples = on_policy(trainer, PAIRS, [1.0, 0.0, 0.0, -1.0])
    assert trainer.apply(inside.rows_backpropagated, examples) == len(examples[0].inputs) + len(examples[3].inputs)
    among_four = flat(trainer.apply(inside.gradients))
    trainer.train([examples[0], examples[3]], 0.0)
    assert torch.equal(among_four, flat(trainer.apply(inside.gradients)))
    examples[2] = replace(examples[2], logprobs=(-1.0, *examples[2].logprobs[1:]))
    with pytest.raises(ExactnessError, match="sample 2, response token 0"):
        trainer.train(examples, 0.0)


def test_a_stale_sample_is_checked_under_the_adapter_that_drew_it(build):
    trainer = build()
    first = on_policy(trainer, PAIRS, ADVANTAGES)
    trainer.train(first, 1e-2, 0, 2)
    second = on_policy(trainer, PAIRS, ADVANTAGES)
    assert trainer.train(first, 1e-2, 1, 2).logprob_max_diff == 0
    with pytest.raises(ExactnessError, match="sample 0"):
        trainer.train(second, 0.0, 2, 2)
    planted = [*second[:3], replace(second[3], logprobs=(-1.0, *second[3].logprobs[1:]))]
    with pytest.raises(ExactnessError, match="sample 3, response token 0"):
        trainer.train([replace(planted[0], is_checked=False), *planted[1:]], 0.0, 1, 2)
    assert trainer.train([*planted[:3], replace(planted[3], is_checked=False)], 0.0, 1, 2).pg_clipfrac > 0


def test_the_kl_reference_is_the_model_without_its_adapter(build, spec):
    adapted, base = (build(a, objective=Objective(kl_coef=0.5)) for a in (None, spec.adapter.fresh(0)))
    gaps = [
        torch.tensor(b.logprobs) - torch.tensor(a.logprobs)
        for a, b in zip(on_policy(adapted, PAIRS, ADVANTAGES), on_policy(base, PAIRS, ADVANTAGES), strict=True)
    ]
    stats = step(adapted, 0.0, advantages=[0.0] * 4)
    assert stats.kl_loss == pytest.approx(sum(float((gap.exp() - gap - 1).mean()) for gap in gaps) / 4, rel=1e-4)
    assert stats.loss == pytest.approx(0.5 * stats.kl_loss) and stats.grad_norm > 0
    assert step(base, 0.0).kl_loss == 0


def test_a_gradient_that_is_not_finite_never_reaches_the_adapter(build):
    trainer = build()
    before = trainer.export_state().masters.checksum()
    trainer.apply(inside.poison_gradient)
    with pytest.raises(RunError, match="gradient is not finite"):
        step(trainer, 1e-3)
    assert trainer.export_state().masters.checksum() == before


def test_megatron_itself_does_no_arithmetic_on_the_way_to_a_logprob(build):
    trainer = build()
    seen = trainer.apply(inside.float_ops, on_policy(trainer, PAIRS, ADVANTAGES))
    assert "add" in seen["other"] and seen["megatron"] <= {"clone", "empty", "zeros"}


def test_ids_beyond_the_tokenizer_and_vision_placeholders_train(trainer_host, device, tmp_path):
    config = CONFIGS["text"] | dict(vocab_size=248320, hidden_size=32, tie_word_embeddings=True)
    spec = model_spec(make_model(tmp_path / "wide", config))
    trainer = make_trainer(trainer_host, spec, device, random_adapter(spec))
    (example,) = on_policy(trainer, [((1, 2), (248090, 248056, 248057, 248046))], [1.0])
    assert torch.tensor(example.logprobs).isfinite().all()
    assert 0 < trainer.train([example], 1e-3).grad_norm < 1e3
