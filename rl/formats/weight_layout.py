"""How a rank's shard of the base weights lies in memory. It follows from the checkpoint's headers alone.

The weights are divided into segments, which are what processes share: the embedding, the head, and each layer's routed
experts and its other weights. Two ranks with different layouts still share the segments that they have in common.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.quantization import Packing
from lockstep.rl.kernels.weights import Fp8, Weight
from lockstep.rl.model.names import Entry, NameTable, Shape
from lockstep.rl.model.sharding import rank_geometry

type Storage = Literal["auto", "packed", "expanded"]
MAX_EXPANDED_FRACTION = 0.15  # `auto` expands int4 weights only on a device of which all would take at most this
ALIGNMENT = 512  # of each tensor, in bytes, as in torch's own allocator
LAYER = re.compile(r"(decoder|mtp)\.layers\.\d+")


def keeps_packed(checkpoint: Checkpoint, storage: Storage, memory: float) -> bool:
    """Whether all quantized weights stay packed on a device with this much memory."""
    if storage != "auto":
        return storage == "packed"
    if checkpoint.format is not None and checkpoint.format.RECORD is Fp8:
        return True
    entries = [entry for entry in checkpoint.names.trunk.values() if not entry.is_experts]
    return checkpoint.num_bytes(entries, packed=False) > MAX_EXPANDED_FRACTION * memory


@dataclass(frozen=True)
class Block:
    """A plain tensor, or a part of a projection that is held in one way."""

    modules: Sequence[str]  # the serving names that it is made of
    shape: Shape
    dtype: torch.dtype = torch.bfloat16  # unless it is packed
    packing: Packing | None = None

    @property
    def num_bytes(self) -> int:
        return sum(_aligned_bytes(shape, dtype) for shape, dtype in self._tensors())

    def view(self, data: Tensor) -> Weight:
        """View the first `num_bytes` of some bytes as this block."""
        tensors = []
        for shape, dtype in self._tensors():
            tensors.append(data[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape))
            data = data[_aligned_bytes(shape, dtype) :]
        return self.packing.record(*tensors) if self.packing else tensors[0]

    def _tensors(self) -> list[tuple[Shape, torch.dtype]]:
        return self.packing.tensors(self.shape) if self.packing else [(self.shape, self.dtype)]


@dataclass(frozen=True)
class Segment:
    group: str  # a layer's key, or the key of a tensor outside the layers
    is_experts: bool = False

    @classmethod
    def of(cls, entry: Entry) -> "Segment":
        layer = LAYER.match(entry.key)
        return cls(layer[0] if layer else entry.key, entry.is_experts)


class WeightLayout:
    """The blocks and segments of any one rank. All ranks of a side have the same shapes."""

    def __init__(
        self, checkpoint: Checkpoint, storage: Storage, memory: float, split: int = 1, tp: int = 1, ep: int = 1
    ) -> None:
        """`memory` is that of the device. `split` is the number of parts in each row-parallel sum."""
        assert split % tp == 0
        self.checkpoint = checkpoint
        self.storage: Storage = "packed" if keeps_packed(checkpoint, storage, memory) else storage
        self.split = split
        self.tp = tp
        self.ep = ep
        self.geometry = rank_geometry(checkpoint.geometry, tp, ep)
        self.entries = NameTable(self.geometry).entries
        self.segments: dict[Segment, list[str]] = defaultdict(list)  # the keys in each
        for key, entry in self.entries.items():
            self.segments[Segment.of(entry)].append(key)
        self.blocks = cache(self._blocks)

    def name(self, segment: Segment, tp_rank: int, ep_rank: int) -> str:
        """Name a rank's segment. Segments of one checkpoint have the same bytes if they have the same name."""
        if segment.is_experts:
            return f"{segment.group} experts {ep_rank}/{self.ep} packed={self.storage != 'expanded'}"
        if LAYER.match(segment.group):
            return f"{segment.group} {tp_rank}/{self.tp} split={self.split} {self.storage}"
        return segment.group

    def num_bytes(self, segment: Segment) -> int:
        return sum(block.num_bytes for key in self.segments[segment] for block in self.blocks(key))

    def views(self, segment: Segment, data: Tensor) -> dict[str, list[Weight]]:
        """View a segment's bytes as the blocks of each of its keys."""
        views: dict[str, list[Weight]] = defaultdict(list)
        for key in self.segments[segment]:
            for block in self.blocks(key):
                views[key].append(block.view(data))
                data = data[block.num_bytes :]
        return views

    def is_split(self, key: str) -> bool:
        """Whether a projection's blocks are parts of its inputs. Otherwise they are consecutive runs of its rows."""
        return self.entries[key].is_row_parallel and self.split > 1

    def _stays_packed(self, entry: Entry) -> bool:
        """Packed weights decode faster, unless they have too few outputs to give every processor some to unpack."""
        if self.storage == "auto":
            return entry.is_experts or not entry.is_row_parallel
        return self.storage == "packed"

    def _blocks(self, key: str) -> list[Block]:
        entry = self.entries[key]
        whole = self.checkpoint.names.entries[key]
        if entry.is_experts:
            return [self._experts_block(whole, entry)]
        if self.is_split(key):
            return [self._split_block(whole)] * (self.split // self.tp)
        if entry.is_projection:
            return self._projection_blocks(entry)
        # Every rank chooses among all experts. Norms, gates and the convolution are exact in fp32.
        name, shape = (whole if key.endswith(".router.weight") else entry).only_part()
        return [Block([name], shape, torch.bfloat16 if len(shape) == 2 else torch.float32)]

    def _projection_blocks(self, entry: Entry) -> list[Block]:
        """Keep as many leading modules packed as can be one weight. Expanding the others changes no bit."""
        modules = list(entry.parts)

        def block(members: list[str], may_pack: bool) -> Block:
            shape = (sum(entry.parts[module][0] for module in members), entry.num_inputs)
            return self._block(members, shape, entry.num_inputs, may_pack)

        # Interleaved modules cannot be split into two blocks.
        for count in [len(modules)] if entry.heads else range(len(modules), 0, -1):
            leading = block(modules[:count], self._stays_packed(entry))
            if leading.packing:
                return [leading, block(modules[count:], may_pack=False)] if modules[count:] else [leading]
        return [block(modules, may_pack=False)]

    def _split_block(self, whole: Entry) -> Block:
        module, (num_outputs, num_inputs) = whole.only_part()
        return self._block([module], (num_outputs, num_inputs // self.split), num_inputs, self._stays_packed(whole))

    def _experts_block(self, whole: Entry, local: Entry) -> Block:
        """The block's modules are those of all ranks: one for each expert's projection, or a single stack."""
        modules = [name.removesuffix(".weight") for name in self.checkpoint.sources(whole)]
        _, (num_experts, num_outputs, num_inputs) = local.only_part()
        return self._block(modules, (num_experts * num_outputs, num_inputs), num_inputs, self._stays_packed(whole))

    def _block(self, modules: list[str], shape: Shape, num_stored_inputs: int, may_pack: bool) -> Block:
        packing = self.checkpoint.packing(modules, num_stored_inputs, width=shape[1]) if may_pack else None
        return Block(modules, shape, packing=packing)


def _aligned_bytes(shape: Shape, dtype: torch.dtype) -> int:
    num_bytes = math.prod(shape) * dtype.itemsize
    return num_bytes + -num_bytes % ALIGNMENT
