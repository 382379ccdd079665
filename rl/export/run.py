"""Finds a run's adapter and its base, and writes one of the exports."""

import json
import logging
from pathlib import Path

from rl.errors import UserError
from rl.export.merged import write_merged
from rl.export.stock_sglang import write_for_sglang
from rl.files import new_folder, require_empty
from rl.model.adapter import AdapterSpec, Lora
from rl.model.checkpoint import Checkpoint
from rl.model.hub import locate
from rl.model.peft_format import Adapter, write_adapter
from rl.run.checkpoints import STATE, DamagedCheckpoint, Saved, read_checkpoint
from rl.run.folder import checkpoint_paths
from rl.sync.names import is_mtp

log = logging.getLogger(__name__)

ORIGIN = "lockstep.json"


def export_run(run: Path, destination: Path, form: str, lossy: bool = False, model: str | None = None) -> None:
    """`form` is peft, sglang or merged. The destination appears whole or not at all."""
    require_empty(destination)
    saved = _read(run)
    name = model or saved.settings["model"]
    base = Checkpoint(locate(name))
    if base.fingerprint() != saved.identity.model_fingerprint:
        raise UserError(f"{name} is not the model that {run} was trained on. Point --model at that one.")
    name = str(base.folder) if Path(name).expanduser().is_dir() else name
    shapes, sizes = base.names.projections() | base.names.projections(of_mtp=True), saved.identity.adapter.items()
    if any(map(is_mtp, saved.identity.adapter)):
        base.require_mtp("A run with --mtp.train")
    spec = AdapterSpec({module: Lora(shapes[module], int(size["rank"]), size["alpha"]) for module, size in sizes})
    adapter = Adapter(spec, saved.trainer.masters.tensors())

    with new_folder(destination) as folder:
        if form == "merged":
            write_merged(folder, adapter, base)
        elif form == "sglang":
            write_for_sglang(folder, Adapter(spec.policy, adapter.tensors), name, base, lossy)
        else:
            write_adapter(folder, adapter.tensors, spec, name, base.geometry.family)
        origin = {"base_model": name, "base_fingerprint": saved.identity.model_fingerprint, "step": saved.position.step}
        (folder / ORIGIN).write_text(json.dumps(origin | {"wandb_id": saved.identity.wandb_id}, indent=2) + "\n")
    log.info("Wrote step %d of %s to %s.", saved.position.step, run, destination)


def _read(run: Path) -> Saved:
    paths = [run] if (run / STATE).exists() else checkpoint_paths(run)
    if not paths:
        raise UserError(f"{run} is neither a run with a checkpoint nor a checkpoint.")
    try:
        return read_checkpoint(paths[0])
    except DamagedCheckpoint as reason:
        raise UserError(f"{paths[0]} is damaged: {reason}. Name an earlier checkpoint's folder instead.") from None
