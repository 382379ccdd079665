"""Chooses each row's experts, sorts the pairs by expert, and adds up the experts' outputs.

Order of summation: the router's softmax and the sum of a row's experts go from the best expert to the worst.
"""

import numpy as np
import torch
from torch import Tensor

from lockstep.rl.kernels.cpu.scalar import Array, add_multiple, exp, f32, floats, kernel, rounded, sigmoid
from lockstep.rl.kernels.records import Routes


@kernel
def _softmax_of_sorted(logits: Array) -> Array:
    weights = np.empty_like(logits)
    for row in range(len(logits)):
        total = f32(0)
        for j in range(logits.shape[1]):
            weights[row, j] = exp(logits[row, j] - logits[row, 0])
            total += weights[row, j]
        for j in range(logits.shape[1]):
            weights[row, j] /= total
    return weights


def route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    sorted_logits, experts = logits.sort(dim=1, descending=True, stable=True)
    weights = _softmax_of_sorted(floats(sorted_logits[:, :top_k]))
    return experts[:, :top_k].contiguous(), torch.from_numpy(weights)


def sort_pairs(choices: Tensor, num_experts: int) -> Routes:
    sorted_experts, order = choices.flatten().sort(stable=True)
    return Routes(order, torch.searchsorted(sorted_experts, torch.arange(num_experts + 1)))


@kernel
def _weighted_sums(routed: Array, weights: Array) -> Array:
    out = np.zeros((len(weights), routed.shape[1]), f32)
    top_k = weights.shape[1]
    for row in range(len(out)):
        for j in range(top_k):
            add_multiple(out[row], weights[row, j], routed[row * top_k + j])
    return out


@kernel
def _add_shared(out: Array, shared: Array, shared_gate: Array) -> None:
    for row in range(len(out)):
        add_multiple(out[row], sigmoid(shared_gate[row, 0]), shared[row])


def combine(routed: Tensor, weights: Tensor, shared: Tensor | None = None, shared_gate: Tensor | None = None) -> Tensor:
    out = _weighted_sums(floats(routed), floats(weights))
    if shared is not None and shared_gate is not None:
        _add_shared(out, floats(shared), floats(shared_gate))
    return rounded(out)
