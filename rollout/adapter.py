"""Loads an adapter into the sampler's buffers."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lockstep.rl.flat_tensors import FlatTensors, split_flat
from lockstep.rl.model.names import Shape
from lockstep.rl.model.projection import LoraModule
from lockstep.rl.model.sharding import Shard, take_shard


class ServedAdapter:
    """The LoRA factors of all of the served model's projections. There are hundreds, so their views are made once."""

    def __init__(self, projections: Sequence[LoraModule], device: torch.device) -> None:
        self.views: dict[str, Tensor] = {}
        self.shards: dict[str, Shard] = {}
        for projection in projections:
            self.views |= projection.views(projection.a, projection.b)
            self.shards |= projection.shards
        num_values = sum(view.numel() for view in self.views.values())
        self.staging = torch.empty(num_values, dtype=torch.bfloat16, device=device)
        self.staged: dict[str, Tensor] = {}  # views of `staging`, in the order of the last adapter's tensors

    @torch.no_grad()
    def load(self, adapter: FlatTensors) -> None:
        """Copy this rank's shard of the whole adapter into the projections, and read it back to check it."""
        if list(self.staged) != list(adapter.shapes):
            local_shapes = {name: tuple(self.views[name].shape) for name in adapter.shapes}
            self.staged = split_flat(self.staging, local_shapes)
        on_host = torch.empty(len(adapter.data), dtype=torch.uint8, pin_memory=self.staging.is_cuda)
        adapter.copy_to(on_host.numpy())
        sent_bits = on_host.to(self.staging.device).view(torch.int16)
        if self.shards:
            sent_bits = self._local_shard(sent_bits, adapter.shapes)

        staging_bits = self.staging.view(torch.int16)
        staged = list(self.staged.values())
        served = [self.views[name] for name in self.staged]
        staging_bits.copy_(sent_bits)
        torch._foreach_copy_(served, staged)

        staging_bits.bitwise_not_()  # so that a value that is not read back cannot pass the check
        torch._foreach_copy_(staged, served)
        # This is no SyncError: the old adapter is gone, so the engine must not live on.
        assert torch.equal(staging_bits, sent_bits), "the adapter in the buffers is not the one that was sent"

    def _local_shard(self, flat: Tensor, shapes: Mapping[str, Shape]) -> Tensor:
        tensors = split_flat(flat, shapes)
        return torch.cat([take_shard(self.shards.get(name), tensor).flatten() for name, tensor in tensors.items()])
