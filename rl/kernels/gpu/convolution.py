"""Gated DeltaNet's convolution, and its gradient.

Order of summation: taps are added from the oldest on, and a head's squares in a tree that `_channels` fixes.

A tile is some heads of one row. A slot of the pool holds its history row by row, whatever the pool's shape says.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lockstep.rl.kernels.gpu.device import can_overlap, take_turn
from lockstep.rl.kernels.gpu.rowwise import silu, silu_derivative
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.kernels.reference import UNIT_EPS

_UNIT_EPS = tl.constexpr(UNIT_EPS)
HEADS_PER_PROGRAM = 4
ROWS_PER_STEP = 8  # whose loads are in flight together


class _Sizes(NamedTuple):
    """A layer's sizes, which the kernels take as one constant."""

    channels: int
    history: int
    unit_heads: int  # the queries and the keys, which get unit length
    dim: int
    block_dim: int
    block_heads: int
    row_stride: int  # of the input
    channel_stride: int  # of the taps
    tap_stride: int


class _Channels(NamedTuple):
    """The [heads, dim] channels of a program."""

    index: tl.tensor
    mask: tl.tensor
    is_unit: tl.tensor


@gluon.jit
def _channels(SIZES: tl.constexpr) -> _Channels:
    """A thread holds four neighbours, and a head stays in one warp."""
    LANES: tl.constexpr = 32 if SIZES.block_dim >= 128 else (SIZES.block_dim + 3) // 4
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 4], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
    head = gl.program_id(0) * SIZES.block_heads + gl.arange(0, SIZES.block_heads, gl.SliceLayout(1, LAYOUT))[:, None]
    head_channel = gl.arange(0, SIZES.block_dim, gl.SliceLayout(0, LAYOUT))[None, :]
    index = head * SIZES.dim + head_channel
    return _Channels(index, (head_channel < SIZES.dim) & (index < SIZES.channels), head < SIZES.unit_heads)


@gluon.jit
def _load_taps(taps: tl.tensor, channels: _Channels, SIZES: tl.constexpr) -> tl.tuple:
    first = taps + channels.index * SIZES.channel_stride
    weights: tl.tuple = ()
    for tap in gl.static_range(SIZES.history + 1):
        weights += (gl.load(first + tap * SIZES.tap_stride, mask=channels.mask, other=0.0).to(gl.float32),)
    return weights


@gluon.jit
def _load_rows(
    rows: tl.tensor, first: tl.tensor, end: tl.tensor, channels: _Channels, COUNT: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tuple:
    """Load COUNT rows from `first` on. Those before 0, and from `end` on, are zeros."""
    pointers = rows + first.to(gl.int64) * STRIDE + channels.index
    loaded: tl.tuple = ()
    for offset in gl.static_range(COUNT):
        exists = (first + offset >= 0) & (first + offset < end)
        loaded += (gl.load(pointers + offset * STRIDE, mask=channels.mask & exists, other=0.0),)
    return loaded


@gluon.jit
def _load_history(
    x: tl.tensor, pool: tl.tensor, slot: tl.tensor, row: tl.tensor, channels: _Channels, SIZES: tl.constexpr
) -> tl.tuple:
    """Load the inputs before a row of the sequence that begins at `x`. Only its first rows have to look in the pool."""
    HISTORY: tl.constexpr = SIZES.history
    history: tl.tuple = ()
    for back in gl.static_range(HISTORY, 0, -1):
        offset = (row - back).to(gl.int64)
        kept = pool + ((slot + 1) * HISTORY + offset) * SIZES.channels
        source = gl.where(offset >= 0, x + offset * SIZES.row_stride, kept)
        history += (gl.load(source + channels.index, mask=channels.mask & ((offset >= 0) | (slot >= 0)), other=0.0),)
    return history


@gluon.jit
def _store_history(
    pool: tl.tensor, slot: tl.tensor, history: tl.tuple, channels: _Channels, SIZES: tl.constexpr
) -> None:
    for row in gl.static_range(len(history)):
        gl.store(pool + (slot * SIZES.history + row) * SIZES.channels + channels.index, history[row], channels.mask)


@gluon.jit
def _weigh(inputs: tl.tuple, FIRST: tl.constexpr, weights: tl.tuple) -> tl.tensor:
    total = gl.zeros_like(weights[0])
    for tap in gl.static_range(len(weights)):
        total = gl.fma(inputs[FIRST + tap].to(gl.float32), weights[tap], total)
    return total


@gluon.jit
def _inverse_length(x: tl.tensor) -> tl.tensor:
    return gl.rsqrt(gl.sum(x * x, 1)[:, None] + _UNIT_EPS)


@gluon.jit
def _activate(total: tl.tensor, channels: _Channels) -> tl.tensor:
    activated = silu(total)
    return activated * gl.where(channels.is_unit, _inverse_length(activated), 1.0)


@gluon.jit
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    states: tl.tensor,
    SIZES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Convolve some heads in some rows of a sequence."""
    channels = _channels(SIZES)
    start = gl.load(starts + gl.program_id(2))
    num_rows = gl.load(starts + gl.program_id(2) + 1) - start
    slot = gl.load(states + gl.program_id(2)).to(gl.int64)
    weights = _load_taps(taps, channels, SIZES)
    x += start.to(gl.int64) * SIZES.row_stride
    for first in range(gl.program_id(1) * STEP, num_rows, gl.num_programs(1) * STEP):
        inputs = _load_history(x, pool, slot, first, channels, SIZES)
        inputs += _load_rows(x, first, num_rows, channels, STEP, SIZES.row_stride)
        results = out + (start + first).to(gl.int64) * SIZES.channels + channels.index
        for row in gl.static_range(STEP):
            result = _activate(_weigh(inputs, row, weights), channels)
            gl.store(results + row * SIZES.channels, result, mask=channels.mask & (first + row < num_rows))


@gluon.jit
def _keep_inputs(
    x: tl.tensor,
    pool: tl.tensor,
    starts: tl.tensor,
    states: tl.tensor,
    snapshots: tl.tensor,
    snapshot_rows: tl.tensor,
    SIZES: tl.constexpr,
    KEEPS_STATE: tl.constexpr,
) -> None:
    """Store some heads of a sequence's last inputs as its history, and those before its snapshot row too."""
    channels = _channels(SIZES)
    sequence = gl.program_id(1)
    start = gl.load(starts + sequence)
    slot = gl.load(states + sequence).to(gl.int64)
    snapshot_row = gl.load(snapshot_rows + sequence)
    x += start.to(gl.int64) * SIZES.row_stride
    at_snapshot = _load_history(x, pool, slot, snapshot_row, channels, SIZES)
    at_end = _load_history(x, pool, slot, gl.load(starts + sequence + 1) - start, channels, SIZES)
    gl.thread_barrier()  # the history shifts in place, and with small heads several threads hold a channel
    if snapshot_row > 0:
        _store_history(pool, gl.load(snapshots + sequence).to(gl.int64), at_snapshot, channels, SIZES)
    if KEEPS_STATE and slot >= 0:
        _store_history(pool, slot, at_end, channels, SIZES)


@gluon.jit
def _convolve_step(
    x: tl.tensor, taps: tl.tensor, pool: tl.tensor, out: tl.tensor, states: tl.tensor, SIZES: tl.constexpr
) -> None:
    """Convolve some heads of a row of a decode step, and update their history."""
    take_turn()
    channels = _channels(SIZES)
    row = gl.program_id(1).to(gl.int64)
    slot = gl.load(states + row).to(gl.int64)
    weights = _load_taps(taps, channels, SIZES)
    x += row * SIZES.row_stride
    new = gl.load(x + channels.index, mask=channels.mask, other=0.0)
    inputs = _load_history(x, pool, slot, gl.to_tensor(0), channels, SIZES) + (new,)  # noqa: RUF005
    gl.store(
        out + row * SIZES.channels + channels.index, _activate(_weigh(inputs, 0, weights), channels), channels.mask
    )
    gl.thread_barrier()  # as in `_keep_inputs`
    _store_history(pool, slot, inputs[1:], channels, SIZES)


@gluon.jit
def _convolve_gradient(
    grad: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    SIZES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Compute the gradient of some heads in some rows of a whole sequence. Each gathers from the rows after it."""
    HISTORY: tl.constexpr = SIZES.history
    channels = _channels(SIZES)
    start = gl.load(starts + gl.program_id(2))
    num_rows = gl.load(starts + gl.program_id(2) + 1) - start
    weights = _load_taps(taps, channels, SIZES)
    reversed_weights: tl.tuple = ()
    for tap in gl.static_range(HISTORY, -1, -1):
        reversed_weights += (weights[tap],)
    x += start.to(gl.int64) * SIZES.row_stride
    grad += start.to(gl.int64) * SIZES.channels
    for first in range(gl.program_id(1) * STEP, num_rows, gl.num_programs(1) * STEP):
        inputs = _load_rows(x, first - HISTORY, num_rows, channels, STEP + 2 * HISTORY, SIZES.row_stride)
        grads = _load_rows(grad, first, num_rows, channels, STEP + HISTORY, SIZES.channels)
        results = out + (start + first).to(gl.int64) * SIZES.channels + channels.index
        grad_totals: tl.tuple = ()
        for row in gl.static_range(STEP + HISTORY):
            total = _weigh(inputs, row, weights)
            factor = _inverse_length(silu(total))
            unit = silu(total) * factor
            grad_out = grads[row].to(gl.float32)
            through_length = factor * (grad_out - unit * gl.sum(grad_out * unit, 1)[:, None])
            grad_totals += (gl.where(channels.is_unit, through_length, grad_out) * silu_derivative(total),)
        for row in gl.static_range(STEP):
            result = _weigh(grad_totals, row, reversed_weights)
            gl.store(results + row * SIZES.channels, result, mask=channels.mask & (first + row < num_rows))


def _sizes_of(x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int) -> _Sizes:
    num_channels, num_taps = taps.shape
    block_dim = triton.next_power_of_2(key_dim)
    strides = (x.stride(0), *taps.stride())
    return _Sizes(num_channels, num_taps - 1, 2 * num_key_heads, key_dim, block_dim, HEADS_PER_PROGRAM, *strides)


def _grid(x: Tensor, key_dim: int, sequences: Sequences) -> tuple[int, int, int]:
    """Each sequence gets as many programs as one of the mean length has steps."""
    num_rows, num_channels = x.shape
    num_sequences = len(sequences.states)
    num_steps = triton.cdiv(num_rows, num_sequences * ROWS_PER_STEP)
    return triton.cdiv(num_channels, HEADS_PER_PROGRAM * key_dim), num_steps, num_sequences


def causal_conv(
    x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences, pool: Tensor
) -> Tensor:
    out = x.new_empty(x.shape)
    sizes = _sizes_of(x, taps, num_key_heads, key_dim)
    grid = _grid(x, key_dim, sequences)
    by_sequence = (grid[0], grid[2])
    states = sequences.states
    if sequences.is_decode:
        _convolve_step[by_sequence](
            x, taps, pool, out, states, sizes, enable_fp_fusion=False, launch_pdl=can_overlap(x.device)
        )
        return out
    _convolve[grid](x, taps, pool, out, sequences.starts, states, sizes, ROWS_PER_STEP, enable_fp_fusion=False)
    _keep_inputs[by_sequence](
        x, pool, sequences.starts, states, sequences.snapshots, sequences.snapshot_rows, sizes, sequences.keeps_state
    )
    return out


def causal_conv_gradient(
    grad: Tensor, x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences
) -> Tensor:
    out = x.new_empty(x.shape)
    sizes = _sizes_of(x, taps, num_key_heads, key_dim)
    grid = _grid(x, key_dim, sequences)
    _convolve_gradient[grid](grad.contiguous(), x, taps, out, sequences.starts, sizes, ROWS_PER_STEP)
    return out
