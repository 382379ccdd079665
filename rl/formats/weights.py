"""Loads one rank's shard of each weight from a checkpoint, by Megatron key and in Megatron's layout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.kernels.records import Int4, Weight
from lockstep.rl.memory import total_memory
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.collectives import Ranks
from lockstep.rl.model.experts import ExpertStack
from lockstep.rl.model.names import Entry, NameTable
from lockstep.rl.model.projection import Projection, SplitProjection
from lockstep.rl.model.sharding import Shard, rank_geometry, shards_of, take_shard

type Storage = Literal["auto", "packed", "expanded"]
MAX_EXPANDED_FRACTION = 0.15  # int4 weights are expanded, which is faster, if they then take this much of a device
MODULES_PER_READ = 64


@dataclass(frozen=True)
class ModelSpec:
    """All that a process needs to build the policy."""

    folder: Path
    adapter: AdapterSpec
    storage: Storage = "auto"
    split: int = 1  # the number of parts in each row-parallel sum; a multiple of both sides' tensor-parallel sizes


def keeps_packed(checkpoint: Checkpoint, storage: Storage, memory: int) -> bool:
    """Whether int4 projections stay packed on a device with this much memory. Routed experts have their own rule."""
    if storage != "auto":
        return storage == "packed"
    entries = [entry for entry in checkpoint.names.trunk.values() if not entry.is_experts]
    return checkpoint.num_bytes(entries, packed=False) > MAX_EXPANDED_FRACTION * memory


def keeps_experts_packed(storage: Storage) -> bool:
    return storage != "expanded"


def weight_bytes(
    checkpoint: Checkpoint, storage: Storage, memory: int, tp: int = 1, ep: int = 1, with_mtp: bool = False
) -> int:
    """The bytes of one rank's shard of every layer, with the embedding and head, on a device with this much memory."""
    projections_are_packed = keeps_packed(checkpoint, storage, memory)
    entries = checkpoint.names.entries if with_mtp else checkpoint.names.trunk
    local_entries = NameTable(rank_geometry(checkpoint.geometry, tp, ep)).entries
    total = 0
    for key, entry in entries.items():
        is_packed = keeps_experts_packed(storage) if entry.is_experts else projections_are_packed
        whole_bytes = checkpoint.num_bytes([entry], is_packed)
        total += whole_bytes * _num_values(local_entries[key]) // _num_values(entry)
    return total


def _num_values(entry: Entry) -> int:
    return sum(map(math.prod, entry.parts.values()))


class Weights:
    """A `WeightSource` that reads one projection, or a few experts, at a time, and unpacks them on the device."""

    def __init__(self, spec: ModelSpec, device: torch.device, ranks: Ranks | None = None) -> None:
        self.checkpoint = Checkpoint(spec.folder)
        self.adapter = spec.adapter
        self.device = device
        self.ranks = ranks or Ranks()
        self.split = spec.split
        assert self.split % self.ranks.tp_size == 0
        self.geometry = self.checkpoint.geometry
        self.entries = self.checkpoint.names.entries
        self.local_geometry = rank_geometry(self.geometry, self.ranks.tp_size, self.ranks.ep_size)
        self.local_entries = NameTable(self.local_geometry).entries
        self.keep_packed = keeps_packed(self.checkpoint, spec.storage, total_memory(device))
        self.keep_experts_packed = keeps_experts_packed(spec.storage)

    def tensor(self, key: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """Load a tensor that has no adapter. The default type keeps norms, gates and the convolution exact."""
        name, _ = self.entries[key].only_part()
        shard = self._shards(key).get(name)
        return take_shard(shard, self.checkpoint.tensor(name, self.device)).to(dtype)

    def projection(self, key: str) -> Projection:
        """Load a projection. Its leading modules stay packed where they can; expanding the others changes no bit."""
        entry = self.local_entries[key]
        shards = self._shards(key)
        if entry.is_row_parallel and self.split > 1:
            return SplitProjection(entry, self._split_parts(key), self.adapter, shards, self.ranks, self.device)

        modules = list(entry.parts)
        num_packed = self._num_packed_modules(entry)
        blocks: list[Weight] = []
        if num_packed > 0:
            blocks.append(self._packed_block(entry, modules[:num_packed], shards))
        if num_packed < len(modules):
            blocks.append(self._dense_block(entry, modules[num_packed:], shards))
        return Projection(entry, blocks, self.adapter, shards, self.device)

    def experts(self, key: str) -> ExpertStack:
        """Load one projection of this rank's routed experts."""
        entry = self.local_entries[key]
        shards = self._shards(key)
        names = list(self.checkpoint.sources(self.entries[key]))
        shard = next(iter(shards.values()), None)
        if len(names) > 1:  # the experts are stored one by one, so the other ranks' need not be read
            num_local = len(names) // self.ranks.ep_size
            first = self.ranks.ep_rank * num_local
            names = names[first : first + num_local]
            shard = None

        modules = [name.removesuffix(".weight") for name in names]
        weight: Weight
        if self.keep_experts_packed and self._can_pack(modules, entry.num_inputs):
            weight = Int4.cat([self._packed_experts(batch) for batch in batched(modules, MODULES_PER_READ)])
        else:
            weight = entry.fuse([take_shard(shard, self._dense(name)).flatten(0, -2) for name in names])
        return ExpertStack(entry, weight, self.adapter, shards, self.device)

    def _shards(self, key: str) -> dict[str, Shard]:
        if key.endswith(".router.weight"):  # every rank chooses among all experts
            return {}
        whole = self.entries[key]
        local = self.local_entries[key]
        if whole.is_experts:
            return shards_of(whole, local, self.ranks.ep_rank, self.ranks.ep_size)
        return shards_of(whole, local, self.ranks.tp_rank, self.ranks.tp_size)

    def _num_packed_modules(self, entry: Entry) -> int:
        """How many of a projection's leading modules stay packed, as one weight."""
        if not self.keep_packed:
            return 0
        modules = list(entry.parts)
        # Interleaved modules cannot be split into two blocks.
        counts = [len(modules)] if entry.heads else range(len(modules), 0, -1)
        for count in counts:
            if self._can_pack(modules[:count], entry.num_inputs):
                return count
        return 0

    def _packed_block(self, entry: Entry, modules: Sequence[str], shards: Mapping[str, Shard]) -> Int4:
        codes = []
        scales = []
        zeros = []
        for module in modules:
            stack = self.checkpoint.quantized([module], self.device)
            shard = shards.get(module)
            codes.append(take_shard(shard, stack.codes[0]))
            scales.append(take_shard(shard, stack.scales[0]))
            zeros.append(take_shard(shard, stack.zeros[0]))
        return Int4.pack(entry.fuse(codes), entry.fuse(scales), entry.fuse(zeros))

    def _dense_block(self, entry: Entry, modules: Sequence[str], shards: Mapping[str, Shard]) -> Tensor:
        return entry.fuse([take_shard(shards.get(module), self._dense(f"{module}.weight")) for module in modules])

    def _packed_experts(self, modules: Sequence[str]) -> Int4:
        stack = self.checkpoint.quantized(modules, self.device)
        return Int4.pack(stack.codes.flatten(0, 1), stack.scales.flatten(0, 1), stack.zeros.flatten(0, 1))

    def _split_parts(self, key: str) -> list[Weight]:
        """Load this rank's parts of a row-parallel weight, whose inputs are split into `split` equal parts."""
        module, (_, num_inputs) = self.entries[key].only_part()
        group_size = self.checkpoint.group_size([module], num_inputs)
        if self.keep_packed and Int4.fits(num_inputs // self.split, group_size):
            stack = self.checkpoint.quantized([module], self.device)
            codes = self._local_parts(stack.codes[0])
            scales = self._local_parts(stack.scales[0])
            zeros = self._local_parts(stack.zeros[0])
            return list(map(Int4.pack, codes, scales, zeros))
        return list(self._local_parts(self._dense(f"{module}.weight")))

    def _local_parts(self, whole: Tensor) -> list[Tensor]:
        num_local = self.split // self.ranks.tp_size
        first = self.ranks.tp_rank * num_local
        parts = whole.chunk(self.split, 1)
        return [part.contiguous() for part in parts[first : first + num_local]]

    def _dense(self, name: str) -> Tensor:
        return self.checkpoint.tensor(name, self.device).bfloat16()

    def _can_pack(self, modules: list[str], num_inputs: int) -> bool:
        return Int4.fits(num_inputs, self.checkpoint.group_size(modules, num_inputs))
