"""The comparison itself. tests/test_exactness.py applies it to the real engines."""

import math

import numpy as np
import pytest

from lockstep.rl.datum import Datum
from lockstep.rl.errors import ExactnessError
from lockstep.rl.exactness import Check, compare_logprobs


def compare(datum, trainer_logprobs):
    return compare_logprobs([datum], {0: np.array(trainer_logprobs, np.float32)})


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_logprobs_that_agree_but_are_not_finite_fail_the_check(value):
    datum = Datum([1], [2, 3], sampled_logprobs=[-1.0, value])
    with pytest.raises(ExactnessError, match="not finite at sample 0, response token 1"):
        compare(datum, [-1.0, value]).raise_if_failed()


def test_zeros_of_different_signs_fail_the_check():
    assert "0x80000000" in compare(Datum([1], [2], sampled_logprobs=[0.0]), [-0.0]).failure


def test_the_check_passes_over_observations_and_names_a_tokens_position_in_the_response():
    datum = Datum([1], [2, 3, 4, 5], mask=[1, 0, 0, 1], sampled_logprobs=[-1.0, 0.0, 0.0, -2.0])
    assert compare(datum, [-1.0, -2.0]) == Check(num_tokens=2, mean_difference=0, max_difference=0, failure=None)
    with pytest.raises(ExactnessError, match=r"response token 3 \(id 5\)"):
        compare(datum, [-1.0, -2.5]).raise_if_failed()


def test_the_check_passes_over_tokens_that_are_already_checked_and_over_no_others():
    datum = Datum([1], [2, 3, 4], mask=[1, 0, 1], sampled_logprobs=[-1.0, 0.0, -2.0], already_checked=[1, 0, 0])
    assert compare(datum, [-1.5, -2.0]) == Check(num_tokens=1, mean_difference=0, max_difference=0, failure=None)
    with pytest.raises(ExactnessError, match=r"response token 2 \(id 4\)"):
        compare(datum, [-1.0, -2.5]).raise_if_failed()
