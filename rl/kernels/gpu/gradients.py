"""Gradients of the norms, the gates and the logprobs: one pass each, with no atomics."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from lockstep.rl.kernels.gpu.rowwise import COLUMNS_PER_PROGRAM, load_fp32, norm_launch, silu, silu_derivative

LOGITS_PER_PROGRAM = 4096


@triton.jit
def _swiglu(grad: tl.tensor, gate_up: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK_WIDTH: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    mask = column < width
    offsets = 2 * row * width + column
    grad_out = load_fp32(grad + row * width + column, mask)
    gate = load_fp32(gate_up + offsets, mask)
    tl.store(out + offsets, grad_out * load_fp32(gate_up + offsets + width, mask) * silu_derivative(gate), mask=mask)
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
        tl.store(grad_gate + offsets, grad_unit * unit * silu_derivative(gates), mask=mask)
        grad_unit *= silu(gates)
    tl.store(grad_x + offsets, factor * (grad_unit - unit * (tl.sum(grad_unit * unit, 1) / WIDTH)[:, None]), mask=mask)


def rms_norm_gradients(grad: Tensor, x: Tensor, gain: Tensor, eps: float, gate: Tensor | None = None) -> list[Tensor]:
    grad_x = x.new_empty(x.shape)
    grad_gate = None if gate is None else x.new_empty(x.shape)
    grid, options = norm_launch(x, gain, gate)
    _rms_norm[grid](grad.contiguous(), x.contiguous(), gain, gate, grad_x, grad_gate, eps, **options)
    return [grad_x] if grad_gate is None else [grad_x, grad_gate]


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
