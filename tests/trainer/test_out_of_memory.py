"""The real trainer with too little memory: offloading, and doing a pass again with less."""

import gc
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.rl.config import MtpConfig
from lockstep.rl.datum import Datum
from lockstep.rl.errors import RunError
from lockstep.rl.formats.synth import RandomWeights, write_checkpoint
from lockstep.rl.memory.usage import limit_allocator
from lockstep.rl.model.geometry import layer_types
from lockstep.rl.protocols import PassOptions
from lockstep.trainer.sizing import Savings
from tests.models import CONFIGS, EVERYTHING, model_spec, random_adapter, random_tokens, with_mtp
from tests.policies import fingerprint
from tests.trainer import inside

DATA = [Datum(random_tokens(30, seed), random_tokens(11, seed)) for seed in range(4)]  # 40 rows each


def log_likelihood(logprobs, datum):
    return logprobs.sum()


@pytest.fixture(scope="module")
def spec(models):
    return with_mtp(model_spec(models("moe", "awq"), EVERYTHING))


def two_calls_and_a_step(policy, between=lambda: None):
    policy.restart(random_adapter(policy.spec))
    policy.forward_backward(DATA, log_likelihood)
    between()
    result = policy.forward_backward(DATA, log_likelihood)
    stats = policy.optim_step(1e-2)
    return result.loss, stats, fingerprint(policy.export_state())


class FailingOp(TorchDispatchMode):
    """Counts torch's ops, and runs out of memory in the one with the given index."""

    def __init__(self, index):
        super().__init__()
        self.index = index
        self.num_ops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.num_ops += 1
        if self.num_ops == self.index:
            raise torch.OutOfMemoryError("made up")
        return op(*args, **(kwargs or {}))


def fail_once(trainer, index):
    """Make the next passes fail at this op."""
    trainer.failing = FailingOp(index)

    def attempt(*args):
        with trainer.failing:
            return type(trainer)._forward_backward(trainer, *args)

    trainer._forward_backward = attempt


def fail_above(trainer, most_rows):
    """Fail in larger micro-batches. `trainer.fitting_rows` gets the sizes of the others."""
    trainer.fitting_rows = []

    def fail(module, args, output):
        if len(output) > most_rows:
            raise RuntimeError("CUDA error: out of memory")
        trainer.fitting_rows.append(len(output))

    trainer.model.module.embedding.register_forward_hook(fail)


def test_a_pass_that_runs_out_of_memory_anywhere_is_redone_to_the_same_bits_on_earlier_gradients(build, spec):
    policy = build(spec, MtpConfig(train=True), tokens_per_batch=80)
    expected = two_calls_and_a_step(policy, lambda: policy.trainer.apply(fail_once, None))
    num_ops = policy.trainer.apply(lambda trainer: trainer.failing.num_ops)
    for index in range(1, num_ops, num_ops // 12):
        assert two_calls_and_a_step(policy, partial(policy.trainer.apply, fail_once, index)) == expected
        assert policy.trainer.apply(lambda trainer: trainer.failing.num_ops) > num_ops


def tensors_left_by_a_failure_in(trainer, index):
    """Fail once in a projection, and count the tensors of that pass that are alive when the next one begins."""
    projection = [*trainer.projections, *trainer.mtp.projections][index]
    earlier = {id(tensor): tensor for tensor in activations()}
    trainer.passes.sizing = replace(trainer.passes.sizing, recompute=None)
    counts = []

    def fail(*_):
        hook.remove()
        raise torch.OutOfMemoryError("made up")

    def count(*_):
        counts.append(sum(id(tensor) not in earlier for tensor in activations()))

    hook = projection.register_forward_hook(fail)
    with trainer.model.module.embedding.register_forward_pre_hook(count):
        options = PassOptions(backward=[0], forward_only=(), temperature=1.0, trains_mtp=True)
        trainer.forward_backward(DATA[:1], log_likelihood, options)
    return counts


def activations():
    return [one for one in gc.get_objects() if type(one) is torch.Tensor and one.grad_fn]


def test_a_failed_pass_holds_no_memory_during_the_next(build, spec):
    policy = build(spec, MtpConfig(train=True))
    num_projections = policy.trainer.apply(lambda trainer: len(trainer.projections + trainer.mtp.projections))
    for index in range(0, num_projections, 2):
        assert policy.trainer.apply(tensors_left_by_a_failure_in, index) == [0, 0], index


def test_offloading_changes_no_bit(build, spec):
    policy = build(spec, MtpConfig(train=True), tokens_per_batch=80)
    expected = two_calls_and_a_step(policy)
    policy.trainer.apply(inside.use_savings, Savings(2, offloads=True))
    assert two_calls_and_a_step(policy) == expected


def test_micro_batches_are_halved_until_they_fit_and_one_sample_that_does_not_is_named(build, spec):
    policy = build(spec, MtpConfig(train=True))
    expected = policy.logprobs(DATA)
    policy.trainer.apply(fail_above, 50)
    assert all(map(torch.equal, policy.logprobs(DATA), expected))
    assert policy.trainer.apply(lambda trainer: trainer.fitting_rows) == [40] * len(DATA)
    with pytest.raises(RunError, match="ran out of memory on one sample of 61 tokens"):
        policy.logprobs([Datum(random_tokens(60), [1])])


def gradient_bits(policy, data):
    policy.forward_backward(data, log_likelihood)
    bits = policy.trainer.apply(inside.gradients).checksum()
    policy.optim_step(0.0)
    return bits


def test_a_trainer_that_has_halved_its_micro_batches_gives_the_gradient_of_a_new_one(build, models):
    policy = build(model_spec(models("text")))
    expected = gradient_bits(policy, DATA[:3])
    policy.trainer.apply(fail_above, 130)
    gradient_bits(policy, DATA)
    assert gradient_bits(policy, DATA[:3]) == expected


def fail_before_the_buffer(trainer):
    """Fail once, when a master has its gradient and Megatron has not yet moved that to its buffer."""

    def fail(_):
        hook.remove()
        raise torch.OutOfMemoryError("made up")

    master = next(iter(trainer.projections[0].lora_B.values()))
    hook = master.register_post_accumulate_grad_hook(fail)


def test_a_gradient_on_its_way_to_the_buffer_is_taken_back_too(build, spec):
    policy = build(spec, MtpConfig(train=True))
    expected = two_calls_and_a_step(policy)
    assert two_calls_and_a_step(policy, partial(policy.trainer.apply, fail_before_the_buffer)) == expected


def test_a_tree_that_does_not_fit_is_divided(build, spec):
    group = [Datum(random_tokens(100), random_tokens(11, seed)) for seed in range(8)]
    policy = build(spec, MtpConfig(train=True), tokens_per_batch=100, share_prefixes=True)
    expected = policy.logprobs(group)
    policy.trainer.apply(allow_trees, 1000)
    policy.trainer.apply(fail_above, 200)
    policy.trainer.apply(inside.start_counting_rows)
    policy.forward_backward(group, log_likelihood)
    rows = policy.trainer.apply(lambda trainer: trainer.backpropagated_rows)
    assert 1 < len(rows) < len(group) and max(rows) <= 200
    assert all(map(torch.equal, policy.logprobs(group), expected))


def allow_trees(trainer, num_tokens):
    trainer.passes.plan = replace(trainer.passes.plan, tokens_per_tree=num_tokens)


def allow_only(trainer, num_bytes):
    torch.cuda.empty_cache()
    limit_allocator(trainer.device, torch.cuda.memory_reserved() + num_bytes)


def count_failed_allocations(trainer):
    return torch.cuda.memory_stats()["num_ooms"]


def peak_of_a_pass(trainer):
    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True, scope="session")
def test_a_real_limit_that_the_plan_does_not_know_changes_no_gradient_bit(build, tmp_path):
    deep = CONFIGS["real-heads"] | {"num_hidden_layers": 12, "layer_types": layer_types(12, 2)}
    write_checkpoint(tmp_path, deep, RandomWeights(zero_centred=True, seed=0), quant=None)
    policy = build(model_spec(tmp_path), tokens_per_batch=10_000)
    data = [Datum(random_tokens(500, seed), [1]) for seed in range(20)]

    gradient_bits(policy, data)
    policy.trainer.apply(peak_of_a_pass)
    expected = gradient_bits(policy, data)
    earlier_failures = policy.trainer.apply(count_failed_allocations)
    policy.trainer.apply(inside.start_counting_rows)
    policy.trainer.apply(allow_only, 0.6 * policy.trainer.apply(peak_of_a_pass))
    try:
        found = gradient_bits(policy, data)
    finally:
        policy.trainer.apply(allow_only, math.inf)
    assert policy.trainer.apply(count_failed_allocations) > earlier_failures
    assert policy.trainer.apply(lambda trainer: set(trainer.backpropagated_rows)) == {10_000}
    assert found == expected
