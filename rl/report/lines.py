"""Reading the JSONL files of a run that may be going on, or may have been killed."""

import json
import math
from contextlib import suppress
from typing import Any

import orjson


def parse_line(line: bytes) -> dict[str, Any] | None:
    """None for a torn or damaged line. orjson is the faster, and refuses NaN and lone surrogates."""
    for loads in (orjson.loads, json.loads):
        with suppress(ValueError, RecursionError):
            row = loads(line)
            return row if isinstance(row, dict) else None
    return None


def finite(value: object) -> float | None:
    with suppress(OverflowError):
        if isinstance(value, int | float) and math.isfinite(value):
            return float(value)
    return None
