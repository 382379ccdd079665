"""What the comparison chooses to run, and with which settings."""

from fnmatch import fnmatchcase

import pytest

from benchmarks import compare
from benchmarks.comparison import plan, stock
from benchmarks.comparison.calls import make_sides
from benchmarks.comparison.floors import Card
from benchmarks.comparison.runner import Runner
from benchmarks.comparison.selection import choose
from benchmarks.comparison.settings import as_config, as_flags, lockstep_settings, stock_settings
from benchmarks.comparison.targets import LIMITS, RATIOS
from benchmarks.comparison.works import WORKS
from lockstep.launch.settings.flags import apply_flags
from lockstep.rl.config import Config
from lockstep.rl.errors import UserError

SHARING = {"trainer.share_prefixes": True}


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    options = compare.Options(lockstep=("trainer.share-prefixes=true",))
    return compare.make_setup(options, tmp_path_factory.mktemp("scratch"))


@pytest.fixture(scope="module")
def candidates(setup):
    return plan.candidates(setup)


@pytest.fixture(scope="module")
def names(setup, candidates):
    of_loops = [run.name for run in plan.loop_runs(setup, 1, 1, 60)]
    return [name for candidate in candidates for name in candidate.measurements] + of_loops


def test_every_part_of_every_key_is_in_the_plan(names):
    patterns = {pattern for target in (RATIOS | LIMITS).values() for pattern in target.names}
    assert not [pattern for pattern in patterns if not any(fnmatchcase(name, pattern) for name in names)]


def test_keys_sides_and_works_can_be_chosen_and_skipped(names):
    parts = ["stock_lora/reload", "stock_lora_cached/long_prompt", "stock_lora_cached/reload", "peft/long_prompt"]
    assert choose(names, ["step_long_prompt"], []) == [*parts, "ours_loop/long_prompt"]
    assert choose(names, ["ours_packed", "peft/pairs"], ["*/short_8"]) == ["ours_packed/short_64", "peft/pairs"]
    with pytest.raises(UserError, match="peft/short_8 is no key"):
        choose(names, ["peft/short_8"], [])
    with pytest.raises(UserError, match="nothing to measure"):
        choose(names, ["peft"], ["peft"])


def test_a_sampler_alone_brings_a_checker_for_just_what_it_drew(setup, candidates):
    chosen = ["ours/thinking", "ours_packed/short_8", "ours_moe/recipe"]
    sides = make_sides(setup, candidates, chosen, None)
    assert [(side.name, [*side.works, *side.context]) for side in sides] == [
        ("ours", ["thinking"]),
        ("ours_packed", ["short_8"]),
        ("check_dense_awq", chosen[:2]),
        ("ours_moe", ["recipe"]),
        ("check_moe_awq", chosen[2:]),
    ]


def test_a_sampler_has_a_difference_only_once_its_checker_has_passed_it(setup, candidates):
    chosen = ["ours/short_8", "ours/short_64", "ours/thinking"]
    runner = Runner(setup, candidates, [], chosen)
    runner.found.runs = {name: [{"seconds": 1}] for name in chosen}
    runner.found.runs["check_dense_awq/ours/short_8"] = [{"seconds": 1, "max_diff": 0.0}]
    runner.found.failures["check_dense_awq/ours/short_64"] = "they disagree"
    results = runner.results(Card("H200", "a", 140))
    assert [results.measurements[name].max_diff for name in chosen] == [0, None, None]
    assert results.failures == {"ours/short_64": "they disagree"}
    assert results.measurements["ours/short_8"].settings == SHARING


def test_the_prefix_cache_and_flash_attention_serve_every_work_with_groups(setup, candidates):
    (cached,) = [candidate for candidate in candidates if candidate.name == "stock_lora_cached"]
    works = [WORKS[name] for name in plan.STEPS]
    arguments = stock.engine_arguments(cached.model, works, setup.scratch) | cached.settings
    assert set(plan.STEPS) <= set(cached.works)
    assert (arguments["attention_backend"], arguments["disable_radix_cache"]) == ("fa3", False)
    assert arguments["context_length"] > 128 + 4570 and arguments["max_total_tokens"] > 64 * (4096 + 256)
    assert {1, 2, 4, 64} <= set(arguments["cuda_graph_bs_decode"])


def test_stock_settings_keep_their_types():
    given = "a=False", "b=true", "c=triton", "d=[8,64]", "e=/a path"
    assert stock_settings(given) == {"a": False, "b": True, "c": "triton", "d": [8, 64], "e": "/a path"}
    with pytest.raises(UserError, match="--stock triton has no value"):
        stock_settings(["triton"])
    with pytest.raises(UserError, match="cuda_graph_backend_prefill=disabled"):
        stock_settings(["disable_prefill_cuda_graph=true"])


def test_the_loop_gets_the_same_settings_as_the_engines():
    given = ["trainer.share_prefixes=true", "weights=packed", "trainer.adam_betas=[0.5,0.6]", "mtp.train=false"]
    settings = lockstep_settings([*given, "other_base=true"])
    config = as_config(settings)
    assert config.trainer.share_prefixes and config.weights == "packed"
    assert apply_flags(Config(), as_flags(settings), "train") == config


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("lora.rank=8", "sets lora.rank itself"),
        ("max_new_tokens=8", "sets max_new_tokens itself"),
        ("trainer.share_prefix=true", "Did you mean trainer.share_prefixes"),
    ],
)
def test_a_setting_that_is_unknown_or_changes_the_work_is_refused(setting, message):
    with pytest.raises(UserError, match=message):
        lockstep_settings([setting])
