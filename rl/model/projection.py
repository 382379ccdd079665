"""A frozen, possibly fused and packed weight with unmerged LoRA factors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.rl.kernels.backend import for_device
from lockstep.rl.kernels.weights import Weight
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.collectives import Ranks
from lockstep.rl.model.names import FACTORS, Entry, factor_name, leaf
from lockstep.rl.model.sharding import Shard, take_shard

RANK_ALIGNMENT = 16


class LoraModule(nn.Module, ABC):
    """A frozen weight with LoRA factors, for one rank.

    It computes `y = bf16(x @ W.T + h @ B.T)` with `h = bf16(scale * x @ A.T)`. Both terms of `y` are in one fp32 sum.

    `a` and `b` are bf16 and never move, so CUDA graphs stay valid. In the trainer they are the rounding of the fp32
    masters in `lora_A` and `lora_B`; the sampler has no masters.
    """

    a: Tensor
    b: Tensor

    def __init__(self, entry: Entry, adapter: AdapterSpec, shards: Mapping[str, Shard]) -> None:
        """`entry` has the shapes of this rank's weight, and `shards` say where its modules lie in the whole ones."""
        super().__init__()
        self.loras = {
            module: replace(adapter.modules[module], weight=shape)
            for module, shape in entry.parts.items()
            if module in adapter.modules
        }
        self.shapes = AdapterSpec(self.loras).shapes()
        self.lora_A = nn.ParameterDict()
        self.lora_B = nn.ParameterDict()
        self.shards = {  # of the LoRA factors, by serving name
            factor_name(module, factor): shard
            for module, shard in shards.items()
            if module in self.loras
            for factor in _sharded_factors(entry, shard)
        }
        # Each rank keeps a projection's masters whole, but only those of its own experts.
        self.shards_of_masters = {} if entry.is_experts else self.shards

    @abstractmethod
    def views(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        """View each module's factors, by serving name, in tensors shaped like `self.a` and `self.b`."""

    def unstack(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        """Split tensors shaped like `self.a` and `self.b` into tensors shaped like the masters."""
        factors = {name: view.reshape(self.shapes[name]) for name, view in self.views(a, b).items()}
        for name, shard in self.shards_of_masters.items():
            factors[name] = shard.spread(factors[name])
        return factors

    def load_adapter(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy this weight's shard of a whole adapter into `a` and `b`."""
        self._fill(tensors, self.shards)

    def round_masters(self) -> None:
        """Set `a` and `b` to the bf16 rounding of the masters."""
        self._fill(self.masters(), self.shards_of_masters)

    def add_masters(self) -> None:
        """Create the fp32 parameters that the optimizer updates."""
        factors = self.unstack(self.a.float(), self.b.float())
        for module in self.loras:
            self.lora_A[leaf(module)] = nn.Parameter(factors[factor_name(module, "lora_A")].contiguous().clone())
            self.lora_B[leaf(module)] = nn.Parameter(factors[factor_name(module, "lora_B")].contiguous().clone())

    def masters(self) -> dict[str, nn.Parameter]:
        """The fp32 parameters by serving name, in the order of `unstack`."""
        masters = {}
        for module in self.loras:
            masters[factor_name(module, "lora_A")] = self.lora_A[leaf(module)]
            masters[factor_name(module, "lora_B")] = self.lora_B[leaf(module)]
        return masters

    @torch.no_grad()
    def _fill(self, tensors: Mapping[str, Tensor], shards: Mapping[str, Shard]) -> None:
        for name, view in self.views(self.a, self.b).items():
            local = take_shard(shards.get(name), tensors[name])
            view.copy_(local.reshape(view.shape))


def _sharded_factors(entry: Entry, shard: Shard) -> tuple[str, ...]:
    """The LoRA factors that have the weight's sharded axis: B has the outputs, A the inputs, and both the experts."""
    if entry.is_experts:
        return FACTORS
    return ("lora_B",) if shard.axis == 0 else ("lora_A",)


class Projection(LoraModule):
    """A linear layer that may fuse several modules, each with its own LoRA factors.

    `a` stacks the modules' A. `b` holds each module's B in its own rows and columns, and zeros elsewhere.
    """

    def __init__(
        self,
        entry: Entry,
        blocks: list[Weight],
        adapter: AdapterSpec,
        shards: Mapping[str, Shard],
        device: torch.device,
    ) -> None:
        """`blocks` are consecutive runs of the fused weight's rows."""
        super().__init__(entry, adapter, shards)
        self.entry = entry
        self.blocks = blocks
        self.block_widths = [block.shape[0] for block in blocks]
        self.rank_slices: dict[str, slice] = {}  # each module's rows of `a`, which are its columns of `b`
        scales: list[float] = []
        for module, lora in self.loras.items():
            self.rank_slices[module] = slice(len(scales), len(scales) + lora.rank)
            scales += [lora.scale] * lora.rank
        scales += [0.0] * (-len(scales) % RANK_ALIGNMENT)
        padded_rank = len(scales)
        num_inputs = blocks[0].shape[1]
        self.scale = torch.tensor(scales, dtype=torch.float32, device=device)
        self.a = torch.zeros(padded_rank, num_inputs, dtype=torch.bfloat16, device=device)
        self.b = torch.zeros(sum(self.block_widths), padded_rank, dtype=torch.bfloat16, device=device)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return _ProjectionFunction.apply(self, x, *self.masters().values())
        out, _ = self.multiply(x)
        return out

    def multiply(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the output, and the low-rank activations `h` that went into it."""
        return for_device(x.device).project(x, self.blocks, self.a, self.scale, self.b)

    def views(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        rows_of_b = self.entry.views(b)
        views = {}
        for module, rank_slice in self.rank_slices.items():
            views[factor_name(module, "lora_A")] = a[rank_slice]
            views[factor_name(module, "lora_B")] = rows_of_b[module][..., rank_slice]
        return views

    def gradients(self, grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        """Compute the gradient of the input, and then the masters' in fp32, as if they had not been rounded."""
        backend = for_device(grad.device)
        grad_masters: dict[str, Tensor] = {}
        # The input's gradient is the sum of the products of these operands.
        products = list(zip(grad.split(self.block_widths, 1), map(_expanded, self.blocks), strict=True))
        if self.loras:
            x, h = saved
            grad_h = (backend.mm(grad, self.b, torch.float32) * self.scale).bfloat16()
            grad_a = backend.mm(grad_h.T, x, torch.float32)
            grad_b = backend.mm(grad.T, h, torch.float32)
            grad_masters = self.unstack(grad_a, grad_b)
            products.insert(0, (grad_h, self.a))  # first, so that a large product hides the reading of the sum
        left, right = products[0]
        grad_x = backend.mm(left, right, torch.bfloat16)
        for left, right in products[1:]:
            backend.add_mm(grad_x, left, right)
        return grad_x, *grad_masters.values()


class SplitProjection(Projection):
    """A row-parallel projection, whose sum over the inputs is split into equal parts.

    Each part is a product of its own, with its own low-rank term. The parts stay in fp32 until they are added in order,
    so the bits depend on their number and not on which rank has which.

    `blocks` are this rank's parts of the weight, and `a` is [parts, rank, inputs of a part].
    """

    def __init__(
        self,
        entry: Entry,
        blocks: list[Weight],
        adapter: AdapterSpec,
        shards: Mapping[str, Shard],
        ranks: Ranks,
        device: torch.device,
    ) -> None:
        super().__init__(entry, blocks[:1], adapter, shards, device)
        self.blocks = blocks
        self.ranks = ranks
        self.a = self.a.repeat(len(blocks), 1, 1)

    def multiply(self, x: Tensor) -> tuple[Tensor, Tensor]:
        backend = for_device(x.device)
        num_parts = len(self.blocks)
        num_outputs, padded_rank = self.b.shape
        parts = x.new_empty(num_parts, len(x), num_outputs, dtype=torch.float32)
        h = x.new_empty(num_parts, len(x), padded_rank)
        for index, (inputs, block) in enumerate(zip(x.chunk(num_parts, 1), self.blocks, strict=True)):
            inputs = inputs.contiguous()
            low_rank = None
            if self.loras:
                backend.matmul(inputs, self.a[index], h[index], scale=self.scale)
                low_rank = (h[index], self.b)
            backend.matmul(inputs, block, parts[index], low_rank)
        return self.ranks.sum_parts(parts), h

    def views(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        return super().views(a.transpose(0, 1), b)

    def gradients(self, grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
        backend = for_device(grad.device)
        grad = self.ranks.gather_rows(grad.contiguous())
        grad_masters: dict[str, Tensor] = {}
        grad_x = torch.cat([backend.mm(grad, _expanded(block), torch.bfloat16) for block in self.blocks], 1)
        if self.loras:
            x, h = saved
            num_parts = len(self.blocks)
            grad_h = (backend.mm(grad, self.b, torch.float32) * self.scale).bfloat16()
            grad_a = backend.mm(grad_h.T, x, torch.float32).unflatten(1, (num_parts, -1)).transpose(0, 1)
            grad_b = backend.mm(grad.T, h.sum(0), torch.float32)
            grad_masters = self.unstack(grad_a, grad_b)
            backend.add_mm(grad_x, grad_h, self.a.transpose(0, 1).flatten(1))
        return grad_x, *grad_masters.values()


def _expanded(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else for_device(weight.words.device).expand(weight)


class _ProjectionFunction(torch.autograd.Function):
    """Gives the masters their gradients, though the forward pass reads only their bf16 rounding."""

    @staticmethod
    def forward(ctx: Any, projection: Projection, x: Tensor, *masters: Tensor) -> Tensor:
        out, h = projection.multiply(x)
        ctx.projection = projection
        if masters:
            ctx.save_for_backward(x, h)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.projection.gradients(grad, *ctx.saved_tensors)


def projections(model: nn.Module) -> list[LoraModule]:
    """Find every projection and stack of experts in a model, whether or not it is adapted."""
    return [module for module in model.modules() if isinstance(module, LoraModule)]
