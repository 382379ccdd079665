"""Which samples the report holds."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.run.report import content as content_module
from lockstep.rl.run.report.excerpts import Limits, read_excerpt
from tests.rl.report.folders import batches, content, make_run, sample
from tests.runs import write_jsonl

ROOMY = Limits(search=10**6, text=1000, size=10**8, samples=1000)


def linked_run(folder, lines, num_steps):
    """A run whose steps all have the same samples."""
    run = make_run(folder, files={"samples/step-000001": lines})
    for step in range(2, num_steps + 1):
        (run / f"samples/step-{step:06}.jsonl").hardlink_to(run / "samples/step-000001.jsonl")
    return run


def evaluation(rows, response="text"):
    return [sample(place, 1.0, response, prompt=f"row {row}", label="1") for place, row in enumerate(rows)]


def prompts(batch):
    return {group["prompt"][0]["content"]: group["key"] for group in batch["groups"]}


@pytest.fixture
def small_page(monkeypatch):
    """The samples get a fortieth of their usual room, so that small runs are thinned."""
    monkeypatch.setattr(content_module, "BUDGET", replace(content_module.BUDGET, size=200_000))


def test_a_run_of_the_demos_size_is_held_whole(tmp_path):
    run = linked_run(tmp_path, [sample(index // 8, 1.0, "1234") for index in range(128)], 80)
    for step in range(0, 81, 20):
        write_jsonl(run / f"eval/step-{step:06}-test.jsonl", evaluation(range(500)))
    data = content(run)
    assert {step: len(batch["groups"]) for step, batch in batches(data).items()} == dict.fromkeys(range(1, 81), 16)
    assert [len(batch["groups"]) for batch in batches(data, "test").values()] == [500] * 5


def test_a_longer_run_loses_prompts_before_it_loses_steps(tmp_path, small_page):
    held = batches(content(linked_run(tmp_path, [sample(index // 4, 1.0) for index in range(64)], 100)))
    assert list(held) == list(range(1, 101))
    assert len(held[100]["groups"]) == 16
    assert 1 <= len(held[50]["groups"]) < 16
    assert held[50]["num_samples"] == 64


def test_steps_are_dropped_only_from_a_full_page_and_evenly(tmp_path, small_page):
    lines = [sample(index // 2, 1.0, "start " + "word " * 30_000 + "end") for index in range(8)]
    run = linked_run(tmp_path, lines, 1000)
    data = content(run)
    held = batches(data)
    assert 200_000 < (run / "report.html").stat().st_size < 280_000
    assert (min(held), max(held), data["series"][0]["num_files"]) == (1, 1000, 1000)
    assert max(later - step for step, later in pairwise(held)) <= 125
    assert {len(group["answers"]) for batch in held.values() for group in batch["groups"]} == {2}
    text = held[1]["groups"][0]["answers"][0]["messages"][0]["content"]
    assert text.startswith("start") and text.endswith("end") and "144,009 characters left out" in text


def test_every_step_of_an_evaluation_keeps_the_same_prompts_and_any_that_failed(tmp_path, small_page):
    files = {f"eval/step-{step:06}-test": evaluation(range(300), "x" * (900 - 10 * step)) for step in range(0, 81, 20)}
    files["eval/step-000020-test"][90] |= {"reward": 0.0, "failure": "Traceback"}
    held = batches(content(make_run(tmp_path, files=files)), "test")
    assert list(held) == [0, 20, 40, 60, 80]
    assert 30 < len(held[0]["groups"]) < 90
    assert all(prompts(batch) == prompts(held[0]) for batch in held.values())
    assert "row 90" in prompts(held[80])


def test_very_many_evaluations_lose_steps_and_still_share_their_prompts(tmp_path, small_page):
    files = {f"eval/step-{step:06}-test": evaluation(range(10), "x" * 1000) for step in range(100)}
    held = batches(content(make_run(tmp_path, files=files)), "test")
    assert (min(held), max(held)) == (0, 99)
    assert 20 < len(held) < 100
    assert len(prompts(held[0])) >= 4
    assert all(prompts(batch) == prompts(held[0]) for batch in held.values())


@given(seed=st.integers(0, 1000), shift=st.sampled_from([0, 3, 50, 200]))
def test_after_the_data_changed_prompts_are_matched_by_row_and_not_by_place(tmp_path_factory, seed, shift):
    before = range(100)
    after = random.Random(seed).sample(range(shift, 100 + shift), 100)
    files = {"eval/step-000000-test": evaluation(before, "x" * 500), "eval/step-000009-test": evaluation(after)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(content_module, "BUDGET", replace(content_module.BUDGET, size=15_000))
        held = batches(content(make_run(tmp_path_factory.mktemp("run"), files=files)), "test")
    first = prompts(held[0])
    last = prompts(held[9])
    shared = {f"row {row}" for row in before if row in after}
    assert 3 <= len(first) < 100 and 3 <= len(last) < 100
    assert first.keys() & shared == last.keys() & shared
    assert {first[prompt] for prompt in first.keys() & shared} == set(first.values()) & set(last.values())


def test_rows_that_repeat_or_share_a_prompt_have_keys_of_their_own(tmp_path):
    lines = [sample(place, 1.0, prompt="Play.", label=label) for place, label in enumerate("aba")]
    write_jsonl(tmp_path / "step.jsonl", lines)
    assert len({group.key for group in read_excerpt(tmp_path / "step.jsonl", ROOMY).groups}) == 3


def test_a_penalty_counts_in_its_group_and_a_sample_that_is_left_out_does_not(tmp_path):
    lines = [sample(0, 1.0), sample(0, 0.0, failure="boom"), sample(0, None, failure="unreachable"), sample(0, None)]
    (group,) = batches(content(make_run(tmp_path, files={"samples/step-000001": lines})))[1]["groups"]
    assert [answer["outcome"] for answer in group["answers"]] == ["scored", "penalized", "left out", "left out"]
    assert group["mean_reward"] == 0.5


@given(sizes=st.lists(st.integers(1, 6), min_size=1, max_size=8), room=st.integers(6, 30))
def test_thinning_keeps_whole_groups_and_the_one_that_failed(tmp_path_factory, sizes, room):
    path = tmp_path_factory.mktemp("samples") / "step.jsonl"
    lines = [sample(group, 0.0, prompt="the same") for group, size in enumerate(sizes) for _ in range(size)]
    write_jsonl(path, [*lines[:-1], lines[-1] | {"failure": "Traceback"}])
    excerpt = read_excerpt(path, replace(ROOMY, samples=room))
    assert all(len(group.answers) == sizes[group.index] for group in excerpt.groups)
    assert min(sum(sizes), room - 5) <= sum(len(group.answers) for group in excerpt.groups) <= room
    assert excerpt.groups[-1].answers[-1].failure == "Traceback"
    assert excerpt.num_samples == sum(sizes)


def test_a_huge_group_is_cut_and_keeps_the_mean_of_all_its_samples(tmp_path):
    write_jsonl(tmp_path / "step.jsonl", [sample(0, float(index >= 500), "x" * 1000) for index in range(1000)])
    excerpt = read_excerpt(tmp_path / "step.jsonl", replace(ROOMY, search=10**7))
    assert len(excerpt.groups[0].answers) < 500
    assert excerpt.groups[0].mean_reward == 0.5
    assert excerpt.num_samples == 1000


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
