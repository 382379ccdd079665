"""Gradients of the norms, the gates, the convolution and the logprobs: one or two passes each, with no atomics."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from lockstep.rl.kernels.gpu.rowwise import COLUMNS_PER_PROGRAM, load_fp32, norm_launch, silu
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.kernels.reference import UNIT_EPS

_UNIT_EPS = tl.constexpr(UNIT_EPS)
CONV_ROWS_PER_PROGRAM = 16
CONV_CHANNELS_PER_PROGRAM = 128
LOGITS_PER_PROGRAM = 4096


@triton.jit
def _silu_derivative(x: tl.tensor) -> tl.tensor:
    sigmoid = tl.sigmoid(x)
    return sigmoid * (1 + x * (1 - sigmoid))


@triton.jit
def _swiglu(grad: tl.tensor, gate_up: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK_WIDTH: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    mask = column < width
    offsets = 2 * row * width + column
    grad_out = load_fp32(grad + row * width + column, mask)
    gate = load_fp32(gate_up + offsets, mask)
    tl.store(out + offsets, grad_out * load_fp32(gate_up + offsets + width, mask) * _silu_derivative(gate), mask=mask)
    tl.store(out + offsets + width, grad_out * silu(gate), mask=mask)


def swiglu_gradient(grad: Tensor, gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty(gate_up.shape)
    num_rows, width = grad.shape
    grid = (num_rows, triton.cdiv(width, COLUMNS_PER_PROGRAM))
    _swiglu[grid](grad.contiguous(), gate_up.contiguous(), out, width, BLOCK_WIDTH=COLUMNS_PER_PROGRAM)
    return out


@triton.jit
def _sigmoid_gate(
    grad: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    grad_x: tl.tensor,
    grad_gate: tl.tensor,
    width: tl.tensor,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    mask = column < width
    offsets = tl.program_id(0).to(tl.int64) * width + column
    sigmoid = tl.sigmoid(load_fp32(gate + offsets, mask))
    gated_grad = load_fp32(grad + offsets, mask) * sigmoid
    tl.store(grad_x + offsets, gated_grad, mask=mask)
    tl.store(grad_gate + offsets, gated_grad * load_fp32(x + offsets, mask) * (1 - sigmoid), mask=mask)


def sigmoid_gate_gradients(grad: Tensor, x: Tensor, gate: Tensor) -> list[Tensor]:
    grad_x = x.new_empty(x.shape)
    grad_gate = x.new_empty(x.shape)
    num_rows, width = x.shape
    _sigmoid_gate[num_rows, triton.cdiv(width, COLUMNS_PER_PROGRAM)](
        grad.contiguous(), x.contiguous(), gate.contiguous(), grad_x, grad_gate, width, BLOCK_WIDTH=COLUMNS_PER_PROGRAM
    )
    return [grad_x, grad_gate]


@triton.jit
def _logits(
    logits: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    out: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    chosen = tl.load(tokens + row)
    logprob = tl.load(logprobs + row)
    scores = logits + row * VOCAB
    probability = tl.exp(
        (load_fp32(scores + token, token < VOCAB) - tl.load(scores + chosen)) * inverse_temperature + logprob
    )
    grad = -tl.where(token == chosen, libdevice.expm1(logprob), probability)
    tl.store(out + row * VOCAB + token, grad, mask=token < VOCAB)


def logprob_gradients(logits: Tensor, temperature: float, tokens: Tensor, logprobs: Tensor) -> Tensor:
    out = torch.empty_like(logits, dtype=torch.bfloat16)
    num_rows, vocab_size = logits.shape
    _logits[num_rows, triton.cdiv(vocab_size, LOGITS_PER_PROGRAM)](
        logits,
        tokens.contiguous(),
        logprobs,
        out,
        inverse_temperature=1 / temperature,
        VOCAB=vocab_size,
        BLOCK_WIDTH=LOGITS_PER_PROGRAM,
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
    BLOCK_RUNS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    run = tl.program_id(1) * BLOCK_RUNS + tl.arange(0, BLOCK_RUNS)
    channel = tl.arange(0, BLOCK_WIDTH)
    mask = (run[:, None] < RUNS) & (channel[None, :] < WIDTH)
    column = run[:, None] * WIDTH + channel[None, :]
    offsets = row * RUNS * WIDTH + column
    values = load_fp32(x + offsets, mask)
    factor = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    unit = values * factor
    grad_unit = load_fp32(grad + offsets, mask) * load_fp32(gain + channel, channel < WIDTH)[None, :]
    if gate is not None:
        gates = load_fp32(gate + row * GATE_STRIDE + column, mask)
        tl.store(grad_gate + offsets, grad_unit * unit * _silu_derivative(gates), mask=mask)
        grad_unit *= silu(gates)
    tl.store(grad_x + offsets, factor * (grad_unit - unit * (tl.sum(grad_unit * unit, 1) / WIDTH)[:, None]), mask=mask)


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
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Backpropagate through the unit length and the silu, for some rows of one head."""
    row = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    channel = (tl.program_id(1) * DIM + tl.arange(0, BLOCK_DIM))[None, :]
    is_channel = (tl.arange(0, BLOCK_DIM)[None, :] < DIM) & (channel < CHANNELS)
    mask = is_channel & (row < num_rows)
    position = tl.load(positions + row, mask=row < num_rows, other=0)
    total = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
    for back in tl.static_range(TAPS):
        earlier = load_fp32(x + (row - back) * STRIDE + channel, mask & (position >= back))
        total += earlier * load_fp32(taps + channel * TAPS + TAPS - 1 - back, is_channel)
    grad_silu = load_fp32(grad + row * CHANNELS + channel, mask)
    if tl.program_id(1) < UNIT_HEADS:
        factor = tl.rsqrt(tl.sum(silu(total) * silu(total), 1) + _UNIT_EPS)[:, None]
        unit = silu(total) * factor
        grad_silu = factor * (grad_silu - unit * tl.sum(grad_silu * unit, 1)[:, None])
    tl.store(out + row * CHANNELS + channel, grad_silu * _silu_derivative(total), mask=mask)


@triton.jit(do_not_specialize=["num_rows"])
def _conv_taps(
    grad: tl.tensor,
    taps: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Backpropagate through the taps. Each input gathers from the later rows of its own sequence."""
    row = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    channel = (tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
    total = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for ahead in tl.static_range(TAPS):
        reaches = tl.load(positions + row + ahead, mask=row + ahead < num_rows, other=-1) >= ahead
        later = load_fp32(grad + (row + ahead) * CHANNELS + channel, reaches & (channel < CHANNELS))
        total += later * load_fp32(taps + channel * TAPS + TAPS - 1 - ahead, channel < CHANNELS)
    tl.store(out + row * CHANNELS + channel, total, mask=(row < num_rows) & (channel < CHANNELS))


def causal_conv_gradient(
    grad: Tensor, x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences
) -> Tensor:
    num_rows, num_channels = x.shape
    num_taps = taps.shape[1]
    num_row_blocks = triton.cdiv(num_rows, CONV_ROWS_PER_PROGRAM)
    grad_before_silu = x.new_empty(x.shape)
    out = x.new_empty(x.shape)
    _conv_activation[num_row_blocks, triton.cdiv(num_channels, key_dim)](
        grad.contiguous(),
        x,
        taps,
        sequences.positions,
        grad_before_silu,
        num_rows,
        STRIDE=x.stride(0),
        CHANNELS=num_channels,
        TAPS=num_taps,
        UNIT_HEADS=2 * num_key_heads,
        DIM=key_dim,
        BLOCK_ROWS=CONV_ROWS_PER_PROGRAM,
        BLOCK_DIM=triton.next_power_of_2(key_dim),
    )
    _conv_taps[num_row_blocks, triton.cdiv(num_channels, CONV_CHANNELS_PER_PROGRAM)](
        grad_before_silu,
        taps,
        sequences.positions,
        out,
        num_rows,
        CHANNELS=num_channels,
        TAPS=num_taps,
        BLOCK_ROWS=CONV_ROWS_PER_PROGRAM,
        BLOCK_CHANNELS=CONV_CHANNELS_PER_PROGRAM,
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
    BLOCK_HEADS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BLOCK_HEADS)
    mask = head < HEADS
    source = beta_alpha + row * stride + head
    offsets = row * HEADS + head
    beta_logit = load_fp32(source, mask)
    step = load_fp32(source + HEADS, mask) + load_fp32(dt_bias + head, mask)
    grad_beta_logit = load_fp32(grad_beta + offsets, mask) * tl.sigmoid(beta_logit) * tl.sigmoid(-beta_logit)
    grad_step = load_fp32(grad_log_decay + offsets, mask) * -tl.exp(load_fp32(a_log + head, mask)) * tl.sigmoid(step)
    tl.store(out + 2 * row * HEADS + head, grad_beta_logit, mask=mask)
    tl.store(out + (2 * row + 1) * HEADS + head, grad_step, mask=mask)


def delta_gates_gradient(grads: Sequence[Tensor], beta_alpha: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    out = beta_alpha.new_empty(beta_alpha.shape)
    num_heads = len(a_log)
    grad_log_decay, grad_beta = grads
    _delta_gates[(len(out),)](
        grad_log_decay.contiguous(),
        grad_beta.contiguous(),
        beta_alpha,
        a_log,
        dt_bias,
        out,
        stride=beta_alpha.stride(0),
        HEADS=num_heads,
        BLOCK_HEADS=triton.next_power_of_2(num_heads),
        num_warps=1,
    )
    return out
