"""What the FP8 formats have in common: a `weight` of e4m3 codes, and one scale for each block of it.

A block may be a whole row, or the whole weight. The last blocks of either axis may be partial. Activations and the KV
cache stay in bf16, so the scales that a quantizer stored for them are passed over.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.formats.quantization.format import FLOATS, Format, Quantized
from lockstep.rl.formats.safetensors_files import StoredTensor
from lockstep.rl.kernels.weights import MAX_FP8_SCALE, Fp8
from lockstep.rl.model.names import Shape

MAX_CODE = 448
NAN_BITS = 0x7F  # with either sign
OUTLIER_PERIOD = 4099  # in a random weight. Outliers make the blocks' scales differ, as a trained weight's do.
OUTLIER_GAIN = 8


@dataclass(frozen=True)
class BlockSize:
    """The outputs and inputs that share a scale. None stands for all of them."""

    outputs: int | None = None
    inputs: int | None = None

    @classmethod
    def parse(cls, key: str, sizes: Any) -> "BlockSize":
        is_pair = isinstance(sizes, list | tuple) and len(sizes) == 2
        if not is_pair or not all(type(size) is int and size > 0 for size in sizes):
            raise UserError(f"Its {key} gives FP8 blocks of {sizes!r}, which must be two positive whole numbers.")
        return cls(*sizes)

    def within(self, weight: Shape) -> tuple[int, int]:
        """The size of a whole block of this weight."""
        return self.outputs or weight[0], self.inputs or weight[1]

    def grid(self, weight: Shape) -> Shape:
        """The number of blocks along each axis of this weight."""
        return tuple(math.ceil(length / size) for length, size in zip(weight, self.within(weight), strict=True))

    def scale_shapes(self, weight: Shape) -> list[Shape]:
        """The shapes in which quantizers store this weight's scales. Some leave out an axis that has no blocks."""
        grid = self.grid(weight)
        if self.inputs is not None:
            return [grid]
        return [grid, grid[:1], ()] if self.outputs is None else [grid, grid[:1]]


class Fp8Format(Format):
    RECORD = Fp8
    CODES = "weight"
    UNUSED_PARTS = (
        *(f"{what}_{part}" for what in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point")),
        "activation_scale",
        "kv_scale",
        "weight_zero_point",  # FP8 is symmetric
    )
    block_sizes: Sequence[BlockSize]  # as declared. A module has the first that fits its scales.

    def is_quantized(self, parts: Mapping[str, StoredTensor]) -> bool:
        """Either tensor is enough, so that an error names the other."""
        return self.SCALES in parts or (self.CODES in parts and parts[self.CODES].dtype.startswith("F8"))

    def expected_shapes(self, weight: Shape, stored: Mapping[str, Shape]) -> dict[str, Shape]:
        scales_shape = stored.get(self.SCALES)
        if scales_shape is None or self._block_size(weight, scales_shape) is None:
            scales_shape = self.block_sizes[0].grid(weight)
        return {self.CODES: weight, self.SCALES: scales_shape}

    def dtypes(self, part: str) -> tuple[str, ...]:
        return ("F8_E4M3",) if part == self.CODES else FLOATS

    def group_size(self, num_inputs: int, stored: Mapping[str, Shape]) -> int:
        """A partial last block makes the groups smaller than the blocks, since all groups have one size."""
        block_size = self._block_size(stored[self.CODES], stored[self.SCALES])
        assert block_size is not None
        return math.gcd(num_inputs, block_size.inputs or num_inputs)

    def unpack(self, tensors: Mapping[str, Tensor]) -> Quantized:
        codes = tensors[self.CODES].view(torch.uint8)
        scales = tensors[self.SCALES]
        stack = codes.shape[:-2]
        weight = tuple(codes.shape[-2:])
        self._check_values(codes, scales)
        block_size = self._block_size(weight, tuple(scales.shape[len(stack) :]))
        if block_size is None:  # opening a checkpoint checks only the tensors that it trains with
            raise UserError(f"its {self.SCALES} has a shape that config.json does not imply")

        num_outputs, num_inputs = weight
        block_outputs, block_inputs = block_size.within(weight)
        group_size = math.gcd(num_inputs, block_inputs)
        block_of_output = torch.arange(num_outputs, device=scales.device) // block_outputs
        block_of_group = torch.arange(0, num_inputs, group_size, device=scales.device) // block_inputs
        grid = scales.view(*stack, *block_size.grid(weight))
        return Quantized(codes, grid.index_select(-1, block_of_group).index_select(-2, block_of_output))

    def convention(self) -> str:
        return "e4m3 in " + ", ".join(f"{size.outputs} x {size.inputs}" for size in self.block_sizes)

    def quantize(self, weight: Tensor, group_size: int) -> dict[str, Tensor]:
        num_outputs, num_inputs = weight.shape
        block_outputs, block_inputs = self.block_sizes[0].within(weight.shape)
        padded = F.pad(weight.float(), (0, -num_inputs % block_inputs, 0, -num_outputs % block_outputs))
        blocks = padded.unflatten(1, (-1, block_inputs)).unflatten(0, (-1, block_outputs))
        scales = (blocks.abs().amax((1, 3)) / MAX_CODE).clamp(min=1e-12).bfloat16()
        values = blocks.div_(scales[:, None, :, None]).clamp_(-MAX_CODE, MAX_CODE).view(padded.shape)
        codes = values[:num_outputs, :num_inputs].to(torch.float8_e4m3fn)
        return {self.CODES: codes.contiguous(), self.SCALES: scales}

    def random(self, shape: Shape, std: float, group_size: int, seed: int) -> dict[str, Tensor]:
        weight = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).mul_(std)
        weight.view(-1)[::OUTLIER_PERIOD] *= OUTLIER_GAIN
        return self.quantize(weight, group_size)

    def _block_size(self, weight: Shape, scales_shape: Shape) -> BlockSize | None:
        return next((size for size in self.block_sizes if scales_shape in size.scale_shapes(weight)), None)

    def _check_values(self, codes: Tensor, scales: Tensor) -> None:
        if (codes & NAN_BITS).max() == NAN_BITS:
            raise UserError(f"its {self.CODES} holds NaN, so the file is damaged or is not in e4m3")
        is_valid = (scales >= 0) & (scales < MAX_FP8_SCALE)
        if not is_valid.all():
            found = scales[~is_valid][0].item()
            cause = ". They multiply the codes, so these may be inverted" if MAX_FP8_SCALE <= found < math.inf else ""
            limits = f"scales must be at least 0 and below {MAX_FP8_SCALE}"
            raise UserError(f"its {self.SCALES} holds {found:g}, but {limits}{cause}")
