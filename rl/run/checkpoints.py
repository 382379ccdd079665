"""Checkpoints: safetensors and JSON under serving names, independent of the trainer's layout."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors.torch import load_file, save_file
from torch import Tensor

from rl.errors import UserError
from rl.files import new_folder
from rl.sync.bundle import Bundle, in_buckets
from rl.workers import TrainerState

FORMAT = 1
STATE = "state.json"
SHARD_BYTES = 1 << 30
KINDS = ("masters", "exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Identity:
    """What stays the same for a run's whole life."""

    wandb_id: str
    model_fingerprint: str
    adapter: Mapping[str, Mapping[str, float]]  # each module's rank and alpha
    model_digest: str | None = None  # of all its weights; format 1 has none


@dataclass(frozen=True)
class Position:
    step: int = 0
    data: int = 0  # in the stream of prompts


@dataclass(frozen=True)
class Saved:
    identity: Identity
    position: Position
    settings: Mapping[str, Any]  # as a recipe's table; the learning-rate schedule is a function of these and the step
    digests: Mapping[str, str]  # of the data, the chat template and the reward
    trainer: TrainerState
    unlogged: Mapping[str, float] | None = None  # the step's metrics, if the run stopped before its evaluation ended


class DamagedCheckpoint(Exception):
    pass


def check_format(content: Mapping[str, Any], path: Path) -> None:
    if content["format"] != FORMAT:
        raise UserError(f"{path} has format {content['format']}, and this Lockstep reads {FORMAT}. Upgrade Lockstep.")


def write_checkpoint(path: Path, saved: Saved) -> None:
    with new_folder(path) as folder:
        bundles = (saved.trainer.masters, *(saved.trainer.moments or ()))
        for kind, bundle in zip(KINDS, bundles, strict=False):
            tensors = bundle.tensors()
            for number, names in enumerate(in_buckets(bundle.shapes, 4, SHARD_BYTES), 1):
                save_file({name: tensors[name].clone() for name in names}, folder / f"{kind}-{number:05}.safetensors")
        state = {
            "format": FORMAT,
            "step": saved.position.step,
            "data_position": saved.position.data,
            "num_updates": saved.trainer.num_updates,
            "num_mtp_updates": saved.trainer.num_mtp_updates,
            "settings": saved.settings,
            "digests": saved.digests,
            "unlogged": saved.unlogged,
            "identity": asdict(saved.identity),
            "checksums": {file.name: _checksum(file) for file in sorted(folder.iterdir())},
        }
        (folder / STATE).write_text(json.dumps(state, indent=1) + "\n")


def read_checkpoint(path: Path) -> Saved:
    try:
        state = json.loads((path / STATE).read_bytes())
        check_format(state, path)
        tensors: dict[str, dict[str, Tensor]] = {kind: {} for kind in KINDS}
        for name, checksum in state["checksums"].items():
            if _checksum(path / name) != checksum:
                raise DamagedCheckpoint(f"{name} is not as it was written")
            tensors[name.rpartition("-")[0]] |= load_file(path / name)
        masters, *moments = (Bundle.of(part, torch.float32) for part in tensors.values() if part)
        counts = state["num_updates"], state.get("num_mtp_updates", 0)
        trainer = TrainerState(masters, (moments[0], moments[1]) if moments else None, *counts)
        position = Position(state["step"], state["data_position"])
        return Saved(
            Identity(**state["identity"]), position, state["settings"], state["digests"], trainer, state.get("unlogged")
        )
    except FileNotFoundError as error:
        raise DamagedCheckpoint(f"{Path(error.filename).name} is missing") from None
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError):
        raise DamagedCheckpoint(f"{STATE} is incomplete") from None


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            digest.update(block)
    return digest.hexdigest()
