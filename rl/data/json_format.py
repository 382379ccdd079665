"""JSON objects: one a line, in an array, or pretty-printed one after another."""

import json
import re
from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain

from rl.data.blocks import (
    BLOCK_SIZE,
    DECODER,
    MAX_ROW_SIZE,
    TOO_LARGE,
    BadRow,
    Block,
    Packed,
    Record,
    json_problem,
    load_json,
)
from rl.data.text import split_lines
from rl.errors import UserError

BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


@dataclass(frozen=True)
class JsonBlock(Block):
    """Packs each record's text as one line."""

    def record(self, index: int) -> Record:
        return self._parse(index, self.packed.open().split(b"\n")[index].decode(), exact=True)

    def scan(self, columns: Collection[str]) -> Iterator[Record]:
        for index, line in enumerate(self.packed.open().decode().split("\n")[:-1]):
            yield self._parse(index, line, exact=False)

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
    numbers, texts, size = array("q"), list[str](), 0
    for number, text in (_lines if by_line else _values)(chain([head], rest), file):
        numbers.append(number)
        texts.append(text)
        if (size := size + len(text)) >= BLOCK_SIZE:
            yield JsonBlock(file, numbers, Packed.of("\n".join([*texts, ""]).encode()))
            numbers, texts, size = array("q"), [], 0
    if texts:
        yield JsonBlock(file, numbers, Packed.of("\n".join([*texts, ""]).encode()))


def _lines(pieces: Iterator[str], file: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(chain.from_iterable(split_lines(pieces, file)), 1):
        if text := line.strip():
            yield number, text


def _values(pieces: Iterator[str], file: str) -> Iterator[tuple[int, str]]:
    """Each value's first line and its text. It reads ahead by about one row, whatever the size of the array."""
    text, start, line, in_array = "", 0, 1, False

    def read_more() -> bool:
        """Doubles what is in hand, so that a long row is not parsed many times."""
        nonlocal text, start
        more = [piece for _ in range(1 + (len(text) - start) // BLOCK_SIZE) if (piece := next(pieces, ""))]
        text, start = "".join([text[start:], *more]), 0
        return bool(more)

    while True:
        gap = BETWEEN_ROWS.match(text, start)
        assert gap
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        if start == len(text):
            if not read_more():
                break
        elif text[start] == ("]" if in_array else "["):
            start, in_array = start + 1, not in_array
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
            line, start = line + text.count("\n", start, end), end
    if in_array:
        raise UserError(f"{file}, line {line} ends the file inside its array. It was cut short; copy it again.")
