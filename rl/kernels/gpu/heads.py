"""Softmax attention.

Order of summation: an online softmax over blocks of 64 keys, counted from position 0 and visited in order. Scores,
weighted values and the denominator (a product with ones) all go through `tl.dot`. A block beyond a query's position
adds exact zeros, so it does not matter which other queries share its tile.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from rl.kernels.gpu.device import has_large_shared_memory
from rl.kernels.gpu.rowwise import load_fp32
from rl.kernels.records import Heads, Rotation, Sequences

_KEY_BLOCK = tl.constexpr(64)


@triton.jit
def _rotated(
    head: tl.tensor,
    gain: tl.tensor,
    frequencies: tl.tensor,
    position: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BD: tl.constexpr,
) -> tl.tensor:
    channel = tl.arange(0, BD)
    turns, partner = channel < 2 * HALF, tl.where(channel < HALF, channel + HALF, channel - HALF)
    own, other = load_fp32(head + channel, channel < DIM), load_fp32(head + partner, turns)
    if gain is not None:
        factor = tl.rsqrt(tl.sum(own * own) / DIM + eps)
        own = own * factor * load_fp32(gain + channel, channel < DIM)
        other = other * factor * load_fp32(gain + partner, turns)
    angle = position.to(tl.float32) * load_fp32(frequencies + channel % HALF, turns)
    return own * tl.cos(angle) + tl.where(channel < HALF, -other, other) * tl.sin(angle)


@triton.jit
def _split_heads(
    qkv: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    written: tl.tensor,
    queries: tl.tensor,
    gates: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    eps: tl.tensor,
    GROUPS: tl.constexpr,
    PER_GROUP: tl.constexpr,
    GATED: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """One program per query head and its gate, and one more per group for the key and the value."""
    row, group, index = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    channel, position = tl.arange(0, BD), tl.load(positions + row)
    inside = channel < DIM
    first = qkv + (row * GROUPS + group) * (PER_GROUP * (1 + GATED) + 2) * DIM
    if index < PER_GROUP:
        query, head = first + index * DIM, ((row * GROUPS + group) * PER_GROUP + index) * DIM + channel
        tl.store(queries + head, _rotated(query, query_gain, frequencies, position, eps, DIM, HALF, BD), mask=inside)
        if GATED:
            tl.store(gates + head, tl.load(query + PER_GROUP * DIM + channel, mask=inside), mask=inside)
    else:
        key, slot = first + PER_GROUP * (1 + GATED) * DIM, (tl.load(written + row) * GROUPS + group) * DIM + channel
        tl.store(keys + slot, _rotated(key, key_gain, frequencies, position, eps, DIM, HALF, BD), mask=inside)
        tl.store(values + slot, tl.load(key + DIM + channel, mask=inside), mask=inside)


def split_heads(
    qkv: Tensor, heads: Heads, rotation: Rotation, sequences: Sequences, keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    queries, gates = (qkv.new_empty(len(qkv), heads.num_groups * n, heads.dim) for n in heads.sections[:2])
    _split_heads[len(qkv), heads.num_groups, heads.per_group + 1](
        *(qkv.contiguous(), rotation.query_gain, rotation.key_gain, rotation.frequencies),
        *(sequences.positions, sequences.written, queries, gates, keys, values, rotation.eps),
        *(heads.num_groups, heads.per_group, int(heads.gated), heads.dim, len(rotation.frequencies)),
        BD=triton.next_power_of_2(heads.dim),
        num_warps=1,
    )
    return queries, gates


@triton.jit(do_not_specialize=["pages_stride"])
def _attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    pages_stride: tl.tensor,
    scale: tl.tensor,
    GROUPS: tl.constexpr,
    PER_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BQ: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """A tile holds BQ (row, query head) pairs of one sequence that share a key-value head."""
    sequence, group = tl.program_id(2), tl.program_id(1)
    start, tile = tl.load(starts + sequence), tl.num_programs(0) - 1 - tl.program_id(0)  # longest tiles first
    num_pairs = (tl.load(starts + sequence + 1) - start) * PER_GROUP
    if tile * BQ >= num_pairs:
        return
    pair, channel = tl.minimum(tile * BQ + tl.arange(0, BQ), num_pairs - 1), tl.arange(0, BD)
    row = (start + pair // PER_GROUP).to(tl.int64)
    head = ((row * GROUPS + group) * PER_GROUP + pair % PER_GROUP)[:, None] * DIM + channel[None, :]
    query = tl.load(queries + head, mask=channel[None, :] < DIM, other=0.0)
    position = tl.load(positions + row).to(tl.int32)
    length, table = tl.max(position) + 1, pages + sequence.to(tl.int64) * pages_stride

    top, denominator = tl.full((BQ,), -1e30, tl.float32), tl.zeros((BQ,), tl.float32)
    mixed, ones = tl.zeros((BQ, BD), tl.float32), tl.full((_KEY_BLOCK, 16), 1.0, tl.bfloat16)
    for first in range(0, length, _KEY_BLOCK):
        key = first + tl.arange(0, _KEY_BLOCK)
        slot = tl.load(table + key, mask=key < length, other=0).to(tl.int64)
        at = (slot * GROUPS + group)[:, None] * DIM + channel[None, :]
        present = (key[:, None] < length) & (channel[None, :] < DIM)
        scores = tl.dot(query, tl.trans(tl.load(keys + at, mask=present, other=0.0))) * scale
        scores = tl.where(key[None, :] <= position[:, None], scores, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]).to(tl.bfloat16), tl.exp2(top - new_top)
        denominator = tl.fma(denominator, fade, tl.max(tl.dot(weights, ones), 1))
        mixed = tl.dot(weights, tl.load(values + at, mask=present, other=0.0), mixed * fade[:, None])
        top = new_top
    inside = (tile * BQ + tl.arange(0, BQ) < num_pairs)[:, None] & (channel[None, :] < DIM)
    tl.store(out + head, mixed / denominator[:, None], mask=inside)


def attention(queries: Tensor, keys: Tensor, values: Tensor, sequences: Sequences) -> Tensor:
    out, (_, num_groups, dim) = queries.new_empty(queries.shape), keys.shape
    per_group, large_memory = queries.shape[1] // num_groups, has_large_shared_memory(queries.device)
    num_pairs = sequences.max_rows * per_group
    tile = 16 if num_pairs <= 16 else 128 if large_memory else 32
    _attention[triton.cdiv(num_pairs, tile), num_groups, len(sequences.states)](
        *(queries.contiguous(), keys, values, out),
        *(sequences.starts, sequences.positions, sequences.pages, sequences.pages.stride(0)),
        *(math.log2(math.e) / math.sqrt(dim), num_groups, per_group, dim, tile, max(16, triton.next_power_of_2(dim))),
        num_warps=8 if tile == 128 else 4,
        num_stages=2 if large_memory or dim <= 128 else 1,
        enable_fp_fusion=False,  # else each tile shape may fuse other products into sums
    )
    return out
