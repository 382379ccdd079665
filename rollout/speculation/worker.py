"""Our speculation as an algorithm of SGLang's, whose scheduler reserves the slots and takes the accepted tokens."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import ScheduleBatch, set_mamba_track_indices_from_reqs
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.spec_info import SpecInput, SpecInputType, SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo, get_spec
from torch import Tensor

from lockstep.rollout.server_args import SPECULATION, graph_sizes
from lockstep.rollout.speculation.graphs import Graphs
from lockstep.rollout.speculation.step import Requests, Speculator


class _Algorithm(CustomSpecAlgo):
    """The scheduler asks for these, and SGLang's base class for plugins lacks them."""

    create_future_map = SpeculativeAlgorithm.create_future_map
    need_topk = SpeculativeAlgorithm.need_topk
    carries_draft_hidden_states = SpeculativeAlgorithm.carries_draft_hidden_states


def register() -> None:
    if get_spec(SPECULATION) is None:
        SpeculativeAlgorithm.register(SPECULATION, supports_overlap=True, spec_class=_Algorithm)(lambda _: SpecWorker)


class _LastTokens(SpecInput):
    """All that one step hands the next. The scheduler keeps the tokens by request, and fills them in again."""

    topk_p = topk_index = hidden_states = None
    future_indices: Tensor

    def __init__(self, tokens: Tensor) -> None:
        super().__init__(SpecInputType.EAGLE_DRAFT)
        self.bonus_tokens = tokens

    def filter_batch(self, new_indices: Tensor, **_: Any) -> None:
        self.future_indices = self.future_indices[new_indices]

    def merge_batch(self, other: "_LastTokens") -> None:
        self.future_indices = torch.cat([self.future_indices, other.future_indices])


class SpecWorker(BaseSpecWorker):
    spec_v2_attn_backends = ()  # so the scheduler need not wait for a step's lengths before it launches the next

    def __init__(self, server_args: Any, target_worker: Any, **_: Any) -> None:
        super().__init__()
        self._target_worker = target_worker
        self._draft_worker = None
        self.model_runner = target_worker.model_runner
        self.width = server_args.speculative_num_draft_tokens
        self.snapshot_interval = server_args.mamba_track_interval

    @torch.no_grad()
    def init_cuda_graphs(self) -> None:
        model = self.model_runner.model
        pools = self.model_runner.attn_backend.pools
        like = pools[model.geometry.attention_interval - 1]
        parts = model.decoder, model.mtp, model.logits, pools, like
        self.speculator = model.speculator = Speculator(*parts, self.width - 1, self.snapshot_interval)
        table = self.req_to_token_pool.req_to_token
        zero, one = table.new_zeros(1), table.new_ones(1)  # slot 0 is nobody's
        padding = Requests(
            *(zero.long(), one.long(), torch.zeros_like(table[:1]), zero, zero),
            *(one.float(), zero.long(), one, one.float()),
        )
        sizes = graph_sizes(self.model_runner.max_running_requests)
        self.graphs = Graphs(lambda inputs: self.speculator.step(Requests(*inputs)), padding, sizes)

    def update_weights_from_tensor(self, request: Any) -> tuple[bool, str]:
        """The head is a part of the served model, so both adapters arrive in one update or neither does."""
        return self.target_worker.update_weights_from_tensor(request)

    @torch.no_grad()
    def forward_batch_generation(self, batch: ScheduleBatch, on_publish: Callable[[Tensor], None]) -> Any:
        if not batch.forward_mode.is_decode():
            result = self.target_worker.forward_batch_generation(batch)
            on_publish(batch.seq_lens)
            result.next_draft_input = _LastTokens(result.next_token_ids)
            return result

        requests = self._requests(batch)
        info = batch.sampling_info
        # Sorting the vocabulary would tie up gigabytes in every graph, for the sake of evaluation alone.
        is_narrowed = not info.is_all_greedy and (info.need_top_k_sampling or info.need_top_p_sampling)
        tokens, logprobs, counts = self.speculator.step(requests, True) if is_narrowed else self.graphs(requests)
        on_publish(batch.seq_lens + counts)
        return GenerationBatchResult(
            logits_output=LogitsProcessorOutput(next_token_logits=None, next_token_logprobs=logprobs),
            next_token_ids=tokens.flatten(),
            accept_lens=counts,
            next_draft_input=_LastTokens(tokens.gather(1, counts[:, None] - 1)[:, 0]),
            speculative_num_draft_tokens=self.width,
        )

    def _requests(self, batch: ScheduleBatch) -> Requests:
        info = batch.sampling_info
        pool = self.req_to_token_pool
        own = batch.req_pool_indices
        set_mamba_track_indices_from_reqs(batch)
        return Requests(
            *(batch.spec_info.bonus_tokens, batch.seq_lens, pool.req_to_token[own]),
            *(pool.get_mamba_indices(own).int(), batch.mamba_track_indices.int()),
            *(info.temperatures[:, 0], info.sampling_seed, info.top_ks, info.top_ps),
        )
