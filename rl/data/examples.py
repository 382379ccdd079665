"""The rows of supervised training as token sequences: their lengths, and the order in which a run draws them."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import batched

from xxhash import xxh3_128_hexdigest

from lockstep.rl.backslashes import strings_in
from lockstep.rl.chat.checks import check_shown, check_text
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.chat.sequences import SequenceBuilder, TrainingSequence
from lockstep.rl.chat.turns import Turn, TurnSplitter
from lockstep.rl.data.demonstrations import Demonstration, Demonstrations
from lockstep.rl.data.epochs import shuffled_index
from lockstep.rl.data.example_survey import ExampleSurvey, RowSize, survey_of, warn_about_reasoning
from lockstep.rl.data.image_survey import survey_images
from lockstep.rl.data.prompts import blaming, check_prompts
from lockstep.rl.errors import UserError
from lockstep.rl.images.placed import PlacedImage

log = logging.getLogger(__name__)

ROWS_PER_BATCH = 256  # that are tokenized together
SECONDS_BETWEEN_NOTES = 10


@dataclass(frozen=True)
class Example:
    """One row. Each of its trained turns is trained in exactly one of its sequences."""

    source: str  # the file and the line, for messages
    sequences: tuple[TrainingSequence, ...]
    images: tuple[PlacedImage, ...] = ()

    @property
    def num_trained_tokens(self) -> int:
        return sum(sequence.num_trained_tokens for sequence in self.sequences)


class ExampleSet:
    """The rows that fit in `max_tokens`, of one source or several.

    Every row is rendered and measured at the start, so that no error waits for its step and an epoch's length is exact.
    Only the sizes are kept, and a row is tokenized again when it is drawn.
    """

    def __init__(self, parts: Sequence[Demonstrations], chat: ChatFormat, max_tokens: int) -> None:
        self.parts = tuple(parts)
        self.chat = chat
        self.max_tokens = max_tokens
        self._splitter = TurnSplitter(chat)
        self._builder = SequenceBuilder(chat)
        self._checked_shapes: set[tuple[str, ...]] = set()
        self._sizes = [self._measure(part) for part in self.parts]
        self._usable = [
            (part, index)
            for part, sizes in zip(self.parts, self._sizes, strict=True)
            for index, size in enumerate(sizes)
            if size.longest <= max_tokens
        ]
        if not self._usable:
            specs = " and ".join(part.rows.spec for part in self.parts)
            shortest = min(size.longest for sizes in self._sizes for size in sizes)
            raise UserError(
                f"Every row in {specs} has over {max_tokens:,} tokens, and the shortest has {shortest:,}. "
                "Raise --max-length, if the model has the positions."
            )
        warn_about_reasoning(self.survey())

    def __len__(self) -> int:
        return len(self._usable)

    def __getitem__(self, index: int) -> Example:
        return self._examples([index])[0]

    def __iter__(self) -> Iterator[Example]:
        for indexes in batched(range(len(self)), ROWS_PER_BATCH):
            yield from self._examples(indexes)

    @property
    def digest(self) -> str:
        """A hash of the sources' rows, in their order. A stored run compares it on resume."""
        return xxh3_128_hexdigest(repr([part.digest for part in self.parts]).encode())

    def take(self, position: int, count: int, seed: int) -> tuple[list[Example], int]:
        """Return the next examples of an endless stream, and the position after them.

        The stream is reshuffled for every epoch, and the examples stop short at the end of one.
        """
        end = position + min(count, len(self) - position % len(self))
        return self._examples(shuffled_index(place, len(self), seed) for place in range(position, end)), end

    def steps_for(self, epochs: float, rows_per_step: int) -> int:
        """Return the fewest steps that show each usable row once an epoch. No step has rows of two epochs."""
        whole_epochs, rest = divmod(Fraction(str(epochs)), 1)
        return whole_epochs * math.ceil(len(self) / rows_per_step) + math.ceil(rest * len(self) / rows_per_step)

    def survey(self) -> ExampleSurvey:
        images = survey_images((part.rows for part in self.parts), self.chat.images)
        return replace(survey_of(self.parts, self._sizes, self.max_tokens), images=images)

    def show(self, example: Example) -> str:
        """Return an example's sequences as text, with brackets around the trained parts."""
        texts = list(map(self._builder.show, example.sequences))
        if len(texts) == 1:
            return texts[0]
        return "\n\n".join(f"Sequence {number} of {len(texts)}:\n{text}" for number, text in enumerate(texts, 1))

    def _examples(self, indexes: Iterable[int]) -> list[Example]:
        rows = [part[index] for part, index in map(self._usable.__getitem__, indexes)]
        built = self._builder.build(list(map(self._turns, rows)))
        return [
            Example(one.row.source, sequences, self.chat.place_images(one.messages))
            for one, sequences in zip(rows, built, strict=True)
        ]

    def _turns(self, one: Demonstration) -> list[Turn]:
        with blaming(one.row):
            return self._splitter.split(one.messages, one.trained, one.row.tools)

    def _measure(self, part: Demonstrations) -> list[RowSize]:
        """Check and tokenize every row of a source."""
        check_prompts(part.rows, self.chat)
        sizes: list[RowSize] = []
        last_note = time.monotonic()
        for indexes in batched(range(len(part)), ROWS_PER_BATCH):
            rows = [part[index] for index in indexes]
            for one in rows:
                self._check_completion(one)
            turns = list(map(self._turns, rows))
            sizes += map(RowSize.of, turns, self._builder.build(turns))
            if time.monotonic() - last_note > SECONDS_BETWEEN_NOTES:
                log.info("%s: measured %s of %s rows.", part.name, f"{len(sizes):,}", f"{len(part):,}")
                last_note = time.monotonic()
        return sizes

    def _check_completion(self, one: Demonstration) -> None:
        """Refuse what `check_prompts` would, in the messages and the reasoning that it does not see."""
        reasonings = [message.get("reasoning_content") for message in one.messages]
        lost = self.chat.codec.lost_characters("".join(strings_in([one.completion, reasonings])))
        shape = tuple(message["role"] for message in one.completion)
        with blaming(one.row):
            check_text(one.messages if lost else one.completion, None, self.chat.markups, lost)
            if shape not in self._checked_shapes:
                check_shown(self.chat, one.messages[:-1])
                self._checked_shapes.add(shape)
