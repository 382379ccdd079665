"""Hands the layers their weights, by Megatron key and in Megatron's layout."""

from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from rl.kernels.records import Int4, Weight
from rl.memory import total_memory
from rl.model.adapter import AdapterSpec
from rl.model.checkpoint import Checkpoint
from rl.model.experts import ExpertStack
from rl.model.projection import Projection

type Storage = Literal["auto", "packed", "expanded"]
EXPANDED_SHARE = 0.15  # of a device's memory: up to here one copy of the weights is expanded, because that is faster
MODULES_PER_READ = 64


@dataclass(frozen=True)
class ModelSpec:
    """All that a process needs to build the policy."""

    folder: Path
    adapter: AdapterSpec
    storage: Storage = "auto"


def keeps_packed(checkpoint: Checkpoint, storage: Storage, memory: int) -> bool:
    """For all but the routed experts, which stay packed unless expanding is asked for."""
    if storage != "auto":
        return storage == "packed"
    entries = [entry for entry in checkpoint.names.trunk.values() if not entry.is_experts]
    return checkpoint.num_bytes(entries, packed=False) > EXPANDED_SHARE * memory


def weight_bytes(checkpoint: Checkpoint, storage: Storage, memory: int) -> int:
    """What one copy of the base takes on a device with this much memory."""
    packed, entries = keeps_packed(checkpoint, storage, memory), checkpoint.names.trunk.values()
    return sum(checkpoint.num_bytes([e], storage != "expanded" if e.is_experts else packed) for e in entries)


class Weights:
    """Reads one projection, or a few experts, at a time, and unpacks on the device."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self.checkpoint, self.adapter, self.device = Checkpoint(spec.folder), spec.adapter, device
        self.geometry, self.entries = self.checkpoint.geometry, self.checkpoint.names.trunk
        self.keep_packed = keeps_packed(self.checkpoint, spec.storage, total_memory(device))
        self.keep_experts_packed = spec.storage != "expanded"

    def tensor(self, key: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """Norms, gates and the convolution are small and stay exact in fp32; matrices are asked for in bf16."""
        (name,) = self.entries[key].parts
        return self.checkpoint.tensor(name, self.device).to(dtype)

    def projection(self, key: str) -> Projection:
        """The leading parts that can stay packed as one weight do. Expanding the others changes no bit."""
        entry, blocks = self.entries[key], list[Weight]()
        modules, num_inputs = list(entry.parts), next(iter(entry.parts.values()))[1]
        # Interleaved parts cannot be split into two blocks.
        counts = [len(modules)] if entry.heads else range(len(modules), 0, -1)
        count = next((n for n in counts if self.keep_packed and self._can_pack(modules[:n], num_inputs)), 0)
        if parts := [self.checkpoint.quantized([module], self.device) for module in modules[:count]]:
            fields = ([q.codes[0] for q in parts], [q.scales[0] for q in parts], [q.zeros[0] for q in parts])
            blocks.append(Int4.pack(*map(entry.fuse, fields)))
        if rest := modules[count:]:
            blocks.append(entry.fuse([self._dense(f"{module}.weight") for module in rest]))
        return Projection(entry, blocks, self.adapter, self.device)

    def experts(self, key: str) -> ExpertStack:
        entry = self.entries[key]
        sources = self.checkpoint.sources(entry)
        modules, num_inputs = [name.removesuffix(".weight") for name in sources], next(iter(sources.values()))[-1]
        weight: Weight
        if self.keep_experts_packed and self._can_pack(modules, num_inputs):
            stacks = (self.checkpoint.quantized(some, self.device) for some in batched(modules, MODULES_PER_READ))
            weight = Int4.cat([Int4.pack(*(t.flatten(0, 1) for t in (q.codes, q.scales, q.zeros))) for q in stacks])
        else:
            weight = entry.fuse([self._dense(name).flatten(0, -2) for name in sources])
        return ExpertStack(entry, weight, self.adapter, self.device)

    def _dense(self, name: str) -> Tensor:
        return self.checkpoint.tensor(name, self.device).bfloat16()

    def _can_pack(self, modules: list[str], num_inputs: int) -> bool:
        return Int4.fits(num_inputs, self.checkpoint.group_size(modules, num_inputs))
