"""`quant_method: fp8`: Qwen's own form, with a scale for each block, or AutoFP8's, with one for each weight.

Despite its name, `weight_scale_inv` multiplies the codes.
"""

from collections.abc import Mapping
from typing import Any

from lockstep.rl.errors import UserError
from lockstep.rl.formats.quantization.float8 import BlockSize, Fp8Format


class BlockFp8(Fp8Format):
    METHOD = "fp8"

    def __init__(self, config: Mapping[str, Any]) -> None:
        if config.get("fmt") not in (None, "e4m3"):
            raise UserError(f"FP8 with fmt = {config['fmt']!r} is not supported, only 'e4m3'.")
        sizes = config.get("weight_block_size")
        self.SCALES = "weight_scale" if sizes is None else "weight_scale_inv"
        self.block_sizes = [BlockSize() if sizes is None else BlockSize.parse("weight_block_size", sizes)]

    @staticmethod
    def config(group_size: int, dense_modules: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": [*dense_modules, "in_proj_ba"],  # SGLang's name for in_proj_b and in_proj_a
        }
