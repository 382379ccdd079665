"""The int4 formats of checkpoints. A new one is a file with a `Format`, and a row of `FORMATS`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl.errors import UserError
from rl.model.geometry import read_json
from rl.model.quantization.awq import AutoAwq
from rl.model.quantization.compressed_tensors import CompressedTensors
from rl.model.quantization.format import Format, Quantized
from rl.model.quantization.gptq import Gptq

__all__ = ["FORMATS", "Format", "Quantized", "find_format", "read_format"]

FORMATS: dict[str, type[Format]] = {"awq": AutoAwq, "compressed-tensors": CompressedTensors, "gptq": Gptq}


def find_format(config: Mapping[str, Any]) -> Format | None:
    """The format that a `config.json` declares."""
    declared = config.get("quantization_config") or config.get("text_config", {}).get("quantization_config")
    if not declared:
        return None
    method = declared.get("quant_method") if isinstance(declared, Mapping) else None
    if method is None:
        raise UserError(f"Its quantization_config names no quant_method. Use bf16, or int4 as {', '.join(FORMATS)}.")
    if method not in FORMATS:
        named = f"{method!r}" + (f" ({declared['quant_algo']})" if "quant_algo" in declared else "")
        raise UserError(f"The quantization method {named} is not supported. Use bf16, or int4 as {', '.join(FORMATS)}.")
    return FORMATS[method](declared)


def read_format(folder: Path) -> Format | None:
    config = read_json(folder / "config.json")
    try:
        return find_format(config)
    except UserError as error:
        raise UserError(f"{folder / 'config.json'}: {error}") from None
