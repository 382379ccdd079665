"""Hands the layers their weights, by Megatron key and in Megatron's layout: of each, one rank's share."""

import math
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
EXPANDED_SHARE = 0.15  # of a device's memory: up to here one copy of the weights is expanded, because that is faster
MODULES_PER_READ = 64


@dataclass(frozen=True)
class ModelSpec:
    """All that a process needs to build the policy."""

    folder: Path
    adapter: AdapterSpec
    storage: Storage = "auto"
    split: int = 1  # the parts of each block's last sum; a multiple of every side's tensor-parallel size


def keeps_packed(checkpoint: Checkpoint, storage: Storage, memory: int) -> bool:
    """For all but the routed experts, which stay packed unless expanding is asked for."""
    if storage != "auto":
        return storage == "packed"
    entries = [entry for entry in checkpoint.names.trunk.values() if not entry.is_experts]
    return checkpoint.num_bytes(entries, packed=False) > EXPANDED_SHARE * memory


def weight_bytes(
    checkpoint: Checkpoint, storage: Storage, memory: int, tp: int = 1, ep: int = 1, with_mtp: bool = False
) -> int:
    """What one rank's share of every layer takes, with the embedding and head, on a device with this much memory."""
    packed = keeps_packed(checkpoint, storage, memory)
    names = checkpoint.names
    own = NameTable(rank_geometry(checkpoint.geometry, tp, ep)).entries
    return sum(
        checkpoint.num_bytes([e], storage != "expanded" if e.is_experts else packed) * _size(own[key]) // _size(e)
        for key, e in (names.entries if with_mtp else names.trunk).items()
    )


def _size(entry: Entry) -> int:
    return sum(map(math.prod, entry.parts.values()))


class Weights:
    """Reads one projection, or a few experts, at a time, and unpacks on the device."""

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
        self.own_entries = NameTable(self.local_geometry).entries
        self.keep_packed = keeps_packed(self.checkpoint, spec.storage, total_memory(device))
        self.keep_experts_packed = spec.storage != "expanded"

    def tensor(self, key: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """Norms, gates and the convolution are small and stay exact in fp32; matrices are asked for in bf16."""
        (name,) = self.entries[key].parts
        return take_shard(self._cuts(key).get(name), self.checkpoint.tensor(name, self.device)).to(dtype)

    def projection(self, key: str) -> Projection:
        """The leading parts that can stay packed as one weight do. Expanding the others changes no bit."""
        entry = self.own_entries[key]
        cuts = self._cuts(key)
        blocks = list[Weight]()
        if entry.ends_block and self.split > 1:
            return SplitProjection(entry, self._parts(key), self.adapter, cuts, self.ranks, self.device)
        modules = list(entry.parts)
        num_inputs = next(iter(entry.parts.values()))[1]
        # Interleaved parts cannot be split into two blocks.
        counts = [len(modules)] if entry.heads else range(len(modules), 0, -1)
        count = next((n for n in counts if self.keep_packed and self._can_pack(modules[:n], num_inputs)), 0)
        if stored := {module: self.checkpoint.quantized([module], self.device) for module in modules[:count]}:
            parts = [[take_shard(cuts.get(m), t[0]) for t in (q.codes, q.scales, q.zeros)] for m, q in stored.items()]
            blocks.append(Int4.pack(*(entry.fuse(list(field)) for field in zip(*parts, strict=True))))
        if rest := modules[count:]:
            blocks.append(
                entry.fuse([take_shard(cuts.get(module), self._dense(f"{module}.weight")) for module in rest])
            )
        return Projection(entry, blocks, self.adapter, cuts, self.device)

    def experts(self, key: str) -> ExpertStack:
        entry = self.own_entries[key]
        cuts = self._cuts(key)
        sources = list(self.checkpoint.sources(self.entries[key]))
        cut = next(iter(cuts.values()), None)
        if len(sources) > 1:  # stored one by one, so that the other ranks' need not be read
            count = len(sources) // self.ranks.ep_size
            sources = sources[self.ranks.ep_rank * count :][:count]
            cut = None
        modules = [name.removesuffix(".weight") for name in sources]
        num_inputs = next(iter(entry.parts.values()))[-1]
        weight: Weight
        if self.keep_experts_packed and self._can_pack(modules, num_inputs):
            stacks = (self.checkpoint.quantized(some, self.device) for some in batched(modules, MODULES_PER_READ))
            weight = Int4.cat([Int4.pack(*(t.flatten(0, 1) for t in (q.codes, q.scales, q.zeros))) for q in stacks])
        else:
            weight = entry.fuse([take_shard(cut, self._dense(name)).flatten(0, -2) for name in sources])
        return ExpertStack(entry, weight, self.adapter, cuts, self.device)

    def _cuts(self, key: str) -> dict[str, Shard]:
        whole = self.entries[key]
        r = self.ranks
        if key.endswith(".router.weight"):  # every rank chooses among all experts
            return {}
        return shards_of(
            whole, self.own_entries[key], *((r.ep_rank, r.ep_size) if whole.is_experts else (r.tp_rank, r.tp_size))
        )

    def _parts(self, key: str) -> list[Weight]:
        """This rank's parts of a split sum."""
        ((module, (_, num_inputs)),) = self.entries[key].parts.items()
        count = self.split // self.ranks.tp_size

        def own(whole: Tensor) -> list[Tensor]:
            return [part.contiguous() for part in whole.chunk(self.split, 1)[self.ranks.tp_rank * count :][:count]]

        if self.keep_packed and Int4.fits(num_inputs // self.split, self.checkpoint.group_size([module], num_inputs)):
            q = self.checkpoint.quantized([module], self.device)
            return list(map(Int4.pack, own(q.codes[0]), own(q.scales[0]), own(q.zeros[0])))
        return list(own(self._dense(f"{module}.weight")))

    def _dense(self, name: str) -> Tensor:
        return self.checkpoint.tensor(name, self.device).bfloat16()

    def _can_pack(self, modules: list[str], num_inputs: int) -> bool:
        return Int4.fits(num_inputs, self.checkpoint.group_size(modules, num_inputs))
