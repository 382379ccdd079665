"""A data set's rows: all checked when it is opened, and each built when it is asked for."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import overload

import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from rl.data.blocks import BadRow, Block
from rl.data.formats import read_blocks
from rl.data.layout import LABEL_KEYS, PROMPT_KEYS, Layout, describe_prompt, is_usable_label
from rl.data.spec import Local, data_name, parse_spec
from rl.data.splits import find_files
from rl.errors import UserError
from rl.samples import Row

# `shape` stands for the order of roles and whether there are tools. The hashes hold within one process only.
FACTS = ("prompt_hash", "shape", "num_characters", "has_label")


@dataclass(frozen=True, eq=False)
class Rows(Sequence[Row]):
    spec: str
    name: str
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
        block, offset = self._blocks[number], position - self._starts[number]
        return self._layout.row(block.record(offset), block.source(offset), block.pads_with_nulls)

    @property
    def prompt_key(self) -> str:
        return ".".join(self._layout.prompt)

    @property
    def label_key(self) -> str | None:
        return ".".join(self._layout.label) or None

    @property
    def digest(self) -> str:
        return xxh3_128_hexdigest(repr((self._content, self._positions, self.prompt_key, self.label_key)).encode())

    @property
    def num_duplicates(self) -> int:
        """Rows whose prompt repeats an earlier one."""
        return int(np.count_nonzero(np.diff(np.sort(self._facts["prompt_hash"])) == 0))

    @property
    def num_characters(self) -> int:
        """Of all the prompts together."""
        return int(self._facts["num_characters"].sum())

    def first_unusable_label(self) -> Row | None:
        """A usable label is text that is not blank, a finite number, or a list of at least one of those."""
        unusable = np.flatnonzero(self._facts["has_label"] == 0)
        return self[int(unusable[0])] if len(unusable) else None

    def one_of_each_shape(self) -> list[Row]:
        """The first row with each order of roles, with tools and without."""
        return [self[int(index)] for index in sorted(np.unique(self._facts["shape"], return_index=True)[1])]


def read_rows(spec: str, prompt_key: str | None = None, label_key: str | None = None, split: str = "train") -> Rows:
    """The first row decides the keys that are not given. `split` applies to a folder or a hub id that names none."""
    place = parse_spec(spec := str(spec))
    if isinstance(place, Local) and "://" in spec:
        raise UserError(f"{spec} is neither a path nor a data set on the hub. Download it and give its path.")
    layout, blocks, starts, facts, num_rows, digest = None, [], [], array("q"), 0, xxh3_128()
    for file in find_files(place, split):
        for block in read_blocks(file, [prompt_key] if prompt_key else PROMPT_KEYS, digest):
            try:
                layout = layout or Layout.of(block.record(0), prompt_key or None, label_key or None)
                _check(block, layout, facts)
            except BadRow as problem:
                raise block.error(len(facts) // len(FACTS) - num_rows, problem) from None
            blocks.append(block)
            starts.append(num_rows)
            num_rows += len(block.numbers)
    if layout is None:
        raise UserError(f"{spec} has no rows.")
    table = np.frombuffer(facts, [(name, np.int64) for name in FACTS])
    return Rows(spec, data_name(spec), layout, blocks, starts, digest.hexdigest(), range(num_rows), table)


def _check(block: Block, layout: Layout, facts: array[int]) -> None:
    """Appends each row's FACTS, up to the first bad row."""
    for record in block.scan({layout.prompt[0], *(layout.label[:1] or LABEL_KEYS), layout.tools}):
        prompt, label, tools = layout.read(record, exact=False)
        text, roles = describe_prompt(prompt)
        facts.fromlist([hash((text, roles)), hash((roles, not tools)), len(text), is_usable_label(label)])
