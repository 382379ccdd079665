"""The commands as users type them, with Ray, on the CPU."""

import json
import random
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from itertools import batched
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from lockstep.launch.settings.resolve import DEMO
from lockstep.rl.errors import UserError
from lockstep.rl.formats.hub import locate
from lockstep.rl.formats.run_checkpoint import checkpoint_paths, read_checkpoint
from lockstep.rl.run.status import Status, read_status
from tests import peft_reference
from tests.launch.faults import strike
from tests.launch.isolated import LOCKSTEP, ROOT, Isolated
from tests.launch.taught import with_model_of
from tests.rl.report.folders import page_data
from tests.runs import contents, read_jsonl, wandb_history, wandb_records, without_timings

LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}
DIFFERENCE = "train/train_rollout_logprob_max_diff"


def held_out(out):
    return [row["eval/heldout"] for row in read_jsonl(out / "metrics.jsonl") if "eval/heldout" in row]


def history(out, last_step=DEMO.steps):
    """A run's samples, checkpoints and metrics up to a step."""
    files = contents(out)
    metrics = [row for row in files.pop("metrics") if row["step"] <= last_step]
    steps = {name: re.search(r"step-(\d+)", name) for name in files}
    return metrics, {name: files[name] for name, step in steps.items() if step and int(step[1]) <= last_step}


def copy_of_checkout(destination):
    for name in ("launch", "lockstep", "rl", "rollout", "trainer"):
        shutil.copytree(ROOT / name, destination / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, destination)
    return destination


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    (folder / "trainer.py").write_text("raise ImportError('a file of the user, not the package')")
    with Isolated(["lockstep", "train"], folder) as command:
        command.wait_until((folder / "runs/demo/checkpoints").exists)
        network = command.listening_addresses(), command.packets_for_elsewhere()
        live_report = page_data(folder / "runs/demo")
        output = command.finish()
        left = command.alive() + command.litter()
        return SimpleNamespace(out=folder / "runs/demo", output=output, network=network, left=left, live=live_report)


def test_the_demo_learns_exactly_and_says_what_it_is(demo):
    scores = held_out(demo.out)
    assert 0.1 < scores[0] < scores[-1] - 0.4
    assert [row[DIFFERENCE] for row in read_jsonl(demo.out / "metrics.jsonl")[1:]] == [0] * DEMO.steps
    assert any(name.endswith("qweight") for name in load_file(demo.out / "demo/model/model.safetensors"))
    assert "This is the demo" in demo.output and "lockstep train --model" in demo.output
    assert "Traceback" not in demo.output and "arning" not in demo.output


def test_its_report_says_that_it_runs_and_then_that_it_has_finished(demo):
    assert [page["banner"]["title"] for page in (demo.live, page_data(demo.out))] == ["Running", "Finished"]


def test_the_demo_stays_finished_when_a_release_changes_its_file(demo):
    assert "reward's file" not in read_checkpoint(checkpoint_paths(demo.out)[0]).digests


def test_its_cluster_stays_on_loopback_and_leaves_nothing(demo):
    addresses, attempts = demo.network
    assert addresses and addresses <= LOOPBACK
    assert attempts == 0 and demo.left == []


@torch.no_grad()
def test_peft_reproduces_the_runs_logprobs_from_its_adapter(demo, tmp_path):
    samples = read_jsonl(demo.out / f"eval/step-{DEMO.steps:06}-heldout.jsonl")[:100]
    dense = peft_reference.dense_copy(demo.out / "demo/model", tmp_path / "dense")
    fp32, bf16 = (peft_reference.load(dense, demo.out / "adapter", dtype) for dtype in (torch.float32, torch.bfloat16))

    def score(model):
        return torch.cat(
            [peft_reference.logprobs(model, s["prompt_tokens"], s["response_tokens"], 1.0) for s in samples]
        )

    ours = torch.tensor([logprob for sample in samples for logprob in sample["logprobs"]])
    wanted = score(fp32)
    error = (ours - wanted).abs().mean()
    assert error < 1.5 * (score(bf16) - wanted).abs().mean()
    with fp32.disable_adapter():
        assert (ours - score(fp32)).abs().mean() > 50 * error


@pytest.mark.timeout(900)
def test_lost_workers_and_a_kill_during_a_save_end_in_the_same_files_and_wandb_run(demo, tmp_path):
    out = with_model_of(demo.out, tmp_path / "run")
    train = [*LOCKSTEP, "train", "--out", out, "--steps", "40"]
    with Isolated(train, tmp_path) as command:
        for fault in ("scheduler", "trainer"):
            strike(command, fault, random.Random(0))
        command.wait_until(lambda: "step 39/" in command.log.read_text())
        command.wait_until(lambda: any(out.glob("checkpoints/*step-000040*")), every=0.002)
        command.process.kill()
        assert command.log.read_text().count("Replacing it") == 2
        deadline = time.monotonic() + 20
        while command.alive() and time.monotonic() < deadline:
            time.sleep(0.5)
        assert command.alive() + command.litter() == []
    assert read_status(out) == Status("killed")
    with Isolated(train, tmp_path) as command:
        assert "Resuming after step" in command.finish()
    assert history(out) == history(demo.out, last_step=40)

    records = sorted(out.glob("wandb/offline-run-*/*.wandb"))
    assert len(records) == 2 and records[0].name == records[1].name
    assert wandb_history(records[1]) == read_jsonl(out / "metrics.jsonl")
    axes = {r.metric.glob_name: r.metric.step_metric for r in wandb_records(records[1]) if r.HasField("metric")}
    assert (axes["train/*"], axes["rollout/*"], axes["eval/*"]) == ("train/step", "rollout/step", "eval/step")


def test_from_a_wheel_at_learning_rate_zero_nothing_moves_and_sigterm_to_every_process_saves(demo, tmp_path):
    source = copy_of_checkout(tmp_path / "source")
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=source, check=True, timeout=120)
    shutil.unpack_archive(next(source.glob("dist/*.whl")), site, "zip")
    out = with_model_of(demo.out, tmp_path / "run")
    script = f"import sys, lockstep.launch.cli as cli; "
    script += f"assert cli.__file__.startswith('{site}'); sys.exit(cli.main())"
    flags = ["train", "--out", out, "--lr", "0", "--eval-every", "3", "--save-every", "0"]
    with Isolated([sys.executable, "-c", script, *flags], tmp_path, PYTHONPATH=str(site)) as command:
        command.wait_until(lambda: "step 4/" in command.log.read_text())
        for process in command.alive():  # as `scancel` does
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        assert command.process.wait(15) == 143, command.log.read_text()
        assert command.alive() + command.litter() == []
    last = read_checkpoint(checkpoint_paths(out)[0]).position.step
    assert read_jsonl(out / "metrics.jsonl")[-1]["step"] <= last < DEMO.steps and last >= 4
    assert page_data(out)["banner"]["title"] == "Interrupted"
    assert len(held_out(out)) >= 2 and set(held_out(out)) == {held_out(demo.out)[0]}


START_HEAD = """set -e
echo '{}' > ~/ray_bootstrap_config.yaml  # else the dashboard asks cloud metadata addresses where it is
ray get-auth-token --generate > /dev/null
ray start --head --block --disable-usage-stats --object-store-memory 200000000 > head.log 2>&1 &
for second in $(seq 120); do ray job list > /dev/null 2>&1 && break; sleep 1; done
"""


def submit(arguments, folder):
    (folder / ".gitignore").write_text("/runs/\n/home/\n*.log\n")
    offline = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    script = f"{START_HEAD}ray job submit {arguments}"
    with Isolated(["bash", "-c", script], folder, RAY_API_SERVER_ADDRESS="http://127.0.0.1:8265", **offline) as command:
        assert command.finish(800).count("succeeded") == 1


@pytest.mark.timeout(900)
def test_ray_job_submit_as_written(demo, tmp_path):
    folder = copy_of_checkout(tmp_path / "checkout")
    out = shutil.copytree(demo.out, folder / "runs/demo")
    shutil.rmtree(checkpoint_paths(out)[0])  # so that the job has the last twenty steps to take
    shutil.rmtree(out / "adapter")
    (out / "run.json").unlink()
    submit("launch/qwen35_lora_rl.py", folder)
    assert contents(out) == contents(demo.out)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_ray_job_submit_with_a_working_directory(demo, tmp_path):
    folder = copy_of_checkout(tmp_path / "checkout")
    out = with_model_of(demo.out, folder / "home/lockstep/runs/uploaded")
    submit("--working-dir . -- python launch/qwen35_lora_rl.py --steps 2 --out runs/uploaded", folder)
    assert read_jsonl(out / "samples/step-000002.jsonl") == read_jsonl(demo.out / "samples/step-000002.jsonl")


@pytest.mark.slow
def test_two_steps_of_smollm2_on_gsm8k(real, tmp_path):
    try:
        model = locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    except UserError as error:
        pytest.skip(f"needs the hub: {error}")
    # In responses this short the example's reward would be 0 throughout, and the adapter would stay zero.
    (tmp_path / "reward.py").write_text(
        "from examples.gsm8k_reward import reward as gsm8k\n"
        "def reward(sample): return gsm8k(sample) | {'variety': len(set(sample.response)) / 100}"
    )
    data = ["--data", real / "data/gsm8k/train.jsonl", "--eval-data", real / "data/gsm8k/test.jsonl"]
    small = "--steps 2 --prompts-per-step 2 --samples-per-prompt 3 --max-new-tokens 24 --eval-prompts 2".split()
    flags = ["--model", model, *data, *small, "--reward", "reward.py:reward", "--out", "run"]
    with Isolated(
        [*LOCKSTEP, "train", ROOT / "examples/smollm2_gsm8k.toml", *flags], tmp_path, PYTHONPATH=str(ROOT)
    ) as command:
        command.finish()
    steps = read_jsonl(tmp_path / "run/metrics.jsonl")[1:]
    assert [(row[DIFFERENCE], row["train/grad_norm"] > 0) for row in steps] == [(0, True)] * 2
    assert {"eval/test/format", "eval/test/correct"} <= steps[-1].keys()

    samples = read_jsonl(tmp_path / "run/eval/step-000002-test.jsonl")
    peft = peft_reference.load(model, tmp_path / "run/adapter", torch.float32)
    for sample in samples:
        wanted = peft_reference.logprobs(peft, sample["prompt_tokens"], sample["response_tokens"], 0.7)
        assert (torch.tensor(sample["logprobs"]) - wanted).abs().mean() < 0.06


SCRIPT = """import json, sys, lockstep
def sorts(sample): return sample.response == sample.label
run = lockstep.train(reward=sorts, steps=2, out="run")
scores = lockstep.evaluate(sys.argv[1], eval_samples_per_prompt=4, eval_prompts=50, out="scores")
json.dump({"metrics": run.metrics, "scores": scores}, open("result.json", "w"))
"""


@pytest.mark.slow
def test_python_trains_as_the_command_does_and_then_evaluates(demo, tmp_path):
    out = with_model_of(demo.out, tmp_path / "run")
    (tmp_path / "script.py").write_text(SCRIPT)
    with Isolated([sys.executable, "script.py", demo.out / "config.toml"], tmp_path) as command:
        command.finish()
        assert command.alive() == []
    result = json.loads((tmp_path / "result.json").read_text())
    assert without_timings(result["metrics"][:2]) == without_timings(read_jsonl(demo.out / "metrics.jsonl")[:2])
    assert read_jsonl(out / "samples/step-000002.jsonl") == read_jsonl(demo.out / "samples/step-000002.jsonl")

    scored = read_jsonl(tmp_path / "scores/eval/step-000000-heldout.jsonl")
    in_training = read_jsonl(demo.out / f"eval/step-{DEMO.steps:06}-heldout.jsonl")[:50]
    assert [s["logprobs"] for s in scored[::4]] == [s["logprobs"] for s in in_training]
    passed = sum(any(sample["reward"] for sample in group) for group in batched(scored, 4))
    assert result["scores"]["eval/heldout/pass@4"] == passed / 50 > result["scores"]["eval/heldout/pass@1"]
    assert (tmp_path / "scores/report.html").exists() and (out / "report.html").exists()
