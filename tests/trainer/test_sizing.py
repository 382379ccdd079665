import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lockstep.rl.formats.weights import Weights
from lockstep.rl.kernels.chunked_delta import redo_delta_rule
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.memory.plans import DeviceInfo, TrainerPlan
from lockstep.rl.memory.units import BF16_BYTES
from lockstep.rl.model.activations import delta_backward_values, layer_bytes
from lockstep.rl.model.decoder import Layer
from lockstep.rl.model.geometry import DeltaHeads, read_geometry
from lockstep.rl.model.projection import projections
from lockstep.trainer.sizing import Savings, TrainerSizing
from tests.models import EVERYTHING, model_spec

ROWS = 50


def saved_bytes(weights, index):
    layer = Layer(weights, f"decoder.layers.{index}", weights.geometry.is_attention(index))
    storages = {}
    for projection in projections(layer):
        projection.add_masters()

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    x = torch.ones(ROWS, weights.geometry.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        layer(x, None, Sequences.whole([ROWS], x.device), None)
    return sum(storages.values())


@pytest.mark.parametrize("config", ["text", "llama", "moe", "real-heads"])
def test_the_estimate_is_what_autograd_keeps(models, config):
    targets = EVERYTHING if config == "moe" else ("all-linear",)
    weights = Weights(model_spec(models(config), targets), torch.device("cpu"))
    kept = max(saved_bytes(weights, index) for index in range(weights.geometry.num_layers))
    assert ROWS * layer_bytes(weights.geometry) == pytest.approx(kept, rel=0.05)  # the adapter's ranks are not counted


class PeakBytes(TorchDispatchMode):
    """The most bytes that the results of torch's ops have held together."""

    def __init__(self):
        super().__init__()
        self.alive = {}
        self.peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        known = {*self.alive, *map(id, storages_in(args))}
        for storage in storages_in(result):
            if id(storage) not in known:
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def storages_in(values):
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


@pytest.mark.parametrize(("dim", "device_info"), [(128, DeviceInfo(has_fla=False)), (64, DeviceInfo())])
def test_the_estimate_covers_the_delta_rules_torch_form_on_short_samples(dim, device_info):
    lengths = [170] * 6
    delta = DeltaHeads(num_key_heads=1, num_value_heads=2, key_dim=dim, value_dim=dim, conv_width=4)
    num_rows = sum(lengths)
    qkv = torch.zeros(num_rows, delta.conv_channels, dtype=torch.bfloat16)
    grad = qkv.new_zeros(num_rows, delta.value_width)
    gates = torch.zeros(num_rows, delta.num_value_heads)
    sequences = Sequences.whole(lengths, qkv.device)
    with PeakBytes() as held:
        redo_delta_rule(qkv, gates, gates, delta.num_key_heads, dim, sequences).backward(grad, None)
    assert held.peak <= num_rows * BF16_BYTES * delta_backward_values(delta, device_info) <= 1.15 * held.peak


@given(num_tokens=st.integers(1, 50000), room=st.integers(0, 2**31))
def test_the_layers_that_are_kept_fit_and_more_room_keeps_no_fewer(models, num_tokens, room):
    geometry = read_geometry(models("text"))
    sizing = TrainerSizing(geometry, recompute=None)
    savings = sizing.savings(num_tokens, room)
    assert (geometry.num_layers - savings.num_recomputed) * num_tokens * layer_bytes(geometry) <= room
    assert Savings(0) == sizing.savings(num_tokens, 2**40) <= sizing.savings(num_tokens, 2 * room) <= savings


@pytest.mark.parametrize("recompute", [None, True, False])
def test_shrinking_changes_the_micro_batch_last_and_ends_at_the_longest_sample(models, recompute):
    sizing = TrainerSizing(read_geometry(models("text")), recompute)
    plan = TrainerPlan(tokens_per_batch=8000)
    tried = []
    while plan:
        tried.append((plan.tokens_per_batch, sizing.savings(plan.tokens_per_batch, plan.room)))
        plan = sizing.shrunk(plan, plan.tokens_per_batch, longest=2000, has_backward=True)
    assert len(set(tried)) == len(tried) and tried[0] == (8000, sizing.choices[0])
    assert sorted({num_tokens for num_tokens, _ in tried}) == [2000, 4000, 8000]
    assert all((num_tokens, sizing.choices[-1]) in tried for num_tokens in (8000, 4000, 2000))
    assert sizing.shrunk(TrainerPlan(8000), 8000, longest=2000, has_backward=False).tokens_per_batch == 4000


@given(longest=st.integers(1, 50000), room=st.integers(2**24, 2**31))
def test_a_tree_may_exceed_the_longest_sample_as_far_as_it_fits_without_more_offloading(models, longest, room):
    sizing = TrainerSizing(read_geometry(models("text")), recompute=None, shares_prefixes=True)
    num_tokens = sizing.tokens_per_tree(longest, room)
    savings = sizing.savings(num_tokens, room)
    assert longest <= num_tokens <= sizing.tokens_per_tree(longest) == 2 * longest
    assert num_tokens == longest or sizing.num_bytes(num_tokens, savings) <= room
    assert savings.offloads == sizing.savings(longest, room).offloads
