"""The gated delta rule, in chunks of 16 positions that are counted from a sequence's first token.

Order of summation: the state advances once a chunk, by one product over its tokens. A token reads the bf16 rounding of
the state before its chunk, and the chunk's earlier tokens through two triangular matrices. Later tokens add exact zeros
there, so a decode step computes its unfinished chunk again and gets the bits of a whole one. Every sum but that of the
log decays goes through `tl.dot`.

For a chunk's queries Q, keys K and values V, with the state S and the decay D from the chunk's start to each token:

    writes = solve @ (V - D * K @ S.T)
    out = D * Q @ S.T + attend @ writes
    S = D[-1] * S + (D[-1] / D * writes).T @ K

The kernels hold the writes and the output transposed, so that each product's result is the next one's left operand.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from lockstep.rl.kernels.gpu.delta_slots import (
    MAX_CHUNK,
    TILE,
    Span,
    Tokens,
    find_slot,
    find_span,
    load_chunk,
    load_high,
    load_state,
    round_state,
    sizes_of,
    store_pending,
    store_state,
)
from lockstep.rl.kernels.gpu.device import can_overlap, prefetch, take_turn
from lockstep.rl.kernels.gpu.rowwise import load_fp32
from lockstep.rl.kernels.records import Sequences

MAX_REGISTERS = 128  # of the kernels that wait for memory, so that more of their programs run together


@triton.jit
def _delta_gates(
    beta_alpha: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    stride: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    take_turn()
    row = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BLOCK_HEADS)
    mask = head < HEADS
    source = beta_alpha + row * stride + head
    step = load_fp32(source + HEADS, mask) + load_fp32(dt_bias + head, mask)
    softplus = tl.where(step > 20, step, libdevice.log1p(tl.exp(step)))
    tl.store(log_decay + row * HEADS + head, -tl.exp(load_fp32(a_log + head, mask)) * softplus, mask=mask)
    tl.store(beta + row * HEADS + head, tl.sigmoid(load_fp32(source, mask)), mask=mask)


def delta_gates(beta_alpha: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    num_rows = len(beta_alpha)
    num_heads = len(a_log)
    log_decay = beta_alpha.new_empty(num_rows, num_heads, dtype=torch.float32)
    beta = beta_alpha.new_empty(num_rows, num_heads, dtype=torch.float32)
    _delta_gates[(num_rows,)](
        beta_alpha,
        a_log,
        dt_bias,
        log_decay,
        beta,
        stride=beta_alpha.stride(0),
        HEADS=num_heads,
        BLOCK_HEADS=triton.next_power_of_2(num_heads),
        num_warps=1,
        launch_pdl=can_overlap(beta.device),
    )
    return log_decay, beta


@triton.jit
def _find_part(qkv: tl.tensor, log_decay: tl.tensor, beta: tl.tensor, part: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """Point to a part's queries and `Tokens` in the batch's first row."""
    KEY_WIDTH: tl.constexpr = SIZES.key_heads * SIZES.key_dim
    head = part // SIZES.parts
    queries = qkv + head // (SIZES.heads // SIZES.key_heads) * SIZES.key_dim
    values = qkv + 2 * KEY_WIDTH + part * SIZES.value_dim
    return queries, Tokens(queries + KEY_WIDTH, values, log_decay + head, beta + head)


class _Prepared(NamedTuple):
    """All of a chunk that does not depend on the state, or pointers to it."""

    solve: tl.tensor  # transposed, as is `attend`
    attend: tl.tensor
    since_start: tl.tensor  # the decay from the chunk's start to each token
    until_end: tl.tensor
    whole_decay: tl.tensor


@triton.jit
def _find_prepared(
    triangles: tl.tensor, decays: tl.tensor, span: Span, chunk: tl.tensor, part: tl.tensor, SIZES: tl.constexpr
) -> _Prepared:
    index = (span.first_chunk + chunk).to(tl.int64) * SIZES.heads + part // SIZES.parts
    token = tl.arange(0, TILE)
    triangles += 2 * index * TILE * TILE + token[:, None] * TILE + token[None, :]
    decays += 2 * index * TILE
    return _Prepared(
        triangles, triangles + TILE * TILE, decays + token, decays + TILE + token, decays + SIZES.chunk - 1
    )


@triton.jit
def _load_prepared(pointers: _Prepared) -> _Prepared:
    return _Prepared(
        tl.load(pointers.solve),
        tl.load(pointers.attend),
        tl.load(pointers.since_start),
        tl.load(pointers.until_end),
        tl.load(pointers.whole_decay),
    )


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """Invert the identity plus a strictly lower triangle, by joining the inverses of ever larger diagonal blocks.

    With keys of unit length no entry exceeds 1, so fp16 holds them all.
    """
    row = tl.arange(0, TILE)[:, None]
    column = tl.arange(0, TILE)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row // 2 == column // 2, -lower, 0.0))
    for level in tl.static_range(1, 4):
        blocks = inverse.to(tl.float16)
        between_blocks = tl.where((row ^ column) >> level == 1, -lower, 0.0).to(tl.float16)
        inverse = tl.dot(tl.dot(blocks, between_blocks).to(tl.float16), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize_on_alignment=["log_decay", "beta", "starts", "positions", "states"])
def _prepare_chunks(
    qkv: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    pool: tl.tensor,
    triangles: tl.tensor,
    decays: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    states: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    """Prepare one head in some chunks of a sequence. Every batch runs the same binary, which fixes the decays' sums."""
    take_turn()
    part = tl.program_id(0) * SIZES.parts
    span = find_span(starts, positions, states, tl.program_id(2), SIZES)
    queries, new = _find_part(qkv, log_decay, beta, part, SIZES)
    slot = find_slot(pool, span.slot, part, SIZES)
    token = tl.arange(0, TILE)
    row = token[:, None]
    column = token[None, :]
    for chunk in tl.range(tl.program_id(1), tl.cdiv(span.num_tokens, SIZES.chunk), tl.num_programs(1), num_stages=1):
        q, tokens = load_chunk(queries, new, slot, span, chunk, SIZES)
        since_start = tl.cumsum(tokens.log_decay, 0)
        whole = tl.sum(tl.where(token == SIZES.chunk - 1, since_start, 0.0))
        between = tl.exp(tl.where(row >= column, since_start[:, None] - since_start[None, :], -float("inf")))
        overlaps = tl.dot(tokens.k, tokens.k.T) * between * tokens.beta[:, None]
        solve = _invert(tl.where(row > column, overlaps, 0.0)) * tokens.beta[None, :]
        attend = tl.dot(q, tokens.k.T) * between

        prepared = _find_prepared(triangles, decays, span, chunk, part, SIZES)
        tl.store(prepared.solve, solve.to(tl.bfloat16).T)
        tl.store(prepared.attend, attend.to(tl.bfloat16).T)
        tl.store(prepared.since_start, tl.exp(since_start))
        tl.store(prepared.until_end, tl.exp(whole - since_start))


@triton.jit
def _mix(high: tl.tensor, q: tl.tensor, tokens: Tokens, prepared: _Prepared) -> tl.tuple:
    """Compute a chunk's unscaled outputs and its writes, both as [values, tokens]."""
    since_start = prepared.since_start[None, :]
    recalled = tl.dot(high, tokens.k.T)
    earlier_chunks = tl.dot(high, q.T)
    errors = tokens.v.T.to(tl.float32) - recalled * since_start
    writes = tl.dot(errors.to(tl.bfloat16), prepared.solve)
    return tl.dot(writes.to(tl.bfloat16), prepared.attend, earlier_chunks * since_start), writes


@triton.jit
def _advance(state: tl.tensor, writes: tl.tensor, tokens: Tokens, prepared: _Prepared) -> tl.tensor:
    """Take the state through a whole chunk."""
    remaining = (writes * prepared.until_end[None, :]).to(tl.bfloat16)
    return round_state(tl.dot(remaining, tokens.k, state * prepared.whole_decay))


@triton.jit
def _store_outputs(
    out: tl.tensor, outputs: tl.tensor, span: Span, chunk: tl.tensor, part: tl.tensor, SIZES: tl.constexpr
) -> None:
    index = tl.arange(0, TILE)[None, :]
    channel = tl.arange(0, SIZES.block_values)[:, None]
    token = chunk * SIZES.chunk + index
    is_new = (index < SIZES.chunk) & (token >= span.num_pending) & (token < span.num_tokens)
    rows = out + ((span.first_row + token) * SIZES.heads * SIZES.parts + part) * SIZES.value_dim
    tl.store(rows + channel, outputs, mask=is_new & (channel < SIZES.value_dim))


@triton.jit
def _delta_rule(
    qkv: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    pool: tl.tensor,
    triangles: tl.tensor,
    decays: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    states: tl.tensor,
    snapshots: tl.tensor,
    snapshot_rows: tl.tensor,
    scale: tl.tensor,
    SIZES: tl.constexpr,
    KEEPS_STATE: tl.constexpr,
) -> None:
    """Run one part of a head through a sequence."""
    take_turn()
    part = tl.program_id(0)
    sequence = tl.program_id(1)
    span = find_span(starts, positions, states, sequence, SIZES)
    snapshot_row = tl.load(snapshot_rows + sequence)
    queries, new = _find_part(qkv, log_decay, beta, part, SIZES)
    slot = find_slot(pool, span.slot, part, SIZES)
    state = load_state(slot, span.slot >= 0, SIZES)

    takes_snapshot = snapshot_row > 0
    keeps_state = (span.slot >= 0) & KEEPS_STATE
    snapshot_end = span.num_pending + snapshot_row
    for leg in range(2):  # up to the snapshot, and from there
        first = tl.where(leg == 0, 0, snapshot_end)
        end = tl.where(leg == 0, snapshot_end, span.num_tokens)
        for chunk in tl.range(first // SIZES.chunk, end // SIZES.chunk, num_stages=3):
            q, tokens = load_chunk(queries, new, slot, span, chunk, SIZES)
            prepared = _load_prepared(_find_prepared(triangles, decays, span, chunk, part, SIZES))
            outputs, writes = _mix(state.to(tl.bfloat16), q, tokens, prepared)
            state = _advance(state, writes, tokens, prepared)
            _store_outputs(out, outputs * scale, span, chunk, part, SIZES)
        if tl.where(leg == 0, takes_snapshot, keeps_state):
            target = find_slot(pool, tl.where(leg == 0, tl.load(snapshots + sequence), span.slot), part, SIZES)
            unfinished = load_chunk(queries, new, slot, span, end // SIZES.chunk, SIZES)[1]
            tl.debug_barrier()  # every warp has read what this may overwrite
            store_state(target, state, SIZES)
            store_pending(target, unfinished, 0, end % SIZES.chunk, SIZES)

    if span.num_tokens % SIZES.chunk:
        last = span.num_tokens // SIZES.chunk
        q, tokens = load_chunk(queries, new, slot, span, last, SIZES)
        prepared = _load_prepared(_find_prepared(triangles, decays, span, last, part, SIZES))
        outputs = _mix(state.to(tl.bfloat16), q, tokens, prepared)[0]
        _store_outputs(out, outputs * scale, span, last, part, SIZES)


@triton.jit
def _delta_step(
    qkv: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    pool: tl.tensor,
    triangles: tl.tensor,
    decays: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    states: tl.tensor,
    scale: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    """Run one part of a head through a decode step. Only a chunk's last token touches the whole state.

    `_prepare_chunks` has taken its turn before this starts, so only what that writes has to be waited for.
    """
    part = tl.program_id(0)
    span = find_span(None, positions, states, tl.program_id(1), SIZES)
    queries, new = _find_part(qkv, log_decay, beta, part, SIZES)
    slot = find_slot(pool, span.slot, part, SIZES)
    ends_chunk = span.num_tokens == SIZES.chunk
    if ends_chunk:
        prefetch(slot.low + tl.minimum(tl.arange(0, 128) * 64, SIZES.value_dim * SIZES.key_dim - 1))
    high = load_high(slot, True, SIZES)
    q, tokens = load_chunk(queries, new, slot, span, 0, SIZES)
    take_turn()
    prepared = _load_prepared(_find_prepared(triangles, decays, span, 0, part, SIZES))
    outputs, writes = _mix(high, q, tokens, prepared)
    _store_outputs(out, outputs * scale, span, 0, part, SIZES)
    if ends_chunk:
        store_state(slot, _advance(load_state(slot, True, SIZES), writes, tokens, prepared), SIZES)
    else:
        store_pending(slot, tokens, span.num_pending, span.num_tokens, SIZES)


def delta_rule(
    qkv: Tensor, log_decay: Tensor, beta: Tensor, num_key_heads: int, sequences: Sequences, pool: Tensor
) -> Tensor:
    _, num_heads, value_dim, key_dim = pool.shape
    sizes = sizes_of(num_key_heads, num_heads, key_dim, value_dim)
    num_rows = len(qkv)
    num_sequences = len(sequences.states)
    num_chunks = num_rows // sizes.chunk + 2 * num_sequences
    triangles = qkv.new_empty(num_chunks, num_heads, 2, MAX_CHUNK, MAX_CHUNK)
    decays = beta.new_empty(num_chunks, num_heads, 2, MAX_CHUNK)
    out = qkv.new_empty(num_rows, num_heads * value_dim)
    operands = (qkv.contiguous(), log_decay, beta, pool, triangles, decays)
    spans = (sequences.starts, sequences.positions, sequences.states)
    options = {
        "SIZES": sizes,
        "enable_fp_fusion": False,  # else each kernel may fuse other products into sums
        "launch_pdl": can_overlap(qkv.device),
    }
    mean_chunks = triton.cdiv(num_rows, num_sequences * sizes.chunk)
    _prepare_chunks[num_heads, mean_chunks, num_sequences](
        *operands, *spans, num_warps=1, maxnreg=MAX_REGISTERS, **options
    )

    grid = (num_heads * sizes.parts, num_sequences)
    options |= {"scale": key_dim**-0.5, "num_warps": min(4, sizes.block_values // 16)}
    if sequences.is_decode:
        _delta_step[grid](*operands, out, sequences.positions, sequences.states, maxnreg=MAX_REGISTERS, **options)
    else:
        snapshots = (sequences.snapshots, sequences.snapshot_rows)
        _delta_rule[grid](*operands, out, *spans, *snapshots, KEEPS_STATE=sequences.keeps_state, **options)
    return out
