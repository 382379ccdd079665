"""Matrix products.

Order of summation: each output is one fp32 chain over the inputs in index order, continued over the low-rank
columns. The product of two bf16 values is exact in fp32, so a fused multiply-add gives the same bits as a plain one.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from rl.kernels.cpu.scalar import Array, bits, f32, floats, from_bf16, kernel, to_bf16
from rl.kernels.records import BLOCK, PLANE, Int4, LowRank, Weight

LANES = 16  # rows of x in one vector
DEPTH = 6  # outputs in one tile: with AVX2 their sums fill 12 of the 16 registers
PANELS = 4  # vectors of rows that share one conversion of the weights
MIN_WORK_PER_THREAD = 1 << 23


@intrinsic
def _tile(typing_context: Any, weights: Any, panel: Any, sums: Any) -> Any:
    """sums[DEPTH, LANES] = weights[DEPTH, K] @ panel[K, LANES]. Numba alone would not keep the sums in registers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        w, x, out = (context.make_array(t)(context, builder, a) for t, a in zip(signature.args, args, strict=True))
        vector, length = ir.VectorType(ir.FloatType(), LANES), builder.extract_value(x.shape, 0)
        first_lane = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)
        totals = [cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in range(DEPTH)]

        def vector_at(array: Any, index: Any) -> Any:
            element = builder.gep(array.data, [builder.mul(index, length.type(LANES))])
            return builder.bitcast(element, vector.as_pointer())

        with cgutils.for_range(builder, length) as loop:
            rows = builder.load(vector_at(x, loop.index), align=4)
            for n, total in enumerate(totals):
                at = builder.add(builder.mul(length, length.type(n)), loop.index)
                one = builder.load(builder.gep(w.data, [at]))
                lanes = builder.insert_element(ir.Constant(vector, None), one, ir.IntType(32)(0))
                product = builder.fmul(builder.shuffle_vector(lanes, lanes, first_lane), rows, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for n, total in enumerate(totals):
            builder.store(builder.load(total), vector_at(out, length.type(n)), align=4)
        return context.get_dummy_value()

    return numba.void(weights, panel, sums), generate


@kernel
def _convert(halves: Array, out: Array) -> None:
    for k in range(len(halves)):
        out[k] = from_bf16(halves[k])


@kernel
def _unpack(words: Array, scales: Array, zeros: Array, out: Array) -> None:
    group_size = 4 * len(words) // len(scales)
    for first in range(0, 4 * len(words), PLANE):
        scale, zero = scales[first // group_size], zeros[first // group_size]
        source, target, shift = words[first // BLOCK * PLANE :], out[first:], first % BLOCK // PLANE * 4
        for j in range(PLANE):
            target[j] = from_bf16(to_bf16((f32(source[j] >> shift & 15) - zero) * scale))


@kernel
def _multiply(panels: Array, w: Array, scales: Array, zeros: Array, b: Array, out: Array, start: int, end: int) -> None:
    weights, sums = np.zeros((DEPTH, panels.shape[1]), f32), np.empty((DEPTH, LANES), f32)
    for first_panel in range(0, len(panels), PANELS):
        for first in range(start, end, DEPTH):
            depth = min(DEPTH, end - first)
            for n in range(depth):
                if scales.size:
                    _unpack(w[first + n], scales[first + n], zeros[first + n], weights[n])
                else:
                    _convert(w[first + n], weights[n])
                if b.size:
                    _convert(b[first + n], weights[n, panels.shape[1] - b.shape[1] :])
            for panel in range(first_panel, min(first_panel + PANELS, len(panels))):
                _tile(weights, panels[panel], sums)
                for lane in range(min(LANES, len(out) - panel * LANES)):
                    row = out[panel * LANES + lane, first:]
                    for n in range(depth):
                        row[n] = sums[n, lane]


@kernel
def _panels(x: Array, h: Array) -> Array:
    panels = np.zeros(((len(x) + LANES - 1) // LANES, x.shape[1] + h.shape[1], LANES), f32)
    for row in range(len(x)):
        column = panels[row // LANES, :, row % LANES]
        for k in range(x.shape[1]):
            column[k] = from_bf16(x[row, k])
        for k in range(h.shape[1]):
            column[x.shape[1] + k] = from_bf16(h[row, k])
    return panels


_NO_FLOATS, _NO_BITS = np.empty((0, 0), f32), np.empty((0, 0), np.uint16)


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(torch.get_num_threads())


def matmul(
    x: Tensor, weight: Weight, out: Tensor, low_rank: LowRank | None = None, scale: Tensor | None = None
) -> None:
    h, b = map(bits, low_rank) if low_rank else (_NO_BITS, _NO_BITS)
    if isinstance(weight, Int4):
        stored = weight.words.numpy().view(np.uint16), floats(weight.scales), floats(weight.zeros)
    else:
        stored = bits(weight), _NO_FLOATS, _NO_FLOATS
    sums = out if out.dtype == torch.float32 and out.is_contiguous() else torch.empty(out.shape, dtype=torch.float32)
    panels, width = _panels(bits(x.contiguous()), h), out.shape[1]
    arrays = (panels, *stored, b, sums.numpy())
    num_threads = max(1, min(torch.get_num_threads(), panels.size * width // MIN_WORK_PER_THREAD))
    cuts = [width * i // num_threads for i in range(num_threads + 1)]
    others = [_threads().submit(_multiply, *arrays, cuts[i], cuts[i + 1]) for i in range(1, num_threads)]
    _multiply(*arrays, cuts[0], cuts[1])
    for other in others:
        other.result()
    out.copy_(sums if scale is None else sums * scale)


def project(x: Tensor, blocks: Sequence[Weight], a: Tensor, scale: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    out, h, widths = x.new_empty(len(x), len(b)), x.new_empty(len(x), len(a)), [block.shape[0] for block in blocks]
    if len(a):
        matmul(x, a, h, scale=scale)
    for block, columns, own in zip(blocks, out.split(widths, 1), b.split(widths), strict=True):
        matmul(x, block, columns, (h, own) if len(a) else None)
    return out, h


def add_mm(total: Tensor, a: Tensor, b: Tensor) -> None:
    total += mm(a, b, torch.float32)


def mm(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return (a.float() @ b.float()).to(dtype)
