"""Tool calls as text: reading them from a response, and writing them for a chat template that knows no tools."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl.samples import Messages

type Schemas = Sequence[Mapping[str, Any]]

CALL = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
HOW_TO_CALL = 'Call one with <tool_call>{"name": NAME, "arguments": {...}}</tool_call>'


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any]  # all text, if the call was in Qwen3.5's form
    problem: str | None = None  # why it could not be read


def read_tool_calls(response: str) -> list[ToolCall]:
    """Those after the thinking, each in Qwen3.5's `<function=...>` form or as JSON."""
    found = CALL.findall(response.rpartition("</think>")[2])
    return [_read(body) if closed else ToolCall("", {}, "the call has no </tool_call>") for body, closed in found]


def _read(body: str) -> ToolCall:
    if function := FUNCTION.fullmatch(body):
        return ToolCall(function[1], dict(PARAMETER.findall(function[2])))
    try:
        call = json.loads(body)
        if isinstance(call["name"], str) and isinstance(arguments := call.get("arguments", {}), dict):
            return ToolCall(call["name"], arguments)
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    return ToolCall("", {}, "the call is not a name with arguments")


def plain_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """A message's tool call without OpenAI's wrapping, in which the arguments are JSON text."""
    call = call.get("function", call)
    arguments = call.get("arguments") or {}
    return {"name": call["name"], "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}


def spelled_out(messages: Messages, tools: Schemas) -> Messages:
    """The same conversation in system, user and assistant text alone."""
    plain: list[dict[str, Any]] = []
    for message, previous in zip(messages, [{}, *messages], strict=False):
        calls = [f"<tool_call>{json.dumps(call['function'])}</tool_call>" for call in message.get("tool_calls") or ()]
        role, text = message["role"], "\n".join(filter(None, [message["content"], *calls]))
        if role == "tool":
            role, text = "user", f"<tool_response>{text}</tool_response>"
            if previous.get("role") == "tool":
                text = f"{plain.pop()['content']}\n{text}"
        plain.append({**message, "role": role, "content": text})
    if tools:
        own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        lines = [*own, "You have these tools:", *map(json.dumps, tools), HOW_TO_CALL]
        plain.insert(0, {"role": "system", "content": "\n".join(lines)})
    return plain
