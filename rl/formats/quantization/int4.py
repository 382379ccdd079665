"""What the int4 formats have in common: eight codes to a word, and a scale and a zero for each group of inputs."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from lockstep.rl.formats.quantization.format import FLOATS, Format, Quantized
from lockstep.rl.formats.safetensors_files import StoredTensor
from lockstep.rl.kernels.weights import Int4
from lockstep.rl.model.names import Shape

SYMMETRIC_ZERO = 8
UNIFORM_CODE_STD = 4.7  # the standard deviation of code - zero


class Int4Format(Format):
    RECORD = Int4
    GROUP_AXIS: ClassVar[int]  # of the scales
    group_sizes: set[int | None]  # as declared: -1 for whole rows, None where the config does not say

    @abstractmethod
    def shapes(self, weight: Shape, num_groups: int, stored: Mapping[str, Shape]) -> dict[str, Shape]:
        """The tensors of a weight with this many groups. `stored` settles which of the optional ones it has."""

    @abstractmethod
    def pack_codes(self, codes: Tensor) -> Tensor:
        """Encode the codes, as the tensor `CODES`."""

    @abstractmethod
    def pack_groups(self, scales: Tensor, zeros: Tensor, num_inputs: int) -> dict[str, Tensor]:
        """Encode a module's tensors other than its codes."""

    def is_quantized(self, parts: Mapping[str, StoredTensor]) -> bool:
        return self.CODES in parts

    def expected_shapes(self, weight: Shape, stored: Mapping[str, Shape]) -> dict[str, Shape]:
        return self.shapes(weight, self.num_groups(weight[1], stored), stored)

    def dtypes(self, part: str) -> tuple[str, ...]:
        if part == self.SCALES:
            return FLOATS
        return ("I32", "I64") if part in ("g_idx", "weight_shape") else ("I32",)

    def group_size(self, num_inputs: int, stored: Mapping[str, Shape]) -> int:
        return num_inputs // stored[self.SCALES][self.GROUP_AXIS]

    def convention(self) -> str:
        return "symmetric" if self.symmetric else "stored zeros"

    def quantize(self, weight: Tensor, group_size: int) -> dict[str, Tensor]:
        return self.pack(Quantized.nearest(weight, group_size))

    def random(self, shape: Shape, std: float, group_size: int, seed: int) -> dict[str, Tensor]:
        """Draw the weight as it is stored. Any bits are valid codes, and that is quicker than quantizing."""
        generator = np.random.default_rng(seed)
        num_outputs, num_inputs = shape
        num_groups = num_inputs // group_size
        groups_shape = (num_outputs, num_groups)
        words = generator.bit_generator.random_raw(math.prod(shape) // 16).view(np.int32)  # 16 codes in each 64 bits
        scales = generator.uniform(0.75, 1.25, groups_shape) * std / UNIFORM_CODE_STD
        zeros = torch.from_numpy(generator.integers(6, 10, groups_shape, np.uint8))
        codes_shape = self.shapes(shape, num_groups, stored={})[self.CODES]
        codes = torch.from_numpy(words).view(codes_shape)
        return {self.CODES: codes} | self.pack_groups(torch.from_numpy(scales).half(), zeros, num_inputs)

    def pack(self, weight: Quantized) -> dict[str, Tensor]:
        assert weight.zeros is not None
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


def unpack_nibbles(words: Tensor) -> Tensor:
    """Split [..., n] int32 words into [..., 8 n] uint8 nibbles, the lowest nibble first."""
    octets = words.flatten().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], -1).view(*words.shape[:-1], -1)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """The inverse of `unpack_nibbles`."""
    octets = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return octets.flatten().view(torch.int32).view(*nibbles.shape[:-1], -1)
