"""Passes and optimizer steps of the real trainer, on its own logprobs in place of a sampler's."""

import numpy as np
import pytest
import torch

from lockstep.rl.algorithms.losses import PolicyLoss
from lockstep.rl.datum import Datum
from lockstep.rl.errors import ExactnessError, RunError, UserError
from lockstep.trainer.sizing import Savings
from tests.models import CONFIGS, EVERYTHING, make_model, model_spec, random_adapter, random_tokens
from tests.policies import LOSS, fingerprint, with_flipped_bit, with_mask
from tests.rl.kernels.support import relative_error
from tests.trainer import inside

PAIRS = [(random_tokens(n), random_tokens(3 + n % 7, seed=n)) for n in (1, 20, 70, 9)]
ADVANTAGES = [1.0, -1.0, 0.5, -0.25]
UNSCORED = [Datum(prompt, response) for prompt, response in PAIRS]


@pytest.fixture(scope="module")
def spec(models):
    return model_spec(models("vision", "awq"))


@pytest.fixture(scope="module")
def shared_policy(build, spec):
    return build(spec, max_staleness=2)


@pytest.fixture
def policy(shared_policy, spec):
    shared_policy.restart(random_adapter(spec))
    return shared_policy


@pytest.fixture
def data(policy):
    return policy.on_policy(PAIRS, ADVANTAGES)


def step(policy, lr, advantages=ADVANTAGES, loss=LOSS):
    return policy.train(policy.on_policy(PAIRS, advantages), lr, loss)


def gradients(policy):
    found = policy.trainer.apply(inside.gradients)
    return torch.tensor(found.data).view(found.dtype)


def gradient_bits(policy):
    return policy.trainer.apply(inside.gradients).checksum()


def gradients_of(policy, data, loss, **options):
    """Return the unclipped gradients of one call, and use them up."""
    policy.forward_backward(data, loss, **options)
    found = gradients(policy)
    policy.optim_step(0.0)
    return found


def log_likelihood(logprobs, datum):
    return logprobs.sum()


def fail(logprobs, datum):
    raise ValueError("a faulty loss")


@pytest.mark.parametrize(("config", "targets"), [("vision", ("all-linear",)), ("moe", EVERYTHING)])
def test_recompute_changes_no_gradient_bit_and_reaches_every_tensor(build, models, config, targets):
    spec = model_spec(models(config, "awq"), targets)
    recomputing = build(spec, recompute=True)
    keeping = build(spec, recompute=False)
    assert step(recomputing, 0.0) == step(keeping, 0.0)
    assert gradient_bits(recomputing) == gradient_bits(keeping)
    assert all(gradient.any() for gradient in recomputing.trainer.apply(inside.gradients).tensors().values())


def test_recomputing_some_layers_changes_no_gradient_bit(build, spec, policy, data, device):
    partly = build(spec)
    partly.trainer.apply(inside.use_savings, Savings(3))
    assert partly.trainer.apply(inside.layer_calls, data) == [2, 2, 2, 1]
    assert policy.trainer.apply(inside.layer_calls, data) == [2 if device.type == "cpu" else 1] * 4
    assert gradient_bits(partly) == gradient_bits(policy)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True, scope="session")
def test_the_host_does_not_wait_for_the_gpu_in_a_micro_batch(build, device, models):
    policy = build(model_spec(models("real-heads")))
    data = policy.on_policy(PAIRS, ADVANTAGES)
    policy.train(data, 0.0)
    with_four = policy.trainer.apply(inside.waits_for_the_gpu, data)
    with_one = policy.trainer.apply(inside.waits_for_the_gpu, data[:1])
    assert 0 < with_four == with_one


def test_the_token_budget_changes_no_logprob_and_hardly_the_gradient(build, spec, policy, data):
    small_batches = build(spec, tokens_per_batch=16)
    assert policy.train(data, 0.0).check.max_difference == 0
    assert small_batches.train(data, 0.0).check.max_difference == 0
    assert relative_error(gradients(small_batches), gradients(policy)) < 0.01


def test_changing_one_packed_sample_leaves_its_neighbours_alone(policy):
    changed = Datum(random_tokens(70, seed=5), PAIRS[2][1])
    before = policy.logprobs(UNSCORED)
    after = policy.logprobs([*UNSCORED[:2], changed, UNSCORED[3]])
    assert list(map(torch.equal, before, after)) == [True, True, False, True]


def test_a_step_moves_logprobs_the_way_of_their_advantages(policy):
    logprobs_before = policy.logprobs(UNSCORED)
    step(policy, 1e-3)
    for before, after, advantage in zip(logprobs_before, policy.logprobs(UNSCORED), ADVANTAGES, strict=True):
        assert (after - before).sum() * advantage > 0


def test_loaded_masters_survive_a_step_at_learning_rate_zero(policy, spec):
    adapter = random_adapter(spec)
    policy.restart({name: tensor.fill_(0.5) if "lora_B" in name else tensor for name, tensor in adapter.items()})
    assert step(policy, 0.0).grad_norm > 0
    masters = policy.trainer.export_state().masters
    for exported in (masters, policy.trainer.export_adapter(list(masters.shapes))):
        assert all((tensor == 0.5).all() for key, tensor in exported.tensors().items() if "lora_B" in key)


def test_another_trainer_continues_from_the_state_bit_for_bit(build, spec, policy):
    other = build(spec)
    other.restart(random_adapter(spec, seed=1))
    step(other, 1e-2)
    for _ in range(2):
        step(policy, 1e-3)
    other.load_state(policy.export_state(), policy.weight_version)
    assert [step(policy, 1e-3) for _ in range(2)] == [step(other, 1e-3) for _ in range(2)]
    assert fingerprint(policy.export_state()) == fingerprint(other.export_state())
    assert other.export_state().num_updates == 4


def test_zero_advantages_give_exactly_no_gradient_though_the_checkpoint_has_mtp(policy):
    assert policy.model.checkpoint.geometry.num_mtp_layers == 1
    assert not policy.trainer.apply(inside.has_mtp_block)
    assert step(policy, 1e-3, advantages=[0.0] * 4).grad_norm == 0  # without a backward pass
    assert not gradients_of(policy, policy.on_policy(PAIRS, [0.0] * 4), LOSS).any()


def test_data_outside_the_minibatch_skip_the_backward_pass_but_not_the_check(build, spec, data):
    policy = build(spec, max_grad_norm=0.0)
    policy.trainer.apply(inside.start_counting_rows)
    policy.train_minibatches(data, [[0, 3]], 0.0)
    rows = policy.trainer.apply(getattr, "backpropagated_rows")
    assert sum(rows) == data[0].num_input_tokens + data[3].num_input_tokens
    among_four = gradient_bits(policy)
    policy.train([data[0], data[3]], 0.0)
    assert gradient_bits(policy) == among_four
    with pytest.raises(ExactnessError, match="sample 2, response token 0"):
        policy.train_minibatches(with_flipped_bit(data, index=2), [[0, 3]], 0.0)


def test_a_stale_sample_is_checked_under_the_adapter_that_drew_it(policy):
    first = policy.on_policy(PAIRS, ADVANTAGES)
    policy.train(first, 1e-2)
    second = policy.on_policy(PAIRS, ADVANTAGES)
    assert policy.check_stale(first, weight_version=0, only=range(4)).max_difference == 0
    policy.train(first, 1e-2, check=False)
    with pytest.raises(ExactnessError, match="sample 0"):
        policy.check_stale(second, weight_version=0, only=range(4))
    planted = with_flipped_bit(second, index=3)
    with pytest.raises(ExactnessError, match="sample 3, response token 0"):
        policy.check_stale(planted, weight_version=1, only=[1, 2, 3])
    assert policy.check_stale(planted, weight_version=1, only=[0, 1, 2]).max_difference == 0
    assert policy.train(planted, 0.0, check=False).metrics["num_clipped"] > 0  # under the present adapter again


def test_the_kl_reference_is_the_model_without_its_adapter(policy, spec):
    loss = PolicyLoss(kl_coef=0.5)
    adapted = policy.logprobs(UNSCORED)
    update = step(policy, 0.0, advantages=[0.0] * 4, loss=loss)
    policy.restart(spec.adapter.fresh(0))
    gaps = list(map(torch.sub, policy.logprobs(UNSCORED), adapted))
    wanted = sum(float((gap.exp() - gap - 1).mean()) for gap in gaps) / 4
    assert update.metrics["kl_loss"] == pytest.approx(wanted, rel=1e-4)
    assert update.loss == pytest.approx(0.5 * update.metrics["kl_loss"])
    assert update.grad_norm > 0
    assert step(policy, 0.0, loss=loss).metrics["kl_loss"] == 0


def test_a_gradient_that_is_not_finite_never_reaches_the_adapter(build, spec):
    policy = build(spec)
    before = fingerprint(policy.export_state())
    policy.trainer.apply(inside.poison_gradient)
    with pytest.raises(RunError, match="gradient is not finite"):
        step(policy, 1e-3)
    assert fingerprint(policy.export_state()) == before


def test_megatron_itself_does_no_arithmetic_on_the_way_to_a_logprob(policy):
    seen = policy.trainer.apply(inside.float_ops, UNSCORED)
    assert "add" in seen["other"]
    assert seen["megatron"] <= {"clone", "empty", "zeros"}


def test_ids_beyond_the_tokenizer_and_vision_placeholders_train(build, tmp_path):
    config = CONFIGS["text"] | dict(vocab_size=248320, hidden_size=32, tie_word_embeddings=True)
    policy = build(model_spec(make_model(tmp_path / "wide", config)))
    (datum,) = policy.on_policy([((1, 2), (248090, 248056, 248057, 248046))], [1.0])
    assert torch.tensor(datum.sampled_logprobs).isfinite().all()
    assert 0 < policy.train([datum], 1e-3).grad_norm < 1e3


def test_two_calls_add_up_to_the_gradient_of_one_and_a_step_uses_it_up(policy, data):
    whole = gradients_of(policy, data, LOSS)
    policy.forward_backward(data[:2], LOSS)
    policy.logprobs(data, reference=True)  # it borrows the adapter's buffers
    assert relative_error(gradients_of(policy, data[2:], LOSS), whole) < 0.01
    assert torch.equal(gradients_of(policy, data, LOSS), whole)
    with pytest.raises(UserError, match="no gradients to apply"):
        policy.optim_step(0.0)


def test_a_failed_check_outlasts_later_calls_until_the_step_has_refused(policy, data):
    before = fingerprint(policy.export_state())
    assert policy.forward_backward(with_flipped_bit(data, index=1), LOSS).check.failure
    assert policy.forward_backward(data, LOSS).check.failure is None
    with pytest.raises(ExactnessError, match="sample 1, response token 0"):
        policy.optim_step(1e-3)
    assert fingerprint(policy.export_state()) == before
    assert policy.train(data, 1e-3).grad_norm > 0


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda logprobs, datum: -logprobs, r"one number as its loss, such as a sum, not a tensor of shape \[3\]"),
        (lambda logprobs, datum: None, "one number as its loss, such as a sum, not None"),
        (lambda logprobs, datum: (logprobs.sum(), {"ratios": logprobs}), "one number as its ratios"),
        (lambda logprobs, datum: logprobs.sum().item(), "The loss has no gradient"),
        (lambda logprobs, datum: logprobs.sum().detach(), "The loss has no gradient"),
        (lambda logprobs, datum: datum.advantage, "no array named advantage. It has: .*advantages"),
    ],
    ids=["a vector", "nothing", "a vector as a metric", "a float", "detached", "a typo"],
)
def test_a_loss_that_fails_is_refused_and_discards_the_gradients(policy, data, loss, message):
    wanted = gradients_of(policy, data[:1], LOSS)
    policy.forward_backward(data, LOSS)
    with pytest.raises(UserError, match=message):
        policy.forward_backward(data, loss)
    with pytest.raises(UserError, match="no gradients to apply"):
        policy.optim_step(0.0)
    assert torch.equal(gradients_of(policy, data[:1], LOSS), wanted)


@pytest.mark.parametrize("constant", [0, np.float32(0), torch.tensor(0.0)], ids=repr)
def test_a_loss_of_zero_skips_a_datum(policy, constant):
    assert policy.forward_backward(UNSCORED, lambda logprobs, datum: constant).loss == 0
    assert policy.optim_step(1e-3).grad_norm == 0


def test_a_loss_may_work_in_place(policy, data):
    def in_place(logprobs, datum):
        logprobs -= datum.sampled_logprobs
        return (logprobs * datum.advantages.clamp_(-0.5, 0.5) + datum.entropies.neg_()).sum()

    def on_copies(logprobs, datum):
        log_ratios = logprobs - datum.sampled_logprobs
        return (log_ratios * datum.advantages.clamp(-0.5, 0.5) - datum.entropies).sum()

    wanted = gradients_of(policy, data, on_copies, entropies=True)
    assert torch.equal(gradients_of(policy, data, in_place, entropies=True), wanted)


def test_masked_tokens_are_context_that_neither_the_loss_nor_the_check_sees(policy):
    (plain,) = policy.as_if_sampled([Datum(random_tokens(9), random_tokens(5))])
    mask = torch.tensor([False, True, False, True, True])
    masked = with_mask(plain, mask).with_arrays(sampled_logprobs=plain.sampled_logprobs * mask.numpy())
    assert torch.equal(policy.logprobs([masked])[0], torch.tensor(masked.sampled_logprobs))

    def report(logprobs, datum):
        return logprobs.sum(), {"length": len(logprobs), "sum_of_ids": datum.response_tokens.sum()}

    result = policy.forward_backward([masked], report)
    assert (result.check.num_tokens, result.check.failure) == (3, None)
    assert result.metrics == {"length": 3, "sum_of_ids": plain.response_tokens[mask].sum()}
    found = gradients(policy)
    policy.optim_step(0.0)
    weighted = plain.with_arrays(weights=mask)
    wanted = gradients_of(policy, [weighted], lambda logprobs, datum: (logprobs * datum.weights).sum())
    assert relative_error(found, wanted) < 0.01


def test_the_data_of_one_call_may_have_different_arrays(policy, data):
    mixed = [data[0], UNSCORED[1].with_arrays(rank=3), UNSCORED[2], UNSCORED[3].with_arrays(rank=0.5, is_good=True)]

    def report(logprobs, datum):
        return logprobs.sum(), {name: datum.arrays[name][0] for name in ("rank", "is_good") if name in datum.arrays}

    result = policy.forward_backward(mixed, report)
    assert result.metrics == {"rank": 3.5, "is_good": 1}
    assert result.check.num_tokens == data[0].num_scored_tokens
    with pytest.raises(UserError, match=r"no array named advantages\. It has: prompt_tokens, response_tokens"):
        policy.forward_backward(mixed[2:3], lambda logprobs, datum: datum.advantages.sum())


@pytest.mark.parametrize("num_earlier_steps", [0, 1])
def test_a_transaction_that_fails_in_its_second_step_restores_every_byte(policy, num_earlier_steps):
    for _ in range(num_earlier_steps):
        step(policy, 1e-3)
    before = policy.export_state()
    with pytest.raises(ValueError, match="a faulty loss"), policy.transaction(num_steps=2):
        for loss in (log_likelihood, fail):
            policy.forward_backward(UNSCORED, loss)
            policy.optim_step(1e-2, sync=False)
    assert fingerprint(policy.export_state()) == fingerprint(before)

    step(policy, 1e-3)
    after_the_failure = fingerprint(policy.export_state())
    policy.load_state(before, num_earlier_steps)
    step(policy, 1e-3)
    assert fingerprint(policy.export_state()) == after_the_failure


def test_a_transaction_of_one_step_that_fails_after_it_cannot_be_saved(policy):
    with pytest.raises(ValueError, match="afterwards"), policy.transaction(num_steps=1):
        policy.forward_backward(UNSCORED, log_likelihood)
        policy.optim_step(1e-2, sync=False)
        raise ValueError("afterwards")
    with pytest.raises(RunError, match="cannot be saved"):
        policy.export_state()
