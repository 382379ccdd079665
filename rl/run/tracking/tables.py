"""Which samples go to wandb, and as what rows."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lockstep.rl.run.report.excerpts import Limits, read_excerpt
from lockstep.rl.run.report.history import evaluations_in
from lockstep.rl.run.report.samples import Answer, Group, Message, thumbnails_in

LIMITS = Limits(search=32 * 10**6, text=4_000, size=200_000, samples=32)
MAX_TABLES = 100
MAX_IMAGES = 8  # of a row
LEAST_INTERVAL = 10


class Schedule:
    """Training and each evaluation get a table at their first step in every interval, and at the run's last."""

    def __init__(self, folder: Path, last_step: int) -> None:
        self.folder = folder
        self.last_step = last_step
        self.interval = LEAST_INTERVAL * math.ceil(max(1, last_step) / (LEAST_INTERVAL * MAX_TABLES))
        self.served: dict[str, int] = {}  # by table name, the last interval that got one

    def due(self, metrics: dict[str, float]) -> dict[str, Path]:
        """Returns the files to send, by table name. It must see every step, so that a resume gets the same tables."""
        step = int(metrics["step"])
        stem = f"step-{step:06}"
        files = {"samples/train": self.folder / "samples" / f"{stem}.jsonl"} if "rollout/step" in metrics else {}
        for name in (evaluation.removeprefix("eval/") for evaluation in evaluations_in(metrics)):
            files[f"samples/eval-{name}"] = self.folder / "eval" / f"{stem}-{name}.jsonl"
        interval_index = step // self.interval
        due = {}
        for name, path in files.items():
            is_due = step == self.last_step or self.served.get(name) != interval_index
            if is_due and path.exists():
                due[name] = path
                self.served[name] = interval_index
        return due


def table_rows(path: Path, step: int) -> list[dict[str, Any]]:
    """Returns a row for each sample of the file's excerpt, with its values by column. Its `images` are files."""
    groups = read_excerpt(path, LIMITS).groups
    answers = [(group, answer) for group in groups for answer in group.answers]
    has_agent = any(answer.num_calls for _, answer in answers)
    rows = [_row(step, group, answer) | (_agent_columns(answer) if has_agent else {}) for group, answer in answers]
    images = [_thumbnails(path.parent.parent, group, answer) for group, answer in answers]
    return [row | {"images": own} for row, own in zip(rows, images, strict=True)] if any(images) else rows


def _thumbnails(run: Path, group: Group, answer: Answer) -> list[Path]:
    paths = [run / name for name in thumbnails_in([*group.prompt, *answer.messages])]
    return [path for path in paths if path.is_file()][:MAX_IMAGES]


def _row(step: int, group: Group, answer: Answer) -> dict[str, object]:
    return {
        "step": step,
        "group": group.index,
        "prompt": _text(group.prompt),
        "response": _text(answer.messages),
        "label": group.label,
        "reward": answer.reward,
        "outcome": answer.outcome,
        "reward_parts": ", ".join(f"{name} {value}" for name, value in answer.parts),
        "advantage": answer.advantage,
        "tokens": answer.num_tokens,
        "truncated": answer.truncated,
        "failure": answer.failure,
        "source": group.source,
    }


def _agent_columns(answer: Answer) -> dict[str, object]:
    return {"calls": answer.num_calls, "branches": answer.num_branches}


def _text(messages: Sequence[Message]) -> str:
    texts = [f"[{message.role}]\n{message.content}" if message.role else message.content for message in messages]
    return "\n\n".join(texts)
