"""The banner at the top of the page: whether the run is going on, or how it ended and why."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from lockstep.rl.run.report.lines import as_text
from lockstep.rl.run.report.samples import clip
from lockstep.rl.run.report.secrets import without_secrets
from lockstep.rl.run.status import Status

MAX_CAUSE = 16_000  # characters
GO_ON = "The same command goes on from the last checkpoint."

type Tone = Literal["good", "bad", "warning", ""]


@dataclass(frozen=True)
class Banner:
    title: str
    detail: str
    tone: Tone
    cause: str = ""


def training_banner(status: Status | None, last_step: int | None, last_sampled_step: int | None) -> Banner:
    """`last_step` is the last with metrics, and `last_sampled_step` the last with a file of training samples."""
    where = f"after step {last_step:,}" if last_step else "before the first step had finished"
    if status is None:
        detail = f"This folder does not record how its run ended. As of {_now()}, "
        detail += f"its metrics reach step {last_step:,}." if last_step else "no step has finished."
        if last_sampled_step and last_sampled_step > (last_step or 0):
            detail += f" Step {last_sampled_step:,} has samples but no metrics: it failed, was stopped or is going on."
        return Banner("Status unknown", detail, "warning")
    match status.state:
        case "running":
            detail = f"This page is as of {_now()}, {where}. `lockstep report` writes it anew at any time."
            return Banner("Running", detail, "")
        case "finished":
            return Banner("Finished", f"The run ended after step {last_step:,}." if last_step else "", "good")
        case "interrupted":
            return Banner("Interrupted", f"The run was stopped {where}. {GO_ON}", "warning")
        case "killed":
            return Banner("Killed", f"The run's process died {where}, and left no cause. {GO_ON}", "bad")
    return Banner("Failed", f"An error stopped the run {where}.", "bad", _cause(status))


def evaluation_banner(status: Status | None, has_scores: bool) -> Banner:
    """For a folder of `lockstep eval`, which writes its scores last of all."""
    if status and status.state == "failed":
        return Banner("Evaluation failed", "", "bad", _cause(status))
    if has_scores:
        return Banner("Evaluation finished", "Nothing was trained.", "good")
    return Banner("Evaluation not finished", f"As of {_now()}, it has no scores.", "warning")


def _cause(status: Status) -> str:
    return clip(without_secrets(as_text(status.cause)), MAX_CAUSE)


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
