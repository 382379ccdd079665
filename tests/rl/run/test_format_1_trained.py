"""A run that commit 1e985b2 trained for two steps, with its model and data. It is never regenerated.

It was made by `lockstep train FLAGS --steps 2` in /data/odd, on the default targets of its day, and has moved since.
"""

import json
import shutil
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lockstep.launch.cli import main
from lockstep.launch.settings.resolve import parse_settings
from lockstep.rl.errors import UserError
from lockstep.rl.formats.run_checkpoint import read_checkpoint
from lockstep.rl.formats.weights import ModelSpec
from lockstep.rl.run.changes import Change, read_changes
from lockstep.rl.run.folder import RunFolder
from lockstep.rl.run.resume import with_stored_settings
from lockstep.rl.task.task import open_task
from tests.fakes import as_workers
from tests.hosts import Host, as_sampler, make_server, make_trainer
from tests.launch.isolated import Isolated
from tests.rl.report.folders import batches, page_data
from tests.runs import contents, read_jsonl, write_jsonl

STORED = Path(__file__).with_name("format-1-trained")
RUN = Path("runs/model-train-ad16ae")
FLAGS = (
    "--model model --data train.jsonl --eval-data test.jsonl --reward reward.py:reward --lora.rank 2 --lora.alpha 4 "
    "--prompts-per-step 2 --samples-per-prompt 3 --max-new-tokens 6 --max-prompt-tokens 40 --lr 1e-2 "
    "--wandb.mode disabled"
).split()
TRAIN = ["train", *FLAGS, "--out", str(RUN)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "odd"))
    return tmp_path / "odd"


@contextmanager
def hosted_workers(config, model, workload, with_sampler):
    """Stands in for `running_workers`, with real engines on the CPU and without Ray."""
    spec = ModelSpec(model.checkpoint.folder, model.adapter)
    cpu = torch.device("cpu")
    with closing(Host()) as trainer_host, closing(Host()) as sampler_host:
        trainer = make_trainer(trainer_host, spec, cpu, model.first_adapter(config.seed))
        server = make_server(sampler_host, spec, cpu, config.rollout, workload.context)
        yield as_workers(trainer, as_sampler(server))


def test_it_resumes_on_its_own_targets(monkeypatch, capsys):
    monkeypatch.setattr("lockstep.launch.commands.train.running_workers", hosted_workers)
    assert main([*TRAIN, "--steps", "3"]) == 0
    assert "Resuming after step 2" in capsys.readouterr().out
    rows = read_jsonl(RUN / "metrics.jsonl")
    assert rows[:3] == read_jsonl(STORED / RUN / "metrics.jsonl")
    assert (rows[3]["step"], rows[3]["train/train_rollout_logprob_max_diff"]) == (3, 0)
    untouched = {name: digest for name, digest in contents(STORED / RUN).items() if "step-" in name}
    assert untouched.items() <= contents(RUN).items()
    old, new = (read_checkpoint(RUN / f"checkpoints/step-00000{step}") for step in (2, 3))
    assert new.identity.adapter == old.identity.adapter and any("in_proj_a" in name for name in new.identity.adapter)
    assert (new.identity.wandb_id, new.trainer.num_updates) == (old.identity.wandb_id, 3)
    assert read_changes(RUN) == [Change(2, "Lockstep's rules for scoring changed")]


SCRIPT = f"""import json, lockstep
odd = lambda sample: sum(token % 2 for token in sample.response_tokens)
moved = dict(model="model", eval_data="test.jsonl", reward=odd)
scores = lockstep.evaluate("{RUN}/checkpoints/step-000002", **moved, eval_samples_per_prompt=2, out="scores")
json.dump(scores, open("scores.json", "w"))
"""


@pytest.mark.slow
def test_its_checkpoint_is_scored_as_it_was(folder):
    torchs_cache = str(folder / "torch")  # torch makes it on import, by default among the temporary files
    with Isolated([sys.executable, "-c", SCRIPT], folder, TORCHINDUCTOR_CACHE_DIR=torchs_cache) as command:
        command.finish()
        assert command.alive() + command.litter() == []
    scored = read_jsonl(folder / "scores/eval/step-000000-test.jsonl")
    for now, then in zip(scored[::2], read_jsonl(STORED / RUN / "eval/step-000002-test.jsonl"), strict=True):
        assert now["response_tokens"] == then["response_tokens"]
        assert now["logprobs"] == pytest.approx(then["logprobs"], abs=0.02)  # releases may round differently
    assert json.loads(Path("scores.json").read_text())["eval/test"] == sum(one["reward"] for one in scored) / 6


def test_the_same_command_finds_it_finished_and_another_is_refused(capsys):
    assert main([*TRAIN, "--steps", "2"]) == 0 and "already at step 2" in capsys.readouterr().out
    assert contents(RUN).items() >= contents(STORED / RUN).items() and read_changes(RUN) == []
    assert set(contents(RUN)) - set(contents(STORED / RUN)) == {"best/adapter_model.safetensors", "best/score.json"}
    assert main([*TRAIN, "--steps", "2", "--lr", "1"]) == 2 and "--lr changed" in capsys.readouterr().err


@pytest.mark.parametrize("deleted", [["checkpoints"], ["checkpoints", "adapter"]])
def test_without_its_checkpoints_it_is_not_started_again(capsys, deleted):
    for name in deleted:
        shutil.rmtree(RUN / name)
    assert main([*TRAIN, "--steps", "3"]) == 2 and "are gone" in capsys.readouterr().err
    assert read_jsonl(RUN / "metrics.jsonl") == read_jsonl(STORED / RUN / "metrics.jsonl")


def test_it_goes_on_if_it_died_between_its_last_metrics_and_their_checkpoint():
    (RUN / "config.toml").write_text((RUN / "config.toml").read_text().replace("\nsteps = 2", "\nsteps = 3"))
    write_jsonl(RUN / "metrics.jsonl", [{"step": 3}], mode="a")
    config = with_stored_settings(parse_settings([*TRAIN[1:], "--steps", "3"]))
    with open_task(config) as task:
        assert (
            RunFolder(config, task.policy_model.checkpoint, task.policy_model.adapter, task.digests()).position.step
            == 2
        )
        shutil.rmtree(RUN / "adapter")
        with pytest.raises(UserError, match="checkpoint of step 3"):
            RunFolder(config, task.policy_model.checkpoint, task.policy_model.adapter, task.digests())


@pytest.mark.parametrize("targets", [[], ["--lora.targets", "all-linear"]])
def test_its_command_still_names_its_folder(monkeypatch, folder, targets):
    monkeypatch.setattr(Path, "exists", lambda _: True)
    where_it_was = [flag if flag not in ("model", "train.jsonl") else f"/data/odd/{flag}" for flag in FLAGS]
    flags = [*where_it_was, "--reward", "/data/odd/reward.py:reward", *targets]
    assert parse_settings(flags).out == str(folder / RUN)


def test_it_reports():
    assert main(["report", str(RUN)]) == 0
    page = page_data(RUN)
    assert page["banner"]["title"] == "Status unknown" and list(batches(page)) == [1, 2]


def test_it_exports_and_its_adapter_is_known_to_belong_to_its_model(capsys):
    export = ["export", str(RUN), "--model", "model"]
    assert main([*export, "peft"]) == main([*export, "merged", "--merge"]) == 0
    exported, stored = (load_file(Path(name, "adapter_model.safetensors")) for name in ("peft", RUN / "adapter"))
    torch.testing.assert_close(exported, stored, rtol=0, atol=0)
    assert main(["verify", str(RUN), "--model", "model"]) == 0

    capsys.readouterr()
    moved = ["--eval-data", "test.jsonl", "--reward", "reward.py:reward"]
    assert main(["eval", str(RUN), "--model", "merged", *moved]) == 2
    assert "applied twice" in capsys.readouterr().err
