"""GPTQ without activation order: transposed, with eight inputs to a word of codes and eight outputs to one of zeros.

A symmetric weight's zero is 8 whatever is stored, as in the Marlin kernels that serve it. Otherwise `gptq_v2` stores
each zero as it is, and `gptq` stores it less 1. A zero of 0 then wraps around to 15, and GPTQModel, which subtracts
from whole words, also borrows 1 from the next.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.formats.quantization.format import Quantized, compile_pattern
from lockstep.rl.formats.quantization.int4 import SYMMETRIC_ZERO, Int4Format, pack_nibbles, unpack_nibbles
from lockstep.rl.model.names import Shape

ONES = 0x11111111  # 1 in each nibble of a word
REFUSED = {"desc_act": "activation order", "rotation": "rotated weights", "is_marlin_format": "Marlin's layout"}


class Gptq(Int4Format):
    METHOD = "gptq"
    CODES = "qweight"
    SCALES = "scales"
    GROUP_AXIS = 0
    WRITES_ZERO_BIASES = True
    SGLANG_ADAPTS_EXPERTS = False

    def __init__(self, config: Mapping[str, Any]) -> None:
        dynamic = config.get("dynamic") or {}
        sections = [config, *dynamic.values()]
        for key, feature in REFUSED.items():
            if any(section.get(key) for section in sections):
                raise UserError(f"GPTQ with {feature} ({key}) is not supported.")
        if any(section.get("sym") not in (True, False, None) for section in sections):
            raise UserError("GPTQ's sym must be true or false.")
        self.variant = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
        widths = {section.get("bits", 4) for section in sections}
        if widths != {4} or self.variant not in ("gptq", "gptq_v2"):
            found = f"{sorted(widths)} bits as {self.variant}"
            raise UserError(f"GPTQ is supported with 4 bits as gptq or gptq_v2, not {found}.")
        self.group_sizes = {section.get("group_size", config.get("group_size")) for section in sections}
        self.symmetric = config.get("sym")
        self.borrows = "gptqmodel" in str((config.get("meta") or {}).get("quantizer")).lower()
        self.rules = [
            (compile_pattern(pattern.removeprefix("+:").removeprefix("-:")), section.get("sym", self.symmetric))
            for pattern, section in dynamic.items()
        ]

    @staticmethod
    def config(group_size: int, dense_modules: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "gptq",
            "bits": 4,
            "sym": False,
            "desc_act": False,
            "group_size": group_size,
            "dynamic": {f"-:.*{module}.*": {} for module in dense_modules},
        }

    def convention(self) -> str:
        return "symmetric" if self.symmetric else f"{self.variant} sym={self.symmetric} borrows={self.borrows}"

    def shapes(self, weight: Shape, num_groups: int, stored: Mapping[str, Shape]) -> dict[str, Shape]:
        num_outputs, num_inputs = weight
        shapes: dict[str, Shape] = {
            "qweight": (num_inputs // 8, num_outputs),
            "scales": (num_groups, num_outputs),
            "qzeros": (num_groups, num_outputs // 8),
        }
        if "g_idx" in stored:
            shapes["g_idx"] = (num_inputs,)
        return shapes

    def unpack(self, tensors: Mapping[str, Tensor]) -> Quantized:
        codes = unpack_nibbles(tensors["qweight"].mT)
        scales = tensors["scales"].mT
        if "g_idx" in tensors:
            in_order = _plain_g_idx(num_inputs=codes.shape[-1], num_groups=scales.shape[-1])
            if (tensors["g_idx"].cpu() != in_order).any():
                raise UserError("its g_idx reorders the inputs, and GPTQ with activation order is not supported")
        return Quantized(codes, scales, self._unpack_zeros(tensors["qzeros"]).mT)

    def pack_codes(self, codes: Tensor) -> Tensor:
        return pack_nibbles(codes).T.contiguous()

    def pack_groups(self, scales: Tensor, zeros: Tensor, num_inputs: int) -> dict[str, Tensor]:
        return {
            "scales": scales.T.contiguous(),
            "qzeros": self._pack_zeros(zeros.T),
            "g_idx": _plain_g_idx(num_inputs, scales.shape[1]),
        }

    def _unpack_zeros(self, words: Tensor) -> Tensor:
        if self.variant == "gptq_v2":
            zeros = unpack_nibbles(words)
        elif self.borrows:
            zeros = unpack_nibbles(words + ONES)
        else:
            zeros = (unpack_nibbles(words) + 1) & 15
        if self.symmetric is None:  # symmetric is the default, but no symmetric weight has zeros that differ
            are_equal = zeros.amin((-2, -1), keepdim=True) == zeros.amax((-2, -1), keepdim=True)
            return zeros.masked_fill(are_equal, SYMMETRIC_ZERO)
        return torch.full_like(zeros, SYMMETRIC_ZERO) if self.symmetric else zeros

    def _pack_zeros(self, zeros: Tensor) -> Tensor:
        if self.variant == "gptq_v2":
            return pack_nibbles(zeros)
        if self.borrows:
            return pack_nibbles(zeros) - ONES
        return pack_nibbles((zeros - 1) & 15)


def _plain_g_idx(num_inputs: int, num_groups: int) -> Tensor:
    """The group of each input, when groups are runs of consecutive inputs."""
    return torch.arange(num_inputs, dtype=torch.int32, device="cpu") // (num_inputs // num_groups)
