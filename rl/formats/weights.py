"""Gives the layers one rank's shard of each weight, by Megatron key and in Megatron's layout."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.weight_layout import Segment, Storage, WeightLayout
from lockstep.rl.formats.weight_reader import WeightReader
from lockstep.rl.kernels.weights import Weight
from lockstep.rl.memory.shared import shared_memory
from lockstep.rl.memory.usage import total_memory
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.collectives import Ranks
from lockstep.rl.model.experts import ExpertStack
from lockstep.rl.model.projection import Projection, SplitProjection


@dataclass(frozen=True)
class ModelSpec:
    """All that a process needs to build the policy."""

    folder: Path
    adapter: AdapterSpec
    storage: Storage = "auto"
    split: int = 1  # the number of parts in each row-parallel sum; a multiple of both sides' tensor-parallel sizes
    shared_as: str | None = None  # the processes on a device that give the same name hold one copy of the base
    teacher: "ModelSpec | None" = None  # for a trainer. With the same folder, it uses the policy's copy of the base.


class Weights:
    """A `WeightSource`. It loads a segment when one of its weights is asked for, unless it can share it.

    It keeps only the last layer itself, so a caller that drops each layer in turn needs the memory of one.
    """

    def __init__(
        self,
        spec: ModelSpec,
        device: torch.device,
        ranks: Ranks | None = None,
        segments: dict[Segment, Tensor] | None = None,
    ) -> None:
        """`segments` keeps all that is loaded, so that another adapter on this base and layout can use it too."""
        self.checkpoint = Checkpoint(spec.folder)
        self.adapter = spec.adapter
        self.device = device
        self.ranks = ranks or Ranks()
        self.layout = WeightLayout(
            self.checkpoint, spec.storage, total_memory(device), spec.split, self.ranks.tp_size, self.ranks.ep_size
        )
        self.geometry = self.checkpoint.geometry
        self.local_geometry = self.layout.geometry
        self.shared_bytes = 0  # which torch's allocator does not count
        self._shared_as = spec.shared_as
        self._segments = segments
        self._reader = WeightReader(self.layout, self.ranks, device)
        self._group = ""
        self._loaded: dict[str, list[Weight]] = {}  # the weights of that group
        self._in_use = WeakValueDictionary[str, Tensor]()  # a tied head and an MTP head ask for the embedding again

    def tensor(self, key: str) -> Tensor:
        """Load a tensor that has no adapter: a matrix in bf16, and anything else in fp32."""
        if (tensor := self._in_use.get(key)) is None:
            (block,) = self._blocks(key)
            assert isinstance(block, Tensor)
            tensor = self._in_use.setdefault(key, block)
        return tensor

    def projection(self, key: str) -> Projection:
        entry = self.layout.entries[key]
        shards = self._reader.shards(key)
        if self.layout.is_split(key):
            return SplitProjection(entry, self._blocks(key), self.adapter, shards, self.ranks, self.device)
        return Projection(entry, self._blocks(key), self.adapter, shards, self.device)

    def experts(self, key: str) -> ExpertStack:
        """Load one projection of this rank's routed experts."""
        (weight,) = self._blocks(key)
        return ExpertStack(self.layout.entries[key], weight, self.adapter, self._reader.shards(key), self.device)

    def _blocks(self, key: str) -> list[Weight]:
        if key not in self._loaded:
            segment = Segment.of(self.layout.entries[key])
            if segment.group != self._group:
                self._group = segment.group
                self._loaded = {}
            self._loaded |= self.layout.views(segment, self._segment(segment))
        return self._loaded[key]

    def _segment(self, segment: Segment) -> Tensor:
        if self._segments is None:
            return self._load(segment)
        if segment not in self._segments:
            self._segments[segment] = self._load(segment)
        return self._segments[segment]

    def _load(self, segment: Segment) -> Tensor:
        num_bytes = self.layout.num_bytes(segment)
        fill = partial(self._reader.fill, segment)
        if self._shared_as is None:
            data = torch.empty(num_bytes, dtype=torch.uint8, device=self.device)
            fill(data)
            return data
        self.shared_bytes += num_bytes
        name = self.layout.name(segment, self.ranks.tp_rank, self.ranks.ep_rank)
        return shared_memory(f"{self._shared_as} {name}", num_bytes, self.device, fill)
