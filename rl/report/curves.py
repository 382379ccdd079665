"""The metrics of a run as curves of bounded length."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from rl.report.lines import finite, parse_line

MAX_POINTS, MAX_CURVES = 500, 200

type Reading = tuple[int, float | None]


@dataclass(frozen=True)
class Curve:
    """A point is [step, value], or [last step, mean, first step, least, greatest] if it stands for several steps.

    So thinning hides no spike. A value that is not a finite number is None.
    """

    name: str
    points: list[list[float | None]]
    first: Reading
    last: Reading
    greatest: float | None
    num_values: int
    num_not_finite: int


@dataclass(frozen=True)
class History:
    last_step: int | None
    curves: list[Curve]
    num_curves_left_out: int
    num_damaged_lines: int


def read_history(path: Path) -> History:
    """What follows the last newline is still being written, or was cut short by a kill."""
    lines = [line for line in path.read_bytes().split(b"\n")[:-1] if line.strip()] if path.exists() else []
    rows = [row for row in map(parse_line, lines) if row and isinstance(row.get("step"), int)]
    readings = defaultdict[str, list[Reading]](list)
    for row in rows:
        for name, value in row.items():
            readings[name].append((row["step"], finite(value)))
    names = [name for name in readings if name.rpartition("/")[2] != "step" or name.count("/") > 1]
    kept = set(sorted(names, key=lambda name: name.count("/"))[:MAX_CURVES])  # reward parts are the first to go
    curves = [_curve(name, readings[name]) for name in names if name in kept]
    return History(rows[-1]["step"] if rows else None, curves, len(names) - len(kept), len(lines) - len(rows))


def _curve(name: str, readings: Sequence[Reading]) -> Curve:
    points = [_point(span) for span in batched(readings, math.ceil(len(readings) / MAX_POINTS))]
    values = [value for _, value in readings if value is not None]
    greatest = max(values, default=None)
    return Curve(name, points, readings[0], readings[-1], greatest, len(readings), len(readings) - len(values))


def _point(span: Sequence[Reading]) -> list[float | None]:
    step, values = span[-1][0], [value for _, value in span if value is not None]
    if not values:
        return [step, None]
    if len(span) == 1:
        return [step, _rounded(values[0])]
    mean = sum(value / len(values) for value in values)
    return [step, _rounded(mean), span[0][0], _rounded(min(values)), _rounded(max(values))]


def _rounded(value: float) -> float | None:
    return finite(float(f"{value:.6g}"))
