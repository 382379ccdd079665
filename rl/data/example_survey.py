"""What a run of supervised training reports about its data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.rl.chat.sequences import TrainingSequence
from lockstep.rl.chat.turns import Turn
from lockstep.rl.data.demonstrations import Demonstrations
from lockstep.rl.data.image_survey import ImageSurvey

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class RowSize:
    longest: int  # the tokens of its longest sequence
    num_sequences: int
    num_trained_tokens: int
    num_turns: int
    num_empty_thoughts: int  # turns with no reasoning, of a model that is set to think
    num_dropped_thoughts: int  # turns whose reasoning --thinking false leaves out

    @classmethod
    def of(cls, turns: Sequence[Turn], sequences: Sequence[TrainingSequence]) -> "RowSize":
        return cls(
            longest=max(sequence.num_tokens for sequence in sequences),
            num_sequences=len(sequences),
            num_trained_tokens=sum(sequence.num_trained_tokens for sequence in sequences),
            num_turns=len(turns),
            num_empty_thoughts=sum(turn.opens_thinking and not turn.has_reasoning for turn in turns),
            num_dropped_thoughts=sum(turn.closes_thinking and turn.has_reasoning for turn in turns),
        )


@dataclass(frozen=True)
class ExampleSurvey:
    """Exact figures. Turns, sequences and tokens are of the rows that fit. A row is as long as its longest sequence."""

    name: str
    num_rows: int
    num_too_long: int
    length_limit: int
    num_turns: int
    num_sequences: int
    num_trained_tokens: int
    num_empty_thoughts: int
    num_dropped_thoughts: int
    min_tokens: int
    median_tokens: int
    p95_tokens: int
    max_tokens: int
    columns: str  # which are read as what; empty if several sources are mixed
    parts: tuple["ExampleSurvey", ...]  # of each source, if several are mixed
    images: ImageSurvey | None = None

    def __str__(self) -> str:
        parts = "".join(f"\n  {part}" for part in self.parts)
        images = f"\n  {self.images}" if self.images else ""
        return (
            f"{self.name}: {self.num_rows:,} rows, {self.num_too_long:,} skipped as over {self.length_limit:,} tokens; "
            f"{self.num_trained_tokens:,} trained tokens in {self.num_turns:,} turns and {self.num_sequences:,} "
            f"sequences; tokens a row: min {self.min_tokens:,}, median {self.median_tokens:,}, "
            f"p95 {self.p95_tokens:,}, max {self.max_tokens:,}{parts or f'; {self.columns}'}{images}"
        )


def survey_of(parts: Sequence[Demonstrations], sizes: Sequence[Sequence[RowSize]], limit: int) -> ExampleSurvey:
    """Sum up the `sizes` of each part's rows."""
    num_rows = sum(map(len, parts))
    usable = [size for own in sizes for size in own if size.longest <= limit]
    lengths = [size.longest for size in usable] or [0]
    low, median, p95, high = map(int, np.percentile(lengths, [0, 50, 95, 100], method="inverted_cdf"))
    is_mixed = len(parts) > 1
    mixed = zip(parts, sizes, strict=True) if is_mixed else ()
    return ExampleSurvey(
        name="+".join(part.name for part in parts),
        num_rows=num_rows,
        num_too_long=num_rows - len(usable),
        length_limit=limit,
        num_turns=sum(size.num_turns for size in usable),
        num_sequences=sum(size.num_sequences for size in usable),
        num_trained_tokens=sum(size.num_trained_tokens for size in usable),
        num_empty_thoughts=sum(size.num_empty_thoughts for size in usable),
        num_dropped_thoughts=sum(size.num_dropped_thoughts for size in usable),
        min_tokens=low,
        median_tokens=median,
        p95_tokens=p95,
        max_tokens=high,
        columns="" if is_mixed else _columns(parts[0]),
        parts=tuple(survey_of([part], [own], limit) for part, own in mixed),
    )


def warn_about_reasoning(survey: ExampleSurvey) -> None:
    """Say where the data and the thinking mode disagree."""
    turns = f"of {survey.num_turns:,} turns in {survey.name}"
    if survey.num_empty_thoughts:
        log.warning(
            "%s have no reasoning, and the model is set to think, so they teach it to close its thinking at once. "
            "If no row has reasoning, pass --thinking false.",
            f"{survey.num_empty_thoughts:,} {turns}",
        )
    if survey.num_dropped_thoughts:
        log.warning("%s have reasoning, which --thinking false leaves out.", f"{survey.num_dropped_thoughts:,} {turns}")


def _columns(part: Demonstrations) -> str:
    prompt = repr(part.rows.layout.prompt_key)
    completion = ".".join(part.layout.completion)
    read = f"prompts from {prompt}, completions from {completion!r}" if completion else f"conversations from {prompt}"
    names = ", ".join(map(repr, part.rows.metadata_only))
    return f"{read}; not shown to the model: {names:.300}" if names else read
