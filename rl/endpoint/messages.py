"""A client's messages, in one form whichever library wrote them."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from lockstep.rl.endpoint.backend import Message
from lockstep.rl.endpoint.errors import invalid, unsupported
from lockstep.rl.images.image import Image
from lockstep.rl.images.parts import SEEING_ROLES, image_part, is_image_part, joined_content, text_part

type ReadImage = Callable[[Mapping[str, Any], str], Image]  # from a part, and its name in an error

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
TEXT_FIELDS = {
    "name": "name",
    "tool_call_id": "tool_call_id",
    "reasoning": "reasoning_content",
    "reasoning_content": "reasoning_content",
}
# Libraries put their own notes in these. They say nothing to the model.
NOTES = frozenset({"annotations", "cache_control", "parsed", "provider_specific_fields"})


def normalized(given: Mapping[str, Any], where: str, read_image: ReadImage | None = None) -> Message:
    """Return a message with its `role`, its `content` as one text, and those of its other fields that are not empty.

    With images, which need `read_image`, the content is parts.
    Tool calls' arguments are decoded, so that two spellings of one call are equal. `where` names it in an error.
    """
    role = given.get("role")
    if not isinstance(role, str) or role not in ROLES:
        raise invalid(f"{where}.role", f"must be one of {', '.join(ROLES)}.")
    if role != "assistant" and given.get("content") is None:
        raise invalid(f"{where}.content", "is required.")
    content = _content(given.get("content"), f"{where}.content", read_image if role in SEEING_ROLES else None)
    message: Message = {"role": ROLES[role], "content": content}
    for key, value in given.items():
        if key in ("role", "content") or key in NOTES or not value:
            continue
        if key == "tool_calls" and role == "assistant":
            if not isinstance(value, list):
                raise invalid(f"{where}.tool_calls", "must be a list.")
            message[key] = [_tool_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(value)]
        elif key not in TEXT_FIELDS:
            raise unsupported(f"{where}.{key:.100}", f"a message of the {role} has no such field.")
        elif isinstance(value, str):
            message[TEXT_FIELDS[key]] = value
        else:
            raise invalid(f"{where}.{key}", "must be a string.")
    return message


def with_results_in_order(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Put tools' results in the order of their calls, where their ids tell it. Most templates show no ids."""
    ordered: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        block = list(group)
        calls = ordered[-1].get("tool_calls", ()) if are_results and ordered else ()
        places = {call["id"]: place for place, call in enumerate(calls)}
        if len(places) == len(calls) and all(result.get("tool_call_id") in places for result in block):
            block.sort(key=lambda result: places[result["tool_call_id"]])
        ordered += block
    return tuple(ordered)


def tool_call(call_id: str, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _content(content: Any, where: str, read_image: ReadImage | None) -> str | list[dict[str, Any]]:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise invalid(where, "must be a string or a list of parts.")
    parts = []
    for index, part in enumerate(content):
        if read_image and is_image_part(part):
            parts.append(image_part(read_image(part, f"{where}[{index}]")))
        elif isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str):
            parts.append(text_part(part["text"]))
        else:
            raise unsupported(f"{where}[{index}]", "a part must be text or, in a user's or a tool's message, an image.")
    return joined_content(parts)


def _tool_call(given: Any, where: str) -> dict[str, Any]:
    function = given.get("function") if isinstance(given, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise invalid(where, "must have a function with a name and arguments.")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(arguments, ensure_ascii=False).encode()  # an escape may spell half of a surrogate pair
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise invalid(f"{where}.function.arguments", "must be the text of a JSON object.")
    return tool_call(str(given.get("id") or ""), function["name"], arguments)
