"""FP8 checkpoints on the real engines, with a non-zero adapter: the trainer has the sampler's bits."""

from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import torch

from lockstep.rl.config import MtpConfig, RolloutConfig
from tests.hosts import Host, Hosts, make_server, make_trainer
from tests.models import EVERYTHING, model_spec, random_adapter, random_tokens, targets_for, with_mtp
from tests.policies import HostedPolicy, as_data, as_teacher, bits_of, request_for

CPU = torch.device("cpu")
CONTEXT = 200
REQUESTS = [request_for(random_tokens(length), seed) for length in (1, 65, 130) for seed in range(2)]
ENGINE = RolloutConfig(max_batch=8, prefill_chunk=96)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def close_sampler(hosted):
    hosted.sampler.close()


@contextmanager
def serving(spec, device, config):
    with closing(Host()) as host:
        server = make_server(host, spec, device, config, CONTEXT)
        yield server
        server.apply(close_sampler)


def check_two_steps(policy):
    """The second step checks the adapter that the first one made."""
    policy.restart(random_adapter(policy.spec))
    first = policy.draw(REQUESTS)
    assert policy.train(as_data(REQUESTS, first), 1e-2).check.max_difference == 0
    assert bits_of(policy.draw_checked(REQUESTS)) != bits_of(first)


@pytest.mark.parametrize(
    ("config", "quant"),
    [("moe", "fp8"), slow("moe", "fp8-dynamic"), slow("vision", "fp8"), slow("qwen3", "fp8-dynamic")],
)
def test_a_sampler_in_8_bits_has_the_bits_of_a_trainer_that_expands(trainer_host, device, models, config, quant):
    spec = model_spec(models(config, quant), targets_for(config))
    expanded = replace(spec, storage="expanded")
    trainer = make_trainer(trainer_host, expanded, device, random_adapter(spec), tokens_per_batch=500)
    with serving(spec, device, ENGINE) as server, closing(HostedPolicy(spec, trainer, server)) as policy:
        check_two_steps(policy)


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["fp8", "fp8-dynamic"])
def test_sharded_sides_are_exact_while_an_fp8_head_drafts(models, quant):
    spec = replace(with_mtp(model_spec(models("wide-moe", f"{quant}+mtp"), EVERYTHING)), split=2)
    served = replace(spec, adapter=spec.adapter.served(True))
    with closing(Hosts(2)) as hosts, serving(served, CPU, replace(ENGINE, tp=2, speculate=2)) as server:
        trainer = make_trainer(hosts, spec, CPU, random_adapter(spec), MtpConfig(depth=2), tokens_per_batch=500, tp=2)
        with closing(HostedPolicy(spec, trainer, server, True)) as policy:
            check_two_steps(policy)


@pytest.mark.slow
def test_an_fp8_teacher_has_the_logprobs_that_it_has_as_a_student(trainer_host, device, models):
    spec = model_spec(models("moe", "fp8"), EVERYTHING)
    teacher, student = as_teacher(spec, model_spec(models("text", "awq")), seed=0)
    pairs = [(random_tokens(70), random_tokens(20))]
    with closing(HostedPolicy(spec, make_trainer(trainer_host, spec, device, random_adapter(spec)))) as itself:
        data = itself.on_policy(pairs, [1.0])
        (wanted,) = itself.logprobs(data)
    trainer = make_trainer(trainer_host, student, device, random_adapter(student))
    with closing(HostedPolicy(student, trainer, teacher=teacher)) as policy:
        assert torch.equal(policy.logprobs(data, teacher=True)[0], wanted)
