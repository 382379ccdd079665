"""The int4 formats of checkpoints. A new one is a file with a `Format`, and a row of `FORMATS`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.rl.errors import UserError
from lockstep.rl.formats.quantization.awq import AutoAwq
from lockstep.rl.formats.quantization.compressed_tensors import CompressedTensors
from lockstep.rl.formats.quantization.format import Format, Quantized
from lockstep.rl.formats.quantization.gptq import Gptq
from lockstep.rl.model.geometry import read_json

__all__ = ["CONFIG_KEYS", "FORMATS", "SIDE_FILE", "Format", "Quantized", "find_format", "read_format"]

FORMATS: dict[str, type[Format]] = {"awq": AutoAwq, "compressed-tensors": CompressedTensors, "gptq": Gptq}
CONFIG_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' earlier name
SIDE_FILE = "quantize_config.json"  # GPTQ's quantizers write their settings here too, and read them from here
UNCHECKED_BY_SHAPES = ("sym", "checkpoint_format")


def find_format(config: Mapping[str, Any], beside: Mapping[str, Any] | None = None) -> Format | None:
    """The format that a `config.json` declares. `beside` is its `quantize_config.json`, which fills GPTQ's gaps."""
    sections = (config, config.get("text_config") or {})
    declared = next((section[key] for key in CONFIG_KEYS for section in sections if section.get(key)), None)
    if not declared:
        return None
    method = declared.get("quant_method") if isinstance(declared, Mapping) else None
    if not isinstance(method, str):
        raise UserError(f"Its quantization_config names no quant_method. Use bf16, or int4 as {', '.join(FORMATS)}.")
    if method.lower() not in FORMATS:
        named = f"{method!r}" + (f" ({declared['quant_algo']})" if "quant_algo" in declared else "")
        raise UserError(f"The quantization method {named} is not supported. Use bf16, or int4 as {', '.join(FORMATS)}.")
    form = FORMATS[method.lower()]
    try:
        return form(_joined(declared, beside) if form is Gptq and beside else declared)
    except (TypeError, AttributeError) as error:
        raise UserError(f"Its quantization_config is malformed ({error}).") from None


def read_format(folder: Path) -> Format | None:
    config = read_json(folder / "config.json")
    beside = read_json(folder / SIDE_FILE) if (folder / SIDE_FILE).exists() else None
    try:
        return find_format(config, beside)
    except UserError as error:
        raise UserError(f"{folder / 'config.json'}: {error}") from None


def _joined(declared: Mapping[str, Any], beside: Mapping[str, Any]) -> dict[str, Any]:
    first = _given(declared)
    second = _given(beside)
    for key in UNCHECKED_BY_SHAPES:
        if key in first and key in second and first[key] != second[key]:
            raise UserError(
                f"It has {key} = {first[key]!r}, but {SIDE_FILE} has {second[key]!r}. "
                "They give different weights, so correct the one that is wrong."
            )
    return second | first


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that have a value, with both names of the variant made one."""
    given = {key: value for key, value in settings.items() if value is not None}
    if variant := given.get("checkpoint_format") or given.get("format"):
        given["checkpoint_format"] = str(variant).lower()
    return given
