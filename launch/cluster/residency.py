"""Decides which episodes of several turns go on, when a replica's cache cannot hold them all.

If they all took turns, each would push out the one that comes next, and every turn would be prefilled from its start.
So the oldest episodes that fit are resident, and the others wait until some have ended. No sample depends on this.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import xxhash

from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.memory.plans import SamplerPlan
from lockstep.rl.protocols import Completion, Request

BLOCK_TOKENS = 128  # a prefix that episodes share counts once, in whole blocks
MAX_WAIT = 300.0  # seconds, which is half of the time-out of OpenAI's client
MAX_FILL_ON_ENTRY = 0.75  # of the cache. In a fuller one, the next turns of older episodes would push a new one out.
FLOPS = {"cuda": 400e12, "cpu": 100e9}  # of a fast device, so that no claim is kept for longer than it is worth


def prefill_rate(model: Checkpoint, device: str, num_ranks: int) -> float:
    """Estimate the most tokens that a replica prefills in a second."""
    return num_ranks * FLOPS[device] / model.token_operations()


@dataclass(eq=False)
class _Claim:
    """The part of the cache that an episode needs. A reply counts once it is drawn."""

    blocks: set[int] = field(default_factory=set)  # of its prompts
    num_other_tokens: int = 0  # the rest of the prompts, and the replies
    num_requests: int = 0  # that are waiting or running
    is_admitted: asyncio.Event = field(default_factory=asyncio.Event)
    expiry: asyncio.TimerHandle | None = None  # between two turns

    @property
    def num_tokens(self) -> int:
        return BLOCK_TOKENS * len(self.blocks) + self.num_other_tokens

    def add_request(self, prompt: np.ndarray) -> None:
        """A request replaces the episode's earlier ones, or adds to those that are still open."""
        if self.expiry:
            self.expiry.cancel()
        if not self.num_requests:
            self.blocks.clear()
            self.num_other_tokens = 0
        self.blocks |= _blocks_of(prompt)
        self.num_other_tokens += len(prompt) % BLOCK_TOKENS
        self.num_requests += 1


class Residency:
    """`prefill_rate` is in tokens a second. A replica that ran out of memory has a smaller `plan()`."""

    def __init__(self, plan: Callable[[], SamplerPlan], prefill_rate: float) -> None:
        self._plan = plan
        self._prefill_rate = prefill_rate
        self._claims: dict[int, _Claim] = {}  # by episode, the oldest first
        self._residents: set[_Claim] = set()
        self._due: dict[int, float] = {}  # by when each episode that pauses should be back

    async def take_turn(self, request: Request, sample: Callable[[], Awaitable[Completion]]) -> Completion:
        """Wait until the request's episode is resident, and then sample. After MAX_WAIT it samples anyway."""
        episode = request.episode
        assert episode is not None
        is_late = asyncio.get_running_loop().time() > self._due.pop(episode, math.inf)
        claim = self._claims.setdefault(episode, _Claim())
        claim.add_request(request.prompt_tokens)
        try:
            claim.is_admitted.clear()
            self._admit()
            with suppress(TimeoutError):
                await asyncio.wait_for(claim.is_admitted.wait(), MAX_WAIT)
            completion = await sample()
            claim.num_other_tokens += len(completion.tokens)
            return completion
        finally:
            claim.num_requests -= 1
            if not claim.num_requests and self._claims.get(episode) is claim:
                self._pause(episode, is_late)

    def end(self, episode: int) -> None:
        self._due.pop(episode, None)
        self._drop(episode)

    def _pause(self, episode: int, was_late: bool) -> None:
        """Keep an episode's claim between its turns, for as long as that costs less than to prefill it again.

        That is the time in which a cache full of such episodes is prefilled. One whose last pause was longer is
        expected to be late again.
        """
        loop = asyncio.get_running_loop()
        plan = self._plan()
        claim = self._claims[episode]
        num_tokens = min(plan.num_tokens, plan.num_turn_states * claim.num_tokens)
        self._due[episode] = loop.time() + num_tokens / self._prefill_rate
        if was_late:
            self._drop(episode)
        else:
            claim.expiry = loop.call_at(self._due[episode], self._drop, episode)

    def _drop(self, episode: int) -> None:
        if claim := self._claims.pop(episode, None):
            if claim.expiry:
                claim.expiry.cancel()
            self._admit()

    def _admit(self) -> None:
        """Let the oldest episodes go on: as many as fit, and at least one."""
        fitting = list(self._fitting_claims())
        is_crowded = len(fitting) < len(self._claims)
        residents = list(islice(self._claims.values(), 1))
        for claim, fill in fitting[1:]:
            if is_crowded and claim not in self._residents and fill > MAX_FILL_ON_ENTRY:
                break
            residents.append(claim)
        self._residents = set(residents)
        for claim in residents:
            claim.is_admitted.set()

    def _fitting_claims(self) -> Iterator[tuple[_Claim, float]]:
        """Yield the oldest claims while they fit, each with the share of the cache that it and those before it fill."""
        plan = self._plan()
        blocks: set[int] = set()
        num_other_tokens = 0
        for claim in islice(self._claims.values(), plan.num_turn_states):
            blocks |= claim.blocks
            num_other_tokens += claim.num_other_tokens
            fill = (BLOCK_TOKENS * len(blocks) + num_other_tokens) / plan.num_tokens
            if fill > 1:
                return
            yield claim, fill


def _blocks_of(tokens: np.ndarray) -> set[int]:
    """Name each whole block by a hash of all tokens up to its end."""
    prefix = xxhash.xxh3_64()
    blocks = set()
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        prefix.update(tokens[end - BLOCK_TOKENS : end].tobytes())
        blocks.add(prefix.intdigest())
    return blocks
