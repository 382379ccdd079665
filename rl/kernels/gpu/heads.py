"""From a fused query-key-value row to attention's operands, and back for the gradient.

Order of summation: a head's norm adds its squares in a tree that depends on the head's size alone.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lockstep.rl.kernels.gpu.device import can_overlap, take_turn
from lockstep.rl.kernels.gpu.rowwise import load_fp32
from lockstep.rl.kernels.records import Heads, Rotation, Sequences


@triton.jit
def _position(
    positions: tl.tensor,
    rotary_offsets: tl.tensor,
    row: tl.tensor,
    frequency: tl.tensor,
    HEIGHTS: tl.constexpr,
    WIDTHS: tl.constexpr,
) -> tl.tensor:
    """Load a row's position or, if it has three axes, the one for each frequency.

    The axes are loaded as scalars. A gather could change the compiled layout, and with it the order of a norm's sum.
    """
    position = tl.load(positions + row)
    if rotary_offsets is not None:
        axes = rotary_offsets + 3 * row
        offset = tl.where((frequency % 3 == 1) & (frequency < 3 * HEIGHTS), tl.load(axes + 1), tl.load(axes))
        offset = tl.where((frequency % 3 == 2) & (frequency < 3 * WIDTHS), tl.load(axes + 2), offset)
        position = (position + offset).to(tl.int32)
    return position


@triton.jit
def _load_head(head: tl.tensor, bias: tl.tensor, column: tl.tensor, channel: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load channels of the head that begins at `column` of its fused row, with their bias if there is one."""
    x = load_fp32(head + channel, mask)
    if bias is not None:
        x += load_fp32(bias + column + channel, mask)
    return x


@triton.jit
def _rotated(
    head: tl.tensor,
    bias: tl.tensor,
    column: tl.tensor,
    gain: tl.tensor,
    frequencies: tl.tensor,
    position: tl.tensor,
    eps: tl.tensor,
    SCALE: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """Load one head, apply its norm if it has a gain, and then the rotary embedding."""
    channel = tl.arange(0, BLOCK_DIM)
    is_rotated = channel < 2 * HALF
    partner = tl.where(channel < HALF, channel + HALF, channel - HALF)
    x = _load_head(head, bias, column, channel, channel < DIM)
    x_partner = _load_head(head, bias, column, partner, is_rotated)
    if gain is not None:
        factor = tl.rsqrt(tl.sum(x * x) / DIM + eps)
        x = x * factor * load_fp32(gain + channel, channel < DIM)
        x_partner = x_partner * factor * load_fp32(gain + partner, is_rotated)
    angle = position.to(tl.float32) * load_fp32(frequencies + channel % HALF, is_rotated)
    rotated = x * tl.cos(angle) + tl.where(channel < HALF, -x_partner, x_partner) * tl.sin(angle)
    if SCALE != 1:
        rotated *= tl.where(is_rotated, SCALE, 1.0)
    return rotated


@triton.jit
def _split_heads(
    qkv: tl.tensor,
    written: tl.tensor,
    queries: tl.tensor,
    gates: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    bias: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    rotary_offsets: tl.tensor,
    eps: tl.tensor,
    SCALE: tl.constexpr,
    HEIGHTS: tl.constexpr,
    WIDTHS: tl.constexpr,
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
    position = _position(positions, rotary_offsets, row, channel % HALF, HEIGHTS, WIDTHS)
    mask = channel < DIM
    first = qkv + (row * GROUPS + group) * (PER_GROUP * (1 + GATED) + 2) * DIM
    first_column = group * (PER_GROUP * (1 + GATED) + 2) * DIM
    if index < PER_GROUP:
        query = first + index * DIM
        column = first_column + index * DIM
        head = ((row * GROUPS + group) * PER_GROUP + index) * DIM + channel
        rotated = _rotated(query, bias, column, query_gain, frequencies, position, eps, SCALE, DIM, HALF, BLOCK_DIM)
        tl.store(queries + head, rotated, mask=mask)
        if GATED:
            tl.store(gates + head, _load_head(query, bias, column, PER_GROUP * DIM + channel, mask), mask=mask)
    else:
        key = first + PER_GROUP * (1 + GATED) * DIM
        column = first_column + PER_GROUP * (1 + GATED) * DIM
        slot = (tl.load(written + row) * GROUPS + group) * DIM + channel
        rotated = _rotated(key, bias, column, key_gain, frequencies, position, eps, SCALE, DIM, HALF, BLOCK_DIM)
        tl.store(keys + slot, rotated, mask=mask)
        tl.store(values + slot, _load_head(key, bias, column, DIM + channel, mask), mask=mask)


def split_heads(
    qkv: Tensor, heads: Heads, rotation: Rotation, sequences: Sequences, keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    num_rows = len(qkv)
    num_gates = heads.num_query_heads if heads.gated else 0
    queries = qkv.new_empty(num_rows, heads.num_query_heads, heads.dim)
    gates = qkv.new_empty(num_rows, num_gates, heads.dim)
    _split_heads[num_rows, heads.num_groups, heads.per_group + 1](
        qkv.contiguous(),
        sequences.written,
        queries,
        gates,
        keys,
        values,
        **_head_arguments(heads, rotation, sequences),
        launch_pdl=can_overlap(qkv.device),
    )
    return queries, gates


def _head_arguments(heads: Heads, rotation: Rotation, sequences: Sequences) -> dict[str, Any]:
    """The arguments that the kernel and its gradient have in common."""
    offsets = sequences.rotary_offsets
    assert offsets is None or (rotation.mrope_section and offsets.is_contiguous())
    _, num_heights, num_widths = rotation.mrope_section or (0, 0, 0)
    return {
        "bias": rotation.bias,
        "query_gain": rotation.query_gain,
        "key_gain": rotation.key_gain,
        "frequencies": rotation.frequencies,
        "positions": sequences.positions,
        "rotary_offsets": offsets,
        "eps": rotation.eps,
        "SCALE": rotation.scale,
        "HEIGHTS": num_heights,
        "WIDTHS": num_widths,
        "GROUPS": heads.num_groups,
        "PER_GROUP": heads.per_group,
        "GATED": int(heads.gated),
        "DIM": heads.dim,
        "HALF": len(rotation.frequencies),
        "BLOCK_DIM": triton.next_power_of_2(heads.dim),
        "num_warps": 1,
    }


@triton.jit
def _unrotated(
    grad: tl.tensor,
    head: tl.tensor,
    bias: tl.tensor,
    column: tl.tensor,
    gain: tl.tensor,
    frequencies: tl.tensor,
    position: tl.tensor,
    eps: tl.tensor,
    SCALE: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """The gradient of `_rotated`: a turn the other way, and then back through the norm."""
    grad_x = _rotated(grad, None, column, None, frequencies, -position, eps, SCALE, DIM, HALF, BLOCK_DIM)
    channel = tl.arange(0, BLOCK_DIM)
    if gain is not None:
        x = _load_head(head, bias, column, channel, channel < DIM)
        factor = tl.rsqrt(tl.sum(x * x) / DIM + eps)
        unit = x * factor
        grad_x = grad_x * load_fp32(gain + channel, channel < DIM)
        grad_x = factor * (grad_x - unit * (tl.sum(grad_x * unit) / DIM))
    return grad_x


@triton.jit
def _join_gradients(
    qkv: tl.tensor,
    grad_queries: tl.tensor,
    grad_gates: tl.tensor,
    grad_keys: tl.tensor,
    grad_values: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    rotary_offsets: tl.tensor,
    eps: tl.tensor,
    SCALE: tl.constexpr,
    HEIGHTS: tl.constexpr,
    WIDTHS: tl.constexpr,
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
    position = _position(positions, rotary_offsets, row, channel % HALF, HEIGHTS, WIDTHS)
    mask = channel < DIM
    first = group * (PER_GROUP * (1 + GATED) + 2) * DIM
    first_column = tl.program_id(1) * (PER_GROUP * (1 + GATED) + 2) * DIM
    if index < PER_GROUP:
        offset = first + index * DIM
        column = first_column + index * DIM
        head = (group * PER_GROUP + index) * DIM
        grad_head = grad_queries + head
        grad = _unrotated(
            grad_head, qkv + offset, bias, column, query_gain, frequencies, position, eps, SCALE, DIM, HALF, BLOCK_DIM
        )
        if GATED:
            tl.store(
                out + offset + PER_GROUP * DIM + channel, tl.load(grad_gates + head + channel, mask=mask), mask=mask
            )
    else:
        offset = first + PER_GROUP * (1 + GATED) * DIM
        column = first_column + PER_GROUP * (1 + GATED) * DIM
        head = group * DIM
        grad_head = grad_keys + head
        grad = _unrotated(
            grad_head, qkv + offset, bias, column, key_gain, frequencies, position, eps, SCALE, DIM, HALF, BLOCK_DIM
        )
        tl.store(out + offset + DIM + channel, tl.load(grad_values + head + channel, mask=mask), mask=mask)
    tl.store(out + offset + channel, grad, mask=mask)


def split_heads_gradient(
    grads: Sequence[Tensor], qkv: Tensor, heads: Heads, rotation: Rotation, sequences: Sequences
) -> Tensor:
    out = qkv.new_empty(qkv.shape)
    grad_queries, grad_gates, grad_keys, grad_values = grads
    _join_gradients[len(qkv), heads.num_groups, heads.per_group + 1](
        qkv.contiguous(),
        grad_queries.contiguous(),
        grad_gates.contiguous(),
        grad_keys.contiguous(),
        grad_values.contiguous(),
        out,
        **_head_arguments(heads, rotation, sequences),
    )
    return out
