"""`lockstep.json`, which says what an adapter was trained on, or what a merged model was made from."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import Checkpoint, towers_agree
from lockstep.rl.model.geometry import read_json

ORIGIN = "lockstep.json"


@dataclass(frozen=True, kw_only=True)
class Origin:
    base_model: str  # a hub id or an absolute path
    base_revision: str | None = None
    base_fingerprint: str
    base_digest: str | None = None  # format 1 has none
    base_tower_digest: str | None = None
    wandb_id: str | None = None  # names the run
    step: int | None = None
    merged: bool = False
    merged_adapters: tuple[str, ...] = ()  # the marks of every adapter in a merged model, those of its base included

    @classmethod
    def of(cls, base: Checkpoint, base_name: str, wandb_id: str | None, step: int | None) -> "Origin":
        """Describe an adapter that was trained on `base`. `base_name` is the `--model` by which that was opened."""
        return cls(
            base_model=base_name if base.revision else str(base.folder.absolute()),
            base_revision=base.revision,
            base_fingerprint=base.fingerprint(),
            base_digest=base.digest(),
            base_tower_digest=base.tower_digest(),
            wandb_id=wandb_id,
            step=step,
        )

    def has_base(self, model: Checkpoint) -> bool:
        if self.base_fingerprint != model.fingerprint():
            return False
        if self.base_digest is None:
            return True
        return self.base_digest == model.digest() and towers_agree(self.base_tower_digest, model.tower_digest())

    @property
    def marks(self) -> set[str]:
        """The strings that identify this adapter, or the adapters in this merged model."""
        marks = set(self.merged_adapters)
        if self.wandb_id is not None and self.step is not None:
            marks.add(f"run {self.wandb_id} step {self.step}")
        return marks


def write_origin(folder: Path, origin: Origin) -> None:
    (folder / ORIGIN).write_text(json.dumps(asdict(origin), indent=2) + "\n")


def read_origin(folder: Path) -> Origin | None:
    path = folder / ORIGIN
    if not path.exists():
        return None
    try:
        return TypeAdapter(Origin).validate_python(read_json(path))
    except ValidationError:
        raise UserError(f"{path} is not as Lockstep wrote it. Restore it, or delete it.") from None


def merged_origin(model: Checkpoint) -> Origin | None:
    """What a model was made from, if it is a merged export. No other model has the file."""
    return read_origin(model.folder)
