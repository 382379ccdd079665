"""The real trainer with too little memory: offloading, and doing a pass again with less."""

import pytest
import torch

from lockstep.rl.config import MtpConfig
from lockstep.rl.datum import Datum
from lockstep.rl.errors import RunError
from lockstep.trainer.sizing import Savings
from tests.models import EVERYTHING, model_spec, random_tokens, with_mtp
from tests.policies import fingerprint
from tests.trainer import inside

DATA = [Datum(random_tokens(30, seed), random_tokens(11, seed)) for seed in range(4)]  # 40 rows each


def log_likelihood(logprobs, datum):
    return logprobs.sum()


@pytest.fixture(scope="module")
def spec(models):
    return with_mtp(model_spec(models("moe", "awq"), EVERYTHING))


def two_calls_and_a_step(policy, between=lambda: None):
    policy.reset()
    policy.forward_backward(DATA, log_likelihood)
    between()
    result = policy.forward_backward(DATA, log_likelihood)
    stats = policy.optim_step(1e-2)
    return result.loss, stats, fingerprint(policy.export_state())


def fail_in_backward(trainer, call, num_failures):
    """Run out of memory in the first layer's backward pass, when all others have added their gradients."""
    calls = []

    def fail(gradient):
        calls.append(None)
        if call <= len(calls) < call + num_failures:
            raise torch.OutOfMemoryError("made up")

    next(iter(trainer.state.masters.values())).register_hook(fail)


def fail_above(trainer, most_rows):
    def fail(module, args, output):
        if len(output) > most_rows:
            raise RuntimeError("CUDA error: out of memory")

    trainer.model.module.embedding.register_forward_hook(fail)


def test_offloading_and_a_redone_pass_change_no_bit_even_of_earlier_gradients(build, spec):
    policy = build(spec, MtpConfig(train=True), tokens_per_batch=80)
    expected = two_calls_and_a_step(policy)
    assert two_calls_and_a_step(policy, lambda: policy.trainer.apply(fail_in_backward, 2, 1)) == expected
    assert policy.trainer.apply(lambda trainer: trainer.passes.plan.room) < 1e12

    policy.trainer.apply(inside.use_savings, Savings(2, offloads=True))
    assert two_calls_and_a_step(policy) == expected


def test_micro_batches_are_halved_until_they_fit_and_one_sample_that_does_not_is_named(build, spec):
    policy = build(spec, MtpConfig(train=True))
    expected = policy.logprobs(DATA)
    policy.trainer.apply(fail_above, 50)
    assert all(map(torch.equal, policy.logprobs(DATA), expected))
    assert policy.trainer.apply(lambda trainer: trainer.passes.plan.tokens_per_batch) == 40
    with pytest.raises(RunError, match="ran out of memory on one sample of 61 tokens"):
        policy.logprobs([Datum(random_tokens(60), [1])])


def allow_only(trainer, num_bytes):
    from lockstep.rl.memory.usage import limit_allocator

    torch.cuda.empty_cache()
    limit_allocator(trainer.device, torch.cuda.memory_reserved() + num_bytes)


def peak_of_a_pass(trainer):
    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True, scope="session")
def test_a_real_limit_that_the_plan_does_not_know_changes_no_gradient_bit(build, models):
    policy = build(model_spec(models("real-heads")), tokens_per_batch=100_000)
    data = [Datum(random_tokens(500, seed), [1]) for seed in range(200)]

    def gradient_bits():
        policy.forward_backward(data, log_likelihood)
        bits = policy.trainer.apply(inside.gradients).checksum()
        policy.optim_step(0.0)
        return bits

    gradient_bits()
    policy.trainer.apply(peak_of_a_pass)
    expected = gradient_bits()
    policy.trainer.apply(allow_only, 0.9 * policy.trainer.apply(peak_of_a_pass))
    try:
        assert gradient_bits() == expected
    finally:
        policy.trainer.apply(allow_only, 1e15)
    assert policy.trainer.apply(lambda trainer: trainer.passes.plan.room) < 1e12
