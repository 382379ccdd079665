"""The products of a stack of experts. One launch serves all of them, and its grid depends on the number of pairs alone.

Order of summation: that of `matmul`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.rl.kernels.gpu.device import can_overlap, take_turn
from lockstep.rl.kernels.gpu.packed import unpack_block, weight_arguments
from lockstep.rl.kernels.gpu.products import add_low_rank, base_product
from lockstep.rl.kernels.gpu.rowwise import load_fp32
from lockstep.rl.kernels.gpu.tiles import expert_gradient_tile_for, expert_tile_for
from lockstep.rl.kernels.records import Routes
from lockstep.rl.kernels.weights import BLOCK, LowRank, Weight

_BLOCK = tl.constexpr(BLOCK)


@triton.jit
def _find_tile(
    starts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """Find a tile's expert, its first index in `order`, and the end of that expert's pairs.

    Each expert's pairs are split into tiles of BLOCK_M. All three results are 0 for a tile beyond the last.
    """
    expert = tl.arange(0, BLOCK_EXPERTS)
    first = tl.load(starts + expert, mask=expert < EXPERTS, other=0).to(tl.int32)
    end = tl.load(starts + expert + 1, mask=expert < EXPERTS, other=0).to(tl.int32)
    num_tiles = (end - first + BLOCK_M - 1) // BLOCK_M
    local_tile = tile - (tl.cumsum(num_tiles, 0) - num_tiles)
    is_owner = ((local_tile >= 0) & (local_tile < num_tiles)).to(tl.int32)
    return (
        tl.sum(is_owner * expert).to(tl.int64),
        tl.sum(is_owner * (first + local_tile * BLOCK_M)),
        tl.sum(is_owner * end),
    )


def _max_tiles(routes: Routes, rows_per_tile: int) -> int:
    """An upper bound on the number of tiles, whatever the routing: each expert may have one that is not full."""
    num_pairs = len(routes.order)
    return num_pairs // rows_per_tile + min(num_pairs, routes.num_experts)


@triton.jit
def _grouped_matmul(
    x: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    h: tl.tensor,
    b: tl.tensor,
    out_scale: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    RANK: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    take_turn()
    expert, first, end = _find_tile(starts, tl.program_id(0) // tl.cdiv(N, BLOCK_N), EXPERTS, BLOCK_EXPERTS, BLOCK_M)
    if end == 0:
        return
    m = first + tl.arange(0, BLOCK_M)
    n = tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    pair = tl.load(order + tl.minimum(m, end - 1))
    output = expert * N + tl.minimum(n, N - 1)
    total = base_product(x, w, scales, zeros, pair // PAIRS_PER_ROW, output, K, GROUP, SPAN, BLOCK_K)
    if h is not None:
        total = add_low_rank(total, h, b, pair, output, RANK)
    if out_scale is not None:
        total *= load_fp32(out_scale + n, n < N)[:, None]
    mask = (m[None, :] < end) & (n[:, None] < N)
    tl.store(out + pair[None, :] * N + n[:, None], total.to(out.dtype.element_ty), mask=mask)


def grouped_matmul(
    x: Tensor, weight: Weight, out: Tensor, routes: Routes, low_rank: LowRank | None = None, scale: Tensor | None = None
) -> None:
    assert out.is_contiguous()
    num_pairs, num_outputs = out.shape
    num_experts = routes.num_experts
    stored = weight_arguments(weight)
    h, b = low_rank or (None, None)
    tile = expert_tile_for(num_pairs // num_experts, num_outputs, num_experts, stored.bits, x.device)
    grid = (_max_tiles(routes, tile.rows) * triton.cdiv(num_outputs, tile.outputs),)
    _grouped_matmul[grid](
        x.contiguous(),
        stored.w,
        stored.scales,
        stored.zeros,
        h,
        b,
        scale,
        out,
        routes.order,
        routes.starts,
        N=num_outputs,
        K=x.shape[1],
        RANK=0 if h is None else h.shape[1],
        PAIRS_PER_ROW=num_pairs // len(x),
        EXPERTS=num_experts,
        BLOCK_EXPERTS=triton.next_power_of_2(num_experts),
        GROUP=stored.group_size,
        SPAN=stored.span,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.outputs,
        BLOCK_K=tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=can_overlap(x.device),
    )


@triton.jit
def _grouped_mm(
    grad: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute the gradient of one block of 128 inputs for one tile of pairs, unpacking the weight on the way."""
    BLOCKS: tl.constexpr = (K + _BLOCK - 1) // _BLOCK
    expert, first, end = _find_tile(starts, tl.program_id(0) // BLOCKS, EXPERTS, BLOCK_EXPERTS, BLOCK_M)
    if end == 0:
        return
    m = first + tl.arange(0, BLOCK_M)
    block = tl.program_id(0) % BLOCKS
    pair = tl.load(order + tl.minimum(m, end - 1))
    k = block * _BLOCK + tl.arange(0, _BLOCK)
    total = tl.zeros((BLOCK_M, _BLOCK), tl.float32)
    for n_first in range(0, N, BLOCK_N):
        n = n_first + tl.arange(0, BLOCK_N)
        is_output = (n < N) | (N % BLOCK_N == 0)  # the second term lets the compiler drop the mask
        output = expert * N + tl.where(is_output, n, 0)
        if scales is None:
            weights = tl.load(w + output[:, None] * K + k[None, :], mask=k[None, :] < K, other=0.0)
        else:
            weights = unpack_block(w, scales, zeros, output, block, K, GROUP, SPAN)
        grads = tl.load(grad + pair[:, None] * N + n[None, :], mask=is_output[None, :], other=0.0)
        total = tl.dot(grads, weights, total)
    tl.store(out + pair[:, None] * K + k[None, :], total, mask=(m[:, None] < end) & (k[None, :] < K))


def grouped_mm(grad: Tensor, weight: Weight, routes: Routes) -> Tensor:
    num_pairs, num_outputs = grad.shape
    num_inputs = weight.shape[1]
    out = grad.new_empty(num_pairs, num_inputs)
    stored = weight_arguments(weight)
    tile = expert_gradient_tile_for(packed=stored.group_size > 0)
    grid = (_max_tiles(routes, tile.rows) * triton.cdiv(num_inputs, BLOCK),)
    _grouped_mm[grid](
        grad.contiguous(),
        stored.w,
        stored.scales,
        stored.zeros,
        out,
        routes.order,
        routes.starts,
        N=num_outputs,
        K=num_inputs,
        EXPERTS=routes.num_experts,
        BLOCK_EXPERTS=triton.next_power_of_2(routes.num_experts),
        GROUP=stored.group_size,
        SPAN=stored.span,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.outputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@triton.jit
def _grouped_outer(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Sum one tile of outer products over an expert's pairs. It goes in order, without atomics, so the bits repeat."""
    expert = tl.program_id(2).to(tl.int64)
    n = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    k = (tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
    end = tl.load(starts + expert + 1)
    total = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for first in range(tl.load(starts + expert), end, 32):
        m = first + tl.arange(0, 32)
        pair = tl.load(order + m, mask=m < end, other=0)
        lefts = tl.load(left + pair[None, :] * N + n, mask=(m[None, :] < end) & (n < N), other=0.0)
        rights = tl.load(right + (pair // PAIRS_PER_ROW)[:, None] * K + k, mask=(m[:, None] < end) & (k < K), other=0.0)
        total = tl.dot(lefts, rights, total)
    tl.store(out + (expert * N + n) * K + k, total, mask=(n < N) & (k < K))


def grouped_outer(left: Tensor, right: Tensor, routes: Routes) -> Tensor:
    left_width = left.shape[1]
    right_width = right.shape[1]
    out = left.new_empty(routes.num_experts, left_width, right_width, dtype=torch.float32)
    left_block = 128 if left_width > 64 else 16
    right_block = 128 if right_width > 64 else 16
    grid = (triton.cdiv(left_width, left_block), triton.cdiv(right_width, right_block), routes.num_experts)
    _grouped_outer[grid](
        left.contiguous(),
        right.contiguous(),
        out,
        routes.order,
        routes.starts,
        N=left_width,
        K=right_width,
        PAIRS_PER_ROW=len(left) // len(right),
        BLOCK_N=left_block,
        BLOCK_K=right_block,
    )
    return out
