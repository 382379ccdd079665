"""The example of docs/images.md as users type it, with Ray."""

import os
import sys
from collections import Counter

import pytest

from lockstep.rl.formats.run_checkpoint import checkpoint_paths
from tests.launch.isolated import LOCKSTEP, ROOT, Isolated
from tests.runs import outcome, read_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]
GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    (folder / "examples").symlink_to(ROOT / "examples")
    for command in (
        [sys.executable, "examples/colours.py", "runs/colours"],
        [*LOCKSTEP, "synth", "runs/colours", "runs/colours-model"],
    ):
        with Isolated(command, folder) as running:
            running.finish()
    return folder


def training(folder, out, device):
    command = [*LOCKSTEP, "train", "examples/colours.toml", "--out", out, "--device", device.type]
    return Isolated(command, folder, CUDA_VISIBLE_DEVICES=GPU if device.type == "cuda" else "")


@pytest.fixture(scope="module")
def unbroken(folder, device):
    out = folder / f"unbroken-{device.type}"
    with training(folder, out, device) as running:
        running.finish(timeout=1100)
    return out


def test_a_tiny_model_learns_what_no_blind_policy_could_at_difference_0(unbroken):
    first, *steps = read_jsonl(unbroken / "metrics.jsonl")
    samples = read_jsonl(unbroken / f"eval/step-{len(steps):06}-test.jsonl")
    # Without the pixels, the tokens tell only an image's size. This is the best that any function of them scores.
    labels = Counter((tuple(sample["prompt_tokens"]), sample["label"]) for sample in samples)
    blind = sum(max(n for (own, _), n in labels.items() if own == tokens) for tokens in {own for own, _ in labels})
    assert first["eval/test"] < blind / len(samples) < 0.45
    assert steps[-1]["eval/test"] > 0.8
    assert {row["train/train_rollout_logprob_max_diff"] for row in steps} == {0}
    assert all(row["train/checked_tokens"] == row["train/sampled_tokens"] > 0 for row in steps)


def test_a_killed_run_resumes_to_the_same_bytes(folder, unbroken, device):
    out = folder / f"killed-{device.type}"
    with training(folder, out, device) as running:
        running.wait_until(lambda: checkpoint_paths(out) and (out / "samples/step-000023.jsonl").exists(), timeout=900)
        running.process.kill()
        running.wait_for_orphans()
    assert len(list(out.glob("samples/*"))) < len(list(unbroken.glob("samples/*")))
    with training(folder, out, device) as running:
        running.finish(timeout=900)
    assert "adapter/adapter_model.safetensors" in outcome(out)
    assert outcome(out) == outcome(unbroken)
