"""Finds the images in a sequence of tokens, and gives each token its three rotary positions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.rl.errors import RunError, UserError
from lockstep.rl.vision.records import FIRST_IMAGE_TOKEN, ImageKey

NUM_AXES = 3  # time, height and width


@dataclass(frozen=True)
class ImageSpan[T: ImageKey]:
    start: int  # the position of the image's first token
    image: T

    @property
    def end(self) -> int:
        return self.start + self.image.num_tokens


def check_same(one: ImageKey, other: ImageKey) -> None:
    """Refuse two images that have the same id only by chance, at odds of 1 in 2**62."""
    if one.key != other.key:
        raise RunError(f"Two different images have the id {one.token}. Change a pixel of one.")


def by_token[T: ImageKey](images: Iterable[T]) -> dict[int, T]:
    indexed: dict[int, T] = {}
    for image in images:
        check_same(indexed.setdefault(image.token, image), image)
    return indexed


def find_spans[T: ImageKey](tokens: np.ndarray, images: Iterable[T]) -> list[ImageSpan[T]]:
    """Find each image in the tokens, in order. Every image token must be part of a whole image."""
    places = np.flatnonzero(tokens >= FIRST_IMAGE_TOKEN)
    known = by_token(images) if len(places) else {}
    spans = []
    num_seen = 0
    while num_seen < len(places):
        start = int(places[num_seen])
        image = known.get(int(tokens[start]))
        if image is None:
            raise UserError(f"Token {start} stands for an unknown image. Use the tokens of this Policy's `render`.")
        span = ImageSpan(start, image)
        if span.end > len(tokens) or (tokens[start : span.end] != image.token).any():
            raise UserError(f"The image at token {start} is cut short. All of its {image.num_tokens} tokens must stay.")
        spans.append(span)
        num_seen += image.num_tokens
    return spans


def largest_text_token(tokens: np.ndarray) -> int:
    return int(tokens.max(initial=0, where=tokens < FIRST_IMAGE_TOKEN))


def rotary_offsets(spans: Sequence[ImageSpan[ImageKey]], start: int, end: int) -> np.ndarray:
    """Return [end - start, 3]: what each of these tokens adds to its index to get its rotary positions.

    As in transformers, an image's tokens share one time and count its rows and columns from there. The text after it
    goes on from the largest of those positions.
    """
    offsets = np.zeros((end - start, NUM_AXES), np.int64)
    for span in spans:
        image = span.image
        first = max(span.start, start)
        inside = np.arange(first, min(span.end, end)) - span.start
        in_grid = np.stack([np.zeros_like(inside), *np.divmod(inside, image.columns)], axis=1)
        offsets[first - start :][: len(inside)] += in_grid - inside[:, None]
        offsets[max(span.end - start, 0) :] += max(image.rows, image.columns) - image.num_tokens
    return offsets
