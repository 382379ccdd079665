"""compressed-tensors' `pack-quantized`: eight inputs to a word of codes and eight outputs to a word of zeros.

Both are signed values stored plus 8, so their difference is that of the nibbles. A symmetric weight has no zeros.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rl.errors import UserError
from rl.model.quantization.format import Format, Quantized, pack_nibbles, unpack_nibbles
from rl.sync.names import Shape

SYMMETRIC_ZERO = 8
SUPPORTED: dict[str, list[Any]] = {
    "format": ["pack-quantized"],
    "type": ["int"],
    "num_bits": [4],
    "strategy": ["group", "channel"],
    "actorder": [None, False, "weight", "static"],  # these leave the inputs in order
    "input_activations": [None],
    "output_activations": [None],
    "transform_config": [None, {}],
}


class CompressedTensors(Format):
    CODES, SCALES, GROUP_AXIS = "weight_packed", "weight_scale", 1

    def __init__(self, config: Mapping[str, Any]) -> None:
        groups = list((config.get("config_groups") or {}).values())
        for group in groups or [{}]:
            settings = {**config, **{k: v for k, v in group.items() if v is not None}, **(group.get("weights") or {})}
            for key, allowed in SUPPORTED.items():
                if (value := settings.get(key)) not in allowed:
                    raise UserError(f"compressed-tensors with {key} = {value!r} is not supported, only int4 weights.")
        self.group_sizes = {group["weights"].get("group_size") for group in groups}
        self.needs_zeros = not any(group["weights"].get("symmetric", True) for group in groups)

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
        outputs, inputs = weight
        shapes: dict[str, Shape] = {"weight_packed": (outputs, inputs // 8), "weight_scale": (outputs, num_groups)}
        if self.needs_zeros or "weight_zero_point" in stored:
            shapes["weight_zero_point"] = (outputs + 7) // 8, num_groups
        return shapes | ({"weight_shape": (2,)} if "weight_shape" in stored else {})

    def unpack(self, tensors: Mapping[str, Tensor]) -> Quantized:
        scales = tensors["weight_scale"]
        if "weight_zero_point" in tensors:
            zeros = unpack_nibbles(tensors["weight_zero_point"].mT).mT[..., : scales.shape[-2], :]
        else:
            zeros = torch.full_like(scales, SYMMETRIC_ZERO, dtype=torch.uint8)
        return Quantized(unpack_nibbles(tensors["weight_packed"]), scales, zeros)

    def pack_codes(self, codes: Tensor) -> Tensor:
        return pack_nibbles(codes)

    def pack_groups(self, scales: Tensor, zeros: Tensor, num_inputs: int) -> dict[str, Tensor]:
        groups = {"weight_scale": scales.contiguous(), "weight_zero_point": pack_nibbles(zeros.T).T.contiguous()}
        return groups | {"weight_shape": torch.tensor([len(scales), num_inputs])}
