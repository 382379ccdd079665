"""The rotary embedding's frequencies, from the several places where a `config.json` may state them."""

import math
from collections.abc import Mapping
from typing import Any

from lockstep.rl.errors import UserError

DEFAULT_THETA = 10000.0
SECTIONS = ("rope_parameters", "rope_scaling")
TOP_LEVEL_KEYS = ("partial_rotary_factor", "original_max_position_embeddings")


def rope_frequencies(text: Mapping[str, Any], head_dim: int, default_fraction: float) -> tuple[float, ...]:
    """Compute the angle by which each pair of channels turns from one position to the next.

    `default_fraction` is how much of a head is rotated if the config does not say. For text, Qwen3.5's three position
    axes are equal, and its multimodal rotary embedding is the plain one.
    """
    rope = _merge_settings(text)
    width = int(head_dim * rope.get("partial_rotary_factor", default_fraction))
    plain = [rope["rope_theta"] ** (-channel / width) for channel in range(0, width, 2)]
    kind = rope.get("rope_type", "default")
    if kind == "default":
        return tuple(plain)
    if kind != "llama3":
        raise UserError(f"rope_type {kind!r} is not supported, only 'default' and 'llama3'.")
    trained_length = rope.get("original_max_position_embeddings", text["max_position_embeddings"])
    return tuple(_llama3_frequency(frequency, trained_length, rope) for frequency in plain)


def _llama3_frequency(frequency: float, trained_length: int, rope: Mapping[str, Any]) -> float:
    """Slow down a frequency that makes few turns within the trained length, as Llama 3 does."""
    num_turns = trained_length * frequency / math.tau
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    unscaled_fraction = min(1, max(0, (num_turns - low) / (high - low)))
    return frequency * (unscaled_fraction + (1 - unscaled_fraction) / rope["factor"])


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
