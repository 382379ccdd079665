"""Rows as prompts: their lengths, and the order in which a run draws them."""

import logging
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from rl.data.rows import Rows
from rl.errors import UserError
from rl.samples import Prompt, Row
from rl.seeds import derive_seed

if TYPE_CHECKING:
    from rl.chat import ChatFormat

log = logging.getLogger(__name__)

MAX_EXACT_ROWS, MAX_SURVEY_CHARACTERS = 10_000, 4_000_000
MIN_SAMPLE, MAX_SAMPLE = 20, 2_000
MAX_SKIPPED = 10_000  # in a row, before a draw gives up


@dataclass(frozen=True)
class Survey:
    """The counts of rows and unique prompts are always exact. Lengths are in tokens, after the chat template."""

    name: str
    prompt_key: str
    label_key: str | None
    num_rows: int
    num_unique: int
    num_too_long: int
    max_prompt_tokens: int
    min_tokens: int
    median_tokens: int
    p95_tokens: int
    max_tokens: int
    num_measured: int
    is_estimate: bool  # the lengths and `num_too_long` come from a sample of `num_measured` rows

    def __str__(self) -> str:
        sample, about = (f" in a sample of {self.num_measured:,}", "an estimated ") if self.is_estimate else ("", "")
        return (
            f"{self.name}: {self.num_rows:,} rows, {self.num_unique:,} unique prompts; tokens{sample}: "
            f"min {self.min_tokens:,}, median {self.median_tokens:,}, p95 {self.p95_tokens:,}, "
            f"max {self.max_tokens:,}; {about}{self.num_too_long:,} skipped as over {self.max_prompt_tokens:,}; "
            f"prompts from {self.prompt_key!r}, "
            + (f"labels from {self.label_key!r}" if self.label_key else "no labels")
        )


@dataclass(frozen=True)
class PromptSet:
    """Rows are tokenized when they are drawn, so a large file does not delay the start."""

    rows: Rows
    chat: "ChatFormat"
    max_tokens: int
    shuffle: bool = True

    def tokenize(self, row: Row) -> Prompt | None:
        """None if the prompt is too long."""
        prompt = self._prompt(row)
        return prompt if len(prompt.tokens) <= self.max_tokens else None

    def take(self, position: int, count: int, seed: int) -> tuple[list[Prompt], int]:
        """The next prompts of an endless stream, reshuffled on every pass, and the position after them."""
        prompts: list[Prompt] = []
        first = position
        while len(prompts) < count:
            epoch, index = divmod(position, len(self.rows))
            if self.shuffle:
                index = int(_order(len(self.rows), derive_seed(seed, "order", epoch))[index])
            if prompt := self.tokenize(self.rows[index]):
                prompts.append(prompt)
            position += 1
            if not prompts and position - first >= min(2 * len(self.rows), MAX_SKIPPED):
                raise self._too_long("Every prompt" if position - first < MAX_SKIPPED else "Nearly every prompt")
        return prompts, position

    def check_template(self) -> None:
        """Render one row for each order of roles, so that one that the template refuses cannot stop the run later."""
        for row in self.rows.one_of_each_shape():
            self.tokenize(row)

    def all(self) -> list[Prompt]:
        prompts = [prompt for row in self.rows if (prompt := self.tokenize(row))]
        if not prompts:
            raise self._too_long("Every prompt")
        if skipped := len(self.rows) - len(prompts):
            log.warning("Skipping %d prompts of over %d tokens in %s.", skipped, self.max_tokens, self.rows.spec)
        return prompts

    def survey(self) -> Survey:
        num_rows = len(self.rows)
        affordable = max(MIN_SAMPLE, num_rows * MAX_SURVEY_CHARACTERS // self.rows.num_characters)
        size = num_rows if num_rows <= min(MAX_EXACT_ROWS, affordable) else min(MAX_SAMPLE, affordable)
        sample = np.sort(np.random.RandomState(0).choice(num_rows, size, replace=False))
        lengths = np.array([len(self._prompt(self.rows[int(index)]).tokens) for index in sample])
        low, median, p95, high = map(int, np.percentile(lengths, [0, 50, 95, 100], method="inverted_cdf"))
        return Survey(
            name=self.rows.name,
            prompt_key=self.rows.prompt_key,
            label_key=self.rows.label_key,
            num_rows=num_rows,
            num_unique=num_rows - self.rows.num_duplicates,
            num_too_long=round(int((lengths > self.max_tokens).sum()) * num_rows / size),
            max_prompt_tokens=self.max_tokens,
            min_tokens=low,
            median_tokens=median,
            p95_tokens=p95,
            max_tokens=high,
            num_measured=size,
            is_estimate=size < num_rows,
        )

    def _prompt(self, row: Row) -> Prompt:
        try:
            rendered = self.chat.render(row.prompt, row.tools)
        except UserError as error:
            raise UserError(f"{row.source}: {error}") from None
        return Prompt(row, rendered, self.chat.encode(rendered))

    def _too_long(self, which: str) -> UserError:
        return UserError(f"{which} in {self.rows.spec} has over {self.max_tokens} tokens. Raise --max-prompt-tokens.")


@lru_cache(maxsize=2)
def _order(num_rows: int, seed: int) -> np.ndarray:
    return np.random.RandomState(seed % 2**32).permutation(num_rows)
