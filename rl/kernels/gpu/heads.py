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
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """Load one head, apply its norm if it has a gain, and then the rotary embedding."""
    channel = tl.arange(0, BLOCK_DIM)
    is_rotated = channel < 2 * HALF
    partner = tl.where(channel < HALF, channel + HALF, channel - HALF)
    x = load_fp32(head + channel, channel < DIM)
    x_partner = load_fp32(head + partner, is_rotated)
    if gain is not None:
        factor = tl.rsqrt(tl.sum(x * x) / DIM + eps)
        x = x * factor * load_fp32(gain + channel, channel < DIM)
        x_partner = x_partner * factor * load_fp32(gain + partner, is_rotated)
    angle = position.to(tl.float32) * load_fp32(frequencies + channel % HALF, is_rotated)
    return x * tl.cos(angle) + tl.where(channel < HALF, -x_partner, x_partner) * tl.sin(angle)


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
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Split one query head and its gate out of a row. Each group's last program stores the key and the value."""
    take_turn()
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1)
    index = tl.program_id(2)
    channel = tl.arange(0, BLOCK_DIM)
    position = tl.load(positions + row)
    mask = channel < DIM
    first = qkv + (row * GROUPS + group) * (PER_GROUP * (1 + GATED) + 2) * DIM
    if index < PER_GROUP:
        query = first + index * DIM
        head = ((row * GROUPS + group) * PER_GROUP + index) * DIM + channel
        tl.store(
            queries + head, _rotated(query, query_gain, frequencies, position, eps, DIM, HALF, BLOCK_DIM), mask=mask
        )
        if GATED:
            tl.store(gates + head, tl.load(query + PER_GROUP * DIM + channel, mask=mask), mask=mask)
    else:
        key = first + PER_GROUP * (1 + GATED) * DIM
        slot = (tl.load(written + row) * GROUPS + group) * DIM + channel
        tl.store(keys + slot, _rotated(key, key_gain, frequencies, position, eps, DIM, HALF, BLOCK_DIM), mask=mask)
        tl.store(values + slot, tl.load(key + DIM + channel, mask=mask), mask=mask)


def split_heads(
    qkv: Tensor, heads: Heads, rotation: Rotation, sequences: Sequences, keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    num_rows = len(qkv)
    num_gates = heads.num_query_heads if heads.gated else 0
    queries = qkv.new_empty(num_rows, heads.num_query_heads, heads.dim)
    gates = qkv.new_empty(num_rows, num_gates, heads.dim)
    _split_heads[num_rows, heads.num_groups, heads.per_group + 1](
        qkv.contiguous(),
        rotation.query_gain,
        rotation.key_gain,
        rotation.frequencies,
        sequences.positions,
        sequences.written,
        queries,
        gates,
        keys,
        values,
        rotation.eps,
        GROUPS=heads.num_groups,
        PER_GROUP=heads.per_group,
        GATED=int(heads.gated),
        DIM=heads.dim,
        HALF=len(rotation.frequencies),
        BLOCK_DIM=triton.next_power_of_2(heads.dim),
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
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """The gradient of `_rotated`: a turn the other way, and then back through the norm."""
    grad_x = _rotated(grad, None, frequencies, -position, eps, DIM, HALF, BLOCK_DIM)
    channel = tl.arange(0, BLOCK_DIM)
    if gain is not None:
        x = load_fp32(head + channel, channel < DIM)
        factor = tl.rsqrt(tl.sum(x * x) / DIM + eps)
        unit = x * factor
        grad_x = grad_x * load_fp32(gain + channel, channel < DIM)
        grad_x = factor * (grad_x - unit * (tl.sum(grad_x * unit) / DIM))
    return grad_x


@triton.jit
def _join_gradients(
    qkv: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    grad_queries: tl.tensor,
    grad_gates: tl.tensor,
    grad_keys: tl.tensor,
    grad_values: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    GROUPS: tl.constexpr,
    PER_GROUP: tl.constexpr,
    GATED: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """The gradient of `_split_heads`, with the same programs."""
    row = tl.program_id(0).to(tl.int64)
    index = tl.program_id(2)
    channel = tl.arange(0, BLOCK_DIM)
    group = row * GROUPS + tl.program_id(1)
    position = tl.load(positions + row)
    mask = channel < DIM
    first = group * (PER_GROUP * (1 + GATED) + 2) * DIM
    if index < PER_GROUP:
        offset = first + index * DIM
        head = (group * PER_GROUP + index) * DIM
        grad = _unrotated(
            grad_queries + head, qkv + offset, query_gain, frequencies, position, eps, DIM, HALF, BLOCK_DIM
        )
        if GATED:
            tl.store(
                out + offset + PER_GROUP * DIM + channel, tl.load(grad_gates + head + channel, mask=mask), mask=mask
            )
    else:
        offset = first + PER_GROUP * (1 + GATED) * DIM
        head = group * DIM
        grad = _unrotated(grad_keys + head, qkv + offset, key_gain, frequencies, position, eps, DIM, HALF, BLOCK_DIM)
        tl.store(out + offset + DIM + channel, tl.load(grad_values + head + channel, mask=mask), mask=mask)
    tl.store(out + offset + channel, grad, mask=mask)


def split_heads_gradient(
    grads: Sequence[Tensor], qkv: Tensor, heads: Heads, rotation: Rotation, sequences: Sequences
) -> Tensor:
    out = qkv.new_empty(qkv.shape)
    grad_queries, grad_gates, grad_keys, grad_values = grads
    _join_gradients[len(qkv), heads.num_groups, heads.per_group + 1](
        qkv.contiguous(),
        rotation.query_gain,
        rotation.key_gain,
        rotation.frequencies,
        sequences.positions,
        grad_queries.contiguous(),
        grad_gates.contiguous(),
        grad_keys.contiguous(),
        grad_values.contiguous(),
        out,
        rotation.eps,
        GROUPS=heads.num_groups,
        PER_GROUP=heads.per_group,
        GATED=int(heads.gated),
        DIM=heads.dim,
        HALF=len(rotation.frequencies),
        BLOCK_DIM=triton.next_power_of_2(heads.dim),
        num_warps=1,
    )
    return out
