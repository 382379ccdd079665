"""Qwen2 and Qwen2.5."""

from lockstep.rl.model.families.family import Family

QWEN2 = Family("Qwen2ForCausalLM", has_qkv_bias=True, defaults={"use_sliding_window": False, "sliding_window": 4096})
