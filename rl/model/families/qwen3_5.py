"""Qwen3.5 and the later releases with its blocks: dense and MoE, with a vision tower or for text only."""

from dataclasses import replace

from lockstep.rl.model.families.family import Family

DENSE_TEXT = Family(
    "Qwen3_5ForCausalLM",
    has_qk_norm=True,
    has_attention_gate=True,
    zero_centred_norms=True,
    has_delta_layers=True,
    has_mrope=True,
    has_mtp=True,
    defaults={"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
)
MOE_TEXT = replace(
    DENSE_TEXT, architecture="Qwen3_5MoeForCausalLM", has_experts=True, has_shared_expert=True, stacks_experts=True
)
DENSE = replace(DENSE_TEXT, architecture="Qwen3_5ForConditionalGeneration", prefix="model.language_model.")
MOE = replace(MOE_TEXT, architecture="Qwen3_5MoeForConditionalGeneration", prefix="model.language_model.")
