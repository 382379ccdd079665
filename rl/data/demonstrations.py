"""The rows of supervised training as conversations, read and checked before the model is known."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xxhash import xxh3_128_hexdigest

from lockstep.rl.data.completion_layout import SFT_PROMPT_KEYS, CompletionLayout
from lockstep.rl.data.conversations import trained_indexes
from lockstep.rl.data.image_cells import ImageOptions
from lockstep.rl.data.layout import PROMPT_KEYS
from lockstep.rl.data.records import BadRow, FileRow, Record
from lockstep.rl.data.rows import Rows, Supervision, check_rows, header_names
from lockstep.rl.data.sources import OpenSource, key_for, open_source, template_for
from lockstep.rl.data.tables import Source
from lockstep.rl.errors import UserError
from lockstep.rl.samples import Row


@dataclass(frozen=True)
class Demonstration:
    row: Row  # its prompt is all that comes before the completion
    completion: list[Record]
    messages: list[Record]  # the prompt's and the completion's
    trained: list[int]  # the indexes of the messages that are trained


@dataclass(frozen=True, eq=False, repr=False)
class Demonstrations:
    """The rows of one source. A conversation's completion is its last trained turn."""

    rows: Rows  # as prompts and labels for RL, to evaluate with a reward
    completions: list[bytes]  # pickled, as the rows are
    layout: CompletionLayout

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Demonstration:
        row = self.rows[index]
        completion = pickle.loads(self.completions[index])
        prompt = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        messages = [*prompt, *completion]
        if self.layout.completion:  # the assistant's turns within a prompt are only context
            trained = [len(prompt) + place for place in trained_indexes(completion)]
        else:
            trained = trained_indexes(messages)
        return Demonstration(row, completion, messages, trained)

    @property
    def name(self) -> str:
        return self.rows.name

    @property
    def digest(self) -> str:
        """A hash of the rows and of how they are read. A stored run compares it on resume."""
        return xxh3_128_hexdigest(repr((self.rows.digest, self.layout.completion)).encode())

    def head(self, count: int | None) -> "Demonstrations":
        """Return the first rows, or all of them for None."""
        return replace(self, rows=self.rows[:count], completions=self.completions[:count])


def read_demonstrations(
    sources: Sequence[Source],
    prompt_key: str | None = None,
    completion_key: str | None = None,
    label_key: str | None = None,
    split: str = "train",
    prompt_template: str | None = None,
    images: ImageOptions | None = None,
) -> tuple[Demonstrations, ...]:
    """Read and check every row of each source. A key or a template applies to the sources that have its columns."""
    names = [*header_names(prompt_key, prompt_template), *SFT_PROMPT_KEYS]
    opened = [open_source(source, split, names) for source in sources]
    return tuple(
        _check_demonstrations(
            source,
            prompt_key=key_for(source, opened, prompt_key),
            completion_key=key_for(source, opened, completion_key),
            label_key=key_for(source, opened, label_key),
            prompt_template=template_for(source, opened, prompt_template),
            images=images,
        )
        for source in opened
    )


def _check_demonstrations(
    source: OpenSource,
    prompt_key: str | None,
    completion_key: str | None,
    label_key: str | None,
    prompt_template: str | None,
    images: ImageOptions | None,
) -> Demonstrations:
    try:
        layout = CompletionLayout.of(source.first, prompt_key, completion_key, bool(prompt_template))
        first, _, _ = layout.cut(source.first)
    except BadRow as problem:
        raise UserError(f"{source.first.source} {problem}") from None
    completions = []

    def as_prompt(row: FileRow) -> FileRow:
        prompt, completion = layout.split(row)
        completions.append(pickle.dumps(completion))
        return prompt

    # RL would guess the same column, and it looks harder at the columns beside a guessed one.
    name = ".".join(layout.prompt)
    is_guessed = prompt_key is None and bool(layout.completion) and name in PROMPT_KEYS
    supervision = Supervision(layout.prompt, layout.completion, as_prompt)
    key = None if is_guessed else name
    rows = check_rows(replace(source, first=first), key, label_key, prompt_template, images, supervision)
    metadata_only = [column for column in rows.metadata_only if (column,) != layout.alpaca_input]
    return Demonstrations(replace(rows, metadata_only=metadata_only), completions, layout)
