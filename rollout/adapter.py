"""The adapter in the sampler's buffers. A sync has hundreds of tensors, so their views are made once."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep.rl.flat_tensors import FlatTensors
from lockstep.rl.model.projection import LoraModule
from lockstep.rl.model.sharding import take_shard


class ServedAdapter:
    def __init__(self, projections: Sequence[LoraModule], device: torch.device) -> None:
        self.views = {name: view for p in projections for name, view in p.views(p.a, p.b).items()}
        self.shards = {name: cut for p in projections for name, cut in p.shards.items()}
        self.inbox = torch.empty(sum(view.numel() for view in self.views.values()), dtype=torch.bfloat16, device=device)
        self.pieces: dict[str, Tensor] = {}  # of the inbox, in the order of the last bundle

    @torch.no_grad()
    def load(self, adapter: FlatTensors) -> None:
        """Copies this rank's share of the whole adapter in, and reads it back."""
        if list(self.pieces) != list(adapter.shapes):
            pieces = self.inbox.split([self.views[name].numel() for name in adapter.shapes])
            self.pieces = {n: piece.view(self.views[n].shape) for n, piece in zip(adapter.shapes, pieces, strict=True)}
        host = torch.empty(len(adapter.data), dtype=torch.uint8, pin_memory=self.inbox.is_cuda)
        adapter.copy_to(host.numpy())
        sent = host.to(self.inbox.device).view(torch.int16)
        inbox = self.inbox.view(torch.int16)
        if self.shards:
            whole = zip(adapter.shapes.items(), sent.split(list(map(math.prod, adapter.shapes.values()))), strict=True)
            sent = torch.cat(
                [take_shard(self.shards.get(name), piece.view(shape)).flatten() for (name, shape), piece in whole]
            )
        served = [self.views[name] for name in self.pieces]
        arrived = list(self.pieces.values())
        inbox.copy_(sent)
        torch._foreach_copy_(served, arrived)
        inbox.bitwise_not_()
        torch._foreach_copy_(arrived, served)
        # Not a SyncError: the old adapter is gone, so the engine must not live on.
        assert torch.equal(inbox, sent), "the adapter in the buffers is not the one that was sent"
