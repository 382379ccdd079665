"""What calls of the benchmark have measured, as it is kept in a file and merged."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from benchmarks.comparison.profiles import Profile
from benchmarks.comparison.workload import Figures
from lockstep.rl.errors import UserError


@dataclass(frozen=True)
class Measurement:
    """One side's runs of one work, in one call."""

    runs: list[Figures]
    floor: float | None = None
    max_diff: float | None = None  # between the logprobs of a side of ours and the trainer's, once they are checked
    settings: dict[str, Any] = field(default_factory=dict)  # those that differ from the defaults
    card: dict[str, Any] = field(default_factory=dict)
    started_at: str = ""


@dataclass(frozen=True)
class Results:
    card: str  # its name
    models: dict[str, Any]  # their sizes
    # All three are by "side/work".
    measurements: dict[str, Measurement] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    profiles: dict[str, Profile] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_text())
            measurements = {name: Measurement(**fields) for name, fields in stored["measurements"].items()}
            return cls(stored["card"], stored["models"], measurements, stored["failures"], stored["profiles"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} holds no results of this benchmark ({error!r}). Name another file.") from None

    def as_table(self) -> dict[str, Any]:
        return asdict(self)

    def updated(self, later: Self) -> Self:
        """Add later results. Whatever they measured or failed at replaces all that was known of it."""
        if later.card != self.card:
            raise UserError(f"Results from {self.card} and from {later.card} cannot share a report. Use two files.")
        if later.models != self.models:
            raise UserError(f"Results for {self.models} and for {later.models} cannot share a report. Use two files.")
        replaced = later.measurements.keys() | later.failures.keys()

        def merged[T](old: dict[str, T], new: dict[str, T]) -> dict[str, T]:
            return {name: value for name, value in old.items() if name not in replaced} | new

        return type(self)(
            self.card,
            self.models,
            merged(self.measurements, later.measurements),
            merged(self.failures, later.failures),
            merged(self.profiles, later.profiles),
        )
