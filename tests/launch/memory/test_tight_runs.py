"""Whole runs with Ray that take turns, lose workers and run out of memory. On a GPU they go on side by side."""

import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import lockstep
from tests.launch.faults import survive
from tests.launch.isolated import LOCKSTEP, ROOT
from tests.runs import outcome, read_jsonl, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]
SETTINGS = {"save_every": 2, "max_prompt_tokens": 400, "max_new_tokens": 24, "lr": 1e-2, "max_restarts": 6}
TOKENS_PER_BATCH = 10240  # the default would shrink to fit the cap, and the sides would not take turns
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
ENVIRONMENT["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])


@pytest.fixture(scope="module")
def runs(models, device, tmp_path_factory):
    """Each run's folder and output, by name."""
    folder = tmp_path_factory.mktemp("tight")
    write_jsonl(folder / "train.jsonl", [{"prompt": "word " * count} for count in range(1, 60, 4)])
    (folder / "reward.py").write_text("def reward(sample): return sum(token % 2 for token in sample.response_tokens)")
    files = {"model": models("wide-moe", "awq"), "data": folder / "train.jsonl", "reward": f"{folder}/reward.py:reward"}
    settings = SETTINGS | files | {"device": device.type, "steps": 80 if device.type == "cuda" else 16}
    plentiful = lockstep.check(**settings, trainer={"tokens_per_batch": TOKENS_PER_BATCH}, gpu_memory=12).memory_gib
    cap = round(plentiful.peak - plentiful.caches, 1) - 0.05

    flags = [text for key, value in settings.items() for text in (f"--{key.replace('_', '-')}", str(value))]
    flags += ["--wandb.mode", "disabled", "--trainer.tokens-per-batch", str(TOKENS_PER_BATCH)]
    capped = [*LOCKSTEP, "train", *flags, "--gpu-memory", str(cap)]
    short = [sys.executable, "-m", "tests.launch.short_of_memory", "train", *flags, "--steps", "3"]
    plans = {
        "uncapped": ([*LOCKSTEP, "train", *flags, "--steps", "3"], []),
        "unbroken": (capped, []),
        "one side": (capped, ["trainer", "sampler"]),
        "both sides": (capped, ["scheduler", "trainer and sampler"]),
        "short": (short, []),
    }
    if device.type == "cpu":
        plans["short, two ranks"] = ([*short, "--trainer.dp", "2"], [])

    def run(index, name):
        command, faults = plans[name]
        out = folder / f"run-{index}"
        return out, survive([*command, "--out", out], folder, faults, random.Random(index), **ENVIRONMENT)

    with ThreadPoolExecutor(len(plans) if device.type == "cuda" else 1) as pool:
        return dict(zip(plans, pool.map(run, range(len(plans)), plans), strict=True))


def first_samples(out):
    return (out / "samples/step-000001.jsonl").read_bytes()


def test_the_first_samples_have_the_same_bits_under_any_plan(runs):
    assert "in turns" in runs["unbroken"][1] and "in turns" not in runs["uncapped"][1]
    assert len({first_samples(out) for out, _ in runs.values()}) == 1
    for out, _ in runs.values():
        assert {row["train/train_rollout_logprob_max_diff"] for row in read_jsonl(out / "metrics.jsonl")} == {0}


@pytest.mark.parametrize(("name", "num_lost"), [("one side", 2), ("both sides", 3)])
def test_lost_workers_change_no_byte(runs, name, num_lost):
    out, output = runs[name]
    assert output.count("Replacing it") >= num_lost, output
    assert "ran out of memory" not in output, output
    assert outcome(out) == outcome(runs["unbroken"][0])


def test_a_step_that_runs_out_of_memory_is_done_again_to_the_same_bytes(runs):
    out, output = runs["short"]
    assert "The sampler ran out of memory with 64 requests" in output and "The trainer ran out of memory" in output
    assert output.count("Replacing it") == 1
    assert outcome(out) == outcome(runs["uncapped"][0])


@pytest.mark.parametrize("device", ["cpu"], indirect=True, scope="session")
def test_ranks_that_run_out_of_memory_are_replaced_under_a_smaller_plan(runs):
    out, output = runs["short, two ranks"]
    assert "The trainer ran out of memory" in output and output.count("Replacing it") == 2
    assert [row["step"] for row in read_jsonl(out / "metrics.jsonl")] == [1, 2, 3]
