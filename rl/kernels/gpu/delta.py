"""The gated delta rule.

Order of summation: token by token with fp32 state. A read of the state cuts the key channels into runs of 32 and adds
the runs in order. Eight threads share the 32 sums: each adds its four in order, and their results are added in a tree.
The kernel is in Gluon, so this layout is written down rather than left to the compiler.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra import libdevice

from lockstep.rl.kernels.gpu.device import can_overlap, prefetch, take_turn
from lockstep.rl.kernels.gpu.rowwise import load_fp32
from lockstep.rl.kernels.gpu.tiles import delta_channels_for
from lockstep.rl.kernels.records import Sequences

_RUN = tl.constexpr(32)
_AHEAD = tl.constexpr(16)  # how many tokens ahead the cache is filled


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
    take_turn()
    row = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BH)
    inside = head < HEADS
    source = beta_alpha + row * stride + head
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
        launch_pdl=can_overlap(beta.device),
    )
    return log_decay, beta


@gluon.jit
def _load_runs(row: tl.tensor, lane: tl.tensor, present: tl.tensor, DK: tl.constexpr) -> tl.tuple:
    runs: tl.tuple = ()
    for first in gl.static_range(0, DK, lane.shape[1]):
        if present is None and DK % lane.shape[1] == 0:
            runs += (gl.load(row + first + lane),)
        else:
            wanted = first + lane < DK if present is None else present & (first + lane < DK)
            runs += (gl.load(row + first + lane, mask=wanted, other=0.0),)
    return runs


@gluon.jit
def _widen(runs: tl.tuple) -> tl.tuple:
    """One instruction per value, where a cast would take two."""
    ASM: tl.constexpr = "{ .reg .b32 low; shl.b32 low, $2, 16; and.b32 $1, $2, 0xffff0000; mov.b32 $0, low; }"
    return [gl.inline_asm_elementwise(ASM, "=r,=r,r", [run], gl.float32, True, 2) for run in runs]


@gluon.jit
def _read(state: tl.tuple, vector: tl.tuple) -> tl.tensor:
    total = state[0] * vector[0]
    for run in gl.static_range(1, len(state)):
        total = gl.fma(state[run], vector[run].broadcast_to(total.shape), total)
    return gl.sum(total, 1)


@gluon.jit
def _write(state: tl.tuple, k: tl.tuple, v: tl.tensor, log_decay: tl.tensor, beta: tl.tensor) -> tl.tuple:
    written: tl.tuple = ()
    decay = gl.exp(log_decay)
    error = ((v.to(gl.float32) - _read(state, k) * decay) * beta)[:, None].broadcast_to(state[0].shape)
    for run in gl.static_range(len(state)):
        written += (gl.fma(error, k[run].broadcast_to(error.shape), state[run] * decay),)
    return written


@gluon.jit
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
    BV: tl.constexpr,
    KEEPS_STATE: tl.constexpr,
) -> None:
    """A warp owns BV value channels of one head. It loads the next token while it works on the current one."""
    take_turn()
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [1, 1], [1, 0])
    head = gl.program_id(1)
    sequence = gl.program_id(2)
    start = gl.load(starts + sequence).to(gl.int64)
    slot = gl.load(states + sequence).to(gl.int64)
    count = gl.load(starts + sequence + 1) - start.to(gl.int32)
    snapshot_row = gl.load(snapshot_rows + sequence)
    dv = gl.program_id(0) * BV + gl.arange(0, BV, gl.SliceLayout(1, LAYOUT))
    lane = gl.arange(0, _RUN, gl.SliceLayout(0, LAYOUT))[None, :]
    inside = dv[:, None] < DV
    cells = pool + (head * DV + dv[:, None]) * DK
    state = _load_runs(cells + slot * HEADS * DV * DK, lane, inside & (slot >= 0), DK)

    WIDTH: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    row = qkv + start * WIDTH
    gate = start * HEADS + head
    q_at = head // (HEADS // KEY_HEADS) * DK
    head_at = 2 * KEY_HEADS * DK + head * DV
    k_at = q_at + KEY_HEADS * DK
    v_at = head_at + gl.minimum(dv, DV - 1)
    line = gl.arange(0, 8, gl.BlockedLayout([1], [32], [1], [0]))
    lines = gl.where(line < 4, gl.where(line < 2, q_at, k_at) + line % 2 * (DK - 1), head_at + gl.program_id(0) * BV)
    k = _widen(_load_runs(row + k_at, lane, None, DK))
    v = gl.load(row + v_at)
    q = _widen(_load_runs(row + q_at, lane, None, DK))
    g = gl.load(log_decay + gate)
    b = gl.load(beta + gate)
    for part in range(2):  # up to the snapshot, and from there
        for done in range(snapshot_row * part, gl.where(part == 0, snapshot_row, count)):
            ahead = gl.minimum(count - 1 - done, _AHEAD)
            prefetch(row + ahead * WIDTH + lines)
            prefetch(gl.where(line == 0, log_decay, beta) + gate + ahead * HEADS)
            row += gl.minimum(ahead, 1) * WIDTH
            next_gate = gate + gl.minimum(ahead, 1) * HEADS
            next_k = _load_runs(row + k_at, lane, None, DK)
            next_q = _load_runs(row + q_at, lane, None, DK)
            next_v = gl.load(row + v_at)
            next_g = gl.load(log_decay + next_gate)
            next_b = gl.load(beta + next_gate)
            if done < count:  # always, but without a branch the assembler moves the loads down to their first use
                state = _write(state, k, v, g, b)
                gl.store(out + gate * DV + dv, _read(state, q) * scale, mask=dv < DV)
            q = _widen(next_q)
            k = _widen(next_k)
            v = next_v
            g = next_g
            b = next_b
            gate += HEADS
        target = gl.where(part == 0, gl.load(snapshots + sequence).to(gl.int64), slot)
        if gl.where(part == 0, snapshot_row > 0, slot >= 0 if KEEPS_STATE else False):
            for run in gl.static_range(len(state)):
                at = run * _RUN + lane
                gl.store(cells + target * HEADS * DV * DK + at, state[run], mask=inside & (at < DK))


def delta_rule(
    qkv: Tensor, log_decay: Tensor, beta: Tensor, num_key_heads: int, sequences: Sequences, pool: Tensor
) -> Tensor:
    s = sequences
    _, num_heads, value_dim, key_dim = pool.shape
    out = qkv.new_empty(len(qkv), num_heads * value_dim)
    channels = delta_channels_for(len(s.states) * out.shape[1], out.device)
    _delta_rule[triton.cdiv(value_dim, channels), num_heads, len(s.states)](
        *(qkv.contiguous(), log_decay, beta, pool, out, s.starts, s.states, s.snapshots, s.snapshot_rows),
        *(key_dim**-0.5, num_key_heads, num_heads, key_dim, value_dim, channels, s.keeps_state),
        num_warps=1,
        enable_fp_fusion=False,  # else the compiler may fuse differently for each tile
        launch_pdl=can_overlap(qkv.device),
    )
    return out
