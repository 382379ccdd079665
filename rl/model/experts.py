"""One projection of all of a layer's routed experts, each with its own LoRA factors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lockstep.rl.kernels.backend import for_device
from lockstep.rl.kernels.records import Routes
from lockstep.rl.kernels.weights import Weight
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.names import Entry, factor_name
from lockstep.rl.model.projection import LoraModule
from lockstep.rl.model.sharding import Shard

RANK_ALIGNMENT = 8


class ExpertStack(LoraModule):
    """A projection of every routed expert. Its output has one row for each (token, expert) pair.

    `a` is [experts, rank, inputs] and `b` is [experts, outputs, rank], with the rank padded.
    """

    def __init__(
        self, entry: Entry, weight: Weight, adapter: AdapterSpec, shards: Mapping[str, Shard], device: torch.device
    ) -> None:
        super().__init__(entry, adapter, shards)
        self.name, shape = entry.only_part()
        num_experts, num_outputs, num_inputs = shape
        lora = self.loras.get(self.name)
        self.weight = weight
        self.rank = lora.rank if lora else 0
        padded_rank = self.rank + -self.rank % RANK_ALIGNMENT
        self.scale = torch.full((padded_rank,), lora.scale if lora else 0, dtype=torch.float32, device=device)
        self.a = torch.zeros(num_experts, padded_rank, num_inputs, dtype=torch.bfloat16, device=device)
        self.b = torch.zeros(num_experts, num_outputs, padded_rank, dtype=torch.bfloat16, device=device)

    def forward(self, x: Tensor, routes: Routes) -> Tensor:
        """Project each pair with its own expert. `x` has a row per token or a row per pair."""
        if torch.is_grad_enabled():
            return _ExpertStackFunction.apply(self, routes, x, *self.masters().values())
        out, _ = self.multiply(x, routes)
        return out

    def multiply(self, x: Tensor, routes: Routes) -> tuple[Tensor, Tensor]:
        """Compute the output, and the low-rank activations `h` that went into it."""
        backend = for_device(x.device)
        num_pairs = len(routes.order)
        _, num_outputs, padded_rank = self.b.shape
        out = x.new_empty(num_pairs, num_outputs)
        h = x.new_empty(num_pairs, padded_rank)
        low_rank = None
        if self.rank:
            backend.grouped_matmul(x, self.a.flatten(0, 1), h, routes, scale=self.scale)
            low_rank = (h, self.b.flatten(0, 1))
        backend.grouped_matmul(x, self.weight, out, routes, low_rank)
        return out, h

    def views(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        if not self.rank:
            return {}
        return {
            factor_name(self.name, "lora_A"): a[:, : self.rank],
            factor_name(self.name, "lora_B"): b[..., : self.rank],
        }


class _ExpertStackFunction(torch.autograd.Function):
    """Gives the masters their gradients, though the forward pass reads only their bf16 rounding."""

    @staticmethod
    def forward(ctx: Any, stack: ExpertStack, routes: Routes, x: Tensor, *masters: Tensor) -> Tensor:
        out, h = stack.multiply(x, routes)
        ctx.stack = stack
        ctx.routes = routes
        ctx.num_rows = len(x)
        if masters:
            ctx.save_for_backward(x, h)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        stack = ctx.stack
        routes = ctx.routes
        backend = for_device(grad.device)
        grad_x = backend.grouped_mm(grad, stack.weight, routes)
        grad_masters = {}
        if stack.rank:
            x, h = ctx.saved_tensors
            grad_h = (backend.grouped_mm(grad, stack.b.flatten(0, 1), routes) * stack.scale).bfloat16()
            grad_a = backend.grouped_outer(grad_h, x, routes)
            grad_b = backend.grouped_outer(grad, h, routes)
            grad_masters = stack.unstack(grad_a, grad_b)
            grad_x += backend.grouped_mm(grad_h, stack.a.flatten(0, 1), routes)
        if ctx.num_rows < len(grad_x):  # `x` had one row for all of a token's pairs
            grad_x = grad_x.unflatten(0, (ctx.num_rows, -1)).sum(1)
        return None, None, grad_x, *grad_masters.values()
