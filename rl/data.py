"""Prompt files, and the order in which a run draws from them."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rl.chat import ChatFormat, content_texts
from rl.errors import UserError
from rl.samples import Prompt, Row
from rl.seeds import derive_seed

log = logging.getLogger(__name__)

PROMPT_KEYS = ("prompt", "messages", "question", "problem")
LABEL_KEYS = ("label", "reward_model.ground_truth", "answer")
GSM8K_ENDING = re.compile(r"\n#### *(.+?)\s*$")
_ABSENT = object()


def read_rows(path: Path, prompt_key: str | None = None, label_key: str | None = None) -> list[Row]:
    """The first row decides the keys that are not given. Without a label column every label is None."""
    rows: list[Row] = []
    finds_label = label_key is None
    for source, record in _records(path):
        if not rows:
            prompt_key = prompt_key or _first_present(record, PROMPT_KEYS)
            label_key = label_key or _first_present(record, LABEL_KEYS)
        if prompt_key is None:
            raise UserError(f"{source} has no prompt column among {', '.join(record)}. Name it with --prompt-key.")
        prompt, label = _column(record, prompt_key, source), label_key and _column(record, label_key, source)
        _check_prompt(prompt, f"{source}: {prompt_key}")
        # Raw GSM8K has the worked solution in `answer`, and the label on its last line.
        if finds_label and label_key == "answer" and isinstance(label, str) and (end := GSM8K_ENDING.search(label)):
            label = end[1]
        metadata = {key: value for key, value in record.items() if key not in (prompt_key, label_key)}
        rows.append(Row(prompt, label, metadata, source))
    if not rows:
        raise UserError(f"{path} has no rows.")
    return rows


def _records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.removeprefix(b"\xef\xbb\xbf").strip():
                    continue
                source = f"{path}, line {number}"
                try:
                    record = json.loads(line.decode("utf-8-sig"))
                except (ValueError, RecursionError) as error:
                    reason = error.msg if isinstance(error, json.JSONDecodeError) else error
                    raise UserError(f"{source} is not JSON ({reason}). Data is UTF-8, one object a line.") from None
                if not isinstance(record, dict):
                    raise UserError(f"{source} is a {type(record).__name__}. Data is one JSON object a line.")
                yield source, record
    except OSError as error:
        raise UserError(f"The data file {path} cannot be read: {error.strerror}.") from None


def _find(record: Mapping[str, Any], key: str) -> Any:
    if key in record:
        return record[key]
    head, _, rest = key.partition(".")
    return _find(record[head], rest) if isinstance(record.get(head), Mapping) else _ABSENT


def _first_present(record: Mapping[str, Any], keys: Sequence[str]) -> str | None:
    return next((key for key in keys if _find(record, key) is not _ABSENT), None)


def _column(record: Mapping[str, Any], key: str, source: str) -> Any:
    if (value := _find(record, key)) is _ABSENT:
        raise UserError(f"{source} has no {key!r}; its columns are {', '.join(record)}.")
    return value


def _check_prompt(prompt: Any, where: str) -> None:
    texts: list[Any]
    if isinstance(prompt, str):
        texts = [prompt]
    elif isinstance(prompt, list) and all(isinstance(m, dict) and {"role", "content"} <= m.keys() for m in prompt):
        texts = [text for message in prompt for text in content_texts(message["content"])]
    else:
        raise UserError(f"{where} must be text or a list of messages, each with a role and a content.")
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"{where} holds something other than text. Only text is trained.")
    if not "".join(texts).strip():
        raise UserError(f"{where} is empty.")
    if re.search("[\ud800-\udfff]", "".join(texts)):
        raise UserError(f"{where} holds half of a surrogate pair, which no tokenizer can read.")


@dataclass(frozen=True)
class PromptSet:
    """Rows are tokenized when they are drawn, so a large file does not delay the start."""

    rows: Sequence[Row]
    chat: ChatFormat
    max_tokens: int

    def tokenize(self, row: Row) -> Prompt | None:
        """None if the prompt is too long."""
        try:
            rendered = self.chat.render(row.prompt)
        except UserError as error:
            raise UserError(f"{row.source}: {error}") from None
        tokens = self.chat.encode(rendered)
        return Prompt(row, rendered, tokens) if len(tokens) <= self.max_tokens else None

    def take(self, position: int, count: int, seed: int) -> tuple[list[Prompt], int]:
        """The next prompts of an endless stream, reshuffled on every pass, and the position after them."""
        prompts: list[Prompt] = []
        order, first = None, position
        while len(prompts) < count:
            epoch, index = divmod(position, len(self.rows))
            if order is None or index == 0:
                order = np.random.RandomState(derive_seed(seed, "order", epoch) % 2**32).permutation(len(self.rows))
            if prompt := self.tokenize(self.rows[order[index]]):
                prompts.append(prompt)
            position += 1
            if not prompts and position - first >= 2 * len(self.rows):
                raise self._all_too_long()
        return prompts, position

    def check_template(self) -> None:
        """Render one row for each order of roles, so that one that the template refuses cannot stop the run later."""
        shapes = {
            "" if isinstance(r.prompt, str) else str([m["role"] for m in r.prompt]): r for r in reversed(self.rows)
        }
        for row in shapes.values():
            self.tokenize(row)

    def all(self) -> list[Prompt]:
        prompts = [prompt for row in self.rows if (prompt := self.tokenize(row))]
        if not prompts:
            raise self._all_too_long()
        if skipped := len(self.rows) - len(prompts):
            log.warning("Skipping %d prompts of over %d tokens in %s.", skipped, self.max_tokens, self._file())
        return prompts

    def _file(self) -> str:
        return self.rows[0].source.rpartition(", line ")[0]

    def _all_too_long(self) -> UserError:
        return UserError(
            f"Every prompt in {self._file()} has over {self.max_tokens} tokens. Raise --max-prompt-tokens."
        )
