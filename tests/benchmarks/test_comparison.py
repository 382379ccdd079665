"""The comparison's bookkeeping. Its sides need a GPU and many minutes."""

import json
import os
from collections import defaultdict
from dataclasses import replace
from functools import partial
from operator import methodcaller

import psutil
import pytest

from benchmarks import compare, random_weights
from benchmarks.comparison import report, sides
from benchmarks.comparison.floors import Card
from benchmarks.comparison.workload import Model, random_tokens
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.safetensors_files import StoredTensor
from lockstep.rl.model.geometry import parse_geometry
from lockstep.rl.model.names import NameTable


def runs(*times):
    return [{"seconds": seconds} for seconds in times]


def test_ratios_are_of_medians_against_the_fastest_peer_and_a_short_one_says_so():
    found = {"ours/64": runs(4, 9, 3), "stock_lora/64": runs(8), "stock_lora_awq/64": runs(5), "ours/8": runs(1)}
    found |= {"peft/forward": runs(1), "peft/train": runs(3), "ours_loop/step": runs(5)}
    found |= {"stock_lora/reload": runs(2), "stock_lora_triton/reload": runs(1)}
    result = report.build_report(found, {"ours/64": 2.0})
    assert result["rollout_64"] == {"ratio": 1.25, "target": 1.3, "ours": "ours/64", "peer": "stock_lora_awq/64"}
    assert result["works"]["ours/64"] == {"seconds": 4, "min": 3, "max": 9, "runs": 3, "floor": 2}
    assert (result["step"]["ratio"], result["rollout_8"]["ratio"]) == (2, None)
    assert "1.25 x stock_lora_awq/64, SHORT" in report.as_text(result) and report.as_text(result).count("SHORT") == 1


def test_a_figure_over_its_limit_says_so():
    found = {"ours_trainer/train": [{"seconds": 1, "peak_gib": 50}], "peft/train": [{"seconds": 2, "peak_gib": 40}]}
    text = report.as_text(report.build_report(found | {"ours_loop/update_weights": runs(0.05)}, {}))
    assert "at most 40: 50, SHORT" in text and "at most 0.1: 0.05\n" in text and text.count("SHORT") == 1


def test_the_difference_is_given_only_if_all_that_was_sampled_was_scored_again():
    def difference(*names):
        found = {name: [{"seconds": 1, "max_diff": 0.0}] for name in names}
        return report.build_report(found, {})["logprob_difference"]["value"]

    assert difference("ours/8", "ours_trainer/check") == difference("ours_loop/step", "ours_loop/first_step") == 0
    assert difference("stock_lora/8") is difference("ours/8", "ours_loop/first_step") is None
    assert difference("ours/8", "ours_moe/64", "ours_trainer/check") is None


def test_stock_settings_keep_their_types():
    given = "a=False", "b=true", "c=triton", "d=[8,64]", "e=/a path"
    assert compare.parse_settings(given) == {"a": False, "b": True, "c": "triton", "d": [8, 64], "e": "/a path"}
    with pytest.raises(SystemExit, match="--stock triton has no value"):
        compare.parse_settings(("triton",))
    with pytest.raises(SystemExit, match="cuda_graph_backend_prefill=disabled"):
        compare.parse_settings(("disable_prefill_cuda_graph=true",))


def test_the_report_knows_every_peer_and_every_sampler_of_the_plan(tmp_path):
    plan = compare.plan(Model(tmp_path, False, 4, "awq"), Model(tmp_path, True, 4, "awq"), {}, True)
    names = {side.name for side in plan if "8" in side.works}
    assert names == {*report.STOCK_LORA, "ours", "ours_packed"}
    assert {side.name for side in plan if list(side.works) == ["64"]} == {*report.STOCK_MOE, "ours_moe"}
    assert {side.name for side in plan if side.start.func is compare.ours.Sampler} | {"ours_loop"} == set(report.CHECKS)


def loop_figures(monkeypatch, work, response_length, kernels_compiled):
    def train(model, work, flags, with_memory):
        row = defaultdict(float, {"rollout/response_len/mean": response_length})
        row["perf/step_time"] = 9 if with_memory else 6
        memory = random_weights.Memory(80, 1, defaultdict(float)) if with_memory else None
        return random_weights.Run(0, work, [row, row], 40, kernels_compiled.pop(0), memory)

    monkeypatch.setattr(random_weights, "train", train)
    compare.measure_loop(Model(work, False, 4, "awq"), 1, found := sides.Measurements())
    return found


@pytest.mark.parametrize("again", [0, 2])
def test_the_second_start_is_measured_and_may_compile_nothing(monkeypatch, tmp_path, again):
    result = report.build_report(loop_figures(monkeypatch, tmp_path, 510, [90, again]).runs, {})
    assert result["start_kernels_compiled"] == {"value": again, "limit": 0}
    assert ("SHORT" in report.as_text(result)) == bool(again)


def test_the_timed_steps_are_not_those_whose_memory_was_watched(monkeypatch, tmp_path):
    (step,) = loop_figures(monkeypatch, tmp_path, 510, [90, 0]).runs["ours_loop/step"]
    assert (step["seconds"], step["card_peak_gib"]) == (6, 80)


def test_a_loop_that_samples_less_than_the_peers_is_no_measurement(monkeypatch, tmp_path):
    found = loop_figures(monkeypatch, tmp_path, 400, [0, 0])
    assert "400 tokens on average, not 512" in found.failures["ours_loop"] and not found.runs


@pytest.mark.parametrize(("name", "has_experts", "layers"), [("4B", False, 32), ("35B-A3B", True, 40)])
def test_the_models_have_the_published_geometry(real, tmp_path, name, has_experts, layers):
    published = parse_geometry(json.loads((real / f"configs/Qwen3.5-{name}/config.json").read_text()))
    assert parse_geometry(Model(tmp_path, has_experts, layers, None).config) == replace(published, num_mtp_layers=0)


def test_the_floors_of_4b_match_a_count_by_hand(tmp_path):
    config = Model(tmp_path, False, 32, None).config
    card = Card("", 80, 3e12, 8e14)
    (tmp_path / "config.json").write_text(json.dumps(config))
    shapes = {n: s for entry in NameTable(parse_geometry(config)).trunk.values() for n, s in entry.tensors().items()}
    model = Checkpoint(tmp_path, {name: StoredTensor(tmp_path, name, "BF16", shape) for name, shape in shapes.items()})
    per_step = 2 * 4.206e9 + 64 * (2 * 24 * 2**21 + 512 * 2**15)  # weights, states, keys and values
    assert card.rollout_seconds(model, False, 64) == pytest.approx(512 * per_step / 3e12, rel=0.002)
    assert card.train_seconds(model) == pytest.approx(64 * 4 * (768 * 3.569e9 + 512 * 0.636e9) / 8e14, rel=0.01)


def test_no_two_prompts_share_a_prefix():
    assert len({tokens[0] for tokens in random_tokens(256, 256)}) == 256


def test_a_side_that_fails_costs_no_other_its_figures_and_no_process_stays():
    before = set(psutil.Process().children())
    found = sides.Measurements()
    good = sides.Side("good", {"seconds": 1.0}.copy, 30, {"work": methodcaller("copy")}, {"once": methodcaller("copy")})
    later = replace(good, name="later", gib=10, passing_gib=11)
    hosts = list(map(sides.Host, [replace(good, name="dies", start=partial(os._exit, 1)), good, later]))
    first, second = sides.waves(hosts, 80)
    sides.measure(first, 2, 1, 60, found)
    hosts[2].close()
    assert found.runs == {"good/work": runs(1, 1), "good/once": runs(1)}
    assert list(found.failures) == ["dies"] and second == hosts[2:]
    assert not [p for p in set(psutil.Process().children()) - before if "spawn_main" in " ".join(p.cmdline())]
