"""The products of a stack of experts.

Order of summation: that of `matmul`.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from lockstep.rl.kernels import reference
from lockstep.rl.kernels.cpu.products import matmul, mm
from lockstep.rl.kernels.records import Routes
from lockstep.rl.kernels.weights import LowRank, Weight


def _busy_experts(routes: Routes, width: int) -> Iterator[tuple[Tensor, slice]]:
    """For each expert that has any pairs, yield them, and its rows in a stack of `width` rows per expert."""
    for expert, (first, end) in enumerate(pairwise(routes.starts.tolist())):
        if end > first:
            yield routes.order[first:end], slice(expert * width, (expert + 1) * width)


def grouped_matmul(
    x: Tensor, weight: Weight, out: Tensor, routes: Routes, low_rank: LowRank | None = None, scale: Tensor | None = None
) -> None:
    out.zero_()  # the rows of other ranks' experts; NumPy would warn of whatever they held
    num_outputs = out.shape[1]
    for pairs, expert_rows in _busy_experts(routes, num_outputs):
        expert_low_rank = None
        if low_rank:
            h, b = low_rank
            expert_low_rank = (h[pairs], b[expert_rows])
        pairs_per_row = len(out) // len(x)
        result = out.new_empty(len(pairs), num_outputs)
        matmul(x[pairs // pairs_per_row], weight[expert_rows], result, expert_low_rank, scale)
        out[pairs] = result


def grouped_mm(grad: Tensor, weight: Weight, routes: Routes) -> Tensor:
    out = grad.new_empty(len(grad), weight.shape[1])
    for pairs, expert_rows in _busy_experts(routes, grad.shape[1]):
        expert = weight[expert_rows]
        dense = expert if isinstance(expert, Tensor) else reference.expand(expert)
        out[pairs] = mm(grad[pairs], dense, out.dtype)
    return out


def grouped_outer(left: Tensor, right: Tensor, routes: Routes) -> Tensor:
    out = torch.zeros(routes.num_experts * left.shape[1], right.shape[1], dtype=torch.float32)
    for pairs, expert_rows in _busy_experts(routes, left.shape[1]):
        pairs_per_row = len(left) // len(right)
        out[expert_rows] = mm(left[pairs].T, right[pairs // pairs_per_row], out.dtype)
    return out.unflatten(0, (routes.num_experts, -1))
