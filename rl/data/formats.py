"""Tells a file's format from its first bytes, and hands it to that format's reader."""

import gzip
import re
import zlib
from collections.abc import Iterator, Sequence

from xxhash import xxh3_128

from lockstep.rl.data.blocks import BLOCK_SIZE, Block
from lockstep.rl.data.csv_format import CsvBlock, read_csv
from lockstep.rl.data.json_format import read_json
from lockstep.rl.data.parquet_format import read_parquet
from lockstep.rl.data.splits import DataFile
from lockstep.rl.data.text import read_text
from lockstep.rl.errors import UserError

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


def read_blocks(file: DataFile, prompt_keys: Sequence[str], digest: xxh3_128) -> Iterator[Block]:
    """Adds the content to `digest`: of a text file, without its encoding, line ends and blank lines."""
    try:
        with file.path.open("rb") as raw:
            if raw.peek(4).startswith(b"PAR1"):
                while piece := raw.read(16 * BLOCK_SIZE):
                    digest.update(piece)
                yield from read_parquet(raw, file.name)
                return
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            for starts, problem in OTHER_FORMATS.items():
                if stream.peek(32).startswith(starts):
                    raise UserError(f"{file.name} {problem}")
            for index, block in enumerate(_text_blocks(read_text(stream, file.name), file.name, prompt_keys)):
                if index == 0 and isinstance(block, CsvBlock):
                    digest.update(repr(block.names).encode())
                digest.update(block.packed.open())
                yield block
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{file.name} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise UserError(f"The data file {file.name} cannot be read: {error.strerror}.") from None


def _text_blocks(pieces: Iterator[str], file: str, prompt_keys: Sequence[str]) -> Iterator[Block]:
    head = next(pieces, "")
    if not head.strip() or STARTS_AS_JSON.match(head) or re.search(r"json(l)?(\.gz)?$", file.lower()):
        return read_json(head, pieces, file)
    return read_csv(head, pieces, file, prompt_keys)
