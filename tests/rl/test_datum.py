import pickle

import numpy as np
import pytest
import torch

from lockstep.rl.datum import Datum
from lockstep.rl.errors import UserError


@pytest.mark.parametrize(
    ("prompt", "response", "message"),
    [
        ([], [1], "prompt has no tokens"),
        ([1], [], "response has no tokens"),
        ("What is 2 + 2?", [1], "prompt must be numbers, not 'What is"),
        (None, [1], "prompt must be numbers, not None"),
        ([[1, 2], [3]], [1], "prompt must be numbers"),
        ([[1, 2]], [1], "prompt must be a list of token ids"),
        ([1], 7, "response must be a list of token ids"),
        ([1], [2.0], "response must be a list of token ids"),
        ([1], [True], "response must be a list of token ids"),
        ([1], [2, -100], "response must be a list of token ids"),
    ],
)
def test_what_is_not_a_list_of_token_ids_is_refused(prompt, response, message):
    with pytest.raises(UserError, match=message):
        Datum(prompt, response)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"advantages": [1.0]}, r"advantages has the shape \[1\].* each of the response's 2 tokens"),
        ({"advantages": [[1.0, 2.0]]}, r"advantages has the shape \[1, 2\]"),
        ({"advantages": None}, "advantages must be numbers, not None"),
        ({"label": "42"}, "label must be numbers, not '42'"),
        ({"mask": [1, 1, 1]}, r"mask has the shape \[3\]"),
        ({"mask": [0, 0]}, "mask leaves no token"),
        ({"entropies": 1.0}, "cannot be named entropies"),
        ({"arrays": 1.0}, "cannot be named arrays"),
    ],
)
def test_a_bad_array_is_refused_by_its_name(arrays, message):
    with pytest.raises(UserError, match=message):
        Datum([1], [2, 3], **arrays)


@pytest.mark.parametrize(
    "values",
    [
        0.5,
        [0.5, 0.5],
        np.array([0.5, 0.5]),
        torch.tensor(0.5),
        torch.tensor([0.5, 0.5], dtype=torch.bfloat16, requires_grad=True),
    ],
    ids=["a number", "a list", "fp64", "a scalar tensor", "bf16 with a gradient"],
)
def test_numbers_lists_and_tensors_give_the_same_array(values):
    advantages = Datum([1], [2, 3], advantages=values).advantages
    assert advantages.dtype == np.float32
    assert advantages.tolist() == [0.5, 0.5]


def test_a_datum_keeps_its_own_copies():
    tokens = np.array([2, 3])
    weights = np.ones(2, np.float32)
    datum = Datum([1], tokens, weights=weights)
    tokens[0] = 9
    weights[0] = 9
    assert datum.response_tokens.tolist() == [2, 3]
    assert datum.weights.tolist() == [1, 1]


def test_with_arrays_keeps_the_mask_and_the_other_arrays_and_leaves_the_original_alone():
    datum = Datum([1], [2, 3], mask=[0, 1], advantages=1, weights=2)
    changed = pickle.loads(pickle.dumps(datum.with_arrays(weights=3)))
    assert changed.mask.tolist() == [False, True]
    assert [changed.advantages[0], changed.weights[0], datum.weights[0]] == [1, 3, 2]


def test_a_misspelt_array_is_answered_with_those_that_exist():
    with pytest.raises(AttributeError, match=r"no array named advantage\. It has: advantages"):
        _ = Datum([1], [2], advantages=1).advantage


def test_an_assigned_array_is_the_one_that_is_trained_on():
    datum = Datum([1], [2, 3], advantages=0.0)
    datum.advantages = 1.0
    datum.sampled_logprobs = [-1.0, -2.0]
    arrays = pickle.loads(pickle.dumps(datum)).arrays
    assert {name: array.tolist() for name, array in arrays.items()} == {
        "advantages": [1, 1],
        "sampled_logprobs": [-1, -2],
    }
    with pytest.raises(UserError, match="one for each of the response's 2 tokens"):
        datum.advantages = [1.0]
    with pytest.raises(UserError, match="cannot be replaced"):
        datum.response_tokens = [4]
