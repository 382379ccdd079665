"""How the delta rule's state lies in the pool.

A head's value channels are independent, so it is cut into parts, each with a program and a slot of its own. A slot has
the state at the last chunk boundary, and the keys, values and gates of the pending tokens since. So most decode steps
write one token and not a state. The state has 24 bits, which leaves room for those tokens in what fp32 would take. Its
bf16 rounding, which is all that a token reads, lies apart from its low bytes. Zeros are the empty state. A slot
does not say how many tokens are pending: that follows from the position of the next.
"""

from typing import NamedTuple

import triton
import triton.language as tl

PART_VALUES = 64
MAX_CHUNK = 16
TILE = tl.constexpr(MAX_CHUNK)  # a chunk's tokens in a tile, with padding if the chunk is shorter


class Sizes(NamedTuple):
    """A layer's sizes, which the kernels take as one constant."""

    key_heads: int
    heads: int
    parts: int  # of a head
    key_dim: int
    value_dim: int  # of a part
    block_keys: int  # `key_dim` with padding
    block_values: int
    width: int  # of a row of queries, keys and values
    chunk: int


def sizes_of(num_key_heads: int, num_heads: int, key_dim: int, value_dim: int) -> Sizes:
    """Choose the longest chunk whose pending tokens fit a slot. Only toy models get less than MAX_CHUNK."""
    part_values = value_dim if value_dim % PART_VALUES else PART_VALUES
    spare_bytes = part_values * key_dim
    token_bytes = 2 * (key_dim + part_values) + 2 * 4
    chunk = MAX_CHUNK
    while (chunk - 1) * token_bytes > spare_bytes:
        chunk //= 2
    return Sizes(
        key_heads=num_key_heads,
        heads=num_heads,
        parts=value_dim // part_values,
        key_dim=key_dim,
        value_dim=part_values,
        block_keys=max(16, triton.next_power_of_2(key_dim)),
        block_values=max(16, triton.next_power_of_2(part_values)),
        width=2 * num_key_heads * key_dim + num_heads * value_dim,
        chunk=chunk,
    )


class Tokens(NamedTuple):
    """What one part of a head needs of some tokens: a tile of each, or pointers to the first token's."""

    k: tl.tensor
    v: tl.tensor
    log_decay: tl.tensor
    beta: tl.tensor


class Slot(NamedTuple):
    high: tl.tensor  # [value dim, key dim] bf16
    low: tl.tensor  # the same in int8
    pending: Tokens


@triton.jit
def find_slot(pool: tl.tensor, index: tl.tensor, part: tl.tensor, SIZES: tl.constexpr) -> Slot:
    """`part` counts through all heads."""
    CELLS: tl.constexpr = SIZES.value_dim * SIZES.key_dim
    MAX_PENDING: tl.constexpr = SIZES.chunk - 1
    first = pool + (index.to(tl.int64) * SIZES.heads * SIZES.parts + part) * CELLS
    high = first.to(tl.pointer_type(tl.bfloat16))
    keys = high + CELLS
    values = keys + MAX_PENDING * SIZES.key_dim
    low = (values + MAX_PENDING * SIZES.value_dim).to(tl.pointer_type(tl.int8))
    beta = first + (CELLS - MAX_PENDING)
    return Slot(high, low, Tokens(keys, values, beta - MAX_PENDING, beta))


@triton.jit
def round_state(state: tl.tensor) -> tl.tensor:
    """Keep 24 bits, and take the middle of what the others could add. That has no bias, and is never a tie in bf16."""
    return (state.to(tl.int32, bitcast=True) & ~0xFF | 0x80).to(tl.float32, bitcast=True)


@triton.jit
def _cells(SIZES: tl.constexpr) -> tl.tuple:
    """Compute the offsets and the mask of a state."""
    value_channel = tl.arange(0, SIZES.block_values)[:, None]
    key_channel = tl.arange(0, SIZES.block_keys)[None, :]
    mask = (value_channel < SIZES.value_dim) & (key_channel < SIZES.key_dim)
    return value_channel * SIZES.key_dim + key_channel, mask


@triton.jit
def load_high(slot: Slot, exists: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Load the state's bf16 rounding, or zeros if the slot does not exist."""
    cell, mask = _cells(SIZES)
    return tl.load(slot.high + cell, mask=mask & exists, other=0.0)


@triton.jit
def load_state(slot: Slot, exists: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Load the whole state. A low byte is negative just if `high` was rounded away from zero."""
    cell, mask = _cells(SIZES)
    high = load_high(slot, exists, SIZES).to(tl.int16, bitcast=True).to(tl.int32)
    low = tl.load(slot.low + cell, mask=mask & exists, other=0).to(tl.int32)
    return round_state(((high << 16) + (low << 8)).to(tl.float32, bitcast=True))


@triton.jit
def store_state(slot: Slot, state: tl.tensor, SIZES: tl.constexpr) -> None:
    cell, mask = _cells(SIZES)
    tl.store(slot.high + cell, state.to(tl.bfloat16), mask=mask)
    tl.store(slot.low + cell, (state.to(tl.int32, bitcast=True) >> 8).to(tl.int8), mask=mask)


class Span(NamedTuple):
    """The tokens of a sequence that a call works on: the pending ones, and then its new rows. They count from 0."""

    slot: tl.tensor  # its index, or -1
    num_pending: tl.tensor
    num_tokens: tl.tensor
    first_row: tl.tensor  # the row that token 0 would have in the batch
    first_chunk: tl.tensor  # where its chunks begin among those of the batch


@triton.jit
def find_span(
    starts: tl.tensor, positions: tl.tensor, states: tl.tensor, sequence: tl.tensor, SIZES: tl.constexpr
) -> Span:
    """Without `starts`, each sequence has one row."""
    start = sequence if starts is None else tl.load(starts + sequence)
    end = sequence + 1 if starts is None else tl.load(starts + sequence + 1)
    slot = tl.load(states + sequence)
    position = tl.load(positions + start, mask=start < end, other=0).to(tl.int32)
    num_pending = tl.where(slot >= 0, position % SIZES.chunk, 0)
    first_chunk = start // SIZES.chunk + 2 * sequence  # either end of a sequence may add a chunk
    return Span(slot, num_pending, num_pending + end - start, (start - num_pending).to(tl.int64), first_chunk)


@triton.jit
def _find_tokens(
    new: tl.tensor,
    pending: tl.tensor,
    span: Span,
    chunk: tl.tensor,
    NEW_STRIDE: tl.constexpr,
    PENDING_STRIDE: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """Point to each token of a chunk, in the batch or in the slot, and say which exist."""
    index = tl.arange(0, TILE)
    token = chunk * SIZES.chunk + index
    pointers = new + (span.first_row + token) * NEW_STRIDE
    exists = (index < SIZES.chunk) & (token < span.num_tokens)
    if pending is None:
        exists &= token >= span.num_pending
    else:
        pointers = tl.where(token < span.num_pending, pending + index * PENDING_STRIDE, pointers)
    return pointers, exists


@triton.jit
def _load_rows(rows: tl.tensor, exists: tl.tensor, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, BLOCK_DIM)[None, :]
    return tl.load(rows[:, None] + channel, mask=exists[:, None] & (channel < DIM), other=0.0)


@triton.jit
def load_chunk(
    queries: tl.tensor, new: Tokens, slot: Slot, span: Span, chunk: tl.tensor, SIZES: tl.constexpr
) -> tl.tuple:
    """Load a chunk's queries, and its `Tokens`. Those yet to come are zeros, and so are the pending ones' queries."""
    pending = slot.pending
    q_rows, is_new = _find_tokens(queries, None, span, chunk, SIZES.width, 0, SIZES)
    k_rows, exists = _find_tokens(new.k, pending.k, span, chunk, SIZES.width, SIZES.key_dim, SIZES)
    v_rows, exists = _find_tokens(new.v, pending.v, span, chunk, SIZES.width, SIZES.value_dim, SIZES)
    log_decays, exists = _find_tokens(new.log_decay, pending.log_decay, span, chunk, SIZES.heads, 1, SIZES)
    betas, exists = _find_tokens(new.beta, pending.beta, span, chunk, SIZES.heads, 1, SIZES)
    return _load_rows(q_rows, is_new, SIZES.key_dim, SIZES.block_keys), Tokens(
        _load_rows(k_rows, exists, SIZES.key_dim, SIZES.block_keys),
        _load_rows(v_rows, exists, SIZES.value_dim, SIZES.block_values),
        tl.load(log_decays, mask=exists, other=0.0),
        tl.load(betas, mask=exists, other=0.0),
    )


@triton.jit
def store_pending(slot: Slot, tokens: Tokens, first: tl.tensor, end: tl.tensor, SIZES: tl.constexpr) -> None:
    """Store a chunk's tokens from `first` to `end`."""
    index = tl.arange(0, TILE)
    is_kept = (index >= first) & (index < end)
    _store_rows(slot.pending.k, tokens.k, is_kept, SIZES.key_dim)
    _store_rows(slot.pending.v, tokens.v, is_kept, SIZES.value_dim)
    tl.store(slot.pending.log_decay + index, tokens.log_decay, mask=is_kept)
    tl.store(slot.pending.beta + index, tokens.beta, mask=is_kept)


@triton.jit
def _store_rows(first: tl.tensor, rows: tl.tensor, is_kept: tl.tensor, DIM: tl.constexpr) -> None:
    channel = tl.arange(0, rows.shape[1])[None, :]
    tl.store(first + tl.arange(0, TILE)[:, None] * DIM + channel, rows, mask=is_kept[:, None] & (channel < DIM))
