"""Hands the layers their weights, by Megatron key and in Megatron's layout."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from rl.kernels.records import Int4, Weight
from rl.memory import total_memory
from rl.model.adapter import AdapterSpec
from rl.model.checkpoint import Checkpoint
from rl.model.projection import Projection
from rl.model.quantization import Quantized
from rl.sync.names import Entry

type Storage = Literal["auto", "packed", "expanded"]
EXPANDED_SHARE = 0.15  # of a device's memory: up to here one copy of the weights is expanded, because that is faster


@dataclass(frozen=True)
class ModelSpec:
    """All that a process needs to build the policy."""

    folder: Path
    adapter: AdapterSpec
    storage: Storage = "auto"


def weight_bytes(checkpoint: Checkpoint, packed: bool) -> int:
    """Roughly what one copy of the base takes: 2 bytes a value, or 4 bits and a share of the scales."""
    parts = [part for entry in checkpoint.names.trunk.values() for part in entry.parts.items()]
    return int(
        sum(math.prod(shape) * (0.6 if packed and checkpoint.is_quantized(name) else 2) for name, shape in parts)
    )


def keeps_packed(checkpoint: Checkpoint, storage: Storage, memory: int) -> bool:
    if storage == "auto":
        return weight_bytes(checkpoint, packed=False) > EXPANDED_SHARE * memory
    return storage == "packed"


class Weights:
    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self.checkpoint, self.adapter, self.device = Checkpoint(spec.folder), spec.adapter, device
        self.geometry = self.checkpoint.geometry
        self.keep_packed = keeps_packed(self.checkpoint, spec.storage, total_memory(device))

    def tensor(self, key: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """Norms, gates and the convolution are small and stay exact in fp32; matrices are asked for in bf16."""
        (name,) = self.checkpoint.names.trunk[key].parts
        return self.checkpoint.tensor(name, self.device).to(dtype, copy=True)

    def projection(self, key: str) -> Projection:
        entry = self.checkpoint.names.trunk[key]
        packed, blocks = self._leading_packed_parts(entry), list[Weight]()
        if packed:
            fields = ([q.codes for q in packed], [q.scales for q in packed], [q.zeros for q in packed])
            blocks.append(Int4.pack(*map(entry.fuse, fields)))
        if rest := list(entry.parts)[len(packed) :]:
            dense = [self.checkpoint.tensor(f"{module}.weight", self.device) for module in rest]
            blocks.append(entry.fuse([part.to(torch.bfloat16, copy=True) for part in dense]))
        return Projection(entry, blocks, self.adapter, self.device)

    def _leading_packed_parts(self, entry: Entry) -> list[Quantized]:
        """The parts that can stay packed as one weight. Expanding the others changes no bit."""
        parts: list[Quantized] = []
        for module, (_, num_inputs) in entry.parts.items():
            if not (self.keep_packed and self.checkpoint.is_quantized(module)):
                break
            part = self.checkpoint.quantized(module, self.device)
            if not Int4.fits(num_inputs, part.group_size) or (parts and part.group_size != parts[0].group_size):
                break
            parts.append(part)
        return parts if entry.heads is None or len(parts) == len(entry.parts) else []
