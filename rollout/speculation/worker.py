"""Our speculation as an algorithm of SGLang's, whose scheduler reserves the slots and takes the accepted tokens."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.spec_info import SpecInput, SpecInputType, SpeculativeAlgorithm
from sglang.srt.speculative.spec_registry import CustomSpecAlgo, get_spec
from torch import Tensor

from lockstep.rollout.server_args import SPECULATION, graph_sizes
from lockstep.rollout.speculation.graphs import Graphs
from lockstep.rollout.speculation.step import Requests, Speculator, Verified


class _Algorithm(CustomSpecAlgo):
    """Adds the methods that the scheduler calls and that SGLang's base class for plugins lacks."""

    create_future_map = SpeculativeAlgorithm.create_future_map
    need_topk = SpeculativeAlgorithm.need_topk
    carries_draft_hidden_states = SpeculativeAlgorithm.carries_draft_hidden_states


def register() -> None:
    """Make the algorithm known to SGLang in this process."""
    if get_spec(SPECULATION) is None:
        register_worker = SpeculativeAlgorithm.register(SPECULATION, supports_overlap=True, spec_class=_Algorithm)
        register_worker(lambda server_args: SpecWorker)


class _LastTokens(SpecInput):
    """Each request's last token, which is all that one step hands the next.

    The scheduler keeps the tokens by request, and fills them in again.
    """

    topk_p = None
    topk_index = None
    hidden_states = None
    future_indices: Tensor

    def __init__(self, tokens: Tensor) -> None:
        super().__init__(SpecInputType.EAGLE_DRAFT)
        self.bonus_tokens = tokens

    def filter_batch(self, new_indices: Tensor, **_: Any) -> None:
        self.future_indices = self.future_indices[new_indices]

    def merge_batch(self, other: "_LastTokens") -> None:
        self.future_indices = torch.cat([self.future_indices, other.future_indices])


class SpecWorker(BaseSpecWorker):
    """Runs the scheduler's batches: a prefill as usual, and a decode step as a speculative step."""

    spec_v2_attn_backends = ()  # so the scheduler need not wait for a step's lengths before it launches the next

    def __init__(self, server_args: Any, target_worker: Any, **_: Any) -> None:
        super().__init__()
        self._target_worker = target_worker
        self._draft_worker = None
        self.model_runner = target_worker.model_runner
        self.chain_length = server_args.speculative_num_draft_tokens

    @torch.no_grad()
    def init_cuda_graphs(self) -> None:
        model = self.model_runner.model
        pools = self.model_runner.attn_backend.pools
        first_attention_layer = model.geometry.attention_interval - 1
        self.speculator = Speculator(
            decoder=model.decoder,
            head=model.mtp,
            logits=model.logits,
            pools=pools,
            attention_pools=pools[first_attention_layer],
            num_drafts=self.chain_length - 1,
            zeros=model.caches.zeros,
            offsets=self.model_runner.attn_backend.decode_offsets,
        )
        model.speculator = self.speculator
        sizes = graph_sizes(self.model_runner.max_running_requests)
        self.graphs = Graphs(lambda inputs: self.speculator.step(Requests(*inputs)), self._padding_request(), sizes)

    def update_weights_from_tensor(self, request: Any) -> tuple[bool, str]:
        """Load an adapter. The head is a part of the served model, so its adapter arrives in the same update."""
        return self.target_worker.update_weights_from_tensor(request)

    @torch.no_grad()
    def forward_batch_generation(self, batch: ScheduleBatch, on_publish: Callable[[Tensor], None]) -> Any:
        if not batch.forward_mode.is_decode():
            result = self.target_worker.forward_batch_generation(batch)
            on_publish(batch.seq_lens)
            result.next_draft_input = _LastTokens(result.next_token_ids)
            return result

        requests = self._requests(batch)
        self.model_runner.attn_backend.decode_offsets.gather(batch.req_pool_indices)
        info = batch.sampling_info
        # Sorting the vocabulary would tie up gigabytes in every graph, for the sake of evaluation alone.
        is_narrowed = not info.is_all_greedy and (info.need_top_k_sampling or info.need_top_p_sampling)
        outputs = self.speculator.step(requests, is_narrowed=True) if is_narrowed else self.graphs(requests)
        verified = Verified(*outputs)
        on_publish(batch.seq_lens + verified.num_accepted)
        last_tokens = verified.tokens.gather(1, verified.num_accepted[:, None] - 1)[:, 0]
        return GenerationBatchResult(
            logits_output=LogitsProcessorOutput(next_token_logits=None, next_token_logprobs=verified.logprobs),
            next_token_ids=verified.tokens.flatten(),
            accept_lens=verified.num_accepted,
            next_draft_input=_LastTokens(last_tokens),
            speculative_num_draft_tokens=self.chain_length,
        )

    def _requests(self, batch: ScheduleBatch) -> Requests:
        info = batch.sampling_info
        pool = self.req_to_token_pool
        return Requests(
            tokens=batch.spec_info.bonus_tokens,
            lengths=batch.seq_lens,
            pages=pool.req_to_token[batch.req_pool_indices],
            states=pool.get_mamba_indices(batch.req_pool_indices).int(),
            temperatures=info.temperatures[:, 0],
            seeds=info.sampling_seed,
            top_ks=info.top_ks,
            top_ps=info.top_ps,
        )

    def _padding_request(self) -> Requests:
        """Make a request that uses only slot 0 of each cache, which belongs to no real request."""
        page_table = self.req_to_token_pool.req_to_token
        zero = page_table.new_zeros(1)
        one = page_table.new_ones(1)
        return Requests(
            tokens=zero.long(),
            lengths=one.long(),
            pages=torch.zeros_like(page_table[:1]),
            states=zero,
            temperatures=one.float(),
            seeds=zero.long(),
            top_ks=one,
            top_ps=one.float(),
        )
