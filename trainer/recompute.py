"""How many layers to compute again in the backward pass. The answer changes time and memory, never a bit."""

from dataclasses import dataclass

import torch

from lockstep.rl.kernels.ops import LOGITS_CHUNK
from lockstep.rl.memory import SPARE_FRACTION
from lockstep.rl.model.geometry import Geometry

BF16_BYTES = 2
LOGIT_BYTES = 6  # an fp32 logit and its bf16 gradient
FRAGMENTATION = 1.1
WORKING_LAYERS = 3  # the backward pass of one layer, counted in layers' activations


def layer_bytes(geometry: Geometry) -> int:
    """The bytes that the larger kind of layer keeps of one token for the backward pass."""
    heads = geometry.heads
    query_width = heads.num_query_heads * heads.dim
    key_width = heads.num_groups * heads.dim
    mixer_values = (6 if heads.gated else 3) * query_width + 4 * key_width
    if geometry.delta:
        delta_values = 2 * geometry.delta.conv_channels + 3 * geometry.delta.value_width
        mixer_values = max(mixer_values, delta_values)
    mlp_values = 3 * geometry.mlp_size
    if geometry.experts:
        values_per_expert = 3 * geometry.experts.size + geometry.hidden_size
        mlp_values += geometry.hidden_size + geometry.experts.top_k * values_per_expert
    return BF16_BYTES * (4 * geometry.hidden_size + mixer_values + mlp_values)


def activation_bytes(geometry: Geometry, num_tokens: int, num_recomputed: int, in_flight: int = 1) -> float:
    """The peak bytes of activations, with `in_flight` micro-batches between their forward and backward passes.

    A recomputed layer keeps only its input.
    """
    num_kept_layers = in_flight * (geometry.num_layers - num_recomputed) + WORKING_LAYERS
    kept_bytes_per_token = FRAGMENTATION * layer_bytes(geometry) * num_kept_layers
    input_bytes_per_token = in_flight * geometry.num_layers * BF16_BYTES * geometry.hidden_size
    logits_bytes = LOGIT_BYTES * min(num_tokens, LOGITS_CHUNK) * geometry.vocab_size
    return num_tokens * (kept_bytes_per_token + input_bytes_per_token) + logits_bytes


def mtp_bytes(geometry: Geometry, num_tokens: int, depth: int) -> float:
    """The bytes that training the MTP head keeps: a layer and its joined inputs for each depth, never recomputed."""
    joined_input_bytes = BF16_BYTES * 5 * geometry.hidden_size
    return FRAGMENTATION * num_tokens * depth * (layer_bytes(geometry) + joined_input_bytes)


def layers_to_recompute(geometry: Geometry, num_tokens: int, budget: float, in_flight: int = 1) -> int:
    """The fewest layers to recompute for the activations to fit in `budget` bytes, or all layers if they never do."""
    for num_recomputed in range(geometry.num_layers):
        if activation_bytes(geometry, num_tokens, num_recomputed, in_flight) <= budget:
            return num_recomputed
    return geometry.num_layers


@dataclass
class MemoryBudget:
    """The memory that a device has left for activations. A lost sampler's memory is kept free for its replacement."""

    device: torch.device
    peak_external_bytes: int = 0  # the most that was ever held outside this process's allocator

    def measure(self) -> float:
        """Measure the budget in bytes. It is 0 on a CPU: a container's limit may lie far below the free memory."""
        if self.device.type == "cpu":
            return 0
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        external_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved(self.device)
        self.peak_external_bytes = max(self.peak_external_bytes, external_bytes)
        usable_bytes = (1 - SPARE_FRACTION) * total_bytes
        return usable_bytes - self.peak_external_bytes - torch.cuda.memory_allocated(self.device)
