"""A built-in picture, which follows the built-in text where the model has a vision tower.

Each side resizes it, encodes it and gives its tokens their rotary positions by itself.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.encoding.encoder import TowerEncoder
from lockstep.rl.encoding.inputs import ImageInputs, Window
from lockstep.rl.encoding.towers import Tower
from lockstep.rl.errors import RunError
from lockstep.rl.verify.reference import CannotCompare, Reference
from lockstep.rl.verify.reference_tower import ReferenceTower
from lockstep.rl.vision.layout import find_spans
from lockstep.rl.vision.records import EncodedImage, digest_pixels

# It is not square and not in whole tokens, so that swapped axes and another way to resize both show.
HEIGHT = 200
WIDTH = 330
MAX_PIXELS = 1024 * 1024
OPENING = "<|vision_start|>"
CAPTION = "<|vision_end|>The picture shows a red circle on a green and blue background."


@dataclass(frozen=True)
class Picture:
    """A sequence of the text, the picture and a caption, as each side has it."""

    tokens: Tensor  # with 0 for the picture's
    rows: slice  # the picture's
    inputs: ImageInputs  # Lockstep's
    reference_embeddings: Tensor  # [the picture's tokens, hidden] fp32
    rounded_embeddings: Tensor  # the same from transformers' tower in bf16
    reference_positions: Tensor  # [3, tokens]


def draw_pixels() -> np.ndarray:
    down, across = np.indices((HEIGHT, WIDTH))
    pixels = np.stack([np.zeros_like(down), 255 * down // HEIGHT, 255 * across // WIDTH], axis=-1)
    pixels[np.hypot(down - HEIGHT / 3, across - WIDTH / 3) < HEIGHT / 4] = (255, 0, 0)
    return pixels.astype(np.uint8)


@torch.no_grad()
def show_picture(text: tuple[int, ...], tower: Tower, reference: Reference, chat: ChatFormat) -> Picture:
    """Put the picture after the text, and run it through both towers."""
    pixels = draw_pixels()
    image = tower.sight.place(digest_pixels(pixels), HEIGHT, WIDTH, lambda: pixels)
    try:
        bits = TowerEncoder(tower, None, reference.device).encode(tower.patches(image), image.rows, image.columns)
    except RunError as error:
        raise CannotCompare(str(error)) from None
    tokens = np.array([*text, *chat.encode(OPENING), *image.tokens, *chat.encode(CAPTION)], np.int64)
    (span,) = find_spans(tokens, [EncodedImage(image.digest, image.rows, image.columns, bits)])
    is_image = torch.from_numpy(tokens == image.token)

    theirs = ReferenceTower(tower.checkpoint.folder, reference, pixels)
    embeddings = theirs.embeddings(torch.float32)
    if len(embeddings) != image.num_tokens:
        raise CannotCompare(
            f"transformers makes {len(embeddings)} tokens of a picture, and Lockstep {image.num_tokens}."
        )
    return Picture(
        tokens=torch.from_numpy(tokens).masked_fill(is_image, 0).to(reference.device),
        rows=slice(span.start, span.end),
        inputs=ImageInputs.of([Window([span], 0, np.arange(len(tokens)))], len(tokens)),
        reference_embeddings=embeddings,
        rounded_embeddings=theirs.embeddings(torch.bfloat16),
        reference_positions=theirs.positions(is_image),
    )
