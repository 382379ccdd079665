"""Named tensors in one buffer, the form in which they cross processes. Renaming them copies nothing."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
import xxhash
from torch import Tensor


@dataclass(frozen=True)
class Bundle:
    shapes: Mapping[str, tuple[int, ...]]  # in the buffer's order
    dtype: torch.dtype
    data: np.ndarray  # bytes

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> "Bundle":
        flat = torch.cat([tensor.detach().flatten() for tensor in tensors.values()]).to(dtype)
        return cls({name: tuple(t.shape) for name, t in tensors.items()}, dtype, flat.cpu().view(torch.uint8).numpy())

    def tensors(self, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        flat = torch.tensor(self.data, device=device).view(self.dtype)
        pieces = flat.split([math.prod(shape) for shape in self.shapes.values()])
        return {name: piece.view(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)}

    def renamed(self, rename: Callable[[str], str]) -> "Bundle":
        shapes = {rename(name): shape for name, shape in self.shapes.items()}
        assert len(shapes) == len(self.shapes), "two tensors were given one name"
        return replace(self, shapes=shapes)

    def checksum(self) -> str:
        digest = xxhash.xxh3_128("\n".join(self.shapes).encode())
        digest.update(self.data.data)
        return digest.hexdigest()
