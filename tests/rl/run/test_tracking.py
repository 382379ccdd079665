import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from lockstep.rl.config import Config, WandbConfig, to_table
from lockstep.rl.errors import UserError
from lockstep.rl.interrupts import Terminated
from lockstep.rl.run import tracking
from lockstep.rl.run.changes import Change, write_changes
from lockstep.rl.run.tracking import wandb_record
from lockstep.rl.run.tracking.tables import Schedule
from tests.launch.isolated import ROOT
from tests.rl.run.wandb_server import API_KEY, WandbServer
from tests.runs import (
    as_metrics,
    read_jsonl,
    wandb_config,
    wandb_history,
    wandb_records,
    wandb_rows,
    wandb_tables,
    write_jsonl,
)

WRITER = "lockstep.rl.pool.worker"
RUN_ID = "0a1b2c3d"
GROUP_SIZE = 6
NUM_GROUPS = 8
KEY = "sk-4f9a77c1e0"
REWARD_URL = f"https://judge.example/score?api_key={KEY}"


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """The only server that wandb knows of."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_")) or name == "NETRC"]:
        monkeypatch.delenv(name)
    with WandbServer() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", API_KEY)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
    wait_until(lambda: not processes(WRITER))


@pytest.fixture(autouse=True)
def leftovers(server, monkeypatch, tmp_path):
    """Lists what lies outside the run's folder, wherever wandb might write. No test may end with any."""
    outside = tmp_path / ("outside" + "-" * 60)  # too long for the path of a socket
    outside.mkdir()
    for name in ("HOME", "TMPDIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(outside))
    monkeypatch.setattr(tempfile, "tempdir", None)

    def find():
        return list(outside.rglob("*"))

    yield find
    assert find() == []


@pytest.fixture
def offline(tmp_path):
    (tmp_path / "run").mkdir()
    return Config(out=str(tmp_path / "run"), steps=12, lr=0.25)


@pytest.fixture
def online(offline):
    return replace(offline, wandb=WandbConfig(project="sums"))


@pytest.fixture
def warnings(monkeypatch):
    seen = []
    monkeypatch.setattr(tracking.log, "warning", lambda text, *values: seen.append(text % values))
    return seen


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def processes(word):
    """Among those that this test started."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] * any(word in argument for argument in child.cmdline())
    return found


def sample(step, index):
    line = dict(group=index // GROUP_SIZE, source=f"a.jsonl:{index // GROUP_SIZE}", prompt=f"{index // GROUP_SIZE}+1?")
    line |= dict(response=f"answer {step}.{index}", label="1", reward=index / 4, advantage=index - 0.5)
    return line | dict(reward_parts={"format": index / 4}, truncated=False, response_tokens=[1] * index)


def take_step(config, step):
    """Writes what a step leaves in the folder, and returns its metrics."""
    out = Path(config.out)
    samples = [sample(step, index) for index in range(GROUP_SIZE * NUM_GROUPS)]
    row = {"step": step}
    if step:
        if step == 10:
            turns = [{"role": "assistant", "content": "add\ud800"}, {"role": "tool", "content": "2"}]
            samples[-1] |= dict(reward=None, advantage=None, failure=f"{REWARD_URL} gave no answer", turns=turns)
            samples[-2] |= dict(reward=0.0, failure="Traceback: boom")
            samples[-3] |= dict(reward=None, advantage=None)
        write_jsonl(out / "samples" / f"step-{step:06}.jsonl", samples)
        row |= {"rollout/step": step, "rollout/raw_reward": step / 7, "rollout/reward/format": 1 / step}
        row |= {"train/step": step, "train/loss": -1e-9 * step, "perf/step_time": 0.1}
    if step % 6 == 0:
        write_jsonl(out / "eval" / f"step-{step:06}-test.jsonl", samples)
        row |= {"eval/step": step, "eval/test": step / 13, "eval/test/pass@4": step / 12}
    write_jsonl(out / "metrics.jsonl", [row], "a")
    return row


def history(config):
    return read_jsonl(Path(config.out) / "metrics.jsonl")


def latest_record(config):
    return Path(config.out) / "wandb" / "latest-run" / f"run-{RUN_ID}.wandb"


def log_steps(log, config, steps):
    for step in steps:
        row = take_step(config, step)
        start = time.monotonic()
        log(row)
        assert time.monotonic() - start < 0.5


def train_with_a_resume(config):
    """The first start dies after it has written step 10 to the folder, and before it has logged it."""
    with pytest.raises(ZeroDivisionError), wandb_record(config, RUN_ID, []) as log:
        log_steps(log, config, range(10))
        take_step(config, 10)
        raise ZeroDivisionError
    config = replace(config, lr=0.5)
    write_changes(Path(config.out), [Change(10, "--lr changed from 0.25 to 0.5")])
    with wandb_record(config, RUN_ID, history(config)) as log:
        log_steps(log, config, [11, 12])
    return config


def assert_tables_match_the_folder(tables, out):
    train = "samples/train"
    held_out = "samples/eval-test"
    assert set(tables) == {(0, held_out), (1, train), (10, train), (12, train), (12, held_out)}
    for (step, name), rows in tables.items():
        file = f"samples/step-{step:06}.jsonl" if name == train else f"eval/step-{step:06}-test.jsonl"
        groups = [0, 1, 2, 3, 7 if step == 10 else 4]  # a group with a failure is never left out
        lines = [line for line in read_jsonl(out / file) if line["group"] in groups]
        assert len(rows) == len(lines) == 5 * GROUP_SIZE
        for row, line in zip(rows, lines, strict=True):
            for key in ("group", "prompt", "label", "reward", "advantage", "source"):
                assert row[key] == line[key]
            assert row["response"] == ("[assistant]\nadd\ufffd\n\n[tool]\n2" if "turns" in line else line["response"])
            assert (row["step"], row["failure"]) == (step, line.get("failure", "").replace(KEY, "***"))
            assert row["reward_parts"] == f"format {line['reward_parts']['format']}"
    assert [row["outcome"] for row in tables[10, train][-4:]] == ["scored", "left out", "penalized", "left out"]


@pytest.fixture
def key_on_the_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["lockstep", "train", f"--reward={REWARD_URL}x", "--reward", REWARD_URL])
    monkeypatch.setenv("LOCKSTEP_REWARD_TOKEN", KEY)


def test_the_offline_record_equals_the_folder_across_a_resume_and_holds_no_key(
    offline, server, warnings, key_on_the_command_line
):
    config = train_with_a_resume(replace(offline, reward=REWARD_URL))
    record = latest_record(config)
    files = [path for path in Path(config.out, "wandb").rglob("*") if path.is_file()]
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []
    assert b"--reward=https://judge.example/score?api_key=***" in record.read_bytes()
    summary = {item.key: item.value_json for entry in wandb_records(record) for item in entry.summary.update}
    assert json.loads(summary["changes"]) == ["After step 10: --lr changed from 0.25 to 0.5"]
    assert wandb_history(record) == history(config)
    assert wandb_config(record) == to_table(config)
    tables = wandb_tables(wandb_rows(record), lambda path: (record.parent / "files" / path).read_bytes())
    assert_tables_match_the_folder(tables, Path(config.out))
    axes = {r.metric.glob_name: r.metric.step_metric for r in wandb_records(record) if r.metric.glob_name}
    assert axes == {f"{g}/*": f"{g}/step" for g in ("train", "rollout", "eval")} | {"perf/*": "rollout/step"}
    assert server.run is None and warnings == []


def test_the_server_gets_each_step_once_across_a_resume_and_no_key(online, server, warnings, key_on_the_command_line):
    config = train_with_a_resume(replace(online, reward=REWARD_URL))
    assert b"judge.example" in server.files["wandb-metadata.json"]
    assert [body for body in server.bodies if KEY.encode() in body] == []
    rows = [json.loads(line) for line in server.lines]
    assert as_metrics(rows) == history(config)
    assert {k: v["value"] for k, v in server.config.items() if k != "_wandb"} == to_table(config)
    assert_tables_match_the_folder(wandb_tables(rows, server.files.get), Path(config.out))
    assert server.exit_code == 0 and warnings == []


@pytest.mark.parametrize("fault", ["hang", pytest.param(404, marks=pytest.mark.slow)])
def test_without_a_server_at_a_resume_the_run_goes_on_offline_and_the_advised_command_uploads_it(
    online, server, warnings, monkeypatch, fault
):
    monkeypatch.setattr(tracking, "PATIENCE", 0.0)
    monkeypatch.setattr(tracking, "CONNECT_TIMEOUT", 0.5)
    server.fault = fault
    with wandb_record(online, RUN_ID, [take_step(online, step) for step in range(3)]) as log:
        assert "has not answered yet" in warnings[0]
        log_steps(log, online, range(3, 13))
    assert f"`wandb sync {online.out}/wandb/latest-run`" in warnings[1] and len(warnings) == 2
    assert wandb_history(latest_record(online)) == history(online)

    server.fault = None
    command = [sys.executable, "-m", *shlex.split(warnings[1].split("`")[-2])]
    own_files = dict.fromkeys(["HOME", "TMPDIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"], online.out)
    subprocess.run(
        command, check=True, timeout=60, stdin=subprocess.DEVNULL, cwd=online.out, env=os.environ | own_files
    )
    rows = [json.loads(line) for line in server.lines]
    assert as_metrics(rows) == history(online) and server.run["project"]["name"] == "sums"
    assert_tables_match_the_folder(wandb_tables(rows, server.files.get), Path(online.out))


@pytest.mark.parametrize("fault", ["hang", pytest.param(500, marks=pytest.mark.slow)])
def test_a_server_lost_mid_run_holds_up_no_step_and_the_end_only_so_long(online, server, warnings, monkeypatch, fault):
    monkeypatch.setattr(tracking, "UPLOAD_TIMEOUT", 0.3)
    with wandb_record(online, RUN_ID, []) as log:
        server.fault = fault
        start = time.monotonic()
        log_steps(log, online, range(13))
        for step in range(13, 113):  # more than a socket holds
            write_jsonl(Path(online.out) / "metrics.jsonl", [row := {"step": step, "x" * 4000: 1}], "a")
            log(row)
        assert time.monotonic() - start < 5
        wait_until(lambda: server.num_faults)
    assert time.monotonic() - start < 40
    assert len(warnings) == 1 and "did not finish in time" in warnings[0] and "wandb sync" in warnings[0]
    assert wandb_history(latest_record(online)) == history(online)


def test_a_server_that_comes_back_gets_the_steps_that_it_missed(online, server, warnings):
    with wandb_record(online, RUN_ID, []) as log:
        server.fault = "drop"
        log_steps(log, online, range(3))
        wait_until(lambda: server.num_faults)
        server.fault = None
        log_steps(log, online, [3])
    assert as_metrics(map(json.loads, server.lines)) == history(online) and warnings == []


@pytest.mark.parametrize(
    ("victim", "how"),
    [
        ("wandb-core", signal.SIGKILL),
        pytest.param("wandb-core", signal.SIGSTOP, marks=pytest.mark.slow),
        (WRITER, signal.SIGKILL),
    ],
)
def test_a_killed_or_frozen_wandb_process_loses_no_step(online, warnings, monkeypatch, victim, how):
    monkeypatch.setattr(tracking, "UPLOAD_TIMEOUT", 0.3)
    with wandb_record(online, RUN_ID, []) as log:
        log_steps(log, online, [0])
        started = processes("wandb-core") + processes(WRITER)
        processes(victim)[-1].send_signal(how)
        log_steps(log, online, [1, 2])
    assert len(warnings) == 1 and "wandb sync" in warnings[0]
    assert wandb_history(latest_record(online)) == history(online)
    wait_until(lambda: not any(map(is_running, started)))


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(("key", "cause"), [(None, "No API key"), (API_KEY, "401")])
def test_a_missing_or_refused_key_is_an_error_before_training(online, server, monkeypatch, key, cause):
    server.fault = 401
    if key is None:
        monkeypatch.delenv("WANDB_API_KEY")
    with pytest.raises(UserError, match=f"(?s){cause}.*wandb login"), wandb_record(online, RUN_ID, []):
        pytest.fail("training began")


def test_sigterm_to_every_process_closes_the_record_at_once_and_a_resume_fills_it_in(offline, warnings):
    with pytest.raises(Terminated), wandb_record(offline, RUN_ID, []) as log:
        log_steps(log, offline, range(3))
        started = processes("wandb-core") + processes(WRITER)
        for process in started:
            process.terminate()
        start = time.monotonic()
        raise Terminated
    assert time.monotonic() - start < 3
    assert "The same command fills it in" in warnings[-1]
    wait_until(lambda: not any(map(is_running, started)), timeout=15)
    with wandb_record(offline, RUN_ID, history(offline)):
        pass
    assert wandb_history(latest_record(offline)) == history(offline)


def test_an_interrupt_does_not_wait_for_an_upload_and_leaves_no_socket(online, server, warnings):
    with pytest.raises(ZeroDivisionError), wandb_record(online, RUN_ID, []) as log:
        server.fault = "hang"
        log_steps(log, online, range(3))
        wait_until(lambda: server.num_faults)
        (service,) = processes("wandb-core")
        sockets = [
            Path(connection.laddr).resolve() for connection in service.net_connections("unix") if connection.laddr
        ]
        assert sockets and all(socket.exists() for socket in sockets)
        service.suspend()  # only a kill ends it now
        start = time.monotonic()
        try:
            raise KeyboardInterrupt
        finally:
            raise ZeroDivisionError  # as when the workers fail to stop
    assert time.monotonic() - start < 3.5
    assert len(warnings) == 1 and "did not finish in time" in warnings[0]
    assert not any(socket.parent.exists() for socket in sockets)
    wait_until(lambda: not is_running(service), timeout=15)


@pytest.mark.slow
def test_a_server_that_refuses_connections_is_one_that_does_not_answer(online, server, warnings, monkeypatch):
    monkeypatch.setattr(tracking, "CONNECT_TIMEOUT", 0.5)
    server.__exit__()
    with wandb_record(online, RUN_ID, []) as log:
        log_steps(log, online, range(3))
    assert "wandb sync" in warnings[-1]
    assert wandb_history(latest_record(online)) == history(online)


def test_the_stop_button_interrupts_the_run(online, server, monkeypatch):
    monkeypatch.setattr(tracking, "INTERRUPT_TIMEOUT", 30.0)  # a busy machine may need more than the usual
    server.is_stopped = True
    with pytest.raises(KeyboardInterrupt), wandb_record(online, RUN_ID, []) as log:
        log_steps(log, online, [0])
        time.sleep(40)
    assert server.exit_code == 1


def test_disabled_it_leaves_nothing(offline):
    with wandb_record(replace(offline, wandb=WandbConfig(mode="disabled")), RUN_ID, []) as log:
        log_steps(log, offline, [0])
    assert not (Path(offline.out) / "wandb").exists()


def test_ten_thousand_steps_get_a_hundred_tables_even_if_each_is_evaluated(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "exists", lambda path: path.name.endswith("-test.jsonl") or "samples" in path.parts)
    schedule = Schedule(tmp_path, 10_000)
    steps = range(1, 10_001)
    due = {
        step: schedule.due({"step": step, "rollout/step": step, "eval/step": step, "eval/test": 0}) for step in steps
    }
    assert [step for step in steps if due[step]] == [1, *range(100, 10_001, 100)]
    assert list(due[100]) == ["samples/train", "samples/eval-test"]


def test_a_killed_run_takes_its_wandb_processes_and_their_files_with_it(offline, leftovers):
    script = (
        "import sys; from lockstep.rl.config import Config; from lockstep.rl.run.tracking import wandb_record\n"
        "with wandb_record(Config(out=sys.argv[1]), 'a', []): print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, offline.out]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        assert leftovers()
        started = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    assert len(started) >= 3
    wait_until(lambda: not any(map(is_running, started)), timeout=15)
