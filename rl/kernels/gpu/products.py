"""Matrix products.

Order of summation: each output is one fp32 tensor-core accumulation over the inputs in index order, continued over
the low-rank columns. The sum is never split, so every tile gives the same bits and tiles are chosen for speed alone.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl.kernels.gpu.device import has_large_shared_memory
from rl.kernels.records import BLOCK, PLANE, Int4, LowRank, Weight

_PLANE, _BLOCK = tl.constexpr(PLANE), tl.constexpr(BLOCK)
EXPAND_ABOVE_ROWS = 256  # with more rows, unpacking once into scratch memory beats unpacking in every tile


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def choose_tile(num_rows: int, num_outputs: int, packed: bool, large_memory: bool) -> Tile:
    if packed:
        if num_rows <= 16:
            return Tile(16, 32, BLOCK, 2, 4)
        return Tile(128, 128, BLOCK, 8, 3) if num_rows > 128 and large_memory else Tile(64, 64, BLOCK, 4, 3)
    if num_outputs <= 256:
        return Tile(16, 16, 256, 2, 4) if num_rows <= 512 else Tile(64, 32, 128, 4, 3)
    if num_rows <= 16:
        return Tile(16, 32, 256, 4, 4 if large_memory else 3)
    if num_rows <= 256:
        return Tile(64, 64 if num_outputs > 4096 else 32, 128, 4, 4 if large_memory else 3)
    return Tile(256, 128, 64, 8, 3) if large_memory else Tile(128, 128, 32, 4, 4)


@triton.jit
def _plane(words: tl.tensor, plane: tl.constexpr, scales: tl.tensor, zeros: tl.tensor, group: tl.tensor) -> tl.tensor:
    codes = (words >> (4 * plane) & 15).to(tl.float32)
    scale, zero = tl.load(scales + group).to(tl.float32), tl.load(zeros + group).to(tl.float32)
    return ((codes - zero[:, None]) * scale[:, None]).to(tl.bfloat16)


@triton.jit
def _accumulate(
    total: tl.tensor, w_rows: tl.tensor, x_rows: tl.tensor, length: tl.tensor, STEP: tl.constexpr, EVEN: tl.constexpr
) -> tl.tensor:
    """total[outputs, rows] += w @ x.T, given a pointer to each row of both."""
    k = tl.arange(0, STEP)
    w_tile, x_tile = w_rows[:, None] + k[None, :], x_rows[None, :] + k[:, None]
    for first in range(0, length, STEP):
        if EVEN:
            w, x = tl.load(w_tile), tl.load(x_tile)
        else:
            w = tl.load(w_tile, mask=k[None, :] < length - first, other=0.0)
            x = tl.load(x_tile, mask=k[:, None] < length - first, other=0.0)
        total = tl.dot(w, x, total)
        w_tile += STEP
        x_tile += STEP
    return total


@triton.jit
def product_tile(
    x: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    h: tl.tensor,
    b: tl.tensor,
    x_row: tl.tensor,
    h_row: tl.tensor,
    output: tl.tensor,
    K: tl.tensor,
    rank: tl.tensor,
    GROUP: tl.constexpr,
    BK: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """[outputs, rows] in fp32, for these rows of `x` and `h` and these rows of `w` and `b`."""
    total = tl.zeros((output.shape[0], x_row.shape[0]), tl.float32)
    if scales is None:
        total = _accumulate(total, w + output * K, x + x_row * K, K, BK, EVEN)
    else:
        k = tl.arange(0, _PLANE)
        w_tile = w + tl.multiple_of(output * (K // 4), _PLANE)[:, None] + k[None, :]
        x_tile = x + x_row[None, :] * K + k[:, None]
        for first in range(0, K, _BLOCK):
            words = tl.load(w_tile)
            for plane in tl.static_range(4):
                weights = _plane(words, plane, scales, zeros, output * (K // GROUP) + (first + plane * _PLANE) // GROUP)
                total = tl.dot(weights, tl.load(x_tile + plane * _PLANE), total)
            w_tile += _PLANE
            x_tile += _BLOCK
    if h is not None:
        total = _accumulate(total, b + output * rank, h + h_row * rank, rank, 32, False)
    return total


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
    K: tl.tensor,
    rank: tl.tensor,
    out_stride: tl.tensor,
    GROUP: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    # Programs sweep the outputs for eight tiles of rows at a time, which keeps both operands in L2.
    per_band = 8 * tl.cdiv(N, BN)
    band, within = tl.program_id(0) // per_band * 8, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(M, BM) - band, 8)
    m, n = (band + within % height) * BM + tl.arange(0, BM), within // height * BN + tl.arange(0, BN)
    row, output = tl.minimum(m, M - 1).to(tl.int64), tl.minimum(n, N - 1).to(tl.int64)

    total = product_tile(x, w, scales, zeros, h, b, row, row, output, K, rank, GROUP, BK, EVEN)
    if out_scale is not None:
        total *= tl.load(out_scale + output)[:, None]
    inside = (m[None, :] < M) & (n[:, None] < N)
    tl.store(out + m.to(tl.int64)[None, :] * out_stride + n[:, None], total.to(out.dtype.element_ty), mask=inside)


def stored(weight: Weight) -> tuple[tuple[Tensor, Tensor | None, Tensor | None], int]:
    """A weight as the kernels' `w`, `scales` and `zeros`, and their `GROUP`."""
    if isinstance(weight, Int4):
        return (weight.words, weight.scales, weight.zeros), weight.group_size
    return (weight, None, None), 0


def matmul(
    x: Tensor,
    weight: Weight,
    out: Tensor,
    low_rank: LowRank | None = None,
    scale: Tensor | None = None,
    tile: Tile | None = None,
) -> None:
    (num_rows, num_inputs), num_outputs = x.shape, weight.shape[0]
    if isinstance(weight, Int4) and num_rows > EXPAND_ABOVE_ROWS and tile is None:
        weight = expand(weight)
    tensors, group_size = stored(weight)
    tile = tile or choose_tile(num_rows, num_outputs, group_size > 0, has_large_shared_memory(x.device))
    _matmul[(triton.cdiv(num_rows, tile.rows) * triton.cdiv(num_outputs, tile.outputs),)](
        *(x.contiguous(), *tensors, *(low_rank or (None, None)), scale, out),
        *(num_rows, num_outputs, num_inputs, low_rank[0].shape[1] if low_rank else 0, out.stride(0)),
        GROUP=group_size,
        BM=tile.rows,
        BN=tile.outputs,
        BK=tile.inputs,
        EVEN=num_inputs % tile.inputs == 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit
def _expand(
    w: tl.tensor, scales: tl.tensor, zeros: tl.tensor, out: tl.tensor, N: tl.tensor, K: tl.tensor, GROUP: tl.constexpr
) -> None:
    output = tl.minimum(tl.program_id(0) * 64 + tl.arange(0, 64), N - 1).to(tl.int64)
    first, k = tl.program_id(1) * _BLOCK, tl.arange(0, _PLANE)
    words = tl.load(w + tl.multiple_of((output * K + first) // 4, _PLANE)[:, None] + k[None, :])
    for plane in tl.static_range(4):
        weights = _plane(words, plane, scales, zeros, output * (K // GROUP) + (first + plane * _PLANE) // GROUP)
        tl.store(out + output[:, None] * K + first + plane * _PLANE + k[None, :], weights)


def expand(weight: Int4) -> Tensor:
    out = weight.words.new_empty(weight.shape, dtype=torch.bfloat16)
    grid = triton.cdiv(out.shape[0], 64), out.shape[1] // BLOCK
    _expand[grid](weight.words, weight.scales, weight.zeros, out, *out.shape, weight.group_size)
    return out
