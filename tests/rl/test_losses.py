import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl.config import LossConfig
from rl.errors import ExactnessError
from rl.exactness import check_exact
from rl.losses import LossInputs, group_advantages, grpo_loss
from rl.samples import Example


def test_advantages_compare_within_a_group():
    assert group_advantages([1, 0, 0, 0, 5, 5, 5, 7], 4) == pytest.approx(
        [1.5, -0.5, -0.5, -0.5, -0.5, -0.5, -0.5, 1.5], rel=1e-5
    )


@given(reward=st.floats(-1e6, 1e6), size=st.integers(2, 16))
def test_equal_rewards_give_exactly_no_advantage(reward, size):
    assert group_advantages([reward] * size, size) == [0.0] * size


def test_the_loss_and_its_gradient_by_hand():
    logprobs = torch.tensor([1.0, 1.5, 1.5, 0.5]).log().requires_grad_()
    advantages, weights = torch.tensor([2.0, 1, -1, -1]), torch.tensor([1, 1 / 3, 1 / 3, 1 / 3])
    out = grpo_loss(LossInputs(logprobs, torch.zeros(4), None, advantages, weights), LossConfig(clip=0.2))
    assert out.loss.item() == pytest.approx(-2 + (-1.2 + 1.5 + 0.8) / 3)
    assert out.pg_clipfrac.item() == pytest.approx(2 / 3)
    assert torch.autograd.grad(out.loss, logprobs)[0].tolist() == pytest.approx([-2, 0, 0.5, 0])


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_logprobs_that_agree_but_are_not_finite_fail_the_check(value):
    with pytest.raises(ExactnessError, match="not finite at sample 0, response token 1"):
        check_exact([Example((1,), (2, 3), (-1.0, value), 0.0)], [torch.tensor([-1.0, value])])
