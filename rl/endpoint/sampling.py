"""The backend of `lockstep serve`: it renders each call afresh, and draws it as the client asks."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count

import numpy as np

from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.config import SamplingConfig
from lockstep.rl.endpoint.backend import Backend, Call, FindBackend
from lockstep.rl.endpoint.errors import ApiError, ContextLengthExceeded, invalid
from lockstep.rl.endpoint.images import cannot_see
from lockstep.rl.images.parts import images_in
from lockstep.rl.protocols import Completion, OnTokens, Request, SamplingParams
from lockstep.rl.samples import Tokens
from lockstep.rl.seeds import derive_seed

type Sample = Callable[[Request, OnTokens | None], Awaitable[Completion]]


@dataclass(frozen=True)
class _Choice:
    request: Request
    sample: Sample

    async def draw(self, on_tokens: OnTokens | None) -> Completion:
        return await self.sample(self.request, on_tokens)


class SamplingBackend:
    """A `Backend`. `defaults` stand for what a call leaves out, and `context` is the most tokens that one may hold."""

    accepts_any_model = False

    def __init__(
        self,
        name: str,
        chat: ChatFormat,
        sample: Sample,
        defaults: SamplingConfig,
        context: int,
        vocab_size: int,
        why_blind: str | None = None,
    ) -> None:
        self._why_blind = why_blind
        self.models = [name]
        self.chat = chat
        self._sample = sample
        self._defaults = defaults
        self._context = context
        self._vocab_size = vocab_size
        self._groups = count()
        self._renderer = ThreadPoolExecutor(1, "render")  # one, since tokenizing takes many times the text's memory

    async def start(self, call: Call) -> Sequence[_Choice]:
        """The seeds are those of `Policy.sample`, so both draw the same tokens."""
        if self._why_blind and images_in(call.messages):
            raise cannot_see("messages", self._why_blind)
        prompts = await asyncio.get_running_loop().run_in_executor(self._renderer, call.render, self._context)
        seed = secrets.randbits(63) if call.seed is None else call.seed
        images = call.images
        choices = []
        for prompt in prompts:
            params = self._params(call, prompt)
            tokens = np.array(prompt, np.int64)
            group = self._group(call)
            seeds = [derive_seed(seed, index) for index in range(call.n)]
            requests = [Request(tokens, params, own_seed, group, images=images) for own_seed in seeds]
            choices += [_Choice(request, self._sample) for request in requests]
        return choices

    def note_refusal(self, error: ApiError) -> None:
        """The client has been told, and nobody else needs to know."""

    def _params(self, call: Call, prompt: Tokens) -> SamplingParams:
        room = self._context - len(prompt)
        if room < (call.max_new_tokens or 1):
            raise ContextLengthExceeded(len(prompt), call.max_new_tokens or 1, self._context)
        if not prompt or (max(prompt) >= self._vocab_size and not call.images):
            raise invalid("prompt", f"must have at least one token, and only ids below {self._vocab_size}.")
        return SamplingParams(
            max_new_tokens=call.max_new_tokens or min(room, self._defaults.max_new_tokens),
            temperature=self._defaults.temperature if call.temperature is None else call.temperature,
            stop_tokens=self.chat.stop_tokens,
            top_p=call.top_p or 1.0,
            top_k=call.top_k or 0,
            stop=call.stop_beside(self._defaults.stop),
        )

    def _group(self, call: Call) -> int:
        """Keep a conversation on one replica, which has its earlier turns. Its first question names it."""
        questions = (message["content"] for message in call.messages if message["role"] == "user")
        return derive_seed(str(next(questions, ""))) if call.messages else next(self._groups)


def behind_key(backend: Backend, key: str | None) -> FindBackend:
    """Offer the backend to those who have the key. If there is none, any key will do, since clients insist on one."""

    def find(given: str | None) -> Backend | None:
        is_allowed = key is None or secrets.compare_digest((given or "").encode(), key.encode())
        return backend if is_allowed else None

    return find
