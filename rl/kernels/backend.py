"""The contract of a kernel back end.

In every function a row's result depends on that row and on the earlier rows of its sequence alone. Inputs and
outputs are bf16 unless said otherwise, arithmetic is fp32, and a result is rounded once. The two back ends sum in
different orders, so each equals itself, not the other. `reference` has the formulas.

On a GPU no function waits for the device or sizes a tensor by another's contents: all can be captured in a graph.
Head counts and widths come from the arguments, so a tensor-parallel rank passes its own shard.
"""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

from lockstep.rl.kernels.records import DeltaPass, Heads, Rotation, Routes, Sequences
from lockstep.rl.kernels.weights import LowRank, Packed, Weight


class Backend(Protocol):
    def matmul(
        self, x: Tensor, weight: Weight, out: Tensor, low_rank: LowRank | None = None, scale: Tensor | None = None
    ) -> None:
        """`out = (x @ weight.T + h @ b.T) * scale`, for `low_rank = (h, b)` and one fp32 `scale` per output.

        `out` may be some columns of a wider tensor. If it is fp32 the sum is not rounded, which is what logits and
        the parts of a sum split over ranks need. An output's bits do not depend on the other rows of `weight`, nor
        on whether it is packed, so weights may be fused, sharded by output or grouped by expert freely.
        """

    def project(
        self, x: Tensor, blocks: Sequence[Weight], a: Tensor, scale: Tensor, b: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute `h = x @ a.T * scale` and then `matmul` with `low_rank = (h, b)`. Return the output and `h`.

        `blocks` are consecutive runs of the weight's rows.
        """

    def grouped_matmul(
        self,
        x: Tensor,
        weight: Weight,
        out: Tensor,
        routes: Routes,
        low_rank: LowRank | None = None,
        scale: Tensor | None = None,
    ) -> None:
        """`matmul` of each pair with its own expert, to the same bits.

        `weight` and `b` hold the experts' rows one expert after the other. `out` and `h` have a row per pair, and `x`
        a row per pair or one that all of a token's pairs share. Rows of pairs that `routes` leaves out hold anything.
        """

    def route(self, logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
        """The best experts for fp32 logits, best first and the lower id first on a tie, and their fp32 softmax."""

    def sort_pairs(self, choices: Tensor, num_experts: int) -> Routes:
        """Sort the pairs by the expert that each has chosen. An expert's pairs keep their order."""

    def combine(
        self, routed: Tensor, weights: Tensor, shared: Tensor | None = None, shared_gate: Tensor | None = None
    ) -> Tensor:
        """A row's weighted pairs, added in the order of `route`, and then any `sigmoid(shared_gate) * shared`."""

    def expand(self, weight: Packed) -> Tensor:
        """The bf16 values that `matmul` uses."""

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float, gate: Tensor | None = None) -> Tensor:
        """Normalize each run of `len(gain)` channels; multiply by `silu(gate)` if there is one."""

    def add_and_norm(self, x: Tensor, update: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """`x + update`, correctly rounded as torch's is, and the `rms_norm` of that, to the same bits."""

    def swiglu(self, gate_up: Tensor) -> Tensor:
        """`silu(gate) * up`, for the two halves of each row."""

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """`x * sigmoid(gate)`."""

    def split_heads(
        self, qkv: Tensor, heads: Heads, rotation: Rotation, sequences: Sequences, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Store each row's key and value in [slots, groups, dim] pools; return its queries and their gates."""

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, sequences: Sequences) -> Tensor:
        """Causal softmax attention of [rows, heads, dim] queries over the pools that `split_heads` has filled."""

    def causal_conv(
        self, x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences, pool: Tensor
    ) -> Tensor:
        """Convolve, apply silu and give query and key heads unit length.

        `pool` is [slots, channels, taps - 1]. What a slot holds is the back end's own matter, but zeros are the start.
        """

    def delta_gates(self, beta_alpha: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
        """Each value head's log decay and write strength, in fp32."""

    def delta_rule(
        self, qkv: Tensor, log_decay: Tensor, beta: Tensor, num_key_heads: int, sequences: Sequences, pool: Tensor
    ) -> Tensor:
        """The gated delta rule. On a GPU its products take bf16 operands, the state among them.

        `pool` is [slots, value heads, value dim, key dim] in fp32, with slots that are as opaque as the convolution's.
        A sequence's first position must be the number of tokens that its slot has seen, or 0 if it has none.
        """

    def token_logprobs(self, logits: Tensor, temperatures: Tensor, tokens: Tensor) -> Tensor:
        """`log_softmax(logits / temperature)[token]` for each row, all in fp32."""

    def draw(self, logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
        """One token per row: the largest `logit / temperature + reference.gumbel_noise`, the lowest id on a tie."""

    # The backward pass needs no invariance: these only have to be accurate and to repeat.

    def mm(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        """`a @ b` for bf16 operands, accumulated in fp32."""

    def add_mm(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        """`total += a @ b`."""

    def swiglu_gradient(self, grad: Tensor, gate_up: Tensor) -> Tensor: ...

    def sigmoid_gate_gradients(self, grad: Tensor, x: Tensor, gate: Tensor) -> list[Tensor]: ...

    def delta_gates_gradient(
        self, grads: Sequence[Tensor], beta_alpha: Tensor, a_log: Tensor, dt_bias: Tensor
    ) -> Tensor: ...

    def split_heads_gradient(
        self, grads: Sequence[Tensor], qkv: Tensor, heads: Heads, rotation: Rotation, sequences: Sequences
    ) -> Tensor:
        """The gradient of `qkv`, from those of the queries, the gates, the keys and the values of whole sequences."""

    def logprob_gradients(self, logits: Tensor, temperature: float, tokens: Tensor, logprobs: Tensor) -> Tensor:
        """The gradient of each row's logprob for `logits / temperature`, in bf16. It may overwrite `logits`."""

    def rms_norm_gradients(
        self, grad: Tensor, x: Tensor, gain: Tensor, eps: float, gate: Tensor | None = None
    ) -> list[Tensor]:
        """The gradient of `x`, and that of `gate` if there is one."""

    def causal_conv_gradient(
        self, grad: Tensor, x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences
    ) -> Tensor: ...

    def route_gradient(self, grad: Tensor, x: Tensor, router: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """The gradient of `x` from that of `weights`, if `route` made them and `choices` from `x @ router.T`."""

    def combine_gradients(
        self,
        grad: Tensor,
        routed: Tensor,
        weights: Tensor,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> list[Tensor]: ...

    def grouped_mm(self, grad: Tensor, weight: Weight, routes: Routes) -> Tensor:
        """`grad @ weight` of each pair with its own expert, in bf16."""

    def grouped_outer(self, left: Tensor, right: Tensor, routes: Routes) -> Tensor:
        """`left.T @ right` over each expert's pairs, in fp32. `right` may have one row per token."""

    def attention_gradients(
        self, grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, sequences: Sequences
    ) -> list[Tensor]:
        """The gradients of the queries, keys and values of whole sequences or a tree, if `attention` gave `out`."""

    def redo_delta_rule(
        self,
        qkv: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        num_key_heads: int,
        key_dim: int,
        sequences: Sequences,
        initial_states: Tensor | None = None,
        returns_states: bool = False,
    ) -> DeltaPass:
        """Prepare the backward pass of `delta_rule`, from a state for each sequence or from zeros."""


BACKENDS = {"cpu": "cpu", "cuda": "gpu"}


@cache
def for_device(device: torch.device) -> Backend:
    return cast(Backend, import_module(f"lockstep.rl.kernels.{BACKENDS[device.type]}"))
