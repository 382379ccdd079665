"""Real processes over gloo: every layout of the trainer against every layout of the sampler, with one split setting."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache

import pytest
import torch

from lockstep.rl.algorithms.losses import PolicyLoss, sequence_ratio
from lockstep.rl.config import MtpConfig, RolloutConfig
from lockstep.rl.errors import ExactnessError, UserError
from lockstep.rl.model.names import is_mtp
from lockstep.rl.sync.service import gather_adapter
from tests.hosts import Host, Hosts, make_server, make_trainer
from tests.models import EVERYTHING, model_spec, random_adapter, random_tokens, with_mtp
from tests.policies import HostedPolicy, as_data, as_teacher, bits_of, fingerprint, request_for, with_flipped_bit
from tests.rl.kernels.support import relative_error
from tests.trainer import inside

CPU = torch.device("cpu")
SPLIT = 4
REQUESTS = [
    request_for(random_tokens(length), seed, max_new_tokens=7, stop_tokens=tuple(range(0, 320, 8)))
    for seed, length in enumerate((1, 63, 64, 65, 130, 80, 80, 91, 91))
]
MINIBATCHES = [[0, 1, 3, 4], [5, 6, 7, 8]]  # only the check and the MTP head see datum 2. The last four are trees.
LOSS = PolicyLoss(sequence_ratio, kl_coef=0.1, entropy_coef=0.01)
OF_FOUR = [("dense", "tp=4"), ("dense", "dp=2 pp=2"), ("moe", "tp=2 pp=2 ep=2"), ("moe", "dp=2 tp=2 ep=4")]
OF_TWO = [("dense", "dp=2"), ("dense", "pp=2"), ("moe", "dp=2"), ("moe", "tp=2")]
LAYOUTS = [
    *[("dense", "tp=2"), ("moe", "pp=2"), ("moe", "dp=2 ep=2")],
    *[pytest.param(*layout, marks=pytest.mark.slow) for layout in [*OF_TWO, *OF_FOUR]],
]


@pytest.fixture(scope="module")
def specs(models):
    def spec(kind):
        targets = EVERYTHING if kind == "moe" else ("all-linear",)
        return replace(with_mtp(model_spec(models(f"wide-{kind}", "awq"), targets, storage="packed")), split=SPLIT)

    return spec


@pytest.fixture(scope="module")
def policies(specs):
    """Processes are kept for every layout of their number. Those of several ranks serve only the latest trainer."""
    with ExitStack() as stack:
        hosts = cache(lambda num_ranks: stack.enter_context(closing(Hosts(num_ranks) if num_ranks > 1 else Host())))

        def build(kind, layout="", seed=0, teachers_kind=None):
            sizes = {name: int(size) for name, size in (item.split("=") for item in layout.split())}
            num_ranks = sizes.get("dp", 1) * sizes.get("tp", 1) * sizes.get("pp", 1)
            spec = specs(kind)
            teacher = None
            if teachers_kind:
                teachers_spec = specs(teachers_kind)
                teacher, spec = as_teacher(replace(teachers_spec, adapter=teachers_spec.adapter.policy), spec, seed=0)
            adapter = random_adapter(spec, seed)
            mtp = MtpConfig(depth=2)
            trainer = make_trainer(hosts(num_ranks), spec, CPU, adapter, mtp, tokens_per_batch=150, **sizes)
            return stack.enter_context(closing(HostedPolicy(spec, trainer, teacher=teacher)))

        yield build


@pytest.fixture(scope="module")
def sampled(specs):
    @cache
    def sample(kind, tp):
        """Draw cold, and again from the prefix cache. Two ranks also speculate."""
        speculates = tp == 2
        config = RolloutConfig(tp=tp, max_batch=8, prefill_chunk=96, speculate=2 * speculates)
        spec = replace(specs(kind), adapter=specs(kind).adapter.served(speculates))
        with closing(Host()) as host:
            server = make_server(host, spec, CPU, config, 150)
            with closing(HostedPolicy(spec, None, server, speculates)) as policy:
                policy.restart(random_adapter(spec))
                cold = policy.draw(REQUESTS)
                cached = policy.draw(REQUESTS)
            server.apply(lambda hosted: hosted.sampler.close())
        assert bits_of(cold) == bits_of(cached)
        return cold

    return sample


@pytest.fixture(scope="module")
def on_one_rank(policies, sampled):
    @cache
    def step(kind):
        """Return the adapter's buckets, and the updates and Adam's first moments of a step at learning rate 0."""
        policy = policies(kind)
        buckets = small_buckets(policy)
        updates = train(policy, data_of(sampled(kind, 1)), 0.0)
        return buckets, updates, policy.export_state().moments[0].tensors()

    return step


def data_of(completions):
    data = as_data(REQUESTS, completions)
    return [datum.with_arrays(advantages=(-1.0) ** index, weights=0.1) for index, datum in enumerate(data)]


def train(policy, data, lr):
    return policy.train_minibatches(data, MINIBATCHES, lr, LOSS)


def small_buckets(policy):
    return gather_adapter(policy.trainer, policy.model.checkpoint.names, policy.spec.adapter, 0, 20_000).checksums


@pytest.mark.parametrize(("kind", "layout"), LAYOUTS)
def test_a_trainers_layout_is_exact_learns_as_one_rank_does_and_resumes_in_another(
    policies, sampled, on_one_rank, kind, layout
):
    data = data_of(sampled(kind, 1))
    wanted_buckets, wanted_updates, wanted_moments = on_one_rank(kind)
    policy = policies(kind, layout)
    exchanges_at_the_start = policy.trainer.apply(inside.exchanges_by_group)
    assert small_buckets(policy) == wanted_buckets
    assert len(wanted_buckets) > 3

    with pytest.raises(ExactnessError, match="sample 4, response token 0"):
        train(policy, with_flipped_bit(data, index=4), 0.0)
    updates = train(policy, data, 0.0)
    assert updates[0].check == wanted_updates[0].check
    assert updates[0].check.max_difference == 0
    # NCCL takes a group's buffers at its first call, which must come before the step plans its memory.
    exchanges = policy.trainer.apply(inside.exchanges_by_group)
    assert list(map(bool, exchanges_at_the_start)) == list(map(bool, exchanges))
    for found, wanted in zip(updates, wanted_updates, strict=True):
        assert found.loss == pytest.approx(wanted.loss, rel=1e-5)
        assert found.metrics == pytest.approx(wanted.metrics, rel=0.01)
        assert found.grad_norm == pytest.approx(wanted.grad_norm, rel=0.01)
    assert updates[0].mtp_loss == pytest.approx(wanted_updates[0].mtp_loss, rel=0.01)
    moments = policy.export_state().moments[0].tensors()  # the gradients' running mean
    assert max(relative_error(moments[name], wanted) for name, wanted in wanted_moments.items()) < 0.05

    train(policy, data, 1e-2)
    state = policy.export_state()
    moved = policy.as_if_sampled(data)
    train(policy, moved, 1e-2)
    unbroken = fingerprint(policy.export_state())
    for other in ("", "tp=2" if layout == "pp=2" else "pp=2", layout):
        resumed = policies(kind, other, seed=1)
        resumed.load_state(state, weight_version=2)
        assert fingerprint(resumed.export_state()) == fingerprint(state)
        train(resumed, moved, 1e-2 if other == layout else 0.0)  # which checks the logprobs
        assert other == layout or resumed.export_state().masters.checksum() == state.masters.checksum()
    assert fingerprint(resumed.export_state()) == unbroken


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("moe", "dp=2 ep=2"), ("dense", "tp=2"), pytest.param("dense", "dp=2 pp=2", marks=pytest.mark.slow)],
)
def test_ranks_sum_the_gradients_of_two_calls_only_once(policies, sampled, kind, layout):
    policy = policies(kind, layout)
    data = data_of(sampled(kind, 1))

    def gradients_of(*calls):
        policy.restart(random_adapter(policy.spec))
        for part in calls:
            policy.forward_backward(part, PolicyLoss())
        grad_norm = policy.optim_step(0.0).grad_norm
        moments = policy.export_state().moments[0].tensors()
        return grad_norm, {name: moment for name, moment in moments.items() if not is_mtp(name)}

    wanted_norm, wanted = gradients_of(data)
    found_norm, found = gradients_of(data[:3], data[3:])
    assert found_norm == pytest.approx(wanted_norm, rel=0.01)
    assert max(relative_error(found[name], gradient) for name, gradient in wanted.items()) < 0.05


@pytest.mark.parametrize(
    ("kind", "teachers_kind", "layout"),
    [
        *[("dense", "moe", "dp=2 ep=2"), ("dense", "moe", "pp=2"), ("moe", "dense", "tp=2 ep=2")],
        pytest.param("moe", "moe", "tp=2 pp=2 ep=2", marks=pytest.mark.slow),
    ],
)
def test_a_teacher_in_any_layout_has_its_own_samplers_logprobs(policies, sampled, kind, teachers_kind, layout):
    policy = policies(kind, layout, seed=int(kind == teachers_kind), teachers_kind=teachers_kind)
    exchanges_at_the_start = policy.trainer.apply(inside.exchanges_by_group)
    completions = sampled(teachers_kind, 1)
    scored = policy.logprobs(data_of(completions), teacher=True)
    assert [values.numpy().tobytes() for values in scored] == [one.logprobs.tobytes() for one in completions]
    update = policy.train(policy.as_if_sampled(data_of(completions)[:3]), 1e-3)
    assert update.grad_norm > 0 == update.check.max_difference
    exchanges = policy.trainer.apply(inside.exchanges_by_group)
    assert list(map(bool, exchanges_at_the_start)) == list(map(bool, exchanges))


def test_a_loss_that_fails_on_one_rank_stops_all_and_training_goes_on(policies, sampled):
    policy = policies("moe", "dp=2 ep=2")
    data = data_of(sampled("moe", 1))
    with pytest.raises(UserError, match="no array named bonus"):
        policy.forward_backward([data[0].with_arrays(bonus=1.0), data[1]], lambda x, datum: (x * datum.bonus).sum())
    assert policy.train(data, 1e-3).grad_norm > 0


@pytest.mark.parametrize(
    ("kind", "tp"),
    [("moe", 2), *(pytest.param(*rest, marks=pytest.mark.slow) for rest in [("dense", 2), ("dense", 4), ("moe", 4)])],
)
def test_a_sharded_sampler_draws_the_same_samples_to_the_bit(policies, sampled, kind, tp):
    assert bits_of(sampled(kind, tp)) == bits_of(sampled(kind, 1))
    policy = policies(kind, "tp=2" if tp == 4 else "")
    assert policy.train(data_of(sampled(kind, tp)), 0.0).check.max_difference == 0


def test_another_split_gives_other_bits(host, sampled, specs):
    spec = replace(specs("dense"), split=1)
    trainer = make_trainer(host, spec, CPU, random_adapter(spec))
    with closing(HostedPolicy(spec, trainer)) as policy, pytest.raises(ExactnessError):
        policy.train(data_of(sampled("dense", 1)), 0.0)
