"""Training a prefix once changes no logprob, and the gradient only by rounding."""

import pytest
import torch

from lockstep.rl.config import MAX_DRAFTS, MtpConfig
from lockstep.rl.datum import Datum
from lockstep.rl.errors import ExactnessError
from lockstep.rl.model.names import is_mtp
from lockstep.trainer.prefixes import LOOKAHEAD
from tests.models import EVERYTHING, model_spec, random_adapter, random_tokens, with_mtp
from tests.policies import fingerprint, with_flipped_bit
from tests.rl.kernels.support import relative_error
from tests.trainer import inside

SYSTEM = random_tokens(80)
PROMPT = SYSTEM + random_tokens(70)
TURN = random_tokens(75)
DATA = [
    Datum(PROMPT, random_tokens(5)),
    Datum(random_tokens(3), random_tokens(9)),  # it shares nothing
    Datum(SYSTEM, random_tokens(11)),
    Datum(PROMPT, TURN + random_tokens(7)),
    Datum(PROMPT, TURN + random_tokens(6)),  # it scores the rows that it shares
    Datum(PROMPT, TURN + random_tokens(4), mask=[0] * len(TURN) + [1] * 4),  # an agent's branch, which does not
]
NUM_SAVED_ROWS = len(SYSTEM) + len(PROMPT) + 2 * (len(PROMPT) + len(TURN)) - 4 * LOOKAHEAD


@pytest.fixture(scope="module", params=["vision", "moe", "llama"])
def spec(request, models):
    spec = model_spec(models(request.param, "awq"), EVERYTHING if request.param == "moe" else ("all-linear",))
    return spec if request.param == "llama" else with_mtp(spec)


@pytest.fixture(scope="module")
def policies(build, spec):
    mtp = MtpConfig(depth=MAX_DRAFTS)
    return [build(spec, mtp, share_prefixes=shares, max_grad_norm=0) for shares in (False, True)]


@pytest.fixture(scope="module")
def data(policies):
    """With the logprobs of separate samples."""
    weighted = [datum.with_arrays(advantages=(-1.5) ** index, weights=0.01) for index, datum in enumerate(DATA)]
    return policies[0].as_if_sampled(weighted)


def update_and_gradients(policy, spec, data, scale=1.0):
    """Scaling the loss by a number that is no power of two changes nothing but the roundings."""
    policy.restart(random_adapter(spec))
    update = policy.train([datum.with_arrays(weights=scale * datum.weights) for datum in data], 0.0)
    means = policy.export_state().moments[0].tensors()
    return update, {name: mean if is_mtp(name) else mean / scale for name, mean in means.items()}


def test_the_logprobs_have_the_same_bits_and_the_gradient_is_that_of_separate_samples(policies, spec, data):
    apart, shared = policies
    shared.trainer.apply(inside.start_counting_rows)
    wanted, wanted_gradients = update_and_gradients(apart, spec, data)
    found, gradients = update_and_gradients(shared, spec, data)
    rows = shared.trainer.apply(lambda trainer: trainer.backpropagated_rows)
    assert rows == [sum(datum.num_input_tokens for datum in data) - NUM_SAVED_ROWS]
    assert (found.check.num_tokens, found.check.max_difference) == (wanted.check.num_tokens, 0)
    assert found.loss == wanted.loss
    if spec.adapter.mtp.modules:
        assert found.mtp_loss == pytest.approx(wanted.mtp_loss, rel=1e-6)

    _, rounded_otherwise = update_and_gradients(apart, spec, data, scale=1.37)
    errors, yardsticks = (
        torch.tensor([relative_error(other[name], gradient) for name, gradient in wanted_gradients.items()])
        for other in (gradients, rounded_otherwise)
    )
    assert errors.mean() < 1.25 * yardsticks.mean()
    assert errors.max() < 1.5 * yardsticks.max() < 0.1


def test_a_step_repeats_to_the_bit(policies, spec, data):
    shared = policies[1]
    results = []
    for _ in range(2):
        shared.restart(random_adapter(spec))
        shared.train(data, 1e-3)
        results.append(fingerprint(shared.export_state()))
    assert results[0] == results[1]


def test_a_wrong_bit_in_a_shared_row_is_found_in_the_sample_that_has_it(policies, spec, data):
    shared = policies[1]
    shared.restart(random_adapter(spec))
    with pytest.raises(ExactnessError, match=r"sample 4, response token 3 .* 1 of \d+ tokens"):
        shared.train(with_flipped_bit(data, index=4, position=3), 0.0)
