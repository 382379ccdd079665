"""What a run and its wandb writer tell each other, besides the metrics."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lockstep.rl.run.tracking.scratch import Scratch

type Mode = Literal["online", "offline"]


@dataclass(frozen=True)
class Request:
    """All that wandb learns of the run besides its steps. It holds no secret."""

    folder: Path
    run_id: str
    mode: Mode
    settings: dict[str, Any]
    command: list[str]
    changes: list[str]
    timeout: float
    scratch: Scratch


@dataclass(frozen=True)
class Failure:
    reason: str
    is_mistake: bool = False  # the user's, such as a wrong key; waiting would not help
