"""Each side lives in a process of its own. Sides that fit on the card together start together, then take turns."""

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

from benchmarks.cards import cached_kernels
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


@dataclass
class Measurements:
    runs: dict[str, list[Figures]] = field(default_factory=dict)  # by "side/work"
    failures: dict[str, str] = field(default_factory=dict)  # by side


def _start(build: Callable[[], Any]) -> None:
    _hosted.append(build())


def _work(call: methodcaller) -> Figures:
    return call(_hosted[0])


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


def measure(wave: Sequence[Host], rounds: int, context_rounds: int, timeout: float, found: Measurements) -> None:
    """A side that fails is recorded and dropped, so that it costs no other side's figures."""
    alive = list(wave)
    started = time.monotonic()

    def result(host: Host, pending: Future[Any], seconds: float) -> Any:
        try:
            return pending.result(seconds)
        except Exception as error:
            traceback.print_exception(error)
            found.failures[host.side.name] = (
                f"no answer in {timeout:g} s" if isinstance(error, TimeoutError) else repr(error)
            )
            alive.remove(host)
            host.close()

    def run(host: Host, works: Mapping[str, methodcaller]) -> None:
        for work, call in works.items():
            cached = cached_kernels()
            if host in alive and (figures := result(host, host.submit(_work, call), timeout)):
                found.runs.setdefault(f"{host.side.name}/{work}", []).append(figures)
                late = "".join(f", compiled {path.stem}" for path in sorted(cached_kernels() - cached))
                print(f"{host.side.name}/{work}: {figures['seconds']:.3f} s{late}", flush=True)

    print(f"Starting {', '.join(host.side.name for host in wave)}", flush=True)
    for host, pending in [(host, host.submit(_start, host.side.start)) for host in wave]:
        result(host, pending, max(0, started + timeout - time.monotonic()))
    print(f"Started in {time.monotonic() - started:.0f} s", flush=True)
    for _ in range(rounds):
        for host in wave:
            run(host, host.side.works)
    for _ in range(context_rounds):
        for host in wave:
            run(host, host.side.context)
    for host in alive:
        host.close()
