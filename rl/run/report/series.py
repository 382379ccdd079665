"""A run's files of samples, in series: one for training and one for each evaluation."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lockstep.rl.run.report.lines import as_text
from lockstep.rl.run.report.samples import Group

MB = 10**6
NEWEST_TEXT = 16_000  # characters of a prompt, response or traceback in a series' last file
EARLIER_TEXT = 6_000
FILE_NAME = re.compile(r"step-(\d+)(?:-(.+))?\.jsonl", re.DOTALL)


@dataclass(frozen=True)
class SampleFile:
    path: Path
    step: int
    size: int


@dataclass(frozen=True)
class Budget:
    """What one series may take."""

    size: int  # bytes in the page
    search: int  # bytes of its files in which failures are looked for
    read: int  # bytes of its files that are read in all


@dataclass(frozen=True)
class Batch:
    """What the page holds of one file."""

    path: str  # within the run's folder
    step: int
    groups: Sequence[Group]
    num_samples: int | None  # in the file; None if it was not read to its end

    @classmethod
    def of(cls, file: SampleFile, groups: Sequence[Group], num_samples: int | None) -> "Batch":
        return cls(as_text(f"{file.path.parent.name}/{file.path.name}"), file.step, groups, num_samples)


@dataclass(frozen=True)
class Series:
    evaluation: str | None  # None for training
    batches: Sequence[Batch]
    num_files: int


def list_sample_files(run: Path) -> dict[str | None, list[SampleFile]]:
    """Returns each evaluation's files under its name and those of training under None, in the order of their steps."""
    series = defaultdict[str | None, list[SampleFile]](list)
    for path in [*(run / "samples").glob("step-*"), *sorted((run / "eval").glob("step-*"))]:
        if match := FILE_NAME.fullmatch(path.name):
            with suppress(FileNotFoundError):  # a resume has just removed it
                file = SampleFile(path, int(match[1]), path.stat().st_size)
                evaluation = as_text(match[2]) if match[2] else None
                series[evaluation].append(file)
    return {name: sorted(files, key=lambda file: file.step) for name, files in series.items()}


def coarse_to_fine(files: Sequence[SampleFile]) -> Iterator[SampleFile]:
    """Yields every file: the last, the first, the middle one, those at the quarters, and so on."""
    last = len(files) - 1
    seen = set[int]()
    for depth in range(last.bit_length() + 1):
        for numerator in range(2**depth, -1, -1):
            index = last * numerator // 2**depth
            if index not in seen:
                seen.add(index)
                yield files[index]
