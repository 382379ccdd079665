"""Decides which episodes of several turns go on, when a replica's cache cannot hold them all.

If they all took turns, each would push out the one that comes next, and every turn would be prefilled from its start.
So the oldest episodes that fit are resident, and the others wait until some have ended. No sample depends on this.
"""

import asyncio
import math
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import xxhash

from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.memory.plans import SamplerPlan
from lockstep.rl.protocols import Completion, Request

BLOCK_TOKENS = 128  # a prefix that episodes share counts once, in whole blocks
GROWTH = 1 / 3  # the room that residents keep to grow by. With less, their next turns would push a new one out.
FLOPS = {"cuda": 400e12, "cpu": 100e9}  # of a fast device, so that no claim is kept for longer than it is worth


@dataclass(frozen=True)
class PrefixCosts:
    """What it takes to compute an episode's prefix again, and to keep it."""

    prefill_rate: float  # the most tokens that a replica prefills in a second
    needs_state: bool  # a recurrent model's keys are useless without a saved state

    @classmethod
    def of(cls, model: Checkpoint, device: str, num_ranks: int) -> Self:
        return cls(num_ranks * FLOPS[device] / model.token_operations(), needs_state=model.geometry.delta is not None)


@dataclass(frozen=True)
class _Usage:
    """The cached tokens of some requests."""

    blocks: frozenset[int] = frozenset()
    num_other_tokens: int = 0  # the rest of the prompts, and the replies

    @classmethod
    def of(cls, prompt: np.ndarray) -> Self:
        """Name each whole block by a hash of all tokens up to its end."""
        prefix = xxhash.xxh3_64()
        blocks = []
        for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS):
            prefix.update(prompt[end - BLOCK_TOKENS : end].tobytes())
            blocks.append(prefix.intdigest())
        return cls(frozenset(blocks), len(prompt) % BLOCK_TOKENS)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        blocks = frozenset[int]().union(*(part.blocks for part in parts))
        return cls(blocks, sum(part.num_other_tokens for part in parts))

    @property
    def num_tokens(self) -> int:
        return BLOCK_TOKENS * len(self.blocks) + self.num_other_tokens


class _Load:
    """The total usage of some episodes. A change takes the time of one usage, however many it holds."""

    def __init__(self) -> None:
        self._num_users: Counter[int] = Counter()  # by block
        self._num_other_tokens = 0

    def add(self, usage: _Usage) -> None:
        self._num_users.update(usage.blocks)
        self._num_other_tokens += usage.num_other_tokens

    def remove(self, usage: _Usage) -> None:
        for block in usage.blocks:
            self._num_users[block] -= 1
            if not self._num_users[block]:
                del self._num_users[block]
        self._num_other_tokens -= usage.num_other_tokens

    @property
    def num_tokens(self) -> int:
        return BLOCK_TOKENS * len(self._num_users) + self._num_other_tokens

    def num_tokens_with(self, usage: _Usage) -> int:
        num_new_blocks = sum(block not in self._num_users for block in usage.blocks)
        return self.num_tokens + BLOCK_TOKENS * num_new_blocks + usage.num_other_tokens


@dataclass(eq=False)
class _Claim:
    """The part of the cache that an episode needs: for its open requests, and those that have ended since its last."""

    usage: _Usage = _Usage()
    open_requests: list[_Usage] = field(default_factory=list)
    is_resident: asyncio.Event = field(default_factory=asyncio.Event)
    expiry: asyncio.TimerHandle | None = None  # between two turns


class Residency:
    """Admits the turns of one replica's episodes. `plan()` shrinks if the replica runs out of memory."""

    def __init__(self, plan: Callable[[], SamplerPlan], costs: PrefixCosts) -> None:
        self._plan = plan
        self._costs = costs
        # The claims by episode, the oldest first. Every resident is older than all that wait.
        self._residents: OrderedDict[int, _Claim] = OrderedDict()
        self._waiting: OrderedDict[int, _Claim] = OrderedDict()
        self._resident_load = _Load()
        self._whole_load = _Load()
        self._due: dict[int, float] = {}  # by when each episode that pauses should be back

    async def take_turn(self, request: Request, sample: Callable[[], Awaitable[Completion]]) -> Completion:
        """Wait until the request's episode is resident, or for its `max_wait`, and then sample.

        The oldest episode always goes on, so the deadlines of the sampler and of the pauses bound every wait.
        """
        episode = request.episode
        assert episode is not None
        is_late = asyncio.get_running_loop().time() > self._due.pop(episode, math.inf)
        claim = self._claim_of(episode) or self._waiting.setdefault(episode, _Claim())
        if claim.expiry:
            claim.expiry.cancel()
        prompt = _Usage.of(request.prompt_tokens)
        claim.open_requests.append(prompt)
        try:
            self._resize(episode, claim, _Usage.joined(claim.open_requests))
            self._admit()
            with suppress(TimeoutError):
                await asyncio.wait_for(claim.is_resident.wait(), request.max_wait)
            completion = await sample()
            reply = _Usage(num_other_tokens=len(completion.tokens))
            self._resize(episode, claim, _Usage.joined([claim.usage, reply]))
            return completion
        finally:
            claim.open_requests.remove(prompt)
            if not claim.open_requests and self._claim_of(episode) is claim:
                self._pause(episode, claim, is_late)

    def end(self, episode: int) -> None:
        self._due.pop(episode, None)
        self._drop(episode)

    def _claim_of(self, episode: int) -> _Claim | None:
        return self._residents.get(episode) or self._waiting.get(episode)

    def _resize(self, episode: int, claim: _Claim, usage: _Usage) -> None:
        if self._claim_of(episode) is not claim:  # the episode has ended
            return
        loads = [self._whole_load, self._resident_load] if episode in self._residents else [self._whole_load]
        for load in loads:
            load.remove(claim.usage)
            load.add(usage)
        claim.usage = usage

    def _pause(self, episode: int, claim: _Claim, was_late: bool) -> None:
        """Keep an episode's claim between its turns, for as long as that costs less than to prefill it again.

        That is the time in which a cache full of such episodes is prefilled. One whose last pause was longer is
        expected to be late again.
        """
        loop = asyncio.get_running_loop()
        num_tokens = min(self._plan().num_tokens, self._max_residents() * claim.usage.num_tokens)
        self._due[episode] = loop.time() + num_tokens / self._costs.prefill_rate
        if was_late:
            self._drop(episode)
        else:
            claim.expiry = loop.call_at(self._due[episode], self._drop, episode)

    def _drop(self, episode: int) -> None:
        if claim := self._claim_of(episode):
            self._resize(episode, claim, _Usage())
            self._residents.pop(episode, None)
            self._waiting.pop(episode, None)
            claim.is_resident.set()  # no request of an episode that has ended goes on waiting
            if claim.expiry:
                claim.expiry.cancel()
            self._admit()

    def _admit(self) -> None:
        """Let the oldest episodes go on: as many as fit, and at least one."""
        room = self._plan().num_tokens
        max_residents = self._max_residents()
        while len(self._residents) > 1 and (
            self._resident_load.num_tokens > room or len(self._residents) > max_residents
        ):
            self._evict_youngest()

        is_crowded = self._whole_load.num_tokens > room or len(self._residents) + len(self._waiting) > max_residents
        while self._waiting and len(self._residents) < max_residents:
            oldest = next(iter(self._waiting.values()))
            spare = GROWTH * self._resident_load.num_tokens if is_crowded else 0
            if self._residents and self._resident_load.num_tokens_with(oldest.usage) + spare > room:
                break
            self._admit_oldest()

    def _evict_youngest(self) -> None:
        episode, claim = self._residents.popitem()
        self._resident_load.remove(claim.usage)
        self._waiting[episode] = claim
        self._waiting.move_to_end(episode, last=False)
        claim.is_resident.clear()

    def _admit_oldest(self) -> None:
        episode, claim = self._waiting.popitem(last=False)
        self._resident_load.add(claim.usage)
        self._residents[episode] = claim
        claim.is_resident.set()

    def _max_residents(self) -> int:
        plan = self._plan()
        return max(1, plan.num_turn_states) if self._costs.needs_state else plan.num_tokens
