"""The scores that a rollout and an evaluation report."""

from itertools import combinations
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.run.metrics import eval_metrics, pass_at, rollout_metrics
from lockstep.rl.samples import Rollout
from tests.samples import groups_of, scored


def test_a_sample_without_a_reward_is_left_out_of_the_mean_and_is_counted():
    metrics = rollout_metrics(1, Rollout(groups_of([1, None, 3], [None, None, 7], [None, None, None])))
    assert metrics["rollout/raw_reward"] == 11 / 3
    assert metrics["rollout/reward_failures"] == 6


def test_observations_do_not_count_in_a_responses_length():
    group = [scored(0, (-1, 0, 0, -1), loss_mask=(1, 0, 0, 1)), scored(1)]
    assert rollout_metrics(1, Rollout([group]))["rollout/response_len/mean"] == 1.5


@given(passes=st.lists(st.booleans(), min_size=1, max_size=8), data=st.data())
def test_pass_at_k_is_the_mean_over_every_choice_of_k_samples(passes, data):
    k = data.draw(st.integers(1, len(passes)))
    assert pass_at(k, passes) == pytest.approx(fmean(map(any, combinations(passes, k))))


def test_an_evaluation_reports_pass_at_k_and_its_failures():
    metrics = eval_metrics(0, "t", groups_of([1.2, 0.2, 0.2], [0, None, 0]), pass_reward=1)
    wanted = {"": 0.32, "/pass@1": 1 / 6, "/pass@2": 1 / 3, "/pass@3": 1 / 2, "/reward_failures": 1}
    wanted |= {"/left_out": 1, "/truncated_ratio": 0}
    assert metrics == pytest.approx({"eval/step": 0} | {f"eval/t{key}": value for key, value in wanted.items()})
