"""Adapters on disk, as PEFT has them."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from rl.model.adapter import AdapterSpec
from rl.model.geometry import Family

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."


def write_adapter(folder: Path, tensors: Mapping[str, Tensor], spec: AdapterSpec, base: str, family: Family) -> None:
    first = next(iter(spec.modules.values()))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if family.architecture.endswith("ForCausalLM") else None,
        "base_model_name_or_path": base,
        "auto_mapping": {"base_model_class": family.architecture, "parent_library": "transformers"},
        "r": first.rank,
        "lora_alpha": first.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        # Whole names: on a class with another prefix PEFT then stops, where short ones would load nothing silently.
        "target_modules": list(spec.modules),
    }
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    save_file({PREFIX + name: tensor.clone() for name, tensor in tensors.items()}, folder / WEIGHTS, {"format": "pt"})
