"""Matrix products.

Order of summation: each output is one fp32 tensor-core accumulation over the inputs in index order, continued over
the low-rank columns. The sum is never split, so every tile gives the same bits and tiles are chosen for speed alone.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lockstep.rl.kernels.gpu.device import can_overlap, prefetch, release_next, take_turn, wait_for_previous
from lockstep.rl.kernels.gpu.tiles import Tile, product_tile_for
from lockstep.rl.kernels.records import BLOCK, PLANE, Int4, LowRank, Weight

_PLANE = tl.constexpr(PLANE)
_BLOCK = tl.constexpr(BLOCK)
EXPAND_ABOVE_ROWS = 256  # with more rows, unpacking once into scratch memory beats unpacking in every tile


@triton.jit
def _plane(words: tl.tensor, plane: tl.constexpr, scale: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """Set into the mantissa of a power of two, a nibble is a float where it lies: no shift and no conversion."""
    operands = words.to(tl.int32), tl.cast(15 << 4 * plane, tl.int32), tl.cast(150 - 4 * plane << 23, tl.int32)
    floats = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xea;", "=r,r,r,r", operands, tl.float32, True, 1)
    origin = (zero.to(tl.int32) + (1 << 23 - 4 * plane)).to(tl.float32)
    return ((floats - origin) * scale.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _accumulate(
    total: tl.tensor, w_rows: tl.tensor, x_rows: tl.tensor, LENGTH: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """total[outputs, rows] += w @ x.T, given a pointer to each row of both."""
    k = tl.arange(0, STEP)
    w_tile = w_rows[:, None] + k[None, :]
    x_tile = x_rows[None, :] + k[:, None]
    for first in range(0, LENGTH, STEP):
        if LENGTH % STEP == 0:
            w = tl.load(w_tile)
            x = tl.load(x_tile, cache_modifier=".cg")
        else:
            w = tl.load(w_tile, mask=k[None, :] < LENGTH - first, other=0.0)
            x = tl.load(x_tile, mask=k[:, None] < LENGTH - first, other=0.0, cache_modifier=".cg")
        total = tl.dot(w, x, total)
        w_tile += STEP
        x_tile += STEP
    return total


@triton.jit
def base_product(
    x: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    output: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """[outputs, rows] in fp32, for these rows of `x` and of `w`."""
    total = tl.zeros((output.shape[0], row.shape[0]), tl.float32)
    if scales is None:
        total = _accumulate(total, w + output * K, x + row * K, K, BK)
    else:
        # One product per plane: given planes joined in registers, Triton reorders the sum in narrow tiles.
        STEP: tl.constexpr = BK if K % BK == 0 else _BLOCK
        k = tl.arange(0, _PLANE)
        groups_at = output[:, None] * (K // GROUP)
        w_tile = w + output[:, None] * (K // 4) + k[None, :]
        x_tile = x + row[None, :] * K + k[:, None]
        for first in range(0, K, STEP):
            for block in tl.static_range(0, STEP, _BLOCK):
                words = tl.load(w_tile + block // 4)
                for plane in tl.static_range(4):
                    group = groups_at + (first + (block + plane * _PLANE) // SPAN * SPAN) // GROUP
                    weights = _plane(words, plane, tl.load(scales + group), tl.load(zeros + group))
                    total = tl.dot(weights, tl.load(x_tile + block + plane * _PLANE, cache_modifier=".cg"), total)
            w_tile += STEP // 4
            x_tile += STEP
    return total


@triton.jit
def add_low_rank(
    total: tl.tensor, h: tl.tensor, b: tl.tensor, row: tl.tensor, output: tl.tensor, RANK: tl.constexpr
) -> tl.tensor:
    FEW_ROWS: tl.constexpr = row.shape[0] <= 64
    STEP: tl.constexpr = 128 if FEW_ROWS and RANK > 64 else 64 if RANK > 32 else 32 if RANK > 16 else 16
    return _accumulate(total, b + output * RANK, h + row * RANK, RANK, STEP)


@triton.jit(do_not_specialize=["M"])
def _matmul(
    x: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    h: tl.tensor,
    b: tl.tensor,
    out_scale: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    out_stride: tl.tensor,
    K: tl.constexpr,
    RANK: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    X_IS_READY: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    # Programs sweep the outputs for eight tiles of rows at a time, which keeps both operands in L2.
    per_band = 8 * tl.cdiv(N, BN)
    band = tl.program_id(0) // per_band * 8
    within = tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(M, BM) - band, 8)
    first_row = (band + within % height) * BM
    first_output = within // height * BN
    m = first_row + tl.arange(0, BM)
    n = first_output + tl.arange(0, BN)
    row = tl.minimum(m, M - 1).to(tl.int64)
    output = tl.minimum(n, N - 1).to(tl.int64)

    if X_IS_READY:
        release_next()
        prefetch(b + output[:, None] * RANK + tl.arange(0, 2)[None, :] * (RANK - 1))
    else:
        take_turn()
    if TMA:  # `x` and `w` are tensor descriptors
        total = tl.zeros((BN, BM), tl.float32)
        for first in range(0, K, BK):
            total = tl.dot(w.load([first_output, first]), x.load([first_row, first]).T, total)
    else:
        total = base_product(x, w, scales, zeros, row, output, K, GROUP, SPAN, BK)
    if X_IS_READY:
        wait_for_previous()
    if h is not None:
        total = add_low_rank(total, h, b, row, output, RANK)
    if out_scale is not None:
        total *= tl.load(out_scale + output)[:, None]
    inside = (m[None, :] < M) & (n[:, None] < N)
    tl.store(out + m.to(tl.int64)[None, :] * out_stride + n[:, None], total.to(out.dtype.element_ty), mask=inside)


def stored(weight: Weight) -> tuple[tuple[Tensor, Tensor | None, Tensor | None], tuple[int, int]]:
    """A weight as the kernels' `w`, `scales` and `zeros`, their `GROUP`, and the `SPAN` that never crosses one."""
    if isinstance(weight, Int4):
        return (weight.words, weight.scales, weight.zeros), (weight.group_size, math.gcd(weight.group_size, BLOCK))
    return (weight, None, None), (0, 0)


def _descriptors(x: Tensor, weight: Weight, tile: Tile) -> list[TensorDescriptor] | None:
    """For a tile that asks for them, and operands that are dense, aligned and a whole number of its steps long."""
    if not (tile.tma and isinstance(weight, Tensor) and len(x)):
        return None
    if x.shape[1] % tile.inputs or x.data_ptr() % 16 or weight.data_ptr() % 16:
        return None
    operands = (x, tile.rows), (weight, tile.outputs)
    return [TensorDescriptor(t, list(t.shape), [t.shape[1], 1], [rows, tile.inputs]) for t, rows in operands]


def matmul(
    x: Tensor,
    weight: Weight,
    out: Tensor,
    low_rank: LowRank | None = None,
    scale: Tensor | None = None,
    tile: Tile | None = None,
    x_is_ready: bool = False,
) -> None:
    """`x_is_ready` promises that the kernel before this one took its turn after `x` and `weight` were written."""
    num_rows, num_inputs = x.shape
    num_outputs = weight.shape[0]
    if isinstance(weight, Int4) and num_rows > EXPAND_ABOVE_ROWS and tile is None:
        weight = expand(weight)
        x_is_ready = False
    x = x.contiguous()
    (w, scales, zeros), groups = stored(weight)
    tile = tile or product_tile_for(num_rows, num_outputs, isinstance(weight, Int4), x.device)
    described = _descriptors(x, weight, tile)
    _matmul[(-(-num_rows // tile.rows) * -(-num_outputs // tile.outputs),)](
        *(described or (x, w)),
        *(scales, zeros, *(low_rank or (None, None)), scale, out, num_rows, num_outputs, out.stride(0)),
        *(num_inputs, low_rank[0].shape[1] if low_rank else 0, *groups, tile.rows, tile.outputs, tile.inputs),
        X_IS_READY=x_is_ready,
        TMA=bool(described),
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=can_overlap(x.device),
    )


def project(x: Tensor, blocks: Sequence[Weight], a: Tensor, scale: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """With few rows, `x @ a.T` is a long chain on a few processors. So the wide products run beside it, and wait for
    it only when they reach their low-rank columns. The narrowest block goes first for the same reason.
    """
    x, out, h, end = x.contiguous(), x.new_empty(len(x), len(b)), x.new_empty(len(x), len(a)), len(b)
    if has_pairs := len(a) > 0:
        matmul(x, a, h, scale=scale)
    for block in reversed(blocks):
        columns = slice(end - block.shape[0], end)
        matmul(x, block, out[:, columns], (h, b[columns]) if has_pairs else None, x_is_ready=has_pairs)
        end = columns.start
    return out, h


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
    output = tl.minimum(tl.program_id(0) * 64 + tl.arange(0, 64), N - 1).to(tl.int64)[:, None]
    first = tl.program_id(1) * _BLOCK
    k = tl.arange(0, _PLANE)[None, :]
    words = tl.load(w + output * (K // 4) + tl.program_id(1) * _PLANE + k)
    for plane in tl.static_range(4):
        group = output * (K // GROUP) + (first + plane * _PLANE // SPAN * SPAN) // GROUP
        weights = _plane(words, plane, tl.load(scales + group), tl.load(zeros + group))
        tl.store(out + output * K + first + plane * _PLANE + k, weights)


def expand(weight: Int4) -> Tensor:
    out = weight.words.new_empty(weight.shape, dtype=torch.bfloat16)
    tensors, groups = stored(weight)
    _expand[triton.cdiv(out.shape[0], 64), out.shape[1] // BLOCK](*tensors, out, *out.shape, *groups)
    return out
