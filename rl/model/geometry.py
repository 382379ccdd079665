"""A model's sizes, read from its `config.json` and from nowhere else."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.rl.errors import UserError
from lockstep.rl.kernels.records import Heads
from lockstep.rl.model.rotary import rope_frequencies


@dataclass(frozen=True)
class Family:
    """What sets a family's blocks apart from Llama's."""

    architecture: str  # the transformers class, whose module names PEFT adapters use
    prefix: str  # of the language model's modules in that class
    hybrid: bool  # Gated DeltaNet layers, gated attention, query and key norms, and norms that scale by 1 + w
    has_experts: bool = False

    def serving_name(self, name: str) -> str:
        """Give a name this family's prefix. Files come with the text-only class's or the vision-language one's."""
        return re.sub(r"^model\.(language_model\.)*(?=layers\.|embed_tokens\.|norm\.)", self.prefix, name)


FAMILIES = {
    "llama": Family("LlamaForCausalLM", "model.", hybrid=False),
    "qwen3_5": Family("Qwen3_5ForConditionalGeneration", "model.language_model.", hybrid=True),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", "model.", hybrid=True),
    "qwen3_5_moe": Family("Qwen3_5MoeForConditionalGeneration", "model.language_model.", hybrid=True, has_experts=True),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", "model.", hybrid=True, has_experts=True),
}

SIZE_KEYS = {
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "num_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
}
# Keys by which transformers, SGLang or vLLM change the arithmetic, with the values that mean Lockstep's.
SUPPORTED: dict[str, list[Any]] = {
    "hidden_act": ["silu", "swish"],
    "output_gate_type": ["swish", "silu", None],
    "attention_bias": [False],
    "mlp_bias": [False],
    "is_causal": [True, None],
    "rope_is_neox_style": [True],
    "logit_scale": [1, None],
    "final_logit_softcapping": [None, 0],
}


@dataclass(frozen=True)
class DeltaHeads:
    """The sizes of a Gated DeltaNet layer."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def conv_channels(self) -> int:
        """The width of the queries, keys and values together."""
        return 2 * self.key_width + self.value_width


@dataclass(frozen=True)
class Experts:
    """The sizes of a layer's routed experts."""

    count: int
    top_k: int
    size: int  # the intermediate size of one expert


@dataclass(frozen=True)
class Geometry:
    """Every size and constant of a model that its arithmetic depends on."""

    family: Family
    vocab_size: int
    hidden_size: int
    mlp_size: int  # beside routed experts, that of the shared expert
    experts: Experts | None
    num_layers: int
    attention_interval: int  # every n-th layer is softmax attention, the others Gated DeltaNet
    heads: Heads
    delta: DeltaHeads | None
    rope_frequencies: tuple[float, ...]
    norm_eps: float
    max_positions: int
    tied: bool  # the head is the embedding
    num_mtp_layers: int

    def is_attention(self, layer: int) -> bool:
        return (layer + 1) % self.attention_interval == 0

    @property
    def num_attention_layers(self) -> int:
        return self.num_layers // self.attention_interval


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no {path.name}.") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def read_geometry(folder: Path) -> Geometry:
    path = folder / "config.json"
    config = read_json(path)
    try:
        return parse_geometry(config)
    except KeyError as key:
        raise UserError(f"{path} lacks {key}.") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{path}: {error}") from None


def parse_geometry(config: dict[str, Any]) -> Geometry:
    family = _find_family(config)
    text = config.get("text_config", config)
    _refuse_other_arithmetic(text, family)
    for key in SIZE_KEYS & text.keys():
        if type(text[key]) is not int or text[key] < 1:
            raise UserError(f"{key} must be a positive whole number, not {text[key]!r}.")

    num_heads = text["num_attention_heads"]
    num_groups = text.get("num_key_value_heads") or num_heads
    head_dim = text.get("head_dim") or text["hidden_size"] // num_heads
    if num_heads % num_groups:
        raise UserError(f"{num_heads} attention heads cannot share {num_groups} key-value heads equally.")
    return Geometry(
        family=family,
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        mlp_size=text["shared_expert_intermediate_size" if family.has_experts else "intermediate_size"],
        experts=_parse_experts(text) if family.has_experts else None,
        num_layers=text["num_hidden_layers"],
        attention_interval=_attention_interval(text) if family.hybrid else 1,
        heads=Heads(num_groups, num_heads // num_groups, head_dim, gated=family.hybrid),
        delta=_parse_delta_heads(text) if family.hybrid else None,
        rope_frequencies=rope_frequencies(text, head_dim, default_fraction=0.25 if family.hybrid else 1.0),
        norm_eps=float(text["rms_norm_eps"]),
        max_positions=_max_positions(text),
        tied=config.get("tie_word_embeddings", text.get("tie_word_embeddings", False)),
        num_mtp_layers=text.get("mtp_num_hidden_layers") or 0,
    )


def _find_family(config: dict[str, Any]) -> Family:
    model_type = config["model_type"]
    if model_type not in FAMILIES:
        raise UserError(f"model_type {model_type!r} is not supported; these are: {', '.join(FAMILIES)}.")
    declared = FAMILIES[model_type]
    # Some text-only exports keep the wrapper's model_type. The class that they name decides their modules' names.
    for family in FAMILIES.values():
        has_same_blocks = family.hybrid == declared.hybrid and family.has_experts == declared.has_experts
        if has_same_blocks and config.get("architectures") == [family.architecture]:
            return family
    return declared


def _parse_experts(text: dict[str, Any]) -> Experts:
    return Experts(count=text["num_experts"], top_k=text["num_experts_per_tok"], size=text["moe_intermediate_size"])


def _parse_delta_heads(text: dict[str, Any]) -> DeltaHeads:
    return DeltaHeads(
        num_key_heads=text["linear_num_key_heads"],
        num_value_heads=text["linear_num_value_heads"],
        key_dim=text["linear_key_head_dim"],
        value_dim=text["linear_value_head_dim"],
        conv_width=text["linear_conv_kernel_dim"],
    )


def _refuse_other_arithmetic(text: dict[str, Any], family: Family) -> None:
    supported = SUPPORTED | {"attn_output_gate": [family.hybrid]}
    if family.has_experts:
        supported |= {"mlp_only_layers": [[], None], "norm_topk_prob": [True]}
    for key, values in supported.items():
        if key in text and text[key] not in values:
            raise UserError(f"{key} = {text[key]!r} is not supported, only {values[0]!r}.")


def _max_positions(text: dict[str, Any]) -> int:
    """The longest sequence. Lockstep has no sliding-window attention, so a model's window limits the length."""
    window = text.get("sliding_window") if text.get("use_sliding_window", True) else None
    return min(text["max_position_embeddings"], window or text["max_position_embeddings"])


def _attention_interval(text: dict[str, Any]) -> int:
    """The distance between attention layers. SGLang sizes its caches from it, so it must be constant."""
    num_layers = text["num_hidden_layers"]
    listed = text.get("layer_types") or layer_types(num_layers, text.get("full_attention_interval", 4))
    for interval in range(2, num_layers + 1):
        if listed == layer_types(num_layers, interval):
            return interval
    raise UserError(f"layer_types must be {num_layers} layers in equal runs of linear_attention, then full_attention.")


def layer_types(num_layers: int, interval: int) -> list[str]:
    return ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(num_layers)]
