"""What a chat template is told about thinking, and the two places in which a message may have its reasoning."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from lockstep.rl.chat.pieces import CLOSE_THINKING, OPEN_THINKING
from lockstep.rl.config import ReasoningEffort


@dataclass(frozen=True)
class ThinkingOptions:
    """Variables of Qwen's templates, under the names that they have there. None leaves one to the template."""

    enable_thinking: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    preserve_thinking: bool | None = None

    def variables(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def overridden_by(self, other: "ThinkingOptions") -> Self:
        return replace(self, **other.variables())

    def unread_by(self, template: str) -> list[str]:
        """Return the variables that are set, and of which the template's source knows nothing."""
        return [name for name in self.variables() if name not in template]


def split_reasoning(content: str) -> tuple[str, str]:
    """Divide an assistant's content into reasoning and answer. As in the endpoint, the first closing tag counts."""
    before, closing, answer = content.partition(CLOSE_THINKING)
    if not closing:
        return "", content
    return before.strip().removeprefix(OPEN_THINKING).strip(), answer.lstrip("\n")


def with_reasoning_spelled_out(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Move the reasoning from its own field to the start of the content, in Qwen's form."""
    reasoning = message.get("reasoning_content")
    if not reasoning:
        return message
    others = {key: value for key, value in message.items() if key != "reasoning_content"}
    return others | {"content": f"{OPEN_THINKING}\n{reasoning.strip()}\n{CLOSE_THINKING}\n\n{message['content']}"}


def with_reasoning_apart(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Move an assistant's reasoning from the start of the content to its own field."""
    if message["role"] != "assistant" or message.get("reasoning_content") or CLOSE_THINKING not in message["content"]:
        return message
    reasoning, answer = split_reasoning(message["content"])
    return {**message, "reasoning_content": reasoning, "content": answer}
