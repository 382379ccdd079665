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
_ROWS = 16


@gluon.jit
def _activate(
    window: tl.tuple, taps: tl.tensor, channel: tl.tensor, is_channel: tl.tensor, is_unit: tl.tensor, KEPT: tl.constexpr
) -> tl.tensor:
    """`window` holds one tile of inputs per tap, and a tile's row is one head."""
    total = gl.zeros_like(window[0], dtype=gl.float32)
    for tap in gl.static_range(KEPT + 1):
        weight = gl.load(taps + tap + channel * (KEPT + 1), mask=is_channel, other=0.0)
        total = gl.fma(window[tap].to(gl.float32), weight.broadcast_to(total.shape), total)
    total = silu(total)
    return total * gl.where(is_unit, gl.rsqrt(gl.sum(total * total, 1)[:, None] + _UNIT_EPS), 1.0)


@gluon.jit
def _axes(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """A tile's indices. A thread holds four neighbours of a row, and a row never leaves its warp."""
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
    inside: tl.tensor,
    slot: tl.tensor,
    STRIDE: tl.constexpr,
    KEPT: tl.constexpr,
) -> tl.tensor:
    """The input `offset` rows into a sequence's new rows, which start at `x`. Negative offsets are in the pool."""
    new = gl.load(x + offset * STRIDE + channel, mask=inside & (offset >= 0), other=0.0)
    old = gl.load(history + channel * KEPT + KEPT + offset, mask=inside & (offset < 0) & (slot >= 0), other=0.0)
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
    KEPT: tl.constexpr,
    UNIT_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BD: tl.constexpr,
    BT: tl.constexpr,
) -> None:
    """Some rows of one head. Only the first rows of a sequence have to look in the pool."""
    first = gl.program_id(0).to(gl.int64) * BT
    offset, within = _axes(BT, BD)
    row = gl.minimum(first + offset, num_rows - 1)
    channel = gl.program_id(1) * DIM + within
    inside = (within < DIM) & (channel < CHANNELS)
    is_unit = gl.program_id(1) < UNIT_HEADS
    last_start = gl.load(starts + gl.load(owners + gl.minimum(first + BT, num_rows) - 1))
    if first - last_start >= KEPT:
        window: tl.tuple = ()
        for tap in gl.static_range(KEPT + 1):
            window += (gl.load(x + (row + tap - KEPT) * STRIDE + channel, mask=inside, other=0.0),)
    else:
        sequence = gl.load(owners + row)
        window = ()
        start = gl.load(starts + sequence).to(gl.int64)
        slot = gl.load(states + sequence).to(gl.int64)
        new = x + start * STRIDE
        history = pool + slot * CHANNELS * KEPT
        for tap in gl.static_range(KEPT + 1):
            window += (_input(new, history, row - start + tap - KEPT, channel, inside, slot, STRIDE, KEPT),)
    gl.store(out + row * CHANNELS + channel, _activate(window, taps, channel, inside, is_unit, KEPT), mask=inside)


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
    KEPT: tl.constexpr,
    BC: tl.constexpr,
    BK: tl.constexpr,
    KEEPS_STATE: tl.constexpr,
) -> None:
    sequence = gl.program_id(0)
    start = gl.load(starts + sequence).to(gl.int64)
    slot = gl.load(states + sequence).to(gl.int64)
    count = gl.load(starts + sequence + 1) - start
    snapshot_row = gl.load(snapshot_rows + sequence).to(gl.int64)
    channel, kept = _axes(BC, BK)
    channel += gl.program_id(1) * BC
    inside = (channel < CHANNELS) & (kept < KEPT) & (slot >= 0)
    new = x + start * STRIDE
    history = pool + slot * CHANNELS * KEPT
    if snapshot_row > 0:
        earlier = _input(new, history, snapshot_row - KEPT + kept, channel, inside, slot, STRIDE, KEPT)
        snapshot = pool + gl.load(snapshots + sequence).to(gl.int64) * CHANNELS * KEPT
        if not KEEPS_STATE:
            gl.thread_barrier()  # the snapshot may be the history
        gl.store(snapshot + channel * KEPT + kept, earlier, mask=inside)
    if KEEPS_STATE:
        latest = _input(new, history, count - KEPT + kept, channel, inside, slot, STRIDE, KEPT)
        gl.thread_barrier()  # the history shifts in place
        gl.store(history + channel * KEPT + kept, latest, mask=inside)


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
    KEPT: tl.constexpr,
    UNIT_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BD: tl.constexpr,
    BH: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Some heads of a sequence that has one new row, as in decoding."""
    take_turn()
    head, within = _axes(BH, BD)
    row = gl.program_id(0).to(gl.int64)
    head = gl.program_id(1) * BH + head
    channel = head * DIM + within
    slot = gl.load(states + row).to(gl.int64)
    inside = (within < DIM) & (channel < CHANNELS)
    new = x + row * STRIDE
    history = pool + slot * CHANNELS * KEPT
    window: tl.tuple = ()
    for tap in gl.static_range(KEPT):
        window += (gl.load(history + channel * KEPT + tap, mask=inside & (slot >= 0), other=0.0),)
    window += (gl.load(new + channel, mask=inside, other=0.0),)
    result = _activate(window, taps, channel, inside, head < UNIT_HEADS, KEPT)
    gl.store(out + row * CHANNELS + channel, result, mask=inside)

    # Written tap by tap from the window, each cache line would be written a dozen times.
    place = gl.arange(0, BH * BD * BK, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    cell = gl.program_id(1) * BH * DIM * KEPT + place
    keeps = (place < BH * DIM * KEPT) & (cell < CHANNELS * KEPT) & (slot >= 0)
    latest = _input(new, history, 1 - KEPT + cell % KEPT, cell // KEPT, keeps, slot, STRIDE, KEPT)
    gl.thread_barrier()  # the history shifts in place
    gl.store(history + cell, latest, mask=keeps)
    if gl.load(snapshot_rows + row) > 0:
        gl.store(pool + gl.load(snapshots + row).to(gl.int64) * CHANNELS * KEPT + cell, latest, mask=keeps)


def causal_conv(
    x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences, pool: Tensor
) -> Tensor:
    out = x.new_empty(x.shape)
    s = sequences
    _, num_channels, kept = pool.shape
    sizes = (x.stride(0), num_channels, kept)
    num_heads = triton.cdiv(num_channels, key_dim)
    heads = 2 * num_key_heads, key_dim, triton.next_power_of_2(key_dim)
    slots = (s.states, s.snapshots, s.snapshot_rows)
    padded = triton.next_power_of_2(kept)
    if s.max_rows == 1 and s.keeps_state:
        _convolve_and_keep[len(x), triton.cdiv(num_heads, 4)](
            x,
            taps,
            pool,
            out,
            *slots,
            *sizes,
            *heads,
            4,
            padded,
            enable_fp_fusion=False,
            launch_pdl=can_overlap(x.device),
        )
        return out
    _convolve[triton.cdiv(len(x), _ROWS), num_heads](
        x, taps, pool, out, s.starts, s.owners, s.states, len(x), *sizes, *heads, _ROWS, enable_fp_fusion=False
    )
    _keep_inputs[len(s.states), triton.cdiv(num_channels, 256)](
        x, pool, s.starts, *slots, *sizes, 256, padded, s.keeps_state
    )
    return out
