"""The commands and programs as users type them, with Ray, on the CPU.

Most of the time goes into starting the engines, so each start serves several checks.
"""

import json
import random
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from itertools import batched
from pathlib import Path
from statistics import fmean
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


def copy_of_checkout(destination):
    for name in (".editable", "launch", "lockstep", "rl", "rollout", "trainer"):
        shutil.copytree(ROOT / name, destination / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, destination)
    return destination


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    for name in ("trainer", "dl", *sys.stdlib_module_names):  # a library imports `dl` if there is one
        (folder / f"{name}.py").write_text("raise SystemExit('a script of the user, not the library')")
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
def peft_errors(samples, model, adapter, scratch):
    """The mean distance from PEFT's fp32 logprobs: of the samples' own, of PEFT's in bf16, and of the bare model's."""
    dense = peft_reference.dense_copy(model, scratch / "dense")
    fp32 = peft_reference.load(dense, adapter, torch.float32)
    bf16 = peft_reference.load(dense, adapter, torch.bfloat16)

    def score(peft):
        return torch.cat(
            [peft_reference.logprobs(peft, one["prompt_tokens"], one["response_tokens"], 1.0) for one in samples]
        )

    ours = torch.tensor([logprob for sample in samples for logprob in sample["logprobs"]])
    wanted = score(fp32)
    with fp32.disable_adapter():
        bare = score(fp32)
    return SimpleNamespace(
        ours=(ours - wanted).abs().mean(),
        bf16=(score(bf16) - wanted).abs().mean(),
        bare_model=(bare - wanted).abs().mean(),
    )


def test_peft_reproduces_the_runs_logprobs_from_its_adapter(demo, tmp_path):
    samples = read_jsonl(demo.out / f"eval/step-{DEMO.steps:06}-heldout.jsonl")[:100]
    errors = peft_errors(samples, demo.out / "demo/model", demo.out / "adapter", tmp_path)
    assert errors.ours < 1.5 * errors.bf16
    assert errors.bare_model > 50 * errors.ours


@pytest.fixture(scope="module")
def program(demo, tmp_path_factory):
    """What `policy_program.py` saw, and its folder."""
    folder = tmp_path_factory.mktemp("program")
    script = shutil.copy(Path(__file__).with_name("policy_program.py"), folder)
    with Isolated([sys.executable, script, demo.out, ROOT / "examples/grpo_loop.py"], folder) as command:
        output = command.finish()
        left = command.alive()
    seen = json.loads((folder / "seen.json").read_text())
    return SimpleNamespace(folder=folder, output=output, left=left, **seen)


@pytest.mark.slow
def test_a_loop_of_ones_own_is_exact_and_makes_the_rewarded_responses_likelier(program):
    step = program.first_step
    assert step["trainer_logprobs"] == step["sampled_logprobs"]
    assert step["num_checked"] == sum(map(len, step["sampled_logprobs"]))
    assert step["loss_afterwards"] < step["loss_before"] == pytest.approx(step["reported_loss"])
    assert step["weight_versions"] == [0, 1]
    assert "Traceback" not in program.output
    assert program.left == []


@pytest.mark.slow
def test_optim_step_refuses_after_a_wrong_logprob_and_training_goes_on(program):
    refusal = program.refusal
    assert "disagree at sample 2, response token 1" in refusal["message"]
    assert refusal["state_before"] == refusal["state_refused"] != refusal["state_trained"]


@pytest.mark.slow
def test_a_loaded_policy_takes_the_same_next_step(program):
    resumption = program.resumption
    assert resumption["state_saved"] == resumption["state_loaded"] != resumption["state_stepped"]
    assert resumption["state_stepped"] == resumption["state_stepped_again"]


def printed_rewards(output):
    return [float(reward) for reward in re.findall(r"step \d+  reward (\S+)", output)]


@pytest.mark.slow
def test_the_examples_loop_goes_on_from_a_run_and_peft_reproduces_the_saved_policy(program, demo, tmp_path):
    rewards = printed_rewards(program.output)
    assert len(rewards) == 3
    assert min(rewards) > held_out(demo.out)[0] + 0.3
    errors = peft_errors(program.last_samples, demo.out / "demo/model", program.folder / "last/adapter", tmp_path)
    assert errors.ours < 1.5 * errors.bf16
    assert errors.bare_model > 10 * errors.ours


@pytest.mark.slow
def test_the_example_loop_learns_the_demos_task(demo, tmp_path):
    with Isolated([sys.executable, ROOT / "examples/grpo_loop.py", demo.out / "demo/model"], tmp_path) as command:
        output = command.finish()
    rewards = printed_rewards(output)
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.4
    assert (tmp_path / "runs/grpo-loop/adapter/adapter_model.safetensors").exists()


USERS_FILES = {  # named like the four folders of the checkout
    "rl/__init__.py": "def same(first, second): return first == second",
    "trainer.py": "def label(sample): return sample.label",
    "rollout.py": "def response(sample): return sample.response",
    "launch.py": "score = float",
    "grading.py": "import launch, rl, rollout, trainer\n"
    "def reward(sample): return launch.score(rl.same(rollout.response(sample), trainer.label(sample)))",
}
# With -c the user's folder comes first on the path, as it does for a script of theirs.
INSTALLED_LOCKSTEP = """import os, sys
from lockstep.launch import cli
assert cli.__file__.startswith(os.environ["PYTHONPATH"]), cli.__file__
sys.exit(cli.main())
"""


def train_among_the_users_files(site, folder, flags):
    """Start the demo from the Lockstep in `site`, with a reward that imports USERS_FILES and scores as the demo's."""
    (folder / "rl").mkdir()
    for name, source in USERS_FILES.items():
        (folder / name).write_text(source)
    arguments = ["train", "--out", "run", "--reward", "grading.py:reward", *flags.split()]
    return Isolated([sys.executable, "-c", INSTALLED_LOCKSTEP, *arguments], folder, PYTHONPATH=str(site))


def assert_holds_only_lockstep(site):
    names = sorted(path.name for path in site.iterdir())
    assert names == ["lockstep", f"lockstep_rl-{version('lockstep-rl')}.dist-info"]
    for name in ("launch", "rl", "rollout", "trainer"):
        installed = site / "lockstep" / name
        assert not installed.is_symlink()
        assert files_below(installed) == files_below(ROOT / name)


def files_below(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {path.relative_to(folder) for path in paths}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The folder that the wheel unpacks to."""
    source = copy_of_checkout(tmp_path_factory.mktemp("source"))
    site = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=source, check=True, timeout=120)
    (archive,) = source.glob("dist/*.whl")
    shutil.unpack_archive(archive, site, "zip")
    return site


def test_the_wheel_holds_only_lockstep(wheel):
    assert_holds_only_lockstep(wheel)


@pytest.mark.slow
def test_from_a_wheel_at_learning_rate_zero_nothing_moves_and_sigterm_to_every_process_saves(demo, wheel, tmp_path):
    out = with_model_of(demo.out, tmp_path / "run")
    with train_among_the_users_files(wheel, tmp_path, "--lr 0 --eval-every 2 --save-every 0") as command:
        command.wait_until(lambda: "step 3/" in command.log.read_text())
        for process in command.alive():  # as `scancel` does
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        assert command.process.wait(15) == 143, command.log.read_text()
        assert command.alive() + command.litter() == []
    saved_step = read_checkpoint(checkpoint_paths(out)[0]).position.step
    assert 3 <= read_jsonl(out / "metrics.jsonl")[-1]["step"] <= saved_step < DEMO.steps
    assert page_data(out)["banner"]["title"] == "Interrupted"
    assert read_jsonl(out / "samples/step-000001.jsonl") == read_jsonl(demo.out / "samples/step-000001.jsonl")
    assert len(held_out(out)) >= 2
    assert set(held_out(out)) == {held_out(demo.out)[0]}


@pytest.mark.slow
def test_from_a_git_url_a_run_trains_among_the_users_files(demo, tmp_path):
    source = copy_of_checkout(tmp_path / "source")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--quiet", "--message", "Lockstep"]):
        subprocess.run([*git, *arguments], cwd=source, check=True, timeout=60)
    site = tmp_path / "site"
    uv = shutil.which("uv") or ROOT / ".tools/bin/uv"  # as the Makefile finds it
    options = ["--no-deps", "--no-build-isolation", "--no-cache", "--python", sys.executable, "--target", site]
    subprocess.run([uv, "pip", "install", *options, f"git+{source.as_uri()}"], check=True, timeout=300)
    shutil.rmtree(site / "bin")  # the command, and uv's lock, are not part of the package
    (site / ".lock").unlink(missing_ok=True)
    assert_holds_only_lockstep(site)

    out = with_model_of(demo.out, tmp_path / "run")
    with train_among_the_users_files(site, tmp_path, "--steps 2") as command:
        command.finish()
    assert read_jsonl(out / "samples/step-000002.jsonl") == read_jsonl(demo.out / "samples/step-000002.jsonl")


START_HEAD = """set -e
echo '{}' > ~/ray_bootstrap_config.yaml  # else the dashboard asks cloud metadata addresses where it is
ray get-auth-token --generate > /dev/null
ray start --head --block --disable-usage-stats --object-store-memory 200000000 > head.log 2>&1 &
for second in $(seq 120); do ray job list > /dev/null 2>&1 && break; sleep 1; done
"""


def submit(arguments, folder):
    """Run a job on a head of its own, and return the job's output."""
    (folder / ".gitignore").write_text("/runs/\n/home/\n*.log\n")
    offline = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    script = f"{START_HEAD}ray job submit {arguments}"
    with Isolated(["bash", "-c", script], folder, RAY_API_SERVER_ADDRESS="http://127.0.0.1:8265", **offline) as command:
        output = command.finish(800)
    assert output.count("succeeded") == 1, output
    return output


@pytest.mark.timeout(1200)
def test_after_a_lost_trainer_and_a_kill_during_a_save_ray_job_submit_ends_in_the_same_files(demo, tmp_path):
    folder = copy_of_checkout(tmp_path / "checkout")
    out = shutil.copytree(demo.out, folder / "runs/demo")
    shutil.rmtree(checkpoint_paths(out)[0])  # which leaves the last twenty steps to take
    shutil.rmtree(out / "adapter")
    (out / "run.json").unlink()

    with Isolated([*LOCKSTEP, "train", "--save-every", "75"], folder) as command:
        strike(command, "trainer", random.Random(0))  # test_scale.py has every other fault
        command.wait_until(lambda: "step 74/" in command.log.read_text())
        command.wait_until(lambda: any(out.glob("checkpoints/*step-000075*")), every=0.002)
        command.process.kill()
        assert command.log.read_text().count("Replacing it") == 1
        command.wait_for_orphans()
        assert command.alive() + command.litter() == []
    assert read_status(out) == Status("killed")

    assert "Resuming after step" in submit("launch/qwen35_lora_rl.py", folder)
    shutil.rmtree(out / "checkpoints/step-000075", ignore_errors=True)  # if the kill came after it was whole
    assert contents(out) == contents(demo.out)

    records = sorted(out.glob("wandb/offline-run-*/*.wandb"))
    assert [record.name for record in records] == [records[0].name] * 3
    assert wandb_history(records[-1]) == read_jsonl(out / "metrics.jsonl")
    metrics = [record.metric for record in wandb_records(records[-1]) if record.HasField("metric")]
    axes = {metric.glob_name: metric.step_metric for metric in metrics}
    assert (axes["train/*"], axes["rollout/*"], axes["eval/*"]) == ("train/step", "rollout/step", "eval/step")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_ray_job_submit_with_a_working_directory(demo, tmp_path):
    folder = copy_of_checkout(tmp_path / "checkout")
    out = with_model_of(demo.out, folder / "home/lockstep/runs/uploaded")
    with (folder / "trainer/trainer.py").open("a") as source:  # which only the trainer's worker imports
        source.write('print("The trainer is", __file__, flush=True)\n')
    output = submit("--working-dir . -- python launch/qwen35_lora_rl.py --steps 2 --out runs/uploaded", folder)
    assert re.search(r"The trainer is \S+/working_dir_files/", output), output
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
    assert [one["logprobs"] for one in scored[::4]] == [one["logprobs"] for one in in_training]
    passed = sum(any(sample["reward"] for sample in group) for group in batched(scored, 4))
    assert result["scores"]["eval/heldout/pass@4"] == passed / 50 > result["scores"]["eval/heldout/pass@1"]
    assert (tmp_path / "scores/report.html").exists() and (out / "report.html").exists()
