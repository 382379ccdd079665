"""Norms and gates. Order of summation: a norm adds its squares in a tree that depends on its width alone."""

import triton
import triton.language as tl
from torch import Tensor

WIDE = 1024


@triton.jit
def load_fp32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def _rms_norm(
    x: tl.tensor,
    gain: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
    BR: tl.constexpr,
    BW: tl.constexpr,
) -> None:
    row, run, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BR + tl.arange(0, BR), tl.arange(0, BW)
    inside, column = (run[:, None] < RUNS) & (channel[None, :] < WIDTH), run[:, None] * WIDTH + channel[None, :]
    values = load_fp32(x + row * RUNS * WIDTH + column, inside)
    factor = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)
    normed = values * factor[:, None] * load_fp32(gain + channel, channel < WIDTH)[None, :]
    if gate is not None:
        normed *= silu(load_fp32(gate + row * GATE_STRIDE + column, inside))
    tl.store(out + row * RUNS * WIDTH + column, normed, mask=inside)


def norm_launch(x: Tensor, gain: Tensor, gate: Tensor | None) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the options. Only the number of programs depends on the batch."""
    num_runs, width = x.shape[1] // len(gain), triton.next_power_of_2(len(gain))
    sizes = {"RUNS": num_runs, "WIDTH": len(gain), "BR": max(1, WIDE // width), "BW": width}
    options = {"GATE_STRIDE": 0 if gate is None else gate.stride(0), "num_warps": 4 if width <= 2048 else 8}
    return (len(x), triton.cdiv(num_runs, sizes["BR"])), sizes | options


def rms_norm(x: Tensor, gain: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    out, (grid, options) = x.new_empty(x.shape), norm_launch(x, gain, gate)
    _rms_norm[grid](x.contiguous(), gain, gate, out, eps, **options)
    return out


@triton.jit
def _gated(
    x: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    SILU: tl.constexpr,
    BW: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BW + tl.arange(0, BW)
    gates = load_fp32(gate + row * stride + column, column < width)
    factor = silu(gates) if SILU else tl.sigmoid(gates)
    values = load_fp32(x + row * stride + column, column < width)
    tl.store(out + row * width + column, factor * values, mask=column < width)


def _gate(x: Tensor, gate: Tensor, use_silu: bool) -> Tensor:
    out = x.new_empty(x.shape)
    _gated[len(x), triton.cdiv(x.shape[1], WIDE)](x, gate, out, x.stride(0), x.shape[1], use_silu, WIDE)
    return out


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return _gate(up, gate, use_silu=True)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return _gate(x.contiguous(), gate.contiguous(), use_silu=False)
