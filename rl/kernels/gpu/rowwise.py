"""Norms and gates. Order of summation: a norm adds its squares in a tree that depends on its width alone."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.rl.kernels.gpu.device import can_overlap, prefetch, take_turn

WIDE = 1024


@triton.jit
def load_fp32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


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
    BR: tl.constexpr,
    BW: tl.constexpr,
) -> None:
    """`adds` is not a constant, so that a norm is the same compiled code with and without the sum before it."""
    row = tl.program_id(0).to(tl.int64)
    run = tl.program_id(1) * BR + tl.arange(0, BR)
    channel = tl.arange(0, BW)
    inside = (run[:, None] < RUNS) & (channel[None, :] < WIDTH)
    column = run[:, None] * WIDTH + channel[None, :]
    at = row * RUNS * WIDTH + column
    prefetch(gain + tl.minimum(tl.arange(0, 256) * 32, WIDTH - 1))
    take_turn()
    gains = load_fp32(gain + channel, channel < WIDTH)
    values = load_fp32(x + at, inside)
    sums = (values + load_fp32(update + at, inside & (adds != 0))).to(x.dtype.element_ty)
    tl.store(total + at, sums, mask=inside & (adds != 0))
    values = tl.where(adds != 0, sums.to(tl.float32), values)
    normed = values * tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None] * gains[None, :]
    if gate is not None:
        normed *= silu(load_fp32(gate + row * GATE_STRIDE + column, inside))
    tl.store(out + at, normed, mask=inside)


def norm_launch(x: Tensor, gain: Tensor, gate: Tensor | None) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the options. Only the number of programs depends on the batch."""
    num_runs = x.shape[1] // len(gain)
    width = triton.next_power_of_2(len(gain))
    sizes = {"RUNS": num_runs, "WIDTH": len(gain), "BR": max(1, WIDE // width), "BW": width}
    options = {"GATE_STRIDE": 0 if gate is None else gate.stride(0), "num_warps": 4 if width <= 2048 else 8}
    return (len(x), triton.cdiv(num_runs, sizes["BR"])), sizes | options


def _normed(x: Tensor, update: Tensor | None, gain: Tensor, eps: float, gate: Tensor | None) -> tuple[Tensor, Tensor]:
    x, out, (grid, options) = x.contiguous(), x.new_empty(x.shape), norm_launch(x, gain, gate)
    summed = (out, out) if update is None else (update.contiguous(), x.new_empty(x.shape))
    _rms_norm[grid](
        x, *summed, gain, gate, out, eps, int(update is not None), **options, launch_pdl=can_overlap(x.device)
    )
    return summed[1], out


def rms_norm(x: Tensor, gain: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    return _normed(x, None, gain, eps, gate)[1]


def add_and_norm(x: Tensor, update: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _normed(x, update, gain, eps, None)


@triton.jit
def _join(
    x: tl.tensor,
    other: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    HOW: tl.constexpr,
    BW: tl.constexpr,
) -> None:
    take_turn()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BW + tl.arange(0, BW)
    values = load_fp32(x + row * stride + column, column < width)
    others = load_fp32(other + row * stride + column, column < width)
    values *= silu(others) if HOW == "silu" else tl.sigmoid(others)
    tl.store(out + row * width + column, values, mask=column < width)


def _joined(x: Tensor, other: Tensor, how: str) -> Tensor:
    out = x.new_empty(x.shape)
    width = x.shape[-1]
    _join[len(x), triton.cdiv(width, WIDE)](
        x, other, out, x.stride(0), width, how, WIDE, launch_pdl=can_overlap(x.device)
    )
    return out


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return _joined(up, gate, "silu")


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return _joined(x.contiguous(), gate.contiguous(), "sigmoid")
