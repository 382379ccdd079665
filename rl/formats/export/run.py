"""Finds a run's adapter and its base, and writes one of the exports."""

import logging
from dataclasses import replace
from pathlib import Path

from lockstep.rl.errors import UserError
from lockstep.rl.files import new_output, require_empty
from lockstep.rl.formats.adapter_folder import RUN_ADAPTER, adapter_origin, fill_adapter_folder, load_adapter
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.export.merged import merge_obstacle, write_merged
from lockstep.rl.formats.export.stock_sglang import sglang_obstacle, write_for_sglang
from lockstep.rl.formats.hub import open_model
from lockstep.rl.formats.origin import Origin, merged_origin, write_origin
from lockstep.rl.formats.peft_format import Adapter
from lockstep.rl.formats.run_checkpoint import checkpoint_paths, step_of
from lockstep.rl.formats.tokenizer_files import copy_tokenizer
from lockstep.rl.model.adapter import AdapterSpec

log = logging.getLogger(__name__)


def export_obstacles(spec: AdapterSpec, base: Checkpoint) -> dict[str, str | None]:
    """For each form of export, why it will not work for this adapter, or None. It reads no weights."""
    return {"peft": None, "sglang": sglang_obstacle(spec, base), "merged": merge_obstacle(base)}


def export_run(
    run: Path,
    destination: Path,
    form: str,
    lossy: bool = False,
    model: str | None = None,
    revision: str | None = None,
) -> None:
    """Writes the export `form`, which is peft, sglang or merged. The destination appears whole or not at all."""
    require_empty(destination)
    source = _find_adapter(run)
    stored = adapter_origin(source)
    if stored is None or stored.merged:
        raise UserError(f"{run} is neither a run with a checkpoint, nor a checkpoint, nor an adapter of Lockstep's.")
    name = model or stored.base_model
    if revision is None and name == stored.base_model:
        revision = stored.base_revision
    base = open_model(name, revision=revision)
    if not stored.has_base(base):
        raise UserError(f"{name} is not the model that {run} was trained on. Point --model at that one.")
    adapter = load_adapter(source, base, with_mtp=True)
    origin = Origin.of(base, name, stored.wandb_id, stored.step)

    with new_output(destination) as folder:
        if form == "merged":
            _fill_merged(folder, adapter, base, origin)
        elif form == "sglang":
            _fill_for_sglang(folder, adapter, base, origin, lossy)
        else:
            fill_adapter_folder(folder, adapter, base, origin)
    log.info("Wrote %s of %s to %s.", "the adapter" if origin.step is None else f"step {origin.step}", run, destination)


def _find_adapter(run: Path) -> Path:
    """A run's latest checkpoint or, if that has been deleted, its adapter. Any other folder stands for itself."""
    paths = checkpoint_paths(run)
    adapter = adapter_origin(run / RUN_ADAPTER)
    if adapter and (not paths or (adapter.step or 0) > step_of(paths[0])):
        return run / RUN_ADAPTER
    return paths[0] if paths else run


def _fill_merged(folder: Path, adapter: Adapter, base: Checkpoint, origin: Origin) -> None:
    fraction_kept = write_merged(folder, adapter, base)
    earlier = merged_origin(base)
    marks = {adapter.digest()} | (earlier.marks if earlier else set())
    write_origin(folder, replace(origin, merged=True, merged_adapters=tuple(sorted(marks))))
    log.info("The merged weights keep %.1f%% of the adapter's update.", 100 * fraction_kept)


def _fill_for_sglang(folder: Path, adapter: Adapter, base: Checkpoint, origin: Origin, lossy: bool) -> None:
    policy = Adapter(adapter.spec.policy, adapter.tensors)
    write_for_sglang(folder, policy, origin.base_model, base, lossy)
    copy_tokenizer(base.folder, folder)
    write_origin(folder, origin)
