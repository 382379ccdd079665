"""What every int4 format has to provide."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.kernels import reference
from lockstep.rl.model.names import Shape

SYMMETRIC_ZERO = 8


@dataclass(frozen=True)
class Quantized:
    """A weight in no particular format. Further axes in front make it a stack of weights."""

    codes: Tensor  # [outputs, inputs] uint8, 0 to 15
    scales: Tensor  # [outputs, groups]
    zeros: Tensor  # [outputs, groups] uint8

    @classmethod
    def nearest(cls, weight: Tensor, group_size: int) -> "Quantized":
        """Quantize a weight by rounding to the nearest code, without calibration."""
        groups = weight.float().unflatten(1, (-1, group_size))
        low = groups.amin(2).clamp(max=0)
        high = groups.amax(2).clamp(min=0)
        scales = ((high - low) / 15).clamp(min=1e-6).half()
        zeros = (-low / scales).round().clamp(0, 15)
        codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
        return cls(codes.flatten(1).to(torch.uint8), scales, zeros.to(torch.uint8))

    @classmethod
    def cat(cls, stacks: Sequence["Quantized"]) -> "Quantized":
        return cls(
            codes=torch.cat([stack.codes for stack in stacks]),
            scales=torch.cat([stack.scales for stack in stacks]),
            zeros=torch.cat([stack.zeros for stack in stacks]),
        )

    def expand(self) -> Tensor:
        return reference.dequantize(self.codes, self.scales, self.zeros)


class Format(ABC):
    """Reads and writes one module's tensors, which are keyed by their last name."""

    CODES: ClassVar[str]  # a module is quantized if and only if it has this tensor
    SCALES: ClassVar[str]
    GROUP_AXIS: ClassVar[int]  # of the scales
    SGLANG_ADAPTS_EXPERTS: ClassVar[bool] = True  # stock SGLang can put LoRA around routed experts in this format
    group_sizes: set[int | None]  # as declared: -1 for whole rows, None where the config does not say
    symmetric: bool | None = False  # None where the config does not say
    rules: Sequence[tuple[re.Pattern[str], bool | None]] = ()  # the first that matches a module gives its `symmetric`

    @abstractmethod
    def __init__(self, config: Mapping[str, Any]) -> None:
        """Read a `quantization_config`, and refuse the variants that would be misread."""

    @staticmethod
    @abstractmethod
    def config(group_size: int, dense_modules: list[str]) -> dict[str, Any]:
        """The `quantization_config` of what `pack` writes."""

    @abstractmethod
    def shapes(self, weight: Shape, num_groups: int, stored: Mapping[str, Shape]) -> dict[str, Shape]:
        """The tensors that a weight of this shape needs. `stored` settles which of the optional ones it has."""

    @abstractmethod
    def unpack(self, tensors: Mapping[str, Tensor]) -> Quantized:
        """Decode one module's tensors, or those of several modules that are stacked along a first axis."""

    @abstractmethod
    def pack_codes(self, codes: Tensor) -> Tensor:
        """Encode the codes, as the tensor `CODES`."""

    @abstractmethod
    def pack_groups(self, scales: Tensor, zeros: Tensor, num_inputs: int) -> dict[str, Tensor]:
        """Encode a module's tensors other than its codes."""

    def for_module(self, name: str) -> Self:
        """This format with the settings that the config gives one module, by its name in the files."""
        variant = copy(self)
        for pattern, symmetric in self.rules:
            if pattern.match(name):
                variant.symmetric = symmetric
                break
        return variant

    def zeros_convention(self) -> str:
        """Name the settings that decide what the stored zeros mean. Models' digests hold this text."""
        return "symmetric" if self.symmetric else "stored zeros"

    def dtypes(self, part: str) -> tuple[str, ...]:
        """The types that one of a module's tensors may have, other than its scales."""
        return ("I32", "I64") if part in ("g_idx", "weight_shape") else ("I32",)

    def pack(self, weight: Quantized) -> dict[str, Tensor]:
        others = self.pack_groups(weight.scales, weight.zeros, weight.codes.shape[1])
        return {self.CODES: self.pack_codes(weight.codes)} | others

    def num_groups(self, num_inputs: int, stored: Mapping[str, Shape]) -> int:
        """The number of groups in a row, as the stored scales have it.

        If that gives no declared group size, it is 1, so that all but whole-row scales are refused for their shape.
        """
        scales_shape = stored.get(self.SCALES, ())
        num_groups = scales_shape[self.GROUP_AXIS] if len(scales_shape) == 2 else 0
        if num_groups <= 0 or num_inputs % num_groups:
            return 1
        is_declared = None in self.group_sizes or num_inputs // num_groups in self.group_sizes
        return num_groups if is_declared else 1


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise UserError(f"{pattern!r} in its quantization_config is not a regular expression ({error}).") from None


def unpack_nibbles(words: Tensor) -> Tensor:
    """Split [..., n] int32 words into [..., 8 n] uint8 nibbles, the lowest nibble first."""
    octets = words.flatten().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], -1).view(*words.shape[:-1], -1)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """The inverse of `unpack_nibbles`."""
    octets = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return octets.flatten().view(torch.int32).view(*nibbles.shape[:-1], -1)
