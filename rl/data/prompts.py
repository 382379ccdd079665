"""Rows as prompts: their lengths, and the order in which a run draws them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from lockstep.rl.backslashes import strings_in
from lockstep.rl.chat.checks import check_shown, check_text
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.data.rows import Rows
from lockstep.rl.errors import UserError
from lockstep.rl.samples import Prompt, Row
from lockstep.rl.seeds import derive_seed

MAX_EXACT_ROWS = 10_000
MAX_SURVEY_CHARACTERS = 4_000_000
MIN_SAMPLE = 20
MAX_SAMPLE = 2_000
MAX_WHOLE_CHARACTERS = 100_000  # of a longer prompt, the start is tokenized first
CUT_MARGIN = 1_000  # in tokens; cutting a text changes only the few next to the cut
MAX_SKIPPED = 10_000  # in a row, before a draw gives up


@dataclass(frozen=True)
class Survey:
    """What a run reports about its data. Lengths are in tokens, after the chat template."""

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
    is_max_estimate: bool  # the longest prompt was measured from its start alone
    metadata_only: tuple[str, ...] = ()  # the columns that the model is not shown

    def __str__(self) -> str:
        sample = f" in a sample of {self.num_measured:,}" if self.is_estimate else ""
        about = "an estimated " if self.is_estimate else ""
        longest = f"about {self.max_tokens:,}" if self.is_max_estimate else f"{self.max_tokens:,}"
        labels = f"labels from {self.label_key!r}" if self.label_key else "no labels"
        names = ", ".join(map(repr, self.metadata_only))
        unshown = f"; not shown to the model: {names:.300}" if names else ""
        return (
            f"{self.name}: {self.num_rows:,} rows, {self.num_unique:,} unique prompts; tokens{sample}: "
            f"min {self.min_tokens:,}, median {self.median_tokens:,}, p95 {self.p95_tokens:,}, "
            f"max {longest}; {about}{self.num_too_long:,} skipped as over {self.max_prompt_tokens:,}; "
            f"prompts from {self.prompt_key!r}, {labels}{unshown}"
        )


@dataclass(frozen=True)
class Measured:
    row: Row
    num_tokens: int
    prompt: Prompt | None  # None if it is so long that `num_tokens` was estimated from its start


@dataclass(frozen=True)
class PromptSet:
    """The prompts of a data set. A row is tokenized when it is drawn, so a large file does not delay the start."""

    rows: Rows
    chat: ChatFormat
    max_tokens: int
    shuffle: bool = True
    _huge: set[int] = field(default_factory=set, init=False, repr=False)  # rows that are not worth a second look

    def take(self, position: int, count: int, seed: int) -> tuple[list[Prompt], int]:
        """Return the next prompts of an endless stream, reshuffled on every pass, and the position after them."""
        prompts: list[Prompt] = []
        first = position
        while len(prompts) < count:
            epoch, index = divmod(position, len(self.rows))
            if self.shuffle:
                index = int(_order(len(self.rows), derive_seed(seed, "order", epoch))[index])
            if prompt := self._draw(index):
                prompts.append(prompt)
            position += 1
            if not prompts and position - first >= min(2 * len(self.rows), MAX_SKIPPED):
                which = "Every prompt" if position - first < MAX_SKIPPED else "Nearly every prompt"
                raise UserError(
                    f"{which} in {self.rows.spec} has over {self.max_tokens} tokens. Raise --max-prompt-tokens."
                )
        return prompts, position

    def check_template(self) -> None:
        """Refuse at the start any row that the chat template or the tokenizer would refuse or garble later."""
        for row in self.rows.one_of_each_shape():
            with _blaming(row):
                self.chat.render(row.prompt, row.tools)
                check_shown(self.chat, row.prompt)
        markups = [markup for markup in self.chat.markups if not markup.clue or markup.clue in self.rows.markup_clues]
        lost = self.chat.codec.lost_characters(self.rows.characters)
        if not markups and not lost:
            return
        template_columns = self.rows.layout.shown if self.rows.layout.template else ()
        for row in self.rows:
            with _blaming(row):
                check_text(row.prompt, row.tools, markups, lost)
                for text in strings_in([row.metadata.get(name) for name in template_columns]):
                    check_text(text, None, markups, ())

    def measure(self, row: Row, max_tokens: int) -> Measured:
        """Tokenize a row, or only its start once that is far over `max_tokens`."""
        with _blaming(row):
            quoted = self.chat.render_quoted(row.prompt, row.tools)
        size = MAX_WHOLE_CHARACTERS
        while size < len(quoted):
            num_tokens = len(self.chat.encode(quoted[:size]))
            if num_tokens > max_tokens + CUT_MARGIN:
                return Measured(row, num_tokens * len(quoted) // size, None)
            size *= 2
        tokens = self.chat.encode(quoted)
        return Measured(row, len(tokens), Prompt(row, self.chat.unquote(quoted), tokens))

    def survey(self) -> Survey:
        """Count the rows, and measure all of them or, in a large file, a fixed sample."""
        num_rows = len(self.rows)
        num_characters = sum(min(row.num_characters, MAX_WHOLE_CHARACTERS) for row in self.rows.checked)
        affordable = max(MIN_SAMPLE, num_rows * MAX_SURVEY_CHARACTERS // num_characters)
        num_measured = num_rows if num_rows <= min(MAX_EXACT_ROWS, affordable) else min(MAX_SAMPLE, affordable)
        lengths = []
        has_huge_rows = False
        for index in np.sort(np.random.RandomState(0).choice(num_rows, num_measured, replace=False)):
            measured = self.measure(self.rows[int(index)], self.max_tokens)
            lengths.append(measured.num_tokens)
            has_huge_rows = has_huge_rows or measured.prompt is None
        low, median, p95, high = map(int, np.percentile(lengths, [0, 50, 95, 100], method="inverted_cdf"))
        return Survey(
            name=self.rows.name,
            prompt_key=self.rows.layout.prompt_key,
            label_key=self.rows.layout.label_key,
            num_rows=num_rows,
            num_unique=len({row.prompt_hash for row in self.rows.checked}),
            num_too_long=round(sum(length > self.max_tokens for length in lengths) * num_rows / num_measured),
            max_prompt_tokens=self.max_tokens,
            min_tokens=low,
            median_tokens=median,
            p95_tokens=p95,
            max_tokens=high,
            num_measured=num_measured,
            is_estimate=num_measured < num_rows,
            is_max_estimate=has_huge_rows,
            metadata_only=tuple(self.rows.metadata_only),
        )

    def _draw(self, index: int) -> Prompt | None:
        """Return a row's prompt, or None if it is too long."""
        if index in self._huge:
            return None
        measured = self.measure(self.rows[index], self.max_tokens)
        if measured.prompt is None:
            self._huge.add(index)
        return measured.prompt if measured.num_tokens <= self.max_tokens else None


@contextmanager
def _blaming(row: Row) -> Iterator[None]:
    """Put the row's file and line before the message of a `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{row.source}: {error}") from None


@lru_cache(maxsize=2)
def _order(num_rows: int, seed: int) -> np.ndarray:
    return np.random.RandomState(seed % 2**32).permutation(num_rows)
