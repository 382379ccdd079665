"""From a fused query-key-value row to attention's operands, and back for the gradient.

Order of summation: a head's norm adds its squares in a tree that depends on the head's size alone.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from rl.kernels.gpu.device import can_overlap, take_turn
from rl.kernels.gpu.rowwise import load_fp32
from rl.kernels.records import Heads, Rotation, Sequences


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
    take_turn()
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
        launch_pdl=can_overlap(qkv.device),
    )
    return queries, gates


@triton.jit
def _unrotated(
    grad: tl.tensor,
    head: tl.tensor,
    gain: tl.tensor,
    frequencies: tl.tensor,
    position: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BD: tl.constexpr,
) -> tl.tensor:
    """The gradient of `_rotated`: a turn the other way, and then back through the norm."""
    g, channel = _rotated(grad, None, frequencies, -position, eps, DIM, HALF, BD), tl.arange(0, BD)
    if gain is not None:
        own = load_fp32(head + channel, channel < DIM)
        factor = tl.rsqrt(tl.sum(own * own) / DIM + eps)
        unit, g = own * factor, g * load_fp32(gain + channel, channel < DIM)
        g = factor * (g - unit * (tl.sum(g * unit) / DIM))
    return g


@triton.jit
def _join_gradients(
    qkv: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    queries: tl.tensor,
    gates: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    GROUPS: tl.constexpr,
    PER_GROUP: tl.constexpr,
    GATED: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    row, index, channel = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.arange(0, BD)
    group, position, inside = row * GROUPS + tl.program_id(1), tl.load(positions + row), channel < DIM
    first = group * (PER_GROUP * (1 + GATED) + 2) * DIM
    if index < PER_GROUP:
        at, head = first + index * DIM, (group * PER_GROUP + index) * DIM
        grad = _unrotated(queries + head, qkv + at, query_gain, frequencies, position, eps, DIM, HALF, BD)
        if GATED:
            tl.store(out + at + PER_GROUP * DIM + channel, tl.load(gates + head + channel, mask=inside), mask=inside)
    else:
        at, head = first + PER_GROUP * (1 + GATED) * DIM, group * DIM
        grad = _unrotated(keys + head, qkv + at, key_gain, frequencies, position, eps, DIM, HALF, BD)
        tl.store(out + at + DIM + channel, tl.load(values + head + channel, mask=inside), mask=inside)
    tl.store(out + at + channel, grad, mask=inside)


def split_heads_gradient(
    grads: Sequence[Tensor], qkv: Tensor, heads: Heads, rotation: Rotation, sequences: Sequences
) -> Tensor:
    out = qkv.new_empty(qkv.shape)
    _join_gradients[len(qkv), heads.num_groups, heads.per_group + 1](
        *(qkv.contiguous(), rotation.query_gain, rotation.key_gain, rotation.frequencies, sequences.positions),
        *(*(grad.contiguous() for grad in grads), out, rotation.eps),
        *(heads.num_groups, heads.per_group, int(heads.gated), heads.dim, len(rotation.frequencies)),
        BD=triton.next_power_of_2(heads.dim),
        num_warps=1,
    )
    return out
