"""Every choice that is made for speed alone. None of them changes a bit, and tests try them all.

The tables hold the fastest shapes on an H200. Nothing is tuned at run time, so a start compiles only what it uses.
Other GPUs get shapes that fit their limits, which `tests/rl/kernels/test_limits.py` checks by compiling for each.
"""

import math
from typing import NamedTuple

import torch

from lockstep.rl.kernels.gpu.device import has_large_shared_memory, has_tensor_memory, is_hopper, num_processors
from lockstep.rl.kernels.weights import BLOCK


class Tile(NamedTuple):
    """The part of a matrix product that one program computes, and Triton's options for it."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    tma: bool = False  # load through the copy engine that GPUs with large shared memory have, if the operands allow
    registers: int = 0  # the mean for each thread, which only a kernel with a loading warp is told

    @property
    def has_loader(self) -> bool:
        """Whether the tile is for `streaming` or `persistent`."""
        return self.registers > 0


type Table = dict[tuple[float, float], Tile]  # by the most (outputs, rows); the first entry that fits applies
ANY = math.inf

DENSE: Table = {
    (256, 8): Tile(8, 8, 512, 1, 8),
    (256, 32): Tile(16, 16, 512, 2, 4),
    # `x @ A` runs beside a wide product that may fill nearly every processor, so it gets few programs.
    (32, 64): Tile(32, 16, 512, 4, 4, tma=True),
    (64, 64): Tile(32, 16, 128, 2, 7, tma=True),
    (256, 512): Tile(16, 16, 512, 2, 4),
    (32, ANY): Tile(32, 32, 256, 4, 4),
    (256, ANY): Tile(64, 64, 128, 4, 4),
    (4096, 16): Tile(8, 16, 512, 1, 4, tma=True),
    (4096, 32): Tile(16, 64, 256, 4, 4, tma=True),
    (4096, 64): Tile(32, 64, 256, 4, 4, tma=True),
    (4096, 192): Tile(64, 64, 128, 4, 6, tma=True),
    (4096, 256): Tile(128, 64, 128, 4, 4, tma=True),
    (4096, 1024): Tile(128, 64, 64, 4, 4),
    (ANY, 8): Tile(8, 16, 256, 1, 3, tma=True),
    (ANY, 16): Tile(16, 64, 128, 4, 3),
    (8192, 32): Tile(32, 64, 256, 4, 4, tma=True),
    (8192, 64): Tile(64, 64, 128, 4, 6, tma=True),
    (ANY, 32): Tile(32, 64, 128, 4, 3, tma=True),
    (16384, 64): Tile(64, 64, 128, 4, 3, tma=True),
    (ANY, 64): Tile(64, 64, 64, 4, 4, tma=True),
    (65536, 256): Tile(64, 128, 64, 8, 3),
    (ANY, 256): Tile(64, 128, 64, 8, 3),  # the head, for which Hopper has a better one
    (ANY, ANY): Tile(256, 128, 64, 8, 3, tma=True),
}
PACKED: Table = {
    (4096, 8): Tile(8, 16, 256, 1, 4),
    (4096, 16): Tile(16, 16, 256, 1, 4),
    (4096, 64): Tile(32, 32, 256, 2, 4),
    (ANY, 8): Tile(8, 64, 256, 4, 3),
    (ANY, 16): Tile(16, 64, 128, 4, 3),
    (ANY, 128): Tile(64, 64, 128, 4, 3),
    (ANY, ANY): Tile(128, 128, 128, 8, 3),
}
PERSISTENT = Tile(128, 256, 64, 8, 4, registers=168)
DENSE_ON_HOPPER: Table = DENSE | {(ANY, 256): PERSISTENT, (ANY, ANY): PERSISTENT}
# With up to 8,192 outputs a program has a processor to itself, and so more registers.
INT4_ON_HOPPER: Table = {
    (8192, 8): Tile(8, 64, 512, 4, 3, registers=128),
    (8192, 16): Tile(16, 64, 512, 4, 3, registers=128),
    (8192, 32): Tile(32, 64, 512, 4, 3, registers=128),
    (4096, 64): Tile(32, 64, 512, 4, 3, registers=128),
    (8192, 64): Tile(64, 64, 512, 4, 2, registers=128),
    (8192, ANY): Tile(64, 64, 256, 4, 2, registers=128),
    (ANY, 8): Tile(8, 64, 256, 4, 3, registers=64),
    (ANY, 16): Tile(16, 64, 256, 4, 3, registers=80),
    (ANY, 32): Tile(32, 64, 256, 4, 3, registers=80),
    (ANY, 64): Tile(64, 64, 128, 4, 3, registers=80),
    (ANY, 128): Tile(128, 64, 128, 4, 3, registers=128),
    (ANY, 192): Tile(64, 64, 128, 4, 3, registers=80),
    (ANY, ANY): Tile(128, 64, 128, 4, 3, registers=128),
}
FP8_ON_HOPPER: Table = INT4_ON_HOPPER | {(ANY, 32): Tile(32, 64, 256, 4, 2, registers=80)}
ON_HOPPER = {16: DENSE_ON_HOPPER, 8: FP8_ON_HOPPER, 4: INT4_ON_HOPPER}  # by the bits of a weight
PACKED_EXPERTS_ON_HOPPER: Table = {  # by the mean rows of an expert
    (ANY, 2): Tile(8, 64, 256, 4, 2),
    (ANY, 16): Tile(16, 64, 128, 4, 3),
    (ANY, ANY): Tile(64, 128, 128, 8, 3),
}
# Each of a step's four planes gets its own accumulator in tensor memory, so 128 rows overrun its 512 columns.
PACKED_IN_TENSOR_MEMORY: Table = PACKED | {(ANY, ANY): Tile(64, 64, 128, 4, 3)}
DENSE_IN_SMALL_MEMORY: Table = {
    (256, 512): Tile(16, 16, 256, 2, 4),
    (256, ANY): Tile(64, 32, 128, 4, 3),
    (ANY, 16): Tile(16, 64, 128, 4, 3),
    (ANY, 256): Tile(64, 64, 64, 4, 4),
    (ANY, ANY): Tile(128, 128, 32, 4, 4),
}
PACKED_IN_SMALL_MEMORY: Table = {(ANY, 16): Tile(16, 32, 128, 2, 4), (ANY, ANY): Tile(64, 64, 128, 4, 3)}


def product_table_for(bits: int, device: torch.device, allows_loader: bool = False) -> Table:
    """Hopper's kernels with a loading warp need aligned operands, a single weight and no scale."""
    if allows_loader and is_hopper(device):
        return ON_HOPPER[bits]
    packed = bits < 16
    if not has_large_shared_memory(device):
        return PACKED_IN_SMALL_MEMORY if packed else DENSE_IN_SMALL_MEMORY
    if not packed:
        return DENSE
    return PACKED_IN_TENSOR_MEMORY if has_tensor_memory(device) else PACKED


def product_tile_for(
    num_rows: int, num_outputs: int, bits: int, device: torch.device, allows_loader: bool = False
) -> Tile:
    return _look_up(product_table_for(bits, device, allows_loader), num_rows, num_outputs)


def _look_up(table: Table, num_rows: int, num_outputs: int) -> Tile:
    for (max_outputs, max_rows), tile in table.items():
        if num_outputs <= max_outputs and num_rows <= max_rows:
            return tile
    raise AssertionError("every table ends with a tile for any size")


def expert_tile_for(mean_rows: int, num_outputs: int, num_experts: int, bits: int, device: torch.device) -> Tile:
    """Choose the tile for a stack of experts that get `mean_rows` rows each."""
    if bits < 16 and is_hopper(device):
        return _look_up(PACKED_EXPERTS_ON_HOPPER, mean_rows, num_outputs)
    # Together the experts fill the GPU as one wide weight does, but an adapter's A is still narrower than a tile.
    width = num_outputs * num_experts if num_outputs > 256 else num_outputs
    num_rows = max(mean_rows, 16)  # some experts get many more rows than the mean
    return product_tile_for(num_rows, width, bits, device)


def expert_gradient_tile_for(packed: bool) -> Tile:
    """Choose the tile for the gradient of experts' inputs. It has one block of them, and sums over the outputs."""
    return Tile(64, 64, BLOCK, 4, 3) if packed else Tile(128, 64, BLOCK, 8, 2)


DRAFT_PAIRS = 72  # of the longest chain of drafts, which for few requests fills the GPU no better than one row does


class AttentionTile(NamedTuple):
    pairs: int
    warps: int
    stages: int
    splits: int = 1  # the number of programs that share a tile's segments of keys


def attention_tile_for(
    num_pairs: int, num_groups: int, num_segments: int, dim: int, device: torch.device
) -> AttentionTile:
    """Choose the tile for sequences of up to `num_pairs` (row, query head) pairs in each key-value head.

    `num_groups` counts the key-value heads of all the batch's sequences.
    """
    large_memory = has_large_shared_memory(device)
    stages_in_small_memory = 2 if dim <= 128 else 1
    num_small_tiles = num_groups * math.ceil(num_pairs / 16)
    splits = min(num_segments, max(1, 3 * num_processors(device) // num_small_tiles))
    if num_pairs <= 16 or (num_pairs <= DRAFT_PAIRS and splits > 1):
        stages = _decode_stages(num_small_tiles * splits, dim, device) if large_memory else stages_in_small_memory
        return AttentionTile(pairs=16, warps=4, stages=stages, splits=splits)
    if large_memory:
        return AttentionTile(pairs=128, warps=8, stages=2)
    return AttentionTile(pairs=32, warps=4, stages=stages_in_small_memory)


def _decode_stages(num_programs: int, dim: int, device: torch.device) -> int:
    """With small heads, a program that has a processor to itself loads further ahead, and four fit if they do less."""
    programs_per_processor = num_programs / num_processors(device)
    if dim > 128 or 1 < programs_per_processor <= 3:
        return 3
    return 5 if programs_per_processor <= 1 else 2
