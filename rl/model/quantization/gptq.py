"""GPTQ without activation order: transposed, with eight inputs to a word of codes and eight outputs to one of zeros."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rl.errors import UserError
from rl.model.quantization.format import Format, Quantized, pack_nibbles, unpack_nibbles
from rl.sync.names import Shape

ONES = 0x11111111  # the original format subtracts this from each word of zeros, borrows and all


class Gptq(Format):
    CODES, SCALES, GROUP_AXIS = "qweight", "scales", 0

    def __init__(self, config: Mapping[str, Any]) -> None:
        variant = config.get("checkpoint_format") or config.get("format") or "gptq"
        sections = [config, *(config.get("dynamic") or {}).values()]
        widths = {section.get("bits", 4) for section in sections}
        self.group_sizes = {section.get("group_size", config.get("group_size")) for section in sections}
        if config.get("desc_act"):
            raise UserError("GPTQ with activation order (desc_act) is not supported.")
        if widths != {4} or variant not in ("gptq", "gptq_v2"):
            raise UserError(
                f"GPTQ is supported with 4 bits as gptq or gptq_v2, not {sorted(widths)} bits as {variant}."
            )
        self.offset = ONES if variant == "gptq" else 0

    @staticmethod
    def config(group_size: int, dense_modules: list[str]) -> dict[str, Any]:
        fixed = {"quant_method": "gptq", "bits": 4, "sym": False, "desc_act": False}
        return fixed | {"group_size": group_size, "dynamic": {f"-:.*{module}.*": {} for module in dense_modules}}

    def shapes(self, weight: Shape, num_groups: int, stored: Mapping[str, Shape]) -> dict[str, Shape]:
        outputs, inputs = weight
        optional: dict[str, Shape] = {"g_idx": (inputs,)} if "g_idx" in stored else {}
        groups = {"scales": (num_groups, outputs), "qzeros": (num_groups, outputs // 8)}
        return {"qweight": (inputs // 8, outputs), **groups, **optional}

    def unpack(self, tensors: Mapping[str, Tensor]) -> Quantized:
        codes, scales = unpack_nibbles(tensors["qweight"].mT), tensors["scales"].mT
        if "g_idx" in tensors and (tensors["g_idx"].cpu() != _in_order(codes.shape[-1], scales.shape[-1])).any():
            raise UserError("its g_idx reorders the inputs, and GPTQ with activation order is not supported")
        return Quantized(codes, scales, unpack_nibbles(tensors["qzeros"] + self.offset).mT)

    def pack_codes(self, codes: Tensor) -> Tensor:
        return pack_nibbles(codes).T.contiguous()

    def pack_groups(self, scales: Tensor, zeros: Tensor, num_inputs: int) -> dict[str, Tensor]:
        groups = {"scales": scales.T.contiguous(), "qzeros": pack_nibbles(zeros.T) - self.offset}
        return groups | {"g_idx": _in_order(num_inputs, scales.shape[1])}


def _in_order(num_inputs: int, num_groups: int) -> Tensor:
    return torch.arange(num_inputs, dtype=torch.int32, device="cpu") // (num_inputs // num_groups)
