"""Logprobs and the draw. Order of summation: the softmax's denominator adds the vocabulary in id order, in fp64."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.rl.kernels.cpu.scalar import Array, exp, f32, floats, kernel
from lockstep.rl.kernels.reference import MIX_1, MIX_2, STRIDE

u64 = np.uint64
_STRIDE = u64(STRIDE)
_MIX_1 = u64(MIX_1)
_MIX_2 = u64(MIX_2)


@kernel
def _token_logprobs(logits: Array, temperatures: Array, tokens: Array) -> Array:
    out = np.empty(len(logits), f32)
    weights = np.empty(logits.shape[1], f32)
    for row in range(len(logits)):
        scores = logits[row]
        temperature = temperatures[row]
        maximum = scores.max() / temperature
        total = 0.0
        for token in range(len(scores)):
            weights[token] = exp(scores[token] / temperature - maximum)
        for token in range(len(scores)):
            total += weights[token]
        out[row] = (scores[tokens[row]] / temperature - maximum) - math.log(total)
    return out


def token_logprobs(logits: Tensor, temperatures: Tensor, tokens: Tensor) -> Tensor:
    return torch.from_numpy(_token_logprobs(floats(logits), floats(temperatures), tokens.numpy()))


@kernel
def _mix(key: Any, counter: int) -> Any:
    """SplitMix64: the random 64 bits at position `counter` of the stream `key`."""
    z = u64(key) + (u64(counter) + u64(1)) * _STRIDE
    z = (z ^ z >> u64(30)) * _MIX_1
    z = (z ^ z >> u64(27)) * _MIX_2
    return z ^ z >> u64(31)


@kernel
def _draw(logits: Array, temperatures: Array, seeds: Array, positions: Array) -> Array:
    tokens = np.zeros(len(logits), np.int64)
    for row in range(len(logits)):
        key = _mix(seeds[row], positions[row])
        best = -np.inf
        for token in range(logits.shape[1]):
            uniform = min(((_mix(key, token) >> u64(32)) + 0.5) * 2.0**-32, 1 - 2.0**-24)
            scaled = logits[row, token] / temperatures[row]
            if uniform > 2.0**-10 and scaled + 7.0 < best:
                continue  # its noise is below log(2 ** 10), so it cannot win
            score = scaled - math.log(-math.log1p(-uniform))
            if score > best:
                best, tokens[row] = score, token
    return tokens


def draw(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    return torch.from_numpy(_draw(floats(logits), floats(temperatures), seeds.numpy(), positions.numpy()))
