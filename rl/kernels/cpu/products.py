"""Matrix products.

Order of summation: each output is one fp32 chain over the inputs in index order, continued over the low-rank
columns. The product of two bf16 values is exact in fp32, so a fused multiply-add gives the same bits as a plain one.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from lockstep.rl.kernels.cpu.scalar import Array, bits, f32, floats, from_bf16, kernel, to_bf16
from lockstep.rl.kernels.weights import BLOCK, FP8_PLANE, INT4_PLANE, Fp8, Int4, LowRank, Weight

LANES = 16  # rows of x in one vector
DEPTH = 6  # outputs in one tile: with AVX2 their sums fill 12 of the 16 registers
TOGETHER = 4 if binding.get_host_cpu_features().get("avx512f") else 1  # vectors of rows: 24 of AVX-512's 32 registers
PANELS = 8  # vectors of rows that share one conversion of the weights
MIN_WORK_PER_THREAD = 1 << 22
E4M3 = floats(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn))  # the value of each code


def _tile_of(num_panels: int) -> Any:
    """Make an intrinsic for `sums[panel, DEPTH, LANES] = weights[DEPTH, K] @ panels[panel, K, LANES]`.

    It is LLVM IR because Numba would not keep the sums in registers. While it runs, it prefetches the memory from
    `ahead` on, DEPTH bf16 values for each input.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        w, x, out, ahead = (
            context.make_array(arg_type)(context, builder, arg)
            for arg_type, arg in zip(signature.args, args, strict=True)
        )
        vector = ir.VectorType(ir.FloatType(), LANES)
        length = builder.extract_value(x.shape, 1)
        first_lane = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)
        word = ir.IntType(32)
        totals = [cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in range(num_panels * DEPTH)]
        hint = ir.FunctionType(ir.VoidType(), [ahead.data.type, word, word, word])
        prefetch = cgutils.get_or_insert_function(builder.module, hint, "llvm.prefetch.p0")

        def vector_at(array: Any, index: Any) -> Any:
            element = builder.gep(array.data, [builder.mul(index, length.type(LANES))])
            return builder.bitcast(element, vector.as_pointer())

        with cgutils.for_range(builder, length) as loop:
            indices = [
                builder.add(builder.mul(length, length.type(n)), loop.index) for n in range(max(DEPTH, num_panels))
            ]
            rows = [builder.load(vector_at(x, offset), align=4) for offset in indices[:num_panels]]
            wanted = builder.gep(ahead.data, [builder.mul(loop.index, length.type(DEPTH))])
            builder.call(prefetch, [wanted, word(0), word(2), word(1)])  # a read of data, into L2
            for n in range(DEPTH):
                weight = builder.load(builder.gep(w.data, [indices[n]]))
                lanes = builder.insert_element(ir.Constant(vector, None), weight, word(0))
                for row, total in zip(rows, totals[n::DEPTH], strict=True):
                    product = builder.fmul(builder.shuffle_vector(lanes, lanes, first_lane), row, flags=["contract"])
                    builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for n, total in enumerate(totals):
            builder.store(builder.load(total), vector_at(out, length.type(n)), align=4)
        return context.get_dummy_value()

    return intrinsic(lambda _, weights, panels, sums, ahead: (numba.void(weights, panels, sums, ahead), generate))


_tile = _tile_of(1)
_tiles_together = _tile_of(TOGETHER)


@kernel
def _convert(halves: Array, out: Array) -> None:
    for k in range(len(halves)):
        out[k] = from_bf16(halves[k])


@kernel
def _unpack_int4(words: Array, scales: Array, zeros: Array, out: Array) -> None:
    """Dequantize one output's row of an `Int4` weight."""
    group_size = 4 * len(words) // len(scales)
    for first in range(0, 4 * len(words), INT4_PLANE):
        scale = scales[first // group_size]
        zero = zeros[first // group_size]
        source = words[first // BLOCK * INT4_PLANE :]
        target = out[first:]
        shift = first % BLOCK // INT4_PLANE * 4
        for j in range(INT4_PLANE):
            target[j] = from_bf16(to_bf16((f32(source[j] >> shift & 15) - zero) * scale))


@kernel
def _unpack_fp8(words: Array, scales: Array, out: Array) -> None:
    """Dequantize one output's row of an `Fp8` weight."""
    group_size = 2 * len(words) // len(scales)
    for first in range(0, 2 * len(words), FP8_PLANE):
        scale = scales[first // group_size]
        source = words[first // BLOCK * FP8_PLANE :]
        target = out[first:]
        shift = first % BLOCK // FP8_PLANE * 8
        for j in range(FP8_PLANE):
            target[j] = from_bf16(to_bf16(E4M3[source[j] >> shift & 255] * scale))


@kernel
def _multiply(panels: Array, w: Array, scales: Array, zeros: Array, b: Array, out: Array, start: int, end: int) -> None:
    """Compute the outputs from `start` to `end` for all rows.

    `zeros` is empty unless `w` is int4, `scales` if it is dense, and `b` if there is no LoRA.
    """
    weights = np.zeros((DEPTH, panels.shape[1]), f32)
    sums = np.empty((TOGETHER, DEPTH, LANES), f32)
    for first_panel in range(0, len(panels), PANELS):
        for first in range(start, end, DEPTH):
            depth = min(DEPTH, end - first)
            for n in range(depth):
                if zeros.size:
                    _unpack_int4(w[first + n], scales[first + n], zeros[first + n], weights[n])
                elif scales.size:
                    _unpack_fp8(w[first + n], scales[first + n], weights[n])
                else:
                    _convert(w[first + n], weights[n])
                if b.size:
                    _convert(b[first + n], weights[n, panels.shape[1] - b.shape[1] :])
            panel = first_panel
            last = min(first_panel + PANELS, len(panels))
            ahead = w[first + depth :]
            while panel < last:
                count = TOGETHER if panel + TOGETHER <= last else 1
                if count == 1:
                    _tile(weights, panels[panel:], sums, ahead)
                else:
                    _tiles_together(weights, panels[panel:], sums, ahead)
                for row in range(min(count * LANES, len(out) - panel * LANES)):
                    target = out[panel * LANES + row, first:]
                    for n in range(depth):
                        target[n] = sums[row // LANES, n, row % LANES]
                panel += count


@kernel
def _panels(x: Array, h: Array) -> Array:
    """Join `x` and `h` in fp32, as panels of LANES rows in which one input's values lie side by side."""
    panels = np.zeros(((len(x) + LANES - 1) // LANES, x.shape[1] + h.shape[1], LANES), f32)
    for row in range(len(x)):
        column = panels[row // LANES, :, row % LANES]
        for k in range(x.shape[1]):
            column[k] = from_bf16(x[row, k])
        for k in range(h.shape[1]):
            column[x.shape[1] + k] = from_bf16(h[row, k])
    return panels


_NO_FLOATS = np.empty((0, 0), f32)
_NO_BITS = np.empty((0, 0), np.uint16)


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(torch.get_num_threads())


def _weight_arrays(weight: Weight) -> tuple[Array, Array, Array]:
    """A weight's words, scales and zeros. A dense one has its bf16 bits and two empty arrays."""
    if isinstance(weight, Int4):
        return weight.words.numpy().view(np.uint16), floats(weight.scales), floats(weight.zeros)
    if isinstance(weight, Fp8):
        return weight.words.numpy().view(np.uint16), floats(weight.scales), _NO_FLOATS
    return bits(weight), _NO_FLOATS, _NO_FLOATS


def matmul(
    x: Tensor, weight: Weight, out: Tensor, low_rank: LowRank | None = None, scale: Tensor | None = None
) -> None:
    h, b = map(bits, low_rank) if low_rank else (_NO_BITS, _NO_BITS)
    w, scales, zeros = _weight_arrays(weight)
    can_hold_sums = out.dtype == torch.float32 and out.is_contiguous()
    sums = out if can_hold_sums else torch.empty(out.shape, dtype=torch.float32)
    panels = _panels(bits(x.contiguous()), h)
    multiply_outputs = partial(_multiply, panels, w, scales, zeros, b, sums.numpy())

    num_outputs = out.shape[1]
    num_threads = max(1, min(torch.get_num_threads(), panels.size * num_outputs // MIN_WORK_PER_THREAD))
    bounds = [num_outputs * thread // num_threads for thread in range(num_threads + 1)]
    futures = [_threads().submit(multiply_outputs, start, end) for start, end in pairwise(bounds[1:])]
    multiply_outputs(bounds[0], bounds[1])
    for future in futures:
        future.result()
    out.copy_(sums if scale is None else sums * scale)


def project(x: Tensor, blocks: Sequence[Weight], a: Tensor, scale: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    out = x.new_empty(len(x), len(b))
    h = x.new_empty(len(x), len(a))
    widths = [block.shape[0] for block in blocks]
    has_lora = len(a) > 0
    if has_lora:
        matmul(x, a, h, scale=scale)
    for block, block_out, block_b in zip(blocks, out.split(widths, 1), b.split(widths), strict=True):
        matmul(x, block, block_out, (h, block_b) if has_lora else None)
    return out, h


def add_mm(total: Tensor, a: Tensor, b: Tensor) -> None:
    total += mm(a, b, torch.float32)


def mm(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return (a.float() @ b.float()).to(dtype)
