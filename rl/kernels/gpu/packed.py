"""Turns packed weights into the bf16 values that `Int4` and `Fp8` define. An FP8 weight is the one without zeros."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.rl.kernels.weights import BLOCK, FP8_PLANE, INT4_PLANE, Int4, Packed, Weight

_BLOCK = tl.constexpr(BLOCK)
_MINUS_128 = tl.constexpr(0xC300)  # in bf16, whose last bit is worth 1 from 128 to 255
_REBIAS = tl.constexpr(2.0**120)  # bf16's exponent has a bias of 127, and e4m3's one of 7


class WeightArguments(NamedTuple):
    """A weight as the kernels take it. A dense one has only `w`."""

    w: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    group_size: int = 0
    span: int = 0  # runs of this many inputs cross neither a group nor a packed block

    @property
    def bits(self) -> int:
        """The size of one weight."""
        if self.scales is None:
            return 16
        return 8 if self.zeros is None else 4


def weight_arguments(weight: Weight) -> WeightArguments:
    if isinstance(weight, Tensor):
        return WeightArguments(weight)
    zeros = weight.zeros if isinstance(weight, Int4) else None
    group_size = weight.group_size
    return WeightArguments(weight.words, weight.scales, zeros, group_size, math.gcd(group_size, BLOCK))


@triton.constexpr_function
def plane_width(is_fp8: bool) -> int:
    """The inputs in a plane, which is also the number of words in a block."""
    return FP8_PLANE if is_fp8 else INT4_PLANE


@triton.constexpr_function
def _int4_pair(plane: int, has_low: bool) -> str:
    """The PTX for one nibble of two words ($1), given -(128 + zero) ($2) and the scale's high and low part ($3, $4).

    A code in the mantissa of 128 is the number 128 + code, with no conversion. `code - zero` has at most 4 bits and the
    low part at most 3, so their product is exact, and the last `fma` rounds once.
    """
    return f"""{{
        .reg .b32 code, one, rest;
        mov.b32 one, 0x3f803f80;
        mov.b32 rest, 0x80008000;
        shr.b32 code, $1, {4 * plane};
        lop3.b32 code, code, 0x000f000f, 0x43004300, 0xea;
        fma.rn.bf16x2 code, code, one, $2;
        {"fma.rn.bf16x2 rest, code, $4, rest;" if has_low else ""}
        fma.rn.bf16x2 $0, code, $3, rest;
    }}"""


@triton.jit
def _unpack_int4(words: tl.tensor, plane: tl.constexpr, scale: tl.tensor, zero: tl.tensor) -> tl.tensor:
    if scale.dtype == tl.float32:
        values = (((words >> 4 * plane & 15) - zero).to(tl.float32) * scale).to(tl.bfloat16)
    else:
        high = scale.to(tl.float32).to(tl.bfloat16)
        low = (scale.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)
        origin = zero.to(tl.uint16) | _MINUS_128
        ASM: tl.constexpr = _int4_pair(plane, scale.dtype == tl.float16)
        values = tl.inline_asm_elementwise(ASM, "=r,r,r,r,r", [words, origin, high, low], tl.bfloat16, True, 2)
    return values


@triton.constexpr_function
def _fp8_pair(plane: int, is_scaled: bool) -> str:
    """The PTX for one byte of two words ($1), times a bf16 factor ($2) if `is_scaled`. It needs no FP8 unit.

    A code's sign, exponent and mantissa in bf16's fields are its value over _REBIAS, also if it is subnormal.
    """
    return f"""{{
        .reg .b32 code, nothing;
        mov.b32 nothing, 0x80008000;
        prmt.b32 code, $1, 0, {0xB391 if plane else 0xA280};
        shl.b32 code, code, 4;
        and.b32 code, code, 0x87f087f0;
        {"fma.rn.bf16x2 $0, code, $2, nothing;" if is_scaled else "mov.b32 $0, code;"}
    }}"""


@triton.jit
def _unpack_fp8(words: tl.tensor, plane: tl.constexpr, scale: tl.tensor) -> tl.tensor:
    factor = scale.to(tl.float32) * _REBIAS
    ASM: tl.constexpr = _fp8_pair(plane, scale.dtype == tl.bfloat16)
    if scale.dtype == tl.bfloat16:
        values = tl.inline_asm_elementwise(ASM, "=r,r,r", [words, factor.to(tl.bfloat16)], tl.bfloat16, True, 2)
    else:
        codes = tl.inline_asm_elementwise(ASM, "=r,r", [words], tl.bfloat16, True, 2)
        values = (codes.to(tl.float32) * factor).to(tl.bfloat16)
    return values


@triton.jit
def load_group(scales: tl.tensor, zeros: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Load the scales of some groups, and their zeros if there are any."""
    group: tl.tuple = (tl.load(scales + index),)
    if zeros is not None:
        group += (tl.load(zeros + index),)
    return group


@triton.jit
def unpack_plane(words: tl.tensor, plane: tl.constexpr, group: tl.tuple) -> tl.tensor:
    """Dequantize one code of each word to bf16. A 16-bit scale takes arithmetic on two values at a time."""
    if len(group) == 1:  # noqa: SIM108, since Triton compiles only the branch that is taken
        values = _unpack_fp8(words, plane, group[0])
    else:
        values = _unpack_int4(words, plane, group[0], group[1])
    return values


@triton.jit
def join_planes(planes: tl.tuple) -> tl.tensor:
    """Lay the planes of a block side by side."""
    if len(planes) == 2:
        joined = tl.join(planes[0], planes[1]).permute(0, 2, 1)
    else:
        joined = tl.join(tl.join(planes[0], planes[2]), tl.join(planes[1], planes[3])).permute(0, 2, 3, 1)
    return joined.reshape(planes[0].shape[0], _BLOCK)


@triton.jit
def unpack_block(
    w: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output: tl.tensor,
    block: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Load and dequantize one block of 128 inputs for these outputs."""
    PLANE: tl.constexpr = plane_width(zeros is None)
    PLANES: tl.constexpr = _BLOCK // PLANE
    words = tl.load(w + output[:, None] * (K // PLANES) + block * PLANE + tl.arange(0, PLANE)[None, :])
    planes: tl.tuple = ()
    for plane in tl.static_range(PLANES):
        index = output[:, None] * (K // GROUP) + (block * _BLOCK + plane * PLANE // SPAN * SPAN) // GROUP
        planes += (unpack_plane(words, plane, load_group(scales, zeros, index)),)
    return join_planes(planes)


@triton.jit
def _expand(
    w: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Dequantize one block of 128 inputs for 64 outputs."""
    output = tl.minimum(tl.program_id(0) * 64 + tl.arange(0, 64), N - 1).to(tl.int64)
    block = tl.program_id(1)
    values = unpack_block(w, scales, zeros, output, block, K, GROUP, SPAN)
    tl.store(out + output[:, None] * K + block * _BLOCK + tl.arange(0, _BLOCK)[None, :], values)


def expand(weight: Packed) -> Tensor:
    out = weight.words.new_empty(weight.shape, dtype=torch.bfloat16)
    num_outputs, num_inputs = out.shape
    stored = weight_arguments(weight)
    _expand[triton.cdiv(num_outputs, 64), num_inputs // BLOCK](
        stored.w, stored.scales, stored.zeros, out, num_outputs, K=num_inputs, GROUP=stored.group_size, SPAN=stored.span
    )
    return out
