"""What becomes of a sample whose reward or environment fails, from the rollout to the advantages and the score."""

import asyncio
import os
import time
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.algorithms.batch import make_batch
from lockstep.rl.config import Config
from lockstep.rl.errors import UserError
from lockstep.rl.pool import Pool
from lockstep.rl.protocols import Completion, SamplingParams
from lockstep.rl.rewards.failures import penalize_failures, report_failures
from lockstep.rl.rewards.weighted import Rewards
from lockstep.rl.run.metrics import eval_metrics
from lockstep.rl.samples import Prompt, Row, Scored
from lockstep.rl.sampling.rollout import RolloutPlan, roll_out
from lockstep.rl.task.environment import Environment
from tests.rl.rewards.common import WAIT, sample

STOP = 0


class ScriptedPolicy:
    """Episode N always says `responses[N]`."""

    def __init__(self, responses):
        self.responses = responses
        self.by_seed = {}

    def serving(self, weight_version):
        return nullcontext(self)

    async def sample(self, request):
        if request.seed not in self.by_seed:
            self.by_seed[request.seed] = self.responses[len(self.by_seed)]
        tokens = np.array([*self.by_seed[request.seed].encode(), STOP])
        return Completion(tokens, np.full(len(tokens), -1.0, np.float32), weight_version=0, finish_reason="stop_token")

    def end_episode(self, episode):
        pass


def scored_groups(pool, responses, group_size, reward=None, environment=None, seconds=WAIT, **settings):
    given = reward if isinstance(reward, list) else [reward]
    task = SimpleNamespace(
        config=Config(**settings),
        chat=SimpleNamespace(
            decode=lambda tokens: bytes(tokens[:-1]).decode(),
            observation=lambda *_, **__: (1,),
            place_images=lambda messages: (),
        ),
        environment=environment,
        agent=None,
        pool=pool,
        rewards=Rewards(given, (), pool, {}) if reward else Rewards.of_environment(pool),
    )
    prompts = [Prompt(Row("Q", "42", {}, "f, line 3"), "Q", (1,))] * (len(responses) // group_size)
    plan = RolloutPlan(prompts, group_size, SamplingParams(99, 1.0, (STOP,)), weight_version=0, seed_stream=(0,))
    return asyncio.run(asyncio.wait_for(roll_out(ScriptedPolicy(responses), task, plan), seconds)).groups


def outcomes(group):
    return [(one.reward, one.failure is not None) for one in group]


def test_samples_whose_reward_raises_count_in_an_evaluations_score(pool):
    groups = scored_groups(pool, ["1"] * 75 + ["word"] * 25, 1, lambda s: float(s.response))
    assert eval_metrics(0, "test", groups, 1.0)["eval/test"] == 0.75


def test_every_way_to_break_the_reward_is_pushed_down_and_only_none_leaves_a_sample_out():
    responses = ["2", "-3", "None", "1 / 0", "float('nan')", "os._exit(1)", "time.sleep(99)", "'text'"]
    modules = {"os": os, "time": time}
    with Pool(1, 0.5) as pool:
        (group,) = scored_groups(pool, responses, 8, lambda s: eval(s.response, dict(modules)))
    assert outcomes(group) == [(2, False), (-3, False), (None, False), *[(-3, True)] * 5]
    batch = make_batch([group], Config(), max_new_tokens=99)
    assert [datum.weights[0] > 0 for datum in batch.data] == [True, True, False, *[True] * 5]
    assert all(advantage < 0 for advantage in batch.advantages[3:])


def test_an_environments_failing_step_or_reward_is_penalized_and_its_none_is_left_out(pool):
    class Game(Environment):
        def step(self, sample):
            assert sample.response != "bad step"

        def reward(self, sample):
            return {"win": 1, "skip": None}[sample.response]

    (group,) = scored_groups(pool, ["win", "skip", "bad step", "bad reward"], 4, environment=Game())
    assert outcomes(group) == [(1, False), (None, False), (0, True), (0, True)]


def test_a_group_reward_gets_the_episodes_that_ended_and_one_that_breaks_it_is_pushed_down(pool):
    class Game(Environment):
        def step(self, sample):
            assert sample.response != "bad step"

    def below_best(samples):
        values = [int(one.turns[0]["content"]) for one in samples]
        return [value - max(values) for value in values]

    groups = scored_groups(pool, ["1", "bad step", "4", "word", *["bad step"] * 4], 4, below_best, Game())
    assert outcomes(groups[0]) == [(-3, False), (-3, True), (0, False), (-3, True)]
    assert groups[0][1].failure.startswith("In the environment's step") and "ValueError" in groups[0][3].failure
    assert outcomes(groups[1]) == [(0, True)] * 4


def test_a_built_in_reward_scores_an_episode_that_ran_out_of_turns_0(pool):
    class Nagging(Environment):
        def step(self, sample):
            return "Sure?" if sample.response == "42 " else None

    (group,) = scored_groups(pool, ["42", "42 "], 2, "exact", Nagging(), max_turns=2)
    assert outcomes(group) == [(1, False), (0, False)]


@given(st.lists(st.floats(-9, 9) | st.sampled_from(["failed", "unreachable", None]), min_size=1, max_size=8))
def test_a_failure_is_never_worth_more_than_0_or_than_any_reward_in_its_group(kinds):
    group = [
        Scored(sample(), None, {}, kind, kind == "unreachable") if isinstance(kind, str) else Scored(sample(), kind, {})
        for kind in kinds
    ]
    ceilings = [0, *(kind for kind in kinds if isinstance(kind, float))]
    for kind, before, after in zip(kinds, group, penalize_failures(group), strict=True):
        if kind == "failed":
            assert after == Scored(sample(), min(ceilings), {}, "failed")
        else:
            assert after == before


def test_the_run_stops_without_waiting_once_the_time_outs_are_too_many():
    class Stuck(Environment):
        def step(self, sample):
            time.sleep(99)

    async def stuck_on_groups(samples):
        await asyncio.sleep(99)

    cases = [{"reward": reward} for reward in (lambda s: time.sleep(99), ["exact", stuck_on_groups])]
    for arguments in (*cases, {"reward": "exact", "environment": Stuck()}):
        with Pool(1, 0.1) as pool, pytest.raises(UserError, match=r"(?s)of 64 .*--reward-timeout.*failures 0.01"):
            scored_groups(pool, ["a"] * 64, 8, reward_max_failures=0.01, **arguments)


def test_a_run_that_is_ending_does_not_wait_for_its_rewards():
    start = time.monotonic()
    with Pool(1, 99.0) as pool, pytest.raises(TimeoutError):
        scored_groups(pool, ["a"], 1, lambda s: time.sleep(99), seconds=0.2)
    assert time.monotonic() - start < 20


def test_penalties_and_nones_are_no_rewards_to_go_on_with():
    penalized = Scored(sample(), 0.0, {}, "Boom")
    left_out = Scored(sample(), None, {})
    for batch in ([penalized], [left_out], [penalized, left_out]):
        with pytest.raises(UserError, match="No sample has a reward"):
            report_failures(batch, 1.0, "step 1")
    with pytest.raises(UserError, match="--reward-max-failures"):
        report_failures([penalized, Scored(sample(), 1.0, {})], 0.25, "step 1")


def test_none_is_no_failure_but_is_warned_of_where_it_looks_like_a_missing_return(caplog):
    wrong, right, left_out = (Scored(sample(), reward, {}) for reward in (0.0, 1.0, None))
    report_failures([wrong, right, left_out], 0.0, "step 1")
    assert not caplog.text
    report_failures([right, left_out], 0.0, "step 1")
    assert "lack a `return`" in caplog.text
