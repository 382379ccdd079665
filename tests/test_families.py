"""Qwen2.5, Qwen3 and YaRN on the real engines, with a non-zero adapter: the trainer has the sampler's bits."""

from contextlib import closing
from dataclasses import replace
from functools import cache

import pytest
import torch

from lockstep.rl.config import RolloutConfig
from tests.hosts import Host, Hosts, make_server, make_trainer
from tests.models import CONFIGS, make_model, model_spec, random_adapter, random_tokens, targets_for
from tests.policies import HostedPolicy, as_data, bits_of, request_for
from tests.rl.kernels.support import relative_error

CPU = torch.device("cpu")
CONTEXT = 200  # beyond the max_position_embeddings of the models with YaRN
REQUESTS = [request_for(random_tokens(length), seed) for length in (1, 63, 65, 130) for seed in range(2)]
ENGINE = RolloutConfig(max_batch=8, prefill_chunk=96)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def close_sampler(hosted):
    hosted.sampler.close()


@pytest.mark.parametrize(
    ("config", "quant"),
    [("qwen2-yarn", "awq"), slow("qwen3", None), slow("qwen3-moe", "gptq"), slow("text-yarn", None)],
)
def test_a_family_trains_at_difference_0(trainer_host, device, models, config, quant):
    spec = model_spec(models(config, quant), targets_for(config), storage="expanded")
    trainer = make_trainer(trainer_host, spec, device, random_adapter(spec), tokens_per_batch=500)
    with closing(Host()) as host:
        server = make_server(host, replace(spec, storage="packed"), device, ENGINE, CONTEXT)
        with closing(HostedPolicy(spec, trainer, server)) as policy:
            policy.restart(random_adapter(spec))
            cold = policy.draw_checked(REQUESTS)
            (cached,) = policy.draw(REQUESTS[-1:])
            assert cached.num_cached_tokens == 129
            assert bits_of([cached]) == bits_of(cold[-1:])

            policy.sync()
            assert policy.train(as_data(REQUESTS, cold), 1e-2).check.max_difference == 0
            assert bits_of(policy.draw_checked(REQUESTS)) != bits_of(cold)
        server.apply(close_sampler)


@pytest.fixture(scope="module")
def specs(tmp_path_factory):
    """Models for up to four ranks, which then share each key-value head in pairs."""

    @cache
    def build(name):
        heads = {"num_attention_heads": 12, "hidden_size": 384} if name == "qwen2" else {}
        folder = make_model(tmp_path_factory.mktemp("layouts") / name, CONFIGS[name] | heads, "awq")
        return replace(model_spec(folder, targets_for(name), storage="packed"), split=4)

    return build


@pytest.fixture(scope="module")
def sampled(specs):
    @cache
    def sample(name, tp):
        with closing(Host()) as host:
            server = make_server(host, specs(name), CPU, replace(ENGINE, tp=tp), CONTEXT)
            with closing(HostedPolicy(specs(name), None, server)) as policy:
                policy.restart(random_adapter(specs(name)))
                completions = policy.draw(REQUESTS)
            server.apply(close_sampler)
        return completions

    return sample


@pytest.fixture(scope="module")
def gradients(specs, sampled):
    @cache
    def step(name, dp=1, tp=1, pp=1, ep=1):
        """Check one rank's samples in this layout, and return Adam's first moments."""
        spec = specs(name)
        num_ranks = dp * tp * pp
        with closing(Hosts(num_ranks) if num_ranks > 1 else Host()) as host:
            trainer = make_trainer(host, spec, CPU, random_adapter(spec), dp=dp, tp=tp, pp=pp, ep=ep)
            with closing(HostedPolicy(spec, trainer)) as policy:
                assert policy.train(as_data(REQUESTS, sampled(name, 1)), 0.0).check.max_difference == 0
                return policy.export_state().moments[0].tensors()

    return step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen2", {"tp": 4}),
        ("qwen2", {"dp": 2, "pp": 2}),
        ("qwen3", {"tp": 2, "pp": 2}),
        ("qwen3-moe", {"tp": 2}),
        ("qwen3-moe", {"dp": 2, "tp": 2, "ep": 4}),
        ("qwen3-moe", {"tp": 2, "pp": 2, "ep": 2}),
    ],
    ids=str,
)
def test_a_trainers_layout_is_exact_and_has_one_ranks_gradients(gradients, name, layout):
    found = gradients(name, **layout)
    assert max(relative_error(found[factor], wanted) for factor, wanted in gradients(name).items()) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tp"), [("qwen2", 4), ("qwen3", 2), ("qwen3-moe", 2)])
def test_a_sharded_sampler_draws_the_same_samples_to_the_bit(sampled, name, tp):
    assert bits_of(sampled(name, tp)) == bits_of(sampled(name, 1))
