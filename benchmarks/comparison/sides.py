"""Each side lives in a process of its own. Sides that fit on the card together start together, then take turns."""

import gc
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from operator import methodcaller
from typing import Any

import psutil
import torch

from benchmarks.comparison.profiles import Profile
from benchmarks.comparison.workload import Figures
from lockstep.launch.cluster.cleanup import end_with_descendants

_hosted: list[Any] = []


@dataclass(frozen=True)
class Side:
    name: str
    start: Callable[[], Any]  # builds it and warms it up
    gib: float  # what it holds on the card
    works: Mapping[str, methodcaller] = field(default_factory=dict)  # that a ratio is made of
    context: Mapping[str, methodcaller] = field(default_factory=dict)  # the others
    passing_gib: float = 0  # what it takes beyond that while it works
    imports: Sequence[str] = ()  # slow ones, done long before its turn
    profiles: Mapping[str, methodcaller] = field(default_factory=dict)  # taken last, since they slow the process


@dataclass
class Measurements:
    runs: dict[str, list[Figures]] = field(default_factory=dict)  # by "side/work"
    failures: dict[str, str] = field(default_factory=dict)  # by "side/work", or by side if all of it was lost
    profiles: dict[str, Profile] = field(default_factory=dict)  # by "side/work"


class WorkFailed(Exception):
    """A work raised an exception. Its side can go on with others."""


def _start(build: Callable[[], Any]) -> None:
    _hosted.append(build())


def _work(call: methodcaller) -> Any:
    """Do a work. If it fails, give its memory back to the other sides."""
    try:
        return call(_hosted[0])
    except Exception as error:
        traceback.print_exception(error)
        reason = repr(error)
    gc.collect()
    torch.cuda.empty_cache()
    raise WorkFailed(reason)


def _import(modules: Sequence[str]) -> None:
    for module in modules:
        import_module(module)


class Host:
    def __init__(self, side: Side) -> None:
        self.side = side
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.pool.submit(_import, side.imports)

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """If the process has died, the future says so."""
        try:
            return self.pool.submit(function, *args)
        except BrokenExecutor as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed

    def close(self) -> None:
        for pid in list(self.pool._processes or ()):
            with suppress(psutil.NoSuchProcess):
                end_with_descendants({psutil.Process(pid)})
        self.pool.shutdown()


def waves(hosts: Sequence[Host], gib: float) -> Iterator[list[Host]]:
    """In order, as many at a time as fit."""
    wave: list[Host] = []
    for host in hosts:
        sides = [member.side for member in (*wave, host)]
        if wave and sum(side.gib for side in sides) + max(side.passing_gib for side in sides) > gib:
            yield wave
            wave = []
        wave.append(host)
    if wave:
        yield wave


def measure(
    wave: Sequence[Host],
    rounds: int,
    context_rounds: int,
    timeout: float,
    found: Measurements,
    on_change: Callable[[], None] = lambda: None,
) -> None:
    """Start the sides and run their works. A work that raises is dropped, and so is a side that dies or hangs."""
    alive = list(wave)
    started = time.monotonic()

    def result(host: Host, name: str, pending: Future[Any], seconds: float) -> Any:
        try:
            return pending.result(seconds)
        except WorkFailed as error:
            found.failures[name] = str(error)
        except Exception as error:
            traceback.print_exception(error)
            is_late = isinstance(error, TimeoutError)
            found.failures[host.side.name] = f"{name} gave no answer in {timeout:g} s" if is_late else repr(error)
            alive.remove(host)
            host.close()
        on_change()
        return None

    def answers(host: Host, calls: Mapping[str, methodcaller]) -> Iterator[tuple[str, Any]]:
        for work, call in calls.items():
            name = f"{host.side.name}/{work}"
            can_run = host in alive and name not in found.failures
            if can_run and (answer := result(host, name, host.submit(_work, call), timeout)):
                yield name, answer

    def run(host: Host, works: Mapping[str, methodcaller]) -> None:
        for name, figures in answers(host, works):
            found.runs.setdefault(name, []).append(figures)
            print(f"{name}: {figures['seconds']:.3f} s", flush=True)
            on_change()

    print(f"Starting {', '.join(host.side.name for host in wave)}", flush=True)
    for host, pending in [(host, host.submit(_start, host.side.start)) for host in wave]:
        result(host, host.side.name, pending, max(0, started + timeout - time.monotonic()))
    print(f"Started in {time.monotonic() - started:.0f} s", flush=True)
    for _ in range(rounds):
        for host in wave:
            run(host, host.side.works)
    for _ in range(context_rounds):
        for host in wave:
            run(host, host.side.context)
    for host in wave:
        for name, profile in answers(host, host.side.profiles):
            found.profiles[name] = profile
            on_change()
    for host in alive:
        host.close()
