"""The forms in which the kernels take a weight: bf16, or packed in 4 or 8 bits."""

from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 128  # the inputs that are packed together
# A plane is the consecutive inputs of a block whose codes are in the same bits of consecutive words.
INT4_PLANE = BLOCK // 4
FP8_PLANE = BLOCK // 2
MAX_FP8_SCALE = 256  # exclusive: a GPU multiplies it by 2 ** 120


def _fits(num_inputs: int, group_size: int, plane: int) -> bool:
    if group_size <= 0:
        return False
    return num_inputs % BLOCK == 0 and group_size % plane == 0 and num_inputs % group_size == 0


@dataclass(frozen=True)
class Int4:
    """An [outputs, inputs] weight whose value is `(code - zero) * scale`, rounded once to bf16.

    Word j of each block of 128 inputs holds inputs j, j + 32, j + 64 and j + 96, lowest nibble first. A shift
    then yields 32 consecutive inputs that share one scale. Words and zeros are 16 bits wide because Triton may
    reorder the sum of a product whose operand was loaded from bytes.
    """

    words: Tensor  # [outputs, inputs / 4] int16
    scales: Tensor  # [outputs, groups], in the checkpoint's float type
    zeros: Tensor  # [outputs, groups] int16

    @staticmethod
    def fits(num_inputs: int, group_size: int) -> bool:
        """Whether a weight with these sizes can be held in this layout."""
        return _fits(num_inputs, group_size, INT4_PLANE)

    @classmethod
    def pack(cls, codes: Tensor, scales: Tensor, zeros: Tensor) -> "Int4":
        planes = codes.to(torch.int16).unflatten(1, (-1, 4, INT4_PLANE)).unbind(2)
        words = planes[0] | planes[1] << 4 | planes[2] << 8 | planes[3] << 12
        return cls(words.flatten(1).contiguous(), scales.contiguous(), zeros.to(torch.int16).contiguous())

    def __getitem__(self, outputs: slice) -> "Int4":
        return Int4(self.words[outputs], self.scales[outputs], self.zeros[outputs])

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[0], self.words.shape[1] * 4

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]


@dataclass(frozen=True)
class Fp8:
    """An [outputs, inputs] weight whose value is `code * scale` in fp32, rounded to bf16. Codes are finite e4m3.

    Word j of each block of 128 inputs holds inputs j and j + 64, low byte first. Each output has its own scales, also
    where the checkpoint has one for a block of outputs. Their magnitudes are below MAX_FP8_SCALE.
    """

    words: Tensor  # [outputs, inputs / 2] int16
    scales: Tensor  # [outputs, groups], in the checkpoint's float type

    @staticmethod
    def fits(num_inputs: int, group_size: int) -> bool:
        """Whether a weight with these sizes can be held in this layout."""
        return _fits(num_inputs, group_size, FP8_PLANE)

    @classmethod
    def pack(cls, codes: Tensor, scales: Tensor) -> "Fp8":
        pairs = codes.view(torch.uint8).unflatten(1, (-1, 2, FP8_PLANE)).transpose(2, 3)
        return cls(pairs.flatten(1).contiguous().view(torch.int16), scales.contiguous())

    def __getitem__(self, outputs: slice) -> "Fp8":
        return Fp8(self.words[outputs], self.scales[outputs])

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[0], self.words.shape[1] * 2

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]


type Packed = Int4 | Fp8
type Weight = Tensor | Packed
type LowRank = tuple[Tensor, Tensor]  # [rows, rank] and [outputs, rank], both bf16
