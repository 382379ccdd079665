import asyncio
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from lockstep.rl.pool import CallFailed, Pool, dispatch, process
from lockstep.rl.rewards.loading import load_object

WAIT = 60
USER_FILE = """
import asyncio, ctypes, multiprocessing, os, re, subprocess, sys, tempfile, time
from dataclasses import dataclass

calls = []

@dataclass
class Counter:
    count: int = 0

    def step(self):
        calls.append(self)
        return Counter(self.count + 1), len(calls)

def divide(by): return 1 / by
def c_loop(): re.match("(a+)+$", "a" * 99 + "b")
def segfault(): ctypes.string_at(0)

def swallow():
    while True:
        try: time.sleep(99)
        except BaseException: pass

def leave_a_file():
    descriptor, path = tempfile.mkstemp(dir=tempfile.mkdtemp())
    os.write(descriptor, b"a response")
    return path

def terminate_children():
    program = subprocess.Popen(["sleep", "99"])
    fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[99])
    fork.start()
    program.terminate()
    fork.terminate()
    fork.join()
    return program.wait(), fork.exitcode

def start_daemon(path, then):
    leave_a_file()
    subprocess.run(f"setsid sleep 99 & echo $! {os.getpid()} > {path}.new; mv {path}.new {path}", shell=True)
    then()

async def later(seconds, function, *args):
    await asyncio.sleep(seconds)
    return function(*args)

async def hang(): await asyncio.sleep(99)
async def block(): await later(0.05, time.sleep, 99)
async def crash(): await later(0.05, os._exit, 3)

async def hold_the_gil_in_a_thread():
    await asyncio.sleep(0.05)
    await asyncio.to_thread(c_loop)

async def refuse_to_be_cancelled():
    while True:
        try: await asyncio.sleep(99)
        except BaseException: pass

async def block_in_pieces():
    while True: await later(0.01, time.sleep, 0.15)

async def meet(count):
    calls.append(asyncio.get_running_loop())
    while len(calls) < count: await asyncio.sleep(0.01)
    return len(set(calls))
"""


@pytest.fixture
def user(tmp_path):
    (tmp_path / "mine.py").write_text(USER_FILE)
    return sys.modules[load_object(f"{tmp_path}/mine.py:divide", "--reward").__module__]


@pytest.fixture(scope="module")
def pool():
    with Pool(1, WAIT) as pool:
        yield pool


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """An empty folder for temporary files, in this process and in those that it starts."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


def failure(future):
    error = future.exception(WAIT)
    assert isinstance(error, CallFailed)
    return str(error)


def eventually(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running(path):
    found = []
    for pid in map(int, path.read_text().split()):
        with suppress(psutil.NoSuchProcess):
            found += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return found


def test_large_arguments_and_results_arrive_whole(pool):
    data = os.urandom(5 << 20)
    assert [f.result(WAIT) for f in [pool.submit(bytes.upper, data) for _ in range(2)]] == [data.upper()] * 2


def test_instances_travel_both_ways_and_their_module_is_imported_once_as_the_driver_read_it(pool, user):
    Path(user.__file__).write_text("raise SystemExit('edited')")
    counter = user.Counter()
    for expected in (1, 2, 3):
        counter, num_calls = pool.submit(counter.step).result(WAIT)
        assert (counter, num_calls) == (user.Counter(expected), expected)


def test_a_traceback_holds_the_users_frames_alone(pool, user):
    assert re.findall(r'File ".*/(.*)"', failure(pool.submit(user.divide, 0))) == ["mine.py"]
    assert "lambda: 1 / 0" in failure(pool.submit(lambda: 1 / 0))


def test_plain_and_async_calls_may_use_signals_and_a_plain_one_its_own_loop(pool, user):
    assert pool.submit(signal.signal, signal.SIGALRM, signal.SIG_DFL).result(WAIT) == signal.SIG_DFL
    assert pool.submit(user.later, 0, signal.signal, signal.SIGALRM, signal.SIG_DFL).result(WAIT) == signal.SIG_DFL
    assert pool.submit(lambda: asyncio.run(asyncio.sleep(0, 7))).result(WAIT) == 7


def test_async_calls_run_at_once_on_one_loop(pool, user):
    assert [f.result(WAIT) for f in [pool.submit(user.meet, 40) for _ in range(40)]] == [1] * 40


def test_a_callback_may_submit(pool):
    second = Future()
    pool.submit(time.sleep, 0.05).add_done_callback(lambda _: second.set_result(pool.submit(abs, -2)))
    assert second.result(WAIT).result(WAIT) == 2


def test_a_cancelled_call_is_skipped(pool, tmp_path):
    pool.submit(time.sleep, 0.3)
    assert pool.submit((tmp_path / "ran").touch).cancel()
    assert pool.submit((tmp_path / "ran").exists).result(WAIT) is False


def test_a_future_may_be_cancelled_at_any_time(pool, user, caplog):
    async def cancel_after(seconds, *call):
        with suppress(TimeoutError, CallFailed):
            await asyncio.wait_for(asyncio.wrap_future(pool.submit(*call)), seconds)

    async def cancel_many():
        for call in [(time.sleep, 0.002), (user.later, 0.002, abs, 1), (user.divide, 0)]:
            for index in range(20):
                await cancel_after(index / 5000, *call)

    worker = pool.submit(os.getpid).result(WAIT)
    asyncio.run(cancel_many())
    assert pool.submit(os.getpid).result(WAIT) == worker
    assert caplog.text == ""


def test_a_large_call_to_a_worker_that_does_not_read_holds_up_neither_the_caller_nor_the_pool():
    with Pool(1, WAIT) as pool:
        os.kill(pool.submit(os.getpid).result(WAIT), signal.SIGSTOP)
        call = pool.submit(len, bytes(5 << 20))
        assert not wait([call], 0.1).done
    assert failure(call) == "the pool was closed"


def test_printing_and_reading_stdin_disturb_nothing(capfd):
    with Pool(1, WAIT) as pool:
        assert pool.submit(lambda: (print("hello"), sys.stdin.read())).result(WAIT) == (None, "")
    assert capfd.readouterr() == ("", "hello\n")


def test_a_worker_has_neither_torch_nor_the_terminals_process_group(pool):
    assert pool.submit(lambda: "torch" in sys.modules).result(WAIT) is False
    assert pool.submit(os.getpgrp).result(WAIT) != os.getpgrp()


def test_whatever_goes_wrong_fails_that_call_alone(pool, user):
    for call, cause in [
        ((sys.exit, 0), "SystemExit"),
        ((user.later, 0, sys.exit, 0), "SystemExit"),
        ((os._exit, 0), "exited with status 0"),
        ((user.segfault,), "killed by SIGSEGV"),
        ((signal.raise_signal, signal.SIGKILL), "lack of memory"),
        ((id, threading.Lock()), "cannot be sent"),
        ((threading.Lock,), "cannot pickle"),
    ]:
        failed = pool.submit(*call)
        after = pool.submit(abs, -1)
        assert cause in failure(failed)
        assert after.result(WAIT) == 1


@pytest.mark.parametrize("name", ["c_loop", "swallow"])
def test_the_time_limit_stops_a_call_and_all_that_it_started(user, tmp_path, name):
    with Pool(1, 1.0) as pool:
        stuck = pool.submit(user.start_daemon, tmp_path / "pids", getattr(user, name))
        queued = pool.submit(abs, -1)
        assert failure(stuck) == "timed out after 1 s"
        assert running(tmp_path / "pids") == []
        assert queued.result(WAIT) == 1


@pytest.mark.parametrize(
    "name", ["hang", "refuse_to_be_cancelled", "block", "block_in_pieces", "hold_the_gil_in_a_thread", "crash"]
)
def test_a_bad_async_call_does_not_fail_those_beside_it(user, name):
    with Pool(1, 0.4) as pool:
        first = pool.submit(user.later, 0.1, abs, -1)
        bad = pool.submit(getattr(user, name))
        last = pool.submit(user.later, 0.1, abs, -2)
        assert failure(bad) == ("its process exited with status 3" if name == "crash" else "timed out after 0.4 s")
        assert (first.result(WAIT), last.result(WAIT)) == (1, 2)


def test_async_calls_that_compute_are_not_charged_for_each_other(user):
    with Pool(1, 0.6) as pool:
        calls = [pool.submit(user.later, 0.02, time.sleep, 0.15) for _ in range(6)]
        assert [call.exception(WAIT) for call in calls] == [None] * 6


def test_async_calls_that_all_hang_time_out_together(user):
    with Pool(1, 0.5) as pool:
        pool.warm(user.hang).result(WAIT)
        start = time.monotonic()
        assert {failure(f) for f in [pool.submit(user.hang) for _ in range(40)]} == {"timed out after 0.5 s"}
        assert time.monotonic() - start < 10


def test_imports_have_a_deadline_of_their_own(tmp_path, monkeypatch):
    source = f"import os, time\nif os.getpid() != {os.getpid()}: time.sleep(%s)\ndef one(): return 1"
    (tmp_path / "slow.py").write_text(source % 0.8)
    (tmp_path / "stuck.py").write_text(source % 99)
    with Pool(1, 0.4) as pool:
        assert pool.submit(load_object(f"{tmp_path}/slow.py:one", "--x")).result(WAIT) == 1
        monkeypatch.setattr(process, "IMPORT_SECONDS", 0.2)
        assert "imports timed out" in failure(pool.submit(load_object(f"{tmp_path}/stuck.py:one", "--x")))


def test_workers_start_only_when_calls_queue(monkeypatch):
    with Pool(2, WAIT) as pool:
        monkeypatch.setattr(dispatch, "PATIENCE", 5.0)
        assert len({f.result(WAIT) for f in [pool.submit(os.getpid) for _ in range(128)]}) == 1
        monkeypatch.setattr(dispatch, "PATIENCE", 0.05)
        slow = [pool.submit(lambda: time.sleep(0.2) or os.getpid()) for _ in range(6)]
        assert len({f.result(WAIT) for f in slow}) == 2


def test_closing_ends_every_call_and_process(user, tmp_path):
    with Pool(1, WAIT) as pool:
        calls = [pool.submit(user.start_daemon, tmp_path / "pids", user.c_loop), pool.submit(abs, 1)]
        eventually((tmp_path / "pids").exists)
    assert {failure(call) for call in [*calls, pool.submit(abs, 1)]} == {"the pool was closed"}
    assert running(tmp_path / "pids") == []


def test_closing_is_quick_while_calls_hang_and_idle_workers_will_not_exit(user, monkeypatch):
    monkeypatch.setattr(dispatch, "PATIENCE", 0.0)
    monkeypatch.setattr(process, "EXIT_SECONDS", 0.5)
    with Pool(5, WAIT) as pool:
        pool.submit(user.swallow)

        def linger():
            threading.Thread(target=time.sleep, args=[99]).start()
            time.sleep(0.2)
            return os.getpid()

        idle = set()
        while len(idle) < 4:
            idle |= {call.result(WAIT) for call in [pool.submit(linger) for _ in range(5)]}
        start = time.monotonic()
    assert time.monotonic() - start < 4 * process.EXIT_SECONDS
    assert not any(map(psutil.pid_exists, idle))


def test_signals_to_every_process_fail_no_call_even_in_a_worker_that_is_starting(temporary):
    others = set(psutil.Process().children(recursive=True))
    with Pool(1, WAIT) as pool:
        call = pool.submit(lambda: time.sleep(0.2) or 7)
        signalled = set()
        while not call.done():
            for child in set(psutil.Process().children(recursive=True)) - others:
                with suppress(psutil.NoSuchProcess):
                    child.send_signal(signal.SIGTERM)
                    child.send_signal(signal.SIGINT)
                signalled.add(child)
        assert call.result() == 7
        assert len(signalled) >= 2
        assert all(child.status() != psutil.STATUS_ZOMBIE for child in signalled)


def test_a_call_can_still_terminate_the_processes_that_it_starts(pool, user):
    assert pool.submit(user.terminate_children).result(WAIT) == (-signal.SIGTERM, -signal.SIGTERM)


def test_temporary_files_outlast_a_killed_worker_but_not_the_pool(user, temporary):
    with pytest.raises(ZeroDivisionError), Pool(1, 0.3) as pool:
        path = Path(pool.submit(user.leave_a_file).result(WAIT))
        assert "timed out" in failure(pool.submit(lambda: user.leave_a_file() and time.sleep(99)))
        assert path.is_relative_to(temporary)
        assert path.exists()
        user.divide(0)
    assert list(temporary.iterdir()) == []


def test_closing_lets_an_idle_worker_flush_its_files(tmp_path):
    (tmp_path / "logs.py").write_text(f"file = open('{tmp_path}/log', 'a')\ndef note(): file.write('seen')")
    with Pool(1, WAIT) as pool:
        pool.submit(load_object(f"{tmp_path}/logs.py:note", "--x")).result(WAIT)
    assert (tmp_path / "log").read_text() == "seen"


def test_workers_and_their_files_go_with_a_killed_driver_whose_script_they_never_run(user, tmp_path, temporary):
    script = "import mine\nfrom lockstep.rl.pool import Pool\nprint('ran', file=open('runs', 'a'), flush=True)\n"
    (tmp_path / "main.py").write_text(script + "Pool(1, 99).submit(mine.start_daemon, 'pids', mine.c_loop).result()")
    with subprocess.Popen([sys.executable, "main.py"], cwd=tmp_path) as driver:
        try:
            eventually((tmp_path / "pids").exists)
            assert len(running(tmp_path / "pids")) == 2
            assert any(temporary.iterdir())
        finally:
            driver.kill()
    eventually(lambda: not running(tmp_path / "pids"))
    eventually(lambda: not any(temporary.iterdir()))
    assert (tmp_path / "runs").read_text() == "ran\n"
