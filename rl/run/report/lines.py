"""Values on their way from a run's JSONL files, which may be torn or damaged, into the page's JSON."""

import json
import re
import sys
from typing import Any

import orjson

SURROGATE = re.compile("[\ud800-\udfff]")


def parse_line(line: bytes) -> dict[str, Any] | None:
    """Parses a JSON object, or returns None for a damaged line."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def finite(value: object) -> float | None:
    """Returns the value as a float, or None if it is no finite number."""
    if isinstance(value, int | float) and abs(value) <= sys.float_info.max:
        return float(value)
    return None


def as_text(value: object) -> str:
    """Returns the value as valid Unicode: a text as it is, None as nothing, and anything else as JSON."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)


def to_json(value: object) -> bytes:
    """Writes JSON without a `<`, so that nothing in it can end the page's script element."""
    return orjson.dumps(value).replace(b"<", b"\\u003c")
