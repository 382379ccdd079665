"""Mixture of experts. One launch serves all experts, and its grid depends on the number of pairs alone.

Order of summation: products are those of `matmul`. The router's softmax is a tree over the top k, and a row's experts
are added from the best to the worst.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.rl.kernels.gpu.device import can_overlap, take_turn
from lockstep.rl.kernels.gpu.products import add_low_rank, base_product, stored
from lockstep.rl.kernels.gpu.rowwise import load_fp32
from lockstep.rl.kernels.gpu.tiles import expert_tile_for
from lockstep.rl.kernels.records import BLOCK, PLANE, LowRank, Routes, Weight

_PLANE = tl.constexpr(PLANE)
_BLOCK = tl.constexpr(BLOCK)


@triton.jit
def _route(
    logits: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BE: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    take_turn()
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, BE)
    place = tl.arange(0, BK)
    left = tl.load(logits + row * EXPERTS + expert, mask=expert < EXPERTS, other=-float("inf"))
    best = tl.full((BK,), -float("inf"), tl.float32)
    for j in tl.static_range(TOP_K):
        top = tl.max(left)
        # The bound keeps a row of NaN, which padding may hold, from naming an expert that does not exist.
        chosen = tl.min(tl.where(left == top, expert, EXPERTS - 1))
        tl.store(choices + row * TOP_K + j, chosen)
        best = tl.where(place == j, top, best)
        left = tl.where(expert == chosen, -float("inf"), left)
    shares = tl.exp(best - tl.max(best))
    tl.store(weights + row * TOP_K + place, shares / tl.sum(shares), mask=place < TOP_K)


def route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty(len(logits), top_k)
    choices = torch.empty_like(weights, dtype=torch.int64)
    sizes = (logits.shape[1], top_k)
    _route[(len(logits),)](
        logits.contiguous(),
        choices,
        weights,
        *sizes,
        *map(triton.next_power_of_2, sizes),
        num_warps=1,
        launch_pdl=can_overlap(logits.device),
    )
    return choices, weights


@triton.jit
def _combine(
    routed: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BW: tl.constexpr,
) -> None:
    take_turn()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BW + tl.arange(0, BW)
    total = tl.zeros((BW,), tl.float32)
    inside = column < WIDTH
    for j in tl.static_range(TOP_K):
        pair = row * TOP_K + j
        total = tl.fma(load_fp32(routed + pair * WIDTH + column, inside), tl.load(weights + pair), total)
    gate = tl.sigmoid(tl.load(shared_gate + row).to(tl.float32))
    total = tl.fma(load_fp32(shared + row * WIDTH + column, inside), gate, total)
    tl.store(out + row * WIDTH + column, total, mask=inside)


def combine(routed: Tensor, weights: Tensor, shared: Tensor, shared_gate: Tensor) -> Tensor:
    out = shared.new_empty(shared.shape)
    inputs = (t.contiguous() for t in (routed, weights, shared, shared_gate))
    _combine[len(out), triton.cdiv(out.shape[1], 1024)](
        *inputs, out, out.shape[1], weights.shape[1], 1024, launch_pdl=can_overlap(out.device)
    )
    return out


@triton.jit
def _find_tile(
    starts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, BE: tl.constexpr, BM: tl.constexpr
) -> tl.tensor:
    """Each expert's pairs are cut into tiles of BM. This tile's expert, first place in `order` and end; 0 if none."""
    expert = tl.arange(0, BE)
    first = tl.load(starts + expert, mask=expert < EXPERTS, other=0).to(tl.int32)
    end = tl.load(starts + expert + 1, mask=expert < EXPERTS, other=0).to(tl.int32)
    count = (end - first + BM - 1) // BM
    within = tile - (tl.cumsum(count, 0) - count)
    own = ((within >= 0) & (within < count)).to(tl.int32)
    return tl.sum(own * expert).to(tl.int64), tl.sum(own * (first + within * BM)), tl.sum(own * end)


def _most_tiles(routes: Routes, rows_per_tile: int) -> int:
    return len(routes.order) // rows_per_tile + min(len(routes.order), routes.num_experts)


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
    BE: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    take_turn()
    expert, first, end = _find_tile(starts, tl.program_id(0) // tl.cdiv(N, BN), EXPERTS, BE, BM)
    if end == 0:
        return
    m = first + tl.arange(0, BM)
    n = tl.program_id(0) % tl.cdiv(N, BN) * BN + tl.arange(0, BN)
    pair = tl.load(order + tl.minimum(m, end - 1))
    output = expert * N + tl.minimum(n, N - 1)
    total = base_product(x, w, scales, zeros, pair // PAIRS_PER_ROW, output, K, GROUP, SPAN, BK)
    if h is not None:
        total = add_low_rank(total, h, b, pair, output, RANK)
    if out_scale is not None:
        total *= load_fp32(out_scale + n, n < N)[:, None]
    inside = (m[None, :] < end) & (n[:, None] < N)
    tl.store(out + pair[None, :] * N + n[:, None], total.to(out.dtype.element_ty), mask=inside)


def grouped_matmul(
    x: Tensor, weight: Weight, out: Tensor, routes: Routes, low_rank: LowRank | None = None, scale: Tensor | None = None
) -> None:
    assert out.is_contiguous()
    num_pairs, num_outputs = out.shape
    num_experts = routes.num_experts
    tensors, groups = stored(weight)
    tile = expert_tile_for(num_pairs // num_experts, num_outputs, num_experts, groups[0] > 0, x.device)
    _grouped_matmul[(_most_tiles(routes, tile.rows) * triton.cdiv(num_outputs, tile.outputs),)](
        *(x.contiguous(), *tensors, *(low_rank or (None, None)), scale, out, routes.order, routes.starts),
        *(num_outputs, x.shape[1], low_rank[0].shape[1] if low_rank else 0),
        *(num_pairs // len(x), num_experts, triton.next_power_of_2(num_experts), *groups),
        *(tile.rows, tile.outputs, tile.inputs),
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
    BE: tl.constexpr,
    GROUP: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """A program makes one block of 128 inputs for one tile of pairs, unpacking the weight as it goes."""
    BLOCKS: tl.constexpr = (K + _BLOCK - 1) // _BLOCK
    expert, first, end = _find_tile(starts, tl.program_id(0) // BLOCKS, EXPERTS, BE, BM)
    if end == 0:
        return
    m = first + tl.arange(0, BM)
    block = tl.program_id(0) % BLOCKS
    pair = tl.load(order + tl.minimum(m, end - 1))
    k = block * _BLOCK + tl.arange(0, _BLOCK)
    total = tl.zeros((BM, _BLOCK), tl.float32)
    for n_first in range(0, N, BN):
        n = n_first + tl.arange(0, BN)
        output = (expert * N + tl.minimum(n, N - 1))[:, None]
        if scales is None:
            weights = tl.load(w + output * K + k[None, :], mask=k[None, :] < K, other=0.0)
        else:
            plane = tl.arange(0, 4)[None, :]
            words = tl.load(w + output * (K // 4) + block * _PLANE + tl.arange(0, _PLANE)[None, :])
            codes = (words[:, None, :] >> 4 * plane[:, :, None] & 15).to(tl.float32)
            group = output * (K // GROUP) + (block * _BLOCK + plane * _PLANE) // GROUP
            scale = tl.load(scales + group).to(tl.float32)
            zero = tl.load(zeros + group).to(tl.float32)
            weights = tl.reshape(((codes - zero[:, :, None]) * scale[:, :, None]).to(tl.bfloat16), (BN, _BLOCK))
        total = tl.dot(tl.load(grad + pair[:, None] * N + n[None, :], mask=n[None, :] < N, other=0.0), weights, total)
    tl.store(out + pair[:, None] * K + k[None, :], total, mask=(m[:, None] < end) & (k[None, :] < K))


def grouped_mm(grad: Tensor, weight: Weight, routes: Routes) -> Tensor:
    out = grad.new_empty(len(grad), weight.shape[1])
    tensors, (group_size, _) = stored(weight)
    _grouped_mm[(_most_tiles(routes, 128) * triton.cdiv(out.shape[1], BLOCK),)](
        *(grad.contiguous(), *tensors, out, routes.order, routes.starts, grad.shape[1], out.shape[1]),
        *(routes.num_experts, triton.next_power_of_2(routes.num_experts), group_size, 128, 64),
        num_warps=8,
        num_stages=2,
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
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """A program walks all of one expert's pairs in order, so there is no atomic and every run gives the same bits."""
    expert = tl.program_id(2).to(tl.int64)
    n = (tl.program_id(0) * BN + tl.arange(0, BN))[:, None]
    k = (tl.program_id(1) * BK + tl.arange(0, BK))[None, :]
    end = tl.load(starts + expert + 1)
    total = tl.zeros((BN, BK), tl.float32)
    for first in range(tl.load(starts + expert), end, 32):
        m = first + tl.arange(0, 32)
        pair = tl.load(order + m, mask=m < end, other=0)
        lefts = tl.load(left + pair[None, :] * N + n, mask=(m[None, :] < end) & (n < N), other=0.0)
        rights = tl.load(right + (pair // PAIRS_PER_ROW)[:, None] * K + k, mask=(m[:, None] < end) & (k < K), other=0.0)
        total = tl.dot(lefts, rights, total)
    tl.store(out + (expert * N + n) * K + k, total, mask=(n < N) & (k < K))


def grouped_outer(left: Tensor, right: Tensor, routes: Routes) -> Tensor:
    widths = left.shape[1], right.shape[1]
    out = left.new_empty(routes.num_experts, *widths, dtype=torch.float32)
    blocks = [128 if n > 64 else 16 for n in widths]
    _grouped_outer[*map(triton.cdiv, widths, blocks), routes.num_experts](
        left.contiguous(),
        right.contiguous(),
        out,
        routes.order,
        routes.starts,
        *widths,
        len(left) // len(right),
        *blocks,
    )
    return out
