"""Each side lives in a process of its own. Sides that fit on the card together start together, then take turns."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any

import psutil

from benchmarks.comparison.workload import Figures

_hosted: list[Any] = []


@dataclass(frozen=True)
class Side:
    name: str
    start: Callable[[], Any]  # builds it and warms it up
    gib: float
    works: Mapping[str, methodcaller]  # repeated in every round
    once: Mapping[str, methodcaller] = field(default_factory=dict)


@dataclass
class Measurements:
    runs: dict[str, list[Figures]] = field(default_factory=dict)  # by "side/work"
    failures: dict[str, str] = field(default_factory=dict)  # by side


def _start(build: Callable[[], Any]) -> None:
    _hosted.append(build())


def _work(call: methodcaller) -> Figures:
    return call(_hosted[0])


class Host:
    def __init__(self) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def close(self) -> None:
        for pid in list(self.pool._processes or ()):
            with suppress(psutil.NoSuchProcess):
                family = [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]
                for process in family:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        self.pool.shutdown()


def waves(sides: Sequence[Side], gib: float) -> Iterator[list[Side]]:
    """In order, as many at a time as fit."""
    wave: list[Side] = []
    for side in sides:
        if wave and side.gib + sum(other.gib for other in wave) > gib:
            yield wave
            wave = []
        wave.append(side)
    if wave:
        yield wave


def measure(wave: Sequence[Side], rounds: int, timeout: float, found: Measurements) -> None:
    """A side that fails is recorded and dropped, so that it costs no other side's figures."""
    hosts, started = {side.name: Host() for side in wave}, time.monotonic()

    def result(side: Side, pending: Future[Any], seconds: float) -> Any:
        try:
            return pending.result(seconds)
        except Exception as error:
            traceback.print_exception(error)
            found.failures[side.name] = (
                f"no answer in {timeout:g} s" if isinstance(error, TimeoutError) else repr(error)
            )
            hosts.pop(side.name).close()

    def run(side: Side, works: Mapping[str, methodcaller]) -> None:
        for work, call in works.items():
            if side.name in hosts and (figures := result(side, hosts[side.name].pool.submit(_work, call), timeout)):
                found.runs.setdefault(f"{side.name}/{work}", []).append(figures)
                print(f"{side.name}/{work}: {figures['seconds']:.3f} s", flush=True)

    try:
        for side, pending in [(side, hosts[side.name].pool.submit(_start, side.start)) for side in wave]:
            result(side, pending, max(0, started + timeout - time.monotonic()))
        print(f"Started in {time.monotonic() - started:.0f} s: {', '.join(hosts)}", flush=True)
        for _ in range(rounds):
            for side in wave:
                run(side, side.works)
        for side in wave:
            run(side, side.once)
    finally:
        for host in hosts.values():
            host.close()
