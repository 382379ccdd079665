"""An agent's processes: what they are given, how they fail, and that none is left. No call is made here."""

import asyncio
import json
import os
import shlex
import sys
import time
from dataclasses import replace

import psutil
import pytest

from lockstep.rl.agent.command import resolve_agent
from lockstep.rl.agent.runner import open_agent
from lockstep.rl.agent.task import AgentTask, openai_messages
from lockstep.rl.errors import UserError

TASK = AgentTask("http://127.0.0.1:0/episode/v1", "sk-the-episodes-key", "policy", [], None, {}, seed=7)
AGENT = """
import ctypes, json, os, random, signal, subprocess, sys, time
from pathlib import Path

KEY_ON_IMPORT = os.environ["OPENAI_API_KEY"]

def leave_a_daemon(task):
    daemon = subprocess.Popen(["sleep", "300"], start_new_session=True)
    Path(task.metadata["folder"], f"{task.label}.tmp").write_text(f"{daemon.pid} {os.getpid()}")
    Path(task.metadata["folder"], f"{task.label}.tmp").rename(Path(task.metadata["folder"], task.label))

def run(task):
    if task.label == "variables":
        printing = [sys.executable, "-Sc", "import json, os; print(json.dumps(dict(os.environ)))"]
        Path(task.metadata["file"]).write_bytes(subprocess.check_output(printing))
        return {"reward": KEY_ON_IMPORT == task.api_key, "drawn": random.random()}
    if task.label == "meet":
        Path(task.metadata["folder"], str(task.seed)).touch()
        while len(os.listdir(task.metadata["folder"])) < task.metadata["count"]:
            time.sleep(0.01)
        return task.seed
    leave_a_daemon(task)
    match task.label:
        case "raises":
            raise ValueError(f"{task.base_url} refused {task.api_key}")
        case "segfault":
            ctypes.string_at(0)
        case "exits":
            os._exit(3)
        case "kills-its-group":
            os.killpg(0, signal.SIGKILL)
        case "text":
            return "done"
        case "hangs":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(300)
    return 1
"""
USERS_VARIABLES = {
    "OPENAI_API_KEY": "sk-real",
    "OPENAI_BASE_URL": "the-users-url",
    "OPENAI_ORG_ID": "org",
    "NO_PROXY": "intranet",
    "no_proxy": "intranet",
}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    path = tmp_path_factory.mktemp("agent") / "agent.py"
    path.write_text(AGENT)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in USERS_VARIABLES.items():
            patch.setenv(name, value)
        with open_agent(f"{path}:run") as agent:
            path.write_text("an edit during the run reaches no episode")
            yield agent


def run_all(agent, *tasks):
    async def run():
        return await asyncio.wait_for(asyncio.gather(*map(agent.run, tasks)), 60)

    return asyncio.run(run())


def survivors(file):
    return [pid for pid in map(int, file.read_text().split()) if psutil.pid_exists(pid)]


def test_an_agent_its_imports_and_its_children_get_the_episodes_variables_and_none_of_the_users(agent, tmp_path):
    task = replace(TASK, label="variables", metadata={"file": tmp_path / "seen"})
    (result,) = run_all(agent, task)
    seen = json.loads((tmp_path / "seen").read_text())
    assert result.reward == 1
    assert (seen["OPENAI_BASE_URL"], seen["OPENAI_API_KEY"]) == (TASK.base_url, TASK.api_key)
    assert "OPENAI_ORG_ID" not in seen and not {"sk-real", "the-users-url"} & set(seen.values())
    assert seen["no_proxy"] == seen["NO_PROXY"] == "intranet,127.0.0.1"
    assert not os.path.lexists(seen["TMPDIR"])
    assert run_all(agent, task) == [result] != run_all(agent, replace(task, seed=8))


def test_blocking_episodes_all_run_at_once(agent, tmp_path):
    metadata = {"folder": tmp_path, "count": 64}
    results = run_all(agent, *(replace(TASK, label="meet", metadata=metadata, seed=seed) for seed in range(64)))
    assert [result.reward for result in results] == list(range(64))


@pytest.mark.parametrize("folder", ["site-packages", "target"])
def test_an_installed_library_is_imported_once_and_the_users_file_in_every_episode(tmp_path, monkeypatch, folder):
    site = tmp_path / folder
    for file in (site / "a_library/__init__.py", tmp_path / "a_helper.py"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("import os\nPID = os.getpid()")
    (site / "a_library-1.dist-info").mkdir()
    (site / "a_library-1.dist-info/RECORD").write_text("a_library/__init__.py,,\r\n")
    (tmp_path / "another-1.dist-info").mkdir()
    (tmp_path / "another-1.dist-info/RECORD").write_text("another.py,,\n")
    (tmp_path / "agent.py").write_text(
        "import a_helper, a_library\ndef run(task): return {'library': a_library.PID, 'helper': a_helper.PID}"
    )
    monkeypatch.syspath_prepend(site)
    with open_agent(f"{tmp_path}/agent.py:run") as agent:
        first, second = run_all(agent, TASK, TASK)
    assert first.parts["library"] == second.parts["library"]
    assert first.parts["helper"] != second.parts["helper"]


def test_a_librarys_client_gets_the_episodes_url_and_a_url_kept_from_its_import_says_so(tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    site.mkdir()
    (site / "with_client.py").write_text(
        "import openai, os\nCLIENT = openai.OpenAI(api_key=os.getenv('OPENAI_API_KEY', 'EMPTY'))"
    )
    (site / "with_url.py").write_text("import os\nURL = os.environ['OPENAI_BASE_URL']")
    (tmp_path / "agent.py").write_text(
        "import openai, with_client, with_url\n"
        "def run(task):\n"
        "    client = openai.OpenAI(base_url=with_url.URL) if task.label else with_client.CLIENT\n"
        "    return (client.base_url, client.api_key) == (task.base_url + '/', task.api_key)"
    )
    monkeypatch.syspath_prepend(site)
    with open_agent(f"{tmp_path}/agent.py:run") as agent:
        made, kept = run_all(agent, TASK, replace(TASK, label="kept"))
    assert made.reward == 1
    assert "read-this-on-import" in kept.failure


def test_a_crash_costs_its_own_episode_and_leaves_no_process_and_no_key(agent, tmp_path):
    causes = {
        "raises": "ValueError: http://127.0.0.1:***/episode/v1 refused ***",
        "segfault": "its process was killed by SIGSEGV",
        "exits": "its process exited with status 3",
        "kills-its-group": "its process was killed by SIGKILL",
        "text": "returned 'done', which is not a finite number",
    }
    labels = [*causes, "returns"]
    *failed, good = run_all(agent, *(replace(TASK, label=label, metadata={"folder": tmp_path}) for label in labels))
    assert (good.reward, good.failure) == (1, None)
    for result, cause in zip(failed, causes.values(), strict=True):
        assert result.reward is None and cause in result.failure
    assert "lockstep" not in failed[0].failure
    assert not [pid for label in labels for pid in survivors(tmp_path / label)]


def test_stopping_an_episode_ends_all_its_processes(agent, tmp_path):
    async def stop():
        running = asyncio.create_task(agent.run(replace(TASK, label="hangs", metadata={"folder": tmp_path})))
        async with asyncio.timeout(30):
            while not (tmp_path / "hangs").exists():
                await asyncio.sleep(0.01)
        assert len(survivors(tmp_path / "hangs")) == 2
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(stop())
    assert not survivors(tmp_path / "hangs")


def test_an_object_runs_also_after_an_episode_has_killed_the_server():
    async def agent_function(task):
        if task.label:
            psutil.Process().parent().parent().kill()
            await asyncio.sleep(60)
        return task.seed

    with open_agent(agent_function) as agent:
        assert "its process was" in run_all(agent, replace(TASK, label="kill"))[0].failure
        time.sleep(0.3)
        assert run_all(agent, TASK)[0].reward == 7


def test_a_command_gets_its_task_as_data_and_may_write_a_reward(tmp_path, monkeypatch):
    (tmp_path / "my agent.py").write_text(
        "import json, os, sys\n"
        "task = json.load(sys.stdin)\n"
        "assert sys.argv[1:] == ['$(touch run)'] and os.environ['OPENAI_API_KEY'] == task['api_key']\n"
        "print(42)\n"
        "if task['label'] == 'fails': sys.exit('no luck')\n"
        "if task['label']: open(os.environ['LOCKSTEP_REWARD_FILE'], 'w').write(task['label'])\n"
    )
    monkeypatch.chdir(tmp_path)
    spec = resolve_agent(f"command:{shlex.quote(sys.executable)} -S 'my agent.py' '$(touch run)'")
    monkeypatch.chdir("/")
    labels = ['{"a": 1, "b": 0.5}', None, "fails", "$(touch run)"]
    with open_agent(spec) as agent:
        scored, unscored, failed, garbled = run_all(agent, *(replace(TASK, label=label) for label in labels))
        assert b"no luck" in agent.source
    assert (scored.reward, scored.parts) == (1.5, {"a": 1, "b": 0.5})
    assert (unscored.reward, unscored.failure) == (None, None)
    assert failed.failure == "its program exited with status 1:\nno luck"
    assert "not JSON: '$(touch run)'" in garbled.failure


def test_what_a_command_writes_is_shown_while_it_hangs_and_without_its_key(capfd):
    async def stop_once_shown(agent):
        running = asyncio.create_task(agent.run(TASK))
        shown = ""
        async with asyncio.timeout(30):
            while not shown.endswith("\n"):
                await asyncio.sleep(0.05)
                shown += capfd.readouterr().err
        running.cancel()
        await asyncio.wait([running])
        return shown

    with open_agent("command:sh -c 'echo waiting with $OPENAI_API_KEY >&2; sleep 300'") as agent:
        assert asyncio.run(stop_once_shown(agent)) == "waiting with ***\n"


@pytest.mark.parametrize(
    ("spec", "source", "cause"),
    [
        ("{file}:run", "def run(task, client): pass", "missing a required argument: 'client'"),
        ("{file}:run", "def runs(task): pass", "has no run. Did you mean runs?"),
        ("{file}:run", "import not_installed", "No module named 'not_installed'"),
        ("{file}:run", "import os; os._exit(2)", "cannot be loaded: its process exited with status 2"),
        ("{file}", "", "must be file.py:function"),
        ("command:not-a-program {file}", "", "there is no program not-a-program"),
        ("command:sh missing.sh", "", "there is no file missing.sh"),
        ("command:cat {file} | sh", "", "no shell runs it"),
        ("command:sh 'open", "", "cannot be split"),
    ],
)
def test_a_bad_agent_is_refused_with_its_cause(tmp_path, spec, source, cause):
    (tmp_path / "agent.py").write_text(source)
    with pytest.raises(UserError) as raised, open_agent(spec.format(file=tmp_path / "agent.py")):
        pass
    assert cause in str(raised.value)


def test_a_rows_tool_calls_reach_the_agent_as_a_client_must_send_them():
    calling = {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": {"a": 1}}]}
    call, result = openai_messages([calling, {"role": "tool", "content": "2"}])
    function = {"name": "f", "arguments": '{"a": 1}'}
    assert call["tool_calls"] == [{"id": result["tool_call_id"], "type": "function", "function": function}]
