"""What every int4 format has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from rl.kernels import reference
from rl.sync.names import Shape


@dataclass(frozen=True)
class Quantized:
    """A weight in no particular format. Further axes in front make it a stack of weights."""

    codes: Tensor  # [outputs, inputs] uint8, 0 to 15
    scales: Tensor  # [outputs, groups]
    zeros: Tensor  # [outputs, groups] uint8

    @classmethod
    def nearest(cls, weight: Tensor, group_size: int) -> "Quantized":
        """Round to nearest, without calibration."""
        groups = weight.float().unflatten(1, (-1, group_size))
        low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        scales = ((high - low) / 15).clamp(min=1e-6).half()
        zeros = (-low / scales).round().clamp(0, 15)
        codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
        return cls(codes.flatten(1).to(torch.uint8), scales, zeros.to(torch.uint8))

    def expand(self) -> Tensor:
        return reference.dequantize(self.codes, self.scales, self.zeros)


class Format(ABC):
    """Reads and writes one module's tensors, which are keyed by their last name."""

    CODES: ClassVar[str]  # a module is quantized if and only if it has this tensor
    SCALES: ClassVar[str]
    GROUP_AXIS: ClassVar[int]  # of the scales
    group_sizes: set[int | None]  # as declared: -1 for whole rows, None where the config does not say

    @abstractmethod
    def __init__(self, config: Mapping[str, Any]) -> None:
        """Refuses the variants of `quantization_config` that would be misread."""

    @staticmethod
    @abstractmethod
    def config(group_size: int, dense_modules: list[str]) -> dict[str, Any]:
        """The `quantization_config` of what `pack` writes."""

    @abstractmethod
    def shapes(self, weight: Shape, num_groups: int, stored: Mapping[str, Shape]) -> dict[str, Shape]:
        """The tensors that a weight of this shape needs. `stored` settles which of the optional ones it has."""

    @abstractmethod
    def unpack(self, tensors: Mapping[str, Tensor]) -> Quantized:
        """Also for tensors that are stacked along a first axis."""

    @abstractmethod
    def pack_codes(self, codes: Tensor) -> Tensor: ...

    @abstractmethod
    def pack_groups(self, scales: Tensor, zeros: Tensor, num_inputs: int) -> dict[str, Tensor]:
        """All tensors but the codes."""

    def pack(self, weight: Quantized) -> dict[str, Tensor]:
        others = self.pack_groups(weight.scales, weight.zeros, weight.codes.shape[1])
        return {self.CODES: self.pack_codes(weight.codes)} | others

    def num_groups(self, num_inputs: int, stored: Mapping[str, Shape]) -> int:
        """As the stored scales have it. If that is no declared size, 1, which only whole-row scales then match."""
        scales = stored.get(self.SCALES, ())
        count = scales[self.GROUP_AXIS] if len(scales) == 2 else 0
        is_possible = count > 0 and num_inputs % count == 0 and self.group_sizes & {None, num_inputs // count}
        return count if is_possible else 1


def unpack_nibbles(words: Tensor) -> Tensor:
    """[..., n] int32 as [..., 8 n] uint8, lowest nibble first."""
    octets = words.flatten().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], -1).view(*words.shape[:-1], -1)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    octets = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return octets.flatten().view(torch.int32).view(*nibbles.shape[:-1], -1)
