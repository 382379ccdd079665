"""The least time that the work can take on this card."""

import math
from dataclasses import dataclass

import torch

from benchmarks.comparison.workload import NEW_TOKENS, PROMPT_TOKENS, REQUESTS
from lockstep.rl.formats.checkpoint import Checkpoint


@dataclass(frozen=True)
class Card:
    name: str
    free_gib: float
    bytes_per_second: float  # of a large copy, counting reads and writes
    flops: float  # of a large bf16 product in cuBLAS

    @classmethod
    def measure(cls) -> "Card":
        from triton.testing import do_bench

        block = torch.zeros(2, 2**30, dtype=torch.uint8, device="cuda")
        matrix = torch.randn(8192, 8192).cuda().bfloat16()
        copy, product = (
            do_bench(work, return_mode="min") / 1e3
            for work in (lambda: block[0].copy_(block[1]), lambda: matrix @ matrix)
        )
        free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        return cls(torch.cuda.get_device_name(), free / 2**30, block.numel() / copy, 2 * 8192**3 / product)

    def rollout_seconds(self, model: Checkpoint, packed: bool, count: int, new_tokens: int = NEW_TOKENS) -> float:
        """Every step reads the weights that it uses and the keys and values, and rewrites each recurrent state."""
        g = model.geometry
        total = 0.0
        for entry in model.names.trunk.values():
            share = 1 - (1 - g.experts.top_k / g.experts.count) ** count if g.experts and entry.is_experts else 1
            if g.tied or not entry.key.startswith("embedding"):
                total += share * model.num_bytes([entry], packed)
        if d := g.delta:
            total += count * (g.num_layers - g.num_attention_layers) * 2 * 4 * d.value_width * d.key_dim
        total += (
            count * (PROMPT_TOKENS + new_tokens / 2) * g.num_attention_layers * 4 * g.heads.num_groups * g.heads.dim
        )
        return new_tokens * total / self.bytes_per_second

    def train_seconds(
        self, model: Checkpoint, count: int = REQUESTS, length: int = PROMPT_TOKENS + NEW_TOKENS
    ) -> float:
        """Of a dense model: each frozen product once forward and once backward, and attention's two and four."""
        g = model.geometry
        weights = sum(map(math.prod, model.names.projections().values())) * length
        head = g.vocab_size * g.hidden_size * (length - PROMPT_TOKENS)
        scores = g.num_attention_layers * g.heads.num_groups * g.heads.per_group * g.heads.dim * length**2 / 2
        return count * 2 * (2 * weights + 2 * head + 6 * scores) / self.flops
