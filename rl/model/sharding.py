"""Which share of each tensor a rank holds. A rank is a smaller model of the same kind, with a name table too."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.model.geometry import Geometry
from lockstep.rl.model.names import Entry


@dataclass(frozen=True)
class Shard:
    """Runs of one axis of a whole tensor, laid end to end."""

    axis: int
    length: int  # of the whole axis
    starts: tuple[int, ...]
    sizes: tuple[int, ...]

    def take(self, whole: Tensor) -> Tensor:
        """A copy, which does not keep the whole tensor alive."""
        return torch.cat(list(self._runs(whole)), self.axis)

    def spread(self, share: Tensor) -> Tensor:
        """The whole tensor, with zeros where other ranks' shares are."""
        whole = share.new_zeros(*share.shape[: self.axis], self.length, *share.shape[self.axis + 1 :])
        for run, piece in zip(self._runs(whole), share.split(list(self.sizes), self.axis), strict=True):
            run.copy_(piece)
        return whole

    def _runs(self, whole: Tensor) -> Iterator[Tensor]:
        assert whole.shape[self.axis] == self.length  # `narrow`, unlike a slice, also refuses to run past the end
        return (whole.narrow(self.axis, start, size) for start, size in zip(self.starts, self.sizes, strict=True))


def take_shard(cut: Shard | None, whole: Tensor) -> Tensor:
    return cut.take(whole) if cut else whole


def rank_geometry(g: Geometry, tp: int, ep: int) -> Geometry:
    """With more ranks than key-value heads, each rank has one of those and some of its queries."""
    num_groups = max(1, g.heads.num_groups // tp)
    heads = replace(
        g.heads, num_groups=num_groups, per_group=g.heads.num_groups * g.heads.per_group // tp // num_groups
    )
    d = g.delta
    delta = d and replace(d, num_key_heads=d.num_key_heads // tp, num_value_heads=d.num_value_heads // tp)
    experts = g.experts and replace(g.experts, count=g.experts.count // ep)
    return replace(g, heads=heads, delta=delta, experts=experts, mlp_size=g.mlp_size // tp)


def shards_of(whole: Entry, own: Entry, rank: int, num_ranks: int) -> dict[str, Shard]:
    """For each part of which the rank holds less than all. Each section of a part is cut by itself."""
    cuts = {}
    for part, shape in whole.parts.items():
        for axis in (axis for axis, length in enumerate(shape) if own.parts[part][axis] != length):
            sections, sizes = (e.sections.get(part, (e.parts[part][axis],)) for e in (whole, own))
            # Rounding down to a whole share gives neighbours the same key-value head where there are too few.
            within = [rank * section // num_ranks // size * size for section, size in zip(sections, sizes, strict=True)]
            starts = tuple(map(sum, zip(accumulate(sections, initial=0), within, strict=False)))
            cuts[part] = Shard(axis, shape[axis], starts, sizes)
    return cuts


def require_divides(name: str, count: int, sizes: dict[str, int]) -> None:
    for what, size in sizes.items():
        if size % count:
            fitting = [str(n) for n in range(1, 65) if not any(size % n for size in sizes.values())]
            raise UserError(
                f"{name} {count} does not divide the model's {size} {what}. These do: {', '.join(fitting)}."
            )


def check_tensor_parallel(name: str, tp: int, g: Geometry, with_experts: bool) -> None:
    sizes = {"attention heads": g.heads.num_groups * g.heads.per_group, "MLP channels": g.mlp_size}
    sizes |= {"Gated DeltaNet key heads": g.delta.num_key_heads} if g.delta else {}
    require_divides(name, tp, sizes | ({"experts": g.experts.count} if with_experts and g.experts else {}))
    if tp % g.heads.num_groups and g.heads.num_groups % tp:
        raise UserError(f"{name} {tp} must divide the model's {g.heads.num_groups} key-value heads, or be a multiple.")
