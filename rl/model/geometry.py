"""A model's sizes, read from its `config.json` and from nowhere else."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lockstep.rl.errors import UserError
from lockstep.rl.kernels.records import Heads
from lockstep.rl.model.families import FAMILIES, Family
from lockstep.rl.model.rotary import parse_rope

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
    "num_local_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
}
# Keys by which transformers, SGLang or vLLM change the arithmetic, with the values that mean Lockstep's.
SUPPORTED: dict[str, list[Any]] = {
    "hidden_act": ["silu", "swish"],
    "output_gate_type": ["swish", "silu", None],
    "mlp_bias": [False],
    "is_causal": [True, None],
    "rope_is_neox_style": [True],
    "use_mrope": [False, None],
    "logit_scale": [1, None],
    "final_logit_softcapping": [None, 0],
}
SUPPORTED_WITH_EXPERTS: dict[str, list[Any]] = {
    "mlp_only_layers": [[], None],
    "decoder_sparse_step": [1],
    "norm_topk_prob": [True],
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
    mlp_size: int  # beside routed experts, that of the shared expert, or 0 if there is none
    experts: Experts | None
    num_layers: int
    attention_interval: int  # every n-th layer is softmax attention, the others Gated DeltaNet
    heads: Heads
    delta: DeltaHeads | None
    rope_frequencies: tuple[float, ...]
    rope_scale: float  # YaRN's attention factor, or 1
    mrope_section: tuple[int, int, int] | None  # the frequencies of time, height and width, if images can have them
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
    stated = config.get("text_config", config)
    text = {**family.defaults, **stated}
    _refuse_other_arithmetic(text, family)
    for key in SIZE_KEYS & text.keys():
        if type(text[key]) is not int or text[key] < 1:
            raise UserError(f"{key} must be a positive whole number, not {text[key]!r}.")

    num_heads = text["num_attention_heads"]
    num_groups = text.get("num_key_value_heads") or num_heads
    head_dim = text.get("head_dim") or text["hidden_size"] // num_heads
    if num_heads % num_groups:
        raise UserError(f"{num_heads} attention heads cannot share {num_groups} key-value heads equally.")
    rope = parse_rope(stated, head_dim, family)
    return Geometry(
        family=family,
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        mlp_size=_mlp_size(text, family),
        experts=_parse_experts(text) if family.has_experts else None,
        num_layers=text["num_hidden_layers"],
        attention_interval=_attention_interval(text) if family.has_delta_layers else 1,
        heads=Heads(num_groups, num_heads // num_groups, head_dim, gated=family.has_attention_gate),
        delta=_parse_delta_heads(text) if family.has_delta_layers else None,
        rope_frequencies=rope.frequencies,
        rope_scale=rope.scale,
        mrope_section=rope.mrope_section,
        norm_eps=float(text["rms_norm_eps"]),
        max_positions=min([rope.max_positions, *_full_attention_limits(text)]),
        tied=config.get("tie_word_embeddings", text.get("tie_word_embeddings", False)),
        num_mtp_layers=(text.get("mtp_num_hidden_layers") or 0) if family.has_mtp else 0,
    )


def _find_family(config: dict[str, Any]) -> Family:
    model_type = config["model_type"]
    if model_type not in FAMILIES:
        raise UserError(f"model_type {model_type!r} is not supported; these are: {', '.join(FAMILIES)}.")
    declared = FAMILIES[model_type]
    # Some text-only exports keep the wrapper's model_type. The class that they name decides their modules' names.
    for family in FAMILIES.values():
        has_same_blocks = replace(declared, architecture=family.architecture, prefix=family.prefix) == family
        if has_same_blocks and config.get("architectures") == [family.architecture]:
            return family
    return declared


def _mlp_size(text: dict[str, Any], family: Family) -> int:
    if not family.has_experts:
        return text["intermediate_size"]
    return text["shared_expert_intermediate_size"] if family.has_shared_expert else 0


def _parse_experts(text: dict[str, Any]) -> Experts:
    count = text.get("num_local_experts") or text["num_experts"]  # transformers 5 saves Qwen3's under the first name
    top_k = text["num_experts_per_tok"]
    if top_k > count:
        raise UserError(f"num_experts_per_tok is {top_k}, but there are only {count} experts.")
    return Experts(count, top_k, size=text["moe_intermediate_size"])


def _parse_delta_heads(text: dict[str, Any]) -> DeltaHeads:
    return DeltaHeads(
        num_key_heads=text["linear_num_key_heads"],
        num_value_heads=text["linear_num_value_heads"],
        key_dim=text["linear_key_head_dim"],
        value_dim=text["linear_value_head_dim"],
        conv_width=text["linear_conv_kernel_dim"],
    )


def _refuse_other_arithmetic(text: dict[str, Any], family: Family) -> None:
    supported = SUPPORTED | {
        "attn_output_gate": [family.has_attention_gate],
        "attention_bias": [False, family.has_qkv_bias],  # in other families it gives o_proj a bias too
    }
    if family.has_experts:
        supported |= SUPPORTED_WITH_EXPERTS
    for key, values in supported.items():
        if key in text and text[key] not in values:
            raise UserError(f"{key} = {text[key]!r} is not supported, only {values[0]!r}.")


def _full_attention_limits(text: dict[str, Any]) -> list[int]:
    """The lengths up to which a sliding window or dual chunk attention equals full attention, the only kind here."""
    window = text.get("sliding_window") if text.get("use_sliding_window", True) else None
    chunk_size = (text.get("dual_chunk_attention_config") or {}).get("chunk_size")
    return [length for length in (window, chunk_size) if length]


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
