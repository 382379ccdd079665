"""Softmax attention.

Order of summation: a score adds its channels in index order. The softmax's denominator and the weighted values add
the keys from position 0 up to the query's own.
"""

import math

import numpy as np
import torch
from torch import Tensor

from lockstep.rl.kernels.cpu.rowwise import normalize
from lockstep.rl.kernels.cpu.scalar import Array, add_multiple, bits, exp, f32, floats, from_bf16, kernel, rounded
from lockstep.rl.kernels.records import Heads, Rotation, Sequences


@kernel
def _rotate(x: Array, gain: Array, eps: float, frequencies: Array, positions: Array, scale: float) -> Array:
    """Apply each head's norm, unless `gain` is empty, and then the rotary embedding."""
    out = x.copy()
    half = len(frequencies)
    for row in range(len(x)):
        for head in range(x.shape[1] if len(gain) else 0):
            normalize(x[row, head], gain, eps, out[row, head])
        for i in range(half):
            angle = np.float64(f32(positions[row, i]) * frequencies[i])
            cos = f32(math.cos(angle) * scale)
            sin = f32(math.sin(angle) * scale)
            for head in range(x.shape[1]):
                first = out[row, head, i]
                second = out[row, head, half + i]
                out[row, head, i], out[row, head, half + i] = first * cos - second * sin, second * cos + first * sin
    return out


def split_heads(
    qkv: Tensor, heads: Heads, rotation: Rotation, sequences: Sequences, keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    if rotation.bias is not None:
        qkv = qkv + rotation.bias  # in fp32
    grouped = qkv.unflatten(1, (heads.num_groups, -1, heads.dim))
    q, gates, k, v = (section.flatten(1, 2) for section in grouped.split(heads.sections, 2))
    frequencies = floats(rotation.frequencies)
    positions = rotation.positions(sequences).contiguous().numpy()

    def rotate(x: Tensor, gain: Tensor | None) -> Tensor:
        gains = floats(torch.empty(0) if gain is None else gain)
        return rounded(_rotate(floats(x), gains, rotation.eps, frequencies, positions, rotation.scale))

    keys[sequences.written] = rotate(k, rotation.key_gain)
    values[sequences.written] = v.bfloat16()
    return rotate(q, rotation.query_gain), gates.to(torch.bfloat16, copy=True)


@kernel
def _attend(query: Array, keys_by_channel: Array, values: Array, scores: Array, out: Array) -> None:
    """Attend with one query to the first `len(scores)` keys. `scores` is scratch."""
    scores[:] = 0
    for channel in range(len(query)):
        add_multiple(scores, query[channel], keys_by_channel[channel])
    maximum = scores.max()
    scale = f32(1 / math.sqrt(len(query)))
    total = f32(0)
    for key in range(len(scores)):
        scores[key] = exp((scores[key] - maximum) * scale)
    for key in range(len(scores)):
        total += scores[key]
        add_multiple(out, scores[key], values[key])
    for channel in range(len(out)):
        out[channel] /= total


@kernel
def _attention(queries: Array, keys: Array, values: Array, starts: Array, positions: Array, pages: Array) -> Array:
    out = np.zeros_like(queries)
    num_groups = keys.shape[1]
    dim = keys.shape[2]
    per_group = queries.shape[1] // num_groups
    for sequence in range(len(starts) - 1):
        length = positions[starts[sequence + 1] - 1] + 1
        k = np.empty((dim, length), f32)
        v = np.empty((length, dim), f32)
        scores = np.empty(length, f32)
        for group in range(num_groups):
            for position in range(length):
                key = keys[pages[sequence, position], group]
                value = values[pages[sequence, position], group]
                for channel in range(dim):
                    k[channel, position], v[position, channel] = from_bf16(key[channel]), from_bf16(value[channel])
            for row in range(starts[sequence], starts[sequence + 1]):
                for head in range(group * per_group, (group + 1) * per_group):
                    _attend(queries[row, head], k, v, scores[: positions[row] + 1], out[row, head])
    return out


def attention(queries: Tensor, keys: Tensor, values: Tensor, sequences: Sequences) -> Tensor:
    starts = sequences.starts.numpy()
    positions = sequences.positions.numpy()
    pages = sequences.pages.contiguous().numpy()
    return rounded(_attention(floats(queries), bits(keys), bits(values), starts, positions, pages))
