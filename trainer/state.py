"""The adapter's masters and Adam's moments, between the ranks' shards and whole tensors by Megatron key.

Tensor-parallel ranks each keep a projection's masters whole, since they are small, and sum their gradients. A pipeline
stage has those of its layers, and an expert-parallel rank those of its experts.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from lockstep.rl.flat_tensors import FlatTensors, in_buckets
from lockstep.rl.memory.units import FP32_BYTES
from lockstep.rl.model.experts import ExpertStack
from lockstep.rl.model.names import NameTable, Shape, is_mtp
from lockstep.rl.model.projection import LoraModule
from lockstep.rl.model.sharding import Shard, take_shard
from lockstep.rl.protocols import TrainerState

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Snapshot:
    """One rank's masters and Adam states, on the host."""

    masters: Mapping[str, Tensor]
    adam_states: Sequence[Mapping[Tensor, Mapping[str, Tensor]]]  # for each Adam, by master
    num_updates: int
    num_mtp_updates: int


class AdapterState:
    def __init__(self, projections: Sequence[LoraModule], names: NameTable, shapes: Mapping[str, Shape]) -> None:
        """Find the masters and mark them for DDP, which is built afterwards. `shapes` go by serving name."""
        self.shapes = {names.to_megatron(name): shape for name, shape in shapes.items()}
        self.masters: dict[str, torch.nn.Parameter] = {}
        self.shards: dict[str, Shard] = {}
        self.exported_keys: set[str] = set()  # of the masters of which this rank has the first copy
        self.num_updates = 0
        self.num_mtp_updates = 0
        self.device = projections[0].a.device
        for projection in projections:
            is_experts = isinstance(projection, ExpertStack)
            for name, master in projection.masters().items():
                key = names.to_megatron(name)
                self.masters[key] = master
                vars(master).update(allreduce=not is_experts, sum_gradients_across_tp_domain=not is_experts)
                if is_experts and name in projection.shards:
                    self.shards[key] = projection.shards[name]
                if _has_first_copy(is_experts):
                    self.exported_keys.add(key)

    def export_adapter(self, keys: Sequence[str]) -> FlatTensors | None:
        return self._gather(keys, self.masters.__getitem__, torch.bfloat16)

    def export(self, adams: Sequence[Any]) -> TrainerState | None:
        """Return the whole state on rank 0. Every rank must call this."""
        adam_states = {id(master): state for adam in adams for master, state in adam.state.items()}

        def gather_moment(name: str) -> FlatTensors:
            return self._gather_all(lambda key: adam_states[id(self.masters[key])][name])

        masters = self._gather_all(self.masters.__getitem__)
        moments = (gather_moment(MOMENTS[0]), gather_moment(MOMENTS[1])) if self.num_updates else None
        return TrainerState(masters, moments, self.num_updates, self.num_mtp_updates) if dist.get_rank() == 0 else None

    @torch.no_grad()
    def load(self, state: TrainerState, adams: Sequence[Any]) -> None:
        assert state.masters.shapes == self.shapes
        self.num_updates = state.num_updates
        self.num_mtp_updates = state.num_mtp_updates
        for key, shard in self._own_shards(state.masters).items():
            self.masters[key].copy_(shard)

        adam_of: dict[int, Any] = {}
        for adam in adams:
            adam.state.clear()
            for group in adam.param_groups:
                group["step"] = state.num_updates  # where the fused Adam that Megatron prefers, if installed, counts
                adam_of |= {id(master): adam for master in group["params"]}
        # Adam would make its zeros in the first step, which cannot be done again if memory runs out.
        zeros = {key: torch.zeros(()).expand(master.shape) for key, master in self.masters.items()}
        moments = map(self._own_shards, state.moments) if state.moments else [zeros, zeros]
        for name, moment in zip(MOMENTS, moments, strict=True):
            for key, shard in moment.items():
                master = self.masters[key]
                # Each parameter needs its own step counter: Adam increments them all, in place.
                step = torch.tensor(float(state.num_mtp_updates if is_mtp(key) else state.num_updates))
                adam_of[id(master)].state[master] |= {name: torch.empty_like(master).copy_(shard), "step": step}

    def snapshot(self, adams: Sequence[Any]) -> Snapshot:
        adam_states = [{master: _on_host(state) for master, state in adam.state.items()} for adam in adams]
        return Snapshot(_on_host(self.masters), adam_states, self.num_updates, self.num_mtp_updates)

    @torch.no_grad()
    def restore(self, snapshot: Snapshot, adams: Sequence[Any]) -> None:
        """Take back the optimizer steps since the snapshot."""
        for key, master in self.masters.items():
            master.copy_(snapshot.masters[key])
        for adam, states in zip(adams, snapshot.adam_states, strict=True):
            for parameter, state in states.items():
                for name, value in state.items():
                    adam.state[parameter][name].copy_(value)
        self.num_updates = snapshot.num_updates
        self.num_mtp_updates = snapshot.num_mtp_updates

    def _own_shards(self, whole: FlatTensors) -> dict[str, Tensor]:
        tensors = whole.tensors()
        return {key: take_shard(self.shards.get(key), tensors[key]) for key in self.masters}

    def _gather_all(self, read: Callable[[str], Tensor]) -> FlatTensors:
        """Gather every fp32 tensor, a bucket at a time. The result is empty on all ranks but 0."""
        buckets = [self._gather(keys, read, torch.float32) for keys in in_buckets(self.shapes, FP32_BYTES)]
        pieces = [bucket.data for bucket in buckets if bucket]
        return FlatTensors(self.shapes, torch.float32, np.concatenate(pieces or [np.empty(0)]))

    @torch.no_grad()
    def _gather(self, keys: Sequence[str], read: Callable[[str], Tensor], dtype: torch.dtype) -> FlatTensors | None:
        """Gather whole tensors on rank 0. One rank fills in each value, so a sum of the bytes works for any layout."""
        if dist.get_world_size() == 1:
            return FlatTensors.of({key: read(key) for key in keys}, dtype, pinned=dtype == torch.bfloat16)
        shapes = {key: self.shapes[key] for key in keys}
        sizes = [math.prod(shape) for shape in shapes.values()]
        flat = torch.zeros(sum(sizes), dtype=dtype, device=self.device)
        for key, piece in zip(keys, flat.split(sizes), strict=True):
            if key in self.exported_keys:
                own = self.shards[key].spread(read(key)) if key in self.shards else read(key)
                piece.view(shapes[key]).copy_(own)
        as_bytes = flat.view(torch.uint8)
        dist.reduce(as_bytes, 0)
        return FlatTensors(shapes, dtype, as_bytes.cpu().numpy()) if dist.get_rank() == 0 else None


def _on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def _has_first_copy(is_experts: bool) -> bool:
    if is_experts:
        return parallel_state.get_expert_data_parallel_rank() == 0
    return parallel_state.get_data_parallel_rank() == parallel_state.get_tensor_model_parallel_rank() == 0
