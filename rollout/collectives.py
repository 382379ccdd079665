"""The sampler's collectives. Every rank has every row, and holds some heads, channels, experts and vocabulary."""

import torch
from sglang.srt.distributed import get_tp_group
from torch import Tensor

from lockstep.rl.kernels.ops import sort_pairs
from lockstep.rl.kernels.records import Routes
from lockstep.rl.model.collectives import Ranks, RunExperts, add_in_order


class SglangRanks(Ranks):
    """Nothing here waits for the device or sizes a tensor by its contents, so it all runs in a CUDA graph."""

    @classmethod
    def current(cls) -> "SglangRanks":
        group = get_tp_group()
        rank = group.rank_in_group
        return cls(tp_rank=rank, tp_size=group.world_size, ep_rank=rank, ep_size=group.world_size)

    def gather(self, local: Tensor, axis: int) -> Tensor:
        """Concatenate all ranks' tensors along an axis."""
        return get_tp_group().all_gather(local, axis) if self.tp_size > 1 else local

    def sum_parts(self, parts: Tensor) -> Tensor:
        return add_in_order(self.gather(parts, axis=0))

    def route(self, x: Tensor, choices: Tensor, num_experts: int, run: RunExperts) -> Tensor:
        """Run the pairs that chose this rank's experts, and get the other pairs' outputs from their ranks."""
        if self.ep_size == 1:
            return super().route(x, choices, num_experts, run)
        routes = sort_pairs(choices, num_experts)
        num_local_experts = num_experts // self.ep_size
        first_expert = self.ep_rank * num_local_experts
        local_starts = routes.starts[first_expert : first_expert + num_local_experts + 1]
        outputs = run(x, Routes(routes.order, local_starts))
        is_local = choices.reshape(-1, 1) // num_local_experts == self.ep_rank
        # One rank has each row, so a sum of the bits as integers delivers them untouched.
        local_bits = outputs.view(torch.int32).where(is_local, 0)
        return get_tp_group().all_reduce(local_bits).view(torch.bfloat16)
