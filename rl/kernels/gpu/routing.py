"""Chooses each row's experts, sorts the pairs by expert, and adds up the experts' outputs.

Order of summation: the router's softmax is a tree over the top k, and a row's experts are added from the best to the
worst.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.rl.kernels.gpu.device import can_overlap, take_turn
from lockstep.rl.kernels.gpu.rowwise import COLUMNS_PER_PROGRAM, load_fp32
from lockstep.rl.kernels.records import Routes

PAIRS_PER_STEP = 1024  # of `_sort_pairs`


@triton.jit
def _route(
    logits: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
) -> None:
    take_turn()
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, BLOCK_EXPERTS)
    index = tl.arange(0, BLOCK_TOP_K)
    remaining = tl.load(logits + row * EXPERTS + expert, mask=expert < EXPERTS, other=-float("inf"))
    best = tl.full((BLOCK_TOP_K,), -float("inf"), tl.float32)
    for j in tl.static_range(TOP_K):
        top = tl.max(remaining)
        # The bound keeps a row of NaN, which padding may hold, from naming an expert that does not exist.
        chosen = tl.min(tl.where(remaining == top, expert, EXPERTS - 1))
        tl.store(choices + row * TOP_K + j, chosen)
        best = tl.where(index == j, top, best)
        remaining = tl.where(expert == chosen, -float("inf"), remaining)
    exponentials = tl.exp(best - tl.max(best))
    tl.store(weights + row * TOP_K + index, exponentials / tl.sum(exponentials), mask=index < TOP_K)


def route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    num_rows, num_experts = logits.shape
    weights = logits.new_empty(num_rows, top_k)
    choices = torch.empty_like(weights, dtype=torch.int64)
    _route[(num_rows,)](
        logits.contiguous(),
        choices,
        weights,
        EXPERTS=num_experts,
        TOP_K=top_k,
        BLOCK_EXPERTS=triton.next_power_of_2(num_experts),
        BLOCK_TOP_K=triton.next_power_of_2(top_k),
        num_warps=1,
        launch_pdl=can_overlap(logits.device),
    )
    return choices, weights


@triton.jit
def _route_gradient(
    grad: tl.tensor,
    weights: tl.tensor,
    choices: tl.tensor,
    router: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Backpropagate through the softmax, and through the rows of the router that were chosen."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    mask = column < WIDTH
    mean_grad = 0.0
    for j in tl.static_range(TOP_K):
        mean_grad += tl.load(grad + row * TOP_K + j) * tl.load(weights + row * TOP_K + j)
    total = tl.zeros((BLOCK_WIDTH,), tl.float32)
    for j in tl.static_range(TOP_K):
        pair = row * TOP_K + j
        grad_logit = tl.load(weights + pair) * (tl.load(grad + pair) - mean_grad)
        total += grad_logit * load_fp32(router + tl.load(choices + pair) * WIDTH + column, mask)
    tl.store(out + row * WIDTH + column, total, mask=mask)


def route_gradient(grad: Tensor, x: Tensor, router: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    num_rows, width = out.shape
    _route_gradient[num_rows, triton.cdiv(width, COLUMNS_PER_PROGRAM)](
        grad.contiguous(),
        weights,
        choices,
        router,
        out,
        WIDTH=width,
        TOP_K=weights.shape[1],
        BLOCK_WIDTH=COLUMNS_PER_PROGRAM,
    )
    return out


@triton.jit(do_not_specialize=["num_pairs"])
def _sort_pairs(
    choices: tl.tensor, order: tl.tensor, starts: tl.tensor, num_pairs: tl.tensor, BLOCK_PAIRS: tl.constexpr
) -> None:
    """Count the pairs of the experts before one, and put its own after them."""
    take_turn()
    expert = tl.program_id(0)
    counts = tl.zeros((BLOCK_PAIRS,), tl.int32)
    for first in range(0, num_pairs, BLOCK_PAIRS):
        pair = first + tl.arange(0, BLOCK_PAIRS)
        counts += tl.load(choices + pair, mask=pair < num_pairs, other=expert) < expert
    place = tl.sum(counts)
    tl.store(starts + expert, place)
    for first in range(0, num_pairs, BLOCK_PAIRS):
        pair = first + tl.arange(0, BLOCK_PAIRS)
        is_own = tl.load(choices + pair, mask=pair < num_pairs, other=-1) == expert
        tl.store(order + place + tl.cumsum(is_own.to(tl.int32)) - 1, pair, mask=is_own)
        place += tl.sum(is_own.to(tl.int32))


def sort_pairs(choices: Tensor, num_experts: int) -> Routes:
    num_pairs = choices.numel()
    routes = Routes(order=choices.new_empty(num_pairs), starts=choices.new_empty(num_experts + 1))
    _sort_pairs[(num_experts + 1,)](
        choices.contiguous(),
        routes.order,
        routes.starts,
        num_pairs,
        BLOCK_PAIRS=PAIRS_PER_STEP,
        launch_pdl=can_overlap(choices.device),
    )
    return routes


@triton.jit
def _combine(
    routed: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    take_turn()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    total = tl.zeros((BLOCK_WIDTH,), tl.float32)
    mask = column < WIDTH
    for j in tl.static_range(TOP_K):
        pair = row * TOP_K + j
        total = tl.fma(load_fp32(routed + pair * WIDTH + column, mask), tl.load(weights + pair), total)
    if shared is not None:
        gate = tl.sigmoid(tl.load(shared_gate + row).to(tl.float32))
        total = tl.fma(load_fp32(shared + row * WIDTH + column, mask), gate, total)
    tl.store(out + row * WIDTH + column, total, mask=mask)


def combine(routed: Tensor, weights: Tensor, shared: Tensor | None = None, shared_gate: Tensor | None = None) -> Tensor:
    out = routed.new_empty(len(weights), routed.shape[1])
    num_rows, width = out.shape
    _combine[num_rows, triton.cdiv(width, COLUMNS_PER_PROGRAM)](
        routed.contiguous(),
        weights.contiguous(),
        _contiguous(shared),
        _contiguous(shared_gate),
        out,
        WIDTH=width,
        TOP_K=weights.shape[1],
        BLOCK_WIDTH=COLUMNS_PER_PROGRAM,
        launch_pdl=can_overlap(out.device),
    )
    return out


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


@triton.jit
def _combine_gradients(
    grad: tl.tensor,
    routed: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    grad_routed: tl.tensor,
    grad_weights: tl.tensor,
    grad_shared: tl.tensor,
    grad_gate: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Backpropagate to one of a row's pairs or, after the last, to any shared expert."""
    row = tl.program_id(0).to(tl.int64) // (TOP_K + 1)
    j = tl.program_id(0) % (TOP_K + 1)
    column = tl.arange(0, BLOCK_WIDTH)
    mask = column < WIDTH
    grad_out = load_fp32(grad + row * WIDTH + column, mask)
    if j < TOP_K:
        pair = row * TOP_K + j
        weight = tl.load(weights + pair)
        tl.store(grad_weights + pair, tl.sum(grad_out * load_fp32(routed + pair * WIDTH + column, mask)))
        tl.store(grad_routed + pair * WIDTH + column, grad_out * weight, mask=mask)
    elif shared is not None:
        logit = tl.load(shared_gate + row).to(tl.float32)
        grad_sigmoid = tl.sum(grad_out * load_fp32(shared + row * WIDTH + column, mask))
        tl.store(grad_gate + row, grad_sigmoid * tl.sigmoid(logit) * tl.sigmoid(-logit))
        tl.store(grad_shared + row * WIDTH + column, grad_out * tl.sigmoid(logit), mask=mask)


def combine_gradients(
    grad: Tensor, routed: Tensor, weights: Tensor, shared: Tensor | None = None, shared_gate: Tensor | None = None
) -> list[Tensor]:
    inputs = [_contiguous(x) for x in (routed, weights, shared, shared_gate)]
    grads = [None if x is None else torch.empty_like(x) for x in inputs]
    num_rows, top_k = weights.shape
    width = routed.shape[1]
    _combine_gradients[(num_rows * (top_k + 1),)](
        grad.contiguous(), *inputs, *grads, WIDTH=width, TOP_K=top_k, BLOCK_WIDTH=triton.next_power_of_2(width)
    )
    return [gradient for gradient in grads if gradient is not None]
