"""How many layers to compute again in the backward pass. The answer changes time and memory, never a bit."""

from dataclasses import dataclass

import torch

from lockstep.rl.kernels.ops import LOGITS_CHUNK
from lockstep.rl.memory import SPARE_FRACTION
from lockstep.rl.model.geometry import Geometry

FRAGMENTATION = 1.1
WORKING_LAYERS = 3  # the backward pass of one layer, counted in layers' activations


def layer_bytes(g: Geometry) -> int:
    """What the larger kind of layer keeps of one token for the backward pass."""
    queries, keys = (g.heads.num_groups * n * g.heads.dim for n in (g.heads.per_group, 1))
    mixer = (6 if g.heads.gated else 3) * queries + 4 * keys
    if d := g.delta:
        mixer = max(mixer, 2 * d.conv_channels + 3 * d.value_width)
    mlp = 3 * g.mlp_size
    if e := g.experts:
        mlp += g.hidden_size + e.top_k * (3 * e.size + g.hidden_size)
    return 2 * (4 * g.hidden_size + mixer + mlp)


def activation_bytes(g: Geometry, num_tokens: int, num_recomputed: int, in_flight: int = 1) -> float:
    """At the peak, with `in_flight` micro-batches between their passes. A recomputed layer keeps only its input."""
    layers = FRAGMENTATION * layer_bytes(g) * (in_flight * (g.num_layers - num_recomputed) + WORKING_LAYERS)
    inputs = in_flight * g.num_layers * 2 * g.hidden_size
    logits = 6 * min(num_tokens, LOGITS_CHUNK) * g.vocab_size
    return num_tokens * (layers + inputs) + logits


def mtp_bytes(g: Geometry, num_tokens: int, depth: int) -> float:
    """What the MTP head keeps while it learns: a layer and its joined inputs for each depth. It never recomputes."""
    return FRAGMENTATION * num_tokens * depth * (layer_bytes(g) + 2 * 5 * g.hidden_size)


def layers_to_recompute(g: Geometry, num_tokens: int, room: float, in_flight: int = 1) -> int:
    """The fewest with which the micro-batches fit in `room` bytes."""
    return next((n for n in range(g.num_layers) if activation_bytes(g, num_tokens, n, in_flight) <= room), g.num_layers)


@dataclass
class MemoryBudget:
    """What a device has left for activations. A lost sampler's memory is kept free for its replacement."""

    device: torch.device
    others: int = 0  # the most bytes that were ever held outside this process's allocator

    def measure(self) -> float:
        """In bytes. Zero on a CPU: a container's limit may lie far below what the machine calls free."""
        if self.device.type == "cpu":
            return 0
        free, total = torch.cuda.mem_get_info(self.device)
        self.others = max(self.others, total - free - torch.cuda.memory_reserved(self.device))
        return (1 - SPARE_FRACTION) * total - self.others - torch.cuda.memory_allocated(self.device)
