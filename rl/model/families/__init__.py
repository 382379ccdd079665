"""The model families, one file each, and the table that finds them by the `model_type` in `config.json`."""

from lockstep.rl.model.families import llama, qwen2, qwen3, qwen3_5
from lockstep.rl.model.families.family import Family

__all__ = ["FAMILIES", "Family"]

FAMILIES = {
    "llama": llama.LLAMA,
    "qwen2": qwen2.QWEN2,
    "qwen3": qwen3.DENSE,
    "qwen3_moe": qwen3.MOE,
    "qwen3_5": qwen3_5.DENSE,
    "qwen3_5_text": qwen3_5.DENSE_TEXT,
    "qwen3_5_moe": qwen3_5.MOE,
    "qwen3_5_moe_text": qwen3_5.MOE_TEXT,
}
