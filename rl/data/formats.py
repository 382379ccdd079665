"""Tells a file's format from its first bytes, and hands it to that format's reader."""

import gzip
import hashlib
import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain

from xxhash import xxh3_128

from lockstep.rl.data.csv_format import read_csv
from lockstep.rl.data.json_format import read_json
from lockstep.rl.data.parquet_format import read_parquet
from lockstep.rl.data.records import MAX_ROW_SIZE, FileRow
from lockstep.rl.data.splits import DataFile
from lockstep.rl.errors import UserError
from lockstep.rl.files import read_lines

JSON_NAME = re.compile(r"jsonl?(\.gz)?$", re.IGNORECASE)
STARTS_AS_JSON = re.compile(r'\s*(\{\s*["\'}]|\[\s*[{\]])')
OTHER_FORMATS: dict[bytes | tuple[bytes, ...], str] = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`.",
    b"/annex/objects/": "is a git-annex pointer, not the data. Run `git annex get`.",
    b"PK\x03\x04": 'is an Excel workbook or a zip archive. Save it as "CSV UTF-8", or unpack it.',
    b"\xd0\xcf\x11\xe0": 'is an Excel workbook. Save it as "CSV UTF-8".',
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9"): "is compressed, and not with gzip. Unpack it.",
    (b"ARROW1", b"\xff\xff\xff\xff"): "is an Arrow file. Save the data set with `to_parquet`.",
    (b"\x80\x04", b"\x80\x05"): "is a pickle. Save the rows as JSONL or Parquet.",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "is a web page, not the data. Download the raw file.",
    b"{\\rtf": "is rich text. Save it as plain text.",
    b"PAR1": "is Parquet inside gzip. Unpack it.",
}


def read_file(file: DataFile, digest: xxh3_128, prompt_keys: Sequence[str]) -> Iterator[FileRow]:
    """Yield a file's rows, and add its content to `digest`, apart from its encoding, line ends and blank lines.

    Stored runs hold that digest, so the bytes that each reader adds must not change.
    """
    try:
        with file.path.open("rb") as raw:
            if raw.peek(4).startswith(b"PAR1"):
                hashlib.file_digest(raw, lambda: digest)
                yield from read_parquet(raw, file.name)
                return
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            for starts, problem in OTHER_FORMATS.items():
                if stream.peek(32).startswith(starts):
                    raise UserError(f"{file.name} {problem}")
            start, lines = _peek(read_lines(stream, file.name, MAX_ROW_SIZE + 1))
            if not start or STARTS_AS_JSON.match(start) or JSON_NAME.search(file.name):
                yield from read_json(lines, file.name, digest)
            else:
                yield from read_csv(lines, file.name, digest, prompt_keys)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{file.name} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise UserError(f"The data file {file.name} cannot be read: {error.strerror}.") from None


def _peek(lines: Iterator[str]) -> tuple[str, Iterator[str]]:
    """Return the first few characters that are not blank, and all the lines."""
    head = []
    start = ""
    for line in lines:
        head.append(line)
        start += line.strip()[:80]
        if len(start) > 1:
            break
    return start, chain(iter(head), lines)
