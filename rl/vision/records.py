"""An image as a part of a prompt, before and after the vision tower.

An image's tokens are not `<|image_pad|>` but a pseudo id made from its content. Whatever compares tokens therefore
tells images apart, and a `<|image_pad|>` that the model writes is only text.
"""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

FIRST_IMAGE_TOKEN = 1 << 62


@dataclass(frozen=True)
class ImageKey:
    """All that decides an image's embeddings under one tower."""

    digest: bytes  # of `digest_pixels`
    rows: int  # of tokens
    columns: int

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns

    @cached_property
    def token(self) -> int:
        """The id of each of its tokens."""
        hashed = hashlib.sha256(self.digest + f"{self.rows}x{self.columns}".encode()).digest()
        return FIRST_IMAGE_TOKEN + int.from_bytes(hashed) % FIRST_IMAGE_TOKEN

    @property
    def tokens(self) -> tuple[int, ...]:
        return (self.token,) * self.num_tokens

    @property
    def key(self) -> "ImageKey":
        return ImageKey(self.digest, self.rows, self.columns)


@dataclass(frozen=True)
class PromptImage(ImageKey):
    pixels: Callable[[], np.ndarray] = field(compare=False, repr=False)  # upright 8-bit RGB, [height, width, 3]


@dataclass(frozen=True)
class EncodedImage(ImageKey):
    embeddings: np.ndarray = field(compare=False, repr=False)  # [tokens, hidden] int16: the bits of bf16 values


def encoded_only(images: Iterable[ImageKey]) -> list[EncodedImage]:
    """The images that an engine can read."""
    return [image for image in images if isinstance(image, EncodedImage)]


def digest_pixels(pixels: np.ndarray) -> bytes:
    hashed = hashlib.sha256(repr(pixels.shape).encode())
    hashed.update(np.ascontiguousarray(pixels).data)
    return hashed.digest()


def is_image_token(token: int) -> bool:
    return token >= FIRST_IMAGE_TOKEN


def without_images(tokens: Iterable[int], pad_token: int) -> list[int]:
    """Put the model's own placeholder for each image token, as a tokenizer needs."""
    return [pad_token if is_image_token(token) else token for token in tokens]
