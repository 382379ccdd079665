"""Refuses an adapter on a model that it was not trained on."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lockstep.rl.errors import UserError
from lockstep.rl.formats.adapter_folder import adapter_origin, load_adapter
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.hub import HUB_ID
from lockstep.rl.formats.origin import Origin, merged_origin
from lockstep.rl.formats.peft_config import read_adapter_config

HUB_CACHE_FOLDER = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/")


@dataclass(frozen=True)
class Flags:
    """How a message names the settings of a base and its adapter."""

    model: str
    revision: str
    as_it_is: str  # the advice for a merged model


POLICY_FLAGS = Flags("--model", "--revision", "To score or train the merged model as it is, give --adapter None.")
TEACHER_FLAGS = Flags(
    "--teacher", "--teacher-revision", "To distil from the merged model as it is, give --teacher-adapter None."
)


def check_base(adapter_folder: Path, model: Checkpoint, other_base: bool, flags: Flags = POLICY_FLAGS) -> None:
    """Refuses a model that holds this adapter already and, unless `other_base`, one that is not the adapter's base."""
    origin = adapter_origin(adapter_folder)
    merged = merged_origin(model)
    model_name = _hub_id(str(model.folder)) if model.revision else model.folder
    if merged and _holds(merged, adapter_folder, origin, model):
        raise UserError(
            f"{model_name} already holds the adapter {adapter_folder}, merged in, so it would be applied twice. "
            f"{flags.as_it_is} The adapter's own base is {merged.base_model}."
        )
    if other_base:
        return

    base_name = origin.base_model if origin else read_adapter_config(adapter_folder).get("base_model_name_or_path")
    if origin and model.has_weights:
        is_other = not origin.has_base(model)
    else:
        is_other = isinstance(base_name, str) and _names_another(base_name, model, merged)
    # Merging may leave the sampled bytes of format 1's fingerprint as they were.
    is_from_its_run = bool(merged and origin and origin.wandb_id and merged.wandb_id == origin.wandb_id)
    if is_other or is_from_its_run:
        revision = f" {flags.revision} {origin.base_revision}" if origin and origin.base_revision else ""
        or_as_it_is = f" {flags.as_it_is}" if merged else ""
        raise UserError(
            f"{model_name} is not the model that the adapter {adapter_folder} was trained on, which was {flags.model} "
            f"{base_name}{revision}. Use that one, or add --other-base to apply the adapter all the same.{or_as_it_is}"
        )


def _holds(merged: Origin, adapter_folder: Path, origin: Origin | None, model: Checkpoint) -> bool:
    """Whether a merged model has this adapter in it, going by the adapter's run and step or by its digest."""
    if origin and origin.marks & merged.marks:
        return True
    return load_adapter(adapter_folder, model).digest() in merged.marks


def _names_another(name: str, model: Checkpoint, merged: Origin | None) -> bool:
    """Whether this name is clearly that of another model. A folder's name proves nothing, and nor does a hub owner."""
    if name and Path(name).is_dir() and model.has_weights:
        with suppress(UserError):
            return not Checkpoint(Path(name)).has_weights_of(model)
    if merged and name == merged.base_model:
        return True
    named_id = _hub_id(name)
    own_id = _hub_id(str(model.folder.absolute()))
    if named_id is None or own_id is None:
        return False
    return Path(named_id).name.lower() != Path(own_id).name.lower()


def _hub_id(name: str) -> str | None:
    """The hub id that this is, or that this folder of the hub's cache holds."""
    cached = HUB_CACHE_FOLDER.search(name)
    if cached:
        return f"{cached[1]}/{cached[2]}"
    return name if HUB_ID.fullmatch(name) and not Path(name).exists() else None
