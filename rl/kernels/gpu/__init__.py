"""The Triton back end.

The order of a long `tl.sum` follows the compiled layout, so kernels that have one are launched with shapes and warps
that depend on the model alone. The others sum with `tl.dot` or in pairs, and take their shapes from `tiles`.
"""

from lockstep.rl.kernels.gpu.attention import attention
from lockstep.rl.kernels.gpu.attention_gradients import attention_gradients
from lockstep.rl.kernels.gpu.backward import add_mm, mm, redo_delta_rule
from lockstep.rl.kernels.gpu.convolution import causal_conv, causal_conv_gradient
from lockstep.rl.kernels.gpu.delta import delta_gates, delta_rule
from lockstep.rl.kernels.gpu.experts import grouped_matmul, grouped_mm, grouped_outer
from lockstep.rl.kernels.gpu.gradients import (
    delta_gates_gradient,
    logprob_gradients,
    rms_norm_gradients,
    sigmoid_gate_gradients,
    swiglu_gradient,
)
from lockstep.rl.kernels.gpu.heads import split_heads, split_heads_gradient
from lockstep.rl.kernels.gpu.packed import expand
from lockstep.rl.kernels.gpu.products import matmul, project
from lockstep.rl.kernels.gpu.routing import combine, combine_gradients, route, route_gradient, sort_pairs
from lockstep.rl.kernels.gpu.rowwise import add_and_norm, rms_norm, sigmoid_gate, swiglu
from lockstep.rl.kernels.gpu.sampling import draw, token_logprobs

__all__ = [
    "add_and_norm",
    "add_mm",
    "attention",
    "attention_gradients",
    "causal_conv",
    "causal_conv_gradient",
    "combine",
    "combine_gradients",
    "delta_gates",
    "delta_gates_gradient",
    "delta_rule",
    "draw",
    "expand",
    "grouped_matmul",
    "grouped_mm",
    "grouped_outer",
    "logprob_gradients",
    "matmul",
    "mm",
    "project",
    "redo_delta_rule",
    "rms_norm",
    "rms_norm_gradients",
    "route",
    "route_gradient",
    "sigmoid_gate",
    "sigmoid_gate_gradients",
    "sort_pairs",
    "split_heads",
    "split_heads_gradient",
    "swiglu",
    "swiglu_gradient",
    "token_logprobs",
]
