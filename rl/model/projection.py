"""A frozen, possibly fused and packed weight with unmerged LoRA pairs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rl.kernels.backend import for_device
from rl.kernels.records import Int4, Weight
from rl.model.adapter import AdapterSpec
from rl.sync.names import FACTORS, Entry, factor_name, leaf

RANK_ALIGNMENT = 16


class Adapted(nn.Module, ABC):
    """`y = bf16(x @ W.T + bf16(scale * x @ A.T) @ B.T)`, with both terms of `y` in one fp32 sum.

    `a` and `b` are bf16 and never move, so CUDA graphs stay valid. In the trainer they are the rounding of the fp32
    masters in `lora_A` and `lora_B`; the sampler has no masters.
    """

    a: Tensor
    b: Tensor

    def __init__(self, entry: Entry, adapter: AdapterSpec) -> None:
        super().__init__()
        self.loras = {module: adapter.modules[module] for module in entry.parts if module in adapter.modules}
        self.shapes = AdapterSpec(self.loras).shapes()
        self.lora_A, self.lora_B = nn.ParameterDict(), nn.ParameterDict()

    @abstractmethod
    def views(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        """Where each module's pair lies, by serving name, in tensors shaped like `self.a` and `self.b`."""

    def unstack(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        return {name: view.reshape(self.shapes[name]) for name, view in self.views(a, b).items()}

    @torch.no_grad()
    def load_adapter(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy this weight's own pairs into `a` and `b`."""
        for name, view in self.views(self.a, self.b).items():
            view.copy_(tensors[name].reshape(view.shape))

    def add_masters(self) -> None:
        pairs = self.unstack(self.a.float(), self.b.float())
        for module in self.loras:
            for factor, held in zip(FACTORS, (self.lora_A, self.lora_B), strict=True):
                held[leaf(module)] = nn.Parameter(pairs[factor_name(module, factor)].contiguous().clone())

    def masters(self) -> dict[str, nn.Parameter]:
        """By serving name, in the order of `unstack`."""
        factors = dict(zip(FACTORS, (self.lora_A, self.lora_B), strict=True))
        return {factor_name(module, f): held[leaf(module)] for module in self.loras for f, held in factors.items()}


class Projection(Adapted):
    """`a` stacks the modules' A, and `b` holds each module's B in its own rows and columns and zeros elsewhere."""

    def __init__(self, entry: Entry, blocks: list[Weight], adapter: AdapterSpec, device: torch.device) -> None:
        """`blocks` are consecutive runs of the fused weight's rows."""
        super().__init__(entry, adapter)
        self.blocks, self.widths = blocks, [block.shape[0] for block in blocks]
        self.entry, self.ranks, scales = entry, dict[str, slice](), list[float]()
        for module, lora in self.loras.items():
            self.ranks[module] = slice(len(scales), len(scales) + lora.rank)
            scales += [lora.scale] * lora.rank
        scales += [0.0] * (-len(scales) % RANK_ALIGNMENT)
        self.scale = torch.tensor(scales, dtype=torch.float32, device=device)
        self.a = torch.zeros(len(scales), blocks[0].shape[1], dtype=torch.bfloat16, device=device)
        self.b = torch.zeros(sum(self.widths), len(scales), dtype=torch.bfloat16, device=device)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self.multiply(x)[0]
        return _Backward.apply(self, x, *self.masters().values())

    def multiply(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the low-rank activations that went into it."""
        return for_device(x.device).project(x, self.blocks, self.a, self.scale, self.b)

    def views(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        rows, views = self.entry.views(b), dict[str, Tensor]()
        for module, ranks in self.ranks.items():
            views |= {factor_name(module, "lora_A"): a[ranks], factor_name(module, "lora_B"): rows[module][..., ranks]}
        return views


class _Backward(torch.autograd.Function):
    """Gives the masters fp32 gradients, as if they had not been rounded."""

    @staticmethod
    def forward(ctx: Any, projection: Projection, x: Tensor, *masters: Tensor) -> Tensor:
        out, h = projection.multiply(x)
        ctx.projection = projection
        ctx.save_for_backward(*([x, h] if masters else []))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        p, backend = ctx.projection, for_device(grad.device)
        products = [
            (columns, backend.expand(block) if isinstance(block, Int4) else block)
            for columns, block in zip(grad.split(p.widths, 1), p.blocks, strict=True)
        ]
        pairs: dict[str, Tensor] = {}
        if p.loras:
            x, h = ctx.saved_tensors
            grad_h = (backend.mm(grad, p.b, torch.float32) * p.scale).bfloat16()
            pairs = p.unstack(backend.mm(grad_h.T, x, torch.float32), backend.mm(grad.T, h, torch.float32))
            products.insert(0, (grad_h, p.a))  # first, so that a large product hides the reading of the sum
        grad_x = backend.mm(*products[0], torch.bfloat16)
        for operands in products[1:]:
            backend.add_mm(grad_x, *operands)
        return None, grad_x, *pairs.values()


def projections(model: nn.Module) -> list[Adapted]:
    return [module for module in model.modules() if isinstance(module, Adapted)]
