"""Checkpoints: safetensors and JSON under serving names, independent of the trainer's layout."""

import hashlib
import json
import re
import secrets
import shutil
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from pydantic import BaseModel
from safetensors.torch import load_file, save_file
from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.files import PARTIAL, new_folder, write_file
from lockstep.rl.flat_tensors import FlatTensors, in_buckets
from lockstep.rl.formats.backlog import BACKLOG, Backlog, read_backlog, write_backlog
from lockstep.rl.formats.checkpoint import Checkpoint, towers_agree
from lockstep.rl.formats.stored_settings import from_stored, names_moved_reward, to_stored
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.protocols import TrainerState

FORMAT = 2
CHECKPOINTS = "checkpoints"
STATE = "state.json"
SHARD_BYTES = 1 << 30
MOMENTS = ("exp_avg", "exp_avg_sq")
REWARD_DIGESTS = ("reward's file", "reward's code")


@dataclass(frozen=True)
class Identity:
    """What stays the same for a run's whole life."""

    wandb_id: str
    model_fingerprint: str
    adapter: Mapping[str, Mapping[str, int | float]]  # each module's rank and alpha
    model_digest: str | None = None  # of all its language model's weights; format 1 has none
    tower_digest: str | None = None

    @classmethod
    def new(cls, model: Checkpoint, adapter: AdapterSpec) -> "Identity":
        """Describes a model and an adapter's shape, under a new id."""
        shape = {name: {"rank": lora.rank, "alpha": lora.alpha} for name, lora in adapter.modules.items()}
        return cls(secrets.token_hex(4), model.fingerprint(), shape, model.digest(), model.tower_digest())

    def has_model_of(self, new: "Identity") -> bool:
        if self.model_fingerprint != new.model_fingerprint:
            return False
        return self.model_digest in (None, new.model_digest) and towers_agree(self.tower_digest, new.tower_digest)


@dataclass(frozen=True)
class Position:
    """How far a run has come."""

    step: int = 0
    data: int = 0  # in the stream of prompts
    backlog: Backlog | None = None  # with partial rollouts


@dataclass(frozen=True)
class Saved:
    """A checkpoint in memory."""

    identity: Identity
    position: Position
    settings: Mapping[str, Any]  # as a recipe's table; the learning-rate schedule is a function of these and the step
    digests: Mapping[str, str]  # of the inputs that can change under an unchanged setting
    trainer: TrainerState
    unlogged: Mapping[str, float] | None = None  # the step's metrics, which are logged after its evaluation
    is_temporary: bool = False  # the next checkpoint replaces it
    format: int = FORMAT


class StateFile(BaseModel):
    """The content of a checkpoint's state.json."""

    format: int
    step: int
    data_position: int
    num_updates: int
    num_mtp_updates: int
    is_temporary: bool = False  # format 1 has none
    settings: dict[str, Any]
    digests: dict[str, str]
    unlogged: dict[str, int | float] | None
    identity: Identity
    checksums: dict[str, str]


class DamagedCheckpoint(Exception):
    """A checkpoint cannot be read. The message says why."""


class MissingFile(DamagedCheckpoint):
    """A checkpoint appears whole, so someone has deleted the file."""


def check_format(content: Any, path: Path) -> None:
    """Refuses a file of a later release, whatever else it holds."""
    number = content.get("format") if isinstance(content, dict) else None
    if isinstance(number, int) and number > FORMAT:
        raise UserError(f"{path} has format {number}, and this Lockstep reads up to {FORMAT}. Upgrade Lockstep.")


def step_of(path: Path) -> int:
    """The step in the name of a checkpoint or of a file of samples."""
    match = re.match(r"step-(\d+)", path.name)
    return int(match[1]) if match else -1


def checkpoint_paths(run: Path) -> list[Path]:
    """The run's checkpoints, the latest first."""
    paths = [path for path in (run / CHECKPOINTS).glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=step_of, reverse=True)


def write_checkpoint(path: Path, saved: Saved) -> None:
    """Writes a checkpoint, which appears whole or not at all."""
    trainer = saved.trainer
    by_kind = {"masters": trainer.masters}
    if trainer.moments:
        by_kind.update(zip(MOMENTS, trainer.moments, strict=True))
    for age, adapter in enumerate(trainer.earlier, 1):
        by_kind[f"earlier_{age}"] = adapter
    with new_folder(path) as folder:
        for kind, flat in by_kind.items():
            tensors = flat.tensors()
            for number, names in enumerate(in_buckets(flat.shapes, torch.float32.itemsize, SHARD_BYTES), 1):
                save_file({name: tensors[name].clone() for name in names}, folder / f"{kind}-{number:05}.safetensors")
        if saved.position.backlog:
            write_backlog(folder / BACKLOG, saved.position.backlog)
        state = StateFile(
            format=FORMAT,
            step=saved.position.step,
            data_position=saved.position.data,
            num_updates=trainer.num_updates,
            num_mtp_updates=trainer.num_mtp_updates,
            is_temporary=saved.is_temporary,
            settings=dict(saved.settings),
            digests=dict(saved.digests),
            unlogged=None if saved.unlogged is None else dict(saved.unlogged),
            identity=saved.identity,
            checksums={file.name: _checksum(file) for file in sorted(folder.iterdir())},
        )
        _write_state(folder, state)


def update_state(path: Path, saved: Saved) -> None:
    """Replaces what a checkpoint that exists says of its run. Its tensors stay."""
    state = read_state(path)
    state.settings = dict(saved.settings)
    state.digests = dict(saved.digests)
    state.unlogged = None if saved.unlogged is None else dict(saved.unlogged)
    state.is_temporary = saved.is_temporary
    _write_state(path, state)


def read_state(path: Path) -> StateFile:
    """Reads a checkpoint's state.json and none of its tensors."""
    try:
        content = json.loads((path / STATE).read_bytes())
        check_format(content, path)
        state = StateFile.model_validate(content)
    except FileNotFoundError:
        raise MissingFile(f"{STATE} is missing") from None
    except UserError:
        raise
    except ValueError:
        raise DamagedCheckpoint(f"{STATE} is incomplete") from None
    if names_moved_reward(state.settings):  # its file is another, and it is the same reward
        state.digests = {name: digest for name, digest in state.digests.items() if name not in REWARD_DIGESTS}
    state.settings = from_stored(state.settings)
    return state


def read_checkpoint(path: Path) -> Saved:
    """Reads a checkpoint and verifies its checksums. Raises `DamagedCheckpoint` if it is not whole."""
    state = read_state(path)
    tensors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, checksum in state.checksums.items():
        if not (path / name).is_file():
            raise MissingFile(f"{name} is missing")
        if _checksum(path / name) != checksum:
            raise DamagedCheckpoint(f"{name} is not as it was written")
        if name != BACKLOG:
            kind = name.rpartition("-")[0]
            tensors[kind] |= load_file(path / name)
    backlog = read_backlog(path / BACKLOG) if BACKLOG in state.checksums else None
    return Saved(
        identity=state.identity,
        position=Position(state.step, state.data_position, backlog),
        settings=state.settings,
        digests=state.digests,
        trainer=_trainer_state(state, tensors),
        unlogged=state.unlogged,
        is_temporary=state.is_temporary,
        format=state.format,
    )


def prune_checkpoints(run: Path, keep: int | None) -> None:
    """Deletes the temporary checkpoints but the latest, and the others beyond the last `keep`."""
    num_kept = 0
    for index, path in enumerate(checkpoint_paths(run)):
        try:
            is_temporary = read_state(path).is_temporary
        except DamagedCheckpoint:
            continue
        if not is_temporary:
            num_kept += 1
        is_surplus = is_temporary or (keep is not None and num_kept > keep)
        if is_surplus and index > 0:
            hidden = path.rename(path.with_name(f".{path.name}{PARTIAL}"))  # a kill leaves no half of a checkpoint
            shutil.rmtree(hidden)


def _write_state(path: Path, state: StateFile) -> None:
    content = state.model_dump() | {"settings": to_stored(state.settings)}
    write_file(path / STATE, json.dumps(content, indent=1) + "\n")


def _trainer_state(state: StateFile, tensors: Mapping[str, Mapping[str, Tensor]]) -> TrainerState:
    needed = ["masters", *MOMENTS] if state.num_updates else ["masters"]
    if missing := [kind for kind in needed if kind not in tensors]:
        raise DamagedCheckpoint(f"{STATE} lists no {missing[0]}")
    masters, *moments = (FlatTensors.of(tensors[kind], torch.float32) for kind in needed)
    num_earlier = sum(kind.startswith("earlier_") for kind in tensors)
    earlier = [FlatTensors.of(tensors[f"earlier_{age}"], torch.bfloat16) for age in range(1, num_earlier + 1)]
    return TrainerState(
        masters=masters,
        moments=(moments[0], moments[1]) if moments else None,
        num_updates=state.num_updates,
        num_mtp_updates=state.num_mtp_updates,
        earlier=tuple(earlier),
    )


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
