"""One projection of all of a layer's routed experts, each with a LoRA pair of its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lockstep.rl.kernels.backend import for_device
from lockstep.rl.kernels.records import Routes, Weight
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.names import Entry, factor_name
from lockstep.rl.model.projection import LoraModule
from lockstep.rl.model.sharding import Shard

RANK_ALIGNMENT = 8


class ExpertStack(LoraModule):
    """`a` is [experts, rank, inputs] and `b` [experts, outputs, rank]. The output has one row per routed pair."""

    def __init__(
        self, entry: Entry, weight: Weight, adapter: AdapterSpec, cuts: Mapping[str, Shard], device: torch.device
    ) -> None:
        super().__init__(entry, adapter, cuts)
        ((self.name, (num_experts, num_outputs, num_inputs)),) = entry.parts.items()
        lora = self.loras.get(self.name)
        self.weight = weight
        self.rank = lora.rank if lora else 0
        padded = self.rank + -self.rank % RANK_ALIGNMENT
        self.scale = torch.full((padded,), lora.scale if lora else 0, dtype=torch.float32, device=device)
        self.a = torch.zeros(num_experts, padded, num_inputs, dtype=torch.bfloat16, device=device)
        self.b = torch.zeros(num_experts, num_outputs, padded, dtype=torch.bfloat16, device=device)

    def forward(self, x: Tensor, routes: Routes) -> Tensor:
        """`x` has a row per token or a row per pair."""
        if not torch.is_grad_enabled():
            return self.multiply(x, routes)[0]
        return _Backward.apply(self, routes, x, *self.masters().values())

    def multiply(self, x: Tensor, routes: Routes) -> tuple[Tensor, Tensor]:
        backend = for_device(x.device)
        out, h = (x.new_empty(len(routes.order), n) for n in self.b.shape[1:])
        if self.rank:
            backend.grouped_matmul(x, self.a.flatten(0, 1), h, routes, scale=self.scale)
        backend.grouped_matmul(x, self.weight, out, routes, (h, self.b.flatten(0, 1)) if self.rank else None)
        return out, h

    def views(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        pair = {
            factor_name(self.name, "lora_A"): a[:, : self.rank],
            factor_name(self.name, "lora_B"): b[..., : self.rank],
        }
        return pair if self.rank else {}


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: ExpertStack, routes: Routes, x: Tensor, *masters: Tensor) -> Tensor:
        out, h = stack.multiply(x, routes)
        ctx.stack = stack
        ctx.routes = routes
        ctx.num_rows = len(x)
        ctx.save_for_backward(*([x, h] if masters else []))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        stack = ctx.stack
        routes = ctx.routes
        backend = for_device(grad.device)
        grad_x = backend.grouped_mm(grad, stack.weight, routes)
        pair = {}
        if stack.rank:
            x, h = ctx.saved_tensors
            grad_h = (backend.grouped_mm(grad, stack.b.flatten(0, 1), routes) * stack.scale).bfloat16()
            pair = stack.unstack(backend.grouped_outer(grad_h, x, routes), backend.grouped_outer(grad, h, routes))
            grad_x += backend.grouped_mm(grad_h, stack.a.flatten(0, 1), routes)
        if ctx.num_rows < len(grad_x):
            grad_x = grad_x.unflatten(0, (ctx.num_rows, -1)).sum(1)
        return None, None, grad_x, *pair.values()
