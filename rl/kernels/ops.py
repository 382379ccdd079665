"""The kernels as differentiable functions. The values always come from the back end's invariant kernel.

A `pool` is the sampler's cache for one layer. The trainer passes none, and its sequences are whole or form a tree.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.rl.kernels import tree_kernels
from lockstep.rl.kernels.backend import for_device
from lockstep.rl.kernels.records import Heads, Rotation, Routes, Sequences

LOGITS_CHUNK = 1024


class _KernelFunction(torch.autograd.Function):
    """Takes its value from `kernel(*inputs)` and its gradients from `gradients(grads, *inputs)`."""

    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Any], gradients: Callable[..., list[Tensor]], *inputs: Tensor) -> Any:
        ctx.gradients = gradients
        ctx.save_for_backward(*inputs)
        return kernel(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(grads, *ctx.saved_tensors)


def _run(*inputs: Tensor, kernel: Callable[..., Any], gradients: Callable[..., list[Tensor]]) -> Any:
    """Run a kernel on the inputs, as a step of autograd if gradients are wanted."""
    if torch.is_grad_enabled():
        return _KernelFunction.apply(kernel, gradients, *inputs)
    return kernel(*inputs)


def rms_norm(x: Tensor, gain: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    backend = for_device(x.device)
    inputs = [x] if gate is None else [x, gate]
    return _run(
        *inputs,
        kernel=lambda x, gate=None: backend.rms_norm(x, gain, eps, gate),
        gradients=lambda grads, x, gate=None: backend.rms_norm_gradients(grads[0], x, gain, eps, gate),
    )


def add_and_norm(x: Tensor, update: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Compute `x + update` and its `rms_norm`, in one launch if no gradient is wanted."""
    if torch.is_grad_enabled():
        total = x + update
        return total, rms_norm(total, gain, eps)
    return for_device(x.device).add_and_norm(x, update, gain, eps)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    backend = for_device(x.device)
    return _run(
        x,
        gate,
        kernel=backend.sigmoid_gate,
        gradients=lambda grads, x, gate: backend.sigmoid_gate_gradients(grads[0], x, gate),
    )


def swiglu(gate_up: Tensor) -> Tensor:
    backend = for_device(gate_up.device)
    return _run(
        gate_up,
        kernel=backend.swiglu,
        gradients=lambda grads, gate_up: [backend.swiglu_gradient(grads[0], gate_up)],
    )


class _Attention(torch.autograd.Function):
    """Attention, which saves its output for the backward pass too. A gate or an adapter after it keeps that anyway."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, sequences: Sequences) -> Tensor:
        out = for_device(queries.device).attention(queries, keys, values, sequences)
        ctx.sequences = sequences
        ctx.save_for_backward(queries, keys, values, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, out = ctx.saved_tensors
        grads = for_device(grad.device).attention_gradients(grad, queries, keys, values, out, ctx.sequences)
        return *grads, None


def attention(
    qkv: Tensor, heads: Heads, rotation: Rotation, sequences: Sequences, pool: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Causal attention from a fused projection's output, with its bias, norms, rotary embedding and output gate."""
    backend = for_device(qkv.device)

    def split(qkv: Tensor) -> tuple[Tensor, ...]:
        if pool:
            keys, values = pool
        else:
            keys = qkv.new_empty(len(qkv), heads.num_groups, heads.dim)
            values = qkv.new_empty(len(qkv), heads.num_groups, heads.dim)
        queries, gates = backend.split_heads(qkv, heads, rotation, sequences, keys, values)
        return queries, gates, keys, values

    queries, gates, keys, values = _run(
        qkv,
        kernel=split,
        gradients=lambda grads, qkv: [backend.split_heads_gradient(grads, qkv, heads, rotation, sequences)],
    )
    attended = _Attention.apply(queries, keys, values, sequences).flatten(1)
    return sigmoid_gate(attended, gates.flatten(1)) if heads.gated else attended


def causal_conv(
    x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences, pool: Tensor | None = None
) -> Tensor:
    backend = tree_kernels if sequences.tree else for_device(x.device)
    if pool is None:  # the kernel reads only its shape
        num_channels, num_taps = taps.shape
        pool = x.new_empty(1, num_channels, num_taps - 1)
    return _run(
        x,
        kernel=lambda x: backend.causal_conv(x, taps, num_key_heads, key_dim, sequences, pool),
        gradients=lambda grads, x: [backend.causal_conv_gradient(grads[0], x, taps, num_key_heads, key_dim, sequences)],
    )


def delta_gates(beta_alpha: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    backend = for_device(beta_alpha.device)
    return _run(
        beta_alpha,
        kernel=lambda x: backend.delta_gates(x, a_log, dt_bias),
        gradients=lambda grads, x: [backend.delta_gates_gradient(grads, x, a_log, dt_bias)],
    )


def delta_rule(
    qkv: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    num_key_heads: int,
    key_dim: int,
    sequences: Sequences,
    pool: Tensor | None = None,
) -> Tensor:
    backend = tree_kernels if sequences.tree else for_device(qkv.device)
    num_heads = beta.shape[1]
    key_width = num_key_heads * key_dim
    value_width = qkv.shape[1] - 2 * key_width
    if pool is None:  # the kernel reads only its shape
        pool = beta.new_empty(1, num_heads, value_width // num_heads, key_dim)

    def kernel(qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        return backend.delta_rule(qkv, log_decay, beta, num_key_heads, sequences, pool)

    def gradients(grads: Sequence[Tensor], *inputs: Tensor) -> list[Tensor]:
        redo = partial(for_device(grads[0].device).redo_delta_rule, num_key_heads=num_key_heads, key_dim=key_dim)
        return tree_kernels.delta_rule_gradients(redo, grads[0], inputs, sequences)

    return _run(qkv, log_decay, beta, kernel=kernel, gradients=gradients)


def route(x: Tensor, router: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Choose each row's experts and their weights. The logits stay in fp32: rounding them would only make ties."""
    backend = for_device(x.device)
    choices, weights = backend.route(logits(x.detach(), router), top_k)
    return choices, _run(
        x,
        kernel=lambda x: weights.detach(),  # another tensor, or the node would own its own output
        gradients=lambda grads, x: [backend.route_gradient(grads[0], x, router, choices, weights)],
    )


def sort_pairs(choices: Tensor, num_experts: int) -> Routes:
    return for_device(choices.device).sort_pairs(choices, num_experts)


def combine(routed: Tensor, weights: Tensor, *shared: Tensor) -> Tensor:
    """Add up each row's experts. `shared` is the shared expert's output and its gate, if the model has one."""
    backend = for_device(routed.device)
    return _run(
        routed,
        weights,
        *shared,
        kernel=backend.combine,
        gradients=lambda grads, *inputs: backend.combine_gradients(grads[0], *inputs),
    )


def logits(hidden: Tensor, head: Tensor) -> Tensor:
    """`hidden @ head.T` in fp32. Not differentiable: training uses `token_logprobs`."""
    out = hidden.new_empty(len(hidden), len(head), dtype=torch.float32)
    for_device(hidden.device).matmul(hidden, head, out)
    return out


class _LogitsStatistic(torch.autograd.Function):
    """Reduces each row's logits to one number, a chunk of rows at a time.

    A number's gradient for the hidden state is one vector. It is computed in the forward pass, while the row's logits
    exist. `measure(logits, rows, with_gradient)` gives the numbers and, if asked, their gradients for
    `logits / temperature`.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, measure: Callable[..., Any], temperature: float, chunk: int
    ) -> Tensor:
        with_gradient = ctx.needs_input_grad[0]
        values = []
        grads_hidden = []
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            value, grad_logits = measure(logits(hidden[rows], head), rows, with_gradient)
            values.append(value)
            if grad_logits is not None:
                grads_hidden.append(for_device(hidden.device).mm(grad_logits, head, torch.float32) / temperature)
            del grad_logits  # before the next chunk's logits are allocated
        if grads_hidden:
            ctx.save_for_backward(torch.cat(grads_hidden))
        return torch.cat(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (grad_hidden,) = ctx.saved_tensors
        return grad[:, None] * grad_hidden, None, None, None, None


def token_logprobs(
    hidden: Tensor, head: Tensor, tokens: Tensor, temperature: float, chunk: int = LOGITS_CHUNK
) -> Tensor:
    """Compute the fp32 logprob of each row's token. No more than `chunk` rows of logits exist at a time."""
    backend = for_device(hidden.device)

    def measure(scores: Tensor, rows: slice, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
        temperatures = scores.new_full((len(scores),), temperature)
        logprobs = backend.token_logprobs(scores, temperatures, tokens[rows])
        if not with_gradient:
            return logprobs, None
        return logprobs, backend.logprob_gradients(scores, temperature, tokens[rows], logprobs)

    return _LogitsStatistic.apply(hidden, head, measure, temperature, chunk)


def entropies(hidden: Tensor, head: Tensor, temperature: float) -> Tensor:
    """Compute the fp32 entropy of each row's distribution. The sampler has none, so this need not be invariant."""

    def measure(scores: Tensor, rows: slice, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
        logprobs = scores.div_(temperature).log_softmax(1)
        probabilities = torch.exp(logprobs, out=scores)
        entropy = -(probabilities * logprobs).sum(1)
        if not with_gradient:
            return entropy, None
        gradient = logprobs.add_(entropy[:, None]).mul_(probabilities).neg_()  # -p * (log p + entropy), in place
        return entropy, gradient.bfloat16()

    return _LogitsStatistic.apply(hidden, head, measure, temperature, LOGITS_CHUNK // 2)
