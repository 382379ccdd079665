"""The trainer's exchanges. Between blocks each tensor-parallel rank keeps a share of the rows: sequence parallelism."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import mappings
from torch import Tensor

from lockstep.rl.kernels.records import Routes
from lockstep.rl.model.collectives import Ranks, RunExperts, add_in_order


class MegatronRanks(Ranks):
    @classmethod
    def current(cls) -> "MegatronRanks":
        tensor = parallel_state.get_tensor_model_parallel_group()
        expert = parallel_state.get_expert_model_parallel_group()
        return cls(tensor.rank(), tensor.size(), expert.rank(), expert.size())

    def all_rows(self, x: Tensor) -> Tensor:
        return mappings.gather_from_sequence_parallel_region(x) if self.tp_size > 1 else x

    def own_rows(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (self.tp_size, -1))[self.tp_rank]

    def sum_parts(self, parts: Tensor) -> Tensor:
        if self.tp_size > 1:
            sent = parts.unflatten(1, (self.tp_size, -1)).transpose(0, 1).contiguous()
            dist.all_to_all_single(
                parts := torch.empty_like(sent), sent, group=parallel_state.get_tensor_model_parallel_group()
            )
            parts = parts.flatten(0, 1)
        return add_in_order(parts)

    def route(self, x: Tensor, choices: Tensor, num_experts: int, run: RunExperts) -> Tensor:
        """Each pair travels to its expert's rank and back."""
        if self.ep_size == 1:
            return super().route(x, choices, num_experts, run)
        group = parallel_state.get_expert_model_parallel_group()
        routes = Routes.of(choices, num_experts)
        dist.all_to_all_single(arriving := torch.empty_like(leaving := routes.starts.diff()), leaving, group=group)
        sent, received = (counts.view(self.ep_size, -1).sum(1).tolist() for counts in (leaving, arriving))
        pairs = x[:, None].expand(-1, choices.shape[1], -1).flatten(0, 1).index_select(0, routes.order)
        arrived = mappings.all_to_all(group, pairs, received, sent)
        own = torch.arange(num_experts, device=x.device) % (num_experts // self.ep_size)
        experts = own.repeat_interleave(arriving, output_size=len(arrived))
        # One more row, so that a rank that no pair has chosen still takes part in the backward pass.
        padded = torch.cat([arrived, x.new_zeros(1, x.shape[1])])
        experts = torch.cat([experts, own[:1]])
        done = run(padded, Routes.of(experts, num_experts // self.ep_size))[:-1]
        return mappings.all_to_all(group, done, sent, received).index_select(0, routes.order.argsort())
