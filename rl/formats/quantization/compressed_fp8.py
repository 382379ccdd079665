"""compressed-tensors' `float-quantized`: a scale for each output, as in FP8-dynamic, or each block, group or weight."""

from collections.abc import Mapping
from typing import Any

from lockstep.rl.formats.quantization.compressed_tensors import config_groups, holds_fp8, refuse_unsupported
from lockstep.rl.formats.quantization.float8 import BlockSize, Fp8Format

SUPPORTED: dict[str, list[Any]] = {
    "format": ["float-quantized", "naive-quantized"],  # the second is for weights alone, and was once for all
    "type": ["float"],
    "num_bits": [8],
    "strategy": ["channel", "block", "group", "tensor"],
    "symmetric": [None, True],
}


class CompressedFp8(Fp8Format):
    METHOD = "compressed-tensors"
    SCALES = "weight_scale"
    SGLANG_ADAPTS_EXPERTS = False

    def __init__(self, config: Mapping[str, Any]) -> None:
        refuse_unsupported(config, SUPPORTED)
        self.block_sizes = [_block_size(group["weights"]) for group in config_groups(config)]

    @classmethod
    def claims(cls, config: Mapping[str, Any]) -> bool:
        return holds_fp8(config)

    @staticmethod
    def config(group_size: int, dense_modules: list[str]) -> dict[str, Any]:
        e4m3 = {"type": "float", "num_bits": 8, "symmetric": True}
        group = {
            "targets": ["Linear"],
            "weights": e4m3 | {"strategy": "channel", "dynamic": False},
            "input_activations": e4m3 | {"strategy": "token", "dynamic": True},
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": [f"re:.*{module}.*" for module in dense_modules],
        }


def _block_size(weights: Mapping[str, Any]) -> BlockSize:
    match weights.get("strategy"):
        case "channel":
            return BlockSize(outputs=1)
        case "block":
            return BlockSize.parse("block_structure", weights.get("block_structure"))
        case "group":
            return BlockSize.parse("group_size", [1, weights.get("group_size")])
        case _:
            return BlockSize()
