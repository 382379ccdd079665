"""The int4 and FP8 formats of checkpoints. A new one is a file with a `Format`, and a row of `FORMATS`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.rl.errors import UserError
from lockstep.rl.formats.quantization.awq import AutoAwq
from lockstep.rl.formats.quantization.compressed_fp8 import CompressedFp8
from lockstep.rl.formats.quantization.compressed_tensors import CompressedTensors
from lockstep.rl.formats.quantization.format import Format, Packing, Quantized
from lockstep.rl.formats.quantization.fp8 import BlockFp8
from lockstep.rl.formats.quantization.gptq import Gptq
from lockstep.rl.model.geometry import read_json

__all__ = ["CONFIG_KEYS", "FORMATS", "SIDE_FILE", "Format", "Packing", "Quantized", "find_format", "read_format"]

FORMATS: dict[str, type[Format]] = {  # by their names in `lockstep synth --quant`
    "awq": AutoAwq,
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "fp8": BlockFp8,
    "fp8-dynamic": CompressedFp8,
}
CONFIG_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' earlier name
SIDE_FILE = "quantize_config.json"  # GPTQ's quantizers write their settings here too, and read them from here
UNCHECKED_BY_SHAPES = ("sym", "checkpoint_format")


def find_format(config: Mapping[str, Any], side_config: Mapping[str, Any] | None = None) -> Format | None:
    """The format that a `config.json` declares. `side_config` is `quantize_config.json`, which fills GPTQ's gaps."""
    declared = _declared_settings(config)
    if not declared:
        return None
    method = declared.get("quant_method") if isinstance(declared, Mapping) else None
    advice = f"Use bf16, or int4 or FP8 as {', '.join(dict.fromkeys(form.METHOD for form in FORMATS.values()))}."
    if not isinstance(method, str):
        raise UserError(f"Its quantization_config names no quant_method. {advice}")
    candidates = [form for form in FORMATS.values() if method.lower() == form.METHOD]
    if not candidates:
        algorithm = f" ({declared['quant_algo']})" if "quant_algo" in declared else ""
        raise UserError(f"The quantization method {method!r}{algorithm} is not supported. {advice}")
    try:
        (format_class,) = [form for form in candidates if form.claims(declared)]
        if format_class is Gptq and side_config:
            declared = _merge_gptq_settings(declared, side_config)
        return format_class(declared)
    except (TypeError, AttributeError) as error:
        raise UserError(f"Its quantization_config is malformed ({error}).") from None


def read_format(folder: Path) -> Format | None:
    """The format of the checkpoint in this folder, or None if it is not quantized."""
    config = read_json(folder / "config.json")
    side_config = read_json(folder / SIDE_FILE) if (folder / SIDE_FILE).exists() else None
    try:
        return find_format(config, side_config)
    except UserError as error:
        raise UserError(f"{folder / 'config.json'}: {error}") from None


def _declared_settings(config: Mapping[str, Any]) -> Any:
    for key in CONFIG_KEYS:
        for section in (config, config.get("text_config") or {}):
            if section.get(key):
                return section[key]
    return None


def _merge_gptq_settings(declared: Mapping[str, Any], side_config: Mapping[str, Any]) -> dict[str, Any]:
    main = _given_settings(declared)
    side = _given_settings(side_config)
    for key in UNCHECKED_BY_SHAPES:
        if key in main and key in side and main[key] != side[key]:
            raise UserError(
                f"It has {key} = {main[key]!r}, but {SIDE_FILE} has {side[key]!r}. "
                "They give different weights, so correct the one that is wrong."
            )
    return side | main


def _given_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that have a value. GPTQ's variant, which has two names, is under `checkpoint_format`."""
    given = {key: value for key, value in settings.items() if value is not None}
    variant = given.get("checkpoint_format") or given.get("format")
    if variant:
        given["checkpoint_format"] = str(variant).lower()
    return given
