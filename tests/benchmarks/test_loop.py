"""The comparison's runs of `lockstep train`."""

import json
import subprocess
import sys
from collections import defaultdict

import pytest

from benchmarks.any_reward import REWARD
from benchmarks.comparison import fixed_lengths, loop
from benchmarks.comparison.workload import Model
from benchmarks.comparison.works import Work
from benchmarks.watched_run import Memory, Run
from lockstep.rl.chat.format import ChatFormat
from tests.fakes import fake_workers
from tests.launch.isolated import ROOT, Isolated
from tests.runs import read_jsonl, write_jsonl

WORK = Work("small", 1, 32, (3, 5))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = Model(tmp_path_factory.mktemp("work"), "dense", 4, "awq", is_tiny=True)
    model.write()
    return model


def sample(length, advantage=1.0):
    return {"prompt_tokens": [0] * 32, "response_tokens": [0] * length, "advantage": advantage, "truncated": False}


def script_runs(monkeypatch, steps):
    """Let every run write these (seconds, samples) as its steps, and return the list of the runs' arguments."""
    calls = []

    def watch_run(arguments, out, timeout, with_memory, command):
        calls.append(arguments)
        (out / "samples").mkdir(parents=True)
        rows = []
        for step, (seconds, samples) in enumerate(steps, 1):
            (out / f"samples/step-{step:06}.jsonl").write_text("\n".join(map(json.dumps, samples)))
            rows.append(defaultdict(float, {"step": step, "perf/step_time": seconds}))
        memory = Memory(80, 1, {"peak": 81}) if with_memory else None
        return Run(0, out, rows, start_seconds=100 / len(calls), kernels_compiled=90 * with_memory, memory=memory)

    monkeypatch.setattr(loop, "watch_run", watch_run)
    return calls


def test_the_first_step_is_not_timed_and_the_settings_reach_the_command(monkeypatch, model, tmp_path):
    calls = script_runs(monkeypatch, [(seconds, [sample(3), sample(5)]) for seconds in (50, 6, 7)])
    steps = loop.Loop(model, {"trainer.share_prefixes": False}, tmp_path, 60).steps(WORK, 2)
    assert [step["seconds"] for step in steps] == [6, 7]
    assert "--trainer.share-prefixes False" in " ".join(calls[0])


def test_a_loop_that_samples_another_work_than_the_peers_is_no_measurement(monkeypatch, model, tmp_path):
    script_runs(monkeypatch, [(1, [sample(3), sample(5)]), (1, [sample(3), sample(4)])])
    with pytest.raises(RuntimeError, match="step 2 do not have the lengths of small"):
        loop.Loop(model, {}, tmp_path, 60).steps(WORK, 1)


def test_the_first_start_gives_the_memory_and_the_second_the_time(monkeypatch, model, tmp_path):
    script_runs(monkeypatch, [(1, [sample(3), sample(5)])] * 2)
    (start,) = loop.Loop(model, {}, tmp_path, 60).start(WORK)
    assert (start["seconds"], start["kernels_compiled"], start["card_peak_gib"]) == (50, 0, 80)


def test_throughput_counts_the_trained_tokens_after_the_first_round(monkeypatch, model, tmp_path):
    warm_up = [(9, [sample(5)])] * 4
    calls = script_runs(monkeypatch, [*warm_up, (1, [sample(2), sample(5, None)]), (3, [sample(4), sample(4)])])
    (figures,) = loop.Loop(model, {}, tmp_path, 60).throughput(WORK, 2, partial_rollouts=True)
    assert figures["tokens_per_second"] == 2.5 and calls[0][-2:] == ["--partial-rollouts", "true"]


def test_the_stop_tokens_are_their_probabilitys_share_of_the_vocabulary(model, tmp_path):
    stop_tokens = ChatFormat(loop.with_stop_tokens(model, WORK, tmp_path)).stop_tokens
    assert len(stop_tokens) == pytest.approx(2048 * loop.stop_probability(WORK), abs=1)
    assert len(ChatFormat(model.folder).stop_tokens) == 2


def test_a_steps_responses_get_the_given_lengths(monkeypatch, model, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "one"}])
    files = ["--model", str(model.folder), "--data", "rows.jsonl", "--reward", REWARD, "--out", "run"]
    flags = "--steps 1 --prompts-per-step 1 --samples-per-prompt 3 --device cpu --wandb.mode disabled"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fixed_lengths, "running_workers", fake_workers)
    assert fixed_lengths.main([3, 9, 5], ["train", *files, *flags.split()]) == 0
    samples = read_jsonl(tmp_path / "run/samples/step-000001.jsonl")
    assert [len(sample["response_tokens"]) for sample in samples] == [3, 9, 5]


@pytest.mark.slow
def test_fixing_the_lengths_leaves_ray_for_the_command_to_configure():
    program = "import sys, benchmarks.comparison.fixed_lengths; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, timeout=300)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_two_rehearsals_fill_one_report(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/compare.py", "--rehearse", "--json", "speed.json", "--work", "work"]
    calls = [
        "--only ours/thinking ours_trainer/thinking --profile --lockstep trainer.tokens_per_batch=512",
        "--only peft/thinking ours_loop/thinking",
    ]
    for flags in calls:
        with Isolated([*command, "--rounds", "1", *flags.split()], tmp_path) as call:
            call.finish(700)
    report = json.loads((tmp_path / "speed.json").read_text())
    assert report["train_thinking"]["ratio"] > 0 and report["logprob_difference"]["value"] == 0
    assert report["measurements"]["ours/thinking"]["settings"] == {"trainer.tokens_per_batch": 512}
    assert report["works"]["ours/thinking"]["cached_tokens"] == 64 * 31
    assert set(report["profiles"]) == {"ours/thinking", "ours_trainer/thinking"}
    assert report["works"]["ours_loop/thinking"]["runs"] == 1
