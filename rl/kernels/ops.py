"""The kernels as differentiable functions. The values always come from the back end's invariant kernel.

A `pool` is the sampler's cache for one layer. The trainer passes none, and its sequences are whole.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.rl.kernels import reference
from lockstep.rl.kernels.backend import for_device
from lockstep.rl.kernels.records import Heads, Rotation, Sequences

LOGITS_CHUNK = 1024


class _Exact(torch.autograd.Function):
    """Takes its value from `kernel(*inputs)` and its gradients from `gradients(grads, *inputs)`."""

    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Any], gradients: Callable[..., list[Tensor]], *inputs: Tensor) -> Any:
        ctx.gradients = gradients
        ctx.save_for_backward(*inputs)
        return kernel(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(grads, *ctx.saved_tensors)


def _apply(kernel: Callable[..., Any], gradients: Callable[..., list[Tensor]], *inputs: Tensor) -> Any:
    return _Exact.apply(kernel, gradients, *inputs) if torch.is_grad_enabled() else kernel(*inputs)


def _exact(kernel: Callable[..., Any], formula: Callable[..., Any], *inputs: Tensor) -> Any:
    """With the gradients of `formula`, the same function rounded another way."""
    return _apply(kernel, partial(reference.gradients, formula), *inputs)


def rms_norm(x: Tensor, gain: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    backend = for_device(x.device)
    return _apply(
        lambda x, *gate: backend.rms_norm(x, gain, eps, *gate),
        lambda grads, x, *gate: backend.rms_norm_gradients(grads[0], x, gain, eps, *gate),
        *([x] if gate is None else [x, gate]),
    )


def add_and_norm(x: Tensor, update: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`x + update` and its `rms_norm`, which take one launch where no gradient is wanted."""
    if torch.is_grad_enabled():
        return (total := x + update), rms_norm(total, gain, eps)
    return for_device(x.device).add_and_norm(x, update, gain, eps)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    backend = for_device(x.device)
    return _apply(backend.sigmoid_gate, lambda grads, *both: backend.sigmoid_gate_gradients(grads[0], *both), x, gate)


def swiglu(gate_up: Tensor) -> Tensor:
    backend = for_device(gate_up.device)
    return _apply(backend.swiglu, lambda grads, x: [backend.swiglu_gradient(grads[0], x)], gate_up)


class _Attention(torch.autograd.Function):
    """Its gradients need its output too, which a gate or an adapter after it keeps anyway."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, sequences: Sequences) -> Tensor:
        out = for_device(queries.device).attention(queries, keys, values, sequences)
        ctx.sequences = sequences
        ctx.save_for_backward(queries, keys, values, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, out = ctx.saved_tensors
        return *for_device(grad.device).attention_gradients(grad, queries, keys, values, out, ctx.sequences), None


def attention(
    qkv: Tensor, heads: Heads, rotation: Rotation, sequences: Sequences, pool: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Causal attention from a fused projection's output, with its norms, rotary embedding and output gate."""
    backend = for_device(qkv.device)

    def split(qkv: Tensor) -> tuple[Tensor, ...]:
        keys, values = pool or (qkv.new_empty(len(qkv), heads.num_groups, heads.dim) for _ in range(2))
        return *backend.split_heads(qkv, heads, rotation, sequences, keys, values), keys, values

    queries, gates, keys, values = _apply(
        split, lambda grads, qkv: [backend.split_heads_gradient(grads, qkv, heads, rotation, sequences)], qkv
    )
    mixed = _Attention.apply(queries, keys, values, sequences).flatten(1)
    return sigmoid_gate(mixed, gates.flatten(1)) if heads.gated else mixed


def causal_conv(
    x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences, pool: Tensor | None = None
) -> Tensor:
    backend = for_device(x.device)
    history = x.new_empty(1, len(taps), taps.shape[1] - 1) if pool is None else pool
    return _apply(
        lambda x: backend.causal_conv(x, taps, num_key_heads, key_dim, sequences, history),
        lambda grads, x: [backend.causal_conv_gradient(grads[0], x, taps, num_key_heads, key_dim, sequences)],
        x,
    )


def delta_gates(beta_alpha: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    backend = for_device(beta_alpha.device)
    return _apply(
        lambda x: backend.delta_gates(x, a_log, dt_bias),
        lambda grads, x: [backend.delta_gates_gradient(grads, x, a_log, dt_bias)],
        beta_alpha,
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
    backend = for_device(qkv.device)
    num_heads = beta.shape[1]
    key_width = num_key_heads * key_dim
    value_width = qkv.shape[1] - 2 * key_width
    states = beta.new_empty(1, num_heads, value_width // num_heads, key_dim) if pool is None else pool

    def formula(qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        q, k, v = qkv.split([key_width, key_width, value_width], 1)
        q = q.unflatten(1, (-1, key_dim))
        k = k.unflatten(1, (-1, key_dim))
        v = v.unflatten(1, (num_heads, -1))
        return backend.differentiable_delta_rule(q, k, v, log_decay, beta, sequences).flatten(1)

    return _exact(
        lambda qkv, g, b: backend.delta_rule(qkv, g, b, num_key_heads, sequences, states), formula, qkv, log_decay, beta
    )


def route(x: Tensor, router: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights. The logits are not rounded to bf16, which would only make ties."""
    choices, weights = for_device(x.device).route(logits(x.detach(), router), top_k)
    return choices, _exact(lambda x: weights, lambda x: reference.route_weights(x, router, choices), x)


def combine(routed: Tensor, weights: Tensor, shared: Tensor, shared_gate: Tensor) -> Tensor:
    return _exact(for_device(routed.device).combine, reference.combine, routed, weights, shared, shared_gate)


def logits(hidden: Tensor, head: Tensor) -> Tensor:
    """`hidden @ head.T` in fp32. Not differentiable: training uses `token_logprobs`."""
    out = hidden.new_empty(len(hidden), len(head), dtype=torch.float32)
    for_device(hidden.device).matmul(hidden, head, out)
    return out


class _OfLogits(torch.autograd.Function):
    """One number per row of logits, so its gradient is one vector, worked out while the row's logits exist.

    `measure(logits, rows, with_slopes)` gives the numbers and, if asked, their gradients for `logits / temperature`.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, measure: Callable[..., Any], temperature: float, chunk: int
    ) -> Tensor:
        values = []
        slopes = []
        for rows in (slice(start, start + chunk) for start in range(0, len(hidden), chunk)):
            value, slope = measure(logits(hidden[rows], head), rows, ctx.needs_input_grad[0])
            values.append(value)
            if slope is not None:
                slopes.append(for_device(hidden.device).mm(slope, head, torch.float32) / temperature)
            del slope
        if slopes:
            ctx.save_for_backward(torch.cat(slopes))
        return torch.cat(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad[:, None] * ctx.saved_tensors[0], None, None, None, None


def token_logprobs(
    hidden: Tensor, head: Tensor, tokens: Tensor, temperature: float, chunk: int = LOGITS_CHUNK
) -> Tensor:
    """The fp32 logprob of each row's token. No more than `chunk` rows of logits exist at a time."""
    backend = for_device(hidden.device)

    def measure(scores: Tensor, rows: slice, with_slopes: bool) -> tuple[Tensor, Tensor | None]:
        logprobs = backend.token_logprobs(scores, scores.new_full((len(scores),), temperature), tokens[rows])
        return logprobs, backend.logprob_slopes(scores, temperature, tokens[rows], logprobs) if with_slopes else None

    return _OfLogits.apply(hidden, head, measure, temperature, chunk)


def entropies(hidden: Tensor, head: Tensor, temperature: float) -> Tensor:
    """Of each row's distribution, in fp32. The sampler has no counterpart, so this need not be invariant."""

    def measure(scores: Tensor, rows: slice, with_slopes: bool) -> tuple[Tensor, Tensor | None]:
        logprobs = scores.div_(temperature).log_softmax(1)
        probabilities = torch.exp(logprobs, out=scores)
        entropy = -(probabilities * logprobs).sum(1)
        return entropy, logprobs.add_(entropy[:, None]).mul_(probabilities).neg_().bfloat16() if with_slopes else None

    return _OfLogits.apply(hidden, head, measure, temperature, LOGITS_CHUNK // 2)
