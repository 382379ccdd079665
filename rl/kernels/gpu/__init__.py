"""The Triton back end.

Where `tl.sum` is used its order follows the compiled layout, so the trainer and the sampler launch the same binary:
those kernels' shapes and warps depend on the model alone. Only products and attention choose tiles by the batch, and
they sum with `tl.dot`, whose order no tile changes.
"""

from rl.kernels.gpu.backward import differentiable_attention, differentiable_delta_rule, mm
from rl.kernels.gpu.delta import causal_conv, delta_gates, delta_rule
from rl.kernels.gpu.experts import combine, grouped_matmul, grouped_mm, grouped_outer, route
from rl.kernels.gpu.gradients import causal_conv_gradient, rms_norm_gradients, swiglu_gradient
from rl.kernels.gpu.heads import attention, split_heads
from rl.kernels.gpu.products import expand, matmul
from rl.kernels.gpu.rowwise import rms_norm, sigmoid_gate, swiglu
from rl.kernels.gpu.sampling import draw, token_logprobs

__all__ = [
    "attention",
    "causal_conv",
    "causal_conv_gradient",
    "combine",
    "delta_gates",
    "delta_rule",
    "differentiable_attention",
    "differentiable_delta_rule",
    "draw",
    "expand",
    "grouped_matmul",
    "grouped_mm",
    "grouped_outer",
    "matmul",
    "mm",
    "rms_norm",
    "rms_norm_gradients",
    "route",
    "sigmoid_gate",
    "split_heads",
    "swiglu",
    "swiglu_gradient",
    "token_logprobs",
]
