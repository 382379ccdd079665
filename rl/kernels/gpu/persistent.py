"""Hopper's dense product of many rows. Each processor keeps one program, which loads a tile while it stores the last.

Order of summation: that of `products`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from lockstep.rl.kernels.gpu.device import num_processors, take_turn
from lockstep.rl.kernels.gpu.ring import Ring, close_ring, descriptor, make_ring, release, reserve, wait_filled
from lockstep.rl.kernels.gpu.tiles import Tile
from lockstep.rl.kernels.weights import LowRank

BAND = tl.constexpr(16)  # the tiles of rows for which programs sweep the outputs, which keeps both operands in L2
PRODUCER_REGISTERS = tl.constexpr(40)
STORED_BYTES = 128  # of each row, in one piece of a tile


class _Operands(NamedTuple):
    x: tma.tensor_descriptor
    w: tma.tensor_descriptor


@gluon.jit
def _find_tile(index: tl.tensor, out: tma.tensor_descriptor, ring: Ring) -> tl.tuple:
    """Return a tile's first row and first output."""
    BLOCK_M: tl.constexpr = ring.x.shape[1]
    BLOCK_N: tl.constexpr = ring.w.shape[1]
    tiles_per_band = BAND * gl.cdiv(out.shape[1], BLOCK_N)
    band = index // tiles_per_band * BAND
    index_in_band = index % tiles_per_band
    band_height = gl.minimum(gl.cdiv(out.shape[0], BLOCK_M) - band, BAND)
    return (band + index_in_band % band_height) * BLOCK_M, index_in_band // band_height * BLOCK_N


@gluon.jit
def _load_steps(
    operands: _Operands, ring: Ring, step: tl.tensor, first_row: tl.tensor, first_output: tl.tensor
) -> tl.tensor:
    """Load one tile's operands. The copy engine fills in zeros beyond their ends."""
    x, w = operands
    for first in range(0, x.shape[1], x.block_shape[1]):
        stage, filled = reserve(ring, step, x.block_type.nbytes + w.block_type.nbytes)
        tma.async_copy_global_to_shared(x, [first_row, first], filled, ring.x.index(stage))
        tma.async_copy_global_to_shared(w, [first_output, first], filled, ring.w.index(stage))
        step += 1
    return step


@gluon.jit
def _produce(operands: tl.tuple, out: tma.tensor_descriptor, ring: Ring, num_tiles: tl.tensor) -> None:
    step = gl.to_tensor(0)
    for index in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        first_row, first_output = _find_tile(index, out, ring)
        for pair in gl.static_range(len(operands)):
            step = _load_steps(operands[pair], ring, step, first_row, first_output)


@gluon.jit
def _halves(tiles: tl.tuple) -> tl.tuple:
    """Split each tile into its left and right columns. No value leaves its thread."""
    halves: tl.tuple = ()
    for index in gl.static_range(len(tiles)):
        tile = tiles[index]
        halves += tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
    return halves


@gluon.jit
def _consume(out: tma.tensor_descriptor, ring: Ring, num_tiles: tl.tensor, num_steps: tl.tensor) -> None:
    BLOCK_M: tl.constexpr = ring.x.shape[1]
    BLOCK_N: tl.constexpr = ring.w.shape[1]
    PIECE: tl.constexpr = out.block_shape[1]
    SUMS: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BLOCK_N, 16])
    staged = gl.allocate_shared_memory(out.dtype, [2, BLOCK_M, PIECE], out.layout)
    first_step = 0
    for index in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        total = gl.zeros((BLOCK_M, BLOCK_N), gl.float32, SUMS)
        for step in range(first_step, first_step + num_steps):
            stage = wait_filled(ring, step)
            total = hopper.warpgroup_mma(ring.x.index(stage), ring.w.index(stage).permute((1, 0)), total, is_async=True)
            total = hopper.warpgroup_mma_wait(1, deps=[total])
            release(ring, step - 1, step > first_step)
        total = hopper.warpgroup_mma_wait(0, deps=[total])
        first_step += num_steps
        release(ring, first_step - 1, True)

        first_row, first_output = _find_tile(index, out, ring)
        pieces = (total.to(out.dtype),)
        for _ in gl.static_range(3):
            if pieces[0].shape[1] > PIECE:
                pieces = _halves(pieces)
        for piece in gl.static_range(len(pieces)):
            tma.store_wait(1)
            gl.thread_barrier()
            staged.index(piece % 2).store(pieces[piece])
            hopper.fence_async_shared()
            gl.thread_barrier()
            tma.async_copy_shared_to_global(out, [first_row, first_output + piece * PIECE], staged.index(piece % 2))
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["num_tiles", "num_steps"])
def _persistent_matmul(
    x: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    h: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    num_tiles: tl.tensor,
    num_steps: tl.tensor,
    STAGES: tl.constexpr,
) -> None:
    ring = make_ring(x, w, STAGES, 1)
    operands = (_Operands(x, w),) if h is None else (_Operands(x, w), _Operands(h, b))
    take_turn()
    gl.warp_specialize(
        [
            (_consume, (out, ring, num_tiles, num_steps)),
            (_produce, (operands, out, ring, num_tiles)),
        ],
        [1],
        [PRODUCER_REGISTERS],
    )
    close_ring(ring)


def persistent_matmul(x: Tensor, weight: Tensor, out: Tensor, low_rank: LowRank | None, tile: Tile) -> None:
    num_tiles = triton.cdiv(len(x), tile.rows) * triton.cdiv(len(weight), tile.outputs)
    num_steps = triton.cdiv(x.shape[1], tile.inputs)
    h = None
    b = None
    if low_rank:
        h = descriptor(low_rank[0], tile.rows, tile.inputs)
        b = descriptor(low_rank[1], tile.outputs, tile.inputs)
        num_steps += triton.cdiv(h.shape[1], tile.inputs)
    _persistent_matmul[(min(num_tiles, num_processors(x.device)),)](
        descriptor(x, tile.rows, tile.inputs),
        descriptor(weight, tile.outputs, tile.inputs),
        h,
        b,
        descriptor(out, tile.rows, STORED_BYTES // out.itemsize),
        num_tiles,
        num_steps,
        tile.stages,
        num_warps=tile.warps,
        maxnreg=tile.registers,
        launch_pdl=True,
    )
