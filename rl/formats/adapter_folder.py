"""Writes whole adapter folders, and reads an adapter and its origin from any folder that holds one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lockstep.rl.errors import UserError
from lockstep.rl.files import new_folder
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.origin import Origin, read_origin, write_origin
from lockstep.rl.formats.peft_config import CONFIG, read_adapter_config
from lockstep.rl.formats.peft_format import Adapter, read_adapter, write_adapter
from lockstep.rl.formats.run_checkpoint import (
    STATE,
    DamagedCheckpoint,
    checkpoint_paths,
    read_checkpoint,
    read_state,
    step_of,
)
from lockstep.rl.formats.run_file import read_run_file
from lockstep.rl.formats.tokenizer_files import copy_tokenizer
from lockstep.rl.model.adapter import AdapterSpec, Lora
from lockstep.rl.model.names import FACTORS, factor_name, is_mtp

RUN_ADAPTER = "adapter"  # the folder in a run


def write_adapter_folder(path: Path, adapter: Adapter, base: Checkpoint, origin: Origin) -> None:
    """Makes or renews a folder with the adapter in PEFT's format, its origin and the base's tokenizer."""
    with new_folder(path) as folder:
        fill_adapter_folder(folder, adapter, base, origin)


def fill_adapter_folder(folder: Path, adapter: Adapter, base: Checkpoint, origin: Origin) -> None:
    write_adapter(folder, adapter.tensors, adapter.spec, origin.base_model, base.geometry.family, origin.base_revision)
    copy_tokenizer(base.folder, folder)
    write_origin(folder, origin)


def is_checkpoint(folder: Path) -> bool:
    """Whether this is one of a run's `checkpoints/step-N`."""
    return (folder / STATE).exists() and not (folder / CONFIG).exists()


def check_adapter_folder(folder: Path) -> None:
    """Refuses what can be refused without the model, which may be a long download."""
    if not is_checkpoint(folder):
        read_adapter_config(folder)
    adapter_origin(folder)


def load_adapter(folder: Path, model: Checkpoint, with_mtp: bool = False) -> Adapter:
    """Reads the adapter in a PEFT folder or in a run's checkpoint."""
    if not is_checkpoint(folder):
        return read_adapter(folder, model, with_mtp)
    with _naming_damage(folder):
        saved = read_checkpoint(folder)
    masters = saved.trainer.masters.tensors()
    shapes = model.names.projections() | model.names.projections(of_mtp=True)
    loras = {}
    tensors = {}
    for stored_module, size in saved.identity.adapter.items():
        if is_mtp(stored_module) and not with_mtp:
            continue
        module = model.geometry.family.serving_name(stored_module)
        if module not in shapes:
            raise UserError(f"{folder} adapts {module}, which this model lacks. Is it for another model?")
        loras[module] = Lora(shapes[module], int(size["rank"]), float(size["alpha"]))
        for factor in FACTORS:
            tensors[factor_name(module, factor)] = masters[factor_name(stored_module, factor)]
    spec = AdapterSpec(loras)
    mismatch = spec.mismatch({name: tuple(tensor.shape) for name, tensor in tensors.items()})
    if mismatch:
        raise UserError(f"{folder}: {mismatch} as this model needs. Is it for another model?")
    return Adapter(spec, tensors)


def adapter_origin(folder: Path) -> Origin | None:
    """What the adapter in this folder was trained on. None if Lockstep did not write it."""
    if is_checkpoint(folder):
        return _origin_of_checkpoint(folder)
    return read_origin(folder) or _origin_in_format_1(folder.resolve())


def _origin_of_checkpoint(folder: Path) -> Origin:
    with _naming_damage(folder):
        state = read_state(folder)
    return Origin(
        base_model=state.settings["model"],
        base_revision=state.settings.get("revision"),
        base_fingerprint=state.identity.model_fingerprint,
        base_digest=state.identity.model_digest,
        base_tower_digest=state.identity.tower_digest,
        wandb_id=state.identity.wandb_id,
        step=state.step,
    )


def _origin_in_format_1(folder: Path) -> Origin | None:
    """Find the origin of a format 1 run's adapter, which has no `lockstep.json` and is the latest checkpoint's."""
    run_file = read_run_file(folder.parent) if folder.name == RUN_ADAPTER else None
    if run_file is None or not (folder / CONFIG).exists():
        return None
    return Origin(
        base_model=str(read_adapter_config(folder).get("base_model_name_or_path")),
        base_fingerprint=run_file.identity.model_fingerprint,
        base_digest=run_file.identity.model_digest,
        base_tower_digest=run_file.identity.tower_digest,
        wandb_id=run_file.identity.wandb_id,
        step=max(map(step_of, checkpoint_paths(folder.parent)), default=None),
    )


@contextmanager
def _naming_damage(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except DamagedCheckpoint as reason:
        raise UserError(f"{checkpoint} is damaged: {reason}. Name an earlier checkpoint's folder instead.") from None
