"""On a CPU, gradients are those of the plain formulas."""

from torch import Tensor

from rl.kernels import reference
from rl.kernels.records import Sequences


def swiglu_gradient(grad: Tensor, gate_up: Tensor) -> Tensor:
    return reference.gradients(reference.swiglu, [grad], gate_up)[0]


def rms_norm_gradients(grad: Tensor, x: Tensor, gain: Tensor, eps: float, gate: Tensor | None = None) -> list[Tensor]:
    inputs = [x] if gate is None else [x, gate]
    return reference.gradients(lambda x, *gate: reference.rms_norm(x, gain, eps, *gate), [grad], *inputs)


def causal_conv_gradient(
    grad: Tensor, x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences
) -> Tensor:
    return reference.gradients(lambda x: reference.causal_conv(x, taps, num_key_heads, key_dim, sequences), [grad], x)[
        0
    ]
