"""An image with the tokens that one model makes of it."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from lockstep.rl.images.image import Image
from lockstep.rl.vision.records import PromptImage
from lockstep.rl.vision.sight import Sight


@dataclass(frozen=True)
class PlacedImage(PromptImage):
    image: Image
    pad_token: int  # what users are shown for each of its tokens

    @classmethod
    def of(cls, image: Image, sight: Sight) -> Self:
        placed = sight.place(bytes.fromhex(image.digest), image.height, image.width, partial(_pixels, image))
        return cls(placed.digest, placed.rows, placed.columns, placed.pixels, image, sight.pad_token)


def _pixels(image: Image) -> np.ndarray:
    return np.array(image.to_pil())
