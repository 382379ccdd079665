"""Qwen3, dense and MoE."""

from lockstep.rl.model.families.family import Family

_NO_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}

DENSE = Family("Qwen3ForCausalLM", has_qk_norm=True, defaults=_NO_WINDOW | {"head_dim": 128})
MOE = Family("Qwen3MoeForCausalLM", has_qk_norm=True, has_experts=True, defaults=_NO_WINDOW | {"norm_topk_prob": False})
