"""The first layer's input: each token's embedding, or the vision tower's output for the tokens of an image."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ImageRows:
    """The embeddings that take the place of some tokens' own in a batch."""

    embeddings: Tensor  # [image tokens, hidden] bf16
    index: Tensor  # [rows] int64: each row's line of `embeddings`, or -1 for a token of text

    def select(self, rows: Tensor | slice) -> "ImageRows":
        """The same for a batch that is made of these rows."""
        return ImageRows(self.embeddings, self.index[rows])


def embed(weight: Tensor, tokens: Tensor, images: ImageRows | None = None) -> Tensor:
    embedded = weight[tokens]
    if images is None:
        return embedded
    return torch.where(images.index[:, None] >= 0, images.embeddings[images.index], embedded)
