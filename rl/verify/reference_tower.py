"""A picture in transformers' own processor, vision tower and three-axis positions."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoImageProcessor

from lockstep.rl.verify.reference import Reference, meta_model, refusal_as


class ReferenceTower:
    def __init__(self, folder: Path, reference: Reference, pixels: np.ndarray) -> None:
        self.reference = reference
        with refusal_as("transformers cannot build the vision tower or its processor"):
            self.model = meta_model(AutoConfig.from_pretrained(folder))  # the body of the vision-language class
            self.processed = AutoImageProcessor.from_pretrained(folder)(pixels, return_tensors="pt")

    def embeddings(self, dtype: torch.dtype) -> Tensor:
        """The picture's [tokens, hidden] embeddings, from a tower that is loaded in this type for this call."""
        device = self.reference.device
        tower = deepcopy(self.model.visual)
        weights = {
            name: self.reference.weight(f"visual.{name}", empty.shape) for name, empty in tower.state_dict().items()
        }
        tower.load_state_dict({name: weight.to(dtype) for name, weight in weights.items()}, assign=True)
        rotary = tower.rotary_pos_emb
        tower.rotary_pos_emb = type(rotary)(rotary.dim, rotary.theta).to(device)  # its frequencies are in no file
        pixel_values = self.processed.pixel_values.to(device, dtype)
        return tower(pixel_values, grid_thw=self.processed.image_grid_thw.to(device)).pooler_output

    def positions(self, is_image: Tensor) -> Tensor:
        """The [3, tokens] rotary positions of a sequence that has the picture at these tokens."""
        token_types = is_image[None].long()
        positions, _ = self.model.get_rope_index(token_types, token_types, self.processed.image_grid_thw)
        return positions[:, 0]
