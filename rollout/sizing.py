"""Fits one rank's caches and passes into a room. The driver can import this without importing SGLang."""

import math
from dataclasses import dataclass, replace

from lockstep.rl.config import RolloutConfig
from lockstep.rl.errors import UserError
from lockstep.rl.memory.plans import SamplerPlan
from lockstep.rl.memory.units import BF16_BYTES, FP32_BYTES, MIB
from lockstep.rl.model.activations import expansion_bytes, forward_bytes
from lockstep.rl.model.geometry import Geometry
from lockstep.rollout.draw import ROWS_PER_SORT

CONTEXT_MARGIN = 8  # SGLang shortens requests that come within a few tokens of its limits
# SGLang is given a full batch and another to follow it. A prompt prefilled long before its turn would be evicted.
ADMITTED_BATCHES = 2
MAX_TURN_STATES = 4  # for each running request: a step may have more episodes than are decoded together
MIN_PREFILL_CHUNK = 512
MAX_PREFILL_SHARE = 0.2  # of the room
FRAGMENTATION = 1.2
PAGE_BYTES = 2 * MIB  # each cache tensor takes whole pages
SORT_BYTES = 56  # for each logit that top-p or top-k sorts
ATTENTION_SEGMENT = 512  # a decode step's attention keeps a partial result for each so many keys


def slots_of_a_request(config: RolloutConfig, context: int) -> int:
    """The most key-value slots that one request can need."""
    # For a speculative step SGLang reserves two steps' slots, since the last may not have finished.
    draft_slots = 2 * (config.speculate + 1) if config.speculate else 0
    return context + CONTEXT_MARGIN + draft_slots


@dataclass(frozen=True)
class SamplerSizing:
    geometry: Geometry  # of one rank's shard
    config: RolloutConfig
    context: int  # the longest prompt and response together
    group_size: int = 4  # how many requests share a prompt
    is_multi_turn: bool = True
    usual_length: int | None = None  # of a prompt and response together, if that is far below the longest
    num_episodes: int = 0  # that are under way together, each of which keeps its keys and a state between its turns

    def __post_init__(self) -> None:
        if self.config.cache_tokens is not None and self.config.cache_tokens < self.max_slots:
            raise UserError(
                f"--rollout.cache-tokens must be at least {self.max_slots}, to hold the longest prompt and response."
            )

    @property
    def max_slots(self) -> int:
        return slots_of_a_request(self.config, self.context)

    def largest(self) -> SamplerPlan:
        """The plan for a full batch at full length, and for the episodes that wait beside it."""
        max_batch = self.config.max_batch
        plan = self._plan(max_batch, self._most_tokens(max_batch), self.config.prefill_chunk)
        return replace(plan, num_turn_states=max(MAX_TURN_STATES * plan.num_turn_states, self.num_episodes))

    def smallest(self) -> SamplerPlan:
        return self._plan(1, self.max_slots, min(self.config.prefill_chunk, MIN_PREFILL_CHUNK))

    def fit(self, room: float) -> SamplerPlan:
        """The best plan whose `num_bytes` fit the room, or else the smallest."""
        largest = self.largest()
        smallest = self.smallest()
        if self.num_bytes(largest) <= room:
            return largest
        chunk = self.config.prefill_chunk
        prefill_room = MAX_PREFILL_SHARE * room
        while chunk > smallest.prefill_chunk and (
            self._prefill_bytes(chunk) > prefill_room or self.num_bytes(replace(smallest, prefill_chunk=chunk)) > room
        ):
            chunk = max(chunk // 2, smallest.prefill_chunk)

        # Few requests reach full length, and SGLang retracts some if too many do, so plan for half of it.
        usual_slots = min(self.max_slots / 2, self.usual_length or math.inf)
        for max_batch in range(self.config.max_batch, 0, -1):
            plan = self._plan(max_batch, max(self.max_slots, int(max_batch * usual_slots)), chunk)
            if self.num_bytes(plan) <= room:
                return self._filling(plan, room)
        return smallest

    def shrunk(self, plan: SamplerPlan) -> SamplerPlan | None:
        """The plan to try after memory ran out, or None if this one was the smallest."""
        smallest = self.smallest()
        max_batch = max(1, plan.max_batch // 2)
        smaller = replace(
            plan,
            max_batch=max_batch,
            num_tokens=max(plan.num_tokens // 2, self.max_slots),
            prefill_chunk=max(plan.prefill_chunk // 2, smallest.prefill_chunk),
            num_prompt_states=math.ceil(plan.num_prompt_states / 2),
            num_turn_states=math.ceil(plan.num_turn_states / 2),
        )
        return None if smaller == plan else smaller

    def num_bytes(self, plan: SamplerPlan) -> int:
        """What a rank needs in its turn: its caches, and the largest pass outside a CUDA graph."""
        vocab_size = self.geometry.vocab_size
        logits_bytes = 2 * FP32_BYTES * plan.max_batch * vocab_size  # the scheduler holds two passes' results
        sort_bytes = SORT_BYTES * ROWS_PER_SORT * vocab_size + self._step_bytes(plan.max_batch)
        return self.cache_bytes(plan) + logits_bytes + max(self._prefill_bytes(plan.prefill_chunk), sort_bytes)

    def cache_bytes(self, plan: SamplerPlan) -> int:
        num_states = 1 + plan.max_batch + plan.num_prompt_states + plan.num_turn_states  # one is for padding
        num_tensors = 2 * self.geometry.num_attention_layers + 9
        return num_states * self._state_bytes() + plan.num_tokens * self._token_bytes() + num_tensors * PAGE_BYTES

    def resident_bytes(self) -> int:
        """What the CUDA graphs and the page tables hold, also in the trainer's turn."""
        max_batch = self.config.max_batch
        page_table_bytes = 4 * FP32_BYTES * max_batch * self.max_slots
        return 2 * self._step_bytes(max_batch) + page_table_bytes

    def _filling(self, plan: SamplerPlan, room: float) -> SamplerPlan:
        """Spend the rest of the room: first on the states of waiting episodes, whose keys are useless without one."""
        num_affordable = plan.num_turn_states + int(room - self.num_bytes(plan)) // max(1, self._state_bytes())
        plan = replace(plan, num_turn_states=max(plan.num_turn_states, min(self.num_episodes, num_affordable)))
        more_tokens = int(room - self.num_bytes(plan)) // self._token_bytes()
        num_tokens = min(plan.num_tokens + more_tokens, self._most_tokens(plan.max_batch))
        return replace(plan, num_tokens=self.config.cache_tokens or num_tokens)

    def _most_tokens(self, max_batch: int) -> int:
        return max(max_batch, self.num_episodes) * self.max_slots

    def _plan(self, max_batch: int, num_tokens: int, prefill_chunk: int) -> SamplerPlan:
        return SamplerPlan(
            context=self.context,
            max_batch=max_batch,
            num_tokens=self.config.cache_tokens or num_tokens,
            prefill_chunk=prefill_chunk,
            num_prompt_states=1 + math.ceil(ADMITTED_BATCHES * max_batch / max(2, self.group_size)),
            num_turn_states=max_batch if self.is_multi_turn else 0,
        )

    def _prefill_bytes(self, chunk: int) -> int:
        return int(FRAGMENTATION * (chunk * forward_bytes(self.geometry) + expansion_bytes(self.geometry)))

    def _step_bytes(self, max_batch: int) -> int:
        """The activations of one decode step."""
        geometry = self.geometry
        heads = geometry.heads
        num_segments = math.ceil(self.max_slots / ATTENTION_SEGMENT)
        row_bytes = 2 * FP32_BYTES * geometry.vocab_size + forward_bytes(geometry)
        row_bytes += FP32_BYTES * heads.num_query_heads * num_segments * heads.dim
        if self.config.speculate and geometry.delta:  # what advances the states once the drafts are verified
            row_bytes += self._num_delta_layers * 2 * BF16_BYTES * geometry.delta.conv_channels
        return max_batch * (1 + self.config.speculate) * row_bytes

    def _token_bytes(self) -> int:
        geometry = self.geometry
        key_value_bytes = 2 * geometry.heads.num_groups * geometry.heads.dim * BF16_BYTES
        total = geometry.num_attention_layers * key_value_bytes
        if self.config.speculate:  # the MTP head's key and value, and the hidden state that it starts from
            total += key_value_bytes + geometry.hidden_size * BF16_BYTES
        return total

    def _state_bytes(self) -> int:
        delta = self.geometry.delta
        if delta is None:
            return 0
        recurrent_bytes = delta.value_width * delta.key_dim * FP32_BYTES
        convolution_bytes = delta.conv_channels * (delta.conv_width - 1) * BF16_BYTES
        return self._num_delta_layers * (recurrent_bytes + convolution_bytes)

    @property
    def _num_delta_layers(self) -> int:
        return self.geometry.num_layers - self.geometry.num_attention_layers
