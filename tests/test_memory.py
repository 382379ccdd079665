"""The real engines with one copy of the base, taking turns with the rest, and running out of memory."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.cards import find_cards, holders_of
from lockstep.rl.errors import RunError
from lockstep.rl.formats.weights import Weights
from lockstep.rl.memory.plans import OutOfMemory
from lockstep.rl.model.collectives import Ranks
from lockstep.rl.model.decoder import Decoder
from lockstep.rollout.server import SamplerServer
from tests.hosts import Host, make_server, make_trainer, run_on_engine
from tests.models import EVERYTHING, edited_copy, model_spec, random_adapter, random_tokens
from tests.policies import HostedPolicy, as_data, bits_of, request_for
from tests.test_exactness import CONTEXT, ENGINE

GROUPS = [request_for(random_tokens(length), seed) for length in (20, 130) for seed in range(3)]
CACHE_TOKENS = 400_000  # 100 MB, which stands out from the rest of a process


def shared_spec(folder, *targets):
    return replace(model_spec(folder, *targets, storage="packed"), shared_as=uuid.uuid4().hex)


@pytest.fixture(scope="module")
def policy(trainer_host, device, models):
    spec = shared_spec(models("moe", "awq"), EVERYTHING)
    with closing(Host()) as host, ThreadPoolExecutor() as pool:
        trainer = pool.submit(make_trainer, trainer_host, spec, device, random_adapter(spec), takes_turns=True)
        server = make_server(host, spec, device, ENGINE, CONTEXT, takes_turns=True, num_tokens=CACHE_TOKENS)
        with closing(HostedPolicy(spec, trainer.result(), server, takes_turns=True)) as policy:
            policy.restart(random_adapter(spec))
            yield policy
        server.apply(lambda hosted: hosted.sampler.close())


def scheduler_of(policy):
    (host,) = policy.server.host.pool._processes
    return max(psutil.Process(host).children(), key=lambda child: child.memory_info().rss)


def mapped_weights(process):
    """The inodes of the shared memory that a process maps, each with its permissions."""
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    return {(line.split()[4], line.split()[1]) for line in lines if "lockstep-weights" in line}


@pytest.mark.parametrize("device", ["cpu"], indirect=True, scope="session")
def test_both_sides_map_the_same_memory_and_cannot_write_it(policy):
    (trainer,) = policy.trainer.host.pool._processes
    sampled = mapped_weights(scheduler_of(policy).pid)
    num_layers = policy.model.checkpoint.geometry.num_layers
    assert len(sampled) == 2 * num_layers + 2 and sampled <= mapped_weights(trainer)
    assert {permissions for _, permissions in sampled} == {"r--s"}


def test_samples_are_exact_and_the_same_after_the_caches_have_been_given_back(policy, device):
    first = policy.draw_checked(GROUPS)
    again = policy.draw_checked(GROUPS)
    assert bits_of(first) == bits_of(again)
    assert [completion.num_cached_tokens for completion in again] == [19] * 3 + [129] * 3
    assert policy.server.apply(run_on_engine, SamplerServer.features)["cuda_graphs"] == (device.type == "cuda")


def test_a_pass_waits_for_the_requests_that_are_running_and_later_ones_for_it(policy):
    requests = [request_for(random_tokens(20), seed, max_new_tokens=40) for seed in range(2)]
    expected = policy.draw(requests)

    async def draw(request):
        async with policy.serving() as sampler:
            return await sampler.sample(request)

    running = policy.background.submit(draw(requests[0]))
    with policy.trainers_turn():
        assert running.done()
        waiting = policy.background.submit(draw(requests[1]))
        policy.background.run(asyncio.sleep(0.3))
        assert not waiting.done() and not policy.server.apply(lambda server: server.sampler._has_caches)
    assert bits_of([running.result(), waiting.result(60)]) == bits_of(expected)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True, scope="session")
def test_each_side_gives_the_gpu_back_after_its_turn(policy):
    def held():
        return sum(holders_of(card).get(scheduler_of(policy).pid, 0) for card in find_cards())

    data = as_data(GROUPS, policy.draw(GROUPS))
    sampling = held()
    if not sampling:
        pytest.skip("in a container the driver may name processes by the host's ids")
    policy.logprobs(data)
    assert sampling - held() > 90e6
    policy.trainer.apply(lambda _: torch.cuda.reset_peak_memory_stats())
    policy.logprobs(data * 50)
    peak, kept = policy.trainer.apply(lambda _: (torch.cuda.max_memory_reserved(), torch.cuda.memory_reserved()))
    assert kept < peak


def loaded_bytes(spec, ranks=None):
    weights = Weights(spec, torch.device("cpu"), ranks)
    decoder = Decoder(weights)
    experts = decoder.layers[0].mlp.experts.linear_fc1.weight.words
    mixer = decoder.layers[0].self_attention.out_proj.blocks[0].words
    return [tensor.view(torch.uint8).numpy().tobytes() for tensor in (decoder.embedding, experts, mixer)]


def test_only_the_first_process_reads_the_disk_and_other_shards_are_not_confused(models, tmp_path):
    def negate(tensors):
        tensors.update({name: -tensor for name, tensor in tensors.items()})

    spec = replace(shared_spec(models("wide-moe", "awq")), split=2)
    changed = replace(spec, folder=edited_copy(spec.folder, tmp_path / "changed", negate))
    first_rank = Ranks(tp_rank=0, tp_size=2, ep_rank=0, ep_size=2)
    with closing(Host()) as first, closing(Host()) as second:
        held = first.run(loaded_bytes, spec, first_rank)
        assert second.run(loaded_bytes, changed, first_rank) == held
        for ranks, expected in [
            (replace(first_rank, tp_rank=1), [True, True, False]),
            (replace(first_rank, ep_rank=1), [True, False, True]),
        ]:
            found = second.run(loaded_bytes, changed, ranks)
            assert [one == other for one, other in zip(found, held, strict=True)] == expected


def fail_in_large_passes(most_rows):
    """Make the schedulers that this host forks run out of memory in a pass of more rows."""
    from lockstep.rollout.model import ServedModel

    forward = ServedModel.forward

    def limited(model, input_ids, *args, **options):
        if len(input_ids) > most_rows:
            raise torch.OutOfMemoryError("made up")
        return forward(model, input_ids, *args, **options)

    ServedModel.forward = limited


@pytest.mark.skipif(torch.cuda.is_available(), reason="only a forked scheduler inherits the patch")
@pytest.mark.parametrize("can_shrink", [True, False])
def test_a_sampler_that_runs_out_of_memory_names_a_smaller_plan_or_the_cause(models, can_shrink):
    spec = model_spec(models("text"))
    smallest = {"max_batch": 1, "num_tokens": CONTEXT + 8, "num_prompt_states": 1, "num_turn_states": 0}
    with closing(Host()) as host:
        host.run(fail_in_large_passes, 50)
        server = make_server(host, spec, torch.device("cpu"), ENGINE, CONTEXT, **({} if can_shrink else smallest))
        with closing(HostedPolicy(spec, None, server)) as policy:
            policy.restart(random_adapter(spec))
            with pytest.raises(RunError, match="ran out of memory") as raised:
                policy.draw(GROUPS)
    assert isinstance(raised.value, OutOfMemory) == can_shrink
    assert not can_shrink or raised.value.plan.max_batch == ENGINE.max_batch // 2
