"""Answers the calls of one episode, and keeps their tokens.

A call's tokens, seed and room follow from the episode's seed, the call's own history and the number of identical calls
that were answered before it. So the order in which different calls arrive decides nothing. Identical calls that
overlap, such as a client's retry after a time-out, are one turn.
"""

import asyncio
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Self

import numpy as np
import xxhash

from lockstep.rl.agent.task import MODEL
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.config import AgentConfig
from lockstep.rl.endpoint.answers import read_answer
from lockstep.rl.endpoint.backend import Call
from lockstep.rl.endpoint.errors import ApiError, ContextLengthExceeded, as_api_error, unsupported
from lockstep.rl.errors import SyncError
from lockstep.rl.protocols import Completion, OnTokens, Request, Sampler, SamplingParams
from lockstep.rl.samples import Tokens
from lockstep.rl.sampling.agent.matching import digest, history_keys, message_key, reply_keys, without_ids
from lockstep.rl.sampling.agent.turns import Draw, Reply, Turn, TurnTree
from lockstep.rl.seeds import derive_seed

# The seconds that a call waits for room in the cache. aiohttp's clients give up after 300, and OpenAI's after 600.
MAX_WAIT = 240.0
HAS_ENDED = "episode_ended"  # these two are codes of errors
BEYOND_TURNS = "max_turns_exceeded"
BEYOND_BRANCH = (
    "In this run, a conversation's replies and all that comes between them may have --max-new-tokens {} tokens. "
    "Raise that, or shorten the conversation."
)
BEYOND_CONTEXT = (
    "In this run, that is --max-prompt-tokens plus --max-new-tokens. Raise --max-prompt-tokens, or shorten the prompt."
)


@dataclass(frozen=True)
class Rules:
    """What is the same for all episodes of a rollout."""

    chat: ChatFormat
    params: SamplingParams  # `max_new_tokens` covers a branch from its first reply on
    context: int
    max_turns: int  # of a branch
    config: AgentConfig


@dataclass(frozen=True)
class RefusalKind:
    """What errors of one cause share. Their messages quote their requests."""

    status: int
    code: str | None
    param: str  # without the indexes in it

    @classmethod
    def of(cls, error: ApiError) -> Self:
        return cls(error.status, error.code, re.sub(r"\d+", "", error.param or ""))


class Record:
    """An `endpoint.backend.Backend`."""

    models = (MODEL,)
    accepts_any_model = True

    def __init__(self, rules: Rules, sampler: Sampler, seed: int, group: int, weight_version: int) -> None:
        self.chat = rules.chat
        self.tree = TurnTree()
        self.num_refusals = 0  # the errors that the agent got, but for the episode's end
        self.refusals: dict[RefusalKind, str] = {}  # the first message of each kind
        self.overruns: list[int] = []  # when calls were refused for lack of tokens or turns, counted in events
        self.num_repeated_calls = 0
        self.has_too_many_calls = False
        self.error: Exception | None = None  # of the sampler, which is not the agent's fault
        self.must_end = asyncio.Event()  # for one of those two
        self._rules = rules
        self._sampler = sampler
        self._seed = seed
        self._group = group
        self._weight_version = weight_version
        self._draws: dict[int, list[_Choices]] = defaultdict(list)  # of identical calls, by their seed
        self._num_calls = 0
        self._events = count()
        self._is_open = True
        self._clock = _IdleClock()

    @property
    def agents_seconds(self) -> float:
        """The time so far in which the agent was not waiting for the model."""
        return self._clock.seconds

    async def start(self, call: Call) -> Sequence["_Choice"]:
        if not call.messages:
            raise unsupported("prompt", "training follows conversations, so use /v1/chat/completions.")
        self._count_calls(call.n)
        asked_at = next(self._events)
        keys = [message_key(message) for message in call.messages]
        histories = history_keys(call.chat, keys)
        settings = (call.seed, call.model, call.temperature, call.top_p, call.top_k)
        parent, num_matched = await self.tree.last_reply_in(call.messages, keys, histories, settings)
        try:
            context = np.array(await asyncio.to_thread(self._tokenize, call, parent, num_matched), np.int64)
            prompt = np.concatenate([parent.tokens(), context]) if parent else context
            room = self._room(parent, len(prompt))
        except ApiError:
            self.overruns.append(asked_at)
            raise
        params = replace(
            self._rules.params,
            max_new_tokens=min(room, call.max_new_tokens or room),
            stop=call.stop_beside(self._rules.params.stop),
        )

        messages = tuple(map(without_ids, call.messages[num_matched:]))
        asked = [messages, call.chat.tools, settings, call.n, call.max_new_tokens, call.stop or (), call.max_tool_calls]
        tokens_digest = xxhash.xxh3_128_hexdigest(context.tobytes())
        call_seed = derive_seed(parent.seed if parent else self._seed, tokens_digest, digest(asked).hex())
        draws = self._draws[call_seed]
        choices = next(filter(self._may_join, draws), None)
        if choices is None:
            draw = Draw(repeat=len(draws))
            choices = _Choices(draw, [], is_at_limit=params.max_new_tokens == room)
            for index in range(call.n):
                seed = derive_seed(call_seed, index, draw.repeat)
                turn = Turn(parent, messages, context, seed, settings, index, draw)
                self.tree.add(turn, histories[-1])
                choices.turns.append(turn)
            draws.append(choices)
        self.num_repeated_calls += call.n * bool(choices.draw.num_callers)
        choices.draw.num_callers += call.n
        choices.draw.asked_at = max(choices.draw.asked_at, asked_at)
        request = Request(
            prompt, params, call_seed, self._group, images=call.images, episode=self._seed, max_wait=MAX_WAIT
        )
        requests = [replace(request, seed=turn.seed) for turn in choices.turns]
        return [_Choice(self, call, choices, requests, index) for index in range(call.n)]

    def note_refusal(self, error: ApiError) -> None:
        if error.code != HAS_ENDED:
            self.num_refusals += 1
            self.refusals.setdefault(RefusalKind.of(error), str(error))

    async def close(self) -> None:
        """Drop the draws that are still under way. Nobody is left to get their replies."""
        self._is_open = False
        tasks = [choices.draw.task for draws in self._draws.values() for choices in draws if choices.draw.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def wait_for(self, choice: "_Choice") -> Completion:
        """Wait until all of a call's replies are drawn, since the client gets all or none."""
        draw = choice.choices.draw
        if not self._is_open:
            raise _has_ended()
        draw.task = draw.task or asyncio.create_task(self._draw(choice.call, choice.choices, choice.requests))
        draw.num_waiting += 1
        self._clock.pause()
        try:
            await asyncio.wait([draw.task])
            self._deliver(choice.choices)
        except asyncio.CancelledError:
            draw.num_callers -= 1
            raise
        finally:
            draw.num_waiting -= 1
            self._clock.resume()
        if not draw.is_delivered:
            raise as_api_error(draw.error) if draw.error else _has_ended()
        return replace(choice.choices.turns[choice.index].completion, num_cached_tokens=0)  # that depends on timing

    def _may_join(self, choices: "_Choices") -> bool:
        """Whether a call takes the replies of an identical one. With --agent-redraws, only if that one has left."""
        is_taken = choices.draw.num_callers > 0 and self._rules.config.agent_redraws
        return not (choices.draw.is_delivered or choices.draw.error or is_taken)

    async def _draw(self, call: Call, choices: "_Choices", requests: Sequence[Request]) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                sampling = [group.create_task(self._sample(request)) for request in requests]
        except ExceptionGroup as errors:
            self.error = errors.exceptions[0]
            self.must_end.set()
            return
        try:
            for turn, request, task in zip(choices.turns, requests, sampling, strict=True):
                completion = task.result()
                message = read_answer(call, request, completion, turn.choice)
                keys = reply_keys(message, request.params.stop if completion.finish_reason == "stop_string" else ())
                is_cut_off = choices.is_at_limit and completion.finish_reason == "length"
                turn.reply = Reply(completion, call.prefill, message, keys, is_cut_off)
        except Exception as error:
            choices.draw.error = error
        self._deliver(choices)  # before any call that waits to choose among rivals goes on

    async def _sample(self, request: Request) -> Completion:
        completion = await self._sampler.sample(request)
        if completion.weight_version != self._weight_version:
            raise SyncError(
                f"A sample came from adapter version {completion.weight_version}, not {self._weight_version}."
            )
        return completion

    def _deliver(self, choices: "_Choices") -> None:
        """Count a call's replies as the agent's, if they are whole and a caller is there to get them."""
        if self._is_open and choices.draw.num_waiting and all(turn.reply for turn in choices.turns):
            choices.draw.delivered_at = next(self._events)

    def _count_calls(self, number: int) -> None:
        """Retries count too, so that no loop of calls is endless."""
        self._num_calls += number
        if self._num_calls > self._rules.config.agent_max_calls:
            self.has_too_many_calls = True
            self.must_end.set()
            raise _has_ended()

    def _tokenize(self, call: Call, parent: Turn | None, num_matched: int) -> Tokens:
        """Return the tokens that follow the parent's reply. Only the messages after that are read."""
        if parent is None:
            try:
                return call.render(self._rules.context)[0]
            except ContextLengthExceeded as error:
                raise ContextLengthExceeded(error.num_prompt_tokens, 1, self._rules.context, BEYOND_CONTEXT) from None
        between = call.chat.observation(call.messages[num_matched:], after=int(parent.completion.tokens[-1]))
        return between + call.chat.encode(call.prefill) if call.prefill else between

    def _room(self, parent: Turn | None, num_prompt_tokens: int) -> int:
        """Return the most tokens that a reply may have, or refuse the call. Each branch has the whole budget."""
        rules = self._rules
        earlier = parent.path() if parent else []
        if len(earlier) >= rules.max_turns:
            message = f"The conversation has had {rules.max_turns} turns, which is the run's --max-turns."
            raise ApiError(400, message, BEYOND_TURNS, "messages")
        num_opening_tokens = len(earlier[0].context) if earlier else num_prompt_tokens
        limit = min(rules.context, num_opening_tokens + rules.params.max_new_tokens)
        if num_prompt_tokens >= limit:
            is_of_branch = limit == num_opening_tokens + rules.params.max_new_tokens
            advice = BEYOND_BRANCH.format(rules.params.max_new_tokens) if is_of_branch else BEYOND_CONTEXT
            raise ContextLengthExceeded(num_prompt_tokens, 1, limit, advice)
        return limit - num_prompt_tokens


@dataclass(frozen=True)
class _Choices:
    """The `n` turns that answer a call, and any identical one that joins it."""

    draw: Draw
    turns: list[Turn]
    is_at_limit: bool  # the run's limit on their tokens is below the agent's


@dataclass(frozen=True)
class _Choice:
    """An `endpoint.backend.Choice`. It is drawn whole, so a client that reads part of a stream changes no record."""

    record: Record
    call: Call
    choices: _Choices
    requests: Sequence[Request]  # of all the call's choices
    index: int

    @property
    def request(self) -> Request:
        return self.requests[self.index]

    async def draw(self, on_tokens: OnTokens | None) -> Completion:
        return await self.record.wait_for(self)


class _IdleClock:
    """Runs while no pause is under way."""

    def __init__(self) -> None:
        self._earlier = 0.0
        self._since = time.monotonic()
        self._num_pauses = 0

    @property
    def seconds(self) -> float:
        return self._earlier + (0 if self._num_pauses else time.monotonic() - self._since)

    def pause(self) -> None:
        self._earlier = self.seconds
        self._num_pauses += 1

    def resume(self) -> None:
        self._num_pauses -= 1
        self._since = time.monotonic()


def _has_ended() -> ApiError:
    return ApiError(400, "The episode has ended.", HAS_ENDED)
