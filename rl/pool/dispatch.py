"""Queues calls and hands them to workers. Each call is a coroutine on the pool's own thread."""

import asyncio
import pickle
import signal
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from lockstep.rl.pool.guard import DRIVER_SIGNALS, STOP_SIGNAL, Scratch
from lockstep.rl.pool.process import WorkerProcess
from lockstep.rl.pool.user_code import pickled, user_traceback
from lockstep.rl.pool.worker import TICK, Reply, Status

PATIENCE = 0.5  # the seconds for which a call queues before another worker starts
CLOSE_SECONDS = 60.0


class CallFailed(Exception):
    """Its text is the traceback of the user's code, or says that the call timed out or how its process died."""


class Pool:
    """Workers start on demand. Done-callbacks run on the pool's thread: they may submit, but must not wait."""

    def __init__(self, max_workers: int, timeout: float) -> None:
        self.max_workers = max_workers
        self.timeout = timeout
        self._workers: list[WorkerProcess] = []
        self._pinned: dict[Path, bytes] = {}
        self._scratch: Scratch | None = None  # made with the first worker
        self._queue = asyncio.Lock()  # held by the call whose turn is next
        self._changed = asyncio.Event()  # a worker may have become free
        self._closing = asyncio.Event()
        self._closed_because: str | None = None
        self._lock = threading.RLock()  # no call reaches the loop after `close`
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._run_loop, name="pool", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Queue `function(*args)`. The future ends with its result, awaited if need be, or with CallFailed.

        Cancelling the future skips a call that is still queued, and drops the result of one that has begun.
        """
        try:
            call = pickled((function, args))
        except Exception as error:
            return _failed(f"the call cannot be sent to a worker: {type(error).__name__}: {error}")
        with self._lock:
            if self._closed_because:
                return _failed(self._closed_because)
            return asyncio.run_coroutine_threadsafe(self._run_call(call), self._loop)

    def warm(self, *objects: Any) -> Future[Any]:
        """Have a worker import what `objects` need, ahead of the first call."""
        return self.submit(len, objects)

    def pin(self, files: Mapping[Path, bytes]) -> None:
        """Have workers import these files with this text, so that an edit during a run cannot reach some of them."""
        self._pinned.update(files)

    def close(self, cause: str = "the pool was closed") -> None:
        """End the workers and remove their temporary files. Calls that have not ended fail with `cause`."""
        with self._lock:
            if not self._closed_because:
                self._closed_because = cause
                self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(CLOSE_SECONDS)

    def _run_loop(self) -> None:
        # A process inherits this thread's mask, so a worker is safe from these signals from its first instruction on.
        signal.pthread_sigmask(signal.SIG_BLOCK, {*DRIVER_SIGNALS, STOP_SIGNAL})
        asyncio.run(self._serve_until_closed(), loop_factory=lambda: self._loop)
        if self._scratch:
            self._scratch.remove()

    async def _serve_until_closed(self) -> None:
        await self._closing.wait()
        calls = asyncio.all_tasks() - {asyncio.current_task()}
        exits = [worker.close() for worker in self._workers]
        await asyncio.gather(*calls, *exits, return_exceptions=True)

    async def _run_call(self, call: bytes) -> Any:
        """Run a call. If it shared a worker that was lost, run it again alone, so that only its own fault fails it."""
        reply = await self._run_in_worker(call, alone=False)
        if reply.status is Status.LOST_WITH_OTHERS:
            reply = await self._run_in_worker(call, alone=True)
        if reply.status is not Status.RETURNED:
            raise CallFailed(self._closed_because or reply.failure)
        try:
            return pickle.loads(reply.result)
        except (Exception, SystemExit) as error:
            raise CallFailed(f"its result cannot be unpickled:\n{user_traceback(error)}") from None

    async def _run_in_worker(self, call: bytes, alone: bool) -> Reply:
        queued_at = time.monotonic()
        async with self._queue:
            worker = await self._free_worker(alone, queued_at)
            reply = worker.start_call(call, alone)
        return await asyncio.shield(reply)

    async def _free_worker(self, alone: bool, queued_at: float) -> WorkerProcess:
        """Wait for a worker that can take a call, or start one."""
        while not self._closed_because:
            self._workers = [worker for worker in self._workers if not worker.exited.done()]
            for worker in self._workers:
                if worker.accepts(alone):
                    return worker
            # A worker that is still importing is about to shorten the queue, so that time does not count.
            waited = time.monotonic() - max([queued_at, *(worker.ready_at for worker in self._workers)])
            if not self._workers or (len(self._workers) < self.max_workers and waited > PATIENCE):
                return self._start_worker()
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), TICK)
        raise CallFailed(self._closed_because)

    def _start_worker(self) -> WorkerProcess:
        try:
            self._scratch = self._scratch or Scratch()
            worker = WorkerProcess(self.timeout, self._scratch, self._pinned, self._changed)
        except OSError as error:
            raise CallFailed(f"no worker could be started: {error}") from None
        self._workers.append(worker)
        return worker


def _failed(cause: str) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(CallFailed(cause))
    return future
