"""The adapter's masters and Adam's moments, between the ranks' shares and whole tensors by Megatron key.

Tensor-parallel ranks each keep a projection's masters whole, since they are small, and sum their gradients. A pipeline
stage has those of its layers, and an expert-parallel rank those of its experts.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from lockstep.rl.flat_tensors import FlatTensors, in_buckets
from lockstep.rl.model.experts import ExpertStack
from lockstep.rl.model.names import NameTable, Shape, is_mtp
from lockstep.rl.model.projection import LoraModule
from lockstep.rl.model.sharding import Shard, take_shard
from lockstep.rl.protocols import TrainerState

MOMENTS = ("exp_avg", "exp_avg_sq")


class AdapterState:
    def __init__(self, projections: Sequence[LoraModule], names: NameTable, shapes: Mapping[str, Shape]) -> None:
        """`shapes` are the whole adapter's, by serving name. It marks the masters for DDP, so it comes first."""
        self.shapes = {names.to_megatron(name): shape for name, shape in shapes.items()}
        self.masters = dict[str, torch.nn.Parameter]()
        self.shards = dict[str, Shard]()
        self.speaks_for = set[str]()
        self.num_updates = 0
        self.num_mtp_updates = 0
        self.device = projections[0].a.device
        for projection in projections:
            is_experts = isinstance(projection, ExpertStack)
            for name, master in projection.masters().items():
                self.masters[key := names.to_megatron(name)] = master
                vars(master).update(allreduce=not is_experts, sum_gradients_across_tp_domain=not is_experts)
                if is_experts and name in projection.shards:
                    self.shards[key] = projection.shards[name]
                if _is_first_copy(is_experts):
                    self.speaks_for.add(key)

    def export_adapter(self, keys: Sequence[str]) -> FlatTensors | None:
        return self._whole(keys, self.masters.__getitem__, torch.bfloat16)

    def export(self, adams: Sequence[Any]) -> TrainerState | None:
        held = {id(master): state for adam in adams for master, state in adam.state.items()}

        def everything(read: Callable[[str], Tensor]) -> FlatTensors:
            buckets = [self._whole(keys, read, torch.float32) for keys in in_buckets(self.shapes, 4)]
            return FlatTensors(
                self.shapes, torch.float32, np.concatenate([b.data for b in buckets if b] or [np.empty(0)])
            )

        def moment(name: str) -> FlatTensors:
            return everything(lambda key: held[id(self.masters[key])][name])

        masters = everything(self.masters.__getitem__)
        moments = (moment(MOMENTS[0]), moment(MOMENTS[1])) if self.num_updates else None
        return TrainerState(masters, moments, self.num_updates, self.num_mtp_updates) if dist.get_rank() == 0 else None

    @torch.no_grad()
    def load(self, state: TrainerState, adams: Sequence[Any]) -> None:
        assert state.masters.shapes == self.shapes
        owners = {id(master): adam for adam in adams for group in adam.param_groups for master in group["params"]}
        for adam in adams:
            adam.state.clear()
            for group in adam.param_groups:
                group["step"] = state.num_updates  # where the fused Adam that Megatron prefers, if installed, counts
        for name, bundle in zip((None, *MOMENTS), (state.masters, *(state.moments or ())), strict=False):
            whole = bundle.tensors()
            for key, master in self.masters.items():
                own = take_shard(self.shards.get(key), whole[key])
                if name is None:
                    master.copy_(own)
                else:  # Each parameter needs its own step counter: Adam increments them all, in place.
                    step = torch.tensor(float(state.num_mtp_updates if is_mtp(key) else state.num_updates))
                    owners[id(master)].state[master] |= {name: own.to(master.device, copy=True), "step": step}
        self.num_updates = state.num_updates
        self.num_mtp_updates = state.num_mtp_updates

    @contextmanager
    def undone_on_error(self, adams: Sequence[Any]) -> Iterator[None]:
        """Takes back the block's optimizer steps if it raises. The copy is on the host, and each rank has its own."""
        masters = {key: _on_host(master) for key, master in self.masters.items()}
        moments = [
            {master: {name: _on_host(value) for name, value in state.items()} for master, state in adam.state.items()}
            for adam in adams
        ]
        counts = self.num_updates, self.num_mtp_updates
        try:
            yield
        except Exception:
            for key, master in self.masters.items():
                master.detach().copy_(masters[key])
            for adam, before in zip(adams, moments, strict=True):
                for master in adam.state.keys() - before.keys():
                    del adam.state[master]
                for master, state in before.items():
                    for name, value in state.items():
                        adam.state[master][name].copy_(value)
            self.num_updates, self.num_mtp_updates = counts
            raise

    @torch.no_grad()
    def _whole(self, keys: Sequence[str], read: Callable[[str], Tensor], dtype: torch.dtype) -> FlatTensors | None:
        """On rank 0. One rank fills in each value, so a sum of the bytes gathers them from any layout."""
        if dist.get_world_size() == 1:
            return FlatTensors.of({key: read(key) for key in keys}, dtype, pinned=dtype == torch.bfloat16)
        shapes = {key: self.shapes[key] for key in keys}
        flat = torch.zeros(sum(sizes := list(map(math.prod, shapes.values()))), dtype=dtype, device=self.device)
        for key, piece in zip(keys, flat.split(sizes), strict=True):
            if key in self.speaks_for:
                piece.view(shapes[key]).copy_(self.shards[key].spread(read(key)) if key in self.shards else read(key))
        dist.reduce(octets := flat.view(torch.uint8), 0)
        return FlatTensors(shapes, dtype, octets.cpu().numpy()) if dist.get_rank() == 0 else None


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _is_first_copy(is_experts: bool) -> bool:
    if is_experts:
        return parallel_state.get_expert_data_parallel_rank() == 0
    return parallel_state.get_data_parallel_rank() == parallel_state.get_tensor_model_parallel_rank() == 0
