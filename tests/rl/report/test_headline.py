"""What the top of the report claims."""

import math
import re
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.datum import Datum
from lockstep.rl.errors import ExactnessError
from lockstep.rl.exactness import compare_logprobs
from lockstep.rl.run.changes import Change, write_changes
from lockstep.rl.run.status import locked, recording_status
from tests.rl.report.folders import DIFFERENCE, content, make_run, metrics, sample, scores, tile

ROWS = [metrics(1), metrics(2)]


@pytest.mark.parametrize("logprob", [-0.25, math.nan])
def test_a_run_that_a_mismatch_stopped_shows_the_error_and_no_zero(tmp_path, logprob):
    datum = Datum([1], [7], sampled_logprobs=[-0.5])
    with pytest.raises(ExactnessError) as raised, recording_status(make_run(tmp_path, ROWS)):
        compare_logprobs([datum], {0: np.float32([logprob])}).raise_if_failed()
    data = content(tmp_path)
    assert data["banner"]["title"] == "Failed"
    assert data["banner"]["detail"] == "An error stopped the run after step 2."
    assert data["banner"]["cause"] == str(raised.value)
    assert tile(data, "difference")["value"] == "mismatch"
    assert tile(data, "difference")["tone"] == "bad"


@pytest.mark.parametrize(
    ("state", "title", "is_green"),
    [
        ("finished", "Finished", True),
        ("interrupted", "Interrupted", False),
        ("failed", "Failed", False),
        ("running", "Killed", False),  # nothing holds the lock
        (None, "Status unknown", False),
    ],
)
def test_each_way_to_end_has_its_own_banner_and_only_success_is_green(tmp_path, state, title, is_green):
    data = content(make_run(tmp_path, ROWS, state=state, steps=2))
    assert data["banner"]["title"] == title
    assert (data["banner"]["tone"] == "good") == is_green
    assert tile(data, "difference")["value"] == "0"
    assert (tile(data, "difference")["tone"] == "good") == is_green


def test_a_page_of_a_live_run_says_as_of_when(tmp_path):
    with locked(make_run(tmp_path, ROWS)), recording_status(tmp_path):
        banner = content(tmp_path)["banner"]
    assert banner["title"] == "Running"
    written = datetime.fromisoformat(re.search(r"as of (.*) UTC, after step 2\.", banner["detail"])[1] + "Z")
    assert 0 <= (datetime.now(UTC) - written).total_seconds() < 60


def test_a_folder_without_a_status_tells_of_a_step_that_never_finished(tmp_path):
    run = make_run(tmp_path, ROWS, {"samples/step-000003": [sample(0, 1.0)]}, state=None)
    assert "reach step 2. Step 3 has samples but no metrics" in content(run)["banner"]["detail"]


def test_an_evaluation_alone_has_scores_and_no_training(tmp_path):
    (make_run(tmp_path, [scores(0, 0.25)], state=None) / ".evaluation").touch()
    data = content(tmp_path)
    assert data["banner"]["title"] == "Evaluation finished"
    assert [tile["title"] for tile in data["headline"]] == ["Score on test"]


@pytest.mark.parametrize(
    ("rows", "value", "tone"),
    [
        ([], "not checked", ""),
        ([scores(0, 0.25)], "not checked", ""),
        ([metrics(1) | {"train/checked_tokens": 0, "train/sampled_tokens": 9}], "not checked", ""),
        ([metrics(1) | {DIFFERENCE: 1e-9}, metrics(2)], "1e-09", "bad"),
        ([metrics(1) | {DIFFERENCE: math.nan}, metrics(2)], "not finite", "bad"),
    ],
)
def test_the_difference_is_not_green_unless_tokens_were_checked_and_agreed(tmp_path, rows, value, tone):
    difference = tile(content(make_run(tmp_path, rows)), "difference")
    assert (difference["value"], difference["tone"]) == (value, tone)


def test_the_difference_says_how_many_tokens_were_checked(tmp_path):
    counts = {"train/checked_tokens": 500, "train/sampled_tokens": 2000}
    rows = [metrics(step) | counts for step in (1, 2, 3)]
    details = tile(content(make_run(tmp_path, rows)), "difference")["details"]
    assert details == ["the largest in 3 steps", "1,500 of 6,000 sampled tokens checked"]
    details = tile(content(make_run(tmp_path, [metrics(1), *rows[1:]])), "difference")["details"]
    assert details[1] == "1,000 of 4,000 sampled tokens checked since step 2"


def test_a_score_names_its_own_step_and_what_it_leaves_out(tmp_path):
    extras = {"eval/test/truncated_ratio": 0.125, "eval/test/reward_failures": 3, "eval/test/left_out": 1}
    rows = [scores(0, 0.25), metrics(1) | scores(1, 0.5) | extras, metrics(2)]
    score = tile(content(make_run(tmp_path, rows)), "Score on test")
    assert score["value"] == "0.5"
    assert score["details"] == [
        "at step 1",
        "from 0.25 at step 0",
        "12.5% cut off",
        "the reward failed on 3 samples",
        "1 sample left out",
    ]


@pytest.mark.parametrize(("extras", "is_left_out"), [({}, True), ({"eval/test/truncated_ratio": 0}, False)])
def test_only_a_score_of_format_1_has_left_its_failures_out(tmp_path, extras, is_left_out):
    run = make_run(tmp_path, [scores(0, 1.0) | {"eval/test/reward_failures": 25} | extras])
    assert ("25 samples left out" in tile(content(run), "Score")["details"]) == is_left_out


def test_counts_shares_and_the_perplexity_are_no_scores_and_no_parts(tmp_path):
    extras = {f"eval/test/{name}": 1 for name in ("truncated_ratio", "left_out", "reward_failures", "correct")}
    rows = [{"step": 0, "base/perplexity": 12.34}, metrics(1) | scores(1, 0.5) | extras, metrics(2) | scores(2, 0.5)]
    rows[1] |= {"rollout/left_out": 2}
    data = content(make_run(tmp_path, rows))
    assert [tile["title"] for tile in data["headline"]][1:4] == ["Reward", "Score on test", "Perplexity at the start"]
    assert tile(data, "Perplexity")["value"] == "12.3"
    charts = {chart["title"]: [line["label"] for line in chart["lines"]] for chart in data["charts"]}
    assert charts["Reward"] == ["mean", "format"]
    assert charts["Evaluation: test"] == ["score", "correct"]
    assert charts["Share of responses cut off"] == ["test"]
    assert charts["Samples left out"] == ["training", "test"]
    assert [curve["points"] for curve in data["curves"] if curve["name"] == "eval/test/left_out"] == [[[1, 1], [2, 0]]]


@pytest.mark.parametrize(
    ("change", "details"),
    [
        (2, ["at step 6", "from 0.4 at step 4", "not compared across the change after step 2"]),
        (4, ["at step 6", "not compared across the change after step 4"]),
        (6, ["at step 6", "not measured since the change after step 6"]),
    ],
)
def test_a_score_is_compared_only_since_the_last_change(tmp_path, change, details):
    run = make_run(tmp_path, [scores(step, step / 10) for step in (0, 2, 4, 6)])
    write_changes(run, [Change(1, "the data changed"), Change(change, "the reward changed")])
    data = content(run)
    assert tile(data, "Score")["details"] == details
    assert data["changes"][1] == {"step": change, "description": "the reward changed"}


@given(changes=st.lists(st.integers(0, 1200), min_size=1, max_size=4))
def test_no_point_of_a_thinned_curve_spans_a_change(tmp_path_factory, changes):
    rows = [{"step": step, "rollout/raw_reward": sum(step > change for change in changes)} for step in range(1, 1201)]
    run = make_run(tmp_path_factory.mktemp("run"), rows)
    write_changes(run, [Change(step, "the reward changed") for step in sorted(changes)])
    data = content(run)
    points = data["curves"][0]["points"]
    assert len(points) < 500
    assert all(point[1] == rows[point[0] - 1]["rollout/raw_reward"] for point in points)
    value = tile(data, "Reward")["value"]
    assert all(text.startswith(f"from {value} ") for text in tile(data, "Reward")["details"] if "from" in text)
