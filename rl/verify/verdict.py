"""The result of `lockstep verify`."""

from dataclasses import dataclass

from lockstep.rl.verify.measurements import Measurements

LABEL_WIDTH = 14


@dataclass(frozen=True)
class Verdict:
    """Whether a checkpoint loads as the model that it is. It does if there are no problems."""

    model: str
    measurements: Measurements | None  # None if a problem kept the model from being run
    problems: list[str]

    def __str__(self) -> str:
        rows = {"Model": self.model}
        if self.measurements:
            rows |= self.measurements.rows()
        rows["Verdict"] = "failed" if self.problems else "passed"
        return "\n".join(label.ljust(LABEL_WIDTH) + text for label, text in rows.items())
