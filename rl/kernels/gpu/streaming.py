"""Hopper's packed product of few rows, in which one warp streams the operands in while the others unpack and multiply.

Order of summation: that of `products`. Unpacking sets the pace, at about 400 cycles a warp for 16 x 128 weights.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from lockstep.rl.kernels.gpu.device import prefetch, release_next, take_turn, wait_for_previous
from lockstep.rl.kernels.gpu.packed import WeightArguments, join_planes, load_group, unpack_plane
from lockstep.rl.kernels.gpu.ring import Ring, close_ring, descriptor, make_ring, release, reserve, wait_filled
from lockstep.rl.kernels.gpu.tiles import Tile
from lockstep.rl.kernels.weights import BLOCK, LowRank

_BLOCK = tl.constexpr(BLOCK)
PRODUCER_REGISTERS = tl.constexpr(24)
MAX_SPANS = 4  # of a stage, since the scales and zeros of two stages wait in registers


@gluon.jit
def _produce(
    x: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    ring: Ring,
    first_row: tl.tensor,
    first_output: tl.tensor,
    K: tl.constexpr,
) -> None:
    STAGES: tl.constexpr = ring.filled.shape[0]
    BLOCKS: tl.constexpr = ring.x.shape[0] // STAGES
    for step in range(K // (BLOCKS * _BLOCK)):
        stage, filled = reserve(ring, step, BLOCKS * (x.block_type.nbytes + w.block_type.nbytes))
        for index in gl.static_range(BLOCKS):
            block = step * BLOCKS + index
            buffer = stage * BLOCKS + index
            tma.async_copy_global_to_shared(w, [first_output, block * w.block_shape[1]], filled, ring.w.index(buffer))
            tma.async_copy_global_to_shared(x, [first_row, block * _BLOCK], filled, ring.x.index(buffer))


@gluon.jit
def _load_groups(
    scales: tl.tensor,
    zeros: tl.tensor,
    first_groups: tl.tensor,
    first: tl.tensor,
    LENGTH: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """Load the group of each span in LENGTH inputs, given the index of each output's first group."""
    groups: tl.tuple = ()
    for offset in gl.static_range(0, LENGTH, SPAN):
        groups += (load_group(scales, zeros, first_groups + (first + offset) // GROUP),)
    return groups


@gluon.jit
def _unpack(words: tl.tensor, groups: tl.tuple, FIRST: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    """Dequantize the block that begins FIRST inputs into `groups`. No value leaves its thread."""
    PLANE: tl.constexpr = words.shape[1]
    planes: tl.tuple = ()
    for plane in gl.static_range(_BLOCK // PLANE):
        planes += (unpack_plane(words, plane, groups[(FIRST + plane * PLANE) // SPAN]),)
    return gl.convert_layout(join_planes(planes), words.type.layout, assert_trivial=True)


@gluon.jit
def _consume(
    ring: Ring,
    scales: tl.tensor,
    zeros: tl.tensor,
    first_output: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """Multiply what the ring brings, into [outputs, rows] in fp32."""
    STAGES: tl.constexpr = ring.filled.shape[0]
    BLOCKS: tl.constexpr = ring.x.shape[0] // STAGES
    STEP: tl.constexpr = BLOCKS * _BLOCK
    BLOCK_M: tl.constexpr = ring.x.shape[1]
    BLOCK_N: tl.constexpr = ring.w.shape[1]
    SUMS: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BLOCK_M, 16])
    WEIGHTS: tl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    output = gl.minimum(first_output + gl.arange(0, BLOCK_N, gl.SliceLayout(1, WEIGHTS)), N - 1)
    first_groups = output[:, None].to(gl.int64) * (K // GROUP)
    groups = _load_groups(scales, zeros, first_groups, 0, STEP, GROUP, SPAN)
    total = gl.zeros((BLOCK_N, BLOCK_M), gl.float32, SUMS)
    for step in range(K // STEP):
        next_first = gl.minimum((step + 1) * STEP, K - STEP)
        next_groups = _load_groups(scales, zeros, first_groups, next_first, STEP, GROUP, SPAN)
        first_buffer = wait_filled(ring, step) * BLOCKS
        for index in gl.static_range(BLOCKS):
            weights = _unpack(ring.w.index(first_buffer + index).load(WEIGHTS), groups, index * _BLOCK, SPAN)
            if index > 0:
                total = hopper.warpgroup_mma_wait(0, deps=[total])
            x = ring.x.index(first_buffer + index).permute((1, 0))
            total = hopper.warpgroup_mma(weights, x, total, is_async=True)
        # A product that ran on into the next step would read registers that its weights are unpacked into.
        total = hopper.warpgroup_mma_wait(0, deps=[total])
        release(ring, step, True)
        groups = next_groups
    return (total,)


@gluon.jit
def _low_rank_columns(
    matrix: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    first_column: tl.tensor,
    COUNT: tl.constexpr,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Load STEP columns of COUNT rows of `h` or `b`."""
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 8], [256 // STEP, STEP // 8], [gl.num_warps(), 1], [1, 0])
    row = gl.minimum(first + gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT)), end - 1).to(gl.int64)[:, None]
    column = first_column + gl.arange(0, STEP, gl.SliceLayout(0, LAYOUT))[None, :]
    return gl.load(matrix + row * RANK + column, mask=column < RANK, other=0.0, cache_modifier=".cg")


@gluon.jit
def _add_low_rank(
    total: tl.tensor,
    h: tl.tensor,
    b: tl.tensor,
    first_row: tl.tensor,
    first_output: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:
    STEP: tl.constexpr = 128 if RANK > 64 else 64 if RANK > 32 else 32
    for first in range(0, RANK, STEP):
        b_columns = _low_rank_columns(b, first_output, N, first, total.shape[0], RANK, STEP)
        h_columns = _low_rank_columns(h, first_row, M, first, total.shape[1], RANK, STEP)
        b_tile = _to_shared(b_columns)
        h_tile = _to_shared(h_columns)
        hopper.fence_async_shared()
        gl.thread_barrier()
        total = hopper.warpgroup_mma(b_tile, h_tile.permute((1, 0)), total)
    return total


@gluon.jit
def _to_shared(tile: tl.tensor) -> gl.shared_memory_descriptor:
    LAYOUT: tl.constexpr = gl.NVMMASharedLayout.get_default_for([tile.shape[0], tile.shape[1]], tile.dtype)
    return gl.allocate_shared_memory(tile.dtype, tile.shape, LAYOUT, tile)


@gluon.jit
def _prefetch_rows(matrix: tl.tensor, first: tl.tensor, N: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Ask for COUNT rows of a 16-bit matrix."""
    THREADS: tl.constexpr = 32 * gl.num_warps()
    thread = gl.arange(0, THREADS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    for offset in gl.static_range(0, COUNT * WIDTH, THREADS * 32):
        end = gl.minimum(first + COUNT, N).to(gl.int64) * WIDTH
        prefetch(matrix + gl.minimum(first.to(gl.int64) * WIDTH + offset + thread * 32, end - 1))


@gluon.jit(do_not_specialize=["M"])
def _streaming_matmul(
    x: tma.tensor_descriptor,
    w: tma.tensor_descriptor,
    scales: tl.tensor,
    zeros: tl.tensor,
    h: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    out_stride: tl.tensor,
    K: tl.constexpr,
    RANK: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
    X_IS_READY: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = x.block_shape[0]
    BLOCK_N: tl.constexpr = w.block_shape[0]
    first_row = gl.program_id(0) * BLOCK_M
    first_output = gl.program_id(1) * BLOCK_N
    _prefetch_rows(scales, first_output, N, BLOCK_N, K // GROUP)
    if zeros is not None:
        _prefetch_rows(zeros, first_output, N, BLOCK_N, K // GROUP)
    if h is not None:
        _prefetch_rows(b, first_output, N, BLOCK_N, RANK)
    ring = make_ring(x, w, STAGES, BLOCKS)

    if X_IS_READY:
        release_next()
    else:
        take_turn()
    (total,) = gl.warp_specialize(
        [
            (_consume, (ring, scales, zeros, first_output, N, K, GROUP, SPAN)),
            (_produce, (x, w, ring, first_row, first_output, K)),
        ],
        [1],
        [PRODUCER_REGISTERS],
    )
    if X_IS_READY:
        wait_for_previous()
    if h is not None:
        total = _add_low_rank(total, h, b, first_row, first_output, M, N, RANK)

    STORED: tl.constexpr = gl.BlockedLayout([4, 1], [16, 2], [1, gl.num_warps()], [0, 1])
    n = first_output + gl.arange(0, BLOCK_N, gl.SliceLayout(1, STORED))[:, None]
    m = first_row + gl.arange(0, BLOCK_M, gl.SliceLayout(0, STORED))[None, :]
    result = gl.convert_layout(total.to(out.dtype.element_ty), STORED)
    gl.store(out + m.to(gl.int64) * out_stride + n, result, mask=(m < M) & (n < N))
    close_ring(ring)


def streaming_matmul(
    x: Tensor, stored: WeightArguments, out: Tensor, low_rank: LowRank | None, tile: Tile, x_is_ready: bool
) -> None:
    num_rows, num_inputs = x.shape
    num_outputs = len(stored.w)
    h, b = low_rank or (None, None)
    stage_inputs = math.gcd(tile.inputs, num_inputs, MAX_SPANS * stored.span)
    grid = (triton.cdiv(num_rows, tile.rows), triton.cdiv(num_outputs, tile.outputs))
    _streaming_matmul[grid](
        descriptor(x, tile.rows, BLOCK),
        descriptor(stored.w, tile.outputs, BLOCK * stored.bits // 16),
        stored.scales,
        stored.zeros,
        h,
        b,
        out,
        num_rows,
        num_outputs,
        out.stride(0),
        K=num_inputs,
        RANK=0 if h is None else h.shape[1],
        GROUP=stored.group_size,
        SPAN=stored.span,
        BLOCKS=stage_inputs // BLOCK,
        STAGES=tile.stages * tile.inputs // stage_inputs,
        X_IS_READY=x_is_ready,
        num_warps=tile.warps,
        maxnreg=tile.registers,
        launch_pdl=True,
    )
