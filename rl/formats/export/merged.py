"""A bf16 checkpoint with the adapter merged in. It has the base's names and layout, MTP and vision included."""

import json
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.export.rounding import Tally, add_update
from lockstep.rl.formats.peft_format import Adapter
from lockstep.rl.formats.quantization import CONFIG_KEYS
from lockstep.rl.formats.safetensors_files import DTYPES, write_shards
from lockstep.rl.formats.tokenizer_files import copy_tokenizer
from lockstep.rl.model.geometry import read_json
from lockstep.rl.model.names import factor_name, is_mtp
from lockstep.rl.seeds import derive_seed

log = logging.getLogger(__name__)

NOT_COPIED = (
    "config.json",
    "adapter_config.json",
    "*.index.json",
    "quant*config.json",
    "hf_quant_config.json",
)
COPIED = ("*.json", "*.jinja", "*.txt", "*.model", "LICENSE*", "NOTICE*")


@dataclass(frozen=True)
class Update:
    """`scale * b @ a`, for one matrix or for each of a stack."""

    a: Tensor
    b: Tensor
    scale: float


def merge_obstacle(base: Checkpoint) -> str | None:
    """Why this checkpoint cannot be merged into, if so. A merge reads the tensors that training passes over too."""
    for name, stored in base.stored.items():
        if stored.dtype not in DTYPES:
            return f"{stored.name} is {stored.dtype}, which Lockstep does not read."
        parts = base.modules[name.rpartition(".")[0]]
        if stored.dtype == "F8_E4M3" and not (base.format and base.format.SCALES in parts):
            return f"{stored.name} is {stored.dtype}, and has no scales in a format that config.json declares."
    if any(map(is_mtp, base.stored)):
        try:
            base.require_tensors(base.names.mtp.values())
        except UserError as error:
            return str(error)
    return None


def write_merged(folder: Path, adapter: Adapter, base: Checkpoint) -> float:
    """Writes the checkpoint, and returns the fraction of the adapter's update that its weights keep."""
    obstacle = merge_obstacle(base)
    if obstacle:
        raise UserError(obstacle)
    if base.names.mtp and not any(map(is_mtp, base.stored)):
        log.warning("%s declares an MTP head but holds none, so the merged model has none either.", base.folder)
    tally = Tally()
    write_shards(folder, _tensors(adapter, base, tally))
    _write_config(folder, base)
    copy_tokenizer(base.folder, folder)
    for path in base.folder.iterdir():
        if path.is_file() and any(map(path.match, COPIED)) and not any(map(path.match, NOT_COPIED)):
            shutil.copyfile(path, folder / path.name)
    return tally.fraction_kept


def _write_config(folder: Path, base: Checkpoint) -> None:
    config = read_json(base.folder / "config.json")
    for section in (config, config.get("text_config", {}), config.get("vision_config", {})):
        for key in CONFIG_KEYS:
            section.pop(key, None)
        section.update({key: "bfloat16" for key in ("dtype", "torch_dtype") if key in section})
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}, indent=2) + "\n")


def _tensors(adapter: Adapter, base: Checkpoint, tally: Tally) -> Iterator[dict[str, Tensor]]:
    """Yield each tensor of the merged model, by its name in the base's files."""
    updates = dict(_updates(adapter, base))
    for module in base.modules:
        for part in base.part_names(module):
            name = f"{module}.{part}"
            tensor = _as_trained(name, base.tensor(name, "cpu"))
            if name in updates:
                _add(name, tensor, updates.pop(name), tally)
            yield {f"{base.name_in_file(module)}.{part}": tensor}
    assert not updates


def _as_trained(name: str, tensor: Tensor) -> Tensor:
    """Give a tensor the values that training used: matrices rounded to bf16, and the rest exact, which takes fp32."""
    if tensor.dtype not in (torch.float16, torch.float32):
        return tensor
    is_exact = tensor.dim() <= 1 or name.endswith("conv1d.weight")
    return tensor.float() if is_exact else tensor.bfloat16()


def _updates(adapter: Adapter, base: Checkpoint) -> Iterator[tuple[str, Update]]:
    """The factors as the run's forward pass rounded them, by the name of the stored weight that they change."""
    for entry in base.names.entries.values():
        for module in entry.parts.keys() & adapter.spec.modules.keys():
            a = adapter.tensors[factor_name(module, "lora_A")].bfloat16()
            b = adapter.tensors[factor_name(module, "lora_B")].bfloat16()
            scale = adapter.spec.modules[module].scale
            if not entry.is_experts:
                yield f"{module}.weight", Update(a, b, scale)
            elif module in base.stored:
                yield module, Update(a, b, scale)
            else:  # the base stores its experts one by one
                for expert_a, expert_b, singles in zip(a, b, entry.single_experts(), strict=True):
                    for single, single_b in zip(singles, expert_b.chunk(len(singles)), strict=True):
                        yield f"{single}.weight", Update(expert_a, single_b, scale)


def _add(name: str, weight: Tensor, update: Update, tally: Tally) -> None:
    """Add an update to a weight in place, one matrix at a time, each rounded with a seed of its own."""
    stacks = [tensor if tensor.dim() == 3 else tensor[None] for tensor in (weight, update.a, update.b)]
    for index, (matrix, a, b) in enumerate(zip(*stacks, strict=True)):
        add_update(matrix, a, b, update.scale, derive_seed("merge", name, index), tally)
