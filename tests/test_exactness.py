"""Logprobs recorded by the real SGLang engine while it decodes, against those that Megatron differentiates.

Always with a non-zero adapter, at temperature 0.7. The sampler keeps int4 weights packed and the trainer expands them.
"""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest
import torch

from lockstep.rl.config import RolloutConfig
from lockstep.rl.errors import ExactnessError, SyncError
from lockstep.rl.flat_tensors import AdapterUpdate, FlatTensors
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.weights import ModelSpec
from lockstep.rl.samples import Example, Request, Sampling
from lockstep.rl.sync.service import gather_adapter
from lockstep.rollout.actor import start_sampler
from tests.hosts import Host, Proxy, make_trainer, set_adapter
from tests.models import EVERYTHING, edited_copy, model_spec, random_adapter, random_tokens

LENGTHS = (1, 63, 64, 65, 130)
MIXED = [Request(random_tokens(length), seed=10 * length + i) for length in LENGTHS for i in range(2)]
SAMPLING = Sampling(max_new_tokens=12, temperature=0.7, stop_tokens=())
# Prompts of 130 tokens need two chunks, and eight long responses do not fit in the cache together.
ENGINE = RolloutConfig(max_batch=8, prefill_chunk=96, cache_tokens=900, memory_fraction=0.4)
CONTEXT = 400


@dataclass
class Pair:
    spec: ModelSpec
    trainer: Proxy
    sampler: Proxy

    def publish(self, adapter, version=0):
        set_adapter(self.trainer, self.spec, adapter)
        self.sampler.load_adapter(self.gather(version))

    def gather(self, version=0):
        return gather_adapter(self.trainer, Checkpoint(self.spec.folder).names, self.spec.adapter, version, 50_000)

    def sample(self, requests, sampling=SAMPLING):
        """Completions, which the trainer's backpropagated pass has confirmed to the bit."""
        completions = self.sampler.generate(requests, sampling)
        stats = self.trainer.train(examples(requests, completions), 0.0)
        assert stats.logprob_max_diff == 0 and stats.grad_norm > 0
        return completions


def examples(requests, completions):
    return [Example(r.prompt_tokens, c.tokens, c.logprobs, 1.0) for r, c in zip(requests, completions, strict=True)]


def outputs(completions):
    return [(completion.tokens, completion.logprobs) for completion in completions]


def to_fp16(tensors):
    tensors.update({name: t.half() for name, t in tensors.items() if t.is_floating_point()})


@pytest.fixture(scope="module")
def start_pair(trainer_host, device):
    @contextmanager
    def start(folder, targets):
        spec = model_spec(folder, targets, storage="expanded")
        with closing(Host()) as host, ThreadPoolExecutor() as pool:
            trainer = pool.submit(make_trainer, trainer_host, spec, device, random_adapter(spec), tokens_per_batch=500)
            sampler = host.create(start_sampler, replace(spec, storage="packed"), ENGINE, CONTEXT, 200.0, device.type)
            yield Pair(spec, trainer.result(), sampler)
            sampler.close()

    return start


@pytest.fixture(scope="module", params=["vision_awq", "moe_awq", "llama_bf16"])
def engines(request, start_pair, models):
    config, quant = request.param.split("_")
    folder = models(config, None if quant == "bf16" else quant)
    with start_pair(folder, EVERYTHING if config == "moe" else ("all-linear",)) as pair:
        yield pair


@pytest.fixture
def pair(engines):
    engines.publish(random_adapter(engines.spec))
    return engines


def test_sglang_keeps_its_optimizations(pair, device):
    on = {"overlap_scheduler": True, "chunked_prefill": True, "prefix_cache": True}
    assert pair.sampler.features() == on | {"cuda_graphs": device.type == "cuda"}


def share_left_to_the_collector(_):
    return (count := len(gc.get_objects())) / (count + gc.get_freeze_count())


def test_garbage_collection_walks_little_of_what_the_workers_hold(pair):
    assert max(worker.apply(share_left_to_the_collector) for worker in (pair.trainer, pair.sampler)) < 0.2


def test_alone_and_in_a_mixed_batch_give_the_same_exact_samples(pair):
    together = pair.sample(MIXED)
    for request, expected in list(zip(MIXED, together, strict=True))[::2]:
        pair.publish(random_adapter(pair.spec))
        (alone,) = pair.sample([request])
        assert alone.num_cached_tokens == 0 and outputs([alone]) == outputs([expected])
    assert len({completion.tokens for completion in together}) == len(MIXED)


def test_cached_prefixes_are_exact(pair):
    cold = pair.sample(MIXED[::2])
    cached = pair.sample(MIXED)[::2]
    assert not any(completion.num_cached_tokens for completion in cold)
    assert all(c.num_cached_tokens >= length - 2 for length, c in zip(LENGTHS, cached, strict=True))
    assert outputs(cached) == outputs(cold)


@pytest.mark.parametrize("length", [63, 130, 256])
def test_a_groups_prompt_is_prefilled_once(pair, length):
    group = pair.sample([Request(random_tokens(length), seed) for seed in range(3)])
    assert all(completion.num_cached_tokens >= length - 2 for completion in group)


def sizes_of_messages(sampler, requests):
    with mock.patch.object(outbox := sampler.engine.outbox, "send", wraps=outbox.send) as send:
        sampler.generate(requests, SAMPLING)
    return [len(call.args[0]) for call in send.call_args_list]


@pytest.mark.parametrize(("group_size", "sizes"), [(1, [8]), (2, [4, 8])])
def test_all_prompts_reach_the_scheduler_together_and_then_all_samples(pair, group_size, sizes):
    requests = [Request(random_tokens(20, seed // group_size), seed) for seed in range(8)]
    assert pair.sampler.apply(sizes_of_messages, requests) == sizes


def held_after_a_call_that_does_not_wait(sampler):
    with mock.patch.object(outbox := sampler.engine.outbox, "_flush_when_quiet") as timer:
        sampler.advance({0: MIXED[0]}, SAMPLING, 0)
    return timer.call_count, outbox.held


def test_no_request_is_held_back_between_calls(pair):
    assert pair.sampler.apply(held_after_a_call_that_does_not_wait) == (1, [])


def test_prompts_that_branch_from_a_cached_one_are_exact(pair):
    stem = random_tokens(101)
    completions = [pair.sample([Request(stem + random_tokens(30, seed), seed)])[0] for seed in range(3)]
    assert completions[2].num_cached_tokens >= 100


def test_state_that_was_cached_while_decoding_is_exact(pair):
    first = Request(random_tokens(200), seed=1)
    (answer,) = pair.sample([first], replace(SAMPLING, max_new_tokens=80))
    (follow_up,) = pair.sample([Request(first.prompt_tokens + answer.tokens + (7, 8), seed=2)])
    assert follow_up.num_cached_tokens >= 256


def test_retracted_requests_are_exact_and_draw_the_same_tokens(pair):
    requests = MIXED[:8]
    long = replace(SAMPLING, max_new_tokens=260)
    crowded = pair.sample(requests, long)
    retracted = [index for index, completion in enumerate(crowded) if completion.num_retractions]
    assert retracted
    (alone,) = pair.sample([requests[retracted[0]]], long)
    assert alone.num_retractions == 0 and outputs([alone]) == outputs([crowded[retracted[0]]])


def test_a_stop_token_ends_the_response_and_is_trained_on(pair):
    (free,) = pair.sample(MIXED[:1])
    (stopped,) = pair.sample(MIXED[:1], replace(SAMPLING, stop_tokens=(free.tokens[5],)))
    length = free.tokens.index(free.tokens[5]) + 1
    assert (stopped.tokens, stopped.logprobs) == (free.tokens[:length], free.logprobs[:length])


def test_top_k_and_top_p_narrow_the_draw_but_not_the_logprob(pair):
    greedy = [c.tokens for c in pair.sampler.generate(MIXED, replace(SAMPLING, temperature=0.0))]
    assert [c.tokens for c in pair.sample(MIXED, replace(SAMPLING, top_p=1e-4))] == greedy
    assert (
        greedy
        != [c.tokens for c in pair.sample(MIXED, replace(SAMPLING, top_k=3))]
        != [c.tokens for c in pair.sample(MIXED)]
    )


def test_a_sync_drops_the_prefixes_of_the_old_adapter(pair):
    request = [Request(random_tokens(256), seed=1)]
    pair.sample(request)
    (warm,) = pair.sample(request)
    pair.publish(random_adapter(pair.spec, seed=1), version=1)
    (after,) = pair.sample(request)
    assert warm.num_cached_tokens > 0 == after.num_cached_tokens
    assert (warm.weight_version, after.weight_version) == (0, 1) and after.logprobs != warm.logprobs


@pytest.mark.parametrize("group_size", [1, 16])
def test_a_sync_drops_unfinished_requests_within_seconds(pair, group_size):
    requests = {i: Request(random_tokens(20, i // group_size), i, 2 if i < 4 else 300) for i in range(16)}
    expected = outputs(pair.sample(MIXED[:2]))
    start = time.monotonic()
    assert len(pair.sampler.advance(requests, SAMPLING, 0.5)) < 16
    pair.publish(random_adapter(pair.spec), version=1)
    assert time.monotonic() - start < 15 and outputs(pair.sample(MIXED[:2])) == expected


def test_each_kind_of_module_moves_both_sides_alike(pair):
    adapter = random_adapter(pair.spec)
    request = MIXED[2:3]
    kinds = {".".join(module.split(".")[-2:]) for module in pair.spec.adapter.modules}
    g = Checkpoint(pair.spec.folder).geometry
    assert len(kinds) == (15 if g.experts else 12 if g.delta else 7)
    results = set()
    for kind in [None, *kinds]:
        pair.publish({name: t * ("lora_A" in name or f".{kind}." in name) for name, t in adapter.items()})
        results.add(pair.sample(request, replace(SAMPLING, max_new_tokens=3))[0].logprobs)
    assert len(results) == 1 + len(kinds)


def test_one_flipped_logprob_bit_stops_the_step_and_names_the_token(pair):
    batch = examples(MIXED, pair.sample(MIXED))
    before = pair.trainer.export_state()
    bits = np.array(batch[7].logprobs, np.float32).view(np.int32)
    bits[4] ^= 1
    batch[7] = replace(batch[7], logprobs=tuple(bits.view(np.float32).tolist()))
    with pytest.raises(
        ExactnessError, match=rf"sample 7, response token 4 \(id {batch[7].response_tokens[4]}\).* 1 of 120"
    ):
        pair.trainer.train(batch, 1.0)
    after = pair.trainer.export_state()
    assert (after.masters.checksum(), after.num_updates) == (before.masters.checksum(), before.num_updates)


def test_one_flipped_weight_bit_in_the_sampler_stops_the_step(pair):
    adapter = {name: tensor.bfloat16() for name, tensor in random_adapter(pair.spec).items()}
    next(t for name, t in adapter.items() if ".up_proj.lora_A" in name).view(torch.int16)[0, 0] ^= 1
    planted = FlatTensors.of(adapter, torch.bfloat16)
    before = pair.gather().checksums
    pair.sampler.load_adapter(AdapterUpdate.of(0, planted))
    with pytest.raises(ExactnessError, match=r"disagree at sample \d+, response token \d+"):
        pair.trainer.train(examples(MIXED, pair.sampler.generate(MIXED, SAMPLING)), 1.0)
    assert pair.gather().checksums == before


@pytest.mark.parametrize("fault", ["is missing", "is not part", r"is \[1, .*\], not", "damaged"])
def test_a_bad_adapter_is_refused_whole_and_the_engine_lives_on(pair, fault):
    tensors = random_adapter(pair.spec, seed=1)
    last = next(reversed(tensors))
    if fault == "is missing":
        del tensors[last]
    elif fault == "is not part":
        tensors["mtp.fc.lora_A.weight"] = torch.zeros(1)
    elif fault != "damaged":
        tensors[last] = tensors[last][:1]
    bundle = FlatTensors.of(tensors, torch.bfloat16)
    with pytest.raises(SyncError, match=fault):
        pair.sampler.load_adapter(AdapterUpdate(1, [bundle], ["0" if fault == "damaged" else bundle.checksum()]))
    assert pair.sample(MIXED[:1])[0].weight_version == 0


@pytest.mark.parametrize(
    "form", ["compressed-tensors", *(pytest.param(form, marks=pytest.mark.slow) for form in ("fp16", "gptq"))]
)
def test_a_mixture_of_experts_trains_exactly_from_every_other_format(start_pair, models, tmp_path, form):
    if form == "fp16":
        folder = edited_copy(models("moe-text"), tmp_path / "m", to_fp16, dtype="float16")
    else:
        folder = models("moe-text", form)
    with start_pair(folder, EVERYTHING) as pair:
        adapter = random_adapter(pair.spec)
        names = Checkpoint(folder).names
        for version in range(2):
            pair.publish(adapter, version)
            assert (
                pair.trainer.train(examples(MIXED, pair.sampler.generate(MIXED, SAMPLING)), 1e-3).logprob_max_diff == 0
            )
            trained = pair.trainer.export_state().masters.renamed(names.to_serving).tensors()
            assert not any(torch.equal(trained[name], tensor) for name, tensor in adapter.items())
            adapter = trained
