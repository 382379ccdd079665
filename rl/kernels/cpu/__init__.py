"""The CPU back end: Numba loops that sum in index order, so no BLAS, vector width or thread count changes a bit."""

from lockstep.rl.kernels.chunked_delta import redo_delta_rule
from lockstep.rl.kernels.cpu.delta import causal_conv, delta_gates, delta_rule
from lockstep.rl.kernels.cpu.experts import grouped_matmul, grouped_mm, grouped_outer
from lockstep.rl.kernels.cpu.gradients import (
    attention_gradients,
    causal_conv_gradient,
    combine_gradients,
    delta_gates_gradient,
    logprob_gradients,
    rms_norm_gradients,
    route_gradient,
    sigmoid_gate_gradients,
    split_heads_gradient,
    swiglu_gradient,
)
from lockstep.rl.kernels.cpu.heads import attention, split_heads
from lockstep.rl.kernels.cpu.products import add_mm, matmul, mm, project
from lockstep.rl.kernels.cpu.routing import combine, route, sort_pairs
from lockstep.rl.kernels.cpu.rowwise import add_and_norm, rms_norm, sigmoid_gate, swiglu
from lockstep.rl.kernels.cpu.sampling import draw, token_logprobs
from lockstep.rl.kernels.reference import expand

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
