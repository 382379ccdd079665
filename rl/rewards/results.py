"""Turns what a reward function returned into a reward and its parts."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

TOTALS = ("reward", "score")

type Result = tuple[float, dict[str, float]]


def summed(returned: Any) -> Result:
    """A number, or a dict of parts that add up to the reward."""
    parts = dict(returned) if isinstance(returned, Mapping) else {}
    values = parts.values() or [returned]
    if not all(map(_is_finite_number, values)):
        raise ValueError(f"the reward returned {reprlib.repr(returned)}, not a finite number or a dict of them")
    return math.fsum(values), {str(name): float(value) for name, value in parts.items()}


def keyed(returned: Any) -> Result:
    """In Miles one entry of a dict is the reward and the others are notes, which a sum would count twice."""
    key = next((key for key in TOTALS if isinstance(returned, Mapping) and key in returned), None)
    if key is None:
        return summed(returned)
    notes = {str(name): float(value) for name, value in returned.items() if name != key and _is_finite_number(value)}
    return summed({key: returned[key]})[0], notes


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return False
