"""What every format has to provide, and a quantized weight in no particular one."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.formats.safetensors_files import StoredTensor
from lockstep.rl.kernels import reference
from lockstep.rl.kernels.weights import Fp8, Int4, Packed
from lockstep.rl.model.names import Shape

FLOATS = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class Quantized:
    """A weight in no particular format. Further axes in front make it a stack of weights."""

    codes: Tensor  # [outputs, inputs] uint8: 0 to 15 or, in FP8, the bits of e4m3
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # [outputs, groups] uint8; FP8 has none

    @classmethod
    def nearest(cls, weight: Tensor, group_size: int) -> "Quantized":
        """Quantize a weight to int4 by rounding to the nearest code, without calibration."""
        groups = weight.float().unflatten(1, (-1, group_size))
        low = groups.amin(2).clamp(max=0)
        high = groups.amax(2).clamp(min=0)
        scales = ((high - low) / 15).clamp(min=1e-6).half()
        zeros = (-low / scales).round().clamp(0, 15)
        codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
        return cls(codes.flatten(1).to(torch.uint8), scales, zeros.to(torch.uint8))

    @classmethod
    def join(cls, weights: Sequence["Quantized"], join: Callable[[list[Tensor]], Tensor]) -> "Quantized":
        """Join weights by joining their codes, their scales and their zeros alike."""
        fields = zip(*(weight._tensors() for weight in weights), strict=True)
        return cls(*(join(list(tensors)) for tensors in fields))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Quantized":
        return Quantized(*map(function, self._tensors()))

    def regrouped(self, group_size: int) -> "Quantized":
        """The same weight in smaller groups, whose size divides that of the present ones."""
        repeats = self.codes.shape[-1] // group_size // self.scales.shape[-1]
        if repeats == 1:
            return self
        return Quantized(self.codes, *(tensor.repeat_interleave(repeats, -1) for tensor in self._tensors()[1:]))

    def expand(self) -> Tensor:
        if self.zeros is None:
            return reference.dequantize_fp8(self.codes.view(torch.float8_e4m3fn), self.scales)
        return reference.dequantize(self.codes, self.scales, self.zeros)

    def packed(self) -> Packed:
        """The weight in the kernels' layout."""
        if self.zeros is None:
            return Fp8.pack(self.codes, self.scales)
        return Int4.pack(self.codes, self.scales, self.zeros)

    def _tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.codes, self.scales, self.zeros) if tensor is not None]


@dataclass(frozen=True)
class Packing:
    """How a weight is held in the kernels' layout."""

    record: type[Int4] | type[Fp8]
    group_size: int
    scale_dtype: torch.dtype

    @classmethod
    def fitting(
        cls, record: type[Int4] | type[Fp8], num_inputs: int, stored_group_size: int, scale_dtype: torch.dtype
    ) -> "Packing | None":
        """The packing of a weight, or of an equal part of its inputs. None if the kernels cannot take it."""
        group_size = math.gcd(num_inputs, stored_group_size)
        return cls(record, group_size, scale_dtype) if record.fits(num_inputs, group_size) else None

    def tensors(self, weight: Shape) -> list[tuple[Shape, torch.dtype]]:
        """The shapes and types of the record's fields."""
        num_outputs, num_inputs = weight
        groups = (num_outputs, num_inputs // self.group_size)
        if self.record is Fp8:
            return [((num_outputs, num_inputs // 2), torch.int16), (groups, self.scale_dtype)]
        return [((num_outputs, num_inputs // 4), torch.int16), (groups, self.scale_dtype), (groups, torch.int16)]


class Format(ABC):
    """Reads and writes one module's tensors, which are keyed by their last name."""

    METHOD: ClassVar[str]  # the config's quant_method
    RECORD: ClassVar[type[Int4] | type[Fp8]]
    CODES: ClassVar[str]
    SCALES: str
    UNUSED_PARTS: ClassVar[tuple[str, ...]] = ()  # the last names of tensors that have no say in any weight
    WRITES_ZERO_BIASES: ClassVar[bool] = False  # some of its quantizers give every module a bias
    SGLANG_ADAPTS_EXPERTS: ClassVar[bool] = True  # stock SGLang can put LoRA around routed experts in this format
    symmetric: bool | None = False  # None where the config does not say
    rules: Sequence[tuple[re.Pattern[str], bool | None]] = ()  # the first that matches a module gives its `symmetric`

    @abstractmethod
    def __init__(self, config: Mapping[str, Any]) -> None:
        """Read a `quantization_config`, and refuse the variants that would be misread."""

    @classmethod
    def claims(cls, config: Mapping[str, Any]) -> bool:
        """Whether a `quantization_config` with this format's `METHOD` is for it to read or refuse."""
        return True

    @staticmethod
    @abstractmethod
    def config(group_size: int, dense_modules: list[str]) -> dict[str, Any]:
        """The `quantization_config` of what `quantize` and `random` write. Only int4 has a choice of `group_size`."""

    @abstractmethod
    def is_quantized(self, parts: Mapping[str, StoredTensor]) -> bool:
        """Whether a module with these tensors is quantized."""

    @abstractmethod
    def expected_shapes(self, weight: Shape, stored: Mapping[str, Shape]) -> dict[str, Shape]:
        """The tensors that a weight of this shape needs. `stored` settles what the config leaves open."""

    @abstractmethod
    def dtypes(self, part: str) -> tuple[str, ...]:
        """The types that one of a module's tensors may have."""

    @abstractmethod
    def group_size(self, num_inputs: int, stored: Mapping[str, Shape]) -> int:
        """The size of the groups that `unpack` gives a module with tensors of these shapes."""

    @abstractmethod
    def unpack(self, tensors: Mapping[str, Tensor]) -> Quantized:
        """Decode one module's tensors, or those of several modules that are stacked along a first axis."""

    @abstractmethod
    def convention(self) -> str:
        """Name the settings that decide what the stored tensors mean. Models' digests hold this text."""

    @abstractmethod
    def quantize(self, weight: Tensor, group_size: int) -> dict[str, Tensor]:
        """Round a weight to the nearest codes, without calibration, and encode it."""

    @abstractmethod
    def random(self, shape: Shape, std: float, group_size: int, seed: int) -> dict[str, Tensor]:
        """Draw the tensors of a weight whose values have about this standard deviation."""

    def for_module(self, name: str) -> Self:
        """This format with the settings that the config gives one module, by its name in the files."""
        variant = copy(self)
        for pattern, symmetric in self.rules:
            if pattern.match(name):
                variant.symmetric = symmetric
                break
        return variant


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise UserError(f"{pattern!r} in its quantization_config is not a regular expression ({error}).") from None
