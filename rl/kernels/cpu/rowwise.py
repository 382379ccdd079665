"""Norms and gates. Order of summation: a norm adds its squares in index order."""

import numpy as np
from torch import Tensor

from lockstep.rl.kernels.cpu.scalar import Array, f32, floats, kernel, rounded, sigmoid, sum_of_squares


@kernel
def normalize(x: Array, gain: Array, eps: float, out: Array) -> None:
    factor = f32(1) / np.sqrt(sum_of_squares(x) / f32(len(x)) + f32(eps))
    for i in range(len(x)):
        out[i] = x[i] * factor * gain[i]


@kernel
def _rms_norm(runs: Array, gain: Array, eps: float) -> Array:
    out = np.empty_like(runs)
    for run in range(len(runs)):
        normalize(runs[run], gain, eps, out[run])
    return out


@kernel
def _sigmoid(x: Array) -> Array:
    out = np.empty_like(x)
    for row in range(x.shape[0]):
        for i in range(x.shape[1]):
            out[row, i] = sigmoid(x[row, i])
    return out


def _silu(x: Tensor) -> Array:
    wide = floats(x)
    return wide * _sigmoid(wide)


def rms_norm(x: Tensor, gain: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
    normed = _rms_norm(floats(x).reshape(-1, len(gain)), floats(gain), eps).reshape(x.shape)
    return rounded(normed if gate is None else normed * _silu(gate))


def add_and_norm(x: Tensor, update: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + update
    return total, rms_norm(total, gain, eps)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return rounded(_silu(gate) * floats(up))


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return rounded(floats(x) * _sigmoid(floats(gate)))
