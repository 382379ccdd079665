"""The loop on the real trainer and sampler: what it writes, and how it resumes."""

import asyncio
import json
import os
import shutil
import signal
from dataclasses import replace
from itertools import groupby

import pytest

from rl.config import Config, LoraConfig, RolloutConfig
from rl.environment import Environment
from rl.errors import UserError
from rl.loop import Loop
from rl.recipes import read_recipe
from rl.run.folder import RunFolder
from rl.run.status import locked
from rl.task import UserCode, open_task
from rollout.actor import start_sampler
from tests.hosts import Host, make_trainer
from tests.models import make_model, model_spec
from tests.runs import contents, read_jsonl

CONTEXT = 240
OFTEN = tuple(range(0, 320, 4))  # stop tokens with which a random model ends its turns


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
        **dict(max_prompt_tokens=40, max_new_tokens=4, temperature=0.7, lr=1e-3, split=1),
        lora=LoraConfig(rank=4, alpha=8.0),
    )


@pytest.fixture(scope="module")
def run(config, trainer_host, device, models):
    """`run(out, **changes)` is `lockstep train` on workers that stay up."""
    spec, host = model_spec(models("real-heads", "awq")), Host()
    trainer = make_trainer(trainer_host, spec, device, spec.adapter.fresh(0))

    def run(out, code=None, stop_tokens=None, announce=lambda _: None, **changes):
        settings = replace(config, out=str(out), **changes)
        with open_task(settings, code) as task, locked(out):
            task.chat.stop_tokens = stop_tokens or task.chat.stop_tokens
            folder = RunFolder(settings, task.model, task.adapter, task.digests())
            folder.rewind()
            Loop(settings, task, folder, trainer, sampler, lambda _: None, announce).run()
        return out

    try:
        engine = RolloutConfig(max_batch=8, memory_fraction=0.4)
        sampler = host.create(start_sampler, spec, engine, CONTEXT, 200.0, device.type)
        yield run
    finally:
        host.close()


@pytest.fixture(scope="module")
def unbroken(run, tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"))


def open_folder(config):
    with open_task(config) as task:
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
            if state not in kills and not any(out.glob(".*report*")):  # nothing is read back from the report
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


def test_every_sample_has_its_own_seed_and_keeps_it(unbroken):
    seeds = [sample["seed"] for path in sorted(unbroken.glob("samples/*")) for sample in read_jsonl(path)]
    assert len(set(seeds)) == 24
    assert seeds[0] == 3164724051129445472  # stored runs resume with these seeds, so they may never change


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


@pytest.fixture
def warnings(monkeypatch):
    said = []
    for module in ("rl.loop", "rl.rewards.failures"):
        monkeypatch.setattr(
            f"{module}.log.warning", lambda text, *values: said.append(text % values if values else text)
        )
    return said


class Counting(Environment):
    """Answers until the third turn, in both roles, and some episodes slowly."""

    count = 0

    async def step(self, sample):
        self.count += 1
        await asyncio.sleep(sample.seed % 3 / 50)
        return [f"turn {self.count}", [{"role": "tool", "content": "<|im_end|>"}], None][self.count - 1]

    def reward(self, sample):
        return {"count": self.count, "odd": sum(token % 2 for token in sample.response_tokens)}


def episodes(run, out, environment=Counting, **changes):
    settings = dict(reward="math", steps=2, max_new_tokens=200, eval_data=()) | changes
    run(out, UserCode(environment=environment), OFTEN, **settings)
    return read_jsonl(out / f"samples/step-{settings['steps']:06}.jsonl"), read_jsonl(out / "metrics.jsonl")[-1]


def test_every_turn_is_exact_and_observations_are_appended_and_masked(run, config, tmp_path):
    samples, metrics = episodes(run, tmp_path / "first")
    assert metrics["train/train_rollout_logprob_max_diff"] == 0 < metrics["train/grad_norm"]
    assert metrics["rollout/turns/mean"] == metrics["rollout/reward/count"] == 3
    with open_task(config) as task:
        chat = task.chat
        chat.stop_tokens = OFTEN
    for sample in samples:
        tokens = zip(sample["loss_mask"], sample["response_tokens"], sample["logprobs"], strict=True)
        runs = [list(zip(*part, strict=True)) for _, part in groupby(tokens, key=lambda token: token[0])]
        assert [turn["role"] for turn in sample["turns"]] == ["assistant", "user", "assistant", "tool", "assistant"]
        assert [chat.decode(ids) for _, ids, _ in runs[::2]] == [turn["content"] for turn in sample["turns"][::2]]
        assert "<|im_start|>user\nturn 1<|im_end|>\n<|im_start|>assistant\n" in chat.decode(runs[1][1])
        assert all(max(logprobs) < 0 if mask[0] else set(logprobs) == {0} for mask, _, logprobs in runs)
        assert sample["response"] == sample["turns"][-1]["content"] and not sample["truncated"]
    drawn = [tuple(s["response_tokens"][: s["loss_mask"].index(0)]) for s in samples]
    assert any(chat.encode(chat.decode(tokens)) != tokens for tokens in drawn), "text would give other tokens"
    episodes(run, tmp_path / "again")
    assert contents(tmp_path / "again") == contents(tmp_path / "first")


@pytest.mark.parametrize(("limit", "turns"), [({"max_turns": 2}, 3), ({"max_new_tokens": 25}, 1)])
def test_an_episode_that_runs_out_of_turns_or_tokens_is_truncated(run, tmp_path, limit, turns):
    samples, _ = episodes(run, tmp_path, steps=1, **limit)
    assert {(len(s["turns"]), s["truncated"], s["loss_mask"][-1]) for s in samples} == {(turns, True, 1)}


class Flaky(Counting):
    def step(self, sample):
        return [None, 7][sample.seed % 2]


def test_an_environment_that_fails_is_shown_and_counted_and_too_often_stops_the_run(run, tmp_path, warnings):
    samples, metrics = episodes(run, tmp_path / "lenient", Flaky, steps=1, reward_max_failures=1)
    failed = [sample["seed"] % 2 == 1 for sample in samples]
    assert [s["reward"] is None for s in samples] == [s["advantage"] is None for s in samples] == failed
    assert metrics["rollout/reward_failures"] == sum(failed) > 0 and "step returned 7" in warnings[0]
    with pytest.raises(UserError, match="--reward-max-failures"):
        episodes(run, tmp_path / "strict", Flaky, steps=1, reward_max_failures=0)
    assert not (tmp_path / "strict/checkpoints").exists()


def test_rewards_run_while_other_samples_are_still_drawn(run, tmp_path):
    """One group's episodes go on only once the other group has been scored."""
    mark = tmp_path / "scored"

    class Waiting(Environment):
        async def step(self, sample):
            while sample.prompt.endswith("0") and not mark.exists():
                await asyncio.sleep(0.01)
            return "more" if sample.prompt.endswith("0") and len(sample.turns) == 1 else None

        def reward(self, sample):
            mark.touch()
            return len(sample.turns)

    samples, _ = episodes(run, tmp_path / "run", Waiting, steps=1, prompts_per_step=5, reward_timeout=20)
    assert {(sample["prompt"].endswith("0"), sample["reward"]) for sample in samples} == {(True, 3), (False, 1)}


def test_equal_rewards_everywhere_are_warned_of(run, unbroken, tmp_path, warnings):
    run(tmp_path / "varied", steps=1)
    assert warnings == []
    run(tmp_path / "equal", UserCode(lambda sample: 0.5), steps=1)
    assert len(warnings) == 1 and "no group's rewards differ" in warnings[0] and "0.5" in warnings[0]


def test_dynamic_sampling_several_updates_and_a_schedule_resume_exactly(run, tmp_path):
    code = UserCode(lambda sample: sum(sample.response_tokens) if sample.prompt[-1] in "01" else 0)
    settings = dict(algorithm="dapo", updates_per_step=2, warmup_steps=2, lr_decay="linear", lr_decay_steps=4)
    whole = run(tmp_path / "whole", code, **settings)
    run(tmp_path / "parts", code, steps=2, eval_every=2, **settings)
    parts = contents(run(tmp_path / "parts", code, **settings))
    assert all(parts[name] == digest for name, digest in contents(whole).items() if name != "metrics")
    steps = read_jsonl(whole / "metrics.jsonl")[1:]
    assert [row["train/lr"] for row in steps] == pytest.approx([5e-4, 1e-3, 2e-3 / 3, 1e-3 / 3])
    assert json.loads((whole / "checkpoints/step-000004/state.json").read_text())["num_updates"] == 8
    for row in steps:
        samples = read_jsonl(whole / f"samples/step-{row['step']:06}.jsonl")
        trained = [sample for sample in samples if sample["advantage"] is not None]
        assert len(trained) == 6 and {sample["prompt"][-1] for sample in trained} <= {"0", "1"}
        assert row["rollout/dropped_groups"] == len(samples) // 3 - 2
        assert len({sample["seed"] for sample in samples}) == len(samples)
    assert sum(row["rollout/dropped_groups"] for row in steps) > 0


@pytest.mark.parametrize(
    ("phase", "saved"), [("sampling", 2), ("train", 3), ("update weights", 3), ("evaluating test", 3)]
)
def test_ctrl_c_saves_the_last_step_taken_and_the_run_ends_as_if_unbroken(run, unbroken, tmp_path, phase, saved):
    """In step 3, which is evaluated and not due to be saved."""

    def interrupt(now):
        if now == phase and len(read_jsonl(tmp_path / "metrics.jsonl")) == 3:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, announce=interrupt, save_every=4)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == [f"step-{saved:06}"]
    resumed = contents(run(tmp_path))
    assert all(resumed[name] == content for name, content in contents(unbroken).items() if "000002/" not in name)


def test_a_failed_evaluation_loses_no_training(run, tmp_path):
    outage = tmp_path / "outage"
    code = UserCode(lambda sample: 1 / (not outage.exists()) * sum(sample.response_tokens))
    with pytest.raises(UserError, match="the evaluation test"):
        run(tmp_path / "run", code, announce=lambda now: now == "train" and outage.touch(), steps=1)
    assert (tmp_path / "run/checkpoints/step-000001").exists()
    outage.unlink()
    assert contents(run(tmp_path / "run", code, steps=1)) == contents(run(tmp_path / "unbroken", code, steps=1))


def test_stale_samples_come_from_a_fixed_earlier_version_and_are_checked_under_it(run, tmp_path):
    out = run(tmp_path / "first", max_staleness=2, steps=5, lr=1e-2)
    steps = read_jsonl(out / "metrics.jsonl")[1:]
    versions = [{s["weight_version"] for s in read_jsonl(path)} for path in sorted(out.glob("samples/*"))]
    assert versions == [{0}, {0}, {0}, {1}, {2}] and [row["rollout/staleness"] for row in steps] == [0, 1, 2, 2, 2]
    assert [row["train/train_rollout_logprob_max_diff"] for row in steps] == [0] * 5
    assert abs(steps[0]["train/pg_loss"]) < 1e-6 < abs(steps[4]["train/pg_loss"]), "a stale sample's ratio is not 1"
    assert contents(run(tmp_path / "again", max_staleness=2, steps=5, lr=1e-2)) == contents(out)


def test_the_split_stays_with_the_run_until_the_user_changes_it(unbroken, config, tmp_path):
    again = replace(config, out=str(shutil.copytree(unbroken, tmp_path / "run")), split=None)
    sharded = replace(again, rollout=RolloutConfig(tp=2))
    assert open_folder(again).config.split == 1
    with pytest.raises(UserError, match=r"cuts its sums into 1 parts.*Pass --split 2"):
        open_folder(sharded)
    assert open_folder(replace(sharded, split=2)).config.split == 2
    assert open_folder(replace(sharded, out=str(tmp_path / "new"))).config.split == 2
