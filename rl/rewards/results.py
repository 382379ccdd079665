"""Turns what a reward returned into a reward and its parts, by one rule for every form of reward."""

import math
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

TOTALS = ("reward", "score")
LIKE_A_TOTAL = re.compile(r"((total|overall|final)[_ ]?)?(reward|score)|total|overall", re.IGNORECASE)


@dataclass(frozen=True)
class Result:
    """What a worker sends back. The fields are those of `Scored`."""

    reward: float | None
    parts: Mapping[str, float] = field(default_factory=dict)
    failure: str | None = None
    unreachable: bool = False


class BadResult(ValueError):
    """What a reward returned is no reward. `problem` says why without quoting it."""

    def __init__(self, returned: Any, problem: str) -> None:
        super().__init__(f"the reward returned {reprlib.repr(returned)}, {problem}")
        self.problem = problem


def read_result(returned: Any) -> Result:
    """Reads a number, a dict, or None, which leaves the sample out.

    A dict's `reward` entry, or else its `score`, is the reward, and its other numbers are only reported. The entries
    of a dict with neither are summed.
    """
    if returned is None:
        return Result(None)
    if not isinstance(returned, Mapping):
        if not _is_finite_number(returned):
            raise BadResult(returned, "which is not a finite number, a dict of them or None")
        return Result(float(returned))

    numbers = {str(name): float(value) for name, value in returned.items() if _is_finite_number(value)}
    total = next((name for name in TOTALS if name in returned), None)
    if total:
        if total not in numbers:
            raise BadResult(returned, f"whose `{total}` is not a finite number")
        reward = numbers.pop(total)
        return Result(reward, numbers)
    if not numbers or len(numbers) < len(returned):
        raise BadResult(returned, "which has no `reward` entry, and a part that is not a finite number, or no part")
    if len(numbers) > 1 and any(map(LIKE_A_TOTAL.fullmatch, numbers)):
        raise BadResult(returned, "whose sum would count its total as a part. Name the total `reward`")
    return Result(math.fsum(numbers.values()), numbers)


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return False
