"""The blocks of every family. Every rounding step between the embedding and the logits is here or in a kernel.

Activations are [rows, hidden] in bf16. `key` is a module's path in Megatron's tree, and attributes have Megatron's
names. `pools` is the sampler's cache for the layer; the trainer has none. A block has one rank's shard of the heads,
channels or experts.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.rl.kernels import ops
from lockstep.rl.kernels.backend import for_device
from lockstep.rl.kernels.records import Rotation, Routes, Sequences
from lockstep.rl.model.names import Entry, leaf
from lockstep.rl.model.weight_source import WeightSource

type Pools = tuple[Tensor, Tensor]  # keys and values, or the convolution's history and the recurrent states


def _gain(weights: WeightSource, key: str) -> Tensor:
    """Read a norm's gain. Qwen3.5 scales by 1 + w, which stays in fp32 because bf16 would round a small w away."""
    offset = 1 if weights.geometry.family.zero_centred_norms else 0
    return weights.tensor(f"{key}.weight") + offset


def _fused_bias(weights: WeightSource, projection: Entry) -> Tensor:
    """Read the biases of a projection's modules, in the order of its outputs."""
    return projection.fuse([weights.tensor(f"{projection.key}.bias.{leaf(module)}") for module in projection.parts])


def add_residual(update: Tensor, residual: Tensor) -> Tensor:
    return residual + update


class Norm(nn.Module):
    def __init__(self, weights: WeightSource, key: str) -> None:
        super().__init__()
        self.gain = _gain(weights, key)
        self.eps = weights.geometry.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.gain, self.eps)

    def add_and_norm(self, x: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return `x + update`, with the bits of `add_residual`, and the norm of that sum."""
        if update is None:
            return x, self(x)
        return ops.add_and_norm(x, update, self.gain, self.eps)


class Mlp(nn.Module):
    def __init__(self, weights: WeightSource, key: str) -> None:
        super().__init__()
        self.ranks = weights.ranks
        self.linear_fc1 = weights.projection(f"{key}.linear_fc1")
        self.linear_fc2 = weights.projection(f"{key}.linear_fc2")

    def forward(self, x: Tensor) -> Tensor:
        hidden = ops.swiglu(self.linear_fc1(self.ranks.gather_rows(x)))
        return self.linear_fc2(hidden)


class SharedExpert(Mlp):
    def __init__(self, weights: WeightSource, key: str) -> None:
        super().__init__(weights, key)
        self.gate = weights.projection(f"{key}.gate")


class RoutedExperts(nn.Module):
    def __init__(self, weights: WeightSource, key: str) -> None:
        super().__init__()
        self.linear_fc1 = weights.experts(f"{key}.linear_fc1")
        self.linear_fc2 = weights.experts(f"{key}.linear_fc2")

    def forward(self, x: Tensor, routes: Routes) -> Tensor:
        hidden = ops.swiglu(self.linear_fc1(x, routes))
        return self.linear_fc2(hidden, routes)


class MixtureOfExperts(nn.Module):
    def __init__(self, weights: WeightSource, key: str) -> None:
        super().__init__()
        assert weights.geometry.experts is not None
        self.top_k = weights.geometry.experts.top_k
        self.ranks = weights.ranks
        self.router = weights.tensor(f"{key}.router.weight")
        has_shared_expert = weights.geometry.family.has_shared_expert
        self.shared_experts = SharedExpert(weights, f"{key}.shared_experts") if has_shared_expert else None
        self.experts = RoutedExperts(weights, f"{key}.experts")

    def forward(self, x: Tensor) -> Tensor:
        choices, routing_weights = ops.route(x, self.router, self.top_k)
        routed = self.ranks.route(x, choices, num_experts=len(self.router), run=self.experts)
        if self.shared_experts is None:
            return ops.combine(routed, routing_weights)
        shared = self.shared_experts(x)
        shared_gate = self.shared_experts.gate(x)
        return ops.combine(routed, routing_weights, shared, shared_gate)


class Attention(nn.Module):
    def __init__(self, weights: WeightSource, key: str) -> None:
        super().__init__()
        geometry = weights.local_geometry
        self.ranks = weights.ranks
        self.heads = geometry.heads
        self.linear_qkv = weights.projection(f"{key}.linear_qkv")
        self.rotation = Rotation(
            frequencies=torch.tensor(geometry.rope_frequencies, dtype=torch.float32, device=weights.device),
            query_gain=_gain(weights, f"{key}.q_layernorm") if geometry.family.has_qk_norm else None,
            key_gain=_gain(weights, f"{key}.k_layernorm") if geometry.family.has_qk_norm else None,
            eps=geometry.norm_eps,
            bias=_fused_bias(weights, self.linear_qkv.entry) if geometry.family.has_qkv_bias else None,
            scale=geometry.rope_scale,
            mrope_section=geometry.mrope_section,
        )
        self.linear_proj = weights.projection(f"{key}.linear_proj")

    def forward(self, x: Tensor, sequences: Sequences, pools: Pools | None = None) -> Tensor:
        qkv = self.linear_qkv(self.ranks.gather_rows(x))
        attended = ops.attention(qkv, self.heads, self.rotation, sequences, pools)
        return self.linear_proj(attended)

    def fill_cache(self, x: Tensor, sequences: Sequences, pools: Pools) -> None:
        """Store the rows' keys and values, without attending."""
        keys, values = pools
        qkv = self.linear_qkv(x)
        for_device(x.device).split_heads(qkv, self.heads, self.rotation, sequences, keys, values)


class GatedDeltaNet(nn.Module):
    def __init__(self, weights: WeightSource, key: str) -> None:
        super().__init__()
        assert weights.local_geometry.delta is not None
        self.heads = weights.local_geometry.delta
        self.eps = weights.geometry.norm_eps
        self.ranks = weights.ranks
        self.in_proj = weights.projection(f"{key}.in_proj")
        self.taps = weights.tensor(f"{key}.conv1d.weight")[:, 0].T.contiguous().T  # kernels read it tap by tap
        self.a_log = weights.tensor(f"{key}.A_log")
        self.dt_bias = weights.tensor(f"{key}.dt_bias")
        self.gain = weights.tensor(f"{key}.out_norm.weight")  # the one norm that scales by w itself
        self.out_proj = weights.projection(f"{key}.out_proj")

    def forward(self, x: Tensor, sequences: Sequences, pools: Pools | None = None) -> Tensor:
        heads = self.heads
        fused = self.in_proj(self.ranks.gather_rows(x))
        qkv, gate, beta_alpha = fused.split([heads.conv_channels, heads.value_width, 2 * heads.num_value_heads], 1)
        mix = partial(self._mix, qkv, beta_alpha, pools)
        if sequences.replays is not None:
            sequences.replays.append(mix)
        normed = ops.rms_norm(mix(sequences), self.gain, self.eps, gate=gate)
        return self.out_proj(normed)

    def _mix(self, qkv: Tensor, beta_alpha: Tensor, pools: Pools | None, sequences: Sequences) -> Tensor:
        """Run the convolution and the delta rule, the two steps that carry state from token to token."""
        heads = self.heads
        conv_pool, state_pool = pools or (None, None)
        qkv = ops.causal_conv(qkv, self.taps, heads.num_key_heads, heads.key_dim, sequences, conv_pool)
        log_decay, beta = ops.delta_gates(beta_alpha, self.a_log, self.dt_bias)
        return ops.delta_rule(qkv, log_decay, beta, heads.num_key_heads, heads.key_dim, sequences, state_pool)


def join_for_mtp(head: Any, embedded: Tensor, hidden: Tensor) -> Tensor:
    """Compute the MTP layer's input from a token's embedding and the normed hidden state that it was drawn from."""
    joined = torch.cat([head.enorm(embedded), head.hnorm(hidden)], -1)
    return head.eh_proj(joined)


def mlp_class(weights: WeightSource) -> type[Mlp] | type[MixtureOfExperts]:
    return MixtureOfExperts if weights.geometry.experts else Mlp
