"""What a policy is trained on, and what a loss function sees of it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.vision.records import ImageKey

DTYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}  # by NumPy's kind
RESERVED_NAMES = ("arrays", "entropies")


class Datum:
    """A prompt, a response, and named arrays with a value for each token of the response.

    A number in place of an array stands for every token. Three names have a meaning. `sampled_logprobs` are checked
    against the trainer's, bit for bit, but for the tokens that are `already_checked` under an earlier adapter. `mask`
    is false for tokens that are only context, such as a tool's output. `images` are those that its tokens stand for,
    which `lockstep.Policy` finds by itself.
    """

    prompt_tokens: np.ndarray
    response_tokens: np.ndarray
    mask: np.ndarray
    images: tuple[ImageKey, ...]
    arrays: Mapping[str, np.ndarray]

    def __init__(
        self,
        prompt_tokens: ArrayLike,
        response_tokens: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        images: Iterable[ImageKey] = (),
        **arrays: ArrayLike,
    ) -> None:
        prompt_tokens = token_array("A datum's prompt", prompt_tokens)
        response_tokens = token_array("A datum's response", response_tokens)
        length = len(response_tokens)
        mask = np.ones(length, bool) if mask is None else _per_token("mask", mask, length) != 0
        if not mask.any():
            raise UserError("A datum's mask leaves no token to train on.")
        named = {name: _per_token(name, values, length) for name, values in arrays.items()}
        vars(self).update(
            prompt_tokens=prompt_tokens,
            response_tokens=response_tokens,
            mask=mask,
            images=_images(images),
            arrays=named,
        )

    def __getattr__(self, name: str) -> np.ndarray:
        return _look_up(vars(self).get("arrays", {}), name)

    def __setattr__(self, name: str, values: ArrayLike) -> None:
        """Add or replace a named array."""
        if name in vars(self):
            raise UserError(f"A datum's {name} cannot be replaced. Make another Datum.")
        vars(self)["arrays"] = {**self.arrays, name: _per_token(name, values, len(self.response_tokens))}

    @property
    def all_tokens(self) -> np.ndarray:
        return np.concatenate([self.prompt_tokens, self.response_tokens])

    @property
    def input_tokens(self) -> np.ndarray:
        """The tokens that the model reads. The last one is only predicted."""
        return np.concatenate([self.prompt_tokens, self.response_tokens[:-1]])

    @property
    def num_input_tokens(self) -> int:
        return len(self.prompt_tokens) + len(self.response_tokens) - 1

    @property
    def num_scored_tokens(self) -> int:
        return int(np.count_nonzero(self.mask))

    def with_arrays(self, **arrays: ArrayLike) -> "Datum":
        """Return a copy with these arrays added or replaced."""
        arrays = {**self.arrays, **arrays}
        return Datum(self.prompt_tokens, self.response_tokens, mask=self.mask, images=self.images, **arrays)

    def with_images(self, images: Iterable[ImageKey]) -> "Datum":
        """Return a copy with these images in place of its own."""
        return Datum(self.prompt_tokens, self.response_tokens, mask=self.mask, images=images, **self.arrays)


class DatumTensors:
    """A datum as a loss sees it: its tokens and arrays as tensors on the trainer's device, without masked tokens."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.arrays = tensors

    def __getattr__(self, name: str) -> Tensor:
        return _look_up(vars(self).get("arrays", {}), name)


# From one datum's logprobs to its loss, alone or with named numbers to report. Each is summed over the data.
type Loss = Callable[[Tensor, DatumTensors], Tensor | tuple[Tensor, Mapping[str, Tensor]]]


def is_tokenwise(loss: Loss) -> bool:
    """Whether a loss declares that it and its named numbers are sums of one term for each token.

    It can then be given many data at once, laid end to end, which spares a GPU several launches for each datum.
    """
    return bool(getattr(loss, "is_tokenwise", False))


def token_array(what: str, tokens: ArrayLike) -> np.ndarray:
    """Return a copy of the token ids. `what` starts the error's message."""
    array = _as_numbers(what, tokens)
    if array.size == 0:
        raise UserError(f"{what} has no tokens.")
    if array.ndim != 1 or array.dtype != np.int64 or array.min() < 0:
        raise UserError(f"{what} must be a list of token ids, as `render` returns, not {tokens!r:.100}.")
    return array


def _images(images: Iterable[ImageKey]) -> tuple[ImageKey, ...]:
    listed = tuple(images) if isinstance(images, Iterable) else (images,)
    if not all(isinstance(image, ImageKey) for image in listed):
        raise UserError("A datum takes no pictures, and no array named images. Give `render` messages with images.")
    return listed


def _per_token(name: str, values: ArrayLike, length: int) -> np.ndarray:
    if name in RESERVED_NAMES:
        raise UserError(f"A datum's array cannot be named {name}. Choose another name.")
    array = _as_numbers(f"A datum's {name}", values)
    if array.ndim == 0:
        return np.full(length, array)
    if array.shape != (length,):
        raise UserError(
            f"A datum's {name} has the shape {list(array.shape)}. "
            f"It must be one number, or one for each of the response's {length} tokens."
        )
    return array


def _as_numbers(what: str, values: ArrayLike) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    try:
        array = np.asarray(values)
        return array.astype(DTYPES[array.dtype.kind])
    except (KeyError, ValueError):
        raise UserError(f"{what} must be numbers, not {values!r:.100}.") from None


def _look_up(arrays: Mapping[str, Any], name: str) -> Any:
    if name not in arrays:
        raise AttributeError(f"The datum has no array named {name}. It has: {', '.join(arrays) or 'none'}.")
    return arrays[name]
