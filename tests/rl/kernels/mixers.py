"""Attention and Gated DeltaNet without their projections, each with its formula."""

from dataclasses import dataclass

import torch

from lockstep.rl.kernels import ops, reference
from lockstep.rl.kernels.records import Heads, Rotation
from tests.rl.kernels.support import noise

SLOTS = 8


@dataclass
class Attention:
    heads: Heads
    rotated: int
    has_norms: bool = True
    has_bias: bool = False
    scale: float = 1.0

    @property
    def width(self):
        return self.heads.num_groups * sum(self.heads.sections) * self.heads.dim

    def rotation(self, device):
        gains = [1 + noise(device, self.heads.dim, seed=s, dtype=torch.float32) / 4 for s in (1, 2)]
        frequencies = 1e4 ** -torch.linspace(0, 1, self.rotated // 2, device=device)
        bias = noise(device, self.width, seed=3, dtype=torch.float32) / 2 if self.has_bias else None
        third = len(frequencies) // 3
        section = (len(frequencies) - 2 * third + 1, third, third - 1)
        return Rotation(frequencies, *(gains if self.has_norms else (None, None)), 1e-6, bias, self.scale, section)

    def pools(self, device):
        shape = (1024, self.heads.num_groups, self.heads.dim)
        return tuple(torch.full(shape, torch.nan, dtype=torch.bfloat16, device=device) for _ in range(2))

    def __call__(self, x, sequences, pools=None):
        return ops.attention(x, self.heads, self.rotation(x.device), sequences, pools)

    def formula(self, x, sequences):
        q, gates, k, v = reference.split_heads(x, self.heads, self.rotation(x.device), sequences)
        mixed = reference.attention(q, k, v, sequences).flatten(1)
        return reference.sigmoid_gate(mixed, gates.flatten(1)) if self.heads.gated else mixed


@dataclass
class DeltaNet:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def channels(self):
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def width(self):
        return self.channels + 2 * self.value_heads

    def weights(self, device):
        a_log, dt_bias = (noise(device, self.value_heads, seed=s, dtype=torch.float32) - 1.5 for s in (2, 3))
        return noise(device, self.channels, 4, seed=1, dtype=torch.float32), a_log, dt_bias

    def pools(self, device):
        conv = torch.zeros(SLOTS, self.channels, 3, dtype=torch.bfloat16, device=device)
        return conv, torch.zeros(SLOTS, self.value_heads, self.value_dim, self.key_dim, device=device)

    def __call__(self, x, sequences, pools=(None, None)):
        taps, a_log, dt_bias = self.weights(x.device)
        qkv = ops.causal_conv(x[:, : self.channels], taps, self.key_heads, self.key_dim, sequences, pools[0])
        gates = ops.delta_gates(x[:, self.channels :], a_log, dt_bias)
        return ops.delta_rule(qkv, *gates, self.key_heads, self.key_dim, sequences, pools[1])

    def formula(self, x, sequences):
        taps, a_log, dt_bias = self.weights(x.device)
        qkv = reference.causal_conv(x[:, : self.channels], taps, self.key_heads, self.key_dim, sequences)
        q, k, v = qkv.tensor_split([self.key_heads * self.key_dim, 2 * self.key_heads * self.key_dim], 1)
        q, k, v = (
            t.unflatten(1, (n, -1)) for t, n in [(q, self.key_heads), (k, self.key_heads), (v, self.value_heads)]
        )
        gates = reference.delta_gates(x[:, self.channels :], a_log, dt_bias)
        return reference.delta_rule(q, k, v, *gates, sequences).flatten(1)


MIXERS = {
    "qwen-attention": Attention(Heads(2, 4, 256, gated=True), rotated=64),
    "llama-attention": Attention(Heads(3, 3, 64, gated=False), rotated=64, has_norms=False),
    "qwen2-attention": Attention(Heads(2, 7, 64, gated=False), rotated=64, has_norms=False, has_bias=True),
    "qwen3-attention": Attention(Heads(1, 5, 128, gated=False), rotated=128, scale=1.14),
    "odd-attention": Attention(Heads(1, 2, 24, gated=True), rotated=12, has_bias=True, scale=1.14),
    "qwen-delta": DeltaNet(2, 4, 128, 128),
    "odd-delta": DeltaNet(2, 6, 16, 24),
}


def assert_gradients_repeat(mixer, sequences):
    x = noise(sequences.positions.device, len(sequences.positions), mixer.width).requires_grad_()
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (torch.autograd.grad(mixer(x, sequences).float().square().sum(), x)[0] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second)
