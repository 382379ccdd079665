"""Each kernel's formula in plain torch, for whole sequences, unrounded.

Tests compare the kernels with these in fp64, and the backward pass differentiates those that have no gradient kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.rl.kernels.records import Heads, Rotation, Sequences
from lockstep.rl.kernels.weights import FP8_PLANE, INT4_PLANE, Fp8, Packed

UNIT_EPS = 1e-6  # under the root when a delta-rule head is given unit length

# SplitMix64: its stride and its two multipliers.
STRIDE = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB


def widen(x: Tensor) -> Tensor:
    """Convert to fp32, unless the tensor is fp64."""
    return x if x.dtype == torch.float64 else x.float()


def gradients(formula: Callable[..., Any], grads: Sequence[Tensor], *inputs: Tensor) -> list[Tensor]:
    """Backpropagate `grads` through `formula(*inputs)`, and return the inputs' gradients."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        outputs = formula(*leaves)
    return list(torch.autograd.grad(outputs, leaves, grads))


def dequantize(codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    groups = codes.unflatten(-1, (scales.shape[-1], -1)).float()
    values = (groups - zeros[..., None].float()) * scales[..., None].float()
    return values.bfloat16().flatten(-2).contiguous()


def dequantize_fp8(codes: Tensor, scales: Tensor) -> Tensor:
    return dequantize(codes, scales, torch.zeros_like(scales))


def expand(weight: Packed) -> Tensor:
    if isinstance(weight, Fp8):
        pairs = weight.words.view(torch.float8_e4m3fn).unflatten(1, (-1, FP8_PLANE, 2))
        return dequantize_fp8(pairs.transpose(2, 3).flatten(1), weight.scales)
    words = weight.words.unflatten(1, (-1, INT4_PLANE))
    codes = torch.stack([words >> shift & 15 for shift in (0, 4, 8, 12)], 2).flatten(1)
    return dequantize(codes, weight.scales, weight.zeros)


def rms_norm(x: Tensor, gain: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    runs = widen(x).unflatten(-1, (-1, len(gain)))
    normed = F.rms_norm(runs, [len(gain)], gain.to(runs.dtype), eps).flatten(-2)
    return normed if gate is None else normed * F.silu(widen(gate))


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = widen(gate_up).chunk(2, -1)
    return F.silu(gate) * up


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return widen(x) * widen(gate).sigmoid()


def route_weights(x: Tensor, router: Tensor, choices: Tensor) -> Tensor:
    x = widen(x)
    logits = x @ router.to(x.dtype).T
    return logits.gather(1, choices).softmax(1)


def combine(routed: Tensor, weights: Tensor, shared: Tensor | None = None, shared_gate: Tensor | None = None) -> Tensor:
    weighted = routed.unflatten(0, weights.shape) * widen(weights)[..., None]
    if shared is None or shared_gate is None:
        return weighted.sum(1)
    return weighted.sum(1) + sigmoid_gate(shared, shared_gate)


def split_heads(qkv: Tensor, heads: Heads, rotation: Rotation, sequences: Sequences) -> tuple[Tensor, ...]:
    """Queries, gates, keys and values, each [rows, heads, dim]."""
    qkv = widen(qkv) if rotation.bias is None else widen(qkv) + rotation.bias
    grouped = qkv.unflatten(1, (heads.num_groups, -1, heads.dim))
    queries, gates, keys, values = (section.flatten(1, 2) for section in grouped.split(heads.sections, 2))
    angles = (rotation.positions(sequences)[:, None].float() * rotation.frequencies).to(grouped.dtype)
    cos = angles.cos() * rotation.scale
    sin = angles.sin() * rotation.scale
    half = len(rotation.frequencies)

    def rotate(x: Tensor, gain: Tensor | None) -> Tensor:
        x = x if gain is None else rms_norm(x, gain, rotation.eps)
        first, second, rest = x.split([half, half, heads.dim - 2 * half], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    return rotate(queries, rotation.query_gain), gates, rotate(keys, rotation.key_gain), values


def attention(queries: Tensor, keys: Tensor, values: Tensor, sequences: Sequences) -> Tensor:
    def by_sequence(x: Tensor) -> Sequence[Tensor]:
        """Split [rows, heads, dim] into [1, heads, rows, dim] for each sequence."""
        return widen(x).transpose(0, 1)[None].split(sequences.lengths(), 2)

    outputs = [
        F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        for q, k, v in zip(by_sequence(queries), by_sequence(keys), by_sequence(values), strict=True)
    ]
    return torch.cat(outputs, 2)[0].transpose(0, 1)


def attend_last(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """`attention` for the last rows of one sequence, whose keys and values are all given."""
    is_visible = torch.ones(len(queries), len(keys), dtype=torch.bool, device=keys.device)
    is_visible = is_visible.tril(len(keys) - len(queries))
    q, k, v = (widen(x).transpose(0, 1)[None] for x in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v, is_visible, enable_gqa=True)[0].transpose(0, 1)


def causal_conv(x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences) -> Tensor:
    x = widen(x)
    width = taps.shape[1]
    total = x * taps[:, -1]
    for back in range(1, width):
        earlier = F.pad(x, (0, 0, back, 0))[: len(x)]
        total = total + earlier * (sequences.positions >= back)[:, None] * taps[:, -1 - back]
    num_unit_channels = 2 * num_key_heads * key_dim
    queries_keys, values = F.silu(total).split([num_unit_channels, x.shape[1] - num_unit_channels], 1)
    heads = queries_keys.unflatten(1, (-1, key_dim))
    heads = heads * (heads.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()
    return torch.cat([heads.flatten(1), values], 1)


def delta_gates(beta_alpha: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    beta, alpha = widen(beta_alpha).chunk(2, -1)
    return -a_log.exp() * F.softplus(alpha + dt_bias), beta.sigmoid()


def delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, beta: Tensor, sequences: Sequences
) -> Tensor:
    """The gated delta rule on [rows, heads, dim] operands. Each key head serves consecutive value heads."""
    values = widen(values)
    values_per_key = values.shape[1] // keys.shape[1]
    queries = widen(queries).repeat_interleave(values_per_key, 1)
    keys = widen(keys).repeat_interleave(values_per_key, 1)
    state = values.new_zeros(*values.shape[1:], keys.shape[2])
    outputs = []
    for row, position in enumerate(sequences.positions.tolist()):
        if position == 0:
            state = torch.zeros_like(state)
        state = state * log_decay[row].exp()[:, None, None]
        error = values[row] - (state * keys[row, :, None]).sum(-1)
        state = state + (error * beta[row, :, None])[..., None] * keys[row, :, None]
        outputs.append((state * queries[row, :, None]).sum(-1))
    return torch.stack(outputs) * keys.shape[2] ** -0.5


def token_logprobs(logits: Tensor, temperatures: Tensor, tokens: Tensor) -> Tensor:
    return (logits / temperatures[:, None]).log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def gumbel_noise(seed: int, position: int, vocab_size: int) -> Tensor:
    """Noise for every token id: a function of the seed, the position and the id alone.

    The largest noise comes from the smallest uniforms, where fp32 is densest, so rare tokens keep their odds.
    """

    def mix(key: np.ndarray, counters: np.ndarray) -> np.ndarray:
        z = key + (counters + np.uint64(1)) * np.uint64(STRIDE)
        z = (z ^ z >> np.uint64(30)) * np.uint64(MIX_1)
        z = (z ^ z >> np.uint64(27)) * np.uint64(MIX_2)
        return z ^ z >> np.uint64(31)

    key = mix(np.array([seed], np.uint64), np.array([position], np.uint64))
    bits = mix(key, np.arange(vocab_size, dtype=np.uint64)) >> np.uint64(32)
    uniform = np.minimum((bits + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return torch.from_numpy(-np.log(-np.log1p(-uniform)))
