"""Whole runs with --partial-rollouts: what they check, write and resume. tests/rl/sampling/ has the schedule."""

import shutil
import signal
from collections import Counter

import numpy as np
import pytest

from lockstep.rl.config import RolloutConfig
from lockstep.rl.errors import ExactnessError, UserError, WorkerLost
from lockstep.rl.formats.run_checkpoint import read_checkpoint
from lockstep.rl.task.task import UserCode
from tests.fakes import FakeSampler
from tests.rl.loop.common import PARTIAL, Spoiled, check_partial_run
from tests.rl.loop.environments import Counting
from tests.rl.report.folders import page_data, tile
from tests.runs import contents, outcome, read_jsonl, write_jsonl

SETTINGS = PARTIAL | dict(steps=6, eval_every=0, max_wait_steps=4)


@pytest.fixture(scope="module")
def partial(run, tmp_path_factory):
    return run(tmp_path_factory.mktemp("partial"), **SETTINGS)


@pytest.fixture
def halfway(partial, tmp_path):
    """A copy of the run that resumes after step 2, because its later backlogs are damaged."""
    out = shutil.copytree(partial, tmp_path / "run")
    for step in (4, 6):
        with (out / f"checkpoints/step-{step:06}/backlog.safetensors").open("ab") as file:
            file.write(b" ")
    return out


def backlog_of(out, step):
    return read_checkpoint(out / f"checkpoints/step-{step:06}").position.backlog


def samples_of(out, steps):
    return [sample for step in steps for sample in read_jsonl(out / f"samples/step-{step:06}.jsonl")]


def test_a_step_of_long_responses_that_the_reward_leaves_out_takes_no_gradient_and_the_run_goes_on(run, tmp_path, said):
    def early_only(sample):
        return len(sample.response) if sample.spans[0].step == sample.spans[-1].step == 1 else None

    out = run(tmp_path / "run", code=UserCode(reward=early_only), eval_data=(), **SETTINGS)
    rows = [row for row in read_jsonl(out / "metrics.jsonl") if row["step"]]
    empty = [row for row in rows if row["rollout/left_out"] == 6]
    assert len(rows) == 6 and rows[0] not in empty and empty
    assert all(row["train/grad_norm"] == 0 and "rollout/raw_reward" not in row for row in empty)
    assert sum("returned None for 6 of 6" in line for line in said) == len(empty)
    assert page_data(out)["series"]
    with pytest.raises(UserError, match=r"of step 1\.\nNo sample has a reward"):
        run(tmp_path / "never", code=UserCode(reward=lambda sample: None), eval_data=(), **SETTINGS)


def test_the_metrics_the_samples_and_the_report_agree_on_who_drew_each_token(partial):
    rows = check_partial_run(partial)
    for step, row in enumerate(rows, 1):
        samples = samples_of(partial, [step])
        spans = [span for sample in samples for span in sample["spans"]]
        num_tokens = sum(len(sample["response_tokens"]) for sample in samples)
        num_stale = sum(span["num_tokens"] for span in spans if span["step"] < step)
        assert len(samples) == 6 and row["rollout/skipped_prompts"] == 0
        assert all(sample["weight_version"] == sample["spans"][0]["weight_version"] for sample in samples)
        assert row["rollout/staleness"] == step - min(span["step"] for span in spans)
        assert row["rollout/stale_token_ratio"] == num_stale / num_tokens
        assert row["train/trained_tokens"] == num_tokens
    waiting = backlog_of(partial, 6).groups
    assert rows[-1]["rollout/waiting_groups"] == len(waiting) > 0
    assert rows[-1]["rollout/waiting_tokens"] == sum(len(one.tokens) for group in waiting for one in group.samples)
    num_drawn = sum(row["train/sampled_tokens"] for row in rows)
    assert f"{num_drawn} of {num_drawn} sampled tokens checked" in tile(page_data(partial), "difference")["details"]


@pytest.mark.parametrize(
    ("is_first_span", "is_waiting"), [(True, True), (False, True), (False, False)], ids=["first", "later", "trained"]
)
def test_a_wrong_bit_in_any_span_stops_the_step_that_drew_it(
    run, partial, tmp_path, monkeypatch, is_first_span, is_waiting
):
    seed, step, position = next(
        (sample["seed"], span["step"], sum(one["num_tokens"] for one in sample["spans"][:index]))
        for trained_at in range(2, 7)
        for sample in samples_of(partial, [trained_at])
        for index, span in enumerate(sample["spans"])
        if (index == 0, span["step"] < trained_at) == (is_first_span, is_waiting) and span["step"] > 1
    )
    draw = FakeSampler._draw

    def draw_with_a_wrong_bit(sampler, request):
        completion = draw(sampler, request)
        if (request.seed, sampler.weight_version) == (seed, step - 1):
            completion.logprobs.view(np.uint32)[0] ^= 1
        return completion

    monkeypatch.setattr(FakeSampler, "_draw", draw_with_a_wrong_bit)
    name = rf"the waiting sample of .*train.* with the seed {seed}" if is_waiting else r"sample \d+"
    with pytest.raises(ExactnessError, match=rf"disagree at {name}, response token {position} "):
        run(tmp_path, **SETTINGS | dict(save_every=0))
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == [f"step-{step - 1:06}"]


def test_an_extended_interrupted_run_that_loses_its_trainer_ends_in_the_same_files(run, partial, tmp_path, said):
    def interrupt(phase):
        if phase == "reward" and len(read_jsonl(tmp_path / "metrics.jsonl")) == 3:  # amid the rounds of step 3
            signal.raise_signal(signal.SIGINT)

    def lose(*_):
        raise WorkerLost("The trainer died.")

    run(tmp_path, **SETTINGS | dict(steps=1))
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, announce=interrupt, **SETTINGS)
    operational = dict(rollout=RolloutConfig(replicas=3, max_batch=1), reward_workers=1)
    resumed = contents(run(tmp_path, wrap_trainer=Spoiled(lose, call_number=3).wrap, **SETTINGS | operational))
    assert "INFO: Going on after step 4, the last checkpoint." in said
    num_waiting = len(backlog_of(partial, 6).groups)
    assert f"INFO: {num_waiting} groups were started and not trained on. A larger --steps goes on with them." in said
    assert all(resumed[name] == digest for name, digest in contents(partial).items() if name != "metrics")
    assert resumed["metrics"][2:] == contents(partial)["metrics"][2:]  # step 1 was once the last, and so is evaluated


def test_a_damaged_backlog_makes_the_run_go_on_from_an_earlier_checkpoint(run, partial, halfway, said):
    assert outcome(run(halfway, **SETTINGS)) == outcome(partial)
    assert "backlog.safetensors is not as it was written" in "".join(said) and "Resuming after step 2" in "".join(said)


def test_a_run_in_which_nothing_waits_has_the_samples_and_the_adapter_of_whole_steps(run, unbroken, tmp_path):
    run(tmp_path, partial_rollouts=True, max_wait_steps=0)
    samples = samples_of(tmp_path, range(1, 5))
    assert all(len(sample.pop("spans")) == 1 for sample in samples)
    assert samples == samples_of(unbroken, range(1, 5))
    adapter = "adapter/adapter_model.safetensors"
    assert contents(tmp_path)[adapter] == contents(unbroken)[adapter]
    assert not list(unbroken.glob("checkpoints/*/backlog*"))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (dict(partial_rollouts=False), "--partial-rollouts is off"),
        (dict(max_new_tokens=5), "--max-new-tokens, --temperature, --stop or the stop tokens changed"),
        (dict(samples_per_prompt=2), "--samples-per-prompt changed"),
        (dict(system_prompt="S", max_prompt_tokens=80), "their prompts or the order of the prompts changed"),
    ],
)
def test_a_resume_discards_the_groups_that_its_settings_would_not_draw(run, halfway, said, change, reason):
    num_waiting = len(backlog_of(halfway, 2).groups)
    run(halfway, **SETTINGS | dict(steps=3) | change)
    assert (
        f"WARNING: Discarding {num_waiting} of the groups that partial rollouts left waiting, since {reason}." in said
    )
    assert {sample["weight_version"] for sample in samples_of(halfway, [3])} == {2}


def test_a_resume_gives_the_waiting_samples_the_present_labels_and_reward(run, halfway, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [{"prompt": f"train {i}", "label": 100 + i} for i in range(5)])
    run(halfway, UserCode(lambda sample: sample.label or 0), data=str(tmp_path / "train.jsonl"), **SETTINGS)
    samples = samples_of(halfway, range(3, 7))
    assert any(sample["spans"][-1]["step"] <= 2 for sample in samples), "one had its reward before the resume"
    assert all(sample["reward"] == 100 + int(sample["prompt"][-1]) for sample in samples)


def test_a_run_of_whole_steps_can_go_on_with_partial_rollouts(run, unbroken, tmp_path):
    out = run(shutil.copytree(unbroken, tmp_path / "run"), **SETTINGS)
    assert samples_of(out, range(1, 5)) == samples_of(unbroken, range(1, 5))
    assert all(sample["spans"] for sample in samples_of(out, [5, 6])) and backlog_of(out, 6).groups


def test_a_step_that_finds_enough_whole_groups_samples_nothing(run, halfway):
    run(halfway, **SETTINGS | dict(span_tokens=SETTINGS["max_new_tokens"]))
    row = next(row for row in read_jsonl(halfway / "metrics.jsonl") if row.get("rollout/rounds") == 0)
    assert row["train/sampled_tokens"] == row["train/checked_tokens"] == row["perf/tokens_per_gpu_per_sec"] == 0
    assert row["rollout/stale_token_ratio"] == 1 and row["train/grad_norm"] > 0


def test_dynamic_sampling_several_updates_and_staleness_resume_exactly(run, tmp_path):
    code = UserCode(lambda sample: sum(sample.response_tokens) if sample.prompt[-1] in "012" else 0)
    settings = SETTINGS | dict(algorithm="dapo", updates_per_step=2, max_staleness=1)
    settings |= dict(eval_data=())
    whole = run(tmp_path / "whole", code, **settings)
    rows = check_partial_run(whole, max_staleness=1)
    assert sum(row["rollout/dropped_groups"] for row in rows) > 0
    for step in range(1, 7):
        trained = Counter(sample["group"] for sample in samples_of(whole, [step]) if sample["advantage"] is not None)
        assert list(trained.values()) == [3, 3]
    run(tmp_path / "parts", code, **settings | dict(steps=3))
    assert outcome(run(tmp_path / "parts", code, **settings)) == outcome(whole)


def test_an_environment_is_refused_before_the_run_has_a_folder(run, tmp_path):
    with pytest.raises(UserError, match="--partial-rollouts cannot be used with an environment"):
        run(tmp_path / "run", UserCode(environment=Counting), partial_rollouts=True)
    assert not (tmp_path / "run").exists()
