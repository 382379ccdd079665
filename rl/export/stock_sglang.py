"""An adapter that stock SGLang 0.5.17 loads.

SGLang wants one rank and one scale for all modules, every part of a fused projection, and Gated DeltaNet's
`in_proj_qkv` as three modules. Padding with zeros, folding each scale into B and repeating A change no product.
"""

import logging
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from rl.errors import UserError
from rl.model.adapter import Lora
from rl.model.checkpoint import Checkpoint
from rl.model.geometry import Geometry
from rl.model.peft_format import Adapter, write_files
from rl.model.quantization.awq import AutoAwq
from rl.model.quantization.gptq import Gptq
from rl.sync.names import FACTORS, factor_name, leaf

log = logging.getLogger(__name__)

NOT_SERVED = ("in_proj_a", "in_proj_b", "shared_expert_gate")
RANK_ALIGNMENT = 8  # its kernels load the rank in vectors


def _obstacle(module: str, lora: Lora, base: Checkpoint) -> str | None:
    """The kind of module that this is, if the export cannot carry it."""
    if len(lora.weight) == 3:
        return "routed experts"
    if leaf(module) in NOT_SERVED:
        return leaf(module)
    # Targets with the shared expert's names make SGLang wrap the routed experts too, which it cannot for these formats.
    return "the shared expert" if ".shared_expert." in module and isinstance(base.format, AutoAwq | Gptq) else None


def write_for_sglang(folder: Path, adapter: Adapter, base_name: str, base: Checkpoint, lossy: bool) -> None:
    loras, g = adapter.spec.modules, base.geometry
    lost = {module: kind for module, lora in loras.items() if (kind := _obstacle(module, lora, base))}
    kinds, kept = ", ".join(dict.fromkeys(lost.values())), [module for module in loras if module not in lost]
    if not kept or (lost and not lossy):
        raise UserError(
            f"An adapter for stock SGLang cannot carry {kinds} ({len(lost)} of this one's {len(loras)} modules). "
            "--merge keeps everything" + ("; --lossy leaves them out, which changes the policy." if kept else ".")
        )
    if lost:
        log.warning(
            "Left out %s (%d of %d modules): this is not the policy that was trained.", kinds, len(lost), len(loras)
        )
    if g.family.hybrid and g.family.architecture.endswith("ForCausalLM"):
        log.warning("SGLang 0.5.17 serves no LoRA on a text-only Qwen3.5; use the vision-language base, or --merge.")

    rank = max(loras[module].rank for module in kept)
    rank += -rank % RANK_ALIGNMENT
    tensors: dict[str, Tensor] = {}
    for entry in base.names.trunk.values():
        for module, shape in entry.parts.items() if entry.parts.keys() & kept else ():
            if leaf(module) in NOT_SERVED:
                continue
            a, b = torch.zeros(rank, shape[1]), torch.zeros(shape[0], rank)
            if lora := loras.get(module):
                a, b = (adapter.tensors[factor_name(module, factor)] for factor in FACTORS)
                a, b = F.pad(a, (0, 0, 0, rank - lora.rank)), F.pad(b * lora.scale, (0, rank - lora.rank))
            for name, rows in _served_modules(module, b, g).items():
                tensors |= {factor_name(name, "lora_A"): a, factor_name(name, "lora_B"): rows}
    targets = {"in_proj_qkvz" if "in_proj" in name else name.split(".")[-3] for name in tensors}
    config = {"task_type": "CAUSAL_LM", "base_model_name_or_path": base_name, "r": rank, "lora_alpha": rank}
    write_files(folder, config | {"target_modules": sorted(targets)}, tensors)


def _served_modules(module: str, b: Tensor, g: Geometry) -> dict[str, Tensor]:
    if leaf(module) != "in_proj_qkv":
        return {module: b}
    assert g.delta is not None
    key_width = g.delta.num_key_heads * g.delta.key_dim
    pieces = b.split([key_width, key_width, g.delta.value_width])
    return {module.removesuffix("qkv") + part: piece for part, piece in zip("qkv", pieces, strict=True)}
