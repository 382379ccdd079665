"""Which samples go to wandb, and as what rows."""

import math
from collections.abc import Sequence
from pathlib import Path

from rl.report.samples import Limits, Message, read_excerpt

LIMITS = Limits(read=32 * 10**6, text=4_000, size=200_000, samples=32)
MAX_TABLES, LEAST_INTERVAL = 100, 10
COLUMNS = "step group prompt response label reward reward_parts advantage tokens truncated failure source".split()


class Schedule:
    """Training and each evaluation get a table at their first step in every interval, and at the run's last."""

    def __init__(self, folder: Path, last_step: int) -> None:
        self.folder, self.last_step = folder, last_step
        self.interval = LEAST_INTERVAL * math.ceil(max(1, last_step) / (LEAST_INTERVAL * MAX_TABLES))
        self.served: dict[str, int] = {}

    def due(self, metrics: dict[str, float]) -> dict[str, Path]:
        """Files by table name. It must see every step, so that a resumed run gets the same tables."""
        step = int(metrics["step"])
        stem, span = f"step-{step:06}", step // self.interval
        files = {"samples/train": self.folder / "samples" / f"{stem}.jsonl"} if "rollout/step" in metrics else {}
        for name in (key.removeprefix("eval/") for key in metrics if key.startswith("eval/") and key.count("/") == 1):
            files[f"samples/eval-{name}"] = self.folder / "eval" / f"{stem}-{name}.jsonl"
        due = {k: v for k, v in files.items() if (step == self.last_step or self.served.get(k) != span) and v.exists()}
        self.served |= dict.fromkeys(due, span)
        return due


def table_rows(path: Path, step: int) -> list[list[object]]:
    return [
        [
            *(step, group.index, _text(group.prompt), _text(answer.messages), group.label, answer.reward),
            ", ".join(f"{name} {value}" for name, value in answer.parts),
            *(answer.advantage, answer.num_tokens, answer.truncated, answer.failure, group.source),
        ]
        for group in read_excerpt(path, LIMITS).groups
        for answer in group.answers
    ]


def _text(messages: Sequence[Message]) -> str:
    return "\n\n".join(f"[{m.role}]\n{m.content}" if m.role else m.content for m in messages)
