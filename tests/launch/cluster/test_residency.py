"""Which episodes go on when the cache is short, in simulated time."""

import asyncio
import random
import time
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.launch.cluster.residency import PrefixCosts, Residency
from lockstep.rl.memory.plans import SamplerPlan
from lockstep.rl.protocols import Completion, Request, SamplingParams
from tests.coroutines import in_simulated_time, settle

PLAN = SamplerPlan(
    context=10_000, max_batch=8, num_tokens=10_000, prefill_chunk=512, num_prompt_states=8, num_turn_states=8
)
PREFILL_RATE = 1000
KEPT_SECONDS = PLAN.num_tokens / PREFILL_RATE


class Replica:
    """Each turn takes `seconds`, and draws `reply_length` tokens."""

    def __init__(self, needs_state=True, **changes):
        self.plan = replace(PLAN, **changes)
        self.residency = Residency(lambda: self.plan, PrefixCosts(PREFILL_RATE, needs_state))
        self.started = []  # the episode of each turn

    async def turn(self, episode, length, shared=0, seconds=0, reply_length=0, max_wait=None):
        async def sample():
            self.started.append(episode)
            await asyncio.sleep(seconds)
            return Completion(np.zeros(reply_length), np.zeros(reply_length), weight_version=0)

        prompt = np.array([-1] * shared + [episode] * (length - shared))
        request = Request(prompt, SamplingParams(1, 1.0, ()), 0, episode=episode, max_wait=max_wait)
        await self.residency.take_turn(request, sample)

    async def admitted(self, lengths, **options):
        """Ask for a turn of each episode, and return those that go on at once."""
        self.started.clear()
        self.turns = [asyncio.create_task(self.turn(*asked, **options)) for asked in lengths.items()]
        await settle()
        return list(self.started)

    async def admitted_after_the_end_of(self, episode):
        self.started.clear()
        self.residency.end(episode)
        await settle()
        return list(self.started)


def now():
    return asyncio.get_running_loop().time()


@in_simulated_time
async def test_no_episode_waits_while_all_fit():
    assert await Replica().admitted(dict.fromkeys(range(8), 1250)) == list(range(8))


@in_simulated_time
async def test_the_youngest_waits_until_an_older_one_has_ended():
    replica = Replica()
    assert await replica.admitted({0: 3000, 1: 3000, 2: 3000}) == [0, 1, 2]
    assert await replica.admitted({0: 4000, 1: 4000, 2: 4000}) == [0, 1]
    assert await replica.admitted_after_the_end_of(0) == [2]


@in_simulated_time
async def test_an_episode_that_waits_comes_in_only_where_the_older_ones_have_room_to_grow():
    replica = Replica()
    assert await replica.admitted({0: 4500, 1: 4500, 2: 4500, 3: 4500}) == [0, 1]
    assert await replica.admitted_after_the_end_of(0) == []
    assert await replica.admitted_after_the_end_of(1) == [2, 3]


@in_simulated_time
async def test_a_short_episode_does_not_keep_a_long_one_out():
    replica = Replica()
    assert await replica.admitted({0: 6000, 1: 1000, 2: 8000, 3: 8000}) == [0, 1]
    assert await replica.admitted_after_the_end_of(0) == [2]


@in_simulated_time
async def test_a_reply_counts_once_it_is_drawn():
    replica = Replica()
    assert await replica.admitted({0: 1000, 1: 1000}, reply_length=3900) == [0, 1]
    assert await replica.admitted({2: 1000}) == []


@in_simulated_time
async def test_a_shared_prefix_counts_once():
    assert await Replica().admitted(dict.fromkeys(range(8), 6000), shared=5700) == list(range(8))


@in_simulated_time
async def test_parallel_calls_add_up_and_a_rewritten_history_replaces_the_old_one():
    replica = Replica()
    await asyncio.gather(replica.turn(0, 4500, seconds=1), replica.turn(0, 4500, shared=1, seconds=1))
    assert await replica.admitted({1: 4000}) == []
    assert await replica.admitted({0: 500}) == [0, 1]


@in_simulated_time
async def test_calls_that_always_overlap_claim_only_the_room_of_the_open_ones():
    replica = Replica()
    endless = asyncio.create_task(replica.turn(0, 1000, seconds=1000))
    for call in range(20):
        await replica.turn(0, 2000, shared=call, seconds=1, reply_length=500)
    assert await replica.admitted({1: 6000}) == [1]
    endless.cancel()


@in_simulated_time
async def test_a_model_without_states_is_limited_only_by_its_tokens():
    assert await Replica(needs_state=False).admitted(dict.fromkeys(range(100), 10)) == list(range(100))


def test_a_turn_takes_the_driver_no_longer_among_many_episodes():
    @in_simulated_time
    async def seconds_of_a_turn(num_episodes):
        replica = Replica(num_tokens=10**9, num_turn_states=num_episodes)
        await replica.admitted(dict.fromkeys(range(num_episodes), 6000))
        times = []
        for _ in range(20):
            start = time.process_time()
            await replica.turn(0, 6000)
            times.append(time.process_time() - start)
        return min(times)

    assert seconds_of_a_turn(1000) < 3 * seconds_of_a_turn(10)


@in_simulated_time
async def test_each_resident_has_a_state_in_the_present_plan():
    replica = Replica()
    assert await replica.admitted(dict.fromkeys(range(9), 10)) == list(range(8))
    replica.plan = replace(PLAN, num_turn_states=4)
    assert await replica.admitted(dict.fromkeys(range(8), 10)) == list(range(4))


@in_simulated_time
async def test_a_slow_episode_keeps_its_room_for_one_pause_and_then_only_after_a_quick_one():
    replica = Replica()

    async def seconds_that_another_waits():
        await replica.turn(0, 6000)
        start = now()
        await replica.turn(1, 6000)
        replica.residency.end(1)
        return now() - start

    assert await seconds_that_another_waits() == pytest.approx(KEPT_SECONDS)
    await asyncio.sleep(1)
    assert await seconds_that_another_waits() == 0
    assert await seconds_that_another_waits() == pytest.approx(KEPT_SECONDS)


@in_simulated_time
async def test_short_episodes_keep_their_room_only_briefly():
    replica = Replica(num_turn_states=1)
    await replica.turn(0, 100)
    await replica.turn(1, 100)
    assert now() == pytest.approx(100 / PREFILL_RATE)


@pytest.mark.parametrize(("max_wait", "seconds"), [(240, 240), (None, 1000 + KEPT_SECONDS)])
@in_simulated_time
async def test_a_request_waits_until_there_is_room_or_as_long_as_its_client_would(max_wait, seconds):
    replica = Replica()
    await replica.admitted({0: 6000}, seconds=1000)
    await replica.turn(1, 6000, max_wait=max_wait)
    assert now() == pytest.approx(seconds)


@in_simulated_time
async def test_a_request_whose_episode_has_ended_waits_no_longer_and_claims_nothing():
    replica = Replica()
    assert await replica.admitted({0: 6000, 1: 6000}, reply_length=500) == [0]
    assert await replica.admitted_after_the_end_of(1) == [1]
    assert await replica.admitted({2: 3500}) == [2]


@in_simulated_time
async def test_a_cancelled_episode_leaves_no_claim():
    replica = Replica()
    assert await replica.admitted({0: 6000, 1: 6000, 2: 6000}, seconds=100) == [0]
    replica.turns[0].cancel()
    replica.turns[1].cancel()
    assert await replica.admitted_after_the_end_of(1) == []
    assert await replica.admitted_after_the_end_of(0) == [2]


@given(seed=st.integers(), num_episodes=st.integers(1, 20))
def test_all_episodes_end_and_leave_the_whole_cache_free(seed, num_episodes):
    generator = random.Random(seed)

    async def play(replica, episode):
        for length in sorted(generator.choices(range(1, 12_000), k=generator.randint(1, 5))):
            await replica.turn(episode, length, seconds=generator.random(), reply_length=generator.randrange(500))
            await asyncio.sleep(generator.choice([0, 1, 2 * KEPT_SECONDS]))
        replica.residency.end(episode)

    @in_simulated_time
    async def play_all():
        replica = Replica()
        await asyncio.gather(*(play(replica, episode) for episode in range(num_episodes)))
        return await replica.admitted(dict.fromkeys(range(100, 108), 1250))

    assert play_all() == list(range(100, 108))
