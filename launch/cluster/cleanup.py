"""Ends a private Ray cluster's processes and removes its files when the driver ends, also by SIGKILL.

It runs as a script beside the driver and learns of the driver's end when its standard input closes.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

POLL_SECONDS = 0.25
EXIT_TIMEOUT = 10.0
MARK = "LOCKSTEP_CLUSTER"  # in the environment of the cluster's processes, with its folder as the value
# What the driver writes to the script.
CLUSTER_IS_UP = b"."
DRIVER_IS_DONE = b"!"


@contextmanager
def cleaning_up(scratch: Path) -> Iterator[Callable[[], object]]:
    """Ends the cluster's processes and removes `scratch` after the block, or when the driver dies.

    The cluster is the children that the driver starts until it calls the yielded function, and their descendants.
    """
    others = [str(child.pid) for child in psutil.Process().children()]
    command = [sys.executable, "-P", __file__, str(scratch), str(os.getpid()), *others]
    watcher = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
    assert watcher.stdin is not None
    pipe = watcher.stdin

    def cluster_is_up() -> None:
        del os.environ[MARK]
        pipe.write(CLUSTER_IS_UP)

    os.environ[MARK] = str(scratch)
    try:
        yield cluster_is_up
    finally:
        os.environ.pop(MARK, None)
        watcher.communicate(DRIVER_IS_DONE, 2 * EXIT_TIMEOUT)


def _descendants(roots: set[psutil.Process]) -> set[psutil.Process]:
    found = set(roots)
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            found.update(root.children(recursive=True))
    return found


def _marked(scratch: str) -> set[psutil.Process]:
    """Find the cluster's processes by their environment. One that began just before its parent died is in no tree."""
    processes = psutil.process_iter(["environ"])
    return {process for process in processes if (process.info["environ"] or {}).get(MARK) == scratch}


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        # A zombie whose other threads still run has not yet given back its memory.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def end_with_descendants(roots: set[psutil.Process]) -> None:
    """Kills processes and their descendants, and waits for them to go."""
    processes = _descendants(roots)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()  # psutil checks that the id has not passed to another process
    deadline = time.monotonic() + EXIT_TIMEOUT
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)


def _watch(driver: psutil.Process, others: set[int]) -> None:
    """Tracks the driver's children, but for `others`, and ends them when the driver is done or dead."""
    roots: set[psutil.Process] = set()
    watched: set[psutil.Process] = set()
    is_starting = True
    message = CLUSTER_IS_UP
    while message == CLUSTER_IS_UP:
        timeout = POLL_SECONDS if is_starting else 8 * POLL_SECONDS
        readable, _, _ = select.select([sys.stdin], [], [], timeout)
        if is_starting:
            with suppress(psutil.NoSuchProcess):
                roots |= {child for child in driver.children() if child.pid not in others}
        watched = set(filter(_is_alive, watched | _descendants(roots)))
        if readable:
            is_starting = False
            message = os.read(sys.stdin.fileno(), 1)

    end_with_descendants(watched)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `scancel` sends it to every process
    scratch_folder, driver_id, *other_ids = sys.argv[1:]
    _watch(psutil.Process(int(driver_id)), {os.getpid(), *map(int, other_ids)})
    end_with_descendants(_marked(scratch_folder))
    shutil.rmtree(scratch_folder, ignore_errors=True)
