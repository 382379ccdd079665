"""Gated DeltaNet's kernels.

Order of summation: the convolution adds its taps from the oldest on. The delta rule goes token by token, and each
read of the state adds the key channels in index order.
"""

import math

import numpy as np
import torch
from torch import Tensor

from lockstep.rl.kernels.chunked_delta import split_qkv
from lockstep.rl.kernels.cpu.scalar import (
    Array,
    add_multiple,
    bits,
    exp,
    f32,
    floats,
    from_bf16,
    kernel,
    rounded,
    sigmoid,
    sum_of_squares,
)
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.kernels.reference import UNIT_EPS

type Slots = tuple[Array, Array, Array, Array, bool]


def _slots(sequences: Sequences) -> Slots:
    """The fields of `sequences` that the recurrent kernels read, in a form that Numba takes."""
    if sequences.is_decode:  # a GPU's kernels rely on this
        assert sequences.max_rows == 1 and sequences.keeps_state
        assert sequences.states.min() >= 0 and not sequences.snapshot_rows.any()
    return (
        sequences.starts.numpy(),
        sequences.states.numpy(),
        sequences.snapshots.numpy(),
        sequences.snapshot_rows.numpy(),
        sequences.keeps_state,
    )


@kernel
def _copy(source: Array, target: Array) -> None:
    for i in range(source.shape[0]):
        for j in range(source.shape[1]):
            target[i, j] = source[i, j]


@kernel
def _causal_conv(x: Array, taps: Array, num_unit_channels: int, key_dim: int, slots: Slots, pool: Array) -> Array:
    starts, states, snapshots, snapshot_rows, keeps_state = slots
    out = np.zeros(x.shape, f32)
    history_length = len(taps) - 1
    for sequence in range(len(states)):
        first = starts[sequence]
        num_rows = starts[sequence + 1] - starts[sequence]
        slot = states[sequence]
        window = np.zeros((history_length + num_rows, x.shape[1]), np.uint16)
        if slot >= 0:
            _copy(pool[slot].T, window[:history_length])
        _copy(x[first : first + num_rows], window[history_length:])
        for i in range(num_rows):
            row = out[first + i]
            for tap in range(len(taps)):
                for channel in range(len(row)):
                    row[channel] += from_bf16(window[i + tap, channel]) * taps[tap, channel]
            for channel in range(len(row)):
                row[channel] *= sigmoid(row[channel])
            for channel in range(0, num_unit_channels, key_dim):
                head = row[channel : channel + key_dim]
                factor = f32(1) / np.sqrt(sum_of_squares(head) + f32(UNIT_EPS))
                for j in range(key_dim):
                    head[j] *= factor
        if snapshot_rows[sequence] > 0:
            _copy(window[snapshot_rows[sequence] :][:history_length], pool[snapshots[sequence]].T)
        if slot >= 0 and keeps_state:
            _copy(window[num_rows:], pool[slot].T)
    return out


def causal_conv(
    x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences, pool: Tensor
) -> Tensor:
    num_unit_channels = 2 * num_key_heads * key_dim  # the queries and keys, which get unit length
    out = _causal_conv(bits(x.contiguous()), floats(taps.T), num_unit_channels, key_dim, _slots(sequences), bits(pool))
    return rounded(out)


@kernel
def _delta_gates(beta_alpha: Array, a_log: Array, dt_bias: Array) -> tuple[Array, Array]:
    num_heads = len(a_log)
    log_decay = np.empty((len(beta_alpha), num_heads), f32)
    beta = np.empty((len(beta_alpha), num_heads), f32)
    for row in range(len(beta_alpha)):
        for head in range(num_heads):
            step = beta_alpha[row, num_heads + head] + dt_bias[head]
            softplus = step if step > 20 else f32(math.log1p(np.float64(exp(step))))
            log_decay[row, head], beta[row, head] = -exp(a_log[head]) * softplus, sigmoid(beta_alpha[row, head])
    return log_decay, beta


def delta_gates(beta_alpha: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    log_decay, beta = _delta_gates(floats(beta_alpha), floats(a_log), floats(dt_bias))
    return torch.from_numpy(log_decay), torch.from_numpy(beta)


@kernel
def _advance(state: Array, q: Array, k: Array, v: Array, decay: float, beta: float, write: Array, out: Array) -> None:
    """Advance one head's [key dim, value dim] state by one token, and add its output to `out`. `write` is scratch."""
    write[:] = 0
    for i in range(len(k)):
        row = state[i]
        key = k[i]
        for j in range(len(v)):
            row[j] *= decay
            write[j] += row[j] * key
    for j in range(len(v)):
        write[j] = (v[j] - write[j]) * beta
    for i in range(len(k)):
        add_multiple(state[i], k[i], write)
        add_multiple(out, q[i], state[i])


@kernel
def _delta_rule(q: Array, k: Array, v: Array, log_decay: Array, beta: Array, slots: Slots, pool: Array) -> Array:
    starts, states, snapshots, snapshot_rows, keeps_state = slots
    out = np.zeros_like(v)
    write = np.empty(v.shape[2], f32)
    for sequence in range(len(states)):
        for head in range(v.shape[1]):
            state = np.zeros((k.shape[2], v.shape[2]), f32)
            slot = states[sequence]
            key_head = head // (v.shape[1] // k.shape[1])
            if slot >= 0:
                _copy(pool[slot, head].T, state)
            for row in range(starts[sequence], starts[sequence + 1]):
                decay = exp(log_decay[row, head])
                strength = beta[row, head]
                _advance(
                    state, q[row, key_head], k[row, key_head], v[row, head], decay, strength, write, out[row, head]
                )
                if row + 1 - starts[sequence] == snapshot_rows[sequence]:
                    _copy(state, pool[snapshots[sequence], head].T)
            if slot >= 0 and keeps_state:
                _copy(state, pool[slot, head].T)
    return out


def delta_rule(
    qkv: Tensor, log_decay: Tensor, beta: Tensor, num_key_heads: int, sequences: Sequences, pool: Tensor
) -> Tensor:
    _, num_heads, _, key_dim = pool.shape
    q, k, v = map(floats, split_qkv(qkv, num_key_heads, key_dim, num_heads))
    out = _delta_rule(q, k, v, floats(log_decay), floats(beta), _slots(sequences), pool.numpy())
    return rounded(out * f32(key_dim**-0.5)).flatten(1)
