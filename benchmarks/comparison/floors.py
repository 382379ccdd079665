"""The least time that a work can take on this card. A group's prompt counts once."""

import platform
from dataclasses import dataclass
from itertools import batched

import numpy as np
import psutil
import torch

from benchmarks.comparison.works import Work
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.memory.units import BF16_BYTES, GIB


@dataclass(frozen=True)
class Card:
    name: str
    uuid: str  # it tells two cards of one name apart
    free_gib: float
    bytes_per_second: float | None = None  # of a large copy, counting reads and writes
    flops: float | None = None  # of a large bf16 product in cuBLAS

    @classmethod
    def measure(cls, device: str) -> "Card":
        """Measure the GPU's two ceilings. A CPU has none, and so no floors."""
        if device == "cpu":
            return cls("CPU", platform.node(), psutil.virtual_memory().available / GIB)
        from triton.testing import do_bench

        block = torch.zeros(2, GIB, dtype=torch.uint8, device="cuda")
        matrix = torch.randn(8192, 8192).cuda().bfloat16()
        copy_seconds = do_bench(lambda: block[0].copy_(block[1]), return_mode="min") / 1e3
        product_seconds = do_bench(lambda: matrix @ matrix, return_mode="min") / 1e3
        free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        gpu = torch.cuda.get_device_properties(0)
        return cls(gpu.name, str(gpu.uuid), free / GIB, block.numel() / copy_seconds, 2 * 8192**3 / product_seconds)

    def seconds(self, cost: "Cost") -> float | None:
        if self.bytes_per_second is None or self.flops is None:
            return None
        return cost.num_bytes / self.bytes_per_second + cost.num_operations / self.flops


@dataclass(frozen=True)
class Cost:
    """The bytes of the phases that memory limits, and the floating-point operations of the others."""

    num_bytes: float = 0
    num_operations: float = 0


def rollout_cost(model: Checkpoint, work: Work, packed: bool) -> Cost:
    """Count the prefill's products and the decode steps' traffic.

    A step reads the weights that it uses, the keys and values, and each recurrent state in bf16.
    """
    geometry = model.geometry
    steps = np.arange(max(work.response_lengths))
    lengths = np.array(work.response_lengths)
    group_lengths = np.array([max(group) for group in batched(work.response_lengths, work.group_size)])
    num_running = (lengths[:, None] > steps).sum(0)
    num_running_groups = (group_lengths[:, None] > steps).sum(0)

    step_bytes = np.zeros(len(steps))
    for entry in model.names.trunk.values():
        if geometry.experts and entry.is_experts:
            used_share = 1 - (1 - geometry.experts.top_k / geometry.experts.count) ** num_running
            step_bytes += used_share * model.num_bytes([entry], packed=model.format is not None)
        elif geometry.tied or not entry.key.startswith("embedding"):
            step_bytes += model.num_bytes([entry], packed)
    if delta := geometry.delta:
        num_delta_layers = geometry.num_layers - geometry.num_attention_layers
        step_bytes += num_running * num_delta_layers * BF16_BYTES * delta.value_width * delta.key_dim
    token_bytes = geometry.num_attention_layers * 2 * BF16_BYTES * geometry.heads.num_groups * geometry.heads.dim
    step_bytes += token_bytes * (num_running_groups * work.prompt_length + num_running * steps)

    prompt = model.token_operations() * work.prompt_length + _pair_operations(model) * work.prompt_length**2 / 2
    return Cost(float(step_bytes.sum()), work.num_prompts * prompt)


def train_cost(model: Checkpoint, work: Work) -> Cost:
    """Count each frozen product once forward and once backward, and attention's twice backward."""
    geometry = model.geometry
    num_response_tokens = sum(work.response_lengths)
    num_tokens = work.num_prompts * work.prompt_length + num_response_tokens
    num_pairs = work.num_prompts * work.prompt_length**2 / 2
    num_pairs += sum(length * (work.prompt_length + length / 2) for length in work.response_lengths)
    head = 2 * geometry.vocab_size * geometry.hidden_size * num_response_tokens
    frozen = model.token_operations() * num_tokens + head
    return Cost(num_operations=2 * frozen + 3 * _pair_operations(model) * num_pairs)


def step_cost(model: Checkpoint, work: Work, packed: bool) -> Cost:
    rollout = rollout_cost(model, work, packed)
    return Cost(rollout.num_bytes, rollout.num_operations + train_cost(model, work).num_operations)


def _pair_operations(model: Checkpoint) -> float:
    """The forward operations of attention for one query and one key."""
    geometry = model.geometry
    return 4 * geometry.num_attention_layers * geometry.heads.num_query_heads * geometry.heads.dim
