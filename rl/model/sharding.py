"""Which shard of each tensor a rank holds.

A rank holds a smaller model of the same kind, with its own geometry and name table. Its shards follow from comparing
that table with the whole model's.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.model.geometry import Geometry
from lockstep.rl.model.names import Entry, Shape


@dataclass(frozen=True)
class Shard:
    """One rank's part of a tensor: some ranges of one axis, concatenated."""

    axis: int
    length: int  # of the whole axis
    starts: tuple[int, ...]
    sizes: tuple[int, ...]

    def take(self, whole: Tensor) -> Tensor:
        """Copy the shard out of the whole tensor. A view would keep the whole tensor alive."""
        return torch.cat(self._ranges(whole), self.axis)

    def spread(self, local: Tensor) -> Tensor:
        """Place the shard in a whole tensor, with zeros where the other ranks' shards are."""
        shape = list(local.shape)
        shape[self.axis] = self.length
        whole = local.new_zeros(shape)
        pieces = local.split(list(self.sizes), self.axis)
        for target, piece in zip(self._ranges(whole), pieces, strict=True):
            target.copy_(piece)
        return whole

    def _ranges(self, whole: Tensor) -> list[Tensor]:
        assert whole.shape[self.axis] == self.length  # `narrow`, unlike a slice, also refuses to run past the end
        return [whole.narrow(self.axis, start, size) for start, size in zip(self.starts, self.sizes, strict=True)]


def take_shard(shard: Shard | None, whole: Tensor) -> Tensor:
    """This rank's part of a tensor, which is all of it if the tensor is not sharded."""
    return shard.take(whole) if shard else whole


def rank_geometry(geometry: Geometry, tp: int, ep: int) -> Geometry:
    """The geometry of one rank's shard of the layers.

    With more ranks than key-value heads, each rank has one key-value head and some of its queries.
    """
    num_groups = max(1, geometry.heads.num_groups // tp)
    num_query_heads = geometry.heads.num_query_heads // tp
    heads = replace(geometry.heads, num_groups=num_groups, per_group=num_query_heads // num_groups)
    delta = geometry.delta
    if delta:
        delta = replace(delta, num_key_heads=delta.num_key_heads // tp, num_value_heads=delta.num_value_heads // tp)
    experts = geometry.experts
    if experts:
        experts = replace(experts, count=experts.count // ep)
    return replace(geometry, heads=heads, delta=delta, experts=experts, mlp_size=geometry.mlp_size // tp)


def shards_of(whole: Entry, local: Entry, rank: int, num_ranks: int) -> dict[str, Shard]:
    """Find the rank's shard of each part that it does not hold whole. Each section of a part is sharded by itself."""
    shards = {}
    for part, shape in whole.parts.items():
        for axis, length in enumerate(shape):
            local_length = local.parts[part][axis]
            if local_length == length:
                continue
            section_sizes = whole.sections.get(part, (length,))
            local_sizes = local.sections.get(part, (local_length,))
            starts = _shard_starts(section_sizes, local_sizes, rank, num_ranks)
            shards[part] = Shard(axis, length, starts, local_sizes)
    return shards


def _shard_starts(section_sizes: Shape, local_sizes: Shape, rank: int, num_ranks: int) -> tuple[int, ...]:
    starts = []
    section_start = 0
    for section_size, local_size in zip(section_sizes, local_sizes, strict=True):
        # Rounding down to a whole shard gives neighbouring ranks the same key-value head where there are too few.
        shard_index = rank * section_size // num_ranks // local_size
        starts.append(section_start + shard_index * local_size)
        section_start += section_size
    return tuple(starts)


def require_divides(name: str, count: int, sizes: dict[str, int]) -> None:
    """Refuse the value `count` of the setting `name` unless it divides each of the model's `sizes`."""
    for what, size in sizes.items():
        if size % count:
            common_divisor = math.gcd(*sizes.values())
            fitting = [str(candidate) for candidate in range(1, 65) if common_divisor % candidate == 0]
            raise UserError(
                f"{name} {count} does not divide the model's {size} {what}. These do: {', '.join(fitting)}."
            )


def check_tensor_parallel(name: str, tp: int, geometry: Geometry, with_experts: bool) -> None:
    """Refuse a tensor-parallel size, given by the setting `name`, by which the model cannot be sharded."""
    sizes = {"attention heads": geometry.heads.num_query_heads, "MLP channels": geometry.mlp_size}
    if geometry.delta:
        sizes["Gated DeltaNet key heads"] = geometry.delta.num_key_heads
    if with_experts and geometry.experts:
        sizes["experts"] = geometry.experts.count
    require_divides(name, tp, sizes)
    num_groups = geometry.heads.num_groups
    if tp % num_groups and num_groups % tp:
        raise UserError(f"{name} {tp} must divide the model's {num_groups} key-value heads, or be a multiple.")
