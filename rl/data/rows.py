"""A data set's rows: all checked when it is opened, and each built when it is asked for."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

from xxhash import xxh3_128, xxh3_128_hexdigest

from lockstep.rl.data.columns import Key, no_such_column
from lockstep.rl.data.image_cells import CellReader, ImageOptions
from lockstep.rl.data.layout import PROMPT_KEYS, Layout, is_usable_label
from lockstep.rl.data.prompt_template import names_in
from lockstep.rl.data.records import BadRow, FileRow
from lockstep.rl.data.row_checks import CheckedRow, RowChecker
from lockstep.rl.data.sources import OpenSource, open_source
from lockstep.rl.data.tables import Source
from lockstep.rl.errors import UserError
from lockstep.rl.samples import Row


@dataclass(frozen=True, eq=False, repr=False)
class Rows(Sequence[Row]):
    """A copy of the rows, so a file that is edited during a run cannot change them."""

    checked: list[CheckedRow]
    positions: range  # of `checked` in the whole data set, which the fields below describe
    spec: str
    name: str
    layout: Layout
    content_digest: str
    images_digest: str | None  # of all the pixels; None without images
    is_stand_in: bool  # the data set's only split was read in place of the one that was looked for
    delimiter: str | None  # of a CSV file
    column_names: tuple[str, ...]  # of any row, also of the sources that these are mixed with
    metadata_only: list[str]  # the first row's columns that reach the reward alone
    characters: set[str]  # all that the model is shown, and printable ASCII
    markup_clues: set[str]

    def __len__(self) -> int:
        return len(self.checked)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> "Rows": ...
    def __getitem__(self, index: int | slice) -> "Row | Rows":
        if isinstance(index, slice):
            return replace(self, checked=self.checked[index], positions=self.positions[index])
        record, source, images = pickle.loads(self.checked[index].pickled)
        return self.layout.row(record, source, self.column_names, images)

    @property
    def parts(self) -> tuple["Rows"]:
        """Itself alone, as in a `Mixture` of one source."""
        return (self,)

    @property
    def digest(self) -> str:
        """A hash of the rows and of how they are read. A stored run compares it on resume."""
        layout = self.layout
        inputs: tuple[object, ...] = (self.content_digest, self.positions, ".".join(layout.prompt), layout.label_key)
        if layout.template:
            inputs += (layout.template.text,)
        if self.images_digest:
            inputs += (self.images_digest,)
        return xxh3_128_hexdigest(repr(inputs).encode())

    @property
    def has_images(self) -> bool:
        return any(row.images for row in self.checked)

    def is_from_same_content(self, other: "Rows") -> bool:
        return self.content_digest == other.content_digest

    def labels(self) -> Iterator[Any]:
        """Yield every row's label, much more quickly than building the rows."""
        for row in self.checked:
            record, *_ = pickle.loads(row.pickled)
            yield self.layout.label_of(record)

    def first_unusable_label(self) -> Row | None:
        """Return the first row whose label no built-in reward can compare with."""
        return next((self[index] for index, label in enumerate(self.labels()) if not is_usable_label(label)), None)

    def one_of_each_shape(self) -> list[Row]:
        """Return the first row with each order of roles, with tools and without."""
        first_indexes: dict[int, int] = {}
        for index, row in enumerate(self.checked):
            first_indexes.setdefault(row.shape_hash, index)
        return [self[index] for index in first_indexes.values()]


@dataclass(frozen=True)
class Supervision:
    """How supervised training reads a source. By default its rows are prompts already."""

    conversation: Key = ()  # the column of the prompt, or of whole conversations, as the file has it
    completion: Key = ()
    as_prompt: Callable[[FileRow], FileRow] = lambda row: row  # takes the completion off a row


def read_rows(
    source: Source,
    prompt_key: str | None = None,
    label_key: str | None = None,
    split: str = "train",
    prompt_template: str | None = None,
    images: ImageOptions | None = None,
) -> Rows:
    """Read and check every row of a data set.

    The first row decides the keys that are not given. `split` applies to a folder or a hub id that names none.
    """
    opened = open_source(source, split, header_names(prompt_key, prompt_template))
    return check_rows(opened, prompt_key, label_key, prompt_template, images)


def header_names(prompt_key: str | None, prompt_template: str | None) -> list[str]:
    """Return the columns by which a CSV file's header is known."""
    return [prompt_key] if prompt_key else [*PROMPT_KEYS, *names_in(prompt_template or "")]


def check_rows(
    source: OpenSource,
    prompt_key: str | None,
    label_key: str | None,
    prompt_template: str | None,
    images: ImageOptions | None = None,
    supervision: Supervision | None = None,
) -> Rows:
    """Read an open source to its end."""
    images = images or ImageOptions()
    supervision = supervision or Supervision()
    first = source.first
    checked = []
    row = first
    try:
        keys = (prompt_key or None, label_key or None, prompt_template or None)
        layout = Layout.of(first.record, *keys, supervision.completion, images.key)
        checker = RowChecker(layout)
        with_messages = sorted({*layout.shown, *supervision.conversation[:1], *supervision.completion[:1]})
        for row in CellReader(layout, with_messages, source.locate, images.fetches_urls).read(source.rows):
            checked.append(checker.check(supervision.as_prompt(row)))
    except BadRow as problem:
        raise UserError(f"{row.source} {problem}") from None
    checker.check_all_filled()
    if unseen := layout.shown.difference(checker.column_names):
        raise UserError(f"{source.spec} {no_such_column(first.record, min(unseen), '--prompt-template')}")
    return Rows(
        checked=checked,
        positions=range(len(checked)),
        spec=source.spec,
        name=source.name,
        layout=layout,
        content_digest=source.digest.hexdigest(),
        images_digest=_images_digest(checked),
        is_stand_in=source.is_stand_in,
        delimiter=first.delimiter,
        column_names=tuple(checker.column_names),
        metadata_only=layout.metadata_only(first.record),
        characters=checker.characters,
        markup_clues=checker.markup_clues,
    )


def _images_digest(rows: Sequence[CheckedRow]) -> str | None:
    if not any(row.images for row in rows):
        return None
    digest = xxh3_128()
    for row in rows:
        digest.update(repr([image.digest for image in row.images]).encode())
    return digest.hexdigest()
