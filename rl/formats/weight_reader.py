"""Reads one rank's shard of the base weights from a checkpoint, into the blocks of its layout."""

from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from itertools import batched

import torch
from torch import Tensor

from lockstep.rl.formats.quantization import Quantized
from lockstep.rl.formats.weight_layout import Block, Segment, WeightLayout
from lockstep.rl.kernels.weights import Packed, Weight
from lockstep.rl.model.collectives import Ranks
from lockstep.rl.model.names import Entry
from lockstep.rl.model.sharding import Shard, shards_of, take_shard

VALUES_PER_READ = 64 << 20  # of routed experts; unpacking takes 5 bytes for each


class WeightReader:
    """Reads one projection, or a few experts, at a time, and unpacks them on the device."""

    def __init__(self, layout: WeightLayout, ranks: Ranks, device: torch.device) -> None:
        self.layout = layout
        self.checkpoint = layout.checkpoint
        self.ranks = ranks
        self.device = device

    def fill(self, segment: Segment, data: Tensor) -> None:
        for key, targets in self.layout.views(segment, data).items():
            entry = self.layout.entries[key]
            blocks = self.layout.blocks(key)
            if entry.is_experts:
                self._read_experts(entry, blocks[0], targets[0])
            elif self.layout.is_split(key):
                self._read_split_parts(blocks[0], targets)
            else:
                for block, target in zip(blocks, targets, strict=True):
                    _copy(self._read_block(entry, block), target)
        torch.cuda.empty_cache()  # another process may unpack the next segment

    def shards(self, key: str) -> dict[str, Shard]:
        """Where this rank's parts of an entry lie in the whole ones."""
        if key.endswith(".router.weight"):  # every rank chooses among all experts
            return {}
        whole = self.checkpoint.names.entries[key]
        local = self.layout.entries[key]
        if whole.is_experts:
            return shards_of(whole, local, self.ranks.ep_rank, self.ranks.ep_size)
        return shards_of(whole, local, self.ranks.tp_rank, self.ranks.tp_size)

    def _read_block(self, entry: Entry, block: Block) -> Weight:
        shards = self.shards(entry.key)
        if block.packing:
            weights = [self._quantized(module).map(partial(take_shard, shards.get(module))) for module in block.modules]
            return Quantized.join(weights, entry.fuse).packed()
        if not entry.is_projection:
            (name,) = block.modules
            return take_shard(shards.get(name), self._dense(name))
        parts = [take_shard(shards.get(module), self._dense(f"{module}.weight")) for module in block.modules]
        return entry.fuse([part.to(self.device).bfloat16() for part in parts])

    def _read_split_parts(self, block: Block, targets: Sequence[Weight]) -> None:
        """Read this rank's parts of a row-parallel weight, whose inputs are split into equal parts."""
        (module,) = block.modules
        first = self.ranks.tp_rank * len(targets)
        parts: Sequence[Weight]
        if block.packing:
            whole = self._quantized(module).regrouped(block.packing.group_size)
            indices = range(first, first + len(targets))
            parts = [whole.map(partial(self._split_part, index)).packed() for index in indices]
        else:
            parts = self._dense(f"{module}.weight").chunk(self.layout.split, 1)[first : first + len(targets)]
        for part, target in zip(parts, targets, strict=True):
            _copy(part, target)

    def _split_part(self, index: int, whole: Tensor) -> Tensor:
        return whole.chunk(self.layout.split, 1)[index]

    def _read_experts(self, entry: Entry, block: Block, target: Weight) -> None:
        if len(block.modules) == 1 and block.modules[0] in entry.parts:  # they are stored as one stack
            (name,) = block.modules
            _copy(take_shard(self.shards(entry.key).get(name), self._dense(name)).flatten(0, 1), target)
            return

        num_local = len(block.modules) // self.ranks.ep_size
        first = self.ranks.ep_rank * num_local
        num_rows, num_inputs = block.shape
        rows_per_module = num_rows // num_local
        modules_per_read = max(1, VALUES_PER_READ // (rows_per_module * num_inputs)) if block.packing else 1
        row = 0
        for modules in batched(block.modules[first : first + num_local], modules_per_read):
            weight = self._packed_experts(modules) if block.packing else self._dense(f"{modules[0]}.weight")
            _copy(weight, target[row : row + weight.shape[0]])
            row += weight.shape[0]
        assert row == num_rows

    def _packed_experts(self, modules: Sequence[str]) -> Packed:
        stack = self.checkpoint.quantized(modules, self.device)
        return stack.map(lambda tensor: tensor.flatten(0, 1)).packed()

    def _quantized(self, module: str) -> Quantized:
        return self.checkpoint.quantized([module], self.device).map(lambda stack: stack[0])

    def _dense(self, name: str) -> Tensor:
        """Read a tensor. Unless it must be expanded it stays on the host, so that the device never holds it twice."""
        is_quantized = self.checkpoint.is_quantized(name.removesuffix(".weight"))
        return self.checkpoint.tensor(name, self.device if is_quantized else "cpu")


def _copy(source: Weight, target: Weight) -> None:
    assert source.shape == target.shape
    if isinstance(source, Tensor):
        assert isinstance(target, Tensor)
        target.copy_(source)
        return
    assert type(target) is type(source)
    for field in fields(source):
        source_tensor = getattr(source, field.name)
        target_tensor = getattr(target, field.name)
        assert (source_tensor.shape, source_tensor.dtype) == (target_tensor.shape, target_tensor.dtype)
        target_tensor.copy_(source_tensor)
