"""Turns the values of Python, NumPy and pandas into JSON's types."""

import datetime
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import PIL.Image

from lockstep.rl.data.records import MAX_DEPTH, TOO_DEEP, BadRow, bytes_text, finite_or_none
from lockstep.rl.images import spool
from lockstep.rl.images.decoding import BadImage, as_shown, digest_of, encode_png
from lockstep.rl.images.image import Image

TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
WRITTEN_AS_TEXT = (*TIMES, Decimal, Fraction, PurePath, UUID)


def json_value(value: Any, column: str = "", depth: int = 1) -> Any:
    """Return a row, or a value at `depth` in its `column`, as JSON would hold it. Every missing value is None."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return finite_or_none(value)
    if isinstance(value, Mapping | list | tuple) and depth > MAX_DEPTH:
        raise BadRow(TOO_DEEP)
    if isinstance(value, Mapping):
        plain = {str(key): json_value(item, column or str(key), depth + 1) for key, item in value.items()}
        if len(plain) < len(value):
            raise BadRow(f"has two keys that are the same as text among {list(value)!r:.100}. Rename one.")
        return plain
    if isinstance(value, list | tuple):
        return [json_value(item, column, depth + 1) for item in value]
    if isinstance(value, np.ndarray):
        return json_value(list(value) if value.ndim else value[()], column, depth)
    if isinstance(value, np.floating):
        return finite_or_none(str(value))  # float32's 0.1 stays 0.1
    if isinstance(value, bytes):
        return bytes_text(value)
    if isinstance(value, PIL.Image.Image):
        return _kept_pixels(value, column)
    if isinstance(value, Image):
        return spool.refer_to(value.to_bytes())
    if isinstance(value, WRITTEN_AS_TEXT):
        return str(value) if value == value else None  # NaT and NaN differ from themselves
    if hasattr(value, "tolist"):  # NumPy's other scalars, and tensors
        return json_value(value.tolist(), column, depth)

    import pandas  # slow to import

    if value is pandas.NA:
        return None
    raise BadRow(
        f"has a {type(value).__name__} in {column!r}, which JSON cannot hold. "
        "Make it text, a number, a list or a dict, or drop the column."
    )


def _kept_pixels(image: PIL.Image.Image, column: str) -> str:
    try:
        pixels = as_shown(image)
    except BadImage as problem:
        raise BadRow(f"has an image in {column!r} that {problem}") from None
    return spool.refer_to(encode_png(pixels), digest_of(pixels))  # a table's name then does not depend on the encoder
