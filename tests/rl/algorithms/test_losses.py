import pytest
import torch

from lockstep.rl.algorithms.losses import PolicyLoss, sequence_ratio
from lockstep.rl.datum import DatumTensors


def by_hand(loss, ratios, advantages, weights):
    """Return one sample's loss, its number of clipped tokens and its gradient."""
    logprobs = torch.tensor(ratios).log().requires_grad_()
    arrays = {
        "sampled_logprobs": torch.zeros(len(ratios)),
        "advantages": torch.tensor(advantages),
        "weights": torch.tensor(weights),
    }
    value, metrics = loss(logprobs, DatumTensors(arrays))
    (gradient,) = torch.autograd.grad(value, logprobs)
    return value.item(), metrics["num_clipped"].item(), gradient.tolist()


def test_the_clipped_loss_and_its_gradient_by_hand():
    value, num_clipped, gradient = by_hand(
        PolicyLoss(clip_high=0.28),
        ratios=[1.0, 1.5, 1.5, 0.5, 1.25],
        advantages=[2.0, 1, -1, -1, 1],
        weights=[1, 0.25, 0.25, 0.25, 0.25],
    )
    assert value == pytest.approx(-2 + (-1.28 + 1.5 + 0.8 - 1.25) / 4)
    assert num_clipped == 2
    assert gradient == pytest.approx([-2, 0, 1.5 / 4, 0, -1.25 / 4])


@pytest.mark.parametrize(
    ("ratios", "wanted_value", "wanted_clipped", "wanted_gradient"),
    [([4.0, 0.3025], -1.1 / 2, 0, -1.1 / 4), ([2.0, 2.0], -1.2 / 2, 2, 0)],
    ids=["a geometric mean of 1.1", "a geometric mean of 2"],
)
def test_a_sequence_ratio_clips_whole_samples_by_hand(ratios, wanted_value, wanted_clipped, wanted_gradient):
    value, num_clipped, gradient = by_hand(PolicyLoss(sequence_ratio), ratios, [1.0, 1.0], [0.25, 0.25])
    assert value == pytest.approx(wanted_value)
    assert num_clipped == wanted_clipped
    assert gradient == pytest.approx([wanted_gradient] * 2)
