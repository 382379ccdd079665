"""From a fused row to attention's operands: positions with three axes, biases and YaRN's factor."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding, apply_rotary_pos_emb

from lockstep.rl.kernels import ops, reference
from lockstep.rl.kernels.backend import for_device
from lockstep.rl.kernels.records import Heads, Rotation, Sequences
from lockstep.rl.kernels.tree_layout import lay_out
from lockstep.rl.model.geometry import parse_geometry
from tests.models import CONFIGS, YARN
from tests.rl.kernels.mixers import MIXERS
from tests.rl.kernels.support import noise, relative_error

LENGTHS = [70, 1, 130]


def with_offsets(sequences):
    shape = (len(sequences.positions), 3)
    offsets = torch.randint(-40, 40, shape, generator=torch.Generator().manual_seed(0))
    return replace(sequences, rotary_offsets=offsets.to(sequences.positions.device))


def value_and_gradient(run, x):
    x = x.detach().requires_grad_()
    out = run(x)
    (gradient,) = torch.autograd.grad(out, x, noise(x.device, *out.shape, seed=9).to(out.dtype))
    return out.detach(), gradient


@pytest.mark.parametrize("rope", [{}, {"mrope_section": [20, 9, 3]}, YARN])
def test_each_frequency_follows_the_axis_that_it_has_in_transformers(device, rope):
    config = CONFIGS["real-heads"] | {"rope_parameters": CONFIGS["real-heads"]["rope_parameters"] | rope}
    geometry = parse_geometry(config)
    frequencies = torch.tensor(geometry.rope_frequencies, device=device)
    rotation = Rotation(frequencies, None, None, 0.0, scale=geometry.rope_scale, mrope_section=geometry.mrope_section)
    sequences = with_offsets(Sequences.whole([50], device))
    qkv = noise(device, 50, 3, 256)
    keys = qkv.new_empty(50, 1, 256)
    queries, _ = for_device(device).split_heads(
        qkv.flatten(1), Heads(1, 1, 256, gated=False), rotation, sequences, keys, torch.empty_like(keys)
    )

    positions = (sequences.positions[:, None] + sequences.rotary_offsets).T[:, None].cpu()
    q, k, _ = qkv.cpu().float().transpose(0, 1)[:, None, None]
    cos, sin = Qwen3_5TextRotaryEmbedding(Qwen3_5TextConfig(**config))(q, positions)
    for ours, theirs in zip((queries, keys), apply_rotary_pos_emb(q, k, cos, sin), strict=True):
        torch.testing.assert_close(ours[:, 0].cpu().float(), theirs[0, 0], rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("name", ["qwen-attention", "odd-attention"])
def test_values_and_gradients_with_three_axes_match_fp64(device, name):
    mixer = MIXERS[name]
    sequences = with_offsets(Sequences.whole(LENGTHS, device))
    x = noise(device, sum(LENGTHS), mixer.width)
    found = value_and_gradient(lambda x: mixer(x, sequences), x)
    wanted = value_and_gradient(lambda x: mixer.formula(x, sequences), x.double())
    assert max(map(relative_error, found, wanted)) < 0.015
    assert relative_error(mixer(x, Sequences.whole(LENGTHS, device)), wanted[0]) > 0.1


@pytest.mark.parametrize("name", ["qwen-attention", "odd-attention"])
def test_offsets_of_zero_change_no_bit(device, name):
    """A request of text may share a batch with images on one side and not on the other."""
    mixer = MIXERS[name]
    plain = Sequences.whole([2000, 300], device) if device.type == "cuda" else Sequences.whole(LENGTHS, device)
    zeros = replace(plain, rotary_offsets=plain.positions.new_zeros(len(plain.positions), 3))
    x = noise(device, len(plain.positions), mixer.width)
    found = value_and_gradient(lambda x: mixer(x, zeros), x)
    wanted = value_and_gradient(lambda x: mixer(x, plain), x)
    assert all(map(torch.equal, found, wanted))


def test_a_tree_with_three_axes_has_the_bits_of_its_sequences(device):
    mixer = MIXERS["odd-attention"]
    lengths = [60, 45, 50]
    tree, paths = lay_out(lengths, [0, 30, 20], device)
    tree = with_offsets(tree)
    rows = torch.from_numpy(np.concatenate(paths)).to(device)
    whole = replace(Sequences.whole(lengths, device), rotary_offsets=tree.rotary_offsets[rows])
    x = noise(device, len(tree.positions), mixer.width)
    found, found_gradient = value_and_gradient(lambda x: mixer(x, tree)[rows], x)
    wanted, wanted_gradient = value_and_gradient(lambda x: mixer(x[rows], whole), x)
    assert torch.equal(found, wanted)
    assert relative_error(found_gradient, wanted_gradient) < 0.01


def test_experts_are_combined_without_a_shared_one(device):
    routed = noise(device, 40 * 8, 96, seed=1)
    weights = noise(device, 40, 8, dtype=torch.float32).softmax(1)
    grad = noise(device, 40, 96, seed=4)
    found = [ops.combine(routed, weights), *reference.gradients(ops.combine, [grad], routed, weights)]
    wide = [routed.double(), weights.double()]
    wanted = [reference.combine(*wide), *reference.gradients(reference.combine, [grad.double()], *wide)]
    assert max(map(relative_error, found, wanted)) < 0.003
