"""The pool and the real `SamplerServer` in one event loop, without Ray and with a scripted engine."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lockstep.launch.cluster.residency import PrefixCosts
from lockstep.launch.cluster.sampler_pool import SamplerPool
from lockstep.rl.errors import RunError, SyncError, WorkerLost
from lockstep.rl.flat_tensors import AdapterUpdate
from lockstep.rl.protocols import Completion, Request, SamplerUsage, SamplingParams
from lockstep.rollout import server
from lockstep.rollout.server import SamplerServer
from tests.coroutines import in_event_loop, settle


@pytest.fixture(autouse=True)
def no_heartbeat(monkeypatch):
    """Nothing here may depend on the heartbeat to get on."""
    monkeypatch.setattr(server, "HEARTBEAT_SECONDS", 1e6)


class ScriptedEngine:
    """Answers a request with its seed as the only token, when the test says so."""

    def __init__(self):
        self.running = {}  # by seed
        self.on_tokens = {}
        self.weight_version = None

    async def sample(self, request, on_tokens):
        self.on_tokens[request.seed] = on_tokens
        self.running[request.seed] = asyncio.get_running_loop().create_future()
        try:
            await self.running[request.seed]
        finally:
            del self.running[request.seed]
        return Completion(np.array([request.seed]), np.zeros(1, np.float32), self.weight_version)

    async def stream(self, seed, *tokens):
        self.on_tokens[seed](list(tokens), [-token for token in tokens])
        await settle()

    async def finish(self, *seeds):
        for seed in seeds:
            self.running[seed].set_result(None)
        await settle()

    async def load_adapter(self, adapter):
        assert not self.running
        if adapter.version < 0:
            raise SyncError("refused")
        self.weight_version = adapter.version

    def check_progress(self):
        pass

    def usage(self):
        return SamplerUsage(peak_bytes=100 - self.weight_version)


class FakeActor:
    """Stands in for an `ActorGroup`. Its first `num_bad_restarts` replacements are lost at once."""

    def __init__(self, max_restarts=3, num_bad_restarts=0):
        self.max_restarts = max_restarts
        self.num_bad_restarts = num_bad_restarts
        self.num_restarts = 0
        self.batches = []  # the seeds of each call that brought new requests
        self.engine = ScriptedEngine()
        self.server = SamplerServer(self.engine)
        self.is_lost = False

    def submit(self, method, *args):
        if method is SamplerServer.exchange and args[0]:
            self.batches.append([request.seed for request in args[0].values()])
        return asyncio.create_task(method(self.server, *args))

    async def result_async(self, call, *_):
        result = await call
        if self.is_lost:
            raise WorkerLost("The sampler died.")
        return result

    async def die(self):
        self.is_lost = True
        await self.server.wake()

    def replace(self, error):
        self.num_restarts += 1
        if self.num_restarts > self.max_restarts:
            raise RunError(f"{error} That is too often.")
        self.engine = ScriptedEngine()
        self.server = SamplerServer(self.engine)
        self.is_lost = self.num_restarts <= self.num_bad_restarts


async def pool_of(*actors):
    pool = SamplerPool(actors, stall_timeout=60, restarts=ThreadPoolExecutor(1), costs=PrefixCosts(1, needs_state=True))
    await pool.load_adapter(AdapterUpdate.of(7))
    return pool


def request_with(seed, group=0):
    return Request(np.array([1]), SamplingParams(1, 1.0, ()), seed, group)


async def start(pool, *seeds, group=0):
    tasks = [asyncio.create_task(pool.sample(request_with(seed, group))) for seed in seeds]
    await settle()
    return tasks


async def until(condition):
    """Wait for a replacement, which takes a thread."""
    while not condition():
        await asyncio.sleep(0.001)


def drawn(task):
    completion = task.result()
    return int(completion.tokens[0]), completion.weight_version


@in_event_loop
async def test_requests_made_together_travel_in_one_call_and_each_returns_when_it_ends():
    actor = FakeActor()
    slow, fast, _ = await start(await pool_of(actor), 1, 2, 3)
    await actor.engine.finish(2)
    assert actor.batches == [[1, 2, 3]]
    assert drawn(fast) == (2, 7)
    assert not slow.done()


@in_event_loop
async def test_requests_that_come_over_successive_turns_of_the_event_loop_travel_together():
    actor = FakeActor()
    pool = await pool_of(actor)
    tasks = []
    for seed in range(5):
        tasks.append(asyncio.create_task(pool.sample(request_with(seed))))
        await asyncio.sleep(0)
    await settle()
    assert actor.batches == [[0, 1, 2, 3, 4]]


@in_event_loop
async def test_a_later_request_does_not_wait_for_the_running_ones():
    actor = FakeActor()
    pool = await pool_of(actor)
    await start(pool, 1)
    await start(pool, 2, 3)
    assert actor.batches == [[1], [2, 3]]
    assert actor.engine.running.keys() == {1, 2, 3}


@in_event_loop
async def test_a_group_stays_on_one_replica_and_every_replica_gets_the_adapter():
    actors = [FakeActor(), FakeActor()]
    pool = await pool_of(*actors)
    await pool.load_adapter(AdapterUpdate.of(8))
    for group in range(3):
        await start(pool, 10 * group, 10 * group + 1, group=group)
    assert [actor.engine.running.keys() for actor in actors] == [{0, 1, 20, 21}, {10, 11}]
    assert [actor.engine.weight_version for actor in actors] == [8, 8]
    assert pool.usage().peak_bytes == 100 - 7


@in_event_loop
async def test_a_cancelled_request_stops_in_the_engine_and_the_others_go_on():
    actor = FakeActor()
    cancelled, kept = await start(await pool_of(actor), 1, 2)
    cancelled.cancel()
    await settle()
    assert actor.engine.running.keys() == {2}
    await actor.engine.finish(2)
    assert drawn(kept) == (2, 7)


@pytest.mark.parametrize("num_turns", range(12))
@in_event_loop
async def test_a_load_works_whenever_the_requests_before_it_were_cancelled(num_turns):
    actor = FakeActor()
    pool = await pool_of(actor)
    task = asyncio.create_task(pool.sample(request_with(1)))
    for _ in range(num_turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    await pool.load_adapter(AdapterUpdate.of(8))
    (after,) = await start(pool, 2)
    assert actor.engine.running.keys() == {2}
    await actor.engine.finish(2)
    assert drawn(after) == (2, 8)


@pytest.mark.parametrize("num_bad_restarts", [0, 1])
@in_event_loop
async def test_a_lost_replica_is_replaced_and_draws_the_unfinished_requests_under_the_same_adapter(num_bad_restarts):
    actor = FakeActor(num_bad_restarts=num_bad_restarts)
    tasks = await start(await pool_of(actor), 1, 2, 3)
    await actor.engine.finish(2)
    await actor.die()
    await until(lambda: len(actor.batches) == 2)
    await settle()
    await actor.engine.finish(1, 3)
    assert actor.batches == [[1, 2, 3], [1, 3]]
    assert actor.num_restarts == 1 + num_bad_restarts
    assert list(map(drawn, tasks)) == [(1, 7), (2, 7), (3, 7)]


@in_event_loop
async def test_a_stream_gets_each_token_once_and_at_once_although_a_replacement_draws_it_again():
    actor = FakeActor()
    pool = await pool_of(actor)
    pieces = []
    task = asyncio.create_task(pool.sample(request_with(1), lambda *piece: pieces.append(piece)))
    await start(pool, 2)
    assert actor.engine.on_tokens[2] is None
    await actor.engine.stream(1, 10, 11, 12)
    assert pieces == [([10, 11, 12], [-10, -11, -12])]

    await actor.die()
    await until(lambda: len(actor.batches) == 2)
    await settle()
    await actor.engine.stream(1, 10, 11)
    await actor.engine.stream(1, 12, 13)
    await actor.engine.stream(1, 14)
    assert pieces[1:] == [([13], [-13]), ([14], [-14])]

    actor.engine.on_tokens[1]([15], [-15])
    task.cancel()
    await settle()
    assert (len(pieces), actor.engine.running.keys()) == (3, {2})


@in_event_loop
async def test_a_replica_that_is_lost_during_a_load_comes_back_with_the_new_adapter():
    actor = FakeActor()
    pool = await pool_of(actor)
    await actor.die()
    await pool.load_adapter(AdapterUpdate.of(8))
    assert (actor.num_restarts, actor.engine.weight_version) == (1, 8)


@in_event_loop
async def test_a_refused_adapter_is_the_callers_error_and_costs_no_restart():
    actor = FakeActor()
    pool = await pool_of(actor)
    with pytest.raises(SyncError, match="refused"):
        await pool.load_adapter(AdapterUpdate.of(-1))
    assert (actor.num_restarts, actor.engine.weight_version) == (0, 7)


@in_event_loop
async def test_a_replica_that_is_lost_too_often_fails_all_who_wait():
    actor = FakeActor(max_restarts=0)
    tasks = await start(await pool_of(actor), 1, 2)
    await actor.die()
    for task in tasks:
        with pytest.raises(RunError, match="too often"):
            await task


@in_event_loop
async def test_an_engines_error_reaches_all_who_wait_and_the_next_load_starts_afresh():
    actor = FakeActor()
    pool = await pool_of(actor)
    tasks = await start(pool, 1, 2)
    actor.engine.running[1].set_exception(RunError("SGLang gave up"))
    for task in tasks:
        with pytest.raises(RunError, match="SGLang gave up"):
            await task
    await pool.load_adapter(AdapterUpdate.of(8))
    (after,) = await start(pool, 3)
    await actor.engine.finish(3)
    assert drawn(after) == (3, 8)
    assert actor.num_restarts == 0


@in_event_loop
async def test_a_cancelled_load_holds_requests_back_until_its_restart_has_ended():
    actor = FakeActor()
    pool = await pool_of(actor)
    is_restarting = threading.Event()
    may_finish = threading.Event()

    def replace_slowly(error, replace=actor.replace):
        is_restarting.set()
        assert may_finish.wait(30)
        replace(error)

    actor.replace = replace_slowly
    actor.is_lost = True
    loading = asyncio.create_task(pool.load_adapter(AdapterUpdate.of(8)))
    await until(is_restarting.is_set)
    loading.cancel()
    (task,) = await start(pool, 1)
    assert actor.batches == []
    may_finish.set()
    await until(lambda: 1 in actor.engine.running)
    await actor.engine.finish(1)
    assert drawn(task) == (1, 8)
