"""Reads tables as spreadsheets and pandas save them. Every cell stays text, so the label `025` keeps its zero."""

import csv
import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from xxhash import xxh3_128

from lockstep.rl.data.columns import as_object, fold
from lockstep.rl.data.records import MAX_ROW_SIZE, TOO_LARGE, FileRow
from lockstep.rl.errors import UserError

log = logging.getLogger(__name__)

MAX_TITLE_ROWS = 20
NUM_HEAD_LINES = 1000  # the header is looked for in these
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
PANDAS_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?")
QUOTING = 'Put quotes around a cell that holds a separator, a line break or a quote, and write "" for a quote in it.'
DIGEST_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


@dataclass(frozen=True)
class Header:
    delimiter: str
    line: int
    cells: list[str]
    has_prompt: bool
    is_spaced: bool  # it has a space after every separator, and the first row after some

    @property
    def rank(self) -> tuple[bool, bool]:
        return self.has_prompt, len(self.cells) > 1


def read_csv(lines: Iterator[str], file: str, digest: xxh3_128, prompt_keys: Sequence[str]) -> Iterator[FileRow]:
    """Yield the rows below the header. Add the columns' names to `digest`, and then each row as a line of JSON."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    lines = _whole_lines(lines, file)
    head = list(islice(lines, NUM_HEAD_LINES))
    header = _find_header(head, file, prompt_keys)
    names = _column_names(header, file)
    unnamed = [index for index, cell in enumerate(header.cells) if index and not cell.strip()]
    metadata_names = [name for name in names if fold(name) == "metadata"]
    table = chain(head[header.line - 1 :], lines)
    rows = _filled_rows(table, header.line, file, header.delimiter, strict=True, is_spaced=header.is_spaced)
    _, header_cells = next(rows)
    body = ((line, cells) for line, cells in rows if cells != header_cells)  # `cat` repeats the header
    for index, (line, cells) in enumerate(body):
        source = f"{file}, line {line}"
        if len(cells) != len(names):
            counts = f"{len(cells)} cells, and the header on line {header.line} has {len(names)}"
            raise UserError(f"{source} has {counts}. {QUOTING}")
        if any(cells[column].strip() for column in unnamed):
            raise UserError(f"{source} fills a column with no name on line {header.line}. Name it.")
        if sum(map(len, cells)) > MAX_ROW_SIZE:
            raise UserError(f"{source} {TOO_LARGE}")
        if index == 0:
            digest.update(repr(names).encode())
        digest.update(DIGEST_ENCODER.encode(cells).encode() + b"\n")
        record = {name: cell for name, cell in zip(names, cells, strict=True) if name}
        for name in metadata_names:
            record[name] = as_object(record[name])
        yield FileRow(record, source, header.delimiter)


def _whole_lines(lines: Iterator[str], file: str) -> Iterator[str]:
    """Refuse a line over the limit, and drop the byte order marks that `cat` leaves between files."""
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_SIZE and not line.endswith("\n"):
            raise UserError(f"{file}, line {number} {TOO_LARGE}")
        yield line.removeprefix("\ufeff")


def _filled_rows(
    lines: Iterable[str], first_line: int, file: str, delimiter: str, strict: bool = False, is_spaced: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that is not blank."""
    reader = csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=is_spaced)
    line = first_line
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        problem = TOO_LARGE if "limit" in str(error) else f"has a quote that does not close at a cell's end. {QUOTING}"
        raise UserError(f"{file}, line {line} {problem}") from None


def _find_header(head: list[str], file: str, prompt_keys: Sequence[str]) -> Header:
    """Choose the delimiter and the row that give a prompt column, or else several columns."""
    delimiters = "\t,;|" if ".tsv" in file.lower() else ",;\t|"
    if declared := SEPARATOR_LINE.match(head[0]):
        delimiters = declared[1]
        head = ["\n", *head[1:]]
    prompt_names = {fold(name) for key in prompt_keys for name in (key, key.partition(".")[0])}
    headers: list[Header] = []
    for delimiter in delimiters:
        with suppress(UserError):  # under the wrong delimiter, a quote may never close
            rows = list(islice(_filled_rows(head, 1, file, delimiter), MAX_TITLE_ROWS + 2))
            headers += _possible_headers(rows, delimiter, prompt_names)
    if not headers:
        raise UserError(f"{file} has no header that can be read. {QUOTING}")
    header = max(headers, key=lambda header: (header.rank, -header.line, len(header.cells)))
    if "".join(head[: header.line - 1]).strip():
        log.info("%s: the header is line %d, and what is above it is skipped.", file, header.line)
    return header


def _possible_headers(rows: list[tuple[int, list[str]]], delimiter: str, wanted: Collection[str]) -> Iterator[Header]:
    """Yield each row that is wider than all above it. Otherwise data with the cell "question" could be a header."""
    widest = 0
    for index, (line, cells) in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        width = sum(bool(cell.strip()) for cell in cells)
        if width > widest:
            widest = width
            has_prompt = any(fold(cell.strip(' "')) in wanted for cell in cells)
            below = rows[index + 1][1] if index + 1 < len(rows) else cells
            is_spaced = all(cell[:1] == " " for cell in cells[1:]) and any(cell[:1] == " " for cell in below[1:])
            yield Header(delimiter, line, cells, has_prompt, is_spaced)


def _column_names(header: Header, file: str) -> list[str]:
    """Return each column's name, which is empty for a column that is dropped."""
    names = [cell.strip().strip('"') for cell in header.cells]
    names = ["" if PANDAS_INDEX.fullmatch(name) else name for name in names]
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UserError(f"{file}, line {header.line} names two columns {name!r}. Rename one.")
    return names
