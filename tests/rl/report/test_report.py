import json
import math
import subprocess
import sys
import time
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl.errors import UserError
from rl.report import write_report
from rl.report.samples import Limits, read_excerpt
from tests.launch.isolated import ROOT
from tests.rl.report.folders import DIFFERENCE, content, make_run, metrics, ordinary_run, sample
from tests.runs import write_jsonl

ROOMY = Limits(read=10**8, text=1000, size=10**8, samples=1000)


def curves(data):
    return {curve["name"]: curve for curve in data["history"]["curves"]}


def test_a_report_needs_no_torch_and_leaves_one_file(tmp_path):
    before = set(ordinary_run(tmp_path).iterdir())
    script = (
        "import sys, pathlib, rl.report as r; r.write_report(pathlib.Path(sys.argv[1])); exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=60, cwd=ROOT)
    assert set(tmp_path.iterdir()) - before == {tmp_path / "report.html"}


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="is not a run"):
        write_report(tmp_path / "missing")


def test_torn_and_damaged_lines_cost_only_themselves(tmp_path):
    run = make_run(tmp_path, [metrics(1)], {"samples/step-000001": [sample(0, 1.0)]})
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b"\0\xff\n" + json.dumps(metrics(2)).encode() + b'\n{"step": 3, "rollout/raw_rew')
    with (run / "samples/step-000001.jsonl").open("a") as file:
        file.write('{"prompt": "cut sh')
    data = content(run)
    assert (data["history"]["last_step"], data["history"]["num_damaged_lines"]) == (2, 1)
    assert curves(data)["rollout/raw_reward"]["points"] == [[1, 0.125], [2, 0.25]]
    assert data["batches"][0]["excerpt"]["num_samples"] == 1


def test_ten_thousand_steps_of_huge_samples_make_a_small_page_quickly_and_hide_no_spike(tmp_path):
    rows = [metrics(step) for step in range(1, 10_001)]
    rows[4320] |= {DIFFERENCE: 1e-7, "train/entropy": math.nan}
    tokens = dict(response_tokens=[123456] * 30_000, logprobs=[-0.123456789] * 30_000)
    lines = [sample(index // 4, 1.0, "start " + "word " * 30_000 + "end", **tokens) for index in range(48)]
    run = make_run(tmp_path, rows, {"samples/step-000001": lines})
    for step in range(2, 10_001):
        (run / f"samples/step-{step:06}.jsonl").hardlink_to(run / "samples/step-000001.jsonl")
    start = time.process_time()
    data = content(run)
    assert time.process_time() - start < 15 and (run / "report.html").stat().st_size < 11e6

    difference = curves(data)[DIFFERENCE]
    assert len(difference["points"]) == 500 and difference["greatest"] == 1e-7
    assert [point for point in difference["points"] if point[4]] == [[4340, 5e-9, 4321, 0, 1e-7]]
    assert curves(data)["train/entropy"]["num_not_finite"] == 1
    steps = [batch["file"]["step"] for batch in data["batches"]]
    assert (steps[0], steps[-1], data["num_files"]) == (1, 10_000, 10_000)
    assert max(later - step for step, later in pairwise(steps)) <= 1250
    groups = [group for batch in data["batches"] for group in batch["excerpt"]["groups"]]
    assert {len(group["answers"]) for group in groups} == {4}
    text = groups[0]["answers"][0]["messages"][0]["content"]
    assert text.startswith("start") and text.endswith("end") and "144,009 characters left out" in text


@given(sizes=st.lists(st.integers(1, 6), min_size=1, max_size=8), room=st.integers(6, 30))
def test_thinning_keeps_whole_groups_and_the_one_that_failed(tmp_path_factory, sizes, room):
    path = tmp_path_factory.mktemp("samples") / "step.jsonl"
    lines = [sample(group, 0.0, prompt="the same") for group, size in enumerate(sizes) for _ in range(size)]
    write_jsonl(path, [*lines[:-1], lines[-1] | dict(reward=None, failure="Traceback")])
    excerpt = read_excerpt(path, replace(ROOMY, samples=room))
    assert all(len(group.answers) == sizes[group.index] for group in excerpt.groups)
    assert min(sum(sizes), room - 5) <= sum(len(group.answers) for group in excerpt.groups) <= room
    assert excerpt.groups[-1].answers[-1].failure == "Traceback" and excerpt.num_samples == sum(sizes)


def test_lines_without_a_group_are_grouped_by_their_prompt(tmp_path):
    write_jsonl(tmp_path / "old.jsonl", [dict(prompt=prompt, response="r", label=3, reward=1) for prompt in "aabbb"])
    groups = read_excerpt(tmp_path / "old.jsonl", ROOMY).groups
    assert [(g.prompt[0].content, g.label, len(g.answers)) for g in groups] == [("a", "3", 2), ("b", "3", 3)]


def test_a_long_conversation_keeps_its_ends_and_its_short_turns(tmp_path):
    turns = [{"role": "tool", "content": "x" * 10**5 if i == 1 else str(i)} for i in range(500)]
    write_jsonl(tmp_path / "turns.jsonl", [sample(0, 1.0, turns=turns)])
    texts = [m.content for m in read_excerpt(tmp_path / "turns.jsonl", ROOMY).groups[0].answers[0].messages]
    assert (texts[0], texts[2], texts[20], texts[-1]) == ("0", "2", "[… 460 messages left out …]", "499")
    assert sum(map(len, texts)) < 1100
