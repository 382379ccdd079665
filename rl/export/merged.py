"""A bf16 checkpoint with the adapter merged in. It has the base's names and layout, MTP and vision included."""

import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from rl.model.checkpoint import Checkpoint
from rl.model.geometry import read_json
from rl.model.peft_format import Adapter
from rl.model.shards import write_shards
from rl.sync.names import FACTORS, factor_name, is_mtp

log = logging.getLogger(__name__)

NOT_COPIED = (
    "config.json",
    "adapter_config.json",
    "*.index.json",
    "quant*config.json",
    "hf_quant_config.json",
)
COPIED = ("*.json", "*.jinja", "*.txt", "*.model", "LICENSE*", "NOTICE*")


def write_merged(folder: Path, adapter: Adapter, base: Checkpoint) -> None:
    if any(map(is_mtp, base.stored)):
        base.account(base.names.mtp.values())
    elif base.names.mtp:
        log.warning("%s declares an MTP head but holds none, so the merged model has none either.", base.folder)
    write_shards(folder, _tensors(adapter, base))
    config = read_json(base.folder / "config.json")
    for section in (config, config.get("text_config", {}), config.get("vision_config", {})):
        section.pop("quantization_config", None)
        section.update({key: "bfloat16" for key in ("dtype", "torch_dtype") if key in section})
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}, indent=2) + "\n")
    for path in base.folder.iterdir():
        if path.is_file() and any(map(path.match, COPIED)) and not any(map(path.match, NOT_COPIED)):
            shutil.copyfile(path, folder / path.name)


def _tensors(adapter: Adapter, base: Checkpoint) -> Iterator[dict[str, Tensor]]:
    pairs = dict(_pairs(adapter, base))
    for module, parts in base.modules.items():
        stored_module = next(iter(parts.values())).name.rpartition(".")[0]
        names = ["weight", *({"bias"} & parts.keys())] if base.is_quantized(module) else list(parts)
        for part in names:
            tensor = base.tensor(f"{module}.{part}", "cpu")
            # Training kept norms and gates such as A_log exact, and only fp32 holds an fp16 value exactly.
            if tensor.dtype in (torch.float16, torch.float32):
                tensor = tensor.bfloat16() if tensor.dim() > 1 else tensor.float()
            if pair := pairs.pop(f"{module}.{part}", None):
                _add(tensor, *pair)
            yield {f"{stored_module}.{part}": tensor}
    assert not pairs


def _pairs(adapter: Adapter, base: Checkpoint) -> Iterator[tuple[str, tuple[Tensor, Tensor, float]]]:
    """The factors as the run's forward pass rounded them, by the name of the stored weight that they change."""
    for entry in base.names.entries.values():
        for module in entry.parts.keys() & adapter.spec.modules.keys():
            a, b = (adapter.tensors[factor_name(module, factor)].bfloat16() for factor in FACTORS)
            scale = adapter.spec.modules[module].scale
            if not entry.is_experts or module in base.stored:
                yield module if entry.is_experts else f"{module}.weight", (a, b, scale)
                continue
            for own_a, own_b, singles in zip(a, b, entry.single_experts(), strict=True):
                for single, rows in zip(singles, own_b.chunk(len(singles)), strict=True):
                    yield f"{single}.weight", (own_a, rows, scale)


def _add(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> None:
    """In place, one matrix at a time. Where the update is zero the stored bits stay, also those of -0."""
    for matrix, own_a, own_b in zip(*(t.view(-1, *t.shape[-2:]) for t in (weight, a, b)), strict=True):
        update = scale * own_b.float() @ own_a.float()
        matrix.copy_(torch.where(update == 0, matrix, matrix + update))
