"""The comparison's ratios and limits, and its results across calls."""

import json
from dataclasses import replace

import pytest

from benchmarks import compare
from benchmarks.comparison import report
from benchmarks.comparison.results import Measurement, Results
from lockstep.rl.errors import UserError


def timed(*times, **figures):
    return Measurement([{"seconds": seconds, **figures} for seconds in times], max_diff=0.0)


def results(measurements, **fields):
    return replace(Results("H200", {"dense": "4B"}, measurements), **fields)


def report_of(measurements):
    return report.build_report(results(measurements))


def test_a_rollout_is_compared_with_the_fastest_peer_that_has_lora_and_shown_beside_one_without():
    ours = replace(timed(4, 9, 3), floor=2.0)
    peers = {"stock_lora/short_64": timed(8), "stock_lora_awq/short_64": timed(5), "stock_bare/short_64": timed(3)}
    others = {"stock_moe_lora/short_64": timed(1), "stock_lora/pairs": timed(1), "ours/short_8": timed(1)}
    found = report_of({"ours/short_64": ours} | peers | others)
    assert (found["rollout_64"]["ratio"], found["rollout_8"]["ratio"]) == (1.25, None)
    assert found["works"]["ours/short_64"] == {"seconds": 4, "min": 3, "max": 9, "runs": 3, "floor": 2, "max_diff": 0}
    verdict = "at least 2.0: 1.25 x stock_lora_awq/short_64, SHORT; without LoRA 0.75 x stock_bare/short_64\n"
    assert verdict in report.as_text(found)


def test_the_baseline_step_is_a_rollout_a_training_pass_and_a_reload_of_the_same_work():
    parts = {"stock_lora_cached/thinking": timed(30), "peft/thinking": timed(9), "stock_lora/reload": timed(1)}
    others = {"ours_loop/thinking": timed(16), "stock_lora/pairs": timed(2), "stock_bare/thinking": timed(20)}
    found = report_of(parts | others)
    assert (found["step_thinking"]["ratio"], found["step_thinking"]["peer"]) == (2.5, list(parts))
    assert "SHORT" not in report.as_text(found)
    for missing in parts:
        rest = {name: part for name, part in parts.items() if name != missing}
        assert report_of(rest | others)["step_thinking"]["ratio"] is None


def test_packed_weights_are_short_if_they_are_slower_than_expanded_ones():
    found = report_of({"ours_packed/short_8": timed(2.5), "ours_expanded/short_8": timed(2)})
    assert "at least 1.0: 0.80 x ours_expanded/short_8, SHORT" in report.as_text(found)


def test_partial_rollouts_are_compared_by_their_tokens_and_not_by_their_steps():
    partial = timed(10, tokens_per_second=6000, sampled_per_trained_token=0.8)
    whole = timed(30, tokens_per_second=5000, sampled_per_trained_token=1.0)
    found = report_of({"ours_loop/partial_rollouts": partial, "ours_loop/whole_rollouts": whole})
    assert found["partial_rollouts"]["ratio"] == 1.2
    (caveat,) = found["partial_rollouts"]["caveats"]
    assert "partial_rollouts sampled 0.80 tokens for each trained one" in caveat


def test_a_figure_over_its_limit_says_so():
    trainers = {"ours_trainer/short_64": timed(1, peak_gib=50), "peft/short_64": timed(2, peak_gib=40)}
    text = report.as_text(report_of(trainers | {"ours_loop_35b/recipe": timed(21)}))
    assert "at most 40: 50, SHORT" in text and "at most 22: 21\n" in text and text.count("SHORT") == 1


def test_the_difference_is_given_only_if_every_side_of_ours_was_checked():
    unchecked = replace(timed(1), max_diff=None)
    peer = {"stock_lora/short_8": unchecked}
    assert report_of(peer | {"ours/short_8": timed(1)})["logprob_difference"]["value"] == 0
    assert report_of(peer)["logprob_difference"]["value"] is None
    found = report_of(peer | {"ours/short_8": unchecked, "ours_loop/pairs": timed(1)})
    assert found["logprob_difference"]["value"] is None
    assert found["rollout_8"]["caveats"] == ["the logprobs of ours/short_8 are UNCHECKED"]


def test_a_ratio_names_other_settings_and_a_second_card_of_the_same_kind():
    ours = replace(timed(1), settings={"trainer.share_prefixes": True}, card={"uuid": "a"})
    found = report_of({"ours_trainer/short_64": ours, "peft/short_64": replace(timed(2), card={"uuid": "b"})})
    caveats = 'ours_trainer/short_64 had {"trainer.share_prefixes": true}; its parts ran on more than one H200'
    assert caveats in report.as_text(found)


def test_later_results_replace_figures_failures_and_profiles_of_the_same_name():
    measurements = {"a/x": timed(1), "b/x": timed(1), "c/x": timed(1)}
    earlier = results(measurements, failures={"d/x": "hung"}, profiles={"a/x": {}, "c/x": {}})
    merged = earlier.updated(results({"a/x": timed(2), "d/x": timed(2)}, failures={"b/x": "died"}))
    expected = {"a/x": timed(2), "c/x": timed(1), "d/x": timed(2)}
    assert merged == results(expected, failures={"b/x": "died"}, profiles={"c/x": {}})


def merge(tmp_path, first, second):
    paths = (tmp_path / "first.json", tmp_path / "second.json")
    compare.save(paths[0], [], first)
    compare.save(paths[1], [], second)
    compare.main(compare.Options(json=paths[0], merge=paths[1:]), tmp_path)
    return json.loads(paths[0].read_text())


def test_files_merge_into_one_report(tmp_path):
    merged = merge(tmp_path, results({"ours_trainer/short_64": timed(2)}), results({"peft/short_64": timed(5)}))
    assert merged["train"]["ratio"] == 2.5


@pytest.mark.parametrize("change", [{"card": "H100"}, {"models": {"dense": "8 layers"}}])
def test_results_of_another_card_or_model_are_refused_and_the_file_is_kept(tmp_path, change):
    first = results({"ours_trainer/short_64": timed(2)})
    with pytest.raises(UserError, match="cannot share a report"):
        merge(tmp_path, first, results({"peft/short_64": timed(5)}, **change))
    assert Results.read(tmp_path / "first.json") == first


def test_a_file_of_something_else_is_not_overwritten(tmp_path):
    path = tmp_path / "notes.json"
    path.write_text("[1]")
    with pytest.raises(UserError, match="holds no results"):
        compare.main(compare.Options(json=path, rehearse=True), tmp_path)
