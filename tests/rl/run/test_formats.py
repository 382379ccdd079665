"""A folder in each released format. None is regenerated: a new format gets a new folder beside them."""

from pathlib import Path

from lockstep.launch.settings.recipe_files import read_recipe
from lockstep.rl.config import Config
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.peft_format import read_adapter
from lockstep.rl.formats.run_checkpoint import Position, read_checkpoint

RUN = Path(__file__).with_name("format-1")
MODULE = "model.layers.1.self_attn.v_proj"


def values(tensors):
    return {name: (tuple(tensor.shape), tensor.unique().item()) for name, tensor in tensors.items()}


def pair_of(value):
    return {f"{MODULE}.lora_A.weight": ((1, 128), value), f"{MODULE}.lora_B.weight": ((64, 1), value)}


def test_format_1_opens_whole(models):
    saved = read_checkpoint(RUN / "checkpoints/step-000002")
    assert (saved.position, saved.trainer.num_updates) == (Position(step=2, data=16), 2)
    assert saved.identity.adapter == {MODULE: {"rank": 1, "alpha": 2.0}}
    bundles = saved.trainer.masters, *saved.trainer.moments
    assert [values(bundle.tensors()) for bundle in bundles] == [pair_of(0.5), pair_of(0.25), pair_of(0.125)]
    assert values(read_adapter(RUN / "adapter", Checkpoint(models("llama"))).tensors) == pair_of(0.5)
    recipe = read_recipe(RUN / "config.toml", Config())
    assert (recipe.steps, recipe.lora.targets) == (3, ("layers.1.self_attn.v_proj",))
