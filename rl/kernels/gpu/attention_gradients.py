"""The gradients of attention over whole sequences.

Order of summation on Hopper: one program adds up each element, so the bits repeat without atomics. A query takes its
keys upwards in steps of 32. A key or value takes its queries in such steps from the sequence's end, each step head by
head. The scores are worked out again for each gradient, because at 256 channels a tile's registers hold only one.

Other cards use torch's FlashAttention, which repeats its bits under `torch.use_deterministic_algorithms` but then
leaves much of the card idle on one long sequence. Head sizes that neither can take use the plain formula.
"""

import math
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from triton.tools.tensor_descriptor import TensorDescriptor

from lockstep.rl.kernels import reference
from lockstep.rl.kernels.gpu.device import is_hopper
from lockstep.rl.kernels.records import Sequences

TILE, STEP = 128, 32  # the rows whose gradient a program owns, and those of the other side that it takes at a time
MAX_DIM = 256  # with which a tile and three steps fill the shared memory
ALIGNMENT = 8  # the copy engine starts at multiples of 16 bytes
_TILE = tl.constexpr(TILE)
_STEP = tl.constexpr(STEP)
_LOG2_E = tl.constexpr(math.log2(math.e))
_NOTHING = tl.constexpr(-1e30)


@triton.jit
def _cells(
    row: tl.tensor, end: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, BD: tl.constexpr
) -> tl.tuple:
    """Where one head of a tile lies, and which cells exist. Zeros in the others cancel what a step reads too much."""
    channel = tl.arange(0, BD)[None, :]
    return (row.to(tl.int64) * HEADS + head)[:, None] * DIM + channel, (row[:, None] < end) & (channel < DIM)


@triton.jit(do_not_specialize=["num_rows"])
def _attention_query_gradient(
    grad: tl.tensor,
    queries: tl.tensor,
    key_steps: tl.tensor,
    value_steps: tl.tensor,
    out: tl.tensor,
    result: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    starts: tl.tensor,
    num_rows: tl.tensor,
    scale: tl.tensor,
    GROUPS: tl.constexpr,
    PER_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """Also leaves each query's `log_sums` (of its weights, in base 2) and `means` (of its weights' gradients)."""
    head = tl.program_id(0)
    sequence = tl.program_id(1)
    start = tl.load(starts + sequence)
    end = tl.load(starts + sequence + 1)
    first = start + (tl.num_programs(2) - 1 - tl.program_id(2)) * _TILE  # the longest tiles come first
    if first >= end:
        return
    row = first + tl.arange(0, _TILE)
    column = head // PER_GROUP * DIM
    at, inside = _cells(row, end, head, GROUPS * PER_GROUP, DIM, BD)
    q = tl.load(queries + at, mask=inside, other=0.0)
    g = tl.load(grad + at, mask=inside, other=0.0)
    mean = tl.sum(tl.load(out + at, mask=inside, other=0.0).to(tl.float32) * g.to(tl.float32), 1)
    top = tl.full((_TILE,), _NOTHING, tl.float32)
    denominator = tl.zeros((_TILE,), tl.float32)
    total = tl.zeros((_TILE, BD), tl.float32)
    for first_key in range(start, tl.minimum(first + _TILE, end), _STEP):
        k = key_steps.load([first_key, column])
        v = value_steps.load([first_key, column])
        scores = tl.dot(q, k.T) * (scale * _LOG2_E)
        slopes = tl.dot(g, v.T)
        scores = tl.where(first_key + tl.arange(0, _STEP)[None, :] <= row[:, None], scores, _NOTHING)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        fade = tl.exp2(top - new_top)
        top = new_top
        denominator = denominator * fade + tl.sum(weights, 1)
        total = tl.dot((weights * (slopes - mean[:, None])).to(k.dtype), k, total * fade[:, None])
    tl.store(log_sums + head * num_rows + row, top + tl.log2(denominator), mask=row < end)
    tl.store(means + head * num_rows + row, mean, mask=row < end)
    tl.store(result + at, total * (scale / denominator)[:, None], mask=inside)


@triton.jit(do_not_specialize=["num_rows"])
def _attention_key_or_value_gradient(
    grad_steps: tl.tensor,
    query_steps: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    result: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    starts: tl.tensor,
    num_rows: tl.tensor,
    scale: tl.tensor,
    GROUPS: tl.constexpr,
    PER_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BD: tl.constexpr,
    OF_KEYS: tl.constexpr,
) -> None:
    """Every tile starts at its sequence's end, so programs that run together find their steps in the cache."""
    group = tl.program_id(0)
    sequence = tl.program_id(1)
    first = tl.load(starts + sequence) + tl.program_id(2) * _TILE
    end = tl.load(starts + sequence + 1)
    if first >= end:
        return
    key = first + tl.arange(0, _TILE)
    num_steps = tl.cdiv(end - first, _STEP)
    at, inside = _cells(key, end, group, GROUPS, DIM, BD)
    k = tl.load(keys + at, mask=inside, other=0.0)
    v = tl.load(values + at, mask=inside, other=0.0)
    total = tl.zeros((_TILE, BD), tl.float32)
    for index in range(num_steps * PER_GROUP):
        first_row = first + (num_steps - 1 - index // PER_GROUP) * _STEP
        head = group * PER_GROUP + index % PER_GROUP
        row = first_row + tl.arange(0, _STEP)
        q = query_steps.load([first_row, head * DIM])
        g = grad_steps.load([first_row, head * DIM])
        log_sum = tl.load(log_sums + head * num_rows + row, mask=row < end, other=-_NOTHING)
        mean = tl.load(means + head * num_rows + row, mask=row < end, other=0.0)
        scores = tl.dot(k, q.T) * (scale * _LOG2_E)
        slopes = tl.dot(v, g.T)
        weights = tl.where(key[:, None] <= row[None, :], tl.exp2(scores - log_sum[None, :]), 0.0)
        if OF_KEYS:
            total = tl.dot((weights * (slopes - mean[None, :])).to(q.dtype), q, total)
        else:  # the compiler drops the values, the slopes and the means
            total = tl.dot(weights.to(g.dtype), g, total)
    tl.store(result + at, total * scale if OF_KEYS else total, mask=inside)


def attention_gradients(
    grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, sequences: Sequences
) -> list[Tensor]:
    num_rows, num_heads, dim = queries.shape
    num_groups = keys.shape[1]
    is_usual = dim <= MAX_DIM and dim % ALIGNMENT == 0
    if not (is_usual and is_hopper(out.device)):
        formula = _flash_attention if is_usual else reference.attention
        return reference.gradients(partial(formula, sequences=sequences), [grad], queries, keys, values)
    grad, queries, keys, values, out = (t.contiguous() for t in (grad, queries, keys, values, out))
    results = [torch.empty_like(t) for t in (queries, keys, values)]
    padded = max(16, triton.next_power_of_2(dim))
    grad_steps, query_steps, key_steps, value_steps = (
        TensorDescriptor.from_tensor(t.flatten(1), [STEP, padded]) for t in (grad, queries, keys, values)
    )
    log_sums, means = (out.new_empty(num_heads, num_rows, dtype=torch.float32) for _ in range(2))
    shared = log_sums, means, sequences.starts, num_rows, dim**-0.5, num_groups, num_heads // num_groups, dim, padded
    tiles = (len(sequences.states), triton.cdiv(sequences.max_rows, TILE))
    options = {"num_warps": 8, "num_stages": 3}
    _attention_query_gradient[num_heads, *tiles](
        grad, queries, key_steps, value_steps, out, results[0], *shared, **options
    )
    for result, of_keys in zip(results[1:], (True, False), strict=True):
        _attention_key_or_value_gradient[num_groups, *tiles](
            grad_steps, query_steps, keys, values, result, *shared, of_keys, **options
        )
    return results


def _flash_attention(queries: Tensor, keys: Tensor, values: Tensor, sequences: Sequences) -> Tensor:
    starts = sequences.starts
    longest = sequences.max_rows
    out = varlen_attn(queries, keys, values, starts, starts, longest, longest, window_size=(-1, 0))
    assert isinstance(out, Tensor)
    return out
