"""The loop on the real trainer and sampler: what it writes, and how it resumes."""

import json
import os
import shutil
from dataclasses import replace

import pytest

from rl.config import Config, LoraConfig, RolloutConfig, read_recipe
from rl.errors import UserError
from rl.loop import Loop
from rl.run.folder import RunFolder, locked
from rl.task import Task
from rollout.actor import start_sampler
from tests.hosts import Host, make_trainer
from tests.models import make_model, model_spec
from tests.runs import contents, read_jsonl


@pytest.fixture(scope="module")
def config(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    for name, count in (("train", 5), ("test", 2)):
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps({"prompt": f"{name} {i}"}) + "\n" for i in range(count))
        )
    (folder / "reward.py").write_text("def reward(s): return {'odd': sum(t % 2 for t in s.response_tokens), 'one': 1}")
    return Config(
        **dict(model=str(models("real-heads", "awq")), reward=f"{folder}/reward.py:reward"),
        **dict(data=str(folder / "train.jsonl"), eval_data=(str(folder / "test.jsonl"),)),
        **dict(steps=4, save_every=2, eval_every=3, prompts_per_step=2, samples_per_prompt=3),
        **dict(max_prompt_tokens=40, max_new_tokens=4, temperature=0.7, lr=1e-3),
        lora=LoraConfig(rank=4, alpha=8.0),
    )


@pytest.fixture(scope="module")
def run(config, trainer_host, device, models):
    """`run(out, **changes)` is `lockstep train` on workers that stay up."""
    spec, host, task = model_spec(models("real-heads", "awq")), Host(), Task.open(config)
    trainer = make_trainer(trainer_host, spec, device, spec.adapter.fresh(0))

    def run(out, **changes):
        settings = replace(config, out=str(out), **changes)
        task = Task.open(settings)
        with locked(out):
            folder = RunFolder(settings, task.model, task.adapter, task.digests())
            folder.rewind()
            Loop(settings, task, folder, trainer, sampler, lambda _: None, lambda _: None).run()
        return out

    try:
        sampler = host.create(
            start_sampler, spec, RolloutConfig(8, memory_fraction=0.4), task.context, 200.0, device.type
        )
        yield run
    finally:
        host.close()


@pytest.fixture(scope="module")
def unbroken(run, tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"))


def open_folder(config):
    task = Task.open(config)
    return RunFolder(config, task.model, task.adapter, task.digests())


def test_the_folder_holds_what_the_interface_promises(unbroken, config):
    metrics = read_jsonl(unbroken / "metrics.jsonl")
    assert [row["step"] for row in metrics] == [0, 1, 2, 3, 4]
    assert [row["step"] for row in metrics if "eval/test" in row] == [0, 3, 4]
    assert sorted(path.name for path in (unbroken / "checkpoints").iterdir()) == ["step-000002", "step-000004"]
    assert {path.suffix for path in (unbroken / "checkpoints").glob("*/*")} == {".json", ".safetensors"}
    assert read_recipe(unbroken / "config.toml", Config()) == replace(config, out=str(unbroken))
    for row in metrics[1:]:
        samples = read_jsonl(unbroken / f"samples/step-{row['step']:06}.jsonl")
        assert len(samples) == 6 and {sample["weight_version"] for sample in samples} == {row["step"] - 1}
        assert all(len(sample["logprobs"]) == len(sample["response_tokens"]) for sample in samples)
        assert row["rollout/raw_reward"] == pytest.approx(sum(sample["reward"] for sample in samples) / 6)
        assert row["rollout/raw_reward"] == pytest.approx(row["rollout/reward/odd"] + row["rollout/reward/one"])
        assert row["train/train_rollout_logprob_max_diff"] == 0 < row["train/grad_norm"]


def test_a_kill_at_any_moment_ends_in_the_same_files(run, unbroken, tmp_path, monkeypatch):
    """A kill leaves the folder as it is, so a copy taken before each write that counts stands for one."""
    out, kills = tmp_path / "run", {}

    def copy_first(function):
        def wrapped(*args, **options):
            state = tuple(sorted((str(p), p.stat().st_size) for p in out.rglob("*") if p.is_file()))
            if state not in kills:
                kills[state] = shutil.copytree(out, tmp_path / f"kill-{len(kills)}")
            return function(*args, **options)

        return wrapped

    with monkeypatch.context() as patches:
        for name in ("fsync", "replace"):
            patches.setattr(os, name, copy_first(getattr(os, name)))
        run(out)
    assert sum(any(folder.glob("checkpoints/.*.partial/*")) for folder in kills.values()) >= 2
    assert sum(any(folder.glob(".adapter.partial/*")) for folder in kills.values()) >= 2
    for folder in kills.values():
        assert contents(run(folder)) == contents(unbroken), folder.name


def test_a_larger_steps_extends_the_run_past_a_torn_line(run, unbroken, tmp_path):
    run(tmp_path, steps=3)
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 4, "rollo')
    run(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/step-000003")
    assert contents(tmp_path) == contents(unbroken)


@pytest.mark.parametrize("damaged", ["state.json", "exp_avg-00001.safetensors"])
def test_a_half_written_checkpoint_is_skipped_and_kept(run, unbroken, tmp_path, damaged):
    out = shutil.copytree(unbroken, tmp_path / "run")
    path = out / "checkpoints/step-000004" / damaged
    path.write_bytes(path.read_bytes()[:200])
    run(out)
    (kept,) = out.glob("checkpoints/damaged-*")
    shutil.rmtree(kept)
    assert contents(out) == contents(unbroken)


def test_at_learning_rate_zero_the_evaluation_does_not_move(run, tmp_path):
    assert (
        len({row["eval/test"] for row in read_jsonl(run(tmp_path, lr=0.0) / "metrics.jsonl") if "eval/test" in row})
        == 1
    )


def test_another_seed_gives_other_samples(run, unbroken, tmp_path):
    first = "samples/step-000001.jsonl"
    assert read_jsonl(run(tmp_path, seed=1, steps=1) / first) != read_jsonl(unbroken / first)


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_another_model_or_adapter_shape_is_refused_and_nothing_changes(unbroken, config, tmp_path, has_checkpoint):
    out = shutil.copytree(unbroken, tmp_path / "run")
    if not has_checkpoint:
        shutil.rmtree(out / "checkpoints")
    before, same = contents(out), replace(config, out=str(out))
    for change, message in [
        ({"model": str(make_model(tmp_path / "other", "real-heads", "awq", seed=1))}, "another model"),
        ({"lora": LoraConfig(rank=8, alpha=8.0)}, "had rank 4 and alpha 8, now rank 8"),
        ({"lora": LoraConfig(rank=4, alpha=4.0)}, "now rank 4 and alpha 4"),
        ({"lora": LoraConfig(4, 8.0, ("q_proj",))}, "now no adapter"),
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


def test_a_run_starts_from_the_adapter_that_it_is_given(run, unbroken, config, tmp_path):
    started = run(tmp_path, adapter=str(unbroken / "adapter"), lr=0.0, steps=1)
    assert (
        contents(started)["adapter/adapter_model.safetensors"]
        == contents(unbroken)["adapter/adapter_model.safetensors"]
    )
    evaluations = started / "eval/step-000000-test.jsonl", unbroken / "eval/step-000004-test.jsonl"
    first, second = ([sample["logprobs"] for sample in read_jsonl(path)] for path in evaluations)
    assert first == second


def test_resuming_says_what_has_changed(unbroken, config, tmp_path, monkeypatch):
    out, data, warnings = shutil.copytree(unbroken, tmp_path / "run"), tmp_path / "train.jsonl", []
    monkeypatch.setattr("rl.run.folder.log.warning", lambda text, *values: warnings.append(text % values))
    open_folder(replace(config, out=str(out), steps=9)).rewind()
    assert warnings == []
    data.write_text('{"prompt": "other"}')
    open_folder(replace(config, out=str(out), data=str(data), lr=0.5)).rewind()
    assert warnings[1:] == [
        "--lr was 0.001 at the checkpoint and is now 0.5.",
        "The training data has changed since the checkpoint, so this is no longer the same run.",
    ]
