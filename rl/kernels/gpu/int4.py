"""Turns packed int4 weights into the bf16 values that `Int4` defines."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.rl.kernels.weights import BLOCK, PLANE, Int4, Weight

_PLANE = tl.constexpr(PLANE)
_BLOCK = tl.constexpr(BLOCK)
_MINUS_128 = tl.constexpr(0xC300)  # in bf16, whose last bit is worth 1 from 128 to 255


class WeightArguments(NamedTuple):
    """A weight as the kernels take it. A dense one has only `w`."""

    w: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    group_size: int = 0
    span: int = 0  # runs of this many inputs cross neither a group nor a packed block


def weight_arguments(weight: Weight) -> WeightArguments:
    if not isinstance(weight, Int4):
        return WeightArguments(weight)
    group_size = weight.group_size
    return WeightArguments(weight.words, weight.scales, weight.zeros, group_size, math.gcd(group_size, BLOCK))


@triton.constexpr_function
def _dequantize_pair(plane: int, has_low: bool) -> str:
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
def unpack_plane(words: tl.tensor, plane: tl.constexpr, scale: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """Dequantize one nibble of each word to bf16. A 16-bit scale takes arithmetic on two values at a time."""
    if scale.dtype == tl.float32:
        values = (((words >> 4 * plane & 15) - zero).to(tl.float32) * scale).to(tl.bfloat16)
    else:
        high = scale.to(tl.float32).to(tl.bfloat16)
        low = (scale.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)
        origin = zero.to(tl.uint16) | _MINUS_128
        ASM: tl.constexpr = _dequantize_pair(plane, scale.dtype == tl.float16)
        values = tl.inline_asm_elementwise(ASM, "=r,r,r,r,r", [words, origin, high, low], tl.bfloat16, True, 2)
    return values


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
    words = tl.load(w + output[:, None] * (K // 4) + block * _PLANE + tl.arange(0, _PLANE)[None, :])
    planes: tl.tuple = ()
    for plane in tl.static_range(4):
        group = output[:, None] * (K // GROUP) + (block * _BLOCK + plane * _PLANE // SPAN * SPAN) // GROUP
        planes += (unpack_plane(words, plane, tl.load(scales + group), tl.load(zeros + group)),)
    joined = tl.join(tl.join(planes[0], planes[2]), tl.join(planes[1], planes[3]))
    return joined.permute(0, 2, 3, 1).reshape(output.shape[0], _BLOCK)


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


def expand(weight: Int4) -> Tensor:
    out = weight.words.new_empty(weight.shape, dtype=torch.bfloat16)
    num_outputs, num_inputs = out.shape
    stored = weight_arguments(weight)
    _expand[triton.cdiv(num_outputs, 64), num_inputs // BLOCK](
        stored.w, stored.scales, stored.zeros, out, num_outputs, K=num_inputs, GROUP=stored.group_size, SPAN=stored.span
    )
    return out
