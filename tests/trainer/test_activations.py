import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.formats.weights import Weights
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model.decoder import Layer
from lockstep.rl.model.geometry import read_geometry
from lockstep.rl.model.projection import projections
from lockstep.trainer.recompute import MemoryBudget, layer_bytes, layers_to_recompute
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


@given(num_tokens=st.integers(1, 50000), room=st.integers(0, 2**31))
def test_the_layers_that_are_kept_fit_and_more_room_keeps_no_fewer(models, num_tokens, room):
    g = read_geometry(models("text"))
    count = layers_to_recompute(g, num_tokens, room)
    assert (g.num_layers - count) * num_tokens * layer_bytes(g) <= room
    assert 0 == layers_to_recompute(g, num_tokens, 2**40) <= layers_to_recompute(g, num_tokens, 2 * room) <= count


def test_the_memory_of_a_lost_sampler_is_not_taken(monkeypatch):
    room = MemoryBudget(torch.device("cuda"))
    free = iter([500, 900, 400])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (next(free), 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 100)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 80)
    assert [round(room.measure()) for _ in range(3)] == [450, 450, 350]
