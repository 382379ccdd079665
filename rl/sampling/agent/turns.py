"""The tree of an episode's turns, and the search for the turn that a call goes on from."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.rl.endpoint.backend import Message
from lockstep.rl.protocols import Completion
from lockstep.rl.sampling.agent.matching import agreement


@dataclass(frozen=True)
class Reply:
    completion: Completion
    prefill: str  # the start of a tool call that the agent demanded, which the completion goes on from
    message: Message  # as the agent got it
    keys: frozenset[bytes]  # under which it may come back
    is_cut_off: bool  # by the run's limit, and not by the agent's own


@dataclass(eq=False)
class Draw:
    """The drawing of a call's choices. It outlasts a caller that leaves, so that a retry can join it."""

    repeat: int = 0  # how many identical calls had a draw of their own before it
    task: asyncio.Task[None] | None = None
    error: Exception | None = None  # of the request, which kept its replies from being read
    num_callers: int = 0  # that have claimed it and not left. These two count a call once for each choice
    num_waiting: int = 0
    asked_at: int = 0  # by its last caller. These two count the episode's events, so they depend on timing
    delivered_at: int | None = None

    @property
    def is_delivered(self) -> bool:
        return self.delivered_at is not None

    @property
    def is_awaited(self) -> bool:
        return self.num_waiting > 0 and self.task is not None and not self.task.done()


@dataclass(eq=False)
class Turn:
    """One reply of the model, and what lies between it and the reply that it goes on from."""

    parent: "Turn | None"
    messages: tuple[Message, ...]
    context: np.ndarray  # the tokens of those messages, with the generation prompt
    seed: int  # it stands for the whole request, so it also tells the turn from all others
    settings: tuple[object, ...]  # the agent's own seed, model and sampling parameters
    choice: int  # its index among the call's `n`
    draw: Draw
    reply: Reply | None = None

    @property
    def completion(self) -> Completion:
        assert self.reply is not None
        return self.reply.completion

    def path(self) -> list["Turn"]:
        """Return the turns from the first of its conversation to itself."""
        turns = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns[::-1]

    def history(self) -> list[Message]:
        """Return its conversation, with its own reply."""
        return [message for turn in self.path() if turn.reply for message in (*turn.messages, turn.reply.message)]

    def tokens(self) -> np.ndarray:
        """Return its conversation's tokens, with its own reply."""
        return np.concatenate([part for turn in self.path() for part in (turn.context, turn.completion.tokens)])


class TurnTree:
    def __init__(self) -> None:
        self._turns: list[Turn] = []
        self._by_history: dict[bytes, set[Turn]] = defaultdict(set)  # by the key of the messages that they answer

    @property
    def delivered(self) -> list[Turn]:
        """The turns whose replies the agent has got. No other is trained, or gone on from."""
        return [turn for turn in self._turns if turn.draw.is_delivered]

    def add(self, turn: Turn, history_key: bytes) -> None:
        self._turns.append(turn)
        self._by_history[history_key].add(turn)

    async def last_reply_in(
        self, messages: Sequence[Message], keys: Sequence[bytes], histories: Sequence[bytes], settings: Sequence[object]
    ) -> tuple[Turn | None, int]:
        """Find the last of these messages that is a turn's reply, after that turn's own history.

        Return the turn, and the number of messages that it covers. Several replies may read alike and have other
        tokens. So this waits for any rival that is being drawn, and chooses by nothing that depends on timing.
        """
        for index in reversed(range(len(messages))):
            rivals = self._by_history.get(histories[index], ()) if messages[index]["role"] == "assistant" else ()
            if drawing := [turn.draw.task for turn in rivals if turn.draw.task and turn.draw.is_awaited]:
                await asyncio.wait(drawing)
            ranks = {}
            for turn in rivals:
                is_alike = turn.draw.is_delivered and turn.reply is not None and keys[index] in turn.reply.keys
                if is_alike and (count := agreement(turn.history(), messages[: index + 1])) is not None:
                    same_settings = [ours == theirs for ours, theirs in zip(turn.settings, settings, strict=True)]
                    repeats = [earlier.draw.repeat for earlier in turn.path()]  # an agent goes on from its last try
                    ranks[turn] = (count, same_settings, repeats, -turn.choice, turn.seed)
            if ranks:
                return max(ranks, key=ranks.__getitem__), index + 1
        return None, 0
