"""Which columns of a row for supervised training make its prompt, and which its completion."""

from dataclasses import dataclass, replace
from typing import Any

from lockstep.rl.data.columns import Key, find_key, fold, listed, value_at
from lockstep.rl.data.conversations import (
    as_messages,
    checked_completion,
    completion_messages,
    is_messages,
    trained_indexes,
)
from lockstep.rl.data.image_places import count_places, place_images
from lockstep.rl.data.layout import PROMPT_KEYS, choose_key, without_nulls
from lockstep.rl.data.messages import decoded_prompt
from lockstep.rl.data.question_parts import is_blank
from lockstep.rl.data.records import BadRow, FileRow, Record
from lockstep.rl.errors import UserError

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
SFT_PROMPT_KEYS = (*PROMPT_KEYS, "conversations", "conversation", "instruction", "query", "input")
COMPLETION_KEYS = ("completion", "response", "output", "solution", "answer")  # beside another, `answer` is the label


class NoCompletions(UserError):
    """A source has prompts and nothing that answers them."""


@dataclass(frozen=True)
class CompletionLayout:
    prompt: Key  # empty only with a template
    completion: Key  # empty if the prompt's column holds whole conversations
    alpaca_input: Key = ()  # the column that follows the instruction

    @classmethod
    def of(
        cls, row: FileRow, prompt_key: str | None, completion_key: str | None, has_template: bool
    ) -> "CompletionLayout":
        """Work out a file's layout from its first row and the user's flags."""
        first = row.record
        if completion_key is None:
            conversation = choose_key(first, prompt_key, CONVERSATION_KEYS, "--prompt-key")
            is_whole = _roles(first, conversation)[-1:] == ["assistant"]
            if is_whole and fold(conversation[-1]) != "prompt":
                return cls(conversation, ())

        prompt = choose_key(first, prompt_key, SFT_PROMPT_KEYS, "--prompt-key")
        completion = choose_key(first, completion_key, COMPLETION_KEYS, "--completion-key")
        if not prompt and not has_template:
            raise BadRow(
                f"has no conversation and no prompt among {listed(first)}. Name the column with --prompt-key or "
                "--prompt-template."
            )
        if not completion and "assistant" not in _roles(first, prompt):
            raise NoCompletions(
                f"{row.source} has no message of the assistant, and no completion column among {listed(first)}. "
                "Name that with --completion-key."
            )
        if completion == prompt:
            raise BadRow(f"would have {'.'.join(prompt)!r} as both its prompt and its completion. Name another column.")
        is_alpaca = fold(".".join(prompt)) == "instruction" and not has_template
        alpaca_input = (find_key(first, "input") or find_key(first, "query") or ("input",)) if is_alpaca else ()
        return cls(prompt, completion, () if alpaca_input == completion else alpaca_input)

    def split(self, row: FileRow) -> tuple[FileRow, list[Record]]:
        """Return the row as a prompt for RL, and the messages that follow that prompt, with their images."""
        row, completion, untrained = self.cut(row)
        later = completion + untrained
        if num_later := count_places(later) if row.column_images else 0:
            earlier = row.column_images[:-num_later]
            completion = place_images(later, row.column_images[-num_later:], len(earlier))[: len(completion)]
            row = replace(row, column_images=earlier)
        return row, checked_completion(completion)

    def cut(self, row: FileRow) -> tuple[FileRow, list[Record], list[Record]]:
        """Return the row as a prompt, the messages up to the last one that is trained, and any after that."""
        prompt = decoded_prompt(_cell(row, self.prompt)) if self.prompt else None
        if self.completion:
            messages = completion_messages(_cell(row, self.completion))
            completion = messages[: trained_indexes(messages)[-1] + 1]
            untrained = messages[len(completion) :]
            prompt = as_messages(prompt) if is_messages(prompt) else self._with_input(prompt, row.record)
        else:
            messages = as_messages(prompt)
            trained = trained_indexes(messages)
            if trained[0] == 0:
                raise BadRow('begins with a message of the assistant, which answers nothing. Give it "weight": 0.')
            prompt = messages[: trained[-1]]
            completion = [messages[trained[-1]]]
            untrained = messages[trained[-1] + 1 :]
        record = row.record | {".".join(self.prompt): prompt} if self.prompt else row.record
        return replace(row, record=record), completion, untrained

    def _with_input(self, instruction: Any, record: Record) -> Any:
        text = record.get(self.alpaca_input[0]) if self.alpaca_input else None
        if isinstance(instruction, str) and isinstance(text, str | int | float) and not is_blank(text):
            return f"{instruction}\n\n{text}"
        return instruction


def _cell(row: FileRow, key: Key) -> Any:
    value = value_at(row.record, key)
    return without_nulls(value) if row.is_padded else value


def _roles(record: Record, key: Key) -> list[str]:
    """Return the roles of the messages in a column, or none if it holds something else."""
    value = decoded_prompt(without_nulls(value_at(record, key))) if key else None
    return [message["role"] for message in as_messages(value)] if is_messages(value) else []
