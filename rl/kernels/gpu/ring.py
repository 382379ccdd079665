"""A ring of stages in shared memory, through which one warp has Hopper's copy engine feed the others."""

from functools import cache
from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

ALIGNMENT = 16  # of each row that the copy engine reads or writes, in bytes


class Ring(NamedTuple):
    """Each stage has some blocks of a product's two operands, and two barriers."""

    x: gl.shared_memory_descriptor
    w: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


@gluon.jit
def make_ring(x: tma.tensor_descriptor, w: tma.tensor_descriptor, STAGES: tl.constexpr, BLOCKS: tl.constexpr) -> Ring:
    ring = Ring(
        gl.allocate_shared_memory(x.dtype, [STAGES * BLOCKS, x.block_shape[0], x.block_shape[1]], x.layout),
        gl.allocate_shared_memory(w.dtype, [STAGES * BLOCKS, w.block_shape[0], w.block_shape[1]], w.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.filled.index(stage), count=1)
        mbarrier.init(ring.emptied.index(stage), count=1)
    hopper.fence_async_shared()
    return ring


@gluon.jit
def close_ring(ring: Ring) -> None:
    STAGES: tl.constexpr = ring.filled.shape[0]
    for stage in gl.static_range(STAGES):
        mbarrier.invalidate(ring.filled.index(stage))
        mbarrier.invalidate(ring.emptied.index(stage))


@gluon.jit
def reserve(ring: Ring, step: tl.tensor, NUM_BYTES: tl.constexpr) -> tl.tuple:
    """Wait until a step's stage is empty. Return it, and the barrier that its copies report to."""
    STAGES: tl.constexpr = ring.filled.shape[0]
    stage = step % STAGES
    mbarrier.wait(ring.emptied.index(stage), (step // STAGES & 1) ^ 1)
    mbarrier.expect(ring.filled.index(stage), NUM_BYTES)
    return stage, ring.filled.index(stage)


@gluon.jit
def wait_filled(ring: Ring, step: tl.tensor) -> tl.tensor:
    """Wait for a step's operands, and return their stage."""
    STAGES: tl.constexpr = ring.filled.shape[0]
    mbarrier.wait(ring.filled.index(step % STAGES), step // STAGES & 1)
    return step % STAGES


@gluon.jit
def release(ring: Ring, step: tl.tensor, is_used: tl.tensor) -> None:
    """Give a step's stage back once every warp is done with it. A step of -1 must not count as used."""
    STAGES: tl.constexpr = ring.filled.shape[0]
    gl.thread_barrier()
    mbarrier.arrive(ring.emptied.index((step + STAGES) % STAGES), pred=is_used)


def is_aligned(matrix: Tensor) -> bool:
    """Whether the copy engine can take a matrix."""
    return matrix.data_ptr() % ALIGNMENT == 0 and matrix.stride(0) * matrix.itemsize % ALIGNMENT == 0


def descriptor(matrix: Tensor, block_rows: int, block_columns: int) -> TensorDescriptor:
    layout = _shared_layout(block_rows, block_columns, matrix.itemsize)
    return TensorDescriptor.from_tensor(matrix, [block_rows, block_columns], layout)


@cache
def _shared_layout(num_rows: int, num_columns: int, itemsize: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for([num_rows, num_columns], gl.float32 if itemsize == 4 else gl.bfloat16)
