"""Which columns hold the prompt, the label and the tools, and what each of them may hold."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from rl.data.blocks import BadRow, Record, load_json
from rl.samples import Row
from rl.tool_calls import plain_call

PROMPT_KEYS = ("prompt", "messages", "question", "problem")
LABEL_KEYS = ("label", "reward_model.ground_truth", "answer", "ground_truth")
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
KNOWN_COLUMNS = ("tools", "metadata")
GSM8K_ENDING = re.compile(r"\n#### *(\S.*)\s*\Z")
MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*["'](role|content|tool_calls|name(?=.*["']role["']))["']\s*:""", re.DOTALL
)
MESSAGES = 'must be text or a list of messages such as {"role": "user", "content": "..."}.'
TOOLS = 'must be a list of JSON schemas such as {"type": "function", "function": {"name": "...", "parameters": {}}}.'

type Key = tuple[str, ...]  # the way to a value, as the file spells it


@dataclass(frozen=True)
class Layout:
    prompt: Key
    label: Key  # empty if there is none
    tools: str
    ends_like_gsm8k: bool  # the label may be a worked solution with the answer on its last line

    @classmethod
    def of(cls, first: Record, prompt_key: str | None, label_key: str | None) -> "Layout":
        prompt = _choose(first, prompt_key, PROMPT_KEYS, "--prompt-key")
        label = _choose(first, label_key, LABEL_KEYS, "--label-key")
        if not prompt:
            raise BadRow(f"has no prompt column among {_listed(first)}. Name it with --prompt-key.")
        (tools,) = _spelling(first, "tools") or ("tools",)
        return cls(prompt, label, tools, label_key is None and fold(".".join(label)) == "answer")

    def read(self, record: Record, exact: bool = True) -> tuple[Any, Any, list[Record] | None]:
        """The prompt, the label and the tools, with JSON text decoded. The prompt is left to `describe_prompt`."""
        prompt = _value(record, self.prompt)
        if isinstance(prompt, str) and MESSAGES_AS_TEXT.match(prompt):
            prompt = _decoded(prompt, "messages", exact)
        if not self.label and not record.keys().isdisjoint(LABEL_KEYS):
            stray = next(key for key in LABEL_KEYS if key in record)
            raise BadRow(f"has {stray!r}, which the first row lacks. Give every row a label, or none.")
        label = _value(record, self.label) if self.label else None
        return prompt, label, _checked_tools(tools, exact) if (tools := record.get(self.tools)) else None

    def row(self, record: Record, source: str, pads_with_nulls: bool) -> Row:
        if pads_with_nulls:
            padded = (self.prompt[0], self.tools)
            record = {
                key: _without_nulls(v) if key in padded and isinstance(v, list) else v for key, v in record.items()
            }
        prompt, label, tools = self.read(record)
        if not isinstance(prompt, str):
            prompt = [{"content": ""} | {key: v for key, v in message.items() if v is not None} for message in prompt]
        if self.ends_like_gsm8k and isinstance(label, str) and (ending := GSM8K_ENDING.search(label)):
            label = ending[1].rstrip()
        metadata = {
            fold(key) if fold(key) in KNOWN_COLUMNS and fold(key) not in record else key: value
            for key, value in record.items()
            if (key,) not in (self.prompt, self.label) and key != self.tools
        }
        return Row(prompt, label, metadata | {"tools": tools} if tools else metadata, source)


def describe_prompt(prompt: Any) -> tuple[str, tuple[str, ...]]:
    """Checks a prompt, and returns all its text and its order of roles."""
    roles: tuple[str, ...] = ()
    if isinstance(prompt, str):
        text = prompt
    elif isinstance(prompt, list) or prompt is None:
        text, roles = _describe_messages(prompt or [])
    else:
        hint = ' From pandas, save with orient="records".' if isinstance(prompt, dict) and "0" in prompt else ""
        raise BadRow(f"has a prompt that {MESSAGES}{hint}")
    if not text or text.isspace():
        raise BadRow("has an empty prompt. Fill it in, or remove the row.")
    return text, roles


def _describe_messages(messages: list[Any]) -> tuple[str, tuple[str, ...]]:
    texts, roles = [], []
    for message in messages:
        if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
            raise BadRow(f"has a prompt that {MESSAGES}")
        if role not in ROLES:
            raise BadRow(f"has a message with the role {role!r:.40}. The roles are {', '.join(ROLES)}.")
        if calls := message.get("tool_calls"):
            try:
                texts.append(str([plain_call(call) for call in calls]))
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                raise BadRow("has tool_calls that are not a list of calls, each with a name and arguments.") from None
        elif "content" not in message:
            raise BadRow(f"has a prompt that {MESSAGES}")
        content = message.get("content")
        texts.append(content if isinstance(content, str) else _joined_parts(content))
        roles.append(f"{role} with calls" if calls else role)
    if roles and roles[-1] == "assistant":
        raise BadRow("has a prompt that ends with the assistant's answer. Remove that message: the model writes it.")
    return "\n".join(texts), tuple(roles)


def is_usable_label(label: Any) -> bool:
    """Numbers that are not finite were read as None."""
    if isinstance(label, str):
        return bool(label.strip())
    if isinstance(label, list):
        return bool(label) and all(not isinstance(item, list) and is_usable_label(item) for item in label)
    return type(label) in (int, float)


def fold(name: str) -> str:
    return name.strip().casefold()


def as_object(value: Any) -> Any:
    """The object that a cell holds as JSON text; any other value as it is."""
    if isinstance(value, str) and value.startswith("{"):
        with suppress(BadRow):
            return load_json(value)
    return value


def _choose(record: Record, given: str | None, usual: Sequence[str], flag: str) -> Key:
    if given is None:
        return next((key for name in usual if (key := _spelling(record, name))), ())
    if not (key := _spelling(record, given)):
        hint = "".join(f" Did you mean {name!r}?" for name in get_close_matches(given, list(record), n=1))
        raise BadRow(f"has no {given!r}, which {flag} names; its columns are {_listed(record)}.{hint}")
    return key


def _spelling(record: Any, name: str) -> Key:
    """The exact name wins over one in other letter case, and a column with a dot in its name over nesting."""
    if not isinstance(record, dict):
        return ()
    if name in record:
        return (name,)
    if len(alike := [key for key in record if fold(key) == fold(name)]) > 1:
        raise BadRow(f"has both {alike[0]!r} and {alike[1]!r}. Rename one.")
    if alike:
        return (alike[0],)
    head, dot, rest = name.partition(".")
    if dot and (outer := _spelling(record, head)) and (inner := _spelling(as_object(record[outer[0]]), rest)):
        return outer + inner
    return ()


def _value(record: Record, key: Key) -> Any:
    try:
        if len(key) == 1:
            return record[key[0]]
        return as_object(_value(record, key[:-1]))[key[-1]]
    except (KeyError, TypeError):
        raise BadRow(f"has no {'.'.join(key)!r}, which the first row has; its columns are {_listed(record)}.") from None


def _listed(record: Record) -> str:
    return ", ".join(name[:40] for name in list(record)[:30]) or "none"


def _decoded(text: str, what: str, exact: bool) -> Any:
    try:
        return load_json(text, exact)
    except BadRow as problem:
        raise BadRow(f"has {what} as text that {problem} Write such a cell with json.dumps.") from None


def _checked_tools(tools: Any, exact: bool) -> list[Record] | None:
    if isinstance(tools, str):
        tools = _decoded(tools, "tools", exact) if tools.strip() else None
    if not isinstance(tools, list | None):
        raise BadRow(f"has tools that {TOOLS}")
    schemas = [_decoded(tool, "tools", exact) if isinstance(tool, str) else tool for tool in tools or ()]
    for tool in schemas:
        function = tool.get("function") or tool if isinstance(tool, dict) else None
        name, parameters = (
            (function.get("name"), function.get("parameters")) if isinstance(function, dict) else ("", None)
        )
        if not (name and isinstance(name, str) and isinstance(parameters, dict | None)):
            raise BadRow(f"has tools that {TOOLS}")
    return schemas or None


def _joined_parts(content: Any) -> str:
    parts = content if isinstance(content, list) else [] if content is None else [content]
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise BadRow("has a message that holds something other than text. Only text is trained.")
    return "".join(texts)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
