"""Softmax attention.

Order of summation: keys are split into segments of 512, counted from position 0. Each segment is an online softmax over
its blocks of 64 keys, in order, in which scores, weighted values and the denominator (a product with ones) all go
through `tl.dot`. The segments are then merged in order, by the program that made them or, when there are too few
queries to fill the GPU, by a second kernel. Keys beyond a query's position add exact zeros, so it does not matter
which other queries share its tile.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.rl.kernels.gpu.device import can_overlap, take_turn
from lockstep.rl.kernels.gpu.tiles import attention_tile_for
from lockstep.rl.kernels.records import Sequences

SEGMENT = 512
_SEGMENT = tl.constexpr(SEGMENT)
_KEY_BLOCK = tl.constexpr(64)
_MASKED_SCORE = tl.constexpr(-1e30)


@triton.jit
def _empty(BLOCK_PAIRS: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tl.tuple:
    """Start an online softmax, whose state is each query's largest score, sum of weights and weighted values."""
    return (
        tl.full((BLOCK_PAIRS,), _MASKED_SCORE, tl.float32),
        tl.zeros((BLOCK_PAIRS,), tl.float32),
        tl.zeros((BLOCK_PAIRS, BLOCK_DIM), tl.float32),
    )


@triton.jit
def _merge(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    """Merge the softmax states of two consecutive runs of keys."""
    row_max = tl.maximum(earlier[0], later[0])
    earlier_scale = tl.exp2(earlier[0] - row_max)
    later_scale = tl.exp2(later[0] - row_max)
    return (
        row_max,
        tl.fma(earlier[1], earlier_scale, later[1] * later_scale),
        tl.fma(earlier[2], earlier_scale[:, None], later[2] * later_scale[:, None]),
    )


@triton.jit
def _segment(
    query: tl.tensor,
    position: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tuple:
    """Compute the softmax state of a tile of queries over the segment of keys that begins at `start`."""
    row_max, denominator, weighted = _empty(query.shape[0], query.shape[1])
    channel = tl.arange(0, query.shape[1])[None, :]
    ones = tl.full((_KEY_BLOCK, 16), 1.0, tl.bfloat16)
    for first in range(start, tl.minimum(start + _SEGMENT, length), _KEY_BLOCK):
        key = first + tl.arange(0, _KEY_BLOCK)
        # Past the end the last key is read again, which is faster than a mask. It counts as a future key.
        offsets = tl.load(page_table + tl.minimum(key, length - 1)).to(tl.int64)[:, None] * STRIDE + channel
        present = channel < DIM
        scores = tl.dot(query, tl.trans(tl.load(keys + offsets, mask=present, other=0.0))) * scale
        scores = tl.where(key[None, :] <= position[:, None], scores, _MASKED_SCORE)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None]).to(tl.bfloat16)
        rescale = tl.exp2(row_max - new_max)
        denominator = tl.fma(denominator, rescale, tl.max(tl.dot(weights, ones), 1))
        weighted = tl.dot(weights, tl.load(values + offsets, mask=present, other=0.0), weighted * rescale[:, None])
        row_max = new_max
    return row_max, denominator, weighted


@triton.jit(do_not_specialize=["pages_stride", "num_splits", "num_segments"])
def _attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    pages_stride: tl.tensor,
    num_splits: tl.tensor,
    num_segments: tl.tensor,
    scale: tl.tensor,
    GROUPS: tl.constexpr,
    PER_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """Attend for one tile of (row, query head) pairs, which belong to one sequence and share a key-value head.

    With `parts`, `num_splits` programs share a tile's segments and leave them there unmerged.
    """
    take_turn()
    sequence = tl.program_id(2)
    group = tl.program_id(1)
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    start, tile = tl.load(starts + sequence), index // num_splits  # the longest tiles come first
    num_pairs = (tl.load(starts + sequence + 1) - start) * PER_GROUP
    if tile * BLOCK_PAIRS >= num_pairs:
        return
    pair = tl.minimum(tile * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS), num_pairs - 1)
    channel = tl.arange(0, BLOCK_DIM)[None, :]
    row = (start + pair // PER_GROUP).to(tl.int64)
    is_pair = tile * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS) < num_pairs
    head = (row * GROUPS + group) * PER_GROUP + pair % PER_GROUP
    query = tl.load(queries + head[:, None] * DIM + channel, mask=channel < DIM, other=0.0)
    position = tl.load(positions + row).to(tl.int32)
    length = tl.max(position) + 1
    page_table = pages + sequence.to(tl.int64) * pages_stride
    keys = keys + group * DIM
    values = values + group * DIM
    merged = _empty(BLOCK_PAIRS, BLOCK_DIM)
    for segment in range(index % num_splits, tl.cdiv(length, _SEGMENT), num_splits):
        result = _segment(
            query, position, keys, values, page_table, segment * _SEGMENT, length, scale, GROUPS * DIM, DIM
        )
        if parts is None:
            merged = _merge(merged, result)
        else:
            part = parts + (head * num_segments + segment) * (BLOCK_DIM + 4)
            tl.store(part + BLOCK_DIM, result[0], mask=is_pair)
            tl.store(part + BLOCK_DIM + 1, result[1], mask=is_pair)
            tl.store(part[:, None] + channel, result[2], mask=is_pair[:, None])
    if parts is None:
        mask = is_pair[:, None] & (channel < DIM)
        tl.store(out + head[:, None] * DIM + channel, merged[2] / merged[1][:, None], mask=mask)


@triton.jit(do_not_specialize=["num_segments"])
def _merge_parts(
    parts: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    num_segments: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Merge the segments that `_attention` left in `parts`, for one head of one row."""
    take_turn()
    row = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, BLOCK_DIM)[None, :]
    merged = _empty(1, BLOCK_DIM)
    head = row * tl.num_programs(1) + tl.program_id(1) + tl.arange(0, 1)
    for segment in tl.range(tl.load(positions + row).to(tl.int32) // _SEGMENT + 1, loop_unroll_factor=4):
        part = parts + (head * num_segments + segment) * (BLOCK_DIM + 4)
        merged = _merge(
            merged, (tl.load(part + BLOCK_DIM), tl.load(part + BLOCK_DIM + 1), tl.load(part[:, None] + channel))
        )
    tl.store(out + head[:, None] * DIM + channel, merged[2] / merged[1][:, None], mask=channel < DIM)


def attention(queries: Tensor, keys: Tensor, values: Tensor, sequences: Sequences) -> Tensor:
    out = queries.new_empty(queries.shape)
    num_rows, num_heads, _ = queries.shape
    _, num_groups, dim = keys.shape
    per_group = num_heads // num_groups
    num_sequences = len(sequences.states)
    num_segments = triton.cdiv(sequences.pages.shape[1], SEGMENT)
    num_pairs = sequences.max_rows * per_group
    block_dim = max(16, triton.next_power_of_2(dim))
    tile = attention_tile_for(num_pairs, num_groups * num_sequences, num_segments, dim, out.device)
    parts = None
    if tile.splits > 1:  # a part is the weighted values, the largest score, the sum of weights, and padding
        parts = out.new_empty(num_rows, num_heads, num_segments, block_dim + 4, dtype=torch.float32)
    launch_pdl = can_overlap(out.device)
    grid = (triton.cdiv(num_pairs, tile.pairs) * tile.splits, num_groups, num_sequences)
    _attention[grid](
        queries.contiguous(),
        keys,
        values,
        out,
        parts,
        sequences.starts,
        sequences.positions,
        sequences.pages,
        pages_stride=sequences.pages.stride(0),
        num_splits=tile.splits,
        num_segments=num_segments,
        scale=math.log2(math.e) / math.sqrt(dim),
        GROUPS=num_groups,
        PER_GROUP=per_group,
        DIM=dim,
        BLOCK_DIM=block_dim,
        BLOCK_PAIRS=tile.pairs,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,  # else each tile shape may fuse other products into sums
        launch_pdl=launch_pdl,
    )
    if parts is not None:
        _merge_parts[num_rows, num_heads](
            parts,
            out,
            sequences.positions,
            num_segments,
            DIM=dim,
            BLOCK_DIM=block_dim,
            num_warps=1,
            enable_fp_fusion=False,
            launch_pdl=launch_pdl,
        )
    return out
