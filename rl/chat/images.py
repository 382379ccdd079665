"""Images in a conversation's text and tokens.

In quoted text an image is Qwen's markup around a placeholder, which says what tokens stand for it. So a template sees
only text, and whatever cuts or joins that text keeps each image in its place.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path

from lockstep.rl.chat.quoting import MARK
from lockstep.rl.errors import UserError
from lockstep.rl.images.image import Image
from lockstep.rl.images.placed import PlacedImage
from lockstep.rl.samples import Tokens
from lockstep.rl.vision.sight import Sight

START = "<|vision_start|>"
PAD = "<|image_pad|>"
END = "<|vision_end|>"
PLACEHOLDER = re.compile(rf"{MARK}i(\d+)x(\d+)i")


class ImageFormat:
    """A model's way to show images. It reads the model's files at the first image, so text needs none of them."""

    def __init__(self, folder: Path, max_pixels: int, control_ids: Mapping[str, int]) -> None:
        """`control_ids` holds the tokens whose names stay text in a message."""
        self._folder = folder
        self._max_pixels = max_pixels
        self._control_ids = control_ids

    @cached_property
    def sight(self) -> Sight:
        """Raises a `UserError` that says why, if the model cannot see."""
        sight = Sight.open(self._folder, self._max_pixels)
        if self._control_ids.get(PAD) != sight.pad_token or not {START, END} <= self._control_ids.keys():
            raise UserError(
                f"Images need the special tokens {START}, {END} and, with the id {sight.pad_token}, {PAD}. "
                f"Copy the original tokenizer's files into {self._folder}."
            )
        return sight

    def why_blind(self) -> str | None:
        """Return why the model cannot be shown images, or None if it can."""
        try:
            _ = self.sight
        except UserError as error:
            return str(error)
        return None

    def place(self, images: Iterable[Image]) -> tuple[PlacedImage, ...]:
        return tuple(PlacedImage.of(image, self.sight) for image in images)

    def markup(self, image: Image) -> str:
        placed = PlacedImage.of(image, self.sight)
        return f"{START}{MARK}i{placed.token}x{placed.num_tokens}i{END}"

    def encode(self, quoted: str, encode_text: Callable[[str], Tokens]) -> Tokens:
        """Tokenize text with its images. Only their placeholders can become the pad token, whose name is quoted."""
        runs = ((int(token),) * int(count) for token, count in PLACEHOLDER.findall(quoted))
        pad = self.sight.pad_token
        tokens: list[int] = []
        for token in encode_text(with_pads(quoted)):
            tokens += next(runs, (pad,)) if token == pad else (token,)
        return tuple(tokens)


def count_images(quoted: str) -> int:
    return len(PLACEHOLDER.findall(quoted))


def with_pads(quoted: str) -> str:
    """Write each image as a chat template does, with one pad token."""
    return PLACEHOLDER.sub(PAD, quoted)
