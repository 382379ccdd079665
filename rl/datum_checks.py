"""Refuses data that would fail on a GPU, where the error would not name its cause."""

from collections.abc import Sequence

from lockstep.rl.datum import Datum
from lockstep.rl.errors import UserError
from lockstep.rl.vision.layout import largest_text_token
from lockstep.rl.vision.records import FIRST_IMAGE_TOKEN


def check_data(data: Sequence[Datum], vocab_size: int, max_positions: int) -> None:
    if not isinstance(data, Sequence) or not data or not all(isinstance(datum, Datum) for datum in data):
        raise UserError(f"The data must be a list of at least one lockstep.Datum, not {data!r:.100}.")
    for index, datum in enumerate(data):
        if largest_token(datum) < vocab_size:
            continue
        if (datum.response_tokens[datum.mask] >= FIRST_IMAGE_TOKEN).any():
            raise UserError(f"Datum {index} has an image in its response. Set `mask` to false for its tokens.")
        if (largest := largest_text_token(datum.all_tokens)) >= vocab_size:
            raise UserError(f"Datum {index} has the token {largest}, and the model has only {vocab_size}.")
    check_lengths(data, max_positions, "model")


def check_lengths(data: Sequence[Datum], max_positions: int, reader: str) -> None:
    for index, datum in enumerate(data):
        if datum.num_input_tokens >= max_positions:
            length = datum.num_input_tokens + 1
            raise UserError(f"Datum {index} has {length} tokens, and the {reader} {max_positions} positions.")


def largest_token(datum: Datum) -> int:
    return max(datum.prompt_tokens.max(), datum.response_tokens.max())
