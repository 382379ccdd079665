"""Matrix products.

Order of summation: each output is one fp32 tensor-core accumulation over the inputs in index order, continued over
the low-rank columns. The sum is never split, so every tile gives the same bits and tiles are chosen for speed alone.

In the kernels, M counts the rows of `x`, N the outputs and K the inputs.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lockstep.rl.kernels.gpu.device import can_overlap, prefetch, release_next, take_turn, wait_for_previous
from lockstep.rl.kernels.gpu.packed import (
    WeightArguments,
    expand,
    load_group,
    plane_width,
    unpack_plane,
    weight_arguments,
)
from lockstep.rl.kernels.gpu.persistent import persistent_matmul
from lockstep.rl.kernels.gpu.ring import is_aligned
from lockstep.rl.kernels.gpu.streaming import streaming_matmul
from lockstep.rl.kernels.gpu.tiles import Tile, product_tile_for
from lockstep.rl.kernels.weights import BLOCK, LowRank, Weight

_BLOCK = tl.constexpr(BLOCK)
EXPAND_ABOVE_ROWS = 256  # with more rows, unpacking once into scratch memory beats unpacking in every tile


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
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Multiply these rows of `w`, dense or packed, by these rows of `x`, into [outputs, rows] in fp32."""
    total = tl.zeros((output.shape[0], row.shape[0]), tl.float32)
    if scales is None:
        total = _accumulate(total, w + output * K, x + row * K, K, BLOCK_K)
    else:
        # One product per plane: given planes joined in registers, Triton reorders the sum in narrow tiles.
        STEP: tl.constexpr = BLOCK_K if K % BLOCK_K == 0 else _BLOCK
        PLANE: tl.constexpr = plane_width(zeros is None)
        PLANES: tl.constexpr = _BLOCK // PLANE
        k = tl.arange(0, PLANE)
        group_offsets = output[:, None] * (K // GROUP)
        w_tile = w + output[:, None] * (K // PLANES) + k[None, :]
        x_tile = x + row[None, :] * K + k[:, None]
        for first in range(0, K, STEP):
            for block in tl.static_range(0, STEP, _BLOCK):
                words = tl.load(w_tile + block // PLANES)
                for plane in tl.static_range(PLANES):
                    index = group_offsets + (first + (block + plane * PLANE) // SPAN * SPAN) // GROUP
                    weights = unpack_plane(words, plane, load_group(scales, zeros, index))
                    total = tl.dot(weights, tl.load(x_tile + block + plane * PLANE, cache_modifier=".cg"), total)
            w_tile += STEP // PLANES
            x_tile += STEP
    return total


@triton.jit
def add_low_rank(
    total: tl.tensor, h: tl.tensor, b: tl.tensor, row: tl.tensor, output: tl.tensor, RANK: tl.constexpr
) -> tl.tensor:
    """Continue the sums in `total` over the columns of `b` and `h`."""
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    X_IS_READY: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    # Programs sweep the outputs for eight tiles of rows at a time, which keeps both operands in L2.
    programs_per_band = 8 * tl.cdiv(N, BLOCK_N)
    band = tl.program_id(0) // programs_per_band * 8
    index_in_band = tl.program_id(0) % programs_per_band
    band_height = tl.minimum(tl.cdiv(M, BLOCK_M) - band, 8)
    first_row = (band + index_in_band % band_height) * BLOCK_M
    first_output = index_in_band // band_height * BLOCK_N
    m = first_row + tl.arange(0, BLOCK_M)
    n = first_output + tl.arange(0, BLOCK_N)
    row = (m % M).to(tl.int64)  # spare rows that all read the last one would queue for it in L2
    output = tl.minimum(n, N - 1).to(tl.int64)

    if X_IS_READY:
        release_next()
        prefetch(b + output[:, None] * RANK + tl.arange(0, 2)[None, :] * (RANK - 1))
    else:
        take_turn()
    if TMA:  # `x` and `w` are tensor descriptors
        total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for first in range(0, K, BLOCK_K):
            total = tl.dot(w.load([first_output, first]), x.load([first_row, first]).T, total)
    else:
        total = base_product(x, w, scales, zeros, row, output, K, GROUP, SPAN, BLOCK_K)
    if X_IS_READY:
        wait_for_previous()
    if h is not None:
        total = add_low_rank(total, h, b, row, output, RANK)
    if out_scale is not None:
        total *= tl.load(out_scale + output)[:, None]
    mask = (m[None, :] < M) & (n[:, None] < N)
    tl.store(out + m.to(tl.int64)[None, :] * out_stride + n[:, None], total.to(out.dtype.element_ty), mask=mask)


def _can_use_tma(x: Tensor, weight: WeightArguments, tile: Tile) -> bool:
    """Whether the tile asks for the copy engine, and the operands are dense, aligned and whole steps long."""
    if not (tile.tma and weight.scales is None):
        return False
    return x.shape[1] % tile.inputs == 0 and is_aligned(x) and is_aligned(weight.w)


def _descriptor(matrix: Tensor, block_rows: int, block_columns: int) -> TensorDescriptor:
    num_rows, num_columns = matrix.shape
    return TensorDescriptor(matrix, [num_rows, num_columns], [num_columns, 1], [block_rows, block_columns])


def matmul(
    x: Tensor,
    weight: Weight,
    out: Tensor,
    low_rank: LowRank | None = None,
    scale: Tensor | None = None,
    tile: Tile | None = None,
    x_is_ready: bool = False,
) -> None:
    """Implement `Backend.matmul`, with the tile that `tiles` picks unless one is given.

    `x_is_ready` promises that the kernel before this one took its turn after `x` and `weight` were written.
    """
    num_rows = len(x)
    if not num_rows:
        return
    if not isinstance(weight, Tensor) and num_rows > EXPAND_ABOVE_ROWS and tile is None:
        weight = expand(weight)
        x_is_ready = False
    x = x.contiguous()
    stored = weight_arguments(weight)
    if tile is None:
        operands = (x, stored.w, out, *(low_rank or ()))
        allows_loader = scale is None and all(map(is_aligned, operands))
        tile = product_tile_for(num_rows, weight.shape[0], stored.bits, x.device, allows_loader)

    if not tile.has_loader:
        _tiled_matmul(x, stored, out, low_rank, scale, tile, x_is_ready)
    elif isinstance(weight, Tensor):
        persistent_matmul(x, weight, out, low_rank, tile)
    else:
        streaming_matmul(x, stored, out, low_rank, tile, x_is_ready)


def _tiled_matmul(
    x: Tensor,
    stored: WeightArguments,
    out: Tensor,
    low_rank: LowRank | None,
    scale: Tensor | None,
    tile: Tile,
    x_is_ready: bool,
) -> None:
    num_rows, num_inputs = x.shape
    num_outputs = len(stored.w)
    h, b = low_rank or (None, None)
    uses_tma = _can_use_tma(x, stored, tile)
    num_tiles = math.ceil(num_rows / tile.rows) * math.ceil(num_outputs / tile.outputs)
    rank = 0 if h is None else h.shape[1]
    # This is the most frequent launch, so its sizes go by position: keywords would cost the host 2 us more.
    _matmul[(num_tiles,)](
        _descriptor(x, tile.rows, tile.inputs) if uses_tma else x,
        _descriptor(stored.w, tile.outputs, tile.inputs) if uses_tma else stored.w,
        stored.scales,
        stored.zeros,
        h,
        b,
        scale,
        out,
        num_rows,
        num_outputs,
        out.stride(0),
        num_inputs,
        rank,
        stored.group_size,
        stored.span,
        tile.rows,
        tile.outputs,
        tile.inputs,
        X_IS_READY=x_is_ready,
        TMA=uses_tma,
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=can_overlap(x.device),
    )


def project(x: Tensor, blocks: Sequence[Weight], a: Tensor, scale: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Implement `Backend.project`, with the wide products running beside the low-rank one.

    With few rows, `x @ a.T` is a long chain on a few processors. So the wide products wait for it only when they reach
    their low-rank columns. The narrowest block goes first for the same reason.
    """
    x = x.contiguous()
    num_outputs, rank = b.shape
    out = x.new_empty(len(x), num_outputs)
    h = x.new_empty(len(x), rank)
    has_lora = rank > 0
    if has_lora:
        matmul(x, a, h, scale=scale)
    end = num_outputs
    for block in reversed(blocks):
        columns = slice(end - block.shape[0], end)
        low_rank = (h, b[columns]) if has_lora else None
        matmul(x, block, out[:, columns], low_rank, x_is_ready=has_lora)
        end = columns.start
    return out, h
