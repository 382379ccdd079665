"""The gradients of attention over whole sequences, or over a tree.

Order of summation on Hopper: one program adds up each element, so the bits repeat without atomics. A query takes its
keys upwards in steps of 32. A key or value takes its queries in such steps from the sequence's end, each step head by
head. In a tree both do so level by level, with their branch's relatives there. The scores are worked out again for each
gradient, because at 256 channels a tile's registers hold only one.

Other GPUs use torch's FlashAttention, which repeats its bits under `torch.use_deterministic_algorithms` but then
leaves much of the GPU idle on one long sequence. Head sizes that neither can take use the plain formula.
"""

import math
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from triton.tools.tensor_descriptor import TensorDescriptor

from lockstep.rl.kernels import reference, tree_kernels
from lockstep.rl.kernels.gpu.device import is_hopper
from lockstep.rl.kernels.records import Sequences

TILE = 128  # the rows whose gradient one program computes
STEP = 32  # the rows of the other side that it takes at a time
MAX_DIM = 256  # with which a tile and three steps fill the shared memory
ALIGNMENT = 8  # the copy engine starts at multiples of 16 bytes
_TILE = tl.constexpr(TILE)
_STEP = tl.constexpr(STEP)
_LOG2_E = tl.constexpr(math.log2(math.e))
_MASKED_SCORE = tl.constexpr(-1e30)


@triton.jit
def _cells(
    row: tl.tensor, end: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr
) -> tl.tuple:
    """Compute the offsets and the mask of one head of a tile. Masked zeros cancel what a step reads too much."""
    channel = tl.arange(0, BLOCK_DIM)[None, :]
    return (row.to(tl.int64) * HEADS + head)[:, None] * DIM + channel, (row[:, None] < end) & (channel < DIM)


@triton.jit
def _span(relatives: tl.tensor, index: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tuple:
    """Load the rows of a branch's relatives in one level, as far as they lie between `first` and `end`."""
    if relatives is not None:
        first = tl.maximum(first, tl.load(relatives + 2 * index))
        end = tl.minimum(end, tl.load(relatives + 2 * index + 1))
    return first, end


@triton.jit(do_not_specialize=["num_rows", "num_levels"])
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
    relatives: tl.tensor,
    num_levels: tl.tensor,
    GROUPS: tl.constexpr,
    PER_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Compute the gradient of one tile of queries.

    It also stores each query's `log_sums` (of its weights, in base 2) and `means` (of its weights' gradients).
    """
    head = tl.program_id(0)
    sequence = tl.program_id(1)
    start = tl.load(starts + sequence)
    end = tl.load(starts + sequence + 1)
    first = start + (tl.num_programs(2) - 1 - tl.program_id(2)) * _TILE  # the longest tiles come first
    if first >= end:
        return
    row = first + tl.arange(0, _TILE)
    column = head // PER_GROUP * DIM
    offsets, mask = _cells(row, end, head, GROUPS * PER_GROUP, DIM, BLOCK_DIM)
    q = tl.load(queries + offsets, mask=mask, other=0.0)
    grad_out = tl.load(grad + offsets, mask=mask, other=0.0)
    mean = tl.sum(tl.load(out + offsets, mask=mask, other=0.0).to(tl.float32) * grad_out.to(tl.float32), 1)
    row_max = tl.full((_TILE,), _MASKED_SCORE, tl.float32)
    denominator = tl.zeros((_TILE,), tl.float32)
    total = tl.zeros((_TILE, BLOCK_DIM), tl.float32)
    for level in range(1 if relatives is None else num_levels):
        earliest = start if relatives is None else 0
        span = _span(relatives, sequence * num_levels + level, earliest, tl.minimum(first + _TILE, end))
        last_key = row if relatives is None else tl.minimum(row, span[1] - 1)
        for first_key in range(span[0], span[1], _STEP):
            k = key_steps.load([first_key, column])
            v = value_steps.load([first_key, column])
            scores = tl.dot(q, k.T) * (scale * _LOG2_E)
            grad_weights = tl.dot(grad_out, v.T)
            scores = tl.where(first_key + tl.arange(0, _STEP)[None, :] <= last_key[:, None], scores, _MASKED_SCORE)
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights = tl.exp2(scores - new_max[:, None])
            rescale = tl.exp2(row_max - new_max)
            row_max = new_max
            denominator = denominator * rescale + tl.sum(weights, 1)
            total = tl.dot((weights * (grad_weights - mean[:, None])).to(k.dtype), k, total * rescale[:, None])
    tl.store(log_sums + head * num_rows + row, row_max + tl.log2(denominator), mask=row < end)
    tl.store(means + head * num_rows + row, mean, mask=row < end)
    tl.store(result + offsets, total * (scale / denominator)[:, None], mask=mask)


@triton.jit(do_not_specialize=["num_rows", "num_levels"])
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
    relatives: tl.tensor,
    num_levels: tl.tensor,
    GROUPS: tl.constexpr,
    PER_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    OF_KEYS: tl.constexpr,
) -> None:
    """Compute the gradient of one tile of keys, or of values.

    Every tile starts at its sequence's end, so programs that run together find their steps in the cache.
    """
    group = tl.program_id(0)
    sequence = tl.program_id(1)
    first = tl.load(starts + sequence) + tl.program_id(2) * _TILE
    end = tl.load(starts + sequence + 1)
    if first >= end:
        return
    key = first + tl.arange(0, _TILE)
    offsets, mask = _cells(key, end, group, GROUPS, DIM, BLOCK_DIM)
    k = tl.load(keys + offsets, mask=mask, other=0.0)
    v = tl.load(values + offsets, mask=mask, other=0.0)
    total = tl.zeros((_TILE, BLOCK_DIM), tl.float32)
    for level in range(1 if relatives is None else num_levels):
        span = _span(relatives, sequence * num_levels + level, first, end if relatives is None else num_rows)
        num_steps = tl.cdiv(span[1] - span[0], _STEP)
        for index in range(num_steps * PER_GROUP):
            first_row = span[0] + (num_steps - 1 - index // PER_GROUP) * _STEP
            head = group * PER_GROUP + index % PER_GROUP
            row = first_row + tl.arange(0, _STEP)
            q = query_steps.load([first_row, head * DIM])
            grad_out = grad_steps.load([first_row, head * DIM])
            log_sum = tl.load(log_sums + head * num_rows + row, mask=row < span[1], other=-_MASKED_SCORE)
            mean = tl.load(means + head * num_rows + row, mask=row < span[1], other=0.0)
            scores = tl.dot(k, q.T) * (scale * _LOG2_E)
            grad_weights = tl.dot(v, grad_out.T)
            weights = tl.where(key[:, None] <= row[None, :], tl.exp2(scores - log_sum[None, :]), 0.0)
            if OF_KEYS:
                total = tl.dot((weights * (grad_weights - mean[None, :])).to(q.dtype), q, total)
            else:  # the compiler drops the values, the weights' gradients and the means
                total = tl.dot(weights.to(grad_out.dtype), grad_out, total)
    tl.store(result + offsets, total * scale if OF_KEYS else total, mask=mask)


def attention_gradients(
    grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, sequences: Sequences
) -> list[Tensor]:
    dim = queries.shape[2]
    is_usual_size = dim <= MAX_DIM and dim % ALIGNMENT == 0
    if is_usual_size and is_hopper(out.device):
        return _hopper_gradients(
            grad.contiguous(), queries.contiguous(), keys.contiguous(), values.contiguous(), out.contiguous(), sequences
        )
    if sequences.tree:
        attend = _flash_attend_last if is_usual_size else reference.attend_last
        return tree_kernels.attention_gradients(attend, grad, queries, keys, values, sequences.tree)
    formula = _flash_attention if is_usual_size else reference.attention
    return reference.gradients(partial(formula, sequences=sequences), [grad], queries, keys, values)


def _hopper_gradients(
    grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, sequences: Sequences
) -> list[Tensor]:
    num_rows, num_heads, dim = queries.shape
    num_groups = keys.shape[1]
    num_sequences = len(sequences.states)
    num_tiles = triton.cdiv(sequences.max_rows, TILE)
    block_dim = max(16, triton.next_power_of_2(dim))
    grad_queries = torch.empty_like(queries)
    grad_keys = torch.empty_like(keys)
    grad_values = torch.empty_like(values)
    grad_steps = _in_steps(grad, block_dim)
    query_steps = _in_steps(queries, block_dim)
    key_steps = _in_steps(keys, block_dim)
    value_steps = _in_steps(values, block_dim)
    common = {
        "log_sums": out.new_empty(num_heads, num_rows, dtype=torch.float32),
        "means": out.new_empty(num_heads, num_rows, dtype=torch.float32),
        "starts": sequences.starts,
        "relatives": sequences.tree.relatives if sequences.tree else None,
        "num_levels": len(sequences.tree.levels) if sequences.tree else 1,
        "num_rows": num_rows,
        "scale": dim**-0.5,
        "GROUPS": num_groups,
        "PER_GROUP": num_heads // num_groups,
        "DIM": dim,
        "BLOCK_DIM": block_dim,
        "num_warps": 8,
        "num_stages": 3,
    }
    launch_for_queries = _attention_query_gradient[num_heads, num_sequences, num_tiles]
    launch_for_keys_or_values = _attention_key_or_value_gradient[num_groups, num_sequences, num_tiles]
    launch_for_queries(grad, queries, key_steps, value_steps, out, grad_queries, **common)
    launch_for_keys_or_values(grad_steps, query_steps, keys, values, grad_keys, OF_KEYS=True, **common)
    launch_for_keys_or_values(grad_steps, query_steps, keys, values, grad_values, OF_KEYS=False, **common)
    return [grad_queries, grad_keys, grad_values]


def _in_steps(x: Tensor, block_dim: int) -> TensorDescriptor:
    """Describe [rows, heads, dim] to the copy engine, which loads one step of one head at a time."""
    return TensorDescriptor.from_tensor(x.flatten(1), [STEP, block_dim])


def _flash_attention(queries: Tensor, keys: Tensor, values: Tensor, sequences: Sequences) -> Tensor:
    starts = sequences.starts
    longest = sequences.max_rows
    out = varlen_attn(queries, keys, values, starts, starts, longest, longest, window_size=(-1, 0))
    assert isinstance(out, Tensor)
    return out


def _flash_attend_last(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """FlashAttention aligns a causal mask at the last query and the last key."""
    bounds = torch.arange(2, dtype=torch.int32, device=keys.device)
    num_queries = len(queries)
    num_keys = len(keys)
    out = varlen_attn(
        queries, keys, values, bounds * num_queries, bounds * num_keys, num_queries, num_keys, window_size=(-1, 0)
    )
    assert isinstance(out, Tensor)
    return out
