"""Dequantizes FP8 weights by the formats' definitions. It shares no code with `rl.formats.quantization`."""

from torch import Tensor

from lockstep.rl.verify.int4 import Settings

SCALE_SUFFIXES = ("_scale_inv", "_scale")  # after the weight's own name
MIN_BLOCKS_A_SIDE = 4
MIN_SPREAD = 0.05  # of the logarithm of the blocks' sizes. Below it the order of the scales hardly matters.
MAX_SPREAD_RATIO = 2.0


def dequantize(codes: Tensor, scales: Tensor, settings: Settings) -> Tensor:
    """One matrix, in fp32."""
    if scales.dim() < 2:  # one for the whole matrix, or one for each row
        scales = scales.reshape(-1, 1)
    scales = scales.float()
    for axis, block_length in enumerate(_block_structure(settings)):
        length = codes.shape[axis]
        num_scales = scales.shape[axis]
        is_in_blocks = block_length and num_scales == (length + block_length - 1) // block_length
        repeats = block_length if is_in_blocks else length // num_scales
        scales = scales.repeat_interleave(repeats, axis).narrow(axis, 0, length)
    return codes.float() * scales


def looks_transposed(codes: Tensor, scales: Tensor) -> bool:
    """Whether a square grid of scales fits the codes much better the other way round, which its shape cannot show.

    A block with an outlier has a large scale and small codes. So the right scales make the blocks' weights more alike
    in size, and the wrong ones less.
    """
    side = len(scales) if scales.dim() == 2 and scales.shape[0] == scales.shape[1] else 0
    if side < MIN_BLOCKS_A_SIDE or codes.shape[0] % side or codes.shape[1] % side:
        return False
    blocks = codes.float().unflatten(1, (side, -1)).unflatten(0, (side, -1))
    code_sizes = blocks.abs().mean((1, 3))
    as_stored, transposed = ((code_sizes * grid).log().std().item() for grid in (scales.float(), scales.float().T))
    return as_stored > max(MIN_SPREAD, MAX_SPREAD_RATIO * transposed)


def _block_structure(settings: Settings) -> list[int]:
    """The declared outputs and inputs of a block, or zeros."""
    groups = (settings.get("config_groups") or {}).values()
    declared = [settings.get("weight_block_size"), *(group["weights"].get("block_structure") for group in groups)]
    return next(filter(None, declared), [0, 0])
