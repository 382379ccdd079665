"""Mixture of experts.

Order of summation: products are those of `matmul`. The router's softmax and the sum of a row's experts go from the
best expert to the worst.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from lockstep.rl.kernels import reference
from lockstep.rl.kernels.cpu.products import matmul, mm
from lockstep.rl.kernels.cpu.scalar import Array, add_multiple, exp, f32, floats, kernel, rounded, sigmoid
from lockstep.rl.kernels.records import Int4, LowRank, Routes, Weight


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
    best, choices = logits.sort(dim=1, descending=True, stable=True)
    return choices[:, :top_k].contiguous(), torch.from_numpy(_softmax_of_sorted(floats(best[:, :top_k])))


@kernel
def _combine(routed: Array, weights: Array, shared: Array, shared_gate: Array) -> Array:
    out = np.zeros_like(shared)
    top_k = weights.shape[1]
    for row in range(len(out)):
        for j in range(top_k):
            add_multiple(out[row], weights[row, j], routed[row * top_k + j])
        add_multiple(out[row], sigmoid(shared_gate[row, 0]), shared[row])
    return out


def combine(routed: Tensor, weights: Tensor, shared: Tensor, shared_gate: Tensor) -> Tensor:
    return rounded(_combine(*map(floats, (routed, weights, shared, shared_gate))))


def _busy_experts(routes: Routes, width: int) -> Iterator[tuple[Tensor, slice]]:
    """Each expert's pairs, and its rows in a stack of `width` rows per expert."""
    for expert, (first, end) in enumerate(pairwise(routes.starts.tolist())):
        if end > first:
            yield routes.order[first:end], slice(expert * width, (expert + 1) * width)


def grouped_matmul(
    x: Tensor, weight: Weight, out: Tensor, routes: Routes, low_rank: LowRank | None = None, scale: Tensor | None = None
) -> None:
    out.zero_()  # the rows of other ranks' experts; NumPy would warn of whatever they held
    for pairs, own in _busy_experts(routes, out.shape[1]):
        result = out.new_empty(len(pairs), out.shape[1])
        own_low_rank = low_rank and (low_rank[0][pairs], low_rank[1][own])
        matmul(x[pairs // (len(out) // len(x))], weight[own], result, own_low_rank, scale)
        out[pairs] = result


def grouped_mm(grad: Tensor, weight: Weight, routes: Routes) -> Tensor:
    out = grad.new_empty(len(grad), weight.shape[1])
    for pairs, own in _busy_experts(routes, grad.shape[1]):
        expert = weight[own]
        out[pairs] = mm(grad[pairs], reference.expand(expert) if isinstance(expert, Int4) else expert, out.dtype)
    return out


def grouped_outer(left: Tensor, right: Tensor, routes: Routes) -> Tensor:
    out = torch.zeros(routes.num_experts * left.shape[1], right.shape[1], dtype=torch.float32)
    for pairs, own in _busy_experts(routes, left.shape[1]):
        out[own] = mm(left[pairs].T, right[pairs // (len(left) // len(right))], out.dtype)
    return out.unflatten(0, (routes.num_experts, -1))
