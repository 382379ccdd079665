"""How many bytes the layers' activations take for one token, as measured on a GPU. `geometry` is that of one rank."""

import math

from lockstep.rl.kernels.chunked_delta import CHUNK, FLA_HEAD_DIM
from lockstep.rl.memory.plans import DeviceInfo
from lockstep.rl.memory.units import BF16_BYTES
from lockstep.rl.model.geometry import DeltaHeads, Geometry

# The delta rule's torch form needs this much more for several sequences: it pads them, and copies operands.
SEVERAL_SEQUENCES = 1.6
# An upper bound on the passing copies of each (token, expert) pair: its gradients, and what ranks send one another.
PAIR_COPIES = 5.7


def layer_bytes(geometry: Geometry) -> int:
    """What the larger kind of layer keeps for the backward pass."""
    return BF16_BYTES * (4 * geometry.hidden_size + _mixer_values(geometry) + _mlp_values(geometry))


def backward_bytes(geometry: Geometry, device: DeviceInfo) -> int:
    """What a layer's backward pass needs beyond that. The MLP's activations are freed before the mixer's turn."""
    mlp_values = 2.0 * geometry.mlp_size
    if geometry.experts:
        mlp_values += PAIR_COPIES * geometry.experts.top_k * geometry.hidden_size
    mixer_values: float = _attention_backward_values(geometry, device)
    if geometry.delta:
        mixer_values = max(mixer_values, delta_backward_values(geometry.delta, device))
    return int(BF16_BYTES * (3 * geometry.hidden_size + max(mlp_values, mixer_values - _mlp_values(geometry))))


def forward_bytes(geometry: Geometry) -> int:
    """The most that a pass without gradients holds at a time."""
    return BF16_BYTES * (4 * geometry.hidden_size + max(_mixer_values(geometry), _mlp_values(geometry)))


def expansion_bytes(geometry: Geometry) -> int:
    """The largest projection in bf16, for any number of tokens. A packed one is expanded for a large batch."""
    heads = geometry.heads
    num_rows = max(2 * geometry.mlp_size, heads.num_groups * sum(heads.sections) * heads.dim)
    if geometry.delta:
        num_rows = max(num_rows, geometry.delta.conv_channels + geometry.delta.value_width)
    return BF16_BYTES * num_rows * geometry.hidden_size


def delta_backward_values(delta: DeltaHeads, device: DeviceInfo) -> float:
    """What the delta rule's backward pass holds, in FLA or else in plain torch, counted in bf16 values."""
    if device.has_fla and delta.key_dim == delta.value_dim == FLA_HEAD_DIM:
        return 11 * delta.value_width + 1.5 * delta.conv_channels
    return SEVERAL_SEQUENCES * delta.num_value_heads * (14 * (delta.key_dim + delta.value_dim) + 13 * CHUNK)


def _attention_backward_values(geometry: Geometry, device: DeviceInfo) -> int:
    """FlashAttention's are counted from its allocations for one sequence, and have not been measured."""
    heads = geometry.heads
    query_width = heads.num_query_heads * heads.dim
    if not device.flash_processors:
        return 2 * query_width
    # To repeat its bits, it sums the queries' gradient in fp32 copies, enough to give every processor a head of one.
    num_copies = math.ceil(device.flash_processors / heads.num_query_heads)
    return (5 + 2 * num_copies) * query_width


def _mixer_values(geometry: Geometry) -> int:
    heads = geometry.heads
    query_width = heads.num_query_heads * heads.dim
    key_width = heads.num_groups * heads.dim
    attention_values = (6 if heads.gated else 3) * query_width + 4 * key_width
    if geometry.delta is None:
        return attention_values
    return max(attention_values, 2 * geometry.delta.conv_channels + 3 * geometry.delta.value_width)


def _mlp_values(geometry: Geometry) -> int:
    num_values = 3 * geometry.mlp_size
    if geometry.experts:
        values_per_expert = 3 * geometry.experts.size + geometry.hidden_size
        num_values += geometry.hidden_size + geometry.experts.top_k * values_per_expert
    return num_values
