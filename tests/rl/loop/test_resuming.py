"""What a folder that holds a run accepts, records and refuses."""

import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from lockstep.launch.settings.resolve import parse_settings
from lockstep.rl.config import LoraConfig, RolloutConfig
from lockstep.rl.errors import UserError
from lockstep.rl.formats.run_checkpoint import read_checkpoint
from lockstep.rl.run.changes import Change, read_changes
from lockstep.rl.run.folder import RunFolder
from lockstep.rl.run.resume import with_stored_settings
from lockstep.rl.run.status import Status, locked, read_status
from lockstep.rl.task.task import open_task
from tests.models import edited_copy, make_model
from tests.runs import contents, read_jsonl


def open_folder(config):
    with open_task(config) as task:
        return RunFolder(config, task.policy_model.checkpoint, task.policy_model.adapter, task.digests())


def test_a_larger_steps_extends_the_run_past_a_torn_line(run, unbroken, tmp_path):
    run(tmp_path, steps=3)
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 4, "rollo')
    run(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/step-000003")
    assert contents(tmp_path) == contents(unbroken)


@pytest.mark.parametrize(
    ("damaged", "content"), [("state.json", None), ("exp_avg-00001.safetensors", None), ("state.json", b"null")]
)
def test_a_half_written_checkpoint_is_skipped_and_kept(run, unbroken, tmp_path, damaged, content):
    out = shutil.copytree(unbroken, tmp_path / "run")
    path = out / "checkpoints/step-000004" / damaged
    path.write_bytes(content or path.read_bytes()[:200])
    run(out)
    (kept,) = out.glob("checkpoints/damaged-*")
    shutil.rmtree(kept)
    assert contents(out) == contents(unbroken)


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_another_model_or_adapter_shape_is_refused_and_nothing_changes(unbroken, config, tmp_path, has_checkpoint):
    out = shutil.copytree(unbroken, tmp_path / "run")
    if not has_checkpoint:  # as after a kill before the first
        shutil.rmtree(out / "checkpoints")
        shutil.rmtree(out / "adapter")
        (out / "run.json").write_text(json.dumps(json.loads((out / "run.json").read_text()) | {"saved_step": 0}))
    before = contents(out)
    same = replace(config, out=str(out))
    for change, message in [
        ({"model": str(make_model(tmp_path / "other", "real-heads", "awq", seed=1))}, "another model"),
        ({"lora": replace(config.lora, rank=8)}, "had rank 4 and alpha 8, now rank 8"),
        ({"lora": replace(config.lora, alpha=4.0)}, "now rank 4 and alpha 4"),
        ({"lora": LoraConfig(rank=4, alpha=8.0, targets=("q_proj",))}, "now no adapter"),
    ]:
        with pytest.raises(UserError, match=message):
            open_folder(replace(same, **change))
    moved = open_folder(replace(same, model=str(shutil.copytree(config.model, tmp_path / "moved"))))
    assert moved.identity.wandb_id == json.loads((out / "run.json").read_text())["wandb_id"]
    assert contents(out) == before


def test_a_checkpoint_from_a_later_release_is_refused_not_skipped(unbroken, config, tmp_path):
    path = shutil.copytree(unbroken, tmp_path / "run") / "checkpoints/step-000004/state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="format 99"):
        open_folder(replace(config, out=str(tmp_path / "run")))


def test_a_folder_in_use_or_with_other_files_is_refused(config, tmp_path):
    with locked(tmp_path), pytest.raises(UserError, match="Another run is using"), locked(tmp_path):
        pass
    (tmp_path / "adapter").mkdir()
    with pytest.raises(UserError, match="its adapter would be lost"):
        open_folder(replace(config, out=str(tmp_path)))


def test_the_split_stays_with_the_run_until_the_user_changes_it(unbroken, config, tmp_path):
    again = replace(config, out=str(shutil.copytree(unbroken, tmp_path / "run")), split=None)
    sharded = replace(again, rollout=RolloutConfig(tp=2))
    assert open_folder(again).config.split == 1
    with pytest.raises(UserError, match=r"cuts its sums into 1 parts.*Pass --split 2"):
        open_folder(sharded)
    assert open_folder(replace(sharded, split=2)).config.split == 2
    assert open_folder(replace(sharded, out=str(tmp_path / "new"))).config.split == 2


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "changes.json"])
@pytest.mark.parametrize("content", ["null\n", "[1]\n", '{"format": "x"}\n'])
def test_a_file_that_holds_something_else_is_named(unbroken, config, tmp_path, name, content):
    out = shutil.copytree(unbroken, tmp_path / "run")
    (out / name).write_text(content)
    with pytest.raises(UserError, match=name):
        open_folder(replace(config, out=str(out))).rewind()


@pytest.mark.parametrize("deleted", [["checkpoints"], ["checkpoints", "adapter"], ["checkpoints/step-000004"]])
def test_a_run_whose_last_checkpoint_was_deleted_is_refused_and_nothing_changes(run, unbroken, tmp_path, deleted):
    out = shutil.copytree(unbroken, tmp_path / "run")
    for name in deleted:
        shutil.rmtree(out / name)
    before = contents(out)
    with pytest.raises(UserError, match="gone"):
        run(out)
    assert contents(out) == before


def test_deleting_run_json_too_goes_back_to_an_earlier_checkpoint(run, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    shutil.rmtree(out / "checkpoints/step-000004")
    by_its_folder = parse_settings([str(out)])
    (out / "run.json").unlink()
    assert parse_settings([str(out)]) == by_its_folder
    assert contents(run(out)) == contents(unbroken)


@pytest.fixture
def moved(config, tmp_path):
    """The settings for a copy of the task's files, which a test may change."""
    folder = shutil.copytree(Path(config.data[0]).parent, tmp_path / "task")
    return dict(
        data=str(folder / "train.jsonl"), eval_data=(str(folder / "test.jsonl"),), reward=f"{folder}/reward.py:reward"
    )


def test_a_finished_run_takes_moved_files_and_other_limits_for_the_same_run(run, unbroken, moved, tmp_path, said):
    out = run(shutil.copytree(unbroken, tmp_path / "run"), timeout=99.0, eval_every=1, **moved)
    assert contents(out) == contents(unbroken) and read_changes(out) == []
    assert any("eval/test went from" in line for line in said)


@pytest.mark.parametrize(
    ("change", "edited", "named"),
    [
        ({"lr": 0.5}, None, "--lr changed from 0.001 to 0.5"),
        ({"eval_temperature": 0.0}, None, "--eval-temperature changed from none to 0.0"),
        ({"steps": 3}, None, "beyond --steps 3"),
        ({}, "train.jsonl", "the training data changed"),
        ({}, "test.jsonl", "the evaluation file test changed"),
        ({}, "reward.py", "the reward's file changed"),
    ],
)
def test_a_finished_run_with_other_settings_or_files_is_refused(run, unbroken, moved, tmp_path, change, edited, named):
    out = shutil.copytree(unbroken, tmp_path / "run")
    if edited:
        with (tmp_path / "task" / edited).open("a") as file:
            file.write('\n{"prompt": "another"}\n')  # a row, and also a statement
    with pytest.raises(UserError, match=named):
        run(out, **moved | change)
    assert contents(out) == contents(unbroken) and read_status(out) == Status("finished")


def test_a_change_in_a_file_that_the_reward_imports_is_noticed(run, tmp_path):
    (tmp_path / "grading_rules.py").write_text("BONUS = 1")
    (tmp_path / "graded.py").write_text("from grading_rules import BONUS\ndef reward(sample): return BONUS")
    settings = dict(reward=f"{tmp_path}/graded.py:reward", steps=1, eval_data=())
    run(tmp_path / "run", **settings)
    (tmp_path / "grading_rules.py").write_text("BONUS = 20")
    with pytest.raises(UserError, match="has finished, and since then"):
        run(tmp_path / "run", **settings)


def test_an_extended_run_records_a_change_and_compares_no_scores_across_it(run, unbroken, tmp_path, said):
    out = run(shutil.copytree(unbroken, tmp_path / "run"), steps=5, lr=0.5)
    assert read_changes(out) == [Change(4, "--lr changed from 0.001 to 0.5")]
    assert "--lr changed from 0.001 to 0.5" in (out / "report.html").read_text()
    assert not any("went from" in line for line in said) and any("eval/test is" in line for line in said)
    assert read_changes(run(out, steps=6, lr=0.5)) == [Change(4, "--lr changed from 0.001 to 0.5")]


def test_a_change_that_no_saved_step_ran_under_is_forgotten(unbroken, config, tmp_path):
    longer = replace(config, out=str(shutil.copytree(unbroken, tmp_path / "run")), steps=9)
    open_folder(replace(longer, lr=0.5)).rewind()
    assert len(read_changes(tmp_path / "run")) == 1
    open_folder(longer).rewind()
    assert read_changes(tmp_path / "run") == []


def test_a_reward_that_is_repaired_for_the_last_evaluation_finishes_the_run(run, tmp_path):
    outage = tmp_path / "outage"
    source = f"import os\ndef reward(sample): return sample.seed % 7 / (not os.path.exists({str(outage)!r}))"
    (tmp_path / "brittle.py").write_text(source)
    settings = dict(reward=f"{tmp_path}/brittle.py:reward", steps=1)
    with pytest.raises(UserError, match="the evaluation test"):
        run(tmp_path / "run", announce=lambda phase: phase == "train" and outage.touch(), **settings)
    (tmp_path / "brittle.py").write_text("def reward(sample): return 1")
    for _ in range(2):
        assert read_changes(run(tmp_path / "run", **settings)) == [Change(0, "the reward's file changed")]


def test_a_resume_keeps_the_targets_and_the_revision_that_the_run_began_with(unbroken, config, tmp_path):
    path = shutil.copytree(unbroken, tmp_path / "run") / "checkpoints/step-000004/state.json"
    state = json.loads(path.read_text())
    state["settings"] |= {"model": "lab/model", "revision": "a1b2"}
    path.write_text(json.dumps(state))
    again = replace(config, out=str(tmp_path / "run"), model="lab/model", lora=LoraConfig())
    assert with_stored_settings(again) == replace(again, revision="a1b2", lora=LoraConfig(targets=("all-linear",)))
    assert with_stored_settings(replace(again, revision="c3")).revision == "c3"
    assert with_stored_settings(replace(again, model="other/model")).revision is None


def test_one_changed_weight_anywhere_is_another_model(unbroken, config, tmp_path):
    def change_the_last_token(tensors):
        tensors["model.embed_tokens.weight"][-1, -1] += 1

    changed = edited_copy(Path(config.model), tmp_path / "changed", change_the_last_token)
    with pytest.raises(UserError, match="another model"):
        open_folder(replace(config, out=str(unbroken), model=str(changed)))


def interrupting(wanted, out, num_rows):
    def announce(phase):
        if phase == wanted and len(read_jsonl(out / "metrics.jsonl")) == num_rows:
            signal.raise_signal(signal.SIGINT)

    return announce


def test_a_run_that_lacks_only_its_last_evaluation_takes_no_other_training_settings(run, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, steps=1, announce=interrupting("evaluating test", tmp_path, 1))
    with pytest.raises(UserError, match="--lr changed"):
        run(tmp_path, steps=1, lr=0.5)
    assert "eval/test" in read_jsonl(run(tmp_path, steps=1) / "metrics.jsonl")[-1]


def test_a_stopped_run_keeps_its_checkpoint_and_is_evaluated_if_that_step_becomes_its_last(run, tmp_path):
    out = tmp_path / "stopped"
    with pytest.raises(KeyboardInterrupt):
        run(out, announce=interrupting("sampling", out, 2), unsaved_seconds=0)
    assert not read_checkpoint(out / "checkpoints/step-000001").is_temporary
    assert contents(run(out, steps=1)) == contents(run(tmp_path / "short", steps=1))


def test_a_checkpoint_whose_files_were_deleted_counts_as_deleted(run, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    (out / "checkpoints/step-000004/exp_avg-00001.safetensors").unlink()
    with pytest.raises(UserError, match=r"step 4 .* is gone"):
        run(out)


def test_extending_a_run_with_a_decay_is_a_change_of_its_schedule(run, tmp_path):
    for steps in (1, 2):
        run(tmp_path, steps=steps, lr_decay="linear", eval_data=())
    assert read_changes(tmp_path) == [Change(1, "--lr-decay-steps changed from 1 to 2")]


def test_a_starting_adapters_base_is_checked_when_a_run_begins_and_not_again(run, unbroken, tmp_path):
    adapter = shutil.copytree(unbroken / "adapter", tmp_path / "adapter")
    origin = json.loads((adapter / "lockstep.json").read_text())
    (adapter / "lockstep.json").write_text(json.dumps(origin | {"base_digest": "another"}))
    settings = dict(adapter=str(adapter), eval_data=())
    with pytest.raises(UserError, match="--other-base"):
        run(tmp_path / "run", steps=1, **settings)
    run(tmp_path / "run", steps=1, other_base=True, **settings)
    assert "other_base = false" in (run(tmp_path / "run", steps=2, **settings) / "config.toml").read_text()
