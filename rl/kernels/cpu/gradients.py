"""On a CPU, gradients are those of the plain formulas."""

from collections.abc import Sequence

from torch import Tensor

from lockstep.rl.kernels import reference, tree_kernels
from lockstep.rl.kernels.records import Heads, Rotation, Sequences


def swiglu_gradient(grad: Tensor, gate_up: Tensor) -> Tensor:
    return reference.gradients(reference.swiglu, [grad], gate_up)[0]


def rms_norm_gradients(grad: Tensor, x: Tensor, gain: Tensor, eps: float, gate: Tensor | None = None) -> list[Tensor]:
    inputs = [x] if gate is None else [x, gate]
    return reference.gradients(lambda x, gate=None: reference.rms_norm(x, gain, eps, gate), [grad], *inputs)


def causal_conv_gradient(
    grad: Tensor, x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences
) -> Tensor:
    (out,) = reference.gradients(lambda x: reference.causal_conv(x, taps, num_key_heads, key_dim, sequences), [grad], x)
    return out


def sigmoid_gate_gradients(grad: Tensor, x: Tensor, gate: Tensor) -> list[Tensor]:
    return reference.gradients(reference.sigmoid_gate, [grad], x, gate)


def delta_gates_gradient(grads: Sequence[Tensor], beta_alpha: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    return reference.gradients(lambda x: reference.delta_gates(x, a_log, dt_bias), grads, beta_alpha)[0]


def route_gradient(grad: Tensor, x: Tensor, router: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    return reference.gradients(lambda x: reference.route_weights(x, router, choices), [grad], x)[0]


def combine_gradients(
    grad: Tensor, routed: Tensor, weights: Tensor, shared: Tensor | None = None, shared_gate: Tensor | None = None
) -> list[Tensor]:
    inputs = [x for x in (routed, weights, shared, shared_gate) if x is not None]
    return reference.gradients(reference.combine, [grad], *inputs)


def attention_gradients(
    grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, sequences: Sequences
) -> list[Tensor]:
    if sequences.tree:
        return tree_kernels.attention_gradients(reference.attend_last, grad, queries, keys, values, sequences.tree)
    return reference.gradients(lambda q, k, v: reference.attention(q, k, v, sequences), [grad], queries, keys, values)


def split_heads_gradient(
    grads: Sequence[Tensor], qkv: Tensor, heads: Heads, rotation: Rotation, sequences: Sequences
) -> Tensor:
    return reference.gradients(lambda qkv: reference.split_heads(qkv, heads, rotation, sequences), grads, qkv)[0]


def logprob_gradients(logits: Tensor, temperature: float, tokens: Tensor, logprobs: Tensor) -> Tensor:
    chosen = tokens[:, None]
    chosen_logits = logits.gather(1, chosen)
    probabilities = logits.sub_(chosen_logits).div_(temperature).add_(logprobs[:, None]).exp_()
    # The gradient is 1 - p for the chosen token and -p for the others. `expm1` stays accurate where p is near 1.
    return probabilities.scatter_(1, chosen, logprobs.expm1()[:, None]).bfloat16().neg_()
