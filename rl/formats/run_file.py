"""run.json, and whether a folder's run is the one that a command asks for."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from lockstep.rl.errors import UserError
from lockstep.rl.files import write_file
from lockstep.rl.formats.run_checkpoint import FORMAT, Identity, check_format
from lockstep.rl.model.names import is_mtp

RUN = "run.json"


@dataclass(frozen=True)
class RunFile:
    """The content of run.json."""

    identity: Identity
    saved_step: int | None  # of the latest checkpoint that was written, or 0; format 1 does not say


def read_run_file(run: Path) -> RunFile | None:
    """Reads a run's run.json. Returns None if the folder has none."""
    path = run / RUN
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_bytes())
        check_format(content, path)
        identity = TypeAdapter(Identity).validate_python(content)
        saved_step: int | None = TypeAdapter(int | None).validate_python(content.get("saved_step"))
        return RunFile(identity, saved_step)
    except UserError:
        raise
    except ValueError:
        raise UserError(
            f"{path} is damaged or not Lockstep's. Choose another --out, or delete it if the run has a checkpoint."
        ) from None


def write_run_file(run: Path, identity: Identity, saved_step: int) -> None:
    content = {"format": FORMAT, "saved_step": saved_step} | asdict(identity)
    write_file(run / RUN, json.dumps(content, indent=1) + "\n")


def describe_mismatch(old: Identity, new: Identity, run: Path, model: str | None) -> str | None:
    """Why a run with the identity `old` cannot go on as `new`, or None if it can."""
    advice = f"Use the settings in {run / 'config.toml'}, or choose another --out."
    had_mtp = any(map(is_mtp, old.adapter))
    if old.model_fingerprint == new.model_fingerprint and had_mtp != any(map(is_mtp, new.adapter)):
        return (
            f"The run in {run} was started {'with' if had_mtp else 'without'} --mtp.train, and must go on so. "
            f"Or start another from it, with --adapter {run / 'adapter'} and another --out."
        )
    if not old.has_model_of(new):
        return f"The run in {run} was trained on another model than {model}. {advice}"
    for module in [*old.adapter, *new.adapter]:
        if old.adapter.get(module) != new.adapter.get(module):
            was = _describe(old.adapter.get(module))
            now = _describe(new.adapter.get(module))
            return f"The run in {run} has another adapter shape: {module} had {was}, now {now}. {advice}"
    return None


def _describe(lora: Mapping[str, float] | None) -> str:
    return f"rank {lora['rank']} and alpha {lora['alpha']:g}" if lora else "no adapter"
