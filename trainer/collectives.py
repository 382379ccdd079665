"""The trainer's collectives. Between blocks a tensor-parallel rank keeps a shard of the rows: sequence parallelism."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import mappings
from torch import Tensor

from lockstep.rl.kernels.ops import sort_pairs
from lockstep.rl.model.collectives import Ranks, RunExperts, add_in_order


class MegatronRanks(Ranks):
    @classmethod
    def current(cls) -> "MegatronRanks":
        tp_group = parallel_state.get_tensor_model_parallel_group()
        ep_group = parallel_state.get_expert_model_parallel_group()
        return cls(tp_rank=tp_group.rank(), tp_size=tp_group.size(), ep_rank=ep_group.rank(), ep_size=ep_group.size())

    def gather_rows(self, x: Tensor) -> Tensor:
        return mappings.gather_from_sequence_parallel_region(x) if self.tp_size > 1 else x

    def local_rows(self, x: Tensor) -> Tensor:
        """The rows of a whole batch that this rank keeps."""
        return x.unflatten(0, (self.tp_size, -1))[self.tp_rank]

    def sum_parts(self, parts: Tensor) -> Tensor:
        if self.tp_size == 1:
            return add_in_order(parts)
        # Each rank receives every rank's parts of the rows that it keeps.
        sent = parts.unflatten(1, (self.tp_size, -1)).transpose(0, 1).contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=parallel_state.get_tensor_model_parallel_group())
        return add_in_order(received.flatten(0, 1))

    def route(self, x: Tensor, choices: Tensor, num_experts: int, run: RunExperts) -> Tensor:
        """Send each (row, expert) pair to the expert's rank, run it there, and bring the output back."""
        if self.ep_size == 1:
            return super().route(x, choices, num_experts, run)
        group = parallel_state.get_expert_model_parallel_group()
        num_local_experts = num_experts // self.ep_size
        top_k = choices.shape[1]
        routes = sort_pairs(choices, num_experts)

        # The ranks first tell each other how many pairs they have for each expert.
        sent_per_expert = routes.starts.diff()
        received_per_expert = torch.empty_like(sent_per_expert)
        dist.all_to_all_single(received_per_expert, sent_per_expert, group=group)
        sent_per_rank = sent_per_expert.view(self.ep_size, -1).sum(1).tolist()
        received_per_rank = received_per_expert.view(self.ep_size, -1).sum(1).tolist()

        sent = x[:, None].expand(-1, top_k, -1).flatten(0, 1).index_select(0, routes.order)
        received = mappings.all_to_all(group, sent, received_per_rank, sent_per_rank)
        local_ids = torch.arange(num_experts, device=x.device) % num_local_experts
        local_choices = local_ids.repeat_interleave(received_per_expert, output_size=len(received))

        # One more row, so that a rank that no pair has chosen still takes part in the backward pass.
        padded_rows = torch.cat([received, x.new_zeros(1, x.shape[1])])
        padded_choices = torch.cat([local_choices, local_ids[:1]])
        outputs = run(padded_rows, sort_pairs(padded_choices, num_local_experts))[:-1]
        returned = mappings.all_to_all(group, outputs, sent_per_rank, received_per_rank)
        return returned.index_select(0, routes.order.argsort())
