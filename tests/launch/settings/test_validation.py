import re
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from lockstep.launch.settings.resolve import parse_settings
from lockstep.launch.settings.validation import merge
from lockstep.rl.config import Config, flag, flatten
from lockstep.rl.errors import UserError


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"steps": 0}, "--steps must be at least 1, not 0."),
        ({"eval_top_p": 2}, "--eval-top-p must be between 1e-05 and 1, not 2."),
        ({"mtp": {"depth": 9}}, "--mtp.depth must be between 1 and 8, not 9."),
        ({"trainer": {"adam_betas": [0.9, 1]}}, "--trainer.adam-betas must be between 0 and 0.99999, not 1."),
        ({"eval_pass_reward": float("inf")}, "--eval-pass-reward must be finite, not inf."),
        ({"steps": True}, "steps must be a whole number, not True."),
        ({"steps": 2.5}, "steps must be a whole number, not 2.5."),
        ({"lr": "1e-5"}, "lr must be a number, not '1e-5'."),
        ({"lr": True}, "lr must be a number, not True."),
        ({"label_key": 1}, "label_key must be a string, not 1."),
        ({"thinking": "maybe"}, "thinking must be true or false, not 'maybe'."),
        ({"device": "gpu"}, "device must be 'auto', 'cuda' or 'cpu', not 'gpu'."),
        ({"lora": 8}, "lora must be a table, not 8."),
        ({"trainer": {"adam_betas": 0.9}}, "trainer.adam_betas must be a list of 2 values, not [0.9]."),
        ({"trainer": {"adam_betas": [0, 0, 0]}}, "trainer.adam_betas must be a list of 2 values"),
        ({"max_turns": 1, "max-turns": 2}, "max_turns is given twice"),
    ],
)
def test_a_bad_value_is_refused_with_its_name_and_what_is_allowed(table, message):
    with pytest.raises(UserError, match=re.escape(message)):
        merge(Config(), table)


def test_every_number_but_those_of_rewards_has_a_lower_limit():
    accepted = []
    for key in flatten(asdict(Config())):
        section, _, name = key.rpartition(".")
        try:
            merge(Config(), {section: {name: -1}} if section else {name: -1})
        except UserError:
            continue
        accepted.append(key)
    assert accepted == ["reward_weights", "eval_pass_reward"]


def test_python_values_become_those_of_a_recipe():
    given = {"steps": np.int64(3), "lr": 1, "temperature": np.float32(0.5), "eval_data": Path("a.csv")}
    assert repr(merge(Config(), given)) == repr(Config(steps=3, lr=1.0, temperature=0.5, eval_data=("a.csv",)))


def test_true_is_a_truth_value_after_a_switch_and_text_elsewhere():
    config = parse_settings(["--thinking", "false", "--dynamic_sampling", "true", "--label-key", "true"])
    assert (config.thinking, config.dynamic_sampling, config.label_key) == (False, True, "true")


@pytest.mark.parametrize("key", ["trainer.share_prefixes", "images", "trainer.recompute", "dynamic_sampling"])
@pytest.mark.parametrize(
    ("spelling", "wanted"),
    [("{}", True), ("{} true", True), ("{}=True", True), ("{} FALSE", False), ("{}=false", False)],
)
def test_every_switch_stands_alone_or_takes_a_value(key, spelling, wanted):
    flags = spelling.format(flag(key)).split()
    for arguments in ([*flags, "--steps", "3"], ["--steps", "3", *flags]):
        settings = flatten(asdict(parse_settings(arguments)))
        assert settings[key] is wanted
        assert settings["steps"] == 3


@pytest.mark.parametrize("flags", ["--images yes", "--images=", "--images None", "--thinking=0"])
def test_a_switch_refuses_other_values(flags):
    with pytest.raises(UserError, match="must be true or false, not '"):
        parse_settings(flags.split())


@pytest.mark.parametrize("setting", ["--span-tokens", "--max-wait-steps"])
def test_a_setting_of_partial_rollouts_is_refused_without_them(setting):
    with pytest.raises(UserError, match="need --partial-rollouts true"):
        parse_settings([setting, "2"])


def test_partial_rollouts_have_their_own_folder_and_by_default_a_larger_batch(tmp_path):
    (tmp_path / "d.jsonl").touch()
    inputs = ["--model", "m", "--data", str(tmp_path / "d.jsonl")]
    whole = parse_settings(inputs)
    partial = parse_settings([*inputs, "--partial-rollouts", "true"])
    chosen = parse_settings([*inputs, "--partial-rollouts", "true", "--rollout.max-batch", "64"])
    assert [config.rollout.max_batch for config in (whole, partial, chosen)] == [64, 256, 64]
    assert whole.out != partial.out == chosen.out
    assert parse_settings([*inputs, "--partial-rollouts", "false"]) == whole


def test_turning_partial_rollouts_off_drops_what_a_recipe_has_set_for_them(tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text("partial_rollouts = true\nspan_tokens = 3\nmax_wait_steps = 2\n")
    assert parse_settings([str(recipe), "--partial-rollouts", "false"]) == parse_settings([])
