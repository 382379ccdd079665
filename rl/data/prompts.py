"""Rows as prompts: their lengths, and the order in which a run draws them."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from lockstep.rl.backslashes import strings_in
from lockstep.rl.chat.checks import check_shown, check_text
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.chat.images import with_pads
from lockstep.rl.data.epochs import num_steps, shuffled_index
from lockstep.rl.data.image_survey import ImageSurvey, survey_images
from lockstep.rl.data.mixture import Mixture
from lockstep.rl.data.rows import Rows
from lockstep.rl.errors import UserError
from lockstep.rl.samples import Prompt, Row

log = logging.getLogger(__name__)

MAX_EXACT_ROWS = 10_000
MAX_SURVEY_CHARACTERS = 4_000_000
MIN_SAMPLE = 20
MAX_SAMPLE = 2_000
MAX_WHOLE_CHARACTERS = 100_000  # of a longer prompt, the start is tokenized first
CUT_MARGIN = 1_000  # in tokens; cutting a text changes only the few next to the cut
MAX_SKIPPED = 10_000  # in a row, before a draw gives up
ADDED_TOKENS = 8  # more than a tokenizer puts around a text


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
    parts: tuple["Survey", ...] = ()  # of each source, if several are mixed
    images: ImageSurvey | None = None

    def __str__(self) -> str:
        sample = f" in a sample of {self.num_measured:,}" if self.is_estimate else ""
        about = "an estimated " if self.is_estimate else ""
        longest = f"about {self.max_tokens:,}" if self.is_max_estimate else f"{self.max_tokens:,}"
        labels = f"labels from {self.label_key!r}" if self.label_key else "no labels"
        names = ", ".join(map(repr, self.metadata_only))
        unshown = f"; not shown to the model: {names:.300}" if names else ""
        columns = f"; prompts from {self.prompt_key!r}, {labels}{unshown}"
        images = f"\n  {self.images}" if self.images else ""
        parts = "".join(f"\n  {replace(part, images=None)}" for part in self.parts)
        return (
            f"{self.name}: {self.num_rows:,} rows, {self.num_unique:,} unique prompts; tokens{sample}: "
            f"min {self.min_tokens:,}, median {self.median_tokens:,}, p95 {self.p95_tokens:,}, "
            f"max {longest}; {about}{self.num_too_long:,} skipped as over {self.max_prompt_tokens:,}"
            f"{' without their images' if self.images else ''}"
            f"{parts or columns}{images}"
        )


@dataclass(frozen=True)
class Measured:
    row: Row
    num_tokens: int
    prompt: Prompt | None  # None if it is so long that `num_tokens` was estimated from its start
    num_image_tokens: int = 0  # among `num_tokens`

    @property
    def num_text_tokens(self) -> int:
        """Those that --max-prompt-tokens limits. One image could take them all, so the context makes room for those."""
        return self.num_tokens - self.num_image_tokens


@dataclass(frozen=True)
class PromptSet:
    """The prompts of a data set. A row is tokenized when it is drawn, so a large file does not delay the start."""

    rows: Rows | Mixture
    chat: ChatFormat
    max_tokens: int
    shuffle: bool = True
    _huge: set[int] = field(default_factory=set, init=False, repr=False)  # rows that are not worth a second look

    def take(self, position: int, count: int, seed: int) -> tuple[list[Prompt], int]:
        """Return the next prompts of an endless stream, reshuffled on every pass, and the position after them."""
        prompts: list[Prompt] = []
        first = position
        while len(prompts) < count:
            index = shuffled_index(position, len(self.rows), seed) if self.shuffle else position % len(self.rows)
            if prompt := self._draw(index):
                prompts.append(prompt)
            position += 1
            if not prompts and position - first >= min(2 * len(self.rows), MAX_SKIPPED):
                which = "Every prompt" if position - first < MAX_SKIPPED else "Nearly every prompt"
                raise UserError(
                    f"{which} in {self.rows.spec} has over {self.max_tokens} tokens. Raise --max-prompt-tokens."
                )
        return prompts, position

    @cached_property
    def num_usable(self) -> int:
        """How many prompts a pass gives: the rows that are not too long. It renders them all."""
        if len(self.rows) > MAX_EXACT_ROWS:
            log.info("Counting the prompts that fit, among %s rows.", f"{len(self.rows):,}")
        return sum(map(self._fits, self.rows))

    def steps_for(self, epochs: float, prompts_per_step: int) -> int:
        """Return the steps that show each usable prompt once an epoch. The next pass fills up the last step."""
        return num_steps(epochs, self.num_usable, prompts_per_step)

    def room_for_images(self, max_total: int) -> int:
        """Return the most tokens that a row's images take. Refuse a row that they alone put over `max_total`."""
        most = 0
        for part in self.rows.parts:
            for index, checked in enumerate(part.checked):
                if not checked.images:
                    continue
                num_tokens = sum(image.num_tokens for image in self.chat.images.place(checked.images))
                most = max(most, num_tokens)
                if num_tokens + self.max_tokens > max_total:
                    self._check_total(part[index], max_total)
        return most

    def check_template(self) -> None:
        """Refuse at the start any row that the chat template or the tokenizer would refuse or garble later."""
        for part in self.rows.parts:
            check_prompts(part, self.chat)

    def measure(self, row: Row, max_tokens: int) -> Measured:
        """Tokenize a row, or only its start once that is far over `max_tokens`."""
        quoted = self._render(row)
        size = MAX_WHOLE_CHARACTERS
        while size < len(quoted):
            num_tokens = len(self.chat.encode(with_pads(quoted)[:size]))
            if num_tokens > max_tokens + CUT_MARGIN:
                return Measured(row, num_tokens * len(quoted) // size, None)
            size *= 2
        tokens = self.chat.encode(quoted)
        prompt = Prompt(row, self.chat.unquote(quoted), tokens, self.chat.place_images(row.prompt))
        return Measured(row, len(tokens), prompt, sum(image.num_tokens for image in prompt.images))

    def survey(self) -> Survey:
        """Count the rows, and measure all of them or, in a large file, a fixed sample."""
        num_rows = len(self.rows)
        parts = self.rows.parts
        checked = [row for part in parts for row in part.checked]
        num_characters = sum(min(row.num_characters, MAX_WHOLE_CHARACTERS) for row in checked)
        affordable = max(MIN_SAMPLE, num_rows * MAX_SURVEY_CHARACTERS // max(1, num_characters))
        num_measured = num_rows if num_rows <= min(MAX_EXACT_ROWS, affordable) else min(MAX_SAMPLE, affordable)
        lengths = []
        num_too_long = 0
        has_huge_rows = False
        for index in np.sort(np.random.RandomState(0).choice(num_rows, num_measured, replace=False)):
            measured = self.measure(self.rows[int(index)], self.max_tokens)
            lengths.append(measured.num_tokens)
            num_too_long += measured.num_text_tokens > self.max_tokens
            has_huge_rows = has_huge_rows or measured.prompt is None
        low, median, p95, high = map(int, np.percentile(lengths, [0, 50, 95, 100], method="inverted_cdf"))
        return Survey(
            name=self.rows.name,
            prompt_key=_joined(part.layout.prompt_key for part in parts),
            label_key=_joined(part.layout.label_key for part in parts) or None,
            num_rows=num_rows,
            num_unique=len({row.prompt_hash for row in checked}),
            num_too_long=round(num_too_long * num_rows / num_measured),
            max_prompt_tokens=self.max_tokens,
            min_tokens=low,
            median_tokens=median,
            p95_tokens=p95,
            max_tokens=high,
            num_measured=num_measured,
            is_estimate=num_measured < num_rows,
            is_max_estimate=has_huge_rows,
            metadata_only=tuple(dict.fromkeys(name for part in parts for name in part.metadata_only)),
            parts=tuple(replace(self, rows=part).survey() for part in parts) if len(parts) > 1 else (),
            images=survey_images(parts, self.chat.images),
        )

    def _render(self, row: Row) -> str:
        with blaming(row):
            return self.chat.render_quoted(row.prompt, row.tools)

    def _check_total(self, row: Row, max_total: int) -> None:
        measured = self.measure(row, self.max_tokens)
        if measured.num_text_tokens <= self.max_tokens and measured.num_tokens > max_total:
            raise UserError(
                f"{row.source} has {measured.num_tokens:,} tokens with its images, and the model's positions leave "
                f"{max_total:,} beside a response. Lower --max-image-pixels or --max-new-tokens, or remove the row."
            )

    def _fits(self, row: Row) -> bool:
        """Whether a draw would keep the row. No token is less than a byte, so most rows need no tokenizing."""
        if len(self.chat.codec.normalized(self._render(row)).encode()) + ADDED_TOKENS <= self.max_tokens:
            return True
        return self.measure(row, self.max_tokens).num_text_tokens <= self.max_tokens

    def _draw(self, index: int) -> Prompt | None:
        """Return a row's prompt, or None if it is too long."""
        if index in self._huge:
            return None
        measured = self.measure(self.rows[index], self.max_tokens)
        if measured.prompt is None:
            self._huge.add(index)
        return measured.prompt if measured.num_text_tokens <= self.max_tokens else None


def check_prompts(rows: Rows, chat: ChatFormat) -> None:
    """Refuse a prompt that the template leaves a part of, that is in chat markup, or that the tokenizer would lose."""
    for row in rows.one_of_each_shape():
        with blaming(row):
            chat.render(row.prompt, row.tools)
            check_shown(chat, row.prompt)
    markups = [markup for markup in chat.markups if not markup.clue or markup.clue in rows.markup_clues]
    lost = chat.codec.lost_characters(rows.characters)
    if not markups and not lost:
        return
    template_columns = rows.layout.shown if rows.layout.template else ()
    for row in rows:
        with blaming(row):
            check_text(row.prompt, row.tools, markups, lost)
            for text in strings_in([row.metadata.get(name) for name in template_columns]):
                check_text(text, None, markups, ())


@contextmanager
def blaming(row: Row) -> Iterator[None]:
    """Put the row's file and line before the message of a `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{row.source}: {error}") from None


def _joined(keys: Iterable[str | None]) -> str:
    return ", ".join(dict.fromkeys(filter(None, keys)))
