"""The blocks of Qwen3.5 and Llama. Every rounding step between the embedding and the logits is here or in a kernel.

Activations are [rows, hidden] in bf16. `key` is a module's place in Megatron's tree, and attributes have Megatron's
names. `pools` is the sampler's cache for the layer; the trainer has none. A block has one rank's share of the heads,
channels or experts.
"""

from functools import partial

import torch
from torch import Tensor, nn

from lockstep.rl.kernels import ops
from lockstep.rl.kernels.backend import for_device
from lockstep.rl.kernels.records import Rotation, Routes, Sequences
from lockstep.rl.model.weight_source import WeightSource

type Pools = tuple[Tensor, Tensor]


def _gain(weights: WeightSource, key: str) -> Tensor:
    """Qwen3.5 scales by 1 + w. The sum stays in fp32: bf16 would round a small w away."""
    return weights.tensor(f"{key}.weight") + weights.geometry.family.hybrid


def add_residual(update: Tensor, residual: Tensor) -> Tensor:
    return residual + update


class Norm(nn.Module):
    def __init__(self, weights: WeightSource, key: str) -> None:
        super().__init__()
        self.gain = _gain(weights, key)
        self.eps = weights.geometry.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.gain, self.eps)

    def of_sum(self, x: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        """What `add_residual` gives, if there is an update, and the norm of that."""
        return (x, self(x)) if update is None else ops.add_and_norm(x, update, self.gain, self.eps)


class Mlp(nn.Module):
    def __init__(self, weights: WeightSource, key: str) -> None:
        super().__init__()
        self.ranks = weights.ranks
        self.linear_fc1 = weights.projection(f"{key}.linear_fc1")
        self.linear_fc2 = weights.projection(f"{key}.linear_fc2")

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_fc2(ops.swiglu(self.linear_fc1(self.ranks.all_rows(x))))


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
        return self.linear_fc2(ops.swiglu(self.linear_fc1(x, routes)), routes)


class MixtureOfExperts(nn.Module):
    def __init__(self, weights: WeightSource, key: str) -> None:
        super().__init__()
        assert weights.geometry.experts is not None
        self.top_k = weights.geometry.experts.top_k
        self.ranks = weights.ranks
        self.router = weights.tensor(f"{key}.router.weight", torch.bfloat16)
        self.shared_experts = SharedExpert(weights, f"{key}.shared_experts")
        self.experts = RoutedExperts(weights, f"{key}.experts")

    def forward(self, x: Tensor) -> Tensor:
        choices, shares = ops.route(x, self.router, self.top_k)
        routed = self.ranks.route(x, choices, len(self.router), self.experts)
        return ops.combine(routed, shares, self.shared_experts(x), self.shared_experts.gate(x))


class Attention(nn.Module):
    def __init__(self, weights: WeightSource, key: str) -> None:
        super().__init__()
        g = weights.local_geometry
        self.ranks = weights.ranks
        query_gain, key_gain = (_gain(weights, f"{key}.{x}_layernorm") if g.family.hybrid else None for x in "qk")
        frequencies = torch.tensor(g.rope_frequencies, dtype=torch.float32, device=weights.device)
        self.heads = g.heads
        self.rotation = Rotation(frequencies, query_gain, key_gain, g.norm_eps)
        self.linear_qkv = weights.projection(f"{key}.linear_qkv")
        self.linear_proj = weights.projection(f"{key}.linear_proj")

    def forward(self, x: Tensor, sequences: Sequences, pools: Pools | None = None) -> Tensor:
        qkv = self.linear_qkv(self.ranks.all_rows(x))
        return self.linear_proj(ops.attention(qkv, self.heads, self.rotation, sequences, pools))

    def remember(self, x: Tensor, sequences: Sequences, pools: Pools) -> None:
        """Only store the rows' keys and values."""
        for_device(x.device).split_heads(self.linear_qkv(x), self.heads, self.rotation, sequences, *pools)


class GatedDeltaNet(nn.Module):
    def __init__(self, weights: WeightSource, key: str) -> None:
        super().__init__()
        assert weights.local_geometry.delta is not None
        self.heads = weights.local_geometry.delta
        self.eps = weights.geometry.norm_eps
        self.ranks = weights.ranks
        self.in_proj = weights.projection(f"{key}.in_proj")
        self.taps = weights.tensor(f"{key}.conv1d.weight")[:, 0]
        self.a_log = weights.tensor(f"{key}.A_log")
        self.dt_bias = weights.tensor(f"{key}.dt_bias")
        self.gain = weights.tensor(f"{key}.out_norm.weight")  # the one norm that scales by w itself
        self.out_proj = weights.projection(f"{key}.out_proj")

    def forward(self, x: Tensor, sequences: Sequences, pools: Pools | None = None) -> Tensor:
        h = self.heads
        fused = self.in_proj(self.ranks.all_rows(x))
        qkv, z, beta_alpha = fused.split([h.conv_channels, h.value_width, 2 * h.num_value_heads], 1)
        mix = partial(self._mix, qkv, beta_alpha, pools)
        if sequences.replays is not None:
            sequences.replays.append(mix)
        return self.out_proj(ops.rms_norm(mix(sequences), self.gain, self.eps, gate=z))

    def _mix(self, qkv: Tensor, beta_alpha: Tensor, pools: Pools | None, sequences: Sequences) -> Tensor:
        h = self.heads
        conv_pool, state_pool = pools or (None, None)
        qkv = ops.causal_conv(qkv, self.taps, h.num_key_heads, h.key_dim, sequences, conv_pool)
        log_decay, beta = ops.delta_gates(beta_alpha, self.a_log, self.dt_bias)
        return ops.delta_rule(qkv, log_decay, beta, h.num_key_heads, h.key_dim, sequences, state_pool)


def join_for_mtp(head: nn.Module, embedded: Tensor, hidden: Tensor) -> Tensor:
    """The MTP layer's input, from a token's embedding and the normed hidden state that it was drawn from."""
    return head.eh_proj(torch.cat([head.enorm(embedded), head.hnorm(hidden)], -1))  # type: ignore[operator]


def mlp_class(weights: WeightSource) -> type[Mlp] | type[MixtureOfExperts]:
    return MixtureOfExperts if weights.geometry.experts else Mlp
