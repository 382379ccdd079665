"""An episode whose calls go through the real app, in this process, to a scripted sampler."""

import asyncio

import httpx
import numpy as np
import pytest

from lockstep.rl.chat.byte_tokenizer import CHATML
from lockstep.rl.chat.stop_strings import finish_reason
from lockstep.rl.config import AgentConfig
from lockstep.rl.endpoint.app import create_app
from lockstep.rl.endpoint.limits import Limits
from lockstep.rl.protocols import Completion, SamplingParams
from lockstep.rl.samples import Prompt, Row
from lockstep.rl.sampling.agent.branches import as_sample, longest
from lockstep.rl.sampling.agent.record import Record, Rules
from lockstep.rl.sampling.episodes import blank_sample

HIDDEN = 300  # an id without text, which tokenizing a reply again would lose
THINKING = CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALLING = 'why\n</think>\n\n Adding. <tool_call>{"name":"add",  "arguments":{"b":2.0,"a":"é"}}</tool_call>'
BLANK = blank_sample(Prompt(Row("q", None, {}, "row"), "q", (1,)), seed=5, weight_version=0)


def user(text):
    return {"role": "user", "content": text}


class Scripted:
    """A sampler that says `script(seed)`, with a hidden token first, and whose logprobs tell its requests apart."""

    def __init__(self, chat, script):
        self.chat = chat
        self.script = script
        self.requests = []
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    async def sample(self, request):
        self.requests.append(request)
        await self.may_answer.wait()
        tokens = []
        for token in [HIDDEN, *self.chat.encode(self.script(request.seed)), self.chat.stop_tokens[-1]]:
            tokens.append(token)
            reason = finish_reason(tokens, request.params, self.chat.codec.decode)
            if reason != "length" or len(tokens) == request.params.max_new_tokens:
                break
        logprobs = -np.random.default_rng(request.seed).random(len(tokens), np.float32)
        return Completion(np.array(tokens), logprobs, 0, finish_reason=reason)


class Played:
    """One episode's endpoint."""

    def __init__(self, chat, script=lambda seed: f"hm\n</think>\n\nsaid {seed % 10**6}", tokens=900, **settings):
        self.chat = chat
        self.sampler = Scripted(chat, script)
        params = SamplingParams(tokens, 0.7, chat.stop_tokens)
        rules = Rules(chat, params, 4000, settings.pop("max_turns", 8), AgentConfig(**settings))
        self.record = Record(rules, self.sampler, BLANK.seed, group=0, weight_version=0)
        transport = httpx.ASGITransport(create_app({"key": self.record}.get, Limits()))
        self.client = httpx.AsyncClient(transport=transport, headers={"Authorization": "Bearer key"})

    async def post(self, messages, **body):
        body = {"model": "gpt-4o", "messages": messages, **body}
        return (await self.client.post("http://127.0.0.1/v1/chat/completions", json=body)).json()

    async def ask(self, messages, **body):
        answer = await self.post(messages, **body)
        assert "error" not in answer, answer
        return answer["choices"][0]["message"]

    async def give_up(self, messages, **body):
        """Make a call and leave, as a client does at its time-out. The sampler is held."""
        self.sampler.may_answer.clear()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(self.post(messages, **body), 0.1)
        await asyncio.sleep(0.01)

    @property
    def turns(self):
        return self.record.tree.delivered

    def sample(self):
        return as_sample(BLANK, self.turns, longest(self.turns), self.chat)

    def text(self, tokens):
        return "".join("~" if token == HIDDEN else self.chat.codec.decode([token]) for token in tokens)
