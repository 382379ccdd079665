"""Cuts a conversation into the assistant's turns, each as the sampler would see it and draw it.

A turn's prompt is the template's text for the earlier messages, with the generation prompt. Its response is what the
template adds to that text once the turn is there, up to the stop token. No message's text is searched for a marker:
the names of stop tokens are quoted in it, so the first one that is left is the template's.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.chat.pieces import closes_thinking, opens_thinking
from lockstep.rl.chat.thinking import split_reasoning, with_reasoning_spelled_out
from lockstep.rl.chat.tool_calls import Schemas
from lockstep.rl.errors import UserError
from lockstep.rl.samples import Messages

THINK_TAG = re.compile(r"</?think>")


@dataclass(frozen=True)
class Turn:
    """One turn of the assistant. Both texts are quoted, as `ChatFormat.encode` takes them."""

    prompt: str
    response: str  # without the stop token
    stop_token: int
    has_reasoning: bool  # in the data, even if the thinking mode leaves it out

    @property
    def opens_thinking(self) -> bool:
        return opens_thinking(self.prompt) or self.response.startswith("<think>")  # Qwen3 writes the tag itself

    @property
    def closes_thinking(self) -> bool:
        return closes_thinking(self.prompt)


class TurnSplitter:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        names = {chat.codec.decode([token]): token for token in chat.stop_tokens}
        self._stop_tokens = {name: token for name, token in names.items() if name}
        self._stop = re.compile("|".join(map(re.escape, self._stop_tokens)) or "(?!)")

    def split(self, conversation: Messages, trained: Sequence[int], tools: Schemas | None = None) -> list[Turn]:
        """Return the turns of the assistant's messages whose indexes are in `trained`."""
        messages = self._chat.messages(conversation)
        num_added = len(messages) - len(conversation)  # the run's system prompt
        shown = list(map(_without_reasoning, messages)) if self._chat.thinking is False else messages
        turns = []
        for index in (place + num_added for place in trained):
            try:
                self._check_text(messages[index])
                turns.append(self._turn(shown[:index], shown[index], tools, _has_reasoning(messages[index])))
            except UserError as error:
                roles = [message["role"] for message in messages]
                if roles.count("assistant") == 1:
                    raise
                number = roles[: index + 1].count("assistant")
                raise UserError(f"{error} This is the assistant's turn {number}.") from None
        return turns

    def _turn(self, earlier: Messages, message: Mapping[str, Any], tools: Schemas | None, has_reasoning: bool) -> Turn:
        if not message["content"].rpartition("</think>")[2].strip() and not message.get("tool_calls"):
            raise UserError('The assistant has no answer and no tool call. Fill it in, or give it "weight": 0.')
        if not (self._chat.template and self._chat.template.shows_reasoning):
            message = with_reasoning_spelled_out(message)
        if self._chat.template is None:
            return self._raw_turn(earlier, message, tools, has_reasoning)
        prompt = self._chat.render_quoted(earlier, tools)
        whole = self._chat.render_quoted([*earlier, message], tools, add_generation_prompt=False)
        if not whole.startswith(prompt):
            raise UserError(self._why_no_continuation(prompt, has_reasoning))
        stop = self._stop.search(whole, len(prompt))
        if not stop:
            raise UserError(
                "The chat template ends the assistant's turn with no stop token, so the model would never learn to "
                "stop. Put the end token after the assistant's message in the model's chat_template.jinja."
            )
        response = whole[len(prompt) : stop.start()]
        _check_nothing_lost(message, self._chat.unquote(response))
        return Turn(prompt, response, self._stop_tokens[stop[0]], has_reasoning)

    def _raw_turn(
        self, earlier: Messages, message: Mapping[str, Any], tools: Schemas | None, has_reasoning: bool
    ) -> Turn:
        """Return the turn of a model without a chat template: the completion as it is, and the end token."""
        if len(earlier) > 1 or message.get("tool_calls"):
            raise UserError("The model has no chat template, so a row must be one prompt and one completion, as text.")
        end = self._chat.tokenizer.eos_token_id
        if end is None:
            raise UserError("The model has no chat template and no eos_token, so nothing could end a completion.")
        prompt = self._chat.render_quoted(earlier[0]["content"], tools)
        return Turn(prompt, self._chat.quoted(message)["content"], end, has_reasoning)

    def _check_text(self, message: Mapping[str, Any]) -> None:
        """Refuse an assistant's message that would teach something other than what it means."""
        content = message["content"].strip()
        reasoning = message.get("reasoning_content") or ""
        if ending := next(filter(content.endswith, self._stop_tokens), None):
            raise UserError(f"The answer ends with {ending}, which would be trained as text. Remove it: it is added.")
        if THINK_TAG.search(reasoning):
            raise UserError("The reasoning_content holds <think> or </think>. Remove the tags: they are added.")
        if reasoning and content.startswith("<think>"):
            raise UserError("The assistant has both a reasoning_content and <think> in its content. Keep one.")
        if content.startswith("<think>") and "</think>" not in content:
            raise UserError("The assistant's <think> is never closed, as if it was cut short. Remove the row.")

    def _why_no_continuation(self, prompt: str, has_reasoning: bool) -> str:
        if has_reasoning and closes_thinking(prompt):
            return (
                "The assistant has reasoning, and this model does not think by default. Pass --thinking true to train "
                "on the reasoning, or --thinking false to leave it out."
            )
        return (
            "The chat template's text for this turn does not continue its generation prompt "
            f"({self._chat.unquote(prompt)[-60:]!r}), so the model could never write it. Give the model a "
            "chat_template.jinja in which it does."
        )


def _has_reasoning(message: Mapping[str, Any]) -> bool:
    inline, _ = split_reasoning(message["content"])
    return bool(message.get("reasoning_content") or inline)


def _without_reasoning(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if message["role"] != "assistant":
        return message
    kept = {key: value for key, value in message.items() if key != "reasoning_content"}
    _, answer = split_reasoning(message["content"])
    return kept | {"content": answer}


def _check_nothing_lost(message: Mapping[str, Any], response: str) -> None:
    """Refuse a response that lacks a part of its message, but for the white space."""
    pieces = [message.get("reasoning_content") or "", *THINK_TAG.split(message["content"])]
    pieces += [call["function"]["name"] for call in message.get("tool_calls") or ()]
    for piece in pieces:
        if piece.strip() not in response and "".join(piece.split()) not in "".join(response.split()):
            raise UserError(
                f"The chat template leaves {piece.strip()!r:.60} out of the assistant's turn. "
                "Remove that text, or any stray <think> or </think> around it."
            )
