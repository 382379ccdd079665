"""Runs with --agent, on the fake engines. The agents are in agents.py."""

import importlib.util
import json
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

import lockstep
from lockstep.launch.commands import evaluate
from lockstep.launch.commands.check import run_check
from lockstep.launch.settings.resolve import parse_settings
from lockstep.rl.chat.tokenizer import Codec
from lockstep.rl.config import LossConfig, to_toml
from lockstep.rl.errors import SyncError, UserError
from lockstep.rl.run.tracking.tables import table_rows
from lockstep.rl.sampling.agent import play
from lockstep.rl.task.task import UserCode
from tests.fakes import FakeSampler, fake_workers
from tests.rl.loop import agents
from tests.rl.report.folders import page_data
from tests.runs import outcome, read_jsonl, write_jsonl

ROOT = Path(__file__).parents[3]
SETTINGS = dict(agent=f"{agents.__file__}:forking", reward=(), steps=3, save_every=1, max_new_tokens=120, lr=1e-2)
ONE_STEP = SETTINGS | dict(steps=1, eval_data=())
# Trains with the recipe in argv[1], and is killed amid the episodes of step 3. It prints its descendants.
KILLED = """
import os, signal, sys, psutil
from lockstep.launch.commands import train
from lockstep.launch.settings.resolve import parse_settings
from tests import fakes

sample = fakes.FakeSampler.sample

async def dying(self, request, on_tokens):
    if self.weight_version == 2 and len(request.prompt_tokens) > 40:
        print(*(process.pid for process in psutil.Process().children(recursive=True)), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    return await sample(self, request, on_tokens)

fakes.FakeSampler.sample = dying
train.running_workers = fakes.fake_workers
train.run_job(parse_settings([sys.argv[1]]))
"""


def named(function):
    return {"agent": f"{agents.__file__}:{function.__name__}"}


def with_rows(folder, /, **columns):
    write_jsonl(folder / "rows.jsonl", [{"prompt": f"row {i}", **columns} for i in range(2)])
    return {"data": str(folder / "rows.jsonl")}


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def first_step(out):
    return read_jsonl(out / "samples/step-000001.jsonl"), read_jsonl(out / "metrics.jsonl")[-1]


@pytest.fixture(scope="module")
def whole(run, tmp_path_factory):
    return run(tmp_path_factory.mktemp("agent"), **SETTINGS)


def test_branches_are_trained_checked_counted_and_shown(whole):
    for row in read_jsonl(whole / "metrics.jsonl")[1:]:
        assert row["train/train_rollout_logprob_max_diff"] == 0 < row["train/grad_norm"]
        samples = read_jsonl(whole / f"samples/step-{row['step']:06}.jsonl")
        num_tokens = sum(sum(line["loss_mask"]) for sample in samples for line in (sample, *sample["branches"]))
        assert row["train/checked_tokens"] == row["train/sampled_tokens"] == row["train/trained_tokens"] == num_tokens
        assert (row["rollout/calls/mean"], row["rollout/branches/mean"], row["perf/repeated_calls"]) == (4, 3, 0)
        assert row["rollout/agent_failures"] == 0 < row["perf/tokens_prefilled_again"]
    assert "eval/test/length" in row
    shown = table_rows(whole / "samples/step-000001.jsonl", 1)[0]
    assert (shown["calls"], shown["branches"]) == (4, 3)
    assert "[branch 1]\nstarts afresh\n\n[user]\nsum\n" in shown["response"]
    assert "[branch 2]\nforks from the main branch after reply 1\n" in shown["response"]
    assert "forks from the main branch" in json.dumps(page_data(whole)["series"])


def test_a_killed_run_leaves_no_process_and_resumes_to_the_bytes_of_an_unbroken_one(config, run, whole, tmp_path):
    out = tmp_path / "run"
    (tmp_path / "recipe.toml").write_text(to_toml(replace(config, out=str(out), **SETTINGS)))
    command = [sys.executable, "-c", KILLED, tmp_path / "recipe.toml"]
    killed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, timeout=300)
    family = list(map(int, killed.stdout.splitlines()[-1].split()))
    assert killed.returncode == -signal.SIGKILL and len(family) > 6
    deadline = time.monotonic() + 20
    while any(map(is_running, family)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not (out / "samples/step-000003.jsonl").exists()
    assert outcome(run(out, **SETTINGS)) == outcome(whole)


def test_it_works_with_staleness_a_teacher_and_a_users_loss(run, whole, tmp_path):
    settings = SETTINGS | dict(steps=2, max_staleness=1, stale_check_share=1.0, teacher_adapter=str(whole / "adapter"))
    settings["loss"] = LossConfig(function=f"{ROOT}/examples/own_grpo.py:loss")
    last = read_jsonl(run(tmp_path, **settings) / "metrics.jsonl")[-1]
    assert last["rollout/staleness"] == 1 and last["train/checked_tokens"] == last["train/sampled_tokens"]
    assert last["train/teacher_kl"] > 0 and last["eval/test/teacher_kl"] > 0 and last["train/grad_norm"] > 0


def test_none_leaves_the_last_reply_to_the_reward_also_in_eval(config, tmp_path):
    def reward(sample):
        return {"last": "the summary" in sample.rendered_prompt, "branches": len(sample.branches)}

    settings = dict(model=config.model, eval_data=config.eval_data, out=tmp_path, max_new_tokens=120)
    with mock.patch.object(evaluate, "running_workers", fake_workers):
        scores = lockstep.evaluate(agent=agents.summarizing, reward=reward, **settings)
    assert (scores["eval/test/last"], scores["eval/test/branches"]) == (1, 1)


@pytest.mark.parametrize(
    ("fate", "cause", "num_calls"),
    [
        ("segfault", "killed by SIGSEGV", 1),
        ("hang", "timed out after 2 s", 1),
        ("silent", "without a reply from the model", None),
        ("runaway", "more than --agent-max-calls 9", None),
        ("overrun", "HTTP Error 400", 3),
        ("overrun beside a reply", "HTTP Error 400", 2),
    ],
)
def test_a_failure_costs_its_own_episode_and_is_shown_and_counted(run, tmp_path, said, fate, cause, num_calls):
    settings = ONE_STEP | named(agents.unlucky) | with_rows(tmp_path, fate=fate) | {"max_new_tokens": 80}
    settings |= dict(agent_timeout=2 if fate == "hang" else 60, agent_max_calls=9)
    samples, row = first_step(run(tmp_path / "run", reward_max_failures=int("overrun" not in fate), **settings))
    failed = [sample for sample in samples if sample["seed"] % 2]
    assert [sample for sample in samples if "failure" in sample] == failed != samples
    assert all(cause in one["failure"] and one["reward"] == 0 and one.get("calls") == num_calls for one in failed)
    assert all(sample["truncated"] == ("overrun" in fate) for sample in failed)
    assert row["rollout/agent_failures"] == len(failed) > 0 and f"The agent failed on {len(failed)} of 6" in "".join(
        said
    )
    assert cause in "".join(said)
    assert row["train/checked_tokens"] == row["train/sampled_tokens"]
    assert f"the agent failed on {len(failed)} samples" in json.dumps(page_data(tmp_path / "run"))


def test_none_without_a_reward_fails_a_rows_tools_are_shown_and_a_lack_of_tokens_is_told(config, run, tmp_path, said):
    codec = Codec(Path(config.model))
    tools = [{"type": "function", "function": {"name": "zebra", "parameters": {"type": "object"}}}]
    settings = ONE_STEP | named(agents.forgetful) | with_rows(tmp_path, tools=tools) | {"max_prompt_tokens": 900}
    play._warned.clear()
    samples, _ = first_step(run(tmp_path / "run", reward_max_failures=1, **settings))
    assert {sample["seed"] % 2 for sample in samples} == {0, 1}
    for sample in samples:
        assert ("return a reward, or pass --reward" in sample.get("failure", "")) == bool(sample["seed"] % 2)
        assert "zebra" in codec.decode(sample["prompt_tokens"])
    assert sum("ran out of tokens. --max-new-tokens 120 covers" in line for line in said) == 1


def test_a_bug_after_a_recovery_from_an_overrun_stops_the_run_and_fails_the_check(config, run, tmp_path):
    settings = ONE_STEP | named(agents.compacting)
    with pytest.raises(UserError, match="no attribute 'lable'"):
        run(tmp_path / "run", **settings)
    findings = run_check(replace(config, out=str(tmp_path), device="cpu", **settings))
    assert "no attribute 'lable'" in findings.problems[0]


def test_refusals_that_the_agent_catches_are_told_once_and_counted(run, tmp_path, said):
    play._warned.clear()
    samples, row = first_step(run(tmp_path, reward_max_failures=1, **ONE_STEP | named(agents.swallowing)))
    warnings = sorted(line.partition("such calls: ")[2] for line in said if "such calls: " in line)
    assert [warning.split()[0] for warning in warnings] == ["Not", "presence_penalty"]
    assert row["rollout/refused_calls"] == 2 * len(samples)
    assert {sample["seed"] % 2 for sample in samples} == {0, 1}
    for sample in samples:
        assert ("A call of its was refused: " in sample.get("failure", "")) == bool(sample["seed"] % 2)
        assert not sample["truncated"]


def test_a_key_ends_with_its_episode_and_is_stored_nowhere(run, tmp_path):
    (tmp_path / "keys").mkdir()
    settings = ONE_STEP | named(agents.keeping_keys) | with_rows(tmp_path, folder=str(tmp_path / "keys"))
    samples, _ = first_step(run(tmp_path / "run", agent_workers=1, reward_max_failures=1, **settings))
    assert {one.get("failure", "")[-15:] for one in samples} == {"", "ValueError: ***"}
    keys = [path.name.encode() for path in (tmp_path / "keys").iterdir()]
    stored = b"".join(path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert len(keys) == 6 and not any(key in stored for key in keys)


def test_an_error_of_the_sampler_stops_the_run_and_is_not_blamed_on_the_agent(run, tmp_path):
    with mock.patch.object(FakeSampler, "_draw", side_effect=SyncError("no adapter")), pytest.raises(SyncError):
        run(tmp_path, reward_max_failures=1, **ONE_STEP)


def test_check_runs_an_episode_and_shows_the_prompt_that_the_agent_sends(config, tmp_path):
    def greeting(task):
        agents.ask(task, [{"role": "system", "content": "Be brief."}, *task.messages])
        return 1 / len(task.metadata)

    config = replace(config, out=str(tmp_path), device="cpu", **ONE_STEP)
    findings = run_check(config)
    assert "calls 4, branches 3, reward" in str(findings) and not findings.problems
    assert "must fit in --max-new-tokens 120" in str(findings)
    findings = run_check(config, UserCode(agent=greeting))
    assert "Be brief." in findings.rendered_prompt and "ZeroDivisionError" in findings.problems[0]


@pytest.mark.parametrize("conflict", [{"environment": "a.py:A"}, {"partial_rollouts": True}])
def test_what_cannot_work_with_an_agent_is_refused_before_anything_is_made(run, tmp_path, conflict):
    with pytest.raises(UserError, match=rf"(?=.*agent)(?=.*--{next(iter(conflict))[:7]})"):
        run(tmp_path / "run", **ONE_STEP, **conflict)
    assert not (tmp_path / "run").exists()


def test_an_agent_has_more_turns_and_no_reward_by_default_and_its_settings_need_it(config):
    given = ["--model", config.model, "--data", *config.data]
    parsed = parse_settings([*given, "--agent", "agent.py:run"])
    assert (parsed.agent, parsed.max_turns, parsed.reward) == (f"{Path.cwd()}/agent.py:run", 100, ())
    assert parse_settings([*given, "--agent", "agent.py:run", "--reward", "math"]).reward == ("math",)
    with pytest.raises(UserError, match="--agent-timeout needs --agent"):
        parse_settings([*given, "--agent-timeout", "5"])


@pytest.mark.skipif(not importlib.util.find_spec("agents"), reason="needs `pip install openai-agents`")
def test_the_example_keeps_its_tool_call_and_its_answer_in_one_branch(config, tmp_path):
    def draw(self, request):
        has_result = self._decode(request.prompt_tokens.tolist()).count("</tool_response>") > 2
        call = '<tool_call>{"arguments":{"expression":"6 * 7"},"name":"calculate"}</tool_call>'
        tokens = [*self._codec.encode("42" if has_result else call), request.params.stop_tokens[-1]]
        return replace(real_draw(self, request), tokens=np.array(tokens), logprobs=-np.ones(len(tokens), np.float32))

    real_draw = FakeSampler._draw
    subprocess.run([sys.executable, ROOT / "examples/calculator.py", tmp_path], check=True)
    settings = dict(model=config.model, eval_data=tmp_path / "test.jsonl", eval_prompts=1, out=tmp_path / "out")
    with mock.patch.object(evaluate, "running_workers", fake_workers), mock.patch.object(FakeSampler, "_draw", draw):
        lockstep.evaluate(agent=f"{ROOT}/examples/agent_calculator.py:run", **settings)
    (sample,) = read_jsonl(tmp_path / "out/eval/step-000000-test.jsonl")
    assert [turn["content"] for turn in sample["turns"]] == ["", "42", "42"] and "branches" not in sample
    assert sample["reward_parts"] == {"tool": 0.2, "correct": 0}
