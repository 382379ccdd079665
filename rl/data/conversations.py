"""What a conversation or a completion for supervised training may hold, and its other spellings."""

import re
from typing import Any

from lockstep.rl.data.messages import decoded_prompt, describe_messages, without_null_fields
from lockstep.rl.data.records import BadRow, Record, load_json
from lockstep.rl.data.row_checks import check_backslashes, check_images_given

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_KEYS = ("weight", "step_loss_mask", "train", "training", "loss")  # OpenAI's, Miles' and others'
ASSISTANT_AS_TEXT = re.compile(r"""["']role["']\s*:\s*["']assistant["']""")
EXAMPLE = '{"role": "assistant", "content": "..."}'


def is_messages(value: Any) -> bool:
    """Whether a cell is meant as a list of messages."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and _has_role(value[0])


def as_messages(value: Any) -> list[Record]:
    """Return a conversation in OpenAI's spelling, with any reasoning as `reasoning_content`."""
    if not isinstance(value, list) or not all(isinstance(item, dict) and _has_role(item) for item in value):
        raise BadRow(f"has a conversation that is not a list of messages such as {EXAMPLE}.")
    messages = [message if "role" in message else _from_sharegpt(message) for message in value]
    return [_without_null_arguments(_with_reasoning(message)) for message in messages]


def completion_messages(value: Any) -> list[Record]:
    """Return a completion as messages. JSON that the assistant is to write stays text."""
    if isinstance(value, str) and ASSISTANT_AS_TEXT.search(value):
        value = decoded_prompt(value)
    if value is None or (isinstance(value, str | list) and not value):
        raise BadRow("has an empty completion. Fill it in, or remove the row.")
    if isinstance(value, str | int | float):
        return [{"role": "assistant", "content": str(value)}]
    messages = [value] if isinstance(value, dict) else value
    if not is_messages(messages):
        raise BadRow(f"has a completion that is neither text nor messages such as {EXAMPLE}. Write JSON as text.")
    return as_messages(messages)


def trained_indexes(messages: list[Record]) -> list[int]:
    """Return the indexes of the assistant's messages whose weight is not 0."""
    indexes = []
    for index, message in enumerate(messages):
        weight = next((message[key] for key in WEIGHT_KEYS if message.get(key) is not None), 1)
        if message["role"] != "assistant" or weight == 0:
            continue
        if weight != 1:
            raise BadRow(f"has a message with the weight {weight!r:.40}. It must be 1, or 0 to leave the turn out.")
        if index and messages[index - 1]["role"] == "assistant":
            raise BadRow("has two messages of the assistant in a row, which the model never writes. Join them.")
        indexes.append(index)
    if not indexes:
        describe_messages(messages)  # a misspelt role is the likelier cause
        raise BadRow("has no turn of the assistant to train on. Add one whose weight is not 0, or remove the row.")
    return indexes


def checked_completion(messages: list[Record]) -> list[Record]:
    """Check the messages that follow a prompt as a prompt's are checked. Return them, each with a content."""
    texts, _, _ = describe_messages(messages)
    check_images_given(messages)
    for text in texts:
        check_backslashes("completion", text)
    return [{"content": ""} | message for message in messages]


def _has_role(message: Record) -> bool:
    return isinstance(message.get("role", message.get("from")), str)


def _from_sharegpt(message: Record) -> Record:
    others = {key: value for key, value in message.items() if key not in ("from", "value")}
    speaker = message["from"]
    value = message.get("value")
    if speaker != "function_call":
        return others | {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": value}
    try:
        calls = load_json(value) if isinstance(value, str) else value
    except BadRow as problem:
        raise BadRow(f"has a function_call that {problem}") from None
    return others | {"role": "assistant", "content": "", "tool_calls": calls if isinstance(calls, list) else [calls]}


def _without_null_arguments(message: Record) -> Record:
    """Arrow pads each call with the other calls' arguments, and rows keep those nulls when they are exported."""
    if not isinstance(message.get("tool_calls"), list):
        return message
    return message | {"tool_calls": [without_null_fields(call, "arguments") for call in message["tool_calls"]]}


def _with_reasoning(message: Record) -> Record:
    """Keep the reasoning under the key that templates read, and only if there is any."""
    if message.keys().isdisjoint(REASONING_KEYS):
        return message
    others = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    given = [message[key] for key in REASONING_KEYS if message.get(key)]
    if not all(isinstance(reasoning, str) for reasoning in given):
        raise BadRow("has a message whose reasoning is not text.")
    reasonings = {reasoning for reasoning in given if reasoning.strip()}
    if len(reasonings) > 1:
        raise BadRow(f"has a message with different texts in two of {', '.join(REASONING_KEYS)}. Keep one.")
    check_backslashes("reasoning", given)
    return others | {"reasoning_content": reasonings.pop()} if reasonings else others
