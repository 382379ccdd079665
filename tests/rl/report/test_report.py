import json
import math
import subprocess
import sys
import time

import pytest

from lockstep.rl.errors import UserError
from lockstep.rl.run.changes import Change, write_changes
from lockstep.rl.run.report import write_report
from tests.launch.isolated import ROOT
from tests.rl.report.folders import DIFFERENCE, batches, content, make_run, metrics, ordinary_run, sample, tile

KEY = "sk-4f9a77c1e0"


def curves(data):
    return {curve["name"]: curve for curve in data["curves"]}


def test_a_report_needs_no_torch_and_leaves_one_file(tmp_path):
    before = set(ordinary_run(tmp_path).iterdir())
    script = (
        "import sys, pathlib; from lockstep.rl.run.report import write_report\n"
        "write_report(pathlib.Path(sys.argv[1])); exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=60, cwd=ROOT)
    assert set(tmp_path.iterdir()) - before == {tmp_path / "report.html"}


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="is not a run"):
        write_report(tmp_path / "missing")


def test_torn_and_damaged_lines_cost_only_themselves(tmp_path):
    run = make_run(tmp_path, [metrics(1)], {"samples/step-000001": [sample(0, 1.0)], "eval/step-000000-test": []})
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b"\0\xff\n" + json.dumps(metrics(2)).encode() + b'\n{"step": 3, "rollout/raw_rew')
    with (run / "samples/step-000001.jsonl").open("a") as file:
        file.write('{"prompt": "cut sh')
    data = content(run)
    assert (tile(data, "Step")["value"], data["num_damaged_lines"]) == ("2", 1)
    assert curves(data)["rollout/raw_reward"]["points"] == [[1, 0.125], [2, 0.25]]
    assert batches(data)[1]["num_samples"] == 1


def test_ten_thousand_steps_make_a_bounded_page_quickly_and_hide_no_spike(tmp_path):
    rows = [metrics(step) for step in range(1, 10_001)]
    rows[4320] |= {DIFFERENCE: 1e-7, "train/entropy": math.nan}
    lines = [sample(index // 4, 1.0, "word " * 2000, logprobs=[-0.123456789] * 2000) for index in range(48)]
    run = make_run(tmp_path, rows, {"samples/step-000001": lines})
    for step in range(2, 10_001):
        (run / f"samples/step-{step:06}.jsonl").hardlink_to(run / "samples/step-000001.jsonl")
    start = time.process_time()
    data = content(run)
    assert time.process_time() - start < 10
    assert (run / "report.html").stat().st_size < 10e6

    difference = curves(data)[DIFFERENCE]
    assert len(difference["points"]) == 500
    assert [point for point in difference["points"] if point[4]] == [[4340, 5e-9, 4321, 0, 1e-7]]
    assert tile(data, "difference")["value"] == "1e-07"
    assert curves(data)["train/entropy"]["num_not_finite"] == 1


@pytest.mark.parametrize(
    "url",
    [
        f"https://judge.example/score?api_key={KEY}",
        f"HTTP://judge.example/score?v=2&k={KEY}&x=1",
        f"http://judge.example/score?{KEY}",
    ],
)
def test_the_key_in_a_stored_url_is_nowhere_in_the_page(tmp_path, url):
    failure = f"ServiceError: {url} answered 401 'The key {KEY} is wrong, on try 2'"
    lines = [sample(0, None, failure=failure), sample(0, None, failure="x" * 30_000 + f" {url} " + "x" * 7_980)]
    files = {"samples/step-000001": lines, "eval/step-000001-test": lines}
    run = make_run(tmp_path, [metrics(1)], files, state="failed", cause=failure, reward=url)
    write_changes(run, [Change(0, f"--reward changed from '{url}' to 'math'")])
    data = content(run)
    assert KEY[-5:] not in (run / "report.html").read_text()
    assert "judge.example/score?" in dict(data["settings"])["reward"]
    assert batches(data)[1]["groups"][0]["answers"][0]["failure"].endswith(" 401 'The key *** is wrong, on try 2'")


def test_a_url_in_a_prompt_or_a_response_stays_as_it_is(tmp_path):
    text = "See https://example.org/search?q=lockstep#top"
    files = {"samples/step-000001": [sample(0, 1.0, text, prompt=text)]}
    assert write_report(make_run(tmp_path, files=files, system_prompt=text)).read_text().count(text) == 3
