"""AutoAWQ: transposed, with eight outputs to a word, the even ones in its low half and the odd ones in its high."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.formats.quantization.format import Quantized
from lockstep.rl.formats.quantization.int4 import Int4Format, pack_nibbles, unpack_nibbles
from lockstep.rl.model.names import Shape


def _unpack(words: Tensor) -> Tensor:
    """Decode [..., n, outputs / 8] words into [..., outputs, n] nibbles."""
    even_then_odd = unpack_nibbles(words).unflatten(-1, (-1, 2, 4))
    return even_then_odd.mT.flatten(-3).mT


def _pack(nibbles: Tensor) -> Tensor:
    """The inverse of `_unpack`, for one module."""
    even_then_odd = nibbles.T.unflatten(1, (-1, 4, 2)).mT
    return pack_nibbles(even_then_odd.flatten(1))


class AutoAwq(Int4Format):
    METHOD = "awq"
    CODES = "qweight"
    SCALES = "scales"
    GROUP_AXIS = 0
    SGLANG_ADAPTS_EXPERTS = False

    def __init__(self, config: Mapping[str, Any]) -> None:
        # AutoAWQ, transformers and GPTQModel each have their own names for these settings.
        bits = config.get("w_bit", config.get("bits", 4))
        layout = config.get("version") or config.get("format") or config.get("checkpoint_format") or "gemm"
        if config.get("backend") == "llm-awq":
            layout = "llm-awq"
        found = (bits, str(layout).lower(), config.get("zero_point", True))
        if found != (4, "gemm", True):
            raise UserError(f"AWQ is supported with 4 bits, version gemm and zero points, not {found}.")
        self.group_sizes = {config.get("q_group_size", config.get("group_size"))}

    @staticmethod
    def config(group_size: int, dense_modules: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "awq",
            "bits": 4,
            "version": "gemm",
            "zero_point": True,
            "group_size": group_size,
            "modules_to_not_convert": dense_modules,
        }

    def shapes(self, weight: Shape, num_groups: int, stored: Mapping[str, Shape]) -> dict[str, Shape]:
        num_outputs, num_inputs = weight
        return {
            "qweight": (num_inputs, num_outputs // 8),
            "scales": (num_groups, num_outputs),
            "qzeros": (num_groups, num_outputs // 8),
        }

    def unpack(self, tensors: Mapping[str, Tensor]) -> Quantized:
        return Quantized(_unpack(tensors["qweight"]), tensors["scales"].mT, _unpack(tensors["qzeros"]))

    def pack_codes(self, codes: Tensor) -> Tensor:
        return _pack(codes)

    def pack_groups(self, scales: Tensor, zeros: Tensor, num_inputs: int) -> dict[str, Tensor]:
        return {"scales": scales.T.contiguous(), "qzeros": _pack(zeros)}
