"""A frozen, possibly fused and packed weight with unmerged LoRA pairs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.rl.kernels.backend import for_device
from lockstep.rl.kernels.records import Int4, Weight
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.collectives import Ranks
from lockstep.rl.model.names import FACTORS, Entry, factor_name, leaf
from lockstep.rl.model.sharding import Shard, take_shard

RANK_ALIGNMENT = 16


class LoraModule(nn.Module, ABC):
    """`y = bf16(x @ W.T + bf16(scale * x @ A.T) @ B.T)`, with both terms of `y` in one fp32 sum.

    `a` and `b` are bf16 and never move, so CUDA graphs stay valid. In the trainer they are the rounding of the fp32
    masters in `lora_A` and `lora_B`; the sampler has no masters.
    """

    a: Tensor
    b: Tensor

    def __init__(self, entry: Entry, adapter: AdapterSpec, cuts: Mapping[str, Shard]) -> None:
        """`entry` is this rank's share of the weight, and `cuts` say where its modules lie in the whole ones."""
        super().__init__()
        self.loras = {m: replace(adapter.modules[m], weight=s) for m, s in entry.parts.items() if m in adapter.modules}
        self.shapes = AdapterSpec(self.loras).shapes()
        self.lora_A = nn.ParameterDict()
        self.lora_B = nn.ParameterDict()
        self.shards = {  # the same for the pairs, by serving name: B has the outputs, A the inputs and both the experts
            factor_name(module, factor): cut
            for module, cut in cuts.items()
            for factor in (FACTORS if entry.is_experts else [FACTORS[1 - cut.axis]])
            if module in self.loras
        }
        self.master_cuts = {} if entry.is_experts else self.shards  # only experts' masters are shared out too

    @abstractmethod
    def views(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        """Where each module's pair lies, by serving name, in tensors shaped like `self.a` and `self.b`."""

    def unstack(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        """Tensors shaped like `self.a` and `self.b`, in the shapes of the masters."""
        pairs = {name: view.reshape(self.shapes[name]) for name, view in self.views(a, b).items()}
        return pairs | {name: cut.spread(pairs[name]) for name, cut in self.master_cuts.items()}

    def load_adapter(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy this weight's share of a whole adapter into `a` and `b`."""
        self._fill(tensors, self.shards)

    def round_masters(self) -> None:
        self._fill(self.masters(), self.master_cuts)

    @torch.no_grad()
    def _fill(self, tensors: Mapping[str, Tensor], cuts: Mapping[str, Shard]) -> None:
        for name, view in self.views(self.a, self.b).items():
            view.copy_(take_shard(cuts.get(name), tensors[name]).reshape(view.shape))

    def add_masters(self) -> None:
        pairs = self.unstack(self.a.float(), self.b.float())
        for module in self.loras:
            for factor, held in zip(FACTORS, (self.lora_A, self.lora_B), strict=True):
                held[leaf(module)] = nn.Parameter(pairs[factor_name(module, factor)].contiguous().clone())

    def masters(self) -> dict[str, nn.Parameter]:
        """By serving name, in the order of `unstack`."""
        factors = dict(zip(FACTORS, (self.lora_A, self.lora_B), strict=True))
        return {factor_name(module, f): held[leaf(module)] for module in self.loras for f, held in factors.items()}


class Projection(LoraModule):
    """`a` stacks the modules' A, and `b` holds each module's B in its own rows and columns and zeros elsewhere."""

    def __init__(
        self, entry: Entry, blocks: list[Weight], adapter: AdapterSpec, cuts: Mapping[str, Shard], device: torch.device
    ) -> None:
        """`blocks` are consecutive runs of the fused weight's rows."""
        super().__init__(entry, adapter, cuts)
        self.blocks = blocks
        self.widths = [block.shape[0] for block in blocks]
        self.entry = entry
        self.ranks = dict[str, slice]()
        scales = list[float]()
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
        rows = self.entry.views(b)
        views = dict[str, Tensor]()
        for module, ranks in self.ranks.items():
            views |= {factor_name(module, "lora_A"): a[ranks], factor_name(module, "lora_B"): rows[module][..., ranks]}
        return views

    def gradients(self, grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        """For the input and then the masters, in fp32 as if they had not been rounded."""
        backend = for_device(grad.device)
        pairs = dict[str, Tensor]()
        products = list(zip(grad.split(self.widths, 1), map(_expanded, self.blocks), strict=True))
        if self.loras:
            x, h = saved
            grad_h = (backend.mm(grad, self.b, torch.float32) * self.scale).bfloat16()
            pairs = self.unstack(backend.mm(grad_h.T, x, torch.float32), backend.mm(grad.T, h, torch.float32))
            products.insert(0, (grad_h, self.a))  # first, so that a large product hides the reading of the sum
        grad_x = backend.mm(*products[0], torch.bfloat16)
        for operands in products[1:]:
            backend.add_mm(grad_x, *operands)
        return grad_x, *pairs.values()


class SplitProjection(Projection):
    """A sum over inputs that is cut into equal parts, each a product of its own with its own low-rank term.

    The parts stay in fp32 until they are added in order, so the bits depend on their number and not on which rank has
    which. `blocks` are this rank's parts of the weight, and `a` is [parts, rank, inputs of a part].
    """

    def __init__(
        self,
        entry: Entry,
        blocks: list[Weight],
        adapter: AdapterSpec,
        cuts: Mapping[str, Shard],
        ranks: Ranks,
        device: torch.device,
    ) -> None:
        super().__init__(entry, blocks[:1], adapter, cuts, device)
        self.blocks = blocks
        self.peers = ranks
        self.a = self.a.repeat(len(blocks), 1, 1)

    def multiply(self, x: Tensor) -> tuple[Tensor, Tensor]:
        backend = for_device(x.device)
        count = len(self.blocks)
        parts = x.new_empty(count, len(x), len(self.b), dtype=torch.float32)
        h = x.new_empty(count, len(x), len(self.scale))
        for index, (inputs, block) in enumerate(zip(x.chunk(count, 1), self.blocks, strict=True)):
            inputs = inputs.contiguous()
            if self.loras:
                backend.matmul(inputs, self.a[index], h[index], scale=self.scale)
            backend.matmul(inputs, block, parts[index], (h[index], self.b) if self.loras else None)
        return self.peers.sum_parts(parts), h

    def views(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        return super().views(a.transpose(0, 1), b)

    def gradients(self, grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        backend = for_device(grad.device)
        grad = self.peers.all_rows(grad.contiguous())
        pairs = dict[str, Tensor]()
        grad_x = torch.cat([backend.mm(grad, _expanded(block), torch.bfloat16) for block in self.blocks], 1)
        if self.loras:
            x, h = saved
            grad_h = (backend.mm(grad, self.b, torch.float32) * self.scale).bfloat16()
            grad_a = backend.mm(grad_h.T, x, torch.float32).unflatten(1, (len(h), -1)).transpose(0, 1)
            pairs = self.unstack(grad_a, backend.mm(grad.T, h.sum(0), torch.float32))
            backend.add_mm(grad_x, grad_h, self.a.transpose(0, 1).flatten(1))
        return grad_x, *pairs.values()


def _expanded(weight: Weight) -> Tensor:
    return for_device(weight.words.device).expand(weight) if isinstance(weight, Int4) else weight


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projection: Projection, x: Tensor, *masters: Tensor) -> Tensor:
        out, h = projection.multiply(x)
        ctx.projection = projection
        ctx.save_for_backward(*([x, h] if masters else []))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.projection.gradients(grad, *ctx.saved_tensors)


def projections(model: nn.Module) -> list[LoraModule]:
    return [module for module in model.modules() if isinstance(module, LoraModule)]
