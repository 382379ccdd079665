"""The settings and inputs that changed while a run went on. Scores are never compared across one. Imports no torch."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from lockstep.rl.errors import UserError
from lockstep.rl.files import write_file

CHANGES = "changes.json"


@dataclass(frozen=True)
class Change:
    step: int  # the last step before it
    description: str  # such as "--lr changed from 1e-05 to 2e-05" or "the reward's code changed"


def read_changes(run: Path) -> list[Change]:
    """Reads a run's changes, in the order of their steps."""
    path = run / CHANGES
    try:
        return [Change(**entry) for entry in json.loads(path.read_bytes())]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError):
        raise UserError(f"{path} is not a list of changes. Restore it, or delete it to forget them.") from None


def write_changes(run: Path, changes: Sequence[Change]) -> None:
    write_file(run / CHANGES, json.dumps([asdict(change) for change in changes], indent=1) + "\n")
