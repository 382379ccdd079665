"""Llama, and the models that are published as it."""

from lockstep.rl.model.families.family import Family

LLAMA = Family("LlamaForCausalLM")
