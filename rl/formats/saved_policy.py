"""The folder of `Policy.save`: the adapter in PEFT's format, beside a checkpoint to go on from."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.rl.errors import UserError
from lockstep.rl.formats.adapter_folder import RUN_ADAPTER, is_checkpoint, write_adapter_folder
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.origin import Origin
from lockstep.rl.formats.peft_format import MTP_FOLDER, Adapter
from lockstep.rl.formats.run_checkpoint import (
    DamagedCheckpoint,
    Identity,
    Position,
    Saved,
    checkpoint_paths,
    read_checkpoint,
    read_state,
    write_checkpoint,
)
from lockstep.rl.formats.run_file import RUN
from lockstep.rl.formats.tokenizer_files import TOKENIZER_FILES
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.protocols import TrainerState

CHECKPOINT = "checkpoint"
NEXT_CHECKPOINT = ".checkpoint-next"  # whole, and about to replace the other


def write_policy(
    folder: Path, base: Checkpoint, spec: AdapterSpec, state: TrainerState, version: int, settings: Mapping[str, Any]
) -> None:
    """Write the folder, or replace what an earlier call wrote there. A kill leaves one of the two checkpoints whole."""
    _check_destination(folder)
    identity = Identity.new(base, spec)
    _promote_next_checkpoint(folder)
    write_checkpoint(folder / NEXT_CHECKPOINT, Saved(identity, Position(version), settings, {}, state))
    _promote_next_checkpoint(folder)
    _remove_optional_files(folder / RUN_ADAPTER)
    origin = Origin.of(base, settings["model"], identity.wandb_id, version)
    write_adapter_folder(folder / RUN_ADAPTER, Adapter(spec, state.masters.tensors()), base, origin)


def read_policy(folder: Path, base: Checkpoint, spec: AdapterSpec) -> Saved:
    """Read a saved policy, a run's latest checkpoint or a checkpoint, which must be of this model and adapter shape."""
    candidates = [folder / NEXT_CHECKPOINT, folder / CHECKPOINT, *checkpoint_paths(folder), folder]
    path = next(filter(is_checkpoint, candidates), None)
    if path is None:
        raise UserError(
            f"{folder} holds no saved policy, run or checkpoint. To start from a PEFT adapter, use Policy(adapter=...)."
        )
    try:
        saved = read_checkpoint(path)
    except DamagedCheckpoint as reason:
        raise UserError(f"{path} is damaged: {reason}.") from None
    own = Identity.new(base, spec)
    if not saved.identity.has_model_of(own):
        raise UserError(f"{path} was trained on another model, {saved.settings['model']}.")
    if saved.identity.adapter != own.adapter:
        raise UserError(
            f"The adapter in {path} has other modules, ranks or scales than this policy's. "
            f"Open it with its own settings: Policy({str(path)!r})."
        )
    return saved


def _check_destination(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Choose a folder to save the policy in.")
    is_ours = _has_our_state(folder / CHECKPOINT) or _has_our_state(folder / NEXT_CHECKPOINT)
    for name in (RUN_ADAPTER, CHECKPOINT, RUN):
        if (folder / name).exists() and not is_ours:
            raise UserError(f"{folder} has a {name} that `Policy.save` did not write. Choose another folder.")


def _has_our_state(path: Path) -> bool:
    """Whether Lockstep wrote this checkpoint. Other programs also name a file state.json."""
    try:
        read_state(path)
    except (DamagedCheckpoint, NotADirectoryError):
        return False
    return True


def _remove_optional_files(adapter_folder: Path) -> None:
    """Remove what an earlier adapter may have and the next one lack, which would otherwise pass for its own."""
    shutil.rmtree(adapter_folder / MTP_FOLDER, ignore_errors=True)
    for name in TOKENIZER_FILES:
        (adapter_folder / name).unlink(missing_ok=True)


def _promote_next_checkpoint(folder: Path) -> None:
    if is_checkpoint(folder / NEXT_CHECKPOINT):
        shutil.rmtree(folder / CHECKPOINT, ignore_errors=True)
        (folder / NEXT_CHECKPOINT).rename(folder / CHECKPOINT)
