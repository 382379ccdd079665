"""Reads JSON objects: one a line, in an array, or pretty-printed one after another."""

import re
from collections.abc import Iterator
from json import JSONDecodeError

from xxhash import xxh3_128

from lockstep.rl.data.records import DECODER, MAX_ROW_SIZE, TOO_LARGE, FileRow, Record, check_json, json_problem
from lockstep.rl.errors import UserError

BETWEEN_ROWS = re.compile(r"[\s,\ufeff]+")  # files that were joined with `cat` have a byte order mark at each seam
JSONL_START = re.compile(r"\s*+(?!\[).*(\}\s*\n|\Z)")


def read_json(lines: Iterator[str], file: str, digest: xxh3_128) -> Iterator[FileRow]:
    """Yield each object, and add its text to `digest` as one line."""
    window = _read_ahead(lines)  # from `start` on, it holds the longest row allowed, or the rest of the file
    is_jsonl = JSONL_START.match(window) is not None
    start = 0
    line = 1
    num_rows = 0
    in_array = False
    while start < len(window):
        if gap := BETWEEN_ROWS.match(window, start):
            end = gap.end()
        elif window[start] == ("]" if in_array else "["):
            in_array = not in_array
            end = start + 1
        else:
            record, end = _decode_object(window, start, file, line, is_jsonl)
            num_rows += 1
            digest.update(window[start:end].replace("\n", " ").encode() + b"\n")
            yield FileRow(record, f"{file}, line {line}" if is_jsonl else f"{file}, line {line} (row {num_rows})")
        line += window.count("\n", start, end)
        start = end
        if len(window) - start <= MAX_ROW_SIZE and (more := _read_ahead(lines)):
            window = window[start:] + more
            start = 0
    if in_array:
        raise UserError(f"{file}, line {line} ends the file inside its array. It was cut short; copy it again.")


def _decode_object(window: str, start: int, file: str, line: int, is_jsonl: bool) -> tuple[Record, int]:
    """Return the object that begins at `start`, on `line` of the file, and where it ends."""
    try:
        record, end = DECODER.raw_decode(window, start)
        check_json(record, window[start:end])
    except JSONDecodeError as error:
        reached = len(window) if error.msg.startswith("Unterminated") else error.pos
        if reached - start >= MAX_ROW_SIZE:
            raise UserError(f"{file}, line {line} {TOO_LARGE}") from None
        if not is_jsonl:  # in JSONL, a row that lacks its end fails only on the next line
            line += window.count("\n", start, error.pos)
        raise UserError(f"{file}, line {line} {json_problem(error)}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file}, line {line} {json_problem(error)}") from None
    if end - start > MAX_ROW_SIZE:
        raise UserError(f"{file}, line {line} {TOO_LARGE}")
    if not isinstance(record, dict):
        raise UserError(f'{file}, line {line} is not a JSON object such as {{"prompt": "..."}}: {record!r:.40}')
    return record, end


def _read_ahead(lines: Iterator[str]) -> str:
    """Return more text than a row may have, or the rest of the file."""
    taken = []
    size = 0
    for line in lines:
        taken.append(line)
        size += len(line)
        if size > MAX_ROW_SIZE:
            break
    return "".join(taken)
