"""A text file, however it was saved, as pieces of bounded size with `\\n` for every line end."""

import gzip
import io
import json
from collections.abc import Iterable, Iterator

from lockstep.rl.data.blocks import BLOCK_SIZE, MAX_ROW_SIZE, TOO_LARGE
from lockstep.rl.errors import UserError


def read_text(stream: io.BufferedReader | gzip.GzipFile, file: str) -> Iterator[str]:
    """Older encodings are refused, because their bytes do not say which of them it is, and a guess garbles text."""
    encoding = json.detect_encoding(stream.peek(4)[:4])
    line = 1
    is_utf8 = encoding.startswith("utf-8")
    fix = 'Save the file as UTF-8 (in Excel, "CSV UTF-8").'
    with io.TextIOWrapper(stream, encoding, "surrogateescape" if is_utf8 else "surrogatepass") as text:
        try:
            while piece := text.read(BLOCK_SIZE):
                piece.encode()
                if (zero := piece.find("\0")) >= 0:
                    line += piece.count("\n", 0, zero)
                    raise UserError(f"{file}, line {line} has a zero byte, so it is binary or mixes encodings. {fix}")
                yield piece
                line += piece.count("\n")
        except UnicodeEncodeError as error:
            line += piece.count("\n", 0, error.start)
            byte = ord(piece[error.start]) & 0xFF
            found = f"UTF-8: its byte {byte:#x} suggests a code page such as cp1252" if is_utf8 else encoding.upper()
            raise UserError(f"{file}, line {line} is not {found}. {fix}") from None
        except UnicodeDecodeError:
            raise UserError(f"{file} stops being {encoding.upper()} at line {line} or later. {fix}") from None


def split_lines(pieces: Iterable[str], file: str) -> Iterator[list[str]]:
    """Whole lines without their ends. A line over the limit is refused before the rest of it is read."""
    number = 1
    size = 0
    unfinished = list[str]()
    for piece in pieces:
        head, newline, _ = piece.partition("\n")
        if (size := size + len(head)) > MAX_ROW_SIZE:
            raise UserError(f"{file}, line {number} {TOO_LARGE}")
        unfinished.append(piece)
        if newline:
            # Files that were joined with `cat` have a byte order mark at each seam.
            *lines, rest = "".join(unfinished).removeprefix("\ufeff").replace("\n\ufeff", "\n").split("\n")
            yield lines
            number = number + len(lines)
            size = len(rest)
            unfinished = [rest]
    if size:
        yield ["".join(unfinished)]
