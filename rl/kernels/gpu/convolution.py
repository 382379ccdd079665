"""Gated DeltaNet's convolution.

Order of summation: taps are added from the oldest on, and a head's squares in a tree that `_axes` fixes.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lockstep.rl.kernels.gpu.device import can_overlap, take_turn
from lockstep.rl.kernels.gpu.rowwise import silu
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.kernels.reference import UNIT_EPS

_UNIT_EPS = tl.constexpr(UNIT_EPS)
ROWS_PER_PROGRAM = 16  # of `_convolve`
HEADS_PER_PROGRAM = 4  # of `_convolve_and_keep`
CHANNELS_PER_PROGRAM = 256  # of `_keep_inputs`


@gluon.jit
def _activate(
    window: tl.tuple,
    taps: tl.tensor,
    channel: tl.tensor,
    is_channel: tl.tensor,
    is_unit: tl.tensor,
    HISTORY: tl.constexpr,
) -> tl.tensor:
    """Convolve, apply silu and normalize. `window` holds one tile of inputs per tap, and a tile's row is one head."""
    total = gl.zeros_like(window[0], dtype=gl.float32)
    for tap in gl.static_range(HISTORY + 1):
        weight = gl.load(taps + tap + channel * (HISTORY + 1), mask=is_channel, other=0.0)
        total = gl.fma(window[tap].to(gl.float32), weight.broadcast_to(total.shape), total)
    total = silu(total)
    return total * gl.where(is_unit, gl.rsqrt(gl.sum(total * total, 1)[:, None] + _UNIT_EPS), 1.0)


@gluon.jit
def _axes(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Make a tile's row and column indices. A thread holds four neighbours of a row, and a row stays in one warp."""
    LANES: tl.constexpr = 32 if COLUMNS >= 128 else (COLUMNS + 3) // 4
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 4], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
    return gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[
        None, :
    ]


@gluon.jit
def _input(
    x: tl.tensor,
    history: tl.tensor,
    offset: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    slot: tl.tensor,
    STRIDE: tl.constexpr,
    HISTORY: tl.constexpr,
) -> tl.tensor:
    """Load the input `offset` rows into a sequence's new rows, which start at `x`. Negative offsets are its history."""
    new = gl.load(x + offset * STRIDE + channel, mask=mask & (offset >= 0), other=0.0)
    old = gl.load(history + channel * HISTORY + HISTORY + offset, mask=mask & (offset < 0) & (slot >= 0), other=0.0)
    return gl.where(offset >= 0, new, old)


@gluon.jit(do_not_specialize=["num_rows"])
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    owners: tl.tensor,
    states: tl.tensor,
    num_rows: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    UNIT_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Convolve some rows of one head. Only the first rows of a sequence have to look in the pool."""
    first = gl.program_id(0).to(gl.int64) * BLOCK_ROWS
    offset, head_channel = _axes(BLOCK_ROWS, BLOCK_DIM)
    row = gl.minimum(first + offset, num_rows - 1)
    channel = gl.program_id(1) * DIM + head_channel
    mask = (head_channel < DIM) & (channel < CHANNELS)
    is_unit = gl.program_id(1) < UNIT_HEADS
    last_start = gl.load(starts + gl.load(owners + gl.minimum(first + BLOCK_ROWS, num_rows) - 1))
    if first - last_start >= HISTORY:
        window: tl.tuple = ()
        for tap in gl.static_range(HISTORY + 1):
            window += (gl.load(x + (row + tap - HISTORY) * STRIDE + channel, mask=mask, other=0.0),)
    else:
        sequence = gl.load(owners + row)
        window = ()
        start = gl.load(starts + sequence).to(gl.int64)
        slot = gl.load(states + sequence).to(gl.int64)
        new = x + start * STRIDE
        history = pool + slot * CHANNELS * HISTORY
        for tap in gl.static_range(HISTORY + 1):
            window += (_input(new, history, row - start + tap - HISTORY, channel, mask, slot, STRIDE, HISTORY),)
    gl.store(out + row * CHANNELS + channel, _activate(window, taps, channel, mask, is_unit, HISTORY), mask=mask)


@gluon.jit
def _keep_inputs(
    x: tl.tensor,
    pool: tl.tensor,
    starts: tl.tensor,
    states: tl.tensor,
    snapshots: tl.tensor,
    snapshot_rows: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr,
    KEEPS_STATE: tl.constexpr,
) -> None:
    """Store some channels of a sequence's last inputs as its history, and those before its snapshot row too."""
    sequence = gl.program_id(0)
    start = gl.load(starts + sequence).to(gl.int64)
    slot = gl.load(states + sequence).to(gl.int64)
    num_rows = gl.load(starts + sequence + 1) - start
    snapshot_row = gl.load(snapshot_rows + sequence).to(gl.int64)
    channel, history_index = _axes(BLOCK_CHANNELS, BLOCK_HISTORY)
    channel += gl.program_id(1) * BLOCK_CHANNELS
    mask = (channel < CHANNELS) & (history_index < HISTORY) & (slot >= 0)
    new = x + start * STRIDE
    history = pool + slot * CHANNELS * HISTORY
    if snapshot_row > 0:
        earlier = _input(new, history, snapshot_row - HISTORY + history_index, channel, mask, slot, STRIDE, HISTORY)
        snapshot = pool + gl.load(snapshots + sequence).to(gl.int64) * CHANNELS * HISTORY
        if not KEEPS_STATE:
            gl.thread_barrier()  # the snapshot may be the history
        gl.store(snapshot + channel * HISTORY + history_index, earlier, mask=mask)
    if KEEPS_STATE:
        latest = _input(new, history, num_rows - HISTORY + history_index, channel, mask, slot, STRIDE, HISTORY)
        gl.thread_barrier()  # the history shifts in place
        gl.store(history + channel * HISTORY + history_index, latest, mask=mask)


@gluon.jit
def _convolve_and_keep(
    x: tl.tensor,
    taps: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    snapshots: tl.tensor,
    snapshot_rows: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    UNIT_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HISTORY: tl.constexpr,
) -> None:
    """Convolve some heads of a sequence that has one new row, as in decoding, and update their history."""
    take_turn()
    head, head_channel = _axes(BLOCK_HEADS, BLOCK_DIM)
    row = gl.program_id(0).to(gl.int64)
    head = gl.program_id(1) * BLOCK_HEADS + head
    channel = head * DIM + head_channel
    slot = gl.load(states + row).to(gl.int64)
    mask = (head_channel < DIM) & (channel < CHANNELS)
    new = x + row * STRIDE
    history = pool + slot * CHANNELS * HISTORY
    window: tl.tuple = ()
    for tap in gl.static_range(HISTORY):
        window += (gl.load(history + channel * HISTORY + tap, mask=mask & (slot >= 0), other=0.0),)
    window += (gl.load(new + channel, mask=mask, other=0.0),)
    result = _activate(window, taps, channel, mask, head < UNIT_HEADS, HISTORY)
    gl.store(out + row * CHANNELS + channel, result, mask=mask)

    # Written tap by tap from the window, each cache line would be written a dozen times.
    index = gl.arange(0, BLOCK_HEADS * BLOCK_DIM * BLOCK_HISTORY, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    cell = gl.program_id(1) * BLOCK_HEADS * DIM * HISTORY + index
    is_kept = (index < BLOCK_HEADS * DIM * HISTORY) & (cell < CHANNELS * HISTORY) & (slot >= 0)
    latest = _input(new, history, 1 - HISTORY + cell % HISTORY, cell // HISTORY, is_kept, slot, STRIDE, HISTORY)
    gl.thread_barrier()  # the history shifts in place
    gl.store(history + cell, latest, mask=is_kept)
    if gl.load(snapshot_rows + row) > 0:
        gl.store(pool + gl.load(snapshots + row).to(gl.int64) * CHANNELS * HISTORY + cell, latest, mask=is_kept)


def causal_conv(
    x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences, pool: Tensor
) -> Tensor:
    out = x.new_empty(x.shape)
    num_rows = len(x)
    _, num_channels, history_length = pool.shape
    num_heads = triton.cdiv(num_channels, key_dim)
    block_dim = triton.next_power_of_2(key_dim)
    block_history = triton.next_power_of_2(history_length)
    if sequences.max_rows == 1 and sequences.keeps_state:
        _convolve_and_keep[num_rows, triton.cdiv(num_heads, HEADS_PER_PROGRAM)](
            x,
            taps,
            pool,
            out,
            sequences.states,
            sequences.snapshots,
            sequences.snapshot_rows,
            STRIDE=x.stride(0),
            CHANNELS=num_channels,
            HISTORY=history_length,
            UNIT_HEADS=2 * num_key_heads,
            DIM=key_dim,
            BLOCK_DIM=block_dim,
            BLOCK_HEADS=HEADS_PER_PROGRAM,
            BLOCK_HISTORY=block_history,
            enable_fp_fusion=False,
            launch_pdl=can_overlap(x.device),
        )
        return out
    _convolve[triton.cdiv(num_rows, ROWS_PER_PROGRAM), num_heads](
        x,
        taps,
        pool,
        out,
        sequences.starts,
        sequences.owners,
        sequences.states,
        num_rows,
        STRIDE=x.stride(0),
        CHANNELS=num_channels,
        HISTORY=history_length,
        UNIT_HEADS=2 * num_key_heads,
        DIM=key_dim,
        BLOCK_DIM=block_dim,
        BLOCK_ROWS=ROWS_PER_PROGRAM,
        enable_fp_fusion=False,
    )
    _keep_inputs[len(sequences.states), triton.cdiv(num_channels, CHANNELS_PER_PROGRAM)](
        x,
        pool,
        sequences.starts,
        sequences.states,
        sequences.snapshots,
        sequences.snapshot_rows,
        STRIDE=x.stride(0),
        CHANNELS=num_channels,
        HISTORY=history_length,
        BLOCK_CHANNELS=CHANNELS_PER_PROGRAM,
        BLOCK_HISTORY=block_history,
        KEEPS_STATE=sequences.keeps_state,
    )
    return out
