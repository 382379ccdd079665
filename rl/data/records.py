"""What every reader yields: a file's records, of JSON's types alone, and the limits on one."""

import base64
import json
import math
from dataclasses import dataclass
from typing import Any

from lockstep.rl.images.image import Image

MAX_ROW_SIZE = 16_000_000  # characters; in Parquet, bytes
MAX_DEPTH = 64
TOO_LARGE = f"is over the limit of {MAX_ROW_SIZE:,} characters a row. Keep large data elsewhere, and its path here."
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."

type Record = dict[str, Any]


class BadRow(ValueError):
    """A problem with a row, as the rest of a sentence that begins with the file and the line."""


@dataclass(frozen=True, slots=True)
class FileRow:
    record: Record
    source: str  # the file and the line, for messages
    delimiter: str | None = None  # of a CSV file
    is_padded: bool = False  # an object has every field that any object in its column has, as in Parquet
    column_images: tuple[Image, ...] = ()  # these two are filled in once the layout is known
    images: tuple[Image, ...] = ()  # also those in its messages


def finite_or_none(number: str | float) -> float | None:
    value = float(number)
    return value if math.isfinite(value) else None


def bytes_text(value: bytes) -> str:
    """Return the text that the bytes hold, or else their Base64."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return base64.b64encode(value).decode()


DECODER = json.JSONDecoder(parse_float=finite_or_none, parse_constant=finite_or_none)


def load_json(text: str) -> Any:
    """Decode a cell that holds JSON as text."""
    try:
        value = DECODER.decode(text)
        check_json(value, text)
    except (ValueError, RecursionError) as error:
        raise json_problem(error) from None
    return value


def check_json(value: Any, text: str) -> None:
    """Raise what `json_problem` explains if `value`, decoded from `text`, is too deep or is not Unicode."""
    if text.count("{") + text.count("[") > MAX_DEPTH and _depth(value) > MAX_DEPTH:
        raise RecursionError
    if "\\ud" in text or "\\uD" in text:
        json.dumps(value, ensure_ascii=False).encode()


def json_problem(error: ValueError | RecursionError) -> BadRow:
    if isinstance(error, RecursionError):
        return BadRow(TOO_DEEP)
    if isinstance(error, UnicodeEncodeError):
        return BadRow("holds half of a surrogate pair, which is no character. Remove it.")
    if isinstance(error, json.JSONDecodeError):
        excerpt = error.doc[error.pos : error.pos + 20]
        fix = " Write each backslash twice." if "escape" in error.msg else ""
        return BadRow(f"is not JSON ({error.msg.removesuffix(' at')} at {excerpt!r}).{fix}")
    return BadRow("holds a number with too many digits. Put it in quotes.")


def _depth(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0
