"""Writes answers in OpenAI's shapes, whole or as a stream's chunks."""

import json
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from lockstep.rl.endpoint.answers import Delta
from lockstep.rl.endpoint.generation import Generation
from lockstep.rl.endpoint.parameters import Parameters
from lockstep.rl.samples import with_pad_tokens

type Json = dict[str, Any]

CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # of UTF-8


class Reply:
    """The reply to one request. Logprobs cover every token that was drawn, as the trainer scores them."""

    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, parameters: Parameters, model: str, generation: Generation) -> None:
        self._parameters = parameters
        self._generation = generation
        self._token_bytes = generation.call.chat.codec.token_bytes
        self._head = {"id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._chunk_head: Json = self._head | {"object": self.CHUNK}
        if parameters.stream_options.include_usage:
            self._chunk_head["usage"] = None
        self._started: set[int] = set()

    def whole(self, deltas: Iterable[Delta]) -> Json:
        """Return the reply that is not streamed, from each choice's one delta."""
        choices = [self._choice(delta, self._whole_answer(delta)) for delta in sorted(deltas, key=lambda d: d.index)]
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": self._usage()}

    def chunks(self, deltas: Iterable[Delta]) -> Iterator[Json]:
        with_tokens = self._parameters.with_logprobs or self._parameters.return_token_ids
        for delta in deltas:
            if delta.content or delta.reasoning or delta.finish_reason or with_tokens:
                for choice in self._streamed_choices(delta):
                    yield self._chunk_head | {"choices": [choice]}

    def last_chunks(self) -> Iterator[Json]:
        if self._parameters.stream_options.include_usage:
            yield self._chunk_head | {"choices": [], "usage": self._usage()}

    def _whole_answer(self, delta: Delta) -> Json:
        raise NotImplementedError

    def _streamed_choices(self, delta: Delta) -> Iterator[Json]:
        raise NotImplementedError

    def _logprobs(self, delta: Delta) -> Json:
        raise NotImplementedError

    def _choice(self, delta: Delta, answer: Json) -> Json:
        logprobs = self._logprobs(delta) if self._parameters.with_logprobs else None
        choice = {"index": delta.index, **answer, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        if self._parameters.return_token_ids:
            choice["token_ids"] = delta.tokens
            if delta.index not in self._started:
                request = self._generation.choices[delta.index].request
                choice["prompt_token_ids"] = with_pad_tokens(
                    request.prompt_tokens.tolist(), self._generation.call.images
                )
        self._started.add(delta.index)
        return choice

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        generation = self._generation
        firsts = range(0, len(generation.choices), generation.call.n)
        num_prompt = sum(len(generation.choices[index].request.prompt_tokens) for index in firsts)
        num_cached = sum(generation.completions[index].num_cached_tokens for index in firsts)
        num_drawn = sum(len(completion.tokens) for completion in generation.completions.values())
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_drawn,
            "total_tokens": num_prompt + num_drawn,
            "prompt_tokens_details": {"cached_tokens": num_cached},
        }


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def _whole_answer(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.content}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["content"] = delta.content or None
            message["tool_calls"] = list(map(_with_arguments_as_text, delta.tool_calls))
        return {"message": message}

    def _streamed_choices(self, delta: Delta) -> Iterator[Json]:
        """The role, the text, each call and the end have chunks of their own. Some clients read one thing of each."""

        def plain(added: Json, finish_reason: str | None = None) -> Json:
            return {"index": delta.index, "delta": added, "logprobs": None, "finish_reason": finish_reason}

        if delta.index not in self._started:
            yield plain({"role": "assistant", "content": ""})
        added = {"content": delta.content} if delta.content else {}
        if delta.reasoning and added:
            yield plain({"reasoning_content": delta.reasoning})
        elif delta.reasoning:
            added = {"reasoning_content": delta.reasoning}
        yield self._choice(delta, {"delta": added}) | {"finish_reason": None}
        for index, call in enumerate(delta.tool_calls):
            yield plain({"tool_calls": [{"index": index, **_with_arguments_as_text(call)}]})
        if delta.finish_reason:
            yield plain({}, delta.finish_reason)

    def _logprobs(self, delta: Delta) -> Json:
        pieces = map(self._token_bytes, delta.tokens)
        content = [
            {"token": _spelled(piece), "logprob": logprob, "bytes": list(piece), "top_logprobs": []}
            for piece, logprob in zip(pieces, delta.logprobs, strict=True)
        ]
        return {"content": content, "refusal": None}


class TextReply(Reply):
    ID_PREFIX = "cmpl"
    WHOLE = "text_completion"
    CHUNK = "text_completion"

    def __init__(self, parameters: Parameters, model: str, generation: Generation) -> None:
        super().__init__(parameters, model, generation)
        self._num_characters = Counter[int]()  # that each choice's tokens have begun

    def _whole_answer(self, delta: Delta) -> Json:
        return {"text": delta.content}

    def _streamed_choices(self, delta: Delta) -> Iterator[Json]:
        yield self._choice(delta, self._whole_answer(delta))

    def _logprobs(self, delta: Delta) -> Json:
        pieces = list(map(self._token_bytes, delta.tokens))
        offsets = []
        for piece in pieces:
            offsets.append(self._num_characters[delta.index])
            self._num_characters[delta.index] += len(piece.translate(None, CONTINUATION_BYTES))
        tokens = list(map(_spelled, pieces))
        drawn = [{token: logprob} for token, logprob in zip(tokens, delta.logprobs, strict=True)]
        return {"tokens": tokens, "token_logprobs": delta.logprobs, "top_logprobs": drawn, "text_offset": offsets}


def _with_arguments_as_text(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _spelled(piece: bytes) -> str:
    """Return a token's text, with a part of a character as escapes."""
    return piece.decode(errors="backslashreplace")
