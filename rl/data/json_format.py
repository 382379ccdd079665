"""JSON objects: one a line, in an array, or pretty-printed one after another."""

import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import orjson

from lockstep.rl.data.blocks import (
    BLOCK_SIZE,
    DECODER,
    MAX_DEPTH,
    MAX_ROW_SIZE,
    TOO_LARGE,
    BadRow,
    Block,
    Packed,
    Record,
    json_problem,
    load_json,
    packed_lines,
)
from lockstep.rl.data.text import split_lines
from lockstep.rl.errors import UserError

# For `bytes.translate`: keeps line ends and turns each opening bracket into `{`. Few of those mean shallow nesting.
OPENING_BRACKETS = bytes.maketrans(b"[", b"{"), bytes(set(range(256)) - set(b"[{\n"))
BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


@dataclass(frozen=True)
class JsonBlock(Block):
    """Packs each record's text as one line."""

    first_row: int | None  # given unless the file has a line for each record

    def source(self, index: int) -> str:
        return super().source(index) + (f" (row {self.first_row + index})" if self.first_row else "")

    def record(self, index: int) -> Record:
        return self._parse(index, packed_lines(self.packed)[index].decode(), exact=True)

    def scan(self, is_wanted: Callable[[str], bool]) -> Iterable[Record]:
        content = self.packed.open()
        lines = content.split(b"\n")[:-1]
        if b"{" * (MAX_DEPTH + 1) not in content.translate(*OPENING_BRACKETS):
            with suppress(orjson.JSONDecodeError):
                records = list(map(orjson.loads, lines))
                if set(map(type, records)) == {dict}:
                    return records
        return (self._parse(index, line.decode(), exact=False) for index, line in enumerate(lines))

    def _parse(self, index: int, line: str, exact: bool) -> Record:
        try:
            record = load_json(line, exact)
        except BadRow as problem:
            raise self.error(index, problem) from None
        if not isinstance(record, dict):
            raise self.error(index, BadRow(f'is not a JSON object such as {{"prompt": "..."}}: {line[:40]}'))
        return record


def read_json(head: str, rest: Iterator[str], file: str) -> Iterator[Block]:
    """The content decides between the forms, since files are often named for the other."""
    first_line, newline, _ = head.lstrip().partition("\n")
    by_line = not first_line.startswith("[") and (not newline or first_line.rstrip().endswith("}"))
    numbers = array("q")
    texts = list[str]()
    size = 0
    first_row = 1

    def block() -> JsonBlock:
        return JsonBlock(file, numbers, Packed.of("\n".join([*texts, ""]).encode()), None if by_line else first_row)

    for number, text in (_lines if by_line else _values)(chain([head], rest), file):
        numbers.append(number)
        texts.append(text)
        if (size := size + len(text)) >= BLOCK_SIZE:
            yield block()
            numbers, texts, size, first_row = array("q"), [], 0, first_row + len(texts)
    if texts:
        yield block()


def _lines(pieces: Iterator[str], file: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(chain.from_iterable(split_lines(pieces, file)), 1):
        if text := line.strip():
            yield number, text


def _values(pieces: Iterator[str], file: str) -> Iterator[tuple[int, str]]:
    """Each value's first line and its text. It reads ahead by about one row, whatever the size of the array."""
    text = ""
    start = 0
    line = 1
    in_array = False

    def read_more() -> bool:
        """Doubles what is in hand, so that a long row is not parsed many times."""
        nonlocal text, start
        more = [piece for _ in range(1 + (len(text) - start) // BLOCK_SIZE) if (piece := next(pieces, ""))]
        text = "".join([text[start:], *more])
        start = 0
        return bool(more)

    while True:
        gap = BETWEEN_ROWS.match(text, start)
        assert gap
        line = line + text.count("\n", start, gap.end())
        start = gap.end()
        if start == len(text):
            if not read_more():
                break
        elif text[start] == ("]" if in_array else "["):
            start = start + 1
            in_array = not in_array
        else:
            try:
                end = DECODER.raw_decode(text, start)[1]
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
                at = line + text.count("\n", start, error.pos)
                if ran_out and len(text) - start > MAX_ROW_SIZE:
                    raise UserError(f"{file}, line {line} {TOO_LARGE}") from None
                if ran_out and read_more():
                    continue
                raise UserError(f"{file}, line {at} {json_problem(error)}") from None
            except (ValueError, RecursionError) as error:
                raise UserError(f"{file}, line {line} {json_problem(error)}") from None
            if end - start > MAX_ROW_SIZE:
                raise UserError(f"{file}, line {line} {TOO_LARGE}")
            yield line, text[start:end].replace("\n", " ")
            line = line + text.count("\n", start, end)
            start = end
    if in_array:
        raise UserError(f"{file}, line {line} ends the file inside its array. It was cut short; copy it again.")
