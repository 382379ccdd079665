"""The prefix cache of a model with recurrent layers.

SGLang's own keeps five recurrent states for each running request. This one leaves a request its one state, keeps the
keys and values in SGLang's plain radix tree, and copies out a state only where another request will start from it:
after a prompt that several share, where prompts part after a common start, and after a turn of an episode.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams, MatchResult
from sglang.srt.mem_cache.radix_cache import RadixCache
from torch import Tensor

from lockstep.rl.memory.plans import SamplerPlan
from lockstep.rollout.caches import CacheMemory
from lockstep.rollout.patches.batch_reader import SNAPSHOT_SLOT, BatchReader

SHARED_PROMPT = "prompt-"  # begins the id of a request whose only purpose is to put its prompt in the cache
MIN_BRANCH_GAIN = 32  # the tokens that a state where prompts part must spare
TOKEN_BYTES = array("q").itemsize


class SavedStates:
    """Copies of requests' states, by the bytes of the tokens before them. The least recently used makes room."""

    def __init__(self, pools: Sequence[Tensor], capacity: int, memory: CacheMemory) -> None:
        """Each of SGLang's `pools` is [layers, slots, ...]."""
        self.pools = pools
        self.capacity = capacity
        self.copies = [memory.zeros((capacity, len(pool), 1, *pool.shape[2:]), pool.dtype) for pool in pools]
        self.indices: OrderedDict[bytes, int] = OrderedDict()  # of the copies

    def save(self, prefix: bytes, slot: Tensor) -> None:
        if prefix not in self.indices:
            unused = set(range(self.capacity)) - set(self.indices.values())
            self.indices[prefix] = min(unused) if unused else self.indices.popitem(last=False)[1]
            for pool, copies in zip(self.pools, self.copies, strict=True):
                torch.index_select(pool, 1, slot.view(1), out=copies[self.indices[prefix]])
        self.indices.move_to_end(prefix)

    def restore(self, prefix: bytes, slot: Tensor) -> None:
        for pool, copies in zip(self.pools, self.copies, strict=True):
            pool.index_copy_(1, slot.view(1), copies[self.indices[prefix]])
        self.indices.move_to_end(prefix)

    def longest_prefix(self, tokens: bytes) -> bytes:
        return max(filter(tokens.startswith, self.indices), key=len, default=b"")


class PrefixCache(RadixCache):
    """Every copy of a state is queued on the stream of the passes, so it falls between two of them."""

    def __init__(self, params: Any, plan: SamplerPlan, memory: CacheMemory, speculates: bool) -> None:
        cache = params.req_to_token_pool.mamba_pool.mamba_cache
        self.pools = [*cache.conv, cache.temporal]
        self.prompts = SavedStates(self.pools, plan.num_prompt_states, memory)
        self.turns = SavedStates(self.pools, plan.num_turn_states, memory)
        # A speculative step may run past a response's end, so a turn's state is then that after its prompt.
        self.saves_turns_at_prompts = plan.num_turn_states > 0 and speculates
        self.saves_turns_at_ends = plan.num_turn_states > 0 and not speculates
        self.streams = torch.get_device_module(cache.temporal.device)
        self.pass_stream = self.streams.current_stream()
        self.starting: dict[str, bytes] = {}  # the prefix that each request was matched with, until its first pass
        self.branching: dict[str, bytes] = {}  # the longer prefix, without a state, at which it parts from another
        super().__init__(params)

    def reset(self) -> None:
        super().reset()
        self.prompts.indices.clear()
        self.turns.indices.clear()
        self.starting.clear()
        self.branching.clear()

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        """Match keys and values. A request that is about to start gets only as many as have a state after them."""
        match = super().match_prefix(params)
        if params.req is None:
            return match
        matched = params.key.token_ids[: len(match.device_indices)].tobytes()
        prefix = max(self.prompts.longest_prefix(matched), self.turns.longest_prefix(matched), key=len)
        self.starting[params.req.rid] = prefix
        if match.last_device_node.children and len(matched) - len(prefix) >= MIN_BRANCH_GAIN * TOKEN_BYTES:
            self.branching[params.req.rid] = matched
        return super().match_prefix(replace(params, key=params.key[: len(prefix) // TOKEN_BYTES]))

    def run_prefill(self, batch: ScheduleBatch, reader: BatchReader, forward: Callable[[], Any]) -> Any:
        """Give new requests their states, run the pass, and save the states after the prompts that it has finished."""
        self.pass_stream = self.streams.current_stream()
        for request in batch.reqs:
            if request.rid in self.starting:
                self._start(request, self.starting.pop(request.rid))
        batch.mamba_clear_indices = None  # SGLang would zero the states that were just restored
        branch = self._ask_for_a_snapshot(batch, reader)
        result = forward()
        if branch:
            self.prompts.save(branch, batch.req_pool_indices.new_full((), SNAPSHOT_SLOT))
        for request in batch.reqs:
            if request.extend_range.end != len(request.origin_input_ids):
                continue
            if request.rid.startswith(SHARED_PROMPT):
                self.prompts.save(request.origin_input_ids.tobytes(), request.mamba_pool_idx)
            elif self.saves_turns_at_prompts:
                self.turns.save(request.origin_input_ids.tobytes(), request.mamba_pool_idx)
        return result

    def cache_finished_req(self, req: Req, is_insert: bool = True, *, kv_len_to_handle: int) -> None:
        """Save the state after a turn. It has seen the last token too if the overlap scheduler is one step ahead."""
        tokens = req.origin_input_ids + req.output_ids
        is_turn = is_insert and not req.rid.startswith(SHARED_PROMPT)
        if is_turn and self.saves_turns_at_ends and kv_len_to_handle <= len(tokens):
            with self.streams.stream(self.pass_stream):
                self.turns.save(tokens[:kv_len_to_handle].tobytes(), req.mamba_pool_idx)
            req.mamba_pool_idx.record_stream(self.pass_stream)
        super().cache_finished_req(req, is_insert, kv_len_to_handle=kv_len_to_handle)

    def _ask_for_a_snapshot(self, batch: ScheduleBatch, reader: BatchReader) -> bytes | None:
        """Have the pass leave the state at the first new branch that it crosses, and return the prefix before that."""
        reader.snapshot = None
        chosen = None
        for index, request in enumerate(batch.reqs):
            length = len(self.branching.get(request.rid, b"")) // TOKEN_BYTES
            if not 0 < length <= request.extend_range.end:
                continue
            branch = self.branching.pop(request.rid)
            num_rows = length - len(request.prefix_indices)
            if chosen is None and num_rows > 0 and branch not in self.prompts.indices:
                reader.snapshot = (index, num_rows)
                chosen = branch
        return chosen

    def _start(self, request: Req, prefix: bytes) -> None:
        assert len(prefix) == TOKEN_BYTES * len(request.prefix_indices)
        slot = request.mamba_pool_idx
        if not prefix:
            for pool in self.pools:
                pool.index_fill_(1, slot.view(1), 0)
        elif prefix in self.prompts.indices:
            self.prompts.restore(prefix, slot)
        else:
            self.turns.restore(prefix, slot)
            self.turns.indices.move_to_end(prefix, last=False)  # its episode has gone on
