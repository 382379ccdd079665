"""Reads a response's tokens as an answer: its reasoning, its content and its tool calls.

A streamed answer and a whole one go through the same reader, in many pieces or in one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import xxhash

from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.chat.pieces import Cutter, ReasoningSplitter, TextDecoder, opens_thinking
from lockstep.rl.chat.tool_calls import PYTHON_TAG, text_beside_calls
from lockstep.rl.endpoint.backend import Call, Message
from lockstep.rl.endpoint.messages import tool_call
from lockstep.rl.endpoint.tools import calls_in
from lockstep.rl.protocols import Completion, Request

PROMPT_TAIL = 16  # tokens that hold a <think> and the line breaks after it, even byte by byte


@dataclass(frozen=True, slots=True)
class Delta:
    """What some tokens add to one choice. The text may lag behind the tokens, until the last delta."""

    index: int
    tokens: Sequence[int]
    logprobs: Sequence[float]
    reasoning: str
    content: str
    tool_calls: Sequence[dict[str, Any]] = ()  # only in the last
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None


class AnswerReader:
    """Follows one choice. From the start of a tool call it holds the text back, since only whole calls are valid."""

    def __init__(self, call: Call, request: Request, index: int) -> None:
        self._call = call
        self._request = request
        self._index = index
        self._decoder = TextDecoder(call.chat.codec)
        self._stop = Cutter(request.params.stop)
        self._splitter = None
        if call.messages and call.chat.knows_thinking:
            self._splitter = ReasoningSplitter(in_thinking=ends_in_thinking(call.chat, request.prompt_tokens))
        self._calls = None
        if call.call_style:
            self._calls = Cutter(["<tool_call>", PYTHON_TAG, *["{"] * bool(call.call_style.is_bare)], trims=True)
        self._num_tokens = 0
        self._reasoning = ""
        self._content = ""
        self._tool_calls: list[dict[str, Any]] = []

    def add(self, tokens: Sequence[int], logprobs: Sequence[float]) -> Delta:
        return Delta(self._index, tokens, logprobs, *self._read(tokens, is_last=False))

    def finish(self, completion: Completion) -> Delta:
        """Read the rest of the response."""
        tokens = completion.tokens[self._num_tokens :].tolist()
        logprobs = completion.logprobs[self._num_tokens :].tolist()
        reasoning, content = self._read(tokens, is_last=True)
        if self._calls and self._calls.has_cut:
            rest = self._read_calls(self._calls.held, completion)
            self._content += rest
            content += rest
        reason: Literal["stop", "length", "tool_calls"] = "tool_calls" if self._tool_calls else "stop"
        if completion.finish_reason == "length":
            reason = "length"
        return Delta(self._index, tokens, logprobs, reasoning, content, self._tool_calls, reason)

    def message(self) -> Message:
        """Return the finished answer as `messages.normalized` would, if a client sent it back."""
        optional = {"reasoning_content": self._reasoning, "tool_calls": self._tool_calls}
        return {"role": "assistant", "content": self._content} | {key: part for key, part in optional.items() if part}

    def _read(self, tokens: Sequence[int], is_last: bool) -> tuple[str, str]:
        prefill = "" if self._num_tokens else self._call.prefill
        self._num_tokens += len(tokens)
        if tokens and tokens[-1] in self._request.params.stop_tokens:
            tokens = tokens[:-1]
        text = prefill + self._stop.add(self._decoder.add(tokens, is_last), is_last)
        reasoning, content = self._splitter.add(text, is_last) if self._splitter else ("", text)
        if self._calls:
            content = self._calls.add(content, is_last)
        self._reasoning += reasoning
        self._content += content
        return reasoning, content

    def _read_calls(self, held: str, completion: Completion) -> str:
        """Find the calls, and return what the held text adds to the content: all of it, if they cannot be read."""
        assert self._call.call_style is not None
        calls = calls_in(self._content + held, self._call.chat.tools, self._call.call_style)
        if not calls:
            return held
        tokens = np.concatenate([self._request.prompt_tokens, completion.tokens])
        digest = xxhash.xxh3_64_hexdigest(tokens.tobytes(), seed=self._index)  # so that a rerun has the same ids
        for number, (name, arguments) in enumerate(calls[: self._call.max_tool_calls]):
            self._tool_calls.append(tool_call(f"call_{digest}{number}", name, arguments))
        beside = "\n".join(text_beside_calls(held))
        return f"\n{beside}" if beside and self._content else beside


def ends_in_thinking(chat: ChatFormat, prompt: np.ndarray) -> bool:
    """Whether a prompt's tokens leave the model inside its thinking."""
    return opens_thinking(chat.decode_context(prompt[-PROMPT_TAIL:].tolist()))


def read_answer(call: Call, request: Request, completion: Completion, index: int = 0) -> Message:
    """Return the assistant's message that the client gets for a completion."""
    reader = AnswerReader(call, request, index)
    reader.finish(completion)
    return reader.message()
