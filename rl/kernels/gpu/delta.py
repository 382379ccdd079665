"""Gated DeltaNet's kernels.

Order of summation: the convolution adds its taps from the oldest on. The delta rule goes token by token with fp32
state. Sums over a head's channels use a tree that depends on the head's size alone.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from rl.kernels.gpu.rowwise import load_fp32, silu
from rl.kernels.records import Sequences
from rl.kernels.reference import UNIT_EPS

_UNIT_EPS = tl.constexpr(UNIT_EPS)
_HEADS_PER_PROGRAM = 8
_VALUES_PER_PROGRAM = 16


@triton.jit
def _conv_input(
    x: tl.tensor,
    history: tl.tensor,
    offset: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    slot: tl.tensor,
    STRIDE: tl.constexpr,
    KEPT: tl.constexpr,
) -> tl.tensor:
    """The input `offset` rows into a sequence's new rows, which start at `x`. Negative offsets are in the pool."""
    new = tl.load(x + offset * STRIDE + channel, mask=inside & (offset >= 0), other=0.0)
    old = tl.load(history + channel * KEPT + KEPT + offset, mask=inside & (offset < 0) & (slot >= 0), other=0.0)
    return tl.where(offset >= 0, new, old)


@triton.jit
def _causal_conv(
    x: tl.tensor,
    taps: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    owners: tl.tensor,
    states: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
    UNIT_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BH: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BH + tl.arange(0, BH)
    channel = head[:, None] * DIM + tl.arange(0, BD)[None, :]
    inside = (tl.arange(0, BD)[None, :] < DIM) & (channel < CHANNELS)
    sequence = tl.load(owners + row)
    start, slot = tl.load(starts + sequence).to(tl.int64), tl.load(states + sequence).to(tl.int64)
    new, history = x + start * STRIDE, pool + slot * CHANNELS * KEPT
    total = tl.zeros((BH, BD), tl.float32)
    for tap in tl.static_range(KEPT + 1):
        value = _conv_input(new, history, row - start + tap - KEPT, channel, inside, slot, STRIDE, KEPT)
        total = tl.fma(value.to(tl.float32), load_fp32(taps + channel * (KEPT + 1) + tap, inside), total)
    total = silu(total)
    factor = tl.where(head < UNIT_HEADS, tl.rsqrt(tl.sum(total * total, 1) + _UNIT_EPS), 1.0)
    tl.store(out + row * CHANNELS + channel, total * factor[:, None], mask=inside)


@triton.jit
def _keep_conv_inputs(
    x: tl.tensor,
    pool: tl.tensor,
    starts: tl.tensor,
    states: tl.tensor,
    snapshots: tl.tensor,
    snapshot_rows: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
    BC: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    start, slot = tl.load(starts + sequence).to(tl.int64), tl.load(states + sequence).to(tl.int64)
    count, snapshot_row = tl.load(starts + sequence + 1) - start, tl.load(snapshot_rows + sequence).to(tl.int64)
    channel, kept = (tl.program_id(1) * BC + tl.arange(0, BC))[:, None], tl.arange(0, BK)[None, :]
    inside = (channel < CHANNELS) & (kept < KEPT) & (slot >= 0)
    new, history = x + start * STRIDE, pool + slot * CHANNELS * KEPT
    if snapshot_row > 0:
        earlier = _conv_input(new, history, snapshot_row - KEPT + kept, channel, inside, slot, STRIDE, KEPT)
        snapshot = pool + tl.load(snapshots + sequence).to(tl.int64) * CHANNELS * KEPT
        tl.store(snapshot + channel * KEPT + kept, earlier, mask=inside)
    latest = _conv_input(new, history, count - KEPT + kept, channel, inside, slot, STRIDE, KEPT)
    tl.debug_barrier()  # the history shifts in place
    tl.store(history + channel * KEPT + kept, latest, mask=inside)


def causal_conv(
    x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences, pool: Tensor
) -> Tensor:
    out, s, (_, num_channels, kept) = x.new_empty(x.shape), sequences, pool.shape
    _causal_conv[len(x), triton.cdiv(num_channels, key_dim * _HEADS_PER_PROGRAM)](
        *(x, taps, pool, out, s.starts, s.owners, s.states, x.stride(0), num_channels, kept),
        *(2 * num_key_heads, key_dim, _HEADS_PER_PROGRAM, triton.next_power_of_2(key_dim)),
    )
    _keep_conv_inputs[len(s.states), triton.cdiv(num_channels, 256)](
        *(x, pool, s.starts, s.states, s.snapshots, s.snapshot_rows),
        *(x.stride(0), num_channels, kept, 256, triton.next_power_of_2(kept)),
    )
    return out


@triton.jit
def _delta_gates(
    beta_alpha: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    stride: tl.tensor,
    HEADS: tl.constexpr,
    BH: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.arange(0, BH)
    inside, source = head < HEADS, beta_alpha + row * stride + head
    step = load_fp32(source + HEADS, inside) + load_fp32(dt_bias + head, inside)
    softplus = tl.where(step > 20, step, libdevice.log1p(tl.exp(step)))
    tl.store(log_decay + row * HEADS + head, -tl.exp(load_fp32(a_log + head, inside)) * softplus, mask=inside)
    tl.store(beta + row * HEADS + head, tl.sigmoid(load_fp32(source, inside)), mask=inside)


def delta_gates(beta_alpha: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    log_decay, beta = (beta_alpha.new_empty(len(beta_alpha), len(a_log), dtype=torch.float32) for _ in range(2))
    _delta_gates[(len(beta_alpha),)](
        *(beta_alpha, a_log, dt_bias, log_decay, beta),
        *(beta_alpha.stride(0), len(a_log), triton.next_power_of_2(len(a_log))),
        num_warps=1,
    )
    return log_decay, beta


@triton.jit
def _delta_rule(
    qkv: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    states: tl.tensor,
    snapshots: tl.tensor,
    snapshot_rows: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    """A program owns BV value channels of one head. It loads the next token while it works on the current one."""
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, slot = tl.load(starts + sequence).to(tl.int64), tl.load(states + sequence).to(tl.int64)
    count, snapshot_row = tl.load(starts + sequence + 1) - start, tl.load(snapshot_rows + sequence)
    dk, dv = tl.arange(0, BK)[None, :], (tl.program_id(0) * BV + tl.arange(0, BV))[:, None]
    cell, inside = (head * DV + dv) * DK + dk, (dv < DV) & (dk < DK)
    state = tl.load(pool + slot * HEADS * DV * DK + cell, mask=inside & (slot >= 0), other=0.0)
    snapshot = pool + tl.load(snapshots + sequence).to(tl.int64) * HEADS * DV * DK

    WIDTH: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    row, gate = qkv + start * WIDTH, start * HEADS + head
    q_at, v_at = head // (HEADS // KEY_HEADS) * DK + dk, 2 * KEY_HEADS * DK + head * DV + dv
    k_at = q_at + KEY_HEADS * DK
    q, k, v = load_fp32(row + q_at, dk < DK), load_fp32(row + k_at, dk < DK), load_fp32(row + v_at, dv < DV)
    g, b = tl.load(log_decay + gate), tl.load(beta + gate)
    for done in range(1, count + 1):
        more = done < count
        row += WIDTH
        next_q, next_k = load_fp32(row + q_at, (dk < DK) & more), load_fp32(row + k_at, (dk < DK) & more)
        next_v = load_fp32(row + v_at, (dv < DV) & more)
        next_g, next_b = load_fp32(log_decay + gate + HEADS, more), load_fp32(beta + gate + HEADS, more)

        state *= tl.exp(g)
        state = tl.fma((v - tl.sum(state * k, 1, keep_dims=True)) * b, k, state)
        tl.store(out + gate * DV + dv, tl.sum(state * q, 1, keep_dims=True) * scale, mask=dv < DV)
        if done == snapshot_row:
            tl.store(snapshot + cell, state, mask=inside)
        q, k, v, g, b = next_q, next_k, next_v, next_g, next_b
        gate += HEADS
    tl.store(pool + slot * HEADS * DV * DK + cell, state, mask=inside & (slot >= 0))


def delta_rule(
    qkv: Tensor, log_decay: Tensor, beta: Tensor, num_key_heads: int, sequences: Sequences, pool: Tensor
) -> Tensor:
    s, (_, num_heads, value_dim, key_dim) = sequences, pool.shape
    out = qkv.new_empty(len(qkv), num_heads * value_dim)
    _delta_rule[triton.cdiv(value_dim, _VALUES_PER_PROGRAM), num_heads, len(s.states)](
        *(qkv.contiguous(), log_decay, beta, pool, out, s.starts, s.states, s.snapshots, s.snapshot_rows),
        *(key_dim**-0.5, num_key_heads, num_heads, key_dim, value_dim),
        *(triton.next_power_of_2(key_dim), _VALUES_PER_PROGRAM),
        num_warps=1,
        enable_fp_fusion=False,  # else the compiler may fuse differently in the copies of an unrolled loop
    )
    return out
