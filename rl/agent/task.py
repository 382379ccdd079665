"""What an agent is given."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lockstep.rl.chat.tool_calls import plain_call
from lockstep.rl.images.parts import with_data_urls
from lockstep.rl.samples import Messages

MODEL = "policy"  # the endpoint of an episode answers to any name


@dataclass(frozen=True)
class AgentTask:
    """One episode: a row of the data, and an OpenAI-compatible endpoint that lasts as long as the episode."""

    base_url: str
    api_key: str = field(repr=False)
    model: str
    messages: list[Any]  # the row's prompt, in OpenAI's form, with any images as data URLs
    label: Any
    metadata: Mapping[str, Any]  # the row's other columns
    seed: int  # for the agent's own random choices


def openai_messages(prompt: str | Messages) -> list[dict[str, Any]]:
    """Return a row's prompt as a client must send it. A data file may leave out ids, and not quote arguments."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    messages = []
    unanswered: list[str] = []
    for index, given in enumerate(prompt):
        message = {key: value for key, value in with_data_urls(given).items() if value is not None}
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [_openai_call(call, f"call_{index}_{place}") for place, call in enumerate(calls)]
            unanswered = [call["id"] for call in message["tool_calls"]]
        if message["role"] in ("tool", "ipython"):
            message["role"] = "tool"
            message.setdefault("tool_call_id", unanswered.pop(0) if unanswered else f"call_{index}")
        messages.append({"role": message["role"], "content": ""} | message)
    return messages


def _openai_call(call: Mapping[str, Any], default_id: str) -> dict[str, Any]:
    plain = plain_call(call)
    function = {"name": plain["name"], "arguments": json.dumps(plain["arguments"], ensure_ascii=False)}
    return {"id": call.get("id") or default_id, "type": "function", "function": function}
