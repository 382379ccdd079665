"""What a row's prompt and tools may hold."""

import re
from contextlib import suppress
from typing import Any

from lockstep.rl.backslashes import strings_in
from lockstep.rl.chat.tool_calls import plain_call
from lockstep.rl.data.records import BadRow, Record, load_json
from lockstep.rl.errors import UserError
from lockstep.rl.images.parts import SEEING_ROLES, as_parts, is_image_part, text_of

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*["'](role|content|tool_calls|name(?=.*["']role["'])|from(?=["']:\s*["'](human|system)))["']\s*:""",
    re.DOTALL,
)
# Chat templates pass over these keys of a message.
UNSHOWN_KEYS = frozenset({"image", "images", "image_url", "audio", "video", "videos", "function_call"})
MESSAGES = 'must be text or a list of messages such as {"role": "user", "content": "..."}.'
NEITHER_TEXT_NOR_IMAGE = (
    "has a message that holds something other than text and images. Video and audio are not trained."
)
TOOLS = 'must be a list of JSON schemas such as {"type": "function", "function": {"name": "...", "parameters": {}}}.'


def decoded_prompt(prompt: Any) -> Any:
    """Return the messages that a cell holds as JSON text, or any other prompt as it is."""
    if not isinstance(prompt, str):
        return prompt
    if MESSAGES_AS_TEXT.match(prompt):
        return _decoded(prompt, "messages")
    if prompt.startswith("{"):
        with suppress(BadRow):
            found = load_json(prompt)
            if found.keys() == {"role", "content"} and found["role"] in ROLES:
                return [found]
            if found.keys() == {"messages"} and isinstance(found["messages"], list):
                return found["messages"]
    return prompt


def describe_prompt(prompt: Any) -> tuple[list[str], tuple[str, ...]]:
    """Check a prompt. Return its pieces of text and its order of roles."""
    if isinstance(prompt, str):
        if not prompt or prompt.isspace():
            raise _empty()
        return [prompt], ()
    if isinstance(prompt, list) or prompt is None:
        texts, roles, is_empty = describe_messages(prompt or [])
        if roles[-1:] == ("assistant",):
            raise BadRow(
                "has a prompt that ends with the assistant's answer. Remove that message: the model writes it."
            )
        if is_empty:
            raise _empty()
        return texts, roles
    hint = ' From pandas, save with orient="records".' if isinstance(prompt, dict) and "0" in prompt else ""
    raise BadRow(f"has a prompt that {MESSAGES}{hint}")


def checked_tools(tools: Any) -> list[Record] | None:
    """Check a row's tools, and return their schemas with JSON text decoded."""
    if isinstance(tools, str):
        tools = _decoded(tools, "tools") if tools.strip() else None
    if not isinstance(tools, list | None):
        raise BadRow(f"has tools that {TOOLS}")
    schemas = [_decoded(tool, "tools") if isinstance(tool, str) else tool for tool in tools or ()]
    if not all(map(_is_schema, schemas)):
        raise BadRow(f"has tools that {TOOLS}")
    return [without_null_fields(schema, "properties") for schema in schemas] or None


def without_null_fields(value: Any, owner: str) -> Any:
    """Drop the null fields of each object that is named `owner`, within nested objects."""
    if not isinstance(value, dict):
        return value
    cleaned = {key: without_null_fields(item, owner) for key, item in value.items()}
    if isinstance(cleaned.get(owner), dict):
        cleaned[owner] = {key: item for key, item in cleaned[owner].items() if item is not None}
    return cleaned


def _is_schema(tool: Any) -> bool:
    function = (tool.get("function") or tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        return False
    name = function.get("name")
    return bool(name) and isinstance(name, str) and isinstance(function.get("parameters"), dict | None)


def describe_messages(messages: list[Any]) -> tuple[list[str], tuple[str, ...], bool]:
    """Check each message. Return their pieces of text, their order of roles, and whether they ask nothing."""
    texts = []
    roles = []
    is_empty = True
    for message in messages:
        role = message.get("role") if isinstance(message, dict) else None
        if not isinstance(role, str):
            raise BadRow(f"has a prompt that {MESSAGES}")
        if role not in ROLES:
            raise BadRow(f"has a message with the role {role!r:.40}. The roles are {', '.join(ROLES)}.")
        content = message.get("content")
        text, has_images = (content, False) if isinstance(content, str) else _describe_parts(content, role)
        texts.append(text)
        if has_images:
            role += " with images"
            is_empty = False
        if len(message) > 2 or "content" not in message:
            calls = _checked_extras(message)
            texts += strings_in(calls)
            role += f" with {len(calls)} calls" if calls else ""
        roles.append(role)
        # A system message does not make up for a user's empty one.
        if text and not text.isspace() and (role != "system" or len(messages) == 1):
            is_empty = False
    return texts, tuple(roles), is_empty


def _describe_parts(content: Any, role: str) -> tuple[str, bool]:
    """Check content that is not one text. Return its text, and whether it has images."""
    has_images = any(map(is_image_part, as_parts(content)))
    if has_images and role not in SEEING_ROLES:
        raise BadRow(f"has an image in the {role} message. Only a user's or a tool's can have one.")
    try:
        return text_of(content), has_images
    except UserError:
        raise BadRow(NEITHER_TEXT_NOR_IMAGE) from None


def _checked_extras(message: Record) -> list[Record]:
    """Check what a message has beside its role and its content. Return its tool calls."""
    if unshown := sorted(key for key in UNSHOWN_KEYS.intersection(message) if message[key]):
        raise BadRow(f"has a message with {unshown[0]!r}. Only its content and its tool_calls would reach the model.")
    if not message.get("tool_calls") and "content" not in message:
        raise BadRow(f"has a prompt that {MESSAGES}")
    try:
        return [plain_call(call) for call in message.get("tool_calls") or ()]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise BadRow("has tool_calls that are not a list of calls, each with a name and arguments.") from None


def _empty() -> BadRow:
    return BadRow("has an empty prompt. Fill it in, or remove the row.")


def _decoded(text: str, what: str) -> Any:
    try:
        return load_json(text)
    except BadRow as problem:
        raise BadRow(f"has {what} as text that {problem} Write such a cell with json.dumps.") from None
