"""Hands calls to workers and keeps their clocks, on one thread.

A call fails only for what it did itself. Async calls share a worker, so the time for which its loop was blocked does
not count against them, and if it dies or stays blocked, each of them runs again in a worker of its own.
"""

import itertools
import os
import pickle
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from lockstep.rl.pool.messages import Kind
from lockstep.rl.pool.process import WorkerProcess
from lockstep.rl.pool.scratch import Scratch
from lockstep.rl.pool.user_code import pickled, user_traceback

IMPORT_SECONDS = 600.0
CALLS_PER_WORKER = 64  # async calls at once
PATIENCE = 0.5  # the seconds for which calls queue before another worker starts
EXIT_SECONDS = 1.0  # for the idle workers to flush their files and run their exit handlers
TICK = 0.05


class CallFailed(Exception):
    """Its text is the traceback of the user's code, or says that the call timed out or how its process died."""


@dataclass
class _Call:
    number: int
    pickled: bytes
    future: Future[Any]
    alone: bool = False  # it must have a worker to itself
    shared: bool = False  # it has had company in its worker
    started: bool = False
    since: float = 0.0  # when it was sent, then when it started
    free_seconds: float = 0.0  # for which its worker's loop has not been blocked since

    def fail(self, cause: str) -> None:
        if self.future.running() or self.future.set_running_or_notify_cancel():
            self.future.set_exception(CallFailed(cause))


@dataclass(eq=False)
class _Worker:
    process: WorkerProcess
    calls: dict[int, _Call] = field(default_factory=dict)
    busy_with: int | None = None  # the call that has neither ended nor yielded to the loop
    warm: bool = False  # it has got through its first imports
    retired: bool = False  # a call timed out in it, so it is killed when the others have ended

    def accepts(self, call: _Call) -> bool:
        room = 1 if call.alone or any(other.alone for other in self.calls.values()) else CALLS_PER_WORKER
        return self.busy_with is None and not self.retired and len(self.calls) < room


class Pool:
    """Workers start on demand. Done-callbacks run on the pool's thread: they may submit, but must not wait."""

    def __init__(self, max_workers: int, timeout: float) -> None:
        self.max_workers = max_workers
        self.timeout = timeout
        self._queue: deque[_Call] = deque()
        self._workers: list[_Worker] = []
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._closed = False
        self._pinned: dict[Path, bytes] = {}
        self._scratch: Scratch | None = None  # made with the first worker
        self._queued_since = time.monotonic()
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._run, name="pool", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """The future always ends: with `function(*args)`, awaited if need be, or with CallFailed."""
        call = _Call(next(self._numbers), b"", Future())
        try:
            call.pickled = pickled((function, args))
        except Exception as error:
            call.fail(f"the call cannot be sent to a worker: {type(error).__name__}: {error}")
            return call.future
        with self._lock:
            if self._closed:
                call.fail("the pool was closed")
            else:
                self._queue.append(call)
                os.eventfd_write(self._wake, 1)
        return call.future

    def warm(self, *objects: Any) -> Future[Any]:
        """Has a worker import what `objects` need, ahead of the first call."""
        return self.submit(len, objects)

    def pin(self, files: Mapping[Path, bytes]) -> None:
        """Has workers import these files with this text, so that an edit during a run cannot reach some of them."""
        self._pinned.update(files)

    def close(self) -> None:
        """Ends the workers and removes their temporary files. Calls that have not ended fail."""
        with self._lock:
            if not self._closed:
                self._closed = True
                os.eventfd_write(self._wake, 1)
        if threading.current_thread() is not self._thread:
            self._thread.join(60.0)

    def _run(self) -> None:
        try:
            while not self._closed:
                self._wait()
                now = time.monotonic()  # before reading, so that a result that came in time is never found late
                for worker in list(self._workers):
                    self._read(worker)
                for worker in list(self._workers):
                    self._check_clocks(worker, now)
                self._dispatch(now)
        finally:
            with self._lock:
                self._closed = True
                os.close(self._wake)
            self._stop_workers()
            if self._scratch:
                self._scratch.remove()
            while self._queue:
                self._queue.popleft().fail("the pool was closed")

    def _stop_workers(self) -> None:
        """Ends all workers side by side. An idle one exits by itself when its channel closes."""
        for worker in self._workers:
            worker.process.channel.close()
            if worker.calls:
                worker.process.begin_stop()
        deadline = time.monotonic() + EXIT_SECONDS
        for worker in self._workers:
            worker.process.wait(max(0.0, deadline - time.monotonic()))
            worker.process.begin_stop()
        for worker in self._workers:
            worker.process.stop()
            self._queue.extend(worker.calls.values())

    def _wait(self) -> None:
        poll = select.poll()
        poll.register(self._wake, select.POLLIN)
        for worker in self._workers:
            poll.register(worker.process.channel, select.POLLIN | (select.POLLOUT if worker.process.unsent else 0))
        poll.poll(1000 * TICK if any(worker.calls for worker in self._workers) else None)
        with suppress(BlockingIOError):
            os.eventfd_read(self._wake)

    def _read(self, worker: _Worker) -> None:
        worker.process.flush()
        messages, lives = worker.process.receive()
        for kind, number, body in messages:
            if kind is Kind.BEAT:
                for call in worker.calls.values():
                    call.free_seconds += body
            elif kind is Kind.STARTED:
                worker.warm = True
                call = worker.calls[number]
                call.started = True
                call.since = time.monotonic()
                call.free_seconds = 0.0
            elif number in worker.calls:
                worker.busy_with = None if worker.busy_with == number else worker.busy_with
                if kind is not Kind.AWAITING:
                    _finish(worker.calls.pop(number), kind, body)
        if not lives or (worker.retired and not worker.calls):
            self._remove(worker)

    def _check_clocks(self, worker: _Worker, now: float) -> None:
        timed_out = f"timed out after {self.timeout:g} s"
        for call in list(worker.calls.values()):
            elapsed = now - call.since
            if not call.started:
                if elapsed > IMPORT_SECONDS:
                    return self._remove(worker, f"its imports timed out after {IMPORT_SECONDS:g} s")
            elif elapsed - (call.free_seconds if call.shared else 0.0) > self.timeout:
                return self._remove(worker, timed_out)
            elif min(elapsed, call.free_seconds) > self.timeout:
                del worker.calls[call.number]
                worker.retired = True
                worker.process.send(Kind.CANCEL, call.number)
                if not worker.calls:
                    self._remove(worker)
                call.fail(timed_out)

    def _remove(self, worker: _Worker, cause: str | None = None) -> None:
        self._workers.remove(worker)
        death = worker.process.stop()
        for call in reversed(worker.calls.values()):
            if call.shared:
                self._queue.appendleft(_Call(call.number, call.pickled, call.future, alone=True))
            else:
                call.fail(cause or f"its process {death}")

    def _dispatch(self, now: float) -> None:
        if not any(worker.calls for worker in self._workers) or any(w.calls and not w.warm for w in self._workers):
            self._queued_since = now
        while self._queue:
            call = self._queue[0]
            worker = next((worker for worker in self._workers if worker.accepts(call)), None)
            may_grow = len(self._workers) < self.max_workers and now - self._queued_since > PATIENCE
            if worker is None and self._workers and not may_grow:
                return
            self._queue.popleft()
            if call.future.running() or call.future.set_running_or_notify_cancel():
                try:
                    _assign(worker or self._start_worker(), call)
                except OSError as error:
                    call.fail(f"no worker could be started: {error}")
        self._queued_since = now

    def _start_worker(self) -> _Worker:
        self._scratch = self._scratch or Scratch()
        beat = min(TICK, self.timeout / 20)
        self._workers.append(_Worker(WorkerProcess(beat, self._scratch, self._pinned)))
        self._queued_since = time.monotonic()
        return self._workers[-1]


def _assign(worker: _Worker, call: _Call) -> None:
    worker.calls[call.number] = call
    worker.busy_with = call.number
    call.since = time.monotonic()
    for one in worker.calls.values():
        one.shared |= len(worker.calls) > 1
    worker.process.send(Kind.CALL, call.number, call.pickled)


def _finish(call: _Call, kind: Kind, body: Any) -> None:
    if kind is Kind.RAISED:
        return call.fail(body)
    try:
        result = pickle.loads(body)
    except (Exception, SystemExit) as error:
        return call.fail(f"its result cannot be unpickled:\n{user_traceback(error)}")
    call.future.set_result(result)
