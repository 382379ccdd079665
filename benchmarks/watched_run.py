"""Runs `lockstep train` in another process, and records its start, its steps and its memory."""

import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import psutil

from benchmarks.cards import PeakWatch, cached_kernels
from lockstep.launch.cluster.cleanup import end_with_descendants
from lockstep.rl.run.metrics import Metrics

LOCKSTEP = (sys.executable, "-m", "lockstep.launch.cli")
ROOT = Path(__file__).parents[1]
POLL_SECONDS = 0.05
CHECK_TIMEOUT = 600.0
EXIT_TIMEOUT = 15.0


@dataclass(frozen=True)
class Memory:
    gpu_gib: float  # that the run held on one card, at most
    host_gib: float  # the largest resident size of any one process
    estimate: dict[str, Any]  # by `lockstep check`


@dataclass(frozen=True)
class Run:
    status: int
    out: Path
    steps: list[Metrics]
    start_seconds: float  # from the command to the start of step 1
    kernels_compiled: int  # that were not in Triton's cache
    memory: Memory | None


def watch_run(
    arguments: Sequence[str], out: Path, timeout: float, with_memory: bool, command: Sequence[str] = LOCKSTEP
) -> Run:
    """Train into `out`. Raise TimeoutError if `timeout` seconds pass without a new step.

    Watching the memory asks the driver every POLL_SECONDS, which may slow the steps.
    """
    arguments = [*arguments, "--out", str(out)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    metrics = out / "metrics.jsonl"
    cached = cached_kernels()
    started = time.monotonic()
    gpu = PeakWatch()
    host_gib = 0.0
    first_row = math.inf
    memory = None
    with ExitStack() as running:
        if with_memory:  # it has measured the free memory long before the run takes any
            checking = psutil.Popen([*LOCKSTEP, "check", *arguments, "--json"], stdout=subprocess.PIPE, env=environment)
            running.callback(_end, checking)
        process = psutil.Popen([*command, "train", *arguments], env=environment)
        running.callback(_end, process)
        deadline = started + timeout
        metrics_size = 0
        for poll in takewhile(lambda _: process.poll() is None, count()):
            if with_memory:
                gpu.read()
            if with_memory and poll % 20 == 0:
                host_gib = max(host_gib, _largest_resident_gib(process))
            time.sleep(POLL_SECONDS)
            if metrics.exists() and metrics.stat().st_size > metrics_size:
                metrics_size = metrics.stat().st_size
                first_row = min(first_row, time.monotonic() - started)
                deadline = time.monotonic() + timeout
            if time.monotonic() > deadline:
                raise TimeoutError(f"lockstep train finished no step in {timeout:g} s")
        if with_memory:
            checked, _ = checking.communicate(timeout=CHECK_TIMEOUT)
            memory = Memory(gpu.gib, host_gib, json.loads(checked or "{}").get("memory_gib") or {})
    steps = [json.loads(line) for line in metrics.read_text().splitlines()] if metrics.exists() else []
    start_seconds = first_row - steps[0]["perf/step_time"] if steps else math.inf
    return Run(process.returncode, out, steps, start_seconds, len(cached_kernels() - cached), memory)


def _largest_resident_gib(process: psutil.Process) -> float:
    with suppress(psutil.NoSuchProcess):
        return max(member.memory_info().rss for member in (process, *process.children(recursive=True))) / 2**30
    return 0.0


def _end(process: psutil.Popen) -> None:
    """Ask a command that still runs to stop, and then kill what is left of it."""
    if process.poll() is not None:
        return
    with suppress(psutil.NoSuchProcess):
        family = {process, *process.children(recursive=True)}
        process.terminate()
        with suppress(psutil.TimeoutExpired):
            process.wait(EXIT_TIMEOUT)
        end_with_descendants(family)
