"""Puts the run's data, the style and the script into one file.

Nothing from the run becomes markup: it all travels as JSON without a `<`, and the script makes text nodes of it.
"""

import base64
import hashlib
import json
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import zip_longest
from pathlib import Path
from string import Template
from typing import Any

from rl.errors import UserError
from rl.files import write_file
from rl.report.curves import read_history
from rl.report.samples import Excerpt, Limits, read_excerpt

REPORT = "report.html"
MB = 10**6
NEWEST = Limits(read=32 * MB, text=16_000, size=2 * MB, samples=2048)
EARLIER = Limits(read=8 * MB, text=6_000, size=MB // 4, samples=512)
MAX_FILES, MAX_READ, MAX_SIZE = 60, 160 * MB, 8 * MB  # no file is begun beyond these


@dataclass(frozen=True)
class SampleFile:
    path: str  # within the run's folder
    step: int
    evaluation: str | None


@dataclass(frozen=True)
class Batch:
    file: SampleFile
    excerpt: Excerpt


def write_report(run: Path) -> Path:
    """Replaces the run's report in one move. The run may be going on."""
    if not any((run / name).is_file() for name in ("config.toml", "metrics.jsonl")):
        raise UserError(f"{run} is not a run: it has no config.toml and no metrics.jsonl. Name a run's --out folder.")
    own = run / f".{REPORT}.{os.getpid()}"  # the run and `lockstep report` may write at the same time
    try:
        write_file(own, _page(_content(run)))
        return own.replace(run / REPORT)
    except OSError as error:
        raise UserError(f"The report of {run} cannot be written: {error}.") from None


def _content(run: Path) -> dict[str, Any]:
    sample_files = _sample_files(run)
    return {
        "name": run.resolve().name,
        "settings": _settings(run / "config.toml"),
        "history": read_history(run / "metrics.jsonl"),
        "batches": sorted(_batches(run, sample_files), key=lambda batch: (batch.file.step, batch.file.path)),
        "num_files": len(sample_files),
    }


def _page(content: Mapping[str, Any]) -> str:
    page, style, script = (
        (files("rl.report") / name).read_text("utf-8") for name in ("page.html", "page.css", "page.js")
    )
    data = json.dumps(content, default=vars, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    hashes = {"style_hash": _hash(style), "script_hash": _hash(script)}
    return Template(page).substitute(hashes, style=style, script=script, data=data)


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _settings(path: Path) -> list[tuple[str, str]]:
    try:
        return list(_flatten(tomllib.loads(path.read_text("utf-8-sig"))))
    except (FileNotFoundError, ValueError) as error:
        return [(path.name, f"cannot be read: {error}")]


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _sample_files(run: Path) -> list[SampleFile]:
    paths = [f"{folder}/{path.name}" for folder in ("samples", "eval") for path in (run / folder).glob("step-*")]
    matches = (re.fullmatch(r"\w+/step-(\d+)(?:-(.+))?\.jsonl", path, re.DOTALL) for path in paths)
    return sorted((SampleFile(m[0], int(m[1]), m[2]) for m in matches if m), key=lambda file: (file.step, file.path))


def _batches(run: Path, sample_files: Sequence[SampleFile]) -> Iterator[Batch]:
    """Training and each evaluation take turns, so that all are covered from end to end when the room runs out."""
    series = defaultdict[str | None, list[SampleFile]](list)
    for file in sample_files:
        series[file.evaluation].append(file)
    order = [file for turn in zip_longest(*map(_coarse_to_fine, series.values())) for file in turn if file]
    num_read = size = 0
    for file in order[:MAX_FILES]:
        if num_read >= MAX_READ or size >= MAX_SIZE:
            return
        try:
            excerpt = read_excerpt(run / file.path, NEWEST if file is series[file.evaluation][-1] else EARLIER)
        except FileNotFoundError:  # a resume has just removed it
            continue
        num_read, size = num_read + excerpt.num_read, size + excerpt.size
        yield Batch(file, excerpt)


def _coarse_to_fine(series: Sequence[SampleFile]) -> list[SampleFile]:
    """The last, the first, the middle, the quarters, and so on."""
    last = len(series) - 1
    places = [last * i // 2**depth for depth in range(MAX_FILES.bit_length() + 1) for i in range(2**depth, -1, -1)]
    return [series[place] for place in dict.fromkeys(places)]
