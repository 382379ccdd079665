"""compressed-tensors' `pack-quantized`: eight inputs to a word of codes and eight outputs to a word of zeros.

Both are signed values stored plus 8, so their difference is that of the nibbles. A symmetric weight's zero is 8,
and the engines pass over any zeros that are stored for it.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.formats.quantization.format import Quantized, compile_pattern
from lockstep.rl.formats.quantization.int4 import SYMMETRIC_ZERO, Int4Format, pack_nibbles, unpack_nibbles
from lockstep.rl.model.names import Shape

SUPPORTED_IN_ANY_FORM: dict[str, list[Any]] = {
    "actorder": [None, False, "weight", "static"],  # these leave the inputs in order
    "transform_config": [None, {}],
}
SUPPORTED: dict[str, list[Any]] = {
    "format": ["pack-quantized"],
    "type": ["int"],
    "num_bits": [4],
    "strategy": ["group", "channel"],
    "input_activations": [None],
    "output_activations": [None],
}


class CompressedTensors(Int4Format):
    METHOD = "compressed-tensors"
    CODES = "weight_packed"
    SCALES = "weight_scale"
    GROUP_AXIS = 1

    def __init__(self, config: Mapping[str, Any]) -> None:
        refuse_unsupported(config, SUPPORTED)
        groups = config_groups(config)
        self.group_sizes = {group["weights"].get("group_size") for group in groups}
        symmetries = {_is_symmetric(group) for group in groups}
        if len(symmetries) == 1:
            self.symmetric = symmetries.pop()
        else:
            self.symmetric = None  # a module that no target names has zeros if they are stored
            self.rules = _rules(groups)

    @classmethod
    def claims(cls, config: Mapping[str, Any]) -> bool:
        return not holds_fp8(config)

    @staticmethod
    def config(group_size: int, dense_modules: list[str]) -> dict[str, Any]:
        weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group_size, "symmetric": False}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": [f"re:.*{module}.*" for module in dense_modules],
        }

    def shapes(self, weight: Shape, num_groups: int, stored: Mapping[str, Shape]) -> dict[str, Shape]:
        num_outputs, num_inputs = weight
        shapes: dict[str, Shape] = {
            "weight_packed": (num_outputs, num_inputs // 8),
            "weight_scale": (num_outputs, num_groups),
        }
        has_zeros = "weight_zero_point" in stored
        if self.symmetric and has_zeros:  # they are never read, so any shape will do
            shapes["weight_zero_point"] = stored["weight_zero_point"]
        elif self.symmetric is False or has_zeros:
            shapes["weight_zero_point"] = ((num_outputs + 7) // 8, num_groups)
        if "weight_shape" in stored:
            shapes["weight_shape"] = (2,)
        return shapes

    def dtypes(self, part: str) -> tuple[str, ...]:
        return ("I32", "I8") if self.symmetric and part == "weight_zero_point" else super().dtypes(part)

    def unpack(self, tensors: Mapping[str, Tensor]) -> Quantized:
        scales = tensors["weight_scale"]
        if "weight_zero_point" in tensors and not self.symmetric:
            num_outputs = scales.shape[-2]
            padded_zeros = unpack_nibbles(tensors["weight_zero_point"].mT).mT
            zeros = padded_zeros[..., :num_outputs, :]
        else:
            zeros = torch.full_like(scales, SYMMETRIC_ZERO, dtype=torch.uint8)
        return Quantized(unpack_nibbles(tensors["weight_packed"]), scales, zeros)

    def pack_codes(self, codes: Tensor) -> Tensor:
        return pack_nibbles(codes)

    def pack_groups(self, scales: Tensor, zeros: Tensor, num_inputs: int) -> dict[str, Tensor]:
        return {
            "weight_scale": scales.contiguous(),
            "weight_zero_point": pack_nibbles(zeros.T).T.contiguous(),
            "weight_shape": torch.tensor([len(scales), num_inputs]),
        }


def config_groups(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return list((config.get("config_groups") or {}).values())


def holds_fp8(config: Mapping[str, Any]) -> bool:
    """Whether any group's weights are in FP8."""
    weights = [group.get("weights") or {} for group in config_groups(config)]
    return any((settings.get("type"), settings.get("num_bits")) == ("float", 8) for settings in weights)


def refuse_unsupported(config: Mapping[str, Any], supported: Mapping[str, list[Any]]) -> None:
    """Check each of the `config_groups`. Its weights' settings override its own, and those override the config's."""
    for group in config_groups(config) or [{}]:
        group_settings = {key: value for key, value in group.items() if value is not None}
        weight_settings = group.get("weights") or {}
        settings = {**config, **group_settings, **weight_settings}
        for key, allowed in {**supported, **SUPPORTED_IN_ANY_FORM}.items():
            value = settings.get(key)
            if value not in allowed:
                raise UserError(
                    f"compressed-tensors with {key} = {value!r} is not supported, "
                    "only weights that are all int4 or all FP8."
                )


def _is_symmetric(group: Mapping[str, Any]) -> bool:
    return bool(group["weights"].get("symmetric", True))


def _rules(groups: Sequence[Mapping[str, Any]]) -> list[tuple[re.Pattern[str], bool]]:
    """Compile the groups' targets, in the library's order: whole names, then patterns, then the class `Linear`."""
    targets = {target: _is_symmetric(group) for group in groups for target in group.get("targets") or ()}
    rules = []
    for target in sorted(targets, key=lambda target: (target == "Linear", target.startswith("re:"), target)):
        if target == "Linear":
            pattern = ""
        elif target.startswith("re:"):
            pattern = target.removeprefix("re:")
        else:
            pattern = re.escape(target) + "$"
        rules.append((compile_pattern(pattern), targets[target]))
    return rules
