"""Real processes over gloo: every layout of the trainer against every layout of the sampler, with one split setting."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache

import pytest
import torch

from lockstep.rl.algorithms.losses import Objective, sequence_ratio
from lockstep.rl.config import RolloutConfig
from lockstep.rl.errors import ExactnessError
from lockstep.rl.flat_tensors import AdapterUpdate, FlatTensors
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.samples import Example, Request, Sampling
from lockstep.rl.sync.service import gather_adapter
from lockstep.rollout.actor import start_sampler
from tests.hosts import Host, Hosts, make_trainer
from tests.models import EVERYTHING, model_spec, random_adapter, random_tokens, with_mtp
from tests.rl.kernels.support import relative_error
from tests.trainer import inside

CPU = torch.device("cpu")
SPLIT = 4
REQUESTS = [Request(random_tokens(length), seed) for seed, length in enumerate((1, 63, 64, 65, 130, 9, 9))]
SAMPLING = Sampling(max_new_tokens=7, temperature=0.7, stop_tokens=tuple(range(0, 320, 8)))
OBJECTIVE = Objective(sequence_ratio, kl_coef=0.1, entropy_coef=0.01, mtp_depth=2)
OF_FOUR = [("dense", "tp=4"), ("dense", "dp=2 pp=2"), ("moe", "tp=2 pp=2 ep=2"), ("moe", "dp=2 tp=2 ep=4")]
LAYOUTS = [
    *[("dense", "dp=2"), ("dense", "tp=2"), ("moe", "tp=2"), ("moe", "pp=2"), ("moe", "dp=2 ep=2")],
    *[pytest.param(*layout, marks=pytest.mark.slow) for layout in [("dense", "pp=2"), ("moe", "dp=2"), *OF_FOUR]],
]


@pytest.fixture(scope="module")
def specs(models):
    def spec(kind):
        targets = EVERYTHING if kind == "moe" else ("all-linear",)
        return replace(with_mtp(model_spec(models(f"wide-{kind}", "awq"), targets, storage="packed")), split=SPLIT)

    return spec


@pytest.fixture(scope="module")
def trainers(specs):
    """Processes are kept for every layout of their number, and serve only the latest trainer."""
    with ExitStack() as stack:
        hosts = cache(lambda count: stack.enter_context(closing(Hosts(count) if count > 1 else Host())))

        def build(kind, layout="", seed=0):
            sizes = {name: int(size) for name, size in (item.split("=") for item in layout.split())}
            count = sizes.get("dp", 1) * sizes.get("tp", 1) * sizes.get("pp", 1)
            spec = specs(kind)
            adapter = random_adapter(spec, seed)
            return make_trainer(hosts(count), spec, CPU, adapter, 0.7, OBJECTIVE, tokens_per_batch=150, **sizes)

        yield build


@pytest.fixture(scope="module")
def sampled(specs):
    @cache
    def sample(kind, tp):
        """Cold, and again from the prefix cache. Two ranks also speculate."""
        config = RolloutConfig(tp=tp, max_batch=8, prefill_chunk=96, memory_fraction=0.1, speculate=2 * (tp == 2))
        spec = replace(specs(kind), adapter=specs(kind).adapter.served(config.speculate > 0))
        with closing(Host()) as host, closing(host.create(start_sampler, spec, config, 150, 200.0, "cpu")) as sampler:
            sampler.load_adapter(AdapterUpdate.of(0, FlatTensors.of(random_adapter(spec), torch.bfloat16)))
            cold, cached = (examples(sampler.generate(REQUESTS, SAMPLING)) for _ in range(2))
        assert cold == cached
        return cold

    return sample


def examples(completions):
    """Among them one that only the check sees, and two for a second update."""
    return [
        Example(r.prompt_tokens, c.tokens, c.logprobs, (-1.0) ** i, weight=0.1 * (i != 2), update=i // 5)
        for i, (r, c) in enumerate(zip(REQUESTS, completions, strict=True))
    ]


def checksums(state):
    return state.num_updates, state.num_mtp_updates, [bundle.checksum() for bundle in (state.masters, *state.moments)]


@pytest.mark.parametrize(("kind", "layout"), LAYOUTS)
def test_a_trainers_layout_is_exact_learns_as_one_rank_does_and_resumes_in_another(
    trainers, sampled, specs, kind, layout
):
    batch = sampled(kind, 1)
    one = trainers(kind)
    many = trainers(kind, layout)
    at_the_start = many.apply(inside.exchanges_by_group)
    names = Checkpoint(specs(kind).folder).names
    adapter = specs(kind).adapter
    whole, gathered = (gather_adapter(trainer, names, adapter, 0, 20_000) for trainer in (one, many))
    assert gathered.checksums == whole.checksums and len(whole.buckets) > 3

    planted = [*batch[:4], replace(batch[4], logprobs=(-1.0, *batch[4].logprobs[1:])), *batch[5:]]
    with pytest.raises(ExactnessError, match="sample 4, response token 0"):
        many.train(planted, 0.0)
    wanted = one.train(batch, 0.0)
    found = many.train(batch, 0.0)
    assert found.logprob_max_diff == 0
    # NCCL takes a group's buffers at its first call, which must come before the step plans its memory.
    assert list(map(bool, at_the_start)) == list(map(bool, many.apply(inside.exchanges_by_group)))
    assert vars(found) == pytest.approx(vars(wanted), rel=0.01) and found.loss == pytest.approx(wanted.loss, rel=1e-5)
    moments = [trainer.export_state().moments[0].tensors() for trainer in (many, one)]  # the gradients' running mean
    assert max(relative_error(moments[0][key], gradient) for key, gradient in moments[1].items()) < 0.05

    many.train(batch, 1e-2)
    state = many.export_state()
    logprobs = many.logprobs(batch)
    moved = [replace(e, logprobs=tuple(own.tolist())) for e, own in zip(batch, logprobs, strict=True)]
    many.train(moved, 1e-2)
    unbroken = checksums(many.export_state())
    for other in ("", "tp=2" if layout == "pp=2" else "pp=2", layout):
        resumed = trainers(kind, other, seed=1)
        resumed.load_state(state)
        assert checksums(resumed.export_state()) == checksums(state)
        resumed.train(moved, 1e-2 if other == layout else 0.0)  # which checks the logprobs
        assert other == layout or resumed.export_state().masters.checksum() == state.masters.checksum()
    assert checksums(resumed.export_state()) == unbroken


@pytest.mark.parametrize(
    ("kind", "tp"),
    [("moe", 2), *(pytest.param(*rest, marks=pytest.mark.slow) for rest in [("dense", 2), ("dense", 4), ("moe", 4)])],
)
def test_a_sharded_sampler_draws_the_same_samples_to_the_bit(trainers, sampled, kind, tp):
    assert sampled(kind, tp) == sampled(kind, 1)
    assert trainers(kind, "tp=2" if tp == 4 else "").train(sampled(kind, tp), 0.0).logprob_max_diff == 0


@pytest.mark.parametrize("device", ["cpu"], indirect=True, scope="session")  # a GPU differs under any split
def test_another_split_gives_other_bits(trainer_host, device, sampled, specs):
    spec = replace(specs("dense"), split=1)
    with pytest.raises(ExactnessError):
        make_trainer(trainer_host, spec, device, random_adapter(spec)).train(sampled("dense", 1), 0.0)
