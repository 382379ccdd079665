"""The rotary embedding's constants, from the several places where a `config.json` may state them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lockstep.rl.errors import UserError
from lockstep.rl.model.families import Family

DEFAULT_THETA = 10000.0
SECTIONS = ("rope_parameters", "rope_scaling")
TOP_LEVEL_KEYS = ("partial_rotary_factor", "original_max_position_embeddings")
ROPE_TYPES = ("default", "yarn", "llama3")
# Keys by which SGLang and vLLM change YaRN, and which transformers ignores.
OTHER_ENGINES_YARN = ("attn_factor", "extrapolation_factor", "apply_yarn_scaling")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # the angle by which each pair of channels turns from one position to the next
    scale: float  # of the rotated channels: YaRN's attention factor
    mrope_section: tuple[int, int, int] | None
    max_positions: int


def parse_rope(text: Mapping[str, Any], head_dim: int, family: Family) -> Rope:
    """Read the rotary embedding from a language model's config, which has no defaults filled in."""
    rope = {**family.defaults, **_merge_settings(text)}
    kind = rope.get("rope_type", "default")
    if kind not in ROPE_TYPES:
        raise UserError(f"rope_type {kind!r} is not supported, only {', '.join(map(repr, ROPE_TYPES))}.")
    width = int(head_dim * rope.get("partial_rotary_factor", 1.0))
    frequencies = [rope["rope_theta"] ** (-channel / width) for channel in range(0, width, 2)]
    max_positions = text["max_position_embeddings"]
    trained_length = rope.get("original_max_position_embeddings", max_positions)
    scale = 1.0
    if kind == "llama3":
        frequencies = [_llama3_frequency(frequency, trained_length, rope) for frequency in frequencies]
    if kind == "yarn":
        _check_yarn(rope)
        frequencies = _yarn_frequencies(frequencies, trained_length, rope)
        scale = _yarn_scale(rope)
        # Qwen's model cards add the factor and leave max_position_embeddings as it is.
        max_positions = max(max_positions, int(trained_length * rope["factor"]))
    mrope_section = _mrope_section(rope) if family.has_mrope else None
    return Rope(tuple(frequencies), scale, mrope_section, max_positions)


def _llama3_frequency(frequency: float, trained_length: int, rope: Mapping[str, Any]) -> float:
    """Slow down a frequency that makes few turns within the trained length, as Llama 3 does."""
    num_turns = trained_length * frequency / math.tau
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    unscaled_fraction = min(1, max(0, (num_turns - low) / (high - low)))
    return frequency * (unscaled_fraction + (1 - unscaled_fraction) / rope["factor"])


def _check_yarn(rope: Mapping[str, Any]) -> None:
    factor = rope.get("factor")
    if not isinstance(factor, int | float) or not 1 <= factor < math.inf:
        raise UserError(f"YaRN needs a factor of at least 1, not {factor!r}.")
    for key in OTHER_ENGINES_YARN:
        if rope.get(key, 1) != 1:
            raise UserError(f"YaRN's {key} = {rope[key]!r} is not supported: transformers ignores it.")


def _yarn_frequencies(plain: list[float], trained_length: int, rope: Mapping[str, Any]) -> list[float]:
    """Keep the fast frequencies, divide the slow ones by the factor, and blend those between by their index."""

    def index_with(num_turns: float) -> float:
        """The index of the frequency that would make so many turns within the trained length."""
        return len(plain) * math.log(trained_length / (num_turns * math.tau), rope["rope_theta"])

    first = index_with(rope.get("beta_fast") or 32)
    last = index_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * len(plain) - 1)

    frequencies = []
    for index, frequency in enumerate(plain):
        scaled_fraction = min(1, max(0, (index - first) / (last - first or 0.001)))
        frequencies.append(frequency * (1 - scaled_fraction + scaled_fraction / rope["factor"]))
    return frequencies


def _yarn_scale(rope: Mapping[str, Any]) -> float:
    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    growth = 0.1 * math.log(rope["factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth


def _mrope_section(rope: Mapping[str, Any]) -> tuple[int, int, int] | None:
    """The frequencies of each axis, or None if they are not interleaved. Text has equal axes, and runs either way."""
    if not rope.get("mrope_interleaved", True):
        return None
    section = rope["mrope_section"]
    if not isinstance(section, list) or len(section) != 3 or any(type(count) is not int for count in section):
        raise UserError(f"mrope_section must be three whole numbers, not {section!r}.")
    return tuple(section)


def _merge_settings(text: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the rotary settings. Engines differ in which place wins, so a setting with two values is refused."""
    places = {"the config itself": {key: text.get(key) for key in TOP_LEVEL_KEYS}}
    places |= {section: text.get(section) or {} for section in SECTIONS}
    settings: dict[str, Any] = {}
    found_in: dict[str, str] = {}
    for place, section in places.items():
        for spelled, value in section.items():
            key = "rope_type" if spelled == "type" else spelled
            if isinstance(value, Mapping):
                raise UserError(f"{place} has settings of its own for {key}, which is not supported.")
            if value is None:
                continue
            if settings.setdefault(key, value) != value:
                raise UserError(
                    f"{key} is {settings[key]!r} in {found_in[key]} and {value!r} in {place}. "
                    "Keep the one that the model was trained with."
                )
            found_in[key] = place
    # transformers 4 saves its default beside the real value in `rope_parameters`, which wins in every engine.
    settings.setdefault("rope_theta", text.get("rope_theta", DEFAULT_THETA))
    return settings
