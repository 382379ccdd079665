"""Gradients of the norms, the gates, the convolution and the logprobs: one or two passes each, with no atomics."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from lockstep.rl.kernels.gpu.rowwise import WIDE, load_fp32, norm_launch, silu
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.kernels.reference import UNIT_EPS

_UNIT_EPS = tl.constexpr(UNIT_EPS)
_CONV_ROWS = 16


@triton.jit
def _silu_slope(x: tl.tensor) -> tl.tensor:
    share = tl.sigmoid(x)
    return share * (1 + x * (1 - share))


@triton.jit
def _swiglu(grad: tl.tensor, gate_up: tl.tensor, out: tl.tensor, width: tl.tensor, BW: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BW + tl.arange(0, BW)
    inside = column < width
    at = 2 * row * width + column
    g = load_fp32(grad + row * width + column, inside)
    gate = load_fp32(gate_up + at, inside)
    tl.store(out + at, g * load_fp32(gate_up + at + width, inside) * _silu_slope(gate), mask=inside)
    tl.store(out + at + width, g * silu(gate), mask=inside)


def swiglu_gradient(grad: Tensor, gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty(gate_up.shape)
    _swiglu[len(out), triton.cdiv(grad.shape[1], WIDE)](
        grad.contiguous(), gate_up.contiguous(), out, grad.shape[1], WIDE
    )
    return out


@triton.jit
def _sigmoid_gate(
    grad: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    grad_x: tl.tensor,
    grad_gate: tl.tensor,
    width: tl.tensor,
    BW: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BW + tl.arange(0, BW)
    inside = column < width
    at = tl.program_id(0).to(tl.int64) * width + column
    share = tl.sigmoid(load_fp32(gate + at, inside))
    g = load_fp32(grad + at, inside) * share
    tl.store(grad_x + at, g, mask=inside)
    tl.store(grad_gate + at, g * load_fp32(x + at, inside) * (1 - share), mask=inside)


def sigmoid_gate_gradients(grad: Tensor, x: Tensor, gate: Tensor) -> list[Tensor]:
    grads = [x.new_empty(x.shape) for _ in range(2)]
    inputs = (t.contiguous() for t in (grad, x, gate))
    _sigmoid_gate[len(x), triton.cdiv(x.shape[1], WIDE)](*inputs, *grads, x.shape[1], WIDE)
    return grads


@triton.jit
def _logits(
    logits: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    out: tl.tensor,
    coldness: tl.tensor,
    VOCAB: tl.constexpr,
    BW: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BW + tl.arange(0, BW)
    chosen = tl.load(tokens + row)
    logprob = tl.load(logprobs + row)
    scores = logits + row * VOCAB
    share = tl.exp((load_fp32(scores + token, token < VOCAB) - tl.load(scores + chosen)) * coldness + logprob)
    slope = -tl.where(token == chosen, libdevice.expm1(logprob), share)
    tl.store(out + row * VOCAB + token, slope, mask=token < VOCAB)


def logprob_slopes(logits: Tensor, temperature: float, tokens: Tensor, logprobs: Tensor) -> Tensor:
    out = torch.empty_like(logits, dtype=torch.bfloat16)
    vocab_size = logits.shape[1]
    _logits[len(out), triton.cdiv(vocab_size, 4 * WIDE)](
        logits, tokens.contiguous(), logprobs, out, 1 / temperature, vocab_size, 4 * WIDE
    )
    return out


@triton.jit
def _rms_norm(
    grad: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    gate: tl.tensor,
    grad_x: tl.tensor,
    grad_gate: tl.tensor,
    eps: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
    BR: tl.constexpr,
    BW: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    run = tl.program_id(1) * BR + tl.arange(0, BR)
    channel = tl.arange(0, BW)
    inside = (run[:, None] < RUNS) & (channel[None, :] < WIDTH)
    column = run[:, None] * WIDTH + channel[None, :]
    at = row * RUNS * WIDTH + column
    values = load_fp32(x + at, inside)
    factor = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    unit = values * factor
    g = load_fp32(grad + at, inside) * load_fp32(gain + channel, channel < WIDTH)[None, :]
    if gate is not None:
        gates = load_fp32(gate + row * GATE_STRIDE + column, inside)
        tl.store(grad_gate + at, g * unit * _silu_slope(gates), mask=inside)
        g *= silu(gates)
    tl.store(grad_x + at, factor * (g - unit * (tl.sum(g * unit, 1) / WIDTH)[:, None]), mask=inside)


def rms_norm_gradients(grad: Tensor, x: Tensor, gain: Tensor, eps: float, gate: Tensor | None = None) -> list[Tensor]:
    grad_x = x.new_empty(x.shape)
    grad_gate = None if gate is None else x.new_empty(x.shape)
    grid, options = norm_launch(x, gain, gate)
    _rms_norm[grid](grad.contiguous(), x.contiguous(), gain, gate, grad_x, grad_gate, eps, **options)
    return [grad_x] if grad_gate is None else [grad_x, grad_gate]


@triton.jit(do_not_specialize=["num_rows"])
def _conv_activation(
    grad: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    UNIT_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """Back through the unit length and the silu, for some rows of one head."""
    row = (tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT))[:, None]
    channel = (tl.program_id(1) * DIM + tl.arange(0, BD))[None, :]
    is_channel = (tl.arange(0, BD)[None, :] < DIM) & (channel < CHANNELS)
    inside = is_channel & (row < num_rows)
    position = tl.load(positions + row, mask=row < num_rows, other=0)
    total = tl.zeros((BT, BD), tl.float32)
    for back in tl.static_range(TAPS):
        earlier = load_fp32(x + (row - back) * STRIDE + channel, inside & (position >= back))
        total += earlier * load_fp32(taps + channel * TAPS + TAPS - 1 - back, is_channel)
    g = load_fp32(grad + row * CHANNELS + channel, inside)
    if tl.program_id(1) < UNIT_HEADS:
        factor = tl.rsqrt(tl.sum(silu(total) * silu(total), 1) + _UNIT_EPS)[:, None]
        unit = silu(total) * factor
        g = factor * (g - unit * tl.sum(g * unit, 1)[:, None])
    tl.store(out + row * CHANNELS + channel, g * _silu_slope(total), mask=inside)


@triton.jit(do_not_specialize=["num_rows"])
def _conv_taps(
    grad: tl.tensor,
    taps: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BT: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """Each input gathers from the later rows of its own sequence."""
    row = (tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT))[:, None]
    channel = (tl.program_id(1) * BC + tl.arange(0, BC))[None, :]
    total = tl.zeros((BT, BC), tl.float32)
    for ahead in tl.static_range(TAPS):
        reaches = tl.load(positions + row + ahead, mask=row + ahead < num_rows, other=-1) >= ahead
        later = load_fp32(grad + (row + ahead) * CHANNELS + channel, reaches & (channel < CHANNELS))
        total += later * load_fp32(taps + channel * TAPS + TAPS - 1 - ahead, channel < CHANNELS)
    tl.store(out + row * CHANNELS + channel, total, mask=(row < num_rows) & (channel < CHANNELS))


def causal_conv_gradient(
    grad: Tensor, x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences
) -> Tensor:
    num_rows, num_channels = x.shape
    bands = triton.cdiv(len(x), _CONV_ROWS)
    before_silu = x.new_empty(x.shape)
    out = x.new_empty(x.shape)
    _conv_activation[bands, triton.cdiv(num_channels, key_dim)](
        *(grad.contiguous(), x, taps, sequences.positions, before_silu, num_rows, x.stride(0), *taps.shape),
        *(2 * num_key_heads, key_dim, _CONV_ROWS, triton.next_power_of_2(key_dim)),
    )
    _conv_taps[bands, triton.cdiv(num_channels, 128)](
        before_silu, taps, sequences.positions, out, num_rows, *taps.shape, _CONV_ROWS, 128
    )
    return out


@triton.jit
def _delta_gates(
    grad_log_decay: tl.tensor,
    grad_beta: tl.tensor,
    beta_alpha: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    HEADS: tl.constexpr,
    BH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BH)
    inside = head < HEADS
    source = beta_alpha + row * stride + head
    at = row * HEADS + head
    write = load_fp32(source, inside)
    step = load_fp32(source + HEADS, inside) + load_fp32(dt_bias + head, inside)
    for_write = load_fp32(grad_beta + at, inside) * tl.sigmoid(write) * tl.sigmoid(-write)
    for_step = load_fp32(grad_log_decay + at, inside) * -tl.exp(load_fp32(a_log + head, inside)) * tl.sigmoid(step)
    tl.store(out + 2 * row * HEADS + head, for_write, mask=inside)
    tl.store(out + (2 * row + 1) * HEADS + head, for_step, mask=inside)


def delta_gates_gradient(grads: Sequence[Tensor], beta_alpha: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    out = beta_alpha.new_empty(beta_alpha.shape)
    sizes = (len(a_log), triton.next_power_of_2(len(a_log)))
    inputs = *(grad.contiguous() for grad in grads), beta_alpha, a_log, dt_bias
    _delta_gates[(len(out),)](*inputs, out, beta_alpha.stride(0), *sizes, num_warps=1)
    return out
