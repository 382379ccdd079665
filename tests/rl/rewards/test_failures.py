"""What becomes of a sample whose reward or environment fails, from the rollout to the advantages and the score."""

import os
import threading
import time
from concurrent.futures import CancelledError
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.algorithms.table import to_examples
from lockstep.rl.config import Config
from lockstep.rl.errors import UserError
from lockstep.rl.pool import Pool
from lockstep.rl.rewards.failures import penalize_failures, report_failures
from lockstep.rl.rewards.scoring import Scorer, score_with
from lockstep.rl.run.metrics import eval_metrics
from lockstep.rl.samples import Completion, Prompt, Row, Sampling, Scored
from lockstep.rl.sampling.episodes import Rollout
from lockstep.rl.task.environment import Environment
from tests.rl.rewards.common import sample

STOP = 0


class ScriptedSampler:
    """Episode N always says `responses[N]`."""

    def __init__(self, responses):
        self.responses = responses

    def advance(self, new, sampling, wait):
        tokens = {key: (*self.responses[key].encode(), STOP) for key in new}
        return {key: Completion(drawn, (-1.0,) * len(drawn), 0, 0, 0) for key, drawn in tokens.items()}


def roll_out(pool, responses, group_size, reward=None, environment=None, stop=None, **settings):
    scorer = reward and Scorer(reward, pool, {})
    task = SimpleNamespace(
        config=Config(**settings),
        chat=SimpleNamespace(decode=lambda tokens: bytes(tokens[:-1]).decode(), observation=lambda *_, **__: (1,)),
        environment=environment,
        pool=pool,
        score=lambda one, state: scorer.submit(one) if scorer else score_with(state.reward, one, pool),
    )
    prompts = [Prompt(Row("Q", "42", {}, "f, line 3"), "Q", (1,))] * (len(responses) // group_size)
    rollout = Rollout(task, prompts, group_size, Sampling(99, 1.0, (STOP,)), (0,), 0)
    rollout.sample(ScriptedSampler(responses), stop)
    return rollout


def outcomes(group):
    return [(one.reward, one.failure is not None) for one in group]


def test_samples_whose_reward_raises_count_in_an_evaluations_score(pool):
    groups = roll_out(pool, ["1"] * 75 + ["word"] * 25, 1, lambda s: float(s.response)).groups()
    assert eval_metrics(0, "test", groups, 1.0)["eval/test"] == 0.75


def test_every_way_to_break_the_reward_is_pushed_down_and_only_none_leaves_a_sample_out():
    responses = ["2", "-3", "None", "1 / 0", "float('nan')", "os._exit(1)", "time.sleep(99)", "'text'"]
    modules = {"os": os, "time": time}
    with Pool(1, 0.5) as pool:
        (group,) = roll_out(pool, responses, 8, lambda s: eval(s.response, dict(modules))).groups()
    assert outcomes(group) == [(2, False), (-3, False), (None, False), *[(-3, True)] * 5]
    examples = to_examples([group], Config())
    assert [example.weight > 0 for example in examples] == [True, True, False, *[True] * 5]
    assert all(example.advantage < 0 for example in examples[3:])


def test_an_environments_failing_step_or_reward_is_penalized_and_its_none_is_left_out(pool):
    class Game(Environment):
        def step(self, sample):
            assert sample.response != "bad step"

        def reward(self, sample):
            return {"win": 1, "skip": None}[sample.response]

    (group,) = roll_out(pool, ["win", "skip", "bad step", "bad reward"], 4, environment=Game()).groups()
    assert outcomes(group) == [(1, False), (None, False), (0, True), (0, True)]


def test_a_built_in_reward_scores_an_episode_that_ran_out_of_turns_0(pool):
    class Nagging(Environment):
        def step(self, sample):
            return "Sure?" if sample.response == "42 " else None

    (group,) = roll_out(pool, ["42", "42 "], 2, "exact", Nagging(), max_turns=2).groups()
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

    for arguments in ({"reward": lambda s: time.sleep(99)}, {"reward": "exact", "environment": Stuck()}):
        with Pool(1, 0.1) as pool, pytest.raises(UserError, match=r"(?s)of 64 .*--reward-timeout.*failures 0.01"):
            roll_out(pool, ["a"] * 64, 8, reward_max_failures=0.01, **arguments).groups()


def test_a_run_that_is_ending_does_not_wait_for_its_rewards():
    stop = threading.Event()
    with Pool(1, 20.0) as pool:
        rollout = roll_out(pool, ["a"], 1, lambda s: time.sleep(99), stop=stop)
        stop.set()
        with pytest.raises(CancelledError):
            rollout.groups()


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
