import math

import pytest
import torch

from lockstep.rl.algorithms.losses import LossInputs, Objective, policy_loss, sequence_ratio
from lockstep.rl.errors import ExactnessError
from lockstep.rl.exactness import check_exact
from lockstep.rl.samples import Example


def test_the_clipped_loss_and_its_gradient_by_hand():
    logprobs = torch.tensor([1.0, 1.5, 1.5, 0.5, 1.25]).log().requires_grad_()
    advantages = torch.tensor([2.0, 1, -1, -1, 1])
    weights = torch.tensor([1, 0.25, 0.25, 0.25, 0.25])
    out = policy_loss(LossInputs(logprobs, torch.zeros(5), advantages, weights, [1, 4]), Objective(clip_high=0.28))
    assert out.loss.item() == pytest.approx(-2 + (-1.28 + 1.5 + 0.8 - 1.25) / 4)
    assert out.num_clipped.item() == 2
    assert torch.autograd.grad(out.loss, logprobs)[0].tolist() == pytest.approx([-2, 0, 1.5 / 4, 0, -1.25 / 4])


def test_a_sequence_ratio_clips_whole_samples_by_hand():
    logprobs = torch.tensor([4.0, 0.3025, 2, 2]).log().requires_grad_()  # geometric means of 1.1 and 2
    x = LossInputs(logprobs, torch.zeros(4), torch.ones(4), torch.full((4,), 0.25), [2, 2])
    out = policy_loss(x, Objective(sequence_ratio))
    assert (out.loss.item(), out.num_clipped.item()) == pytest.approx((-(1.1 + 1.2) / 2, 2))
    assert torch.autograd.grad(out.loss, logprobs)[0].tolist() == pytest.approx([-1.1 / 4, -1.1 / 4, 0, 0])


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_logprobs_that_agree_but_are_not_finite_fail_the_check(value):
    with pytest.raises(ExactnessError, match="not finite at sample 0, response token 1"):
        check_exact([Example((1,), (2, 3), (-1.0, value), 0.0)], {0: torch.tensor([-1.0, value])})


def test_the_check_passes_over_observations_and_names_a_tokens_place_in_the_response():
    example = Example((1,), (2, 3, 4, 5), (-1.0, 0.0, 0.0, -2.0), 0.0, loss_mask=(1, 0, 0, 1))
    assert check_exact([example], {0: torch.tensor([-1.0, -2.0])}).tolist() == [0, 0]
    with pytest.raises(ExactnessError, match=r"response token 3 \(id 5\)"):
        check_exact([example], {0: torch.tensor([-1.0, -2.5])})
