"""Norms and gates. Order of summation: a norm adds its squares in a tree that depends on its width alone."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.rl.kernels.gpu.device import can_overlap, prefetch, take_turn

COLUMNS_PER_PROGRAM = 1024


@triton.jit
def load_fp32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def silu_derivative(x: tl.tensor) -> tl.tensor:
    sigmoid = tl.sigmoid(x)
    return sigmoid * (1 + x * (1 - sigmoid))


@triton.jit(do_not_specialize=["adds"])
def _rms_norm(
    x: tl.tensor,
    update: tl.tensor,
    total: tl.tensor,
    gain: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    adds: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Normalize some runs of one row, after adding `update` to them if `adds` is set.

    `adds` is not a constant, so that a norm is the same compiled code with and without the sum before it.
    """
    row = tl.program_id(0).to(tl.int64)
    run = tl.program_id(1) * BLOCK_RUNS + tl.arange(0, BLOCK_RUNS)
    channel = tl.arange(0, BLOCK_WIDTH)
    mask = (run[:, None] < RUNS) & (channel[None, :] < WIDTH)
    column = run[:, None] * WIDTH + channel[None, :]
    offsets = row * RUNS * WIDTH + column
    if row == 0:  # requests for one cache line are served one after another
        prefetch(gain + tl.minimum(tl.arange(0, 256) * 32, WIDTH - 1))
    take_turn()
    gains = load_fp32(gain + channel, channel < WIDTH)
    values = load_fp32(x + offsets, mask)
    sums = (values + load_fp32(update + offsets, mask & (adds != 0))).to(x.dtype.element_ty)
    tl.store(total + offsets, sums, mask=mask & (adds != 0))
    values = tl.where(adds != 0, sums.to(tl.float32), values)
    normed = values * tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None] * gains[None, :]
    if gate is not None:
        normed *= silu(load_fp32(gate + row * GATE_STRIDE + column, mask))
    tl.store(out + offsets, normed, mask=mask)


def norm_launch(x: Tensor, gain: Tensor, gate: Tensor | None) -> tuple[tuple[int, int], dict[str, int]]:
    """Choose the grid and the options of a norm's kernel. Only the number of programs depends on the batch."""
    width = len(gain)
    num_runs = x.shape[1] // width
    block_width = triton.next_power_of_2(width)
    block_runs = max(1, COLUMNS_PER_PROGRAM // block_width)
    grid = (len(x), triton.cdiv(num_runs, block_runs))
    options = {
        "GATE_STRIDE": 0 if gate is None else gate.stride(0),
        "RUNS": num_runs,
        "WIDTH": width,
        "BLOCK_RUNS": block_runs,
        "BLOCK_WIDTH": block_width,
        "num_warps": 4 if block_width <= 4096 else 8,
    }
    return grid, options


def rms_norm(x: Tensor, gain: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    x = x.contiguous()
    out = x.new_empty(x.shape)
    grid, options = norm_launch(x, gain, gate)
    unused = out  # stands in for `update` and `total`, which the kernel touches only if it adds
    _rms_norm[grid](x, unused, unused, gain, gate, out, eps, adds=0, launch_pdl=can_overlap(x.device), **options)
    return out


def add_and_norm(x: Tensor, update: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    update = update.contiguous()
    out = x.new_empty(x.shape)
    total = x.new_empty(x.shape)
    gate = None
    grid, options = norm_launch(x, gain, gate)
    _rms_norm[grid](x, update, total, gain, gate, out, eps, adds=1, launch_pdl=can_overlap(x.device), **options)
    return total, out


@triton.jit
def _apply_gate(
    x: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    take_turn()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    values = load_fp32(x + row * stride + column, column < width)
    gates = load_fp32(gate + row * stride + column, column < width)
    values *= silu(gates) if ACTIVATION == "silu" else tl.sigmoid(gates)
    tl.store(out + row * width + column, values, mask=column < width)


def _gated(x: Tensor, gate: Tensor, activation: str) -> Tensor:
    """Compute `x * activation(gate)`, for two tensors with the same row stride."""
    out = x.new_empty(x.shape)
    width = x.shape[-1]
    _apply_gate[len(x), triton.cdiv(width, COLUMNS_PER_PROGRAM)](
        x,
        gate,
        out,
        x.stride(0),
        width,
        ACTIVATION=activation,
        BLOCK_WIDTH=COLUMNS_PER_PROGRAM,
        launch_pdl=can_overlap(x.device),
    )
    return out


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return _gated(up, gate, "silu")


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return _gated(x.contiguous(), gate.contiguous(), "sigmoid")
