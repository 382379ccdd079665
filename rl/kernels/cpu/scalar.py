"""Scalar building blocks, and the way from tensors to the arrays that Numba takes."""

from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic
from torch import Tensor

type Array = np.ndarray
f32 = np.float32

# Without fastmath LLVM may neither reorder a sum nor fuse a product into it, whether it vectorizes a loop or not.
kernel = numba.njit(cache=True, nogil=True, error_model="numpy")


def floats(x: Tensor) -> Array:
    return x.detach().float().contiguous().numpy()


def bits(x: Tensor) -> Array:
    """A bf16 tensor's own memory, as uint16."""
    assert x.dtype == torch.bfloat16 and x.is_contiguous()
    return x.detach().view(torch.uint16).numpy()


def rounded(x: Array) -> Tensor:
    return torch.from_numpy(x).bfloat16()


def _bitcast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


@intrinsic
def _as_float(typing_context: Any, word: Any) -> Any:
    return numba.float32(numba.uint32), _bitcast


@intrinsic
def _as_word(typing_context: Any, value: Any) -> Any:
    return numba.uint32(numba.float32), _bitcast


@kernel
def from_bf16(half: Any) -> Any:
    return _as_float(np.uint32(np.uint32(half) << np.uint32(16)))


@kernel
def to_bf16(value: Any) -> Any:
    """Round to nearest, ties to even."""
    word = _as_word(value)
    return np.uint16((word + np.uint32(0x7FFF) + (word >> np.uint32(16) & np.uint32(1))) >> np.uint32(16))


@kernel
def exp(x: Any) -> Any:
    """exp to about an ulp from products and sums alone: a library's vector and scalar versions can differ."""
    clamped = f32(88) if x > f32(88) else (f32(-87) if x < f32(-87) else x)
    n = np.rint(clamped * f32(1.4426950408889634))
    r = (clamped - n * f32(0.693359375)) - n * f32(-2.1219444005469057e-4)  # ln 2, in two parts
    tail = f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * (f32(1 / 24) + r * tail))))
    return f32(0) if x < f32(-87) else series * _as_float(np.uint32((np.int32(n) + np.int32(127)) << np.int32(23)))


@kernel
def sigmoid(x: Any) -> Any:
    return f32(1) / (f32(1) + exp(-x))


@kernel
def sum_of_squares(x: Array) -> Any:
    total = f32(0)
    for i in range(len(x)):
        total += x[i] * x[i]
    return total


@kernel
def add_multiple(total: Array, factor: Any, x: Array) -> None:
    for i in range(len(total)):
        total[i] += factor * x[i]
