"""The record that describes a model family."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    """What sets a family's blocks apart from Llama's. Sizes are not here: they come from each model's config."""

    architecture: str  # the transformers class, whose module names PEFT adapters use
    prefix: str = "model."  # of the language model's modules in that class
    has_qkv_bias: bool = False
    has_qk_norm: bool = False  # an RMS norm on each query and key head
    has_attention_gate: bool = False  # q_proj also gives a sigmoid gate for each head's output
    zero_centred_norms: bool = False  # norms scale by 1 + w
    has_delta_layers: bool = False  # Gated DeltaNet layers between the attention layers
    has_mrope: bool = False  # rotary positions with three interleaved axes, for images
    has_mtp: bool = False  # a config may declare an MTP head
    has_experts: bool = False
    has_shared_expert: bool = False
    stacks_experts: bool = False  # published bf16 files hold a layer's experts as two tensors. Either form is read.
    # The values that transformers gives to keys that a config leaves out, where they are not Llama's.
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def serving_name(self, name: str) -> str:
        """Give a name this family's prefix. Files come with the text-only class's or the vision-language one's."""
        return re.sub(r"^model\.(language_model\.)*(?=layers\.|embed_tokens\.|norm\.)", self.prefix, name)
