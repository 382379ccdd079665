from dataclasses import replace
from pathlib import Path

import pytest

from lockstep.launch.settings.resolve import settings_from
from lockstep.rl.config import Config, LoraConfig
from lockstep.rl.errors import UserError

RUN = Path(__file__).parents[2] / "rl/run/format-1-trained/runs/model-train-ad16ae"


def test_a_recipes_settings_of_a_task_are_ignored(tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('model = "a/b"\nseed = 3\ndata = "d.jsonl"\nmin_lr = 1\nout = "run"')
    config = settings_from("policy", str(recipe), {"lora": {"rank": 8}})
    assert config == Config(model="a/b", seed=3, lora=LoraConfig(rank=8))


@pytest.mark.parametrize(("recipe", "adapter"), [("", "adapter"), ("checkpoints/step-000002",) * 2])
def test_a_run_or_a_checkpoint_brings_its_settings_and_its_adapter(recipe, adapter):
    config = settings_from("policy", str(RUN / recipe), {})
    assert (config.model, config.adapter, config.max_new_tokens) == ("/data/odd/model", str(RUN / adapter), 6)
    assert settings_from("policy", str(RUN / recipe), {"adapter": None}) == replace(config, adapter=None)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "A Policy needs `model`"),
        ({"model": "a/b", "lr": 1e-4}, "lr has no effect on a Policy"),
        ({"model": "a/b", "loss": {"kl_coef": 0.1}}, "loss has no effect on a Policy"),
        ({"model": "a/b", "adapter": "sft", "lora": {"rank": 8}}, "brings its own modules"),
        ({"model": "a/b", "sed": 1}, "Did you mean seed"),
    ],
)
def test_what_a_policy_lacks_or_would_ignore_is_refused(keywords, message):
    with pytest.raises(UserError, match=message):
        settings_from("policy", None, keywords)
