"""Softmax attention.

Order of summation: keys are cut into segments of 512, counted from position 0. Each segment is an online softmax over
its blocks of 64 keys, in order, in which scores, weighted values and the denominator (a product with ones) all go
through `tl.dot`. The segments are then merged in order, by the program that made them or, when there are too few
queries to fill the card, by a second kernel. Keys beyond a query's position add exact zeros, so it does not matter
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
_NOTHING = tl.constexpr(-1e30)


@triton.jit
def _empty(BQ: tl.constexpr, BD: tl.constexpr) -> tl.tuple:
    """Of each query: its largest score, the sum of its weights, and its weighted values."""
    return tl.full((BQ,), _NOTHING, tl.float32), tl.zeros((BQ,), tl.float32), tl.zeros((BQ, BD), tl.float32)


@triton.jit
def _merge(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    top = tl.maximum(earlier[0], later[0])
    fade = tl.exp2(earlier[0] - top)
    share = tl.exp2(later[0] - top)
    return top, tl.fma(earlier[1], fade, later[1] * share), tl.fma(earlier[2], fade[:, None], later[2] * share[:, None])


@triton.jit
def _segment(
    query: tl.tensor,
    position: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tuple:
    top, denominator, mixed = _empty(query.shape[0], query.shape[1])
    channel = tl.arange(0, query.shape[1])[None, :]
    ones = tl.full((_KEY_BLOCK, 16), 1.0, tl.bfloat16)
    for first in range(start, tl.minimum(start + _SEGMENT, length), _KEY_BLOCK):
        key = first + tl.arange(0, _KEY_BLOCK)
        # Past the end the last key is read again, which is faster than a mask. It counts as a future key.
        at = tl.load(table + tl.minimum(key, length - 1)).to(tl.int64)[:, None] * STRIDE + channel
        present = channel < DIM
        scores = tl.dot(query, tl.trans(tl.load(keys + at, mask=present, other=0.0))) * scale
        scores = tl.where(key[None, :] <= position[:, None], scores, _NOTHING)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None]).to(tl.bfloat16)
        fade = tl.exp2(top - new_top)
        denominator = tl.fma(denominator, fade, tl.max(tl.dot(weights, ones), 1))
        mixed = tl.dot(weights, tl.load(values + at, mask=present, other=0.0), mixed * fade[:, None])
        top = new_top
    return top, denominator, mixed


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
    BD: tl.constexpr,
    BQ: tl.constexpr,
) -> None:
    """A tile holds BQ (row, query head) pairs of one sequence that share a key-value head.

    With `parts`, `num_splits` programs share a tile's segments and leave them there unmerged.
    """
    take_turn()
    sequence = tl.program_id(2)
    group = tl.program_id(1)
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    start, tile = tl.load(starts + sequence), index // num_splits  # the longest tiles come first
    num_pairs = (tl.load(starts + sequence + 1) - start) * PER_GROUP
    if tile * BQ >= num_pairs:
        return
    pair = tl.minimum(tile * BQ + tl.arange(0, BQ), num_pairs - 1)
    channel = tl.arange(0, BD)[None, :]
    row = (start + pair // PER_GROUP).to(tl.int64)
    is_pair = tile * BQ + tl.arange(0, BQ) < num_pairs
    head = (row * GROUPS + group) * PER_GROUP + pair % PER_GROUP
    query = tl.load(queries + head[:, None] * DIM + channel, mask=channel < DIM, other=0.0)
    position = tl.load(positions + row).to(tl.int32)
    length = tl.max(position) + 1
    table = pages + sequence.to(tl.int64) * pages_stride
    keys = keys + group * DIM
    values = values + group * DIM
    merged = _empty(BQ, BD)
    for segment in range(index % num_splits, tl.cdiv(length, _SEGMENT), num_splits):
        own = _segment(query, position, keys, values, table, segment * _SEGMENT, length, scale, GROUPS * DIM, DIM)
        if parts is None:
            merged = _merge(merged, own)
        else:
            part = parts + (head * num_segments + segment) * (BD + 4)
            tl.store(part + BD, own[0], mask=is_pair)
            tl.store(part + BD + 1, own[1], mask=is_pair)
            tl.store(part[:, None] + channel, own[2], mask=is_pair[:, None])
    if parts is None:
        inside = is_pair[:, None] & (channel < DIM)
        tl.store(out + head[:, None] * DIM + channel, merged[2] / merged[1][:, None], mask=inside)


@triton.jit(do_not_specialize=["num_segments"])
def _merge_parts(
    parts: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    num_segments: tl.tensor,
    DIM: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    take_turn()
    row = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, BD)[None, :]
    merged = _empty(1, BD)
    head = row * tl.num_programs(1) + tl.program_id(1) + tl.arange(0, 1)
    for segment in tl.range(tl.load(positions + row).to(tl.int32) // _SEGMENT + 1, loop_unroll_factor=4):
        part = parts + (head * num_segments + segment) * (BD + 4)
        merged = _merge(merged, (tl.load(part + BD), tl.load(part + BD + 1), tl.load(part[:, None] + channel)))
    tl.store(out + head[:, None] * DIM + channel, merged[2] / merged[1][:, None], mask=channel < DIM)


def attention(queries: Tensor, keys: Tensor, values: Tensor, sequences: Sequences) -> Tensor:
    out = queries.new_empty(queries.shape)
    s = sequences
    _, num_groups, dim = keys.shape
    per_group = queries.shape[1] // num_groups
    num_segments = triton.cdiv(s.pages.shape[1], SEGMENT)
    num_pairs = s.max_rows * per_group
    padded = max(16, triton.next_power_of_2(dim))
    tile = attention_tile_for(num_pairs, num_groups * len(s.states), num_segments, dim, out.device)
    parts = out.new_empty(*out.shape[:2], num_segments, padded + 4, dtype=torch.float32) if tile.splits > 1 else None
    # Without this each tile shape may fuse other products into sums.
    options = {"enable_fp_fusion": False, "launch_pdl": can_overlap(out.device)}
    _attention[triton.cdiv(num_pairs, tile.pairs) * tile.splits, num_groups, len(s.states)](
        *(queries.contiguous(), keys, values, out, parts, s.starts, s.positions, s.pages, s.pages.stride(0)),
        *(tile.splits, num_segments, math.log2(math.e) / math.sqrt(dim), num_groups, per_group, dim, padded),
        **{"BQ": tile.pairs, "num_warps": tile.warps, "num_stages": tile.stages, **options},
    )
    if parts is not None:
        _merge_parts[out.shape[:2]](parts, out, s.positions, num_segments, dim, padded, num_warps=1, **options)
    return out
