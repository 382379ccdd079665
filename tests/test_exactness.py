"""Logprobs recorded by the real SGLang engine while it decodes, against those that Megatron differentiates.

Always with a non-zero adapter. The sampler keeps int4 weights packed and the trainer expands them.
"""

import asyncio
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from lockstep.rl.config import RolloutConfig
from lockstep.rl.errors import ExactnessError, SyncError
from lockstep.rl.flat_tensors import AdapterUpdate, FlatTensors
from lockstep.rl.sync.service import gather_adapter
from lockstep.rollout.server import SamplerServer
from tests.hosts import Host, make_server, make_trainer, run_on_engine
from tests.models import EVERYTHING, edited_copy, model_spec, random_adapter, random_tokens
from tests.policies import (
    HostedPolicy,
    as_data,
    bits_of,
    fingerprint,
    request_for,
    tokens_of,
    with_flipped_bit,
    with_params,
    with_stop_string,
)

LENGTHS = (1, 63, 64, 65, 130)
MIXED = [request_for(random_tokens(length), seed=10 * length + i) for length in LENGTHS for i in range(2)]
VARIED_PARAMS = [
    {},
    {"temperature": 0.0},
    {"temperature": 1.3},
    {"top_k": 3},
    {"top_p": 0.3},
    {"temperature": 1.0, "top_k": 20, "top_p": 0.5},
    {"stop_tokens": tuple(range(0, 320, 2))},
    {"max_new_tokens": 5},
]
VARIED = [request_for(random_tokens(9), seed=1, **params) for params in VARIED_PARAMS]
# Prompts of 130 tokens need two chunks, and eight long responses do not fit in the cache together.
ENGINE = RolloutConfig(max_batch=8, prefill_chunk=96, cache_tokens=900)
CONTEXT = 400
MODELS = ["vision_awq", "llama_bf16", "moe_awq"]

on_one_model = pytest.mark.parametrize("engines", MODELS[:1], indirect=True)  # for what no layer has a part in


def to_fp16(tensors):
    tensors.update({name: tensor.half() for name, tensor in tensors.items() if tensor.is_floating_point()})


@pytest.fixture(scope="module")
def start_policy(trainer_host, device):
    @contextmanager
    def start(folder, targets):
        spec = model_spec(folder, targets, storage="expanded")
        with closing(Host()) as host, ThreadPoolExecutor() as pool:
            trainer = pool.submit(make_trainer, trainer_host, spec, device, random_adapter(spec), tokens_per_batch=500)
            server = make_server(host, replace(spec, storage="packed"), device, ENGINE, CONTEXT)
            with closing(HostedPolicy(spec, trainer.result(), server)) as policy:
                yield policy
            server.apply(lambda hosted: hosted.sampler.close())

    return start


@pytest.fixture(scope="module", params=MODELS)
def engines(request, start_policy, models):
    config, quant = request.param.split("_")
    folder = models(config, None if quant == "bf16" else quant)
    with start_policy(folder, EVERYTHING if config == "moe" else ("all-linear",)) as policy:
        yield policy


@pytest.fixture
def policy(engines):
    engines.restart(random_adapter(engines.spec))
    return engines


def test_sglang_keeps_its_optimizations(policy, device):
    features = policy.server.apply(run_on_engine, SamplerServer.features)
    always = {"overlap_scheduler": True, "chunked_prefill": True, "prefix_cache": True}
    assert features == always | {"cuda_graphs": device.type == "cuda"}


def fraction_left_to_the_collector(_):
    num_walked = len(gc.get_objects())
    return num_walked / (num_walked + gc.get_freeze_count())


def test_garbage_collection_walks_little_of_what_the_workers_hold(policy):
    assert max(worker.apply(fraction_left_to_the_collector) for worker in (policy.trainer, policy.server)) < 0.2


def test_alone_and_in_a_mixed_batch_give_the_same_exact_samples(policy):
    together = policy.draw_checked(MIXED)
    for request, expected in zip(MIXED[::2], together[::2], strict=True):
        policy.sync()
        (alone,) = policy.draw_checked([request])
        assert alone.num_cached_tokens == 0
        assert bits_of([alone]) == bits_of([expected])
    assert len(set(tokens_of(together))) == len(MIXED)


def test_requests_with_different_settings_draw_together_what_each_draws_alone(policy):
    together = policy.draw_checked(VARIED)
    alone = [policy.draw([request])[0] for request in VARIED]
    assert bits_of(together) == bits_of(alone)
    assert len(set(bits_of(together))) >= len(VARIED) - 1  # the stop token may fall on the shorter limit


def test_cached_prefixes_are_exact(policy):
    cold = policy.draw_checked(MIXED[::2])
    cached = policy.draw_checked(MIXED)[::2]
    assert not any(completion.num_cached_tokens for completion in cold)
    for length, completion in zip(LENGTHS, cached, strict=True):
        assert completion.num_cached_tokens == length - 1 or length < 16
    assert bits_of(cached) == bits_of(cold)


@pytest.mark.parametrize("length", [63, 130, 256])
def test_a_groups_samples_find_their_prompt_in_the_cache(policy, length):
    group = policy.draw_checked([request_for(random_tokens(length), seed) for seed in range(3)])
    assert all(completion.num_cached_tokens >= length - 2 for completion in group)


async def prompt_lengths_by_message(server, requests):
    outbox = server.sampler.engine.outbox
    with mock.patch.object(outbox, "send", wraps=outbox.send) as send:
        await asyncio.gather(*map(server.sampler.sample, requests))
    return [[len(request.input_ids) for request in call.args[0].batch] for call in send.call_args_list]


@on_one_model
@pytest.mark.parametrize(("group_size", "messages"), [(1, [[20] * 8]), (2, [[19] * 4, [20] * 8])])
def test_all_prompts_reach_the_scheduler_together_and_then_all_samples(policy, group_size, messages):
    requests = [request_for(random_tokens(20, seed // group_size), seed) for seed in range(8)]
    assert policy.server.apply(run_on_engine, prompt_lengths_by_message, requests) == messages


@on_one_model
def test_a_groups_prompt_is_prefilled_once_even_if_the_group_is_admitted_in_parts(policy):
    requests = [request_for(random_tokens(20), seed, max_new_tokens=2) for seed in range(3 * ENGINE.max_batch)]
    prefill, first_admitted, *later = policy.server.apply(run_on_engine, prompt_lengths_by_message, requests)
    assert prefill == [19]
    assert first_admitted == [20] * 2 * ENGINE.max_batch
    assert [length for message in later for length in message] == [20] * ENGINE.max_batch


async def lengths_of_the_first_to_end(server, requests, count):
    lengths = []
    running = {asyncio.create_task(server.sampler.sample(request)) for request in requests}
    while len(lengths) < count:
        ended, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        lengths += [len(task.result().tokens) for task in ended]
    for task in running:
        task.cancel()
    await asyncio.gather(*running, return_exceptions=True)
    return lengths


@on_one_model
def test_a_groups_slow_sample_keeps_no_other_group_out(policy):
    """The first three groups hold more samples than are admitted at once, and each has a slow one."""
    limits_by_group = [[200, *[2] * 7]] * 3 + [[2] * 8] * 2
    requests = [
        request_for(random_tokens(20, group), seed, max_new_tokens=limit)
        for group, limits in enumerate(limits_by_group)
        for seed, limit in enumerate(limits)
    ]
    assert policy.server.apply(run_on_engine, lengths_of_the_first_to_end, requests, 37) == [2] * 37


def test_prompts_that_branch_from_a_cached_one_are_exact(policy):
    stem = random_tokens(101)
    completions = [policy.draw_checked([request_for(stem + random_tokens(30, seed), seed)])[0] for seed in range(3)]
    assert completions[2].num_cached_tokens >= 100


def test_state_that_was_cached_while_decoding_is_exact(policy):
    prompt = random_tokens(200)
    (answer,) = policy.draw_checked([request_for(prompt, seed=1, max_new_tokens=80)])
    (follow_up,) = policy.draw_checked([request_for([*prompt, *answer.tokens, 7, 8], seed=2)])
    assert follow_up.num_cached_tokens >= 200 + 79


@pytest.mark.parametrize("engines", MODELS[:2], indirect=True)  # one of each kind of cache; experts keep no state
def test_retracted_requests_are_exact_and_draw_the_same_tokens(policy):
    requests = with_params(MIXED[:8], max_new_tokens=260)
    crowded = policy.draw_checked(requests)
    retracted = [index for index, completion in enumerate(crowded) if completion.num_retractions]
    assert retracted
    (alone,) = policy.draw_checked([requests[retracted[0]]])
    assert alone.num_retractions == 0
    assert bits_of([alone]) == bits_of([crowded[retracted[0]]])


@on_one_model
def test_streams_hold_their_completions_bits_also_across_a_retraction(policy):
    completions = policy.draw_streamed(with_params(MIXED[:8], max_new_tokens=260))
    assert any(completion.num_retractions for completion in completions)


@pytest.mark.slow
@on_one_model
def test_a_stop_string_is_found_after_a_retraction(policy):
    requests = with_params(MIXED[:8], max_new_tokens=260)
    pairs = zip(requests, policy.draw(requests), strict=True)
    stopping, wanted = zip(*(with_stop_string(*pair, policy.spec.folder, 250) for pair in pairs), strict=True)
    stopped = policy.draw(stopping)
    assert any(completion.num_retractions for completion in stopped)
    assert bits_of(stopped) == list(wanted)


@on_one_model
def test_a_stop_string_ends_a_response_whatever_its_batch_and_its_spans(policy):
    (free,) = policy.draw(MIXED[2:3])
    request, wanted = with_stop_string(MIXED[2], free, policy.spec.folder, 6)
    length = len(wanted[0])
    at_the_limit, too_short = (with_params([request], max_new_tokens=limit)[0] for limit in (length, length - 1))
    (by_token,) = with_params([request], stop_tokens=wanted[0][-1:])
    drawn = policy.draw_checked([request, at_the_limit, by_token, too_short, MIXED[2]])
    assert bits_of(drawn[:3]) == [wanted] * 3
    assert [one.finish_reason for one in drawn] == ["stop_string", "stop_string", "stop_token", "length", "length"]

    continued = replace(request, prompt_tokens=np.concatenate([request.prompt_tokens, wanted[0][:-1]]))
    as_response, as_prompt = policy.draw([replace(continued, num_response_tokens=length - 1), continued])
    assert tokens_of([as_response]) == [wanted[0][-1:]]
    assert len(as_prompt.tokens) > 1


@on_one_model
def test_a_stop_string_stops_the_decoding_and_leaves_its_turn_in_the_cache(policy):
    first = request_for(random_tokens(40), seed=1)
    request, (tokens, _) = with_stop_string(first, policy.draw([first])[0], policy.spec.folder, 6)
    policy.sync()
    policy.draw(with_params([request], max_new_tokens=300))
    (follow_up,) = policy.draw_checked([request_for([*first.prompt_tokens, *tokens, 7, 8], seed=2)])
    assert follow_up.num_cached_tokens >= 40 + len(tokens) - 1  # a state is kept only where the decoding ended


def test_a_stop_token_ends_the_response_and_is_trained_on(policy):
    (free,) = policy.draw_checked(MIXED[:1])
    tokens = free.tokens.tolist()
    (stopped,) = policy.draw_checked(with_params(MIXED[:1], stop_tokens=(tokens[5],)))
    length = tokens.index(tokens[5]) + 1
    assert stopped.tokens.tolist() == tokens[:length]
    assert stopped.logprobs.tobytes() == free.logprobs[:length].tobytes()


def test_top_k_and_top_p_narrow_the_draw_but_not_the_logprob(policy):
    greedy = tokens_of(policy.draw(with_params(MIXED, temperature=0.0)))
    top_three = tokens_of(policy.draw_checked(with_params(MIXED, top_k=3)))
    assert tokens_of(policy.draw_checked(with_params(MIXED, top_p=1e-4))) == greedy
    assert greedy != top_three != tokens_of(policy.draw(MIXED))


def test_a_sync_drops_the_prefixes_of_the_old_adapter(policy):
    requests = [request_for(random_tokens(256), seed=1)]
    policy.draw_checked(requests * 2)
    (warm,) = policy.draw_checked(requests)
    policy.restart(random_adapter(policy.spec, seed=1), version=1)
    (after,) = policy.draw_checked(requests)
    assert warm.num_cached_tokens > 0 == after.num_cached_tokens
    assert (warm.weight_version, after.weight_version) == (0, 1)
    assert after.logprobs.tobytes() != warm.logprobs.tobytes()


def mostly_long_requests(group_size, count):
    return [
        request_for(random_tokens(20, index // group_size), seed=index, max_new_tokens=2 if index < 4 else 300)
        for index in range(count)
    ]


@pytest.mark.parametrize("group_size", [1, 16])
def test_a_load_drops_unfinished_requests_within_seconds(policy, group_size):
    expected = bits_of(policy.draw_checked(MIXED[:2]))
    unheard_of = dict(enumerate(mostly_long_requests(group_size, 16), start=-16))  # by keys that the pool never uses
    ended = policy.server.apply(run_on_engine, SamplerServer.exchange, unheard_of, (), ()).completions
    while not ended:
        ended = policy.server.apply(run_on_engine, SamplerServer.exchange, {}, (), ()).completions
    assert len(ended) < 16
    started_at = time.monotonic()
    policy.sync()
    assert time.monotonic() - started_at < 15
    assert bits_of(policy.draw_checked(MIXED[:2])) == expected


async def becomes_idle(server):
    """SGLang flushes its cache only while it has no request."""
    flushed = await server.sampler.engine.tokenizer_manager.flush_cache(5.0)
    return flushed.success


@on_one_model
@pytest.mark.parametrize("group_size", [1, 8])
def test_cancelled_requests_free_their_slots_and_the_next_load_works(policy, group_size):
    """Some are being decoded, some wait in SGLang, and some have not been admitted."""
    expected = bits_of(policy.draw(MIXED[:2]))
    assert policy.draw_and_cancel(mostly_long_requests(group_size, 32)) >= 28
    assert bits_of(policy.draw(MIXED[:2])) == expected
    assert policy.server.apply(run_on_engine, becomes_idle)
    policy.sync()
    after = policy.draw_checked(MIXED[:2])
    assert bits_of(after) == expected
    assert after[0].weight_version == 1


def test_an_adapter_may_arrive_in_many_buckets(policy):
    expected = bits_of(policy.draw(MIXED[:2]))
    update = gather_adapter(policy.trainer, policy.model.checkpoint.names, policy.spec.adapter, 1, 10_000)
    policy.restart(random_adapter(policy.spec, seed=1))
    policy.load_into_sampler(update)
    assert len(update.buckets) > 2
    assert bits_of(policy.draw(MIXED[:2])) == expected


def test_each_kind_of_module_moves_both_sides_alike(policy):
    adapter = random_adapter(policy.spec)
    kinds = {".".join(module.split(".")[-2:]) for module in policy.spec.adapter.modules}
    geometry = policy.model.checkpoint.geometry
    assert len(kinds) == (15 if geometry.experts else 12 if geometry.delta else 7)
    results = set()
    for kind in [None, *kinds]:
        policy.restart({name: tensor * ("lora_A" in name or f".{kind}." in name) for name, tensor in adapter.items()})
        (completion,) = policy.draw_checked(with_params(MIXED[2:3], max_new_tokens=3))
        results.add(completion.logprobs.tobytes())
    assert len(results) == 1 + len(kinds)


def test_one_flipped_logprob_bit_stops_the_step_and_names_the_token(policy):
    data = as_data(MIXED, policy.draw(MIXED))
    policy.train(data, 0.0)
    before = fingerprint(policy.export_state())
    message = rf"sample 7, response token 4 \(id {data[7].response_tokens[4]}\).* 1 of 120"
    with pytest.raises(ExactnessError, match=message):
        policy.train(with_flipped_bit(data, index=7, position=4), 1.0)
    assert fingerprint(policy.export_state()) == before


def test_one_flipped_weight_bit_in_the_sampler_stops_the_step(policy):
    adapter = {name: tensor.bfloat16() for name, tensor in random_adapter(policy.spec).items()}
    next(tensor for name, tensor in adapter.items() if ".up_proj.lora_A" in name).view(torch.int16)[0, 0] ^= 1
    before = fingerprint(policy.export_state())
    policy.load_into_sampler(AdapterUpdate.of(0, FlatTensors.of(adapter, torch.bfloat16)))
    with pytest.raises(ExactnessError, match=r"disagree at sample \d+, response token \d+"):
        policy.train(as_data(MIXED, policy.draw(MIXED)), 1.0)
    assert fingerprint(policy.export_state()) == before


@pytest.mark.parametrize("fault", ["is missing", "is not part", r"is \[1, .*\], not", "damaged"])
def test_a_bad_adapter_is_refused_whole_and_the_engine_lives_on(policy, fault):
    tensors = random_adapter(policy.spec, seed=1)
    last = next(reversed(tensors))
    if fault == "is missing":
        del tensors[last]
    elif fault == "is not part":
        tensors["mtp.fc.lora_A.weight"] = torch.zeros(1)
    elif fault != "damaged":
        tensors[last] = tensors[last][:1]
    bucket = FlatTensors.of(tensors, torch.bfloat16)
    with pytest.raises(SyncError, match=fault):
        policy.load_into_sampler(AdapterUpdate(1, [bucket], ["0" if fault == "damaged" else bucket.checksum()]))
    assert policy.draw_checked(MIXED[:1])[0].weight_version == 0


@pytest.mark.parametrize(
    "form", ["compressed-tensors", *(pytest.param(form, marks=pytest.mark.slow) for form in ("fp16", "gptq"))]
)
def test_a_mixture_of_experts_trains_exactly_from_every_other_format(start_policy, models, tmp_path, form):
    if form == "fp16":
        folder = edited_copy(models("moe-text"), tmp_path / "m", to_fp16, dtype="float16")
    else:
        folder = models("moe-text", form)
    with start_policy(folder, EVERYTHING) as policy:
        adapter = random_adapter(policy.spec)
        policy.restart(adapter)
        for _ in range(2):
            assert policy.train(as_data(MIXED, policy.draw(MIXED)), 1e-3).check.max_difference == 0
            trained = policy.export_state().masters.tensors()
            assert not any(torch.equal(trained[name], tensor) for name, tensor in adapter.items())
            adapter = trained
