"""A checkpoint's vision tower before it is loaded: whether it can be used, what it is given, and its memory."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import FLOATS, Checkpoint
from lockstep.rl.memory.units import BF16_BYTES
from lockstep.rl.vision.records import PromptImage
from lockstep.rl.vision.sight import MAX_ASPECT_RATIO, Sight

# For each patch and hidden value. A block holds about 40: most are the fp32 copies in which it rotates its heads.
HIDDEN_BYTES = 64


def empty_tower(config: Any) -> Any:
    """Build transformers' tower without weights. `from_config` would change the default dtype of every thread."""
    from transformers import MODEL_MAPPING

    model_class = MODEL_MAPPING[type(config)]
    with torch.device("meta"):
        return model_class(config)


@dataclass(frozen=True)
class Tower:
    checkpoint: Checkpoint
    sight: Sight
    names: Mapping[str, str]  # from transformers' name of each tensor to the checkpoint's

    @classmethod
    def open(cls, checkpoint: Checkpoint, max_pixels: int) -> "Tower":
        """Check the tower's tensors, from the headers alone."""
        folder = checkpoint.folder
        sight = Sight.open(folder, max_pixels)
        if checkpoint.geometry.mrope_section is None:
            raise UserError(f"Images need interleaved rotary positions, and {folder} has mrope_interleaved off.")
        names = checkpoint.tower_names()
        if not names:
            raise UserError(f"Images need the vision tower, and {folder} has no visual.* tensors. Use one that has it.")
        _refuse_quantized(checkpoint, names.values())
        shapes = {name: tuple(tensor.shape) for name, tensor in empty_tower(sight.config).state_dict().items()}
        if missing := sorted(shapes.keys() - names.keys()):
            raise UserError(f"{folder} lacks visual.{missing[0]}, which its vision tower calls for.")
        if unknown := sorted(names.keys() - shapes.keys()):
            raise UserError(f"{folder} holds visual.{unknown[0]}, which Qwen3.5's vision tower has no use for.")
        for name, shape in shapes.items():
            _check_shape(checkpoint, names[name], shape)
        return cls(checkpoint, sight, names)

    @property
    def weight_bytes(self) -> int:
        return BF16_BYTES * sum(math.prod(self.checkpoint.stored[name].shape) for name in self.names.values())

    @property
    def activation_bytes(self) -> int:
        """The peak of encoding the largest image."""
        config = self.sight.config
        num_tokens = self.sight.max_pixels / self.sight.token_side**2
        num_tokens += math.sqrt(MAX_ASPECT_RATIO * num_tokens) + 1  # the processor may round a side up
        patch_values = config.in_channels * config.temporal_patch_size * config.patch_size**2
        patch_bytes = HIDDEN_BYTES * config.hidden_size + BF16_BYTES * (2 * config.intermediate_size + patch_values)
        return int(num_tokens * (config.spatial_merge_size**2 * patch_bytes + BF16_BYTES * config.out_hidden_size))

    def patches(self, image: PromptImage) -> np.ndarray:
        """Run transformers' processor. Return [patches, values] int16: the bits of the bf16 that the tower reads."""
        from transformers.image_utils import SizeDict

        processor = self.sight.processor
        side = self.sight.token_side
        pixels = torch.tensor(image.pixels()).permute(2, 0, 1)
        # The processor's own step, but to the grid that the prompt's tokens were counted for.
        resized = processor.resize(pixels, SizeDict(image.rows * side, image.columns * side), processor.resample)
        processed = processor(resized, do_resize=False, input_data_format="channels_first", return_tensors="pt")
        return processed.pixel_values.bfloat16().view(torch.int16).numpy()

    def digest(self) -> str:
        """Hash the weights, and the settings that turn pixels into their input."""
        processor = self.sight.processor
        settings = (processor.image_mean, processor.image_std, processor.rescale_factor, int(processor.resample))
        inputs = (settings, self.sight.min_pixels, self.checkpoint.tower_digest())
        return xxhash.xxh3_128_hexdigest(repr(inputs).encode())


@dataclass(frozen=True)
class Towers:
    """The towers of a run."""

    policy: Tower
    teacher: Tower | None = None  # if it has a base of its own

    @classmethod
    def open(cls, policy: Checkpoint, teacher: Checkpoint | None, max_pixels: int) -> "Towers":
        own = Tower.open(policy, max_pixels)
        if teacher is None:
            return cls(own)
        try:
            teachers = Tower.open(teacher, max_pixels)
        except UserError as error:
            raise UserError(f"The --teacher must see the images too. {error}") from None
        return cls(own, teachers)

    @property
    def num_bytes(self) -> int:
        """Their weights, and the activations of one image."""
        return sum(tower.weight_bytes for tower in self._all) + max(tower.activation_bytes for tower in self._all)

    def digest(self) -> str:
        return "+".join(tower.digest() for tower in self._all)

    @property
    def _all(self) -> list[Tower]:
        return [self.policy, self.teacher] if self.teacher else [self.policy]


def _refuse_quantized(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    for name in names:
        dtype = checkpoint.stored[name].dtype
        if dtype not in FLOATS:
            raise UserError(
                f"{name} is quantized ({dtype}) in {checkpoint.folder}, and images need a vision tower in bf16. "
                "Use a checkpoint that quantizes only the language model."
            )


def _check_shape(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> None:
    if checkpoint.stored[name].shape != shape:
        raise UserError(
            f"{name} has the shape {list(checkpoint.stored[name].shape)} in {checkpoint.folder}, "
            f"and its config.json calls for {list(shape)}."
        )
