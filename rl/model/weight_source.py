"""What the layers ask of whoever reads their weights."""

from typing import Protocol

import torch
from torch import Tensor

from lockstep.rl.model.collectives import Ranks
from lockstep.rl.model.experts import ExpertStack
from lockstep.rl.model.geometry import Geometry
from lockstep.rl.model.projection import Projection


class WeightSource(Protocol):
    """Gives one rank's shard of each weight, by Megatron key and in Megatron's layout."""

    geometry: Geometry
    local_geometry: Geometry  # of this rank's shard of a layer
    ranks: Ranks
    device: torch.device

    def tensor(self, key: str) -> Tensor:
        """Return a tensor that has no adapter: a matrix in bf16, and anything else in fp32."""

    def projection(self, key: str) -> Projection: ...

    def experts(self, key: str) -> ExpertStack: ...
