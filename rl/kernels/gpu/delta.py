"""The gated delta rule.

Order of summation: token by token with fp32 state. A read of the state takes the key channels in runs of 32 and adds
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


@gluon.jit
def _load_runs(row: tl.tensor, lane: tl.tensor, present: tl.tensor, KEY_DIM: tl.constexpr) -> tl.tuple:
    """Load the key channels that start at `row`, as a tuple with one tensor for each run."""
    runs: tl.tuple = ()
    for first in gl.static_range(0, KEY_DIM, lane.shape[1]):
        if present is None and KEY_DIM % lane.shape[1] == 0:
            runs += (gl.load(row + first + lane),)
        else:
            wanted = first + lane < KEY_DIM if present is None else present & (first + lane < KEY_DIM)
            runs += (gl.load(row + first + lane, mask=wanted, other=0.0),)
    return runs


@gluon.jit
def _widen(runs: tl.tuple) -> tl.tuple:
    """Convert bf16 to fp32 with one instruction per value, where a cast would take two."""
    ASM: tl.constexpr = "{ .reg .b32 low; shl.b32 low, $2, 16; and.b32 $1, $2, 0xffff0000; mov.b32 $0, low; }"
    return [gl.inline_asm_elementwise(ASM, "=r,=r,r", [run], gl.float32, True, 2) for run in runs]


@gluon.jit
def _read(state: tl.tuple, vector: tl.tuple) -> tl.tensor:
    """Multiply the state by a query or a key."""
    total = state[0] * vector[0]
    for run in gl.static_range(1, len(state)):
        total = gl.fma(state[run], vector[run].broadcast_to(total.shape), total)
    return gl.sum(total, 1)


@gluon.jit
def _write(state: tl.tuple, k: tl.tuple, v: tl.tensor, log_decay: tl.tensor, beta: tl.tensor) -> tl.tuple:
    """Decay the state, and write one token's key and value into it."""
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
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    KEEPS_STATE: tl.constexpr,
) -> None:
    """Run some value channels of one head through a sequence, in one warp that loads a token ahead."""
    take_turn()
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [1, 1], [1, 0])
    head = gl.program_id(1)
    sequence = gl.program_id(2)
    start = gl.load(starts + sequence).to(gl.int64)
    slot = gl.load(states + sequence).to(gl.int64)
    num_rows = gl.load(starts + sequence + 1) - start.to(gl.int32)
    snapshot_row = gl.load(snapshot_rows + sequence)
    value_channel = gl.program_id(0) * BLOCK_VALUES + gl.arange(0, BLOCK_VALUES, gl.SliceLayout(1, LAYOUT))
    lane = gl.arange(0, _RUN, gl.SliceLayout(0, LAYOUT))[None, :]
    mask = value_channel[:, None] < VALUE_DIM
    cells = pool + (head * VALUE_DIM + value_channel[:, None]) * KEY_DIM
    state = _load_runs(cells + slot * HEADS * VALUE_DIM * KEY_DIM, lane, mask & (slot >= 0), KEY_DIM)

    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    row = qkv + start * WIDTH
    gate_offset = start * HEADS + head
    q_offset = head // (HEADS // KEY_HEADS) * KEY_DIM
    v_head_offset = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM
    k_offset = q_offset + KEY_HEADS * KEY_DIM
    v_offsets = v_head_offset + gl.minimum(value_channel, VALUE_DIM - 1)
    line = gl.arange(0, 8, gl.BlockedLayout([1], [32], [1], [0]))
    lines = gl.where(
        line < 4,
        gl.where(line < 2, q_offset, k_offset) + line % 2 * (KEY_DIM - 1),
        v_head_offset + gl.program_id(0) * BLOCK_VALUES,
    )
    k = _widen(_load_runs(row + k_offset, lane, None, KEY_DIM))
    v = gl.load(row + v_offsets)
    q = _widen(_load_runs(row + q_offset, lane, None, KEY_DIM))
    token_log_decay = gl.load(log_decay + gate_offset)
    token_beta = gl.load(beta + gate_offset)
    for part in range(2):  # up to the snapshot, and from there
        for token in range(snapshot_row * part, gl.where(part == 0, snapshot_row, num_rows)):
            ahead = gl.minimum(num_rows - 1 - token, _AHEAD)
            prefetch(row + ahead * WIDTH + lines)
            prefetch(gl.where(line == 0, log_decay, beta) + gate_offset + ahead * HEADS)
            row += gl.minimum(ahead, 1) * WIDTH
            next_gate_offset = gate_offset + gl.minimum(ahead, 1) * HEADS
            next_k = _load_runs(row + k_offset, lane, None, KEY_DIM)
            next_q = _load_runs(row + q_offset, lane, None, KEY_DIM)
            next_v = gl.load(row + v_offsets)
            next_log_decay = gl.load(log_decay + next_gate_offset)
            next_beta = gl.load(beta + next_gate_offset)
            if token < num_rows:  # always, but without a branch the assembler moves the loads down to their first use
                state = _write(state, k, v, token_log_decay, token_beta)
                gl.store(
                    out + gate_offset * VALUE_DIM + value_channel,
                    _read(state, q) * scale,
                    mask=value_channel < VALUE_DIM,
                )
            q = _widen(next_q)
            k = _widen(next_k)
            v = next_v
            token_log_decay = next_log_decay
            token_beta = next_beta
            gate_offset += HEADS
        target = gl.where(part == 0, gl.load(snapshots + sequence).to(gl.int64), slot)
        if gl.where(part == 0, snapshot_row > 0, slot >= 0 if KEEPS_STATE else False):
            for run in gl.static_range(len(state)):
                key_channel = run * _RUN + lane
                gl.store(
                    cells + target * HEADS * VALUE_DIM * KEY_DIM + key_channel,
                    state[run],
                    mask=mask & (key_channel < KEY_DIM),
                )


def delta_rule(
    qkv: Tensor, log_decay: Tensor, beta: Tensor, num_key_heads: int, sequences: Sequences, pool: Tensor
) -> Tensor:
    _, num_heads, value_dim, key_dim = pool.shape
    num_sequences = len(sequences.states)
    value_width = num_heads * value_dim
    out = qkv.new_empty(len(qkv), value_width)
    block_values = delta_channels_for(num_sequences * value_width, out.device)
    _delta_rule[triton.cdiv(value_dim, block_values), num_heads, num_sequences](
        qkv.contiguous(),
        log_decay,
        beta,
        pool,
        out,
        sequences.starts,
        sequences.states,
        sequences.snapshots,
        sequences.snapshot_rows,
        scale=key_dim**-0.5,
        KEY_HEADS=num_key_heads,
        HEADS=num_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        BLOCK_VALUES=block_values,
        KEEPS_STATE=sequences.keeps_state,
        num_warps=1,
        enable_fp_fusion=False,  # else the compiler may fuse differently for each tile
        launch_pdl=can_overlap(qkv.device),
    )
    return out
