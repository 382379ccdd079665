"""From a fused query-key-value row to attention's operands, and back for the gradient.

Order of summation: a head's norm adds its squares in a tree that depends on the head's size alone.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from lockstep.rl.kernels.gpu.device import can_overlap, take_turn
from lockstep.rl.kernels.gpu.rowwise import load_fp32
from lockstep.rl.kernels.records import Heads, Rotation, Sequences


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
    turns = channel < 2 * HALF
    partner = tl.where(channel < HALF, channel + HALF, channel - HALF)
    own = load_fp32(head + channel, channel < DIM)
    other = load_fp32(head + partner, turns)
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
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1)
    index = tl.program_id(2)
    channel = tl.arange(0, BD)
    position = tl.load(positions + row)
    inside = channel < DIM
    first = qkv + (row * GROUPS + group) * (PER_GROUP * (1 + GATED) + 2) * DIM
    if index < PER_GROUP:
        query = first + index * DIM
        head = ((row * GROUPS + group) * PER_GROUP + index) * DIM + channel
        tl.store(queries + head, _rotated(query, query_gain, frequencies, position, eps, DIM, HALF, BD), mask=inside)
        if GATED:
            tl.store(gates + head, tl.load(query + PER_GROUP * DIM + channel, mask=inside), mask=inside)
    else:
        key = first + PER_GROUP * (1 + GATED) * DIM
        slot = (tl.load(written + row) * GROUPS + group) * DIM + channel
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
    g = _rotated(grad, None, frequencies, -position, eps, DIM, HALF, BD)
    channel = tl.arange(0, BD)
    if gain is not None:
        own = load_fp32(head + channel, channel < DIM)
        factor = tl.rsqrt(tl.sum(own * own) / DIM + eps)
        unit = own * factor
        g = g * load_fp32(gain + channel, channel < DIM)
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
    row = tl.program_id(0).to(tl.int64)
    index = tl.program_id(2)
    channel = tl.arange(0, BD)
    group = row * GROUPS + tl.program_id(1)
    position = tl.load(positions + row)
    inside = channel < DIM
    first = group * (PER_GROUP * (1 + GATED) + 2) * DIM
    if index < PER_GROUP:
        at = first + index * DIM
        head = (group * PER_GROUP + index) * DIM
        grad = _unrotated(queries + head, qkv + at, query_gain, frequencies, position, eps, DIM, HALF, BD)
        if GATED:
            tl.store(out + at + PER_GROUP * DIM + channel, tl.load(gates + head + channel, mask=inside), mask=inside)
    else:
        at = first + PER_GROUP * (1 + GATED) * DIM
        head = group * DIM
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
