"""An adapter that stock SGLang 0.5.17 loads.

SGLang wants one rank and one scale for all modules, every part of a fused projection, and Gated DeltaNet's
`in_proj_qkv` as three modules. Padding with zeros, folding each scale into B and repeating A change no product.
"""

import logging
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.peft_format import Adapter, write_files
from lockstep.rl.model.adapter import NOT_ADAPTED_BY_SGLANG, AdapterSpec, unservable_kind
from lockstep.rl.model.geometry import Geometry
from lockstep.rl.model.names import Shape, factor_name, leaf

log = logging.getLogger(__name__)

RANK_ALIGNMENT = 8  # its kernels load the rank in vectors
TEXT_ONLY = "SGLang 0.5.17 serves no LoRA on a text-only Qwen3.5; use the vision-language base, or --merge."


def sglang_obstacle(spec: AdapterSpec, base: Checkpoint) -> str | None:
    """Why stock SGLang cannot serve this adapter on this base, if so."""
    reasons = []
    lost = _unservable(spec.policy, base)
    if lost:
        reasons.append(f"{_cannot_carry(lost, spec.policy)} It can carry all of --lora.targets auto.")
    if _is_text_only(base.geometry):
        reasons.append(TEXT_ONLY)
    return " ".join(reasons) or None


def write_for_sglang(folder: Path, adapter: Adapter, base_name: str, base: Checkpoint, lossy: bool) -> None:
    """Write the adapter's two files. With `lossy`, modules that SGLang cannot adapt are left out and not refused."""
    kept = _modules_to_keep(adapter.spec, base, lossy)
    if _is_text_only(base.geometry):
        log.warning(TEXT_ONLY)
    rank = max(adapter.spec.modules[module].rank for module in kept)
    rank += -rank % RANK_ALIGNMENT

    tensors: dict[str, Tensor] = {}
    for entry in base.names.trunk.values():
        if not entry.parts.keys() & kept:
            continue
        for module, shape in entry.parts.items():
            if leaf(module) in NOT_ADAPTED_BY_SGLANG:
                continue
            a, b = _padded_factors(adapter, module, shape, rank)
            for name, rows in _served_modules(module, b, base.geometry).items():
                tensors[factor_name(name, "lora_A")] = a
                tensors[factor_name(name, "lora_B")] = rows
    targets = {"in_proj_qkvz" if "in_proj" in name else name.split(".")[-3] for name in tensors}
    config = {
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted(targets),
    }
    write_files(folder, config, tensors)


def _unservable(spec: AdapterSpec, base: Checkpoint) -> dict[str, str]:
    """The modules that the export cannot carry, each with its kind."""
    kinds = {module: unservable_kind(module, lora.weight, base.format) for module, lora in spec.modules.items()}
    return {module: kind for module, kind in kinds.items() if kind}


def _kinds(lost: dict[str, str]) -> str:
    return ", ".join(dict.fromkeys(lost.values()))


def _cannot_carry(lost: dict[str, str], spec: AdapterSpec) -> str:
    count = f"{len(lost)} of this one's {len(spec.modules)} modules"
    return f"An adapter for stock SGLang cannot carry {_kinds(lost)} ({count})."


def _is_text_only(geometry: Geometry) -> bool:
    return geometry.delta is not None and geometry.family.architecture.endswith("ForCausalLM")


def _modules_to_keep(spec: AdapterSpec, base: Checkpoint, lossy: bool) -> set[str]:
    lost = _unservable(spec, base)
    kept = spec.modules.keys() - lost.keys()
    if not kept or (lost and not lossy):
        or_lossy = "; --lossy leaves them out, which changes the policy" if kept else ""
        raise UserError(f"{_cannot_carry(lost, spec)} --merge keeps everything{or_lossy}.")
    if lost:
        count = f"{len(lost)} of {len(spec.modules)} modules"
        log.warning("Left out %s (%s): this is not the policy that was trained.", _kinds(lost), count)
    return kept


def _padded_factors(adapter: Adapter, module: str, shape: Shape, rank: int) -> tuple[Tensor, Tensor]:
    """A and the scaled B at this rank. They are zero if the module is not adapted."""
    lora = adapter.spec.modules.get(module)
    if lora is None:
        return torch.zeros(rank, shape[1]), torch.zeros(shape[0], rank)
    a = adapter.tensors[factor_name(module, "lora_A")]
    b = adapter.tensors[factor_name(module, "lora_B")]
    padding = rank - lora.rank
    return F.pad(a, (0, 0, 0, padding)), F.pad(b * lora.scale, (0, padding))


def _served_modules(module: str, b: Tensor, geometry: Geometry) -> dict[str, Tensor]:
    """Split a module's B among the modules that SGLang has for it."""
    if leaf(module) != "in_proj_qkv":
        return {module: b}
    delta = geometry.delta
    assert delta is not None
    pieces = b.split([delta.key_width, delta.key_width, delta.value_width])
    return {module.removesuffix("qkv") + part: piece for part, piece in zip("qkv", pieces, strict=True)}
