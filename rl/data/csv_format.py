"""Tables of text, as spreadsheets and pandas save them. Every cell stays text, so the label `025` keeps its zero."""

import csv
import logging
import re
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

import orjson

from lockstep.rl.data.blocks import BLOCK_SIZE, MAX_ROW_SIZE, TOO_LARGE, Block, Packed, Record, packed_lines
from lockstep.rl.data.columns import as_object, fold
from lockstep.rl.data.text import split_lines
from lockstep.rl.errors import UserError

log = logging.getLogger(__name__)

MAX_TITLE_ROWS = 20
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
PANDAS_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?")
QUOTING = 'Put quotes around a cell that holds a separator, a line break or a quote, and write "" for a quote in it.'


@dataclass(frozen=True)
class CsvBlock(Block):
    """Packs each record's cells as a JSON list on one line."""

    names: Sequence[str]  # empty for a column that is dropped
    delimiter: str

    def record(self, index: int) -> Record:
        cells = zip(self.names, orjson.loads(packed_lines(self.packed)[index]), strict=True)
        return {name: as_object(cell) if fold(name) == "metadata" else cell for name, cell in cells if name}

    def scan(self, is_wanted: Callable[[str], bool]) -> Iterator[Record]:
        kept = [(position, name) for position, name in enumerate(self.names) if name]
        for cells in map(orjson.loads, packed_lines(self.packed)):
            yield {name: cells[position] for position, name in kept}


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


def read_csv(head: str, rest: Iterator[str], file: str, prompt_keys: Sequence[str]) -> Iterator[Block]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    delimiters = "\t,;|" if ".tsv" in file.lower() else ",;\t|"
    if declared := SEPARATOR_LINE.match(head):
        delimiters = declared[1]
        head = head[declared.end() - 1 :]
    wanted = {fold(name) for key in prompt_keys for name in (key, key.partition(".")[0])}
    headers = [header for delimiter in delimiters if (header := _find_header(head, delimiter, wanted))]
    if not headers:
        raise UserError(f"{file} has no header that can be read. {QUOTING}")
    header = max(headers, key=lambda header: (*header.rank, -header.line, len(header.cells)))
    names = _column_names(header, file)
    unnamed = [position for position, cell in enumerate(header.cells) if position and not cell.strip()]
    lines = (line + "\n" for line in chain.from_iterable(split_lines(chain([head], rest), file)))
    if any(line.strip() for line in list(islice(lines, header.line - 1))):
        log.info("%s: the header is line %d, and what is above it is skipped.", file, header.line)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
    numbers = array("q")
    rows = list[bytes]()
    size = 0
    line = header.line
    try:
        repeated = next(reader)
        line = header.line + reader.line_num
        for cells in reader:
            if (content := "".join(cells)).strip() and cells != repeated:
                if len(cells) != len(names):
                    counts = f"{len(cells)} cells, and the header on line {header.line} has {len(names)}"
                    raise UserError(f"{file}, line {line} has {counts}. {QUOTING}")
                if unnamed and any(cells[position].strip() for position in unnamed):
                    raise UserError(f"{file}, line {line} fills a column with no name on line {header.line}. Name it.")
                if len(content) > MAX_ROW_SIZE:
                    raise UserError(f"{file}, line {line} {TOO_LARGE}")
                numbers.append(line)
                rows.append(orjson.dumps(cells, option=orjson.OPT_APPEND_NEWLINE))
                if (size := size + len(content)) >= BLOCK_SIZE:
                    yield CsvBlock(file, numbers, Packed.of(b"".join(rows)), names, header.delimiter)
                    numbers = array("q")
                    rows = []
                    size = 0
            line = header.line + reader.line_num
    except csv.Error as error:
        problem = TOO_LARGE if "limit" in str(error) else f"has a quote that does not close at a cell's end. {QUOTING}"
        raise UserError(f"{file}, line {line} {problem}") from None
    if rows:
        yield CsvBlock(file, numbers, Packed.of(b"".join(rows)), names, header.delimiter)


def _find_header(head: str, delimiter: str, wanted: Collection[str]) -> Header | None:
    """A title is narrower than the header. Without that rule, data with the cell "question" could pass for one."""
    reader = csv.reader((line + "\n" for line in head.split("\n")), delimiter=delimiter)
    rows = list[tuple[int, list[str]]]()
    line = 1
    with suppress(csv.Error):
        for cells in reader:
            if "".join(cells).strip():
                rows.append((line, cells))
            if len(rows) > MAX_TITLE_ROWS + 1:
                break
            line = reader.line_num + 1
    headers = []
    widest = 0
    for index, (line, cells) in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        if (width := sum(bool(cell.strip()) for cell in cells)) > widest:
            has_prompt = any(fold(cell.strip(' "')) in wanted for cell in cells)
            below = rows[index + 1][1] if index + 1 < len(rows) else cells
            is_spaced = all(cell.startswith(" ") for cell in cells[1:]) and any(c.startswith(" ") for c in below[1:])
            headers.append(Header(delimiter, line, cells, has_prompt, is_spaced))
            widest = width
    return max(headers, key=lambda header: header.rank, default=None)


def _column_names(header: Header, file: str) -> list[str]:
    names = ["" if PANDAS_INDEX.fullmatch(name := cell.strip().strip('"')) else name for cell in header.cells]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise UserError(f"{file}, line {header.line} names two columns {twice!r}. Rename one.")
    return names
