"""The sampler's exchanges. Every rank has every row, and each holds some heads, channels, experts and vocabulary."""

import torch
from sglang.srt.distributed import get_tp_group
from torch import Tensor

from lockstep.rl.kernels.records import Routes
from lockstep.rl.model.collectives import Ranks, RunExperts, add_in_order


class SglangRanks(Ranks):
    """Nothing here waits for the device or sizes a tensor by its contents, so it all runs in a CUDA graph."""

    @classmethod
    def current(cls) -> "SglangRanks":
        group = get_tp_group()
        return cls(group.rank_in_group, group.world_size, group.rank_in_group, group.world_size)

    def gather(self, own: Tensor, axis: int) -> Tensor:
        return get_tp_group().all_gather(own, axis) if self.tp_size > 1 else own

    def sum_parts(self, parts: Tensor) -> Tensor:
        return add_in_order(self.gather(parts, 0))

    def route(self, x: Tensor, choices: Tensor, num_experts: int, run: RunExperts) -> Tensor:
        if self.ep_size == 1:
            return super().route(x, choices, num_experts, run)
        routes = Routes.of(choices, num_experts)
        count = num_experts // self.ep_size
        done = run(x, Routes(routes.order, routes.starts[self.ep_rank * count :][: count + 1]))
        is_own = choices.reshape(-1, 1) // count == self.ep_rank
        # One rank has each row, so a sum of the bits as integers delivers them untouched.
        return get_tp_group().all_reduce(done.view(torch.int32).where(is_own, 0)).view(torch.bfloat16)
