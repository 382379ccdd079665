"""A data set's rows: all checked when it is opened, and each built when it is asked for."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, overload

import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from lockstep.rl.data.blocks import BadRow, Block
from lockstep.rl.data.columns import no_such_column
from lockstep.rl.data.csv_format import CsvBlock
from lockstep.rl.data.formats import read_blocks
from lockstep.rl.data.layout import PROMPT_KEYS, Layout
from lockstep.rl.data.prompt_template import names_in
from lockstep.rl.data.row_checks import FACTS, RowChecker
from lockstep.rl.data.spec import Local, data_name, parse_spec
from lockstep.rl.data.splits import find_files
from lockstep.rl.errors import UserError
from lockstep.rl.samples import Row


@dataclass(frozen=True, eq=False)
class Rows(Sequence[Row]):
    spec: str
    name: str
    is_stand_in: bool  # the data set's only split was read in place of the one that was looked for
    # Of all that the model is shown, also in rows that slicing has cut off:
    characters: frozenset[str] = field(repr=False)  # printable ASCII is always counted in
    markup_clues: frozenset[str] = field(repr=False)
    _layout: Layout = field(repr=False)
    _blocks: Sequence[Block] = field(repr=False)
    _starts: Sequence[int] = field(repr=False)  # the position of each block's first row
    _content: str = field(repr=False)
    _positions: range  # what slicing has left
    _facts: np.ndarray = field(repr=False)  # for each of `_positions`

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> "Rows": ...
    def __getitem__(self, index: int | slice) -> "Row | Rows":
        if isinstance(index, slice):
            return replace(self, _positions=self._positions[index], _facts=self._facts[index])
        position = self._positions[index]
        number = bisect_right(self._starts, position) - 1
        block = self._blocks[number]
        offset = position - self._starts[number]
        return self._layout.row(block.record(offset), block.source(offset), block.pads_with_nulls)

    @property
    def prompt_key(self) -> str:
        """The prompt's column, or the template that makes the prompt."""
        template = self._layout.template
        return template.text if template else ".".join(self._layout.prompt)

    @property
    def label_key(self) -> str | None:
        return ".".join(self._layout.label) or None

    @property
    def metadata_only(self) -> list[str]:
        """The first row's columns that reach the reward alone."""
        return self._layout.metadata_only(self._blocks[0].record(0))

    @property
    def digest(self) -> str:
        inputs: tuple[object, ...] = (self._content, self._positions, ".".join(self._layout.prompt), self.label_key)
        if self._layout.template:
            inputs += (self._layout.template.text,)
        return xxh3_128_hexdigest(repr(inputs).encode())

    def is_from_same_content(self, other: "Rows") -> bool:
        return self._content == other._content

    @property
    def num_duplicates(self) -> int:
        """Rows whose prompt repeats an earlier one."""
        return int(np.count_nonzero(np.diff(np.sort(self._facts["prompt_hash"])) == 0))

    @property
    def lengths(self) -> np.ndarray:
        """The characters in each prompt."""
        return self._facts["num_characters"]

    def template_cells(self, row: Row) -> list[Any]:
        """The values that the prompt template, if there is one, made the row's prompt of."""
        return [row.metadata.get(name) for name in self._layout.shown] if self._layout.template else []

    @property
    def delimiter(self) -> str | None:
        """What separates the cells, if the rows come from a CSV file."""
        block = self._blocks[0]
        return block.delimiter if isinstance(block, CsvBlock) else None

    def labels(self) -> Iterator[Any]:
        """Every row's label, much more quickly than building the rows. Numbers may be rounded."""
        records = chain.from_iterable(block.scan(self._layout.label[:1].__contains__) for block in self._blocks)
        own = islice(records, self._positions.start, self._positions.stop, self._positions.step)
        return map(self._layout.label_of, own)

    def first_unusable_label(self) -> Row | None:
        """A usable label is text that is not blank, a finite number, or a list of at least one of those."""
        unusable = np.flatnonzero(self._facts["has_label"] == 0)
        return self[int(unusable[0])] if len(unusable) else None

    def one_of_each_shape(self) -> list[Row]:
        """The first row with each order of roles, with tools and without."""
        return [self[int(index)] for index in sorted(np.unique(self._facts["shape"], return_index=True)[1])]


def read_rows(
    spec: str,
    prompt_key: str | None = None,
    label_key: str | None = None,
    split: str = "train",
    prompt_template: str | None = None,
) -> Rows:
    """Read and check every row of a data set.

    The first row decides the keys that are not given. `split` applies to a folder or a hub id that names none.
    """
    spec = str(spec)
    place = parse_spec(spec)
    if isinstance(place, Local) and "://" in spec:
        raise UserError(f"{spec} is neither a path nor a data set on the hub. Download it and give its path.")
    header_names = [prompt_key] if prompt_key else [*PROMPT_KEYS, *names_in(prompt_template or "")]
    files = find_files(place, split)
    checker = None
    blocks = []
    starts = []
    num_rows = 0
    digest = xxh3_128()
    for file in files:
        for block in read_blocks(file, header_names, digest):
            if checker is None:
                try:
                    layout = Layout.of(block.record(0), prompt_key or None, label_key or None, prompt_template or None)
                except BadRow as problem:
                    raise block.error(0, problem) from None
                checker = RowChecker(layout)
            checker.check(block)
            blocks.append(block)
            starts.append(num_rows)
            num_rows += len(block.numbers)
    if checker is None:
        raise UserError(f"{spec} has no rows.")
    if checker.unseen:
        raise UserError(f"{spec} {no_such_column(blocks[0].record(0), min(checker.unseen), '--prompt-template')}")
    return Rows(
        spec=spec,
        name=data_name(spec),
        is_stand_in=files[0].is_stand_in,
        characters=frozenset(checker.characters),
        markup_clues=frozenset(checker.markup_clues),
        _layout=checker.layout,
        _blocks=blocks,
        _starts=starts,
        _content=digest.hexdigest(),
        _positions=range(num_rows),
        _facts=np.frombuffer(checker.facts, [(name, np.int64) for name in FACTS]),
    )
