"""How a model sees: its image processor, and how many tokens that makes of an image."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.rl.errors import UserError
from lockstep.rl.vision.records import PromptImage

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
MAX_ASPECT_RATIO = 200  # the processor's own limit


@dataclass(frozen=True)
class Sight:
    folder: Path
    config: Any  # transformers' config of the tower
    processor: Any  # transformers' image processor
    pad_token: int  # the template's placeholder for an image
    max_pixels: int  # a larger image is scaled down

    @classmethod
    def open(cls, folder: Path, max_pixels: int) -> "Sight":
        """Read a model's small files, and refuse one that cannot be shown images."""
        from transformers import AutoConfig, Qwen2VLImageProcessor  # they import torch

        declared = json.loads((folder / "config.json").read_bytes())
        if not (declared.get("vision_config") and declared.get("text_config")):
            raise UserError(
                f"Images need Qwen3.5 with its vision tower, and {folder} is a {declared.get('model_type')} model "
                "without one. Use the whole checkpoint, not a text-only copy."
            )
        if not any((folder / name).exists() for name in PROCESSOR_FILES):
            raise UserError(f"Images need {folder / PROCESSOR_FILES[0]}. Copy it from the original checkpoint.")
        config = AutoConfig.from_pretrained(folder)
        try:
            processor = Qwen2VLImageProcessor.from_pretrained(folder)
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"The image processor's settings in {folder} cannot be read: {error}") from None
        sight = cls(folder, config.vision_config, processor, config.image_token_id, max_pixels)
        sight._check(config.text_config.hidden_size)
        return sight

    @property
    def token_side(self) -> int:
        """The side of the square of pixels that one token stands for."""
        return self.config.patch_size * self.config.spatial_merge_size

    @property
    def min_pixels(self) -> int:
        return min(self.processor.size["shortest_edge"], self.max_pixels)

    def place(self, digest: bytes, height: int, width: int, pixels: Callable[[], np.ndarray]) -> PromptImage:
        """Give an image the grid of tokens that the processor would."""
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        side = self.token_side
        new_height, new_width = smart_resize(height, width, side, self.min_pixels, self.max_pixels)
        return PromptImage(digest, new_height // side, new_width // side, pixels)

    def _check(self, hidden_size: int) -> None:
        config = self.config
        towers = (config.patch_size, config.temporal_patch_size, config.spatial_merge_size)
        processors = (self.processor.patch_size, self.processor.temporal_patch_size, self.processor.merge_size)
        if towers != processors:
            raise UserError(
                f"In {self.folder}, the sizes of a patch, a temporal patch and a merge are {towers} for the vision "
                f"tower and {processors} for the image processor. They do not belong together."
            )
        if config.out_hidden_size != hidden_size:
            raise UserError(
                f"The vision tower in {self.folder} has {config.out_hidden_size} outputs, "
                f"and the model's hidden size is {hidden_size}. They do not belong together."
            )
        if self.max_pixels < self.token_side**2:
            raise UserError(f"--max-image-pixels must be at least {self.token_side**2}, which is one token.")
