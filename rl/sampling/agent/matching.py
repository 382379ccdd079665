"""When two messages are the same one, although a client has written it down in its own way."""

import json
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import xxhash

from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.chat.pieces import CLOSE_THINKING, OPEN_THINKING
from lockstep.rl.endpoint.backend import Message
from lockstep.rl.images.image import Image


def message_key(message: Message) -> bytes:
    """Hash what a message says: not its reasoning, its ids, the space around it or how its arguments are written."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return digest([message["role"], _reasoning_and_text(message)[1], calls])


def history_keys(chat: ChatFormat, keys: Sequence[bytes]) -> list[bytes]:
    """Return a key for each start of a conversation, from none of its messages to all."""
    first = digest([chat.tools, chat.preamble()])
    return list(accumulate(keys, lambda before, key: xxhash.xxh3_128_digest(before + key), initial=first))


def reply_keys(reply: Message, stop: Sequence[str]) -> frozenset[bytes]:
    """Return the keys under which a reply may come back.

    Some clients keep only its tool calls, and some put back the stop string that it was cut at.
    """
    text = reply["content"]
    texts = [text, *(start + string for string in stop for start in (text, text.rstrip()))]
    if reply.get("tool_calls"):
        texts.append("")
    return frozenset(message_key(reply | {"content": text}) for text in texts)


def agreement(recorded: Sequence[Message], given: Sequence[Message]) -> int | None:
    """Count the details beyond their keys in which two histories agree. None if reasoning was edited, not dropped."""
    count = 0
    for ours, theirs in zip(recorded, given, strict=True):
        if ours["role"] != "assistant":
            continue
        our_reasoning, our_text = _reasoning_and_text(ours)
        their_reasoning, their_text = _reasoning_and_text(theirs)
        if not their_reasoning <= our_reasoning:
            return None
        count += (their_reasoning == our_reasoning) + (their_text == our_text) + (_ids(theirs) == _ids(ours))
    return count


def without_ids(message: Message) -> Message:
    """Return a message without its name and its ids, which a client may have drawn at random."""
    kept: Message = {key: message[key] for key in ("role", "reasoning_content", "content") if key in message}
    if calls := message.get("tool_calls"):
        kept["tool_calls"] = [{"type": "function", "function": call["function"]} for call in calls]
    return kept


def digest(value: Any) -> bytes:
    """Hash a JSON value with any images, whatever the order of its keys. 1.0 is 1, as JavaScript writes it back."""
    return xxhash.xxh3_128_digest(json.dumps(_with_whole_numbers(value), sort_keys=True).encode())


def _with_whole_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_whole_numbers(item) for item in value]
    if isinstance(value, Image):
        return value.digest
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _reasoning_and_text(message: Message) -> tuple[set[str], Any]:
    """Return the pieces of a message's reasoning, and its text.

    A client may have put the reasoning back into the content, and a model may close its thinking twice. So all that
    stands before a closing tag counts as reasoning.
    """
    pieces = [message.get("reasoning_content", "")]
    text = message["content"]
    if isinstance(text, str):  # or else parts, with images
        if message["role"] == "assistant":
            *inline, text = text.split(CLOSE_THINKING)
            pieces += inline
        text = text.strip()
    return {piece.strip().removeprefix(OPEN_THINKING).strip() for piece in pieces} - {""}, text


def _ids(message: Message) -> list[str | None]:
    return [call.get("id") for call in message.get("tool_calls", ())]
