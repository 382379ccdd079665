"""The real SGLang engine with and without speculation, and the trainer's check on what it draws.

The head's logits are made sharp. It is then useless as it comes, and good once it has learnt some samples by heart.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache

import pytest
import torch

from lockstep.rl.algorithms.losses import Objective
from lockstep.rl.errors import SyncError
from lockstep.rl.flat_tensors import AdapterUpdate, FlatTensors
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.samples import DraftCount, Request, Sampling
from lockstep.rl.sync.service import gather_adapter
from lockstep.rollout.actor import start_sampler
from tests.hosts import Host, make_trainer
from tests.models import EVERYTHING, edited_copy, model_spec, random_adapter, random_tokens, with_mtp
from tests.test_exactness import CONTEXT, ENGINE, MIXED, Pair, examples, outputs

SAMPLING = Sampling(max_new_tokens=12, temperature=0.7, stop_tokens=())
LONG = Request(random_tokens(246), seed=1, max_new_tokens=20)  # it passes 256 tokens, where the cache keeps a state
LESSONS = [*MIXED[::2], LONG]


def sharpen(tensors):
    tensors["mtp.norm.weight"] = torch.full_like(tensors["mtp.norm.weight"], 7)


@dataclass
class Engines(Pair):
    """`sampler` speculates."""

    plain: object
    num_drafts: int
    heads: dict

    def publish(self, adapter, version=0):
        super().publish(adapter, version)
        names = Checkpoint(self.spec.folder).names
        self.plain.load_adapter(gather_adapter(self.trainer, names, self.spec.adapter.policy, version))

    def sample(self, requests, sampling=SAMPLING):
        completions = self.sampler.generate(requests, sampling)
        assert outputs(completions) == outputs(self.plain.generate(requests, sampling))
        if sampling.temperature == 0.7:
            assert self.trainer.train(examples(requests, completions), 0.0).logprob_max_diff == 0
        return completions


def accept_length(completions):
    count = DraftCount()
    for completion in completions:
        count.add(completion)
    return count.tokens / count.passes


def teach(trainer, spec, plain):
    """The adapter with a head that knows the samples at both temperatures. The policy does not move."""
    plain.load_adapter(
        AdapterUpdate.of(0, FlatTensors.of(random_adapter(replace(spec, adapter=spec.adapter.policy)), torch.bfloat16))
    )
    pairs = [(LESSONS, plain.generate(LESSONS, replace(SAMPLING, temperature=t))) for t in (0.7, 1.0)]
    batch = [replace(example, advantage=0.0) for pair in pairs for example in examples(*pair)]
    batch = [replace(e, logprobs=tuple(own.tolist())) for e, own in zip(batch, trainer.logprobs(batch), strict=True)]
    for _ in range(25):
        trainer.train(batch, 0.0)
    return trainer.export_state().masters.renamed(Checkpoint(spec.folder).names.to_serving).tensors()


@pytest.fixture(scope="module")
def start(trainer_host, device, models, tmp_path_factory):
    with ExitStack() as stack, ThreadPoolExecutor() as pool:

        def engine(host, spec, **changes):
            config = replace(ENGINE, memory_fraction=0.2, **changes)
            return pool.submit(host.create, start_sampler, spec, config, CONTEXT, 200.0, device.type)

        @cache
        def model(config):
            folder = edited_copy(models(config, "awq+mtp"), tmp_path_factory.mktemp(config) / "m", sharpen)
            spec = with_mtp(
                model_spec(folder, EVERYTHING if config == "moe" else ("all-linear",), storage="packed"), 16
            )
            spec = replace(spec, split=2)
            return spec, engine(stack.enter_context(closing(Host())), replace(spec, adapter=spec.adapter.policy))

        def start(host, config, num_drafts, tp):
            spec, plain = model(config)
            sampler = engine(host, spec, speculate=num_drafts, tp=tp)
            objective = Objective(mtp_depth=num_drafts, mtp_lr=1e-2)
            trainer = make_trainer(trainer_host, spec, device, random_adapter(spec), 0.7, objective)
            heads = {"useless": random_adapter(spec), "good": teach(trainer, spec, plain.result())}
            return Engines(
                spec,
                make_trainer(trainer_host, spec, device, heads["good"]),
                sampler.result(),
                plain.result(),
                num_drafts,
                heads,
            )

        yield start


@pytest.fixture(
    scope="module",
    params=[
        "vision 3 1",
        *(pytest.param(p, marks=pytest.mark.slow) for p in ("vision 1 1", "moe 1 1", "moe 3 1", "moe 3 2")),
    ],
)
def started(request, start, device):
    config, num_drafts, tp = request.param.split()
    if tp != "1" and device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with closing(Host()) as host:
        yield start(host, config, int(num_drafts), int(tp))


@pytest.fixture(params=["good", "useless"])
def draft(request):
    return request.param


@pytest.fixture
def engines(started, draft):
    started.publish(started.heads[draft])
    return started


@pytest.fixture
def good(started):
    started.publish(started.heads["good"])
    return started


def test_sglang_keeps_its_optimizations(started, device):
    on = {"speculation": True, "overlap_scheduler": True, "chunked_prefill": True, "prefix_cache": True}
    assert started.sampler.features() == on | {"cuda_graphs": device.type == "cuda"}


@pytest.mark.parametrize("temperature", [0.7, 1.0])
def test_speculation_changes_no_token_and_no_logprob(engines, draft, temperature):
    sampling = replace(SAMPLING, temperature=temperature)
    cold = engines.sample(LESSONS, sampling)
    cached = engines.sample(LESSONS + MIXED[1::2], sampling)
    assert accept_length(cold) > 1 + 0.5 * engines.num_drafts if draft == "good" else accept_length(cold) < 1.15
    assert all(completion.num_cached_tokens >= 60 for completion in cached[1 : len(LESSONS)])
    assert [c.num_verifications for c in cached[: len(cold)]] == [c.num_verifications for c in cold]


def test_a_stop_token_or_the_length_limit_may_fall_anywhere_in_a_draft(good):
    (free,) = good.sample(MIXED[2:3])
    assert free.num_verifications <= 7
    for place in range(6):
        limited = [replace(MIXED[2], max_new_tokens=limit) for limit in (*range(1, place + 4), None)]
        stopped = good.sample(limited, replace(SAMPLING, stop_tokens=(free.tokens[place],)))
        assert stopped[-1].tokens == free.tokens[: free.tokens.index(free.tokens[place]) + 1]


@pytest.mark.parametrize("skipped", range(4))
def test_state_that_was_cached_inside_a_draft_is_exact(engines, skipped):
    """Starting later moves the 256th token through the places of a draft."""
    (whole,) = engines.plain.generate([LONG], SAMPLING)
    (answer,) = engines.sample([replace(LONG, prompt_tokens=LONG.prompt_tokens + whole.tokens[:skipped])])
    (follow_up,) = engines.sample([Request(LONG.prompt_tokens + whole.tokens[:skipped] + answer.tokens + (7,), 2)])
    assert follow_up.num_cached_tokens == 256


def test_retracted_requests_and_those_that_fill_the_context_are_exact(good):
    longest = replace(MIXED[8], max_new_tokens=CONTEXT - len(MIXED[8].prompt_tokens))
    completions = good.sample([longest, *MIXED[:7]], replace(SAMPLING, max_new_tokens=200))
    assert any(completion.num_retractions for completion in completions)


@pytest.mark.parametrize("narrowing", [{"temperature": 0.0}, {"top_k": 3}, {"top_p": 0.6}])
def test_greedy_and_narrowed_draws_are_the_same_too(good, narrowing):
    assert outputs(good.sample(MIXED, replace(SAMPLING, **narrowing))) != outputs(good.sample(MIXED))


def test_one_sync_carries_both_adapters_or_neither(good):
    before = good.sample(LESSONS)
    other = random_adapter(good.spec, seed=1)
    without_one = FlatTensors.of(
        {name: t for name, t in other.items() if name != "mtp.fc.lora_B.weight"}, torch.bfloat16
    )
    with pytest.raises(SyncError, match=r"mtp\.fc\.lora_B\.weight is missing"):
        good.sampler.load_adapter(AdapterUpdate.of(1, without_one))
    again = good.sample(LESSONS)
    assert (outputs(again), accept_length(again)) == (outputs(before), accept_length(before))

    good.sampler.advance({0: replace(MIXED[0], max_new_tokens=300)}, SAMPLING, 0.2)  # the sync drops it
    good.publish(other, version=1)
    after = good.sample(LESSONS)
    assert outputs(after) != outputs(before) and accept_length(after) < 1.15
