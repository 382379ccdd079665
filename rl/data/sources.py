"""Opens a source as far as its first row, which decides the columns that are read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from xxhash import xxh3_128

from lockstep.rl.data.columns import find_key
from lockstep.rl.data.formats import read_file
from lockstep.rl.data.prompt_template import names_in
from lockstep.rl.data.records import BadRow, FileRow
from lockstep.rl.data.spec import data_name
from lockstep.rl.data.splits import DataFile, find_files
from lockstep.rl.data.tables import Source, Table
from lockstep.rl.errors import UserError


@dataclass(frozen=True)
class OpenSource:
    spec: str
    name: str
    first: FileRow
    rows: Iterator[FileRow]  # from the first on
    digest: xxh3_128  # of the rows that have been read so far
    is_stand_in: bool  # the data set's only split was read in place of the one that was looked for
    files: Mapping[str, DataFile]  # by name; none for a table

    def locate(self, row: FileRow, name: str) -> Path:
        """Find a file that a row names: beside the row's own file, or from Python in the working directory."""
        return self.files[row.source.rpartition(", ")[0]].locate(name) if self.files else Path(name)

    def has_column(self, name: str) -> bool:
        try:
            return bool(find_key(self.first.record, name))
        except BadRow as problem:
            raise UserError(f"{self.first.source} {problem}") from None


def open_source(source: Source, split: str, header_names: Sequence[str]) -> OpenSource:
    """Start to read a source. A CSV file's header is the row that has one of `header_names`."""
    digest = xxh3_128()
    if isinstance(source, Table):
        spec = source.name
        name = source.name
        rows = source.read(digest)
        is_stand_in = False
        files = []
    else:
        spec = str(source)
        name = data_name(spec)
        files = find_files(spec, split)
        rows = chain.from_iterable(read_file(file, digest, header_names) for file in files)
        is_stand_in = files[0].is_stand_in
    first = next(rows, None)
    if first is None:
        raise UserError(f"{spec} has no rows.")
    return OpenSource(spec, name, first, chain([first], rows), digest, is_stand_in, {file.name: file for file in files})


def key_for(source: OpenSource, among: Sequence[OpenSource], key: str | None) -> str | None:
    """Return the user's `key`, unless this source lacks that column and another that it is mixed with has it."""
    if not key:
        return None
    is_for_others = not source.has_column(key) and any(other.has_column(key) for other in among)
    return None if is_for_others else key


def template_for(source: OpenSource, among: Sequence[OpenSource], template: str | None) -> str | None:
    """Return the user's `template`, unless it names only columns of the sources that this one is mixed with."""
    names = names_in(template or "")

    def has_any(other: OpenSource) -> bool:
        return any(map(other.has_column, names))

    is_for_others = "prompt" not in names and not has_any(source) and any(map(has_any, among))
    return None if is_for_others else template
