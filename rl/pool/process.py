"""The driver's end of one worker: its calls and their deadlines. Nothing here blocks the pool's event loop."""

import asyncio
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path

from lockstep.rl.pool.guard import STOP_SIGNAL, Scratch, describe_exit
from lockstep.rl.pool.user_code import Imports
from lockstep.rl.pool.worker import Reply, Request, Status, timed_out

CALLS_PER_WORKER = 64  # async calls at once
IMPORT_SECONDS = 600.0
EXIT_SECONDS = 1.0  # for an idle worker to flush its files and run its exit handlers
KILL_SECONDS = 5.0  # for the guard to kill the worker and all that it started
STDERR = 2


@dataclass
class _Call:
    alone: bool  # it must have the worker to itself
    reply: asyncio.Future[Reply]
    deadline: asyncio.TimerHandle
    is_shared: bool = False  # another call has run beside it


class WorkerProcess:
    def __init__(self, timeout: float, scratch: Scratch, pinned: Mapping[Path, bytes], changed: asyncio.Event) -> None:
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[None] = self._loop.create_future()
        self.ready_at = math.inf  # when it got through its first imports
        self._timeout = timeout
        self._pinned = pinned
        self._changed = changed
        self._sent_imports: Imports | None = None
        self._calls: dict[int, _Call] = {}
        self._last_number = 0
        self._is_busy = False  # its last call has neither ended nor yielded to the event loop
        self._doomed_because: str | None = None  # once set, it takes no more calls
        self._connection, theirs = Pipe()
        program = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; from lockstep.rl.pool.worker import main; "
            f"main({theirs.fileno()}, {scratch.lifeline}, {os.getpid()})"
        )
        with theirs:
            self._guard = subprocess.Popen(
                [sys.executable, "-u", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=STDERR,  # the driver's own output may be JSON
                env=os.environ | {"TMPDIR": scratch.path},
                pass_fds=[theirs.fileno(), scratch.lifeline],
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        threading.Thread(target=self._read_replies, name="pool-reader", daemon=True).start()

    def accepts(self, alone: bool) -> bool:
        is_exclusive = alone or any(call.alone for call in self._calls.values())
        room = 1 if is_exclusive else CALLS_PER_WORKER
        return len(self._calls) < room and not self._is_busy and not self._doomed_because

    def start_call(self, pickled_call: bytes, alone: bool) -> asyncio.Future[Reply]:
        """Send a call. The future always ends, with the call's last reply."""
        cause = f"its imports timed out after {IMPORT_SECONDS:g} s"
        call = _Call(alone, self._loop.create_future(), self._loop.call_later(IMPORT_SECONDS, self._kill, cause))
        self._last_number += 1
        self._calls[self._last_number] = call
        self._is_busy = True
        for each in self._calls.values():
            each.is_shared |= len(self._calls) > 1
        imports = Imports.of_driver(self._pinned)
        new_imports = None if imports == self._sent_imports else imports
        self._sent_imports = imports
        self._loop.run_in_executor(
            None, self._send, Request(self._last_number, pickled_call, self._timeout, new_imports)
        )
        return call.reply

    def close(self) -> asyncio.Future[None]:
        """Kill the worker if it has calls, and otherwise ask it to exit."""
        if not self._calls:
            self._loop.run_in_executor(None, self._send, None)
        self._loop.call_later(0 if self._calls else EXIT_SECONDS, self._kill, "it was closed")
        return self.exited

    def _send(self, request: Request | None) -> None:
        with suppress(OSError):  # `_read_replies` reports a worker's end
            self._connection.send(request)

    def _read_replies(self) -> None:
        """Pass replies to the loop. The guard holds the connection open until every process of the worker has ended."""
        with suppress(EOFError, OSError):
            while True:
                self._loop.call_soon_threadsafe(self._on_reply, self._connection.recv())
        self._loop.call_soon_threadsafe(self._on_exit)

    def _on_reply(self, reply: Reply) -> None:
        self.ready_at = min(self.ready_at, time.monotonic())
        call = self._calls.get(reply.number)
        if call is None:
            return
        if reply.status is Status.STARTED:
            call.deadline.cancel()
            call.deadline = self._loop.call_later(self._timeout, self._on_overdue, call)
            return
        if reply.number == self._last_number:
            self._is_busy = False
            self._changed.set()
        if reply.status is Status.TIMED_OUT:  # what it started lives on until the calls beside it have ended
            self._doomed_because = reply.failure
        if reply.status is not Status.YIELDED:
            self._finish(reply)
        if self._doomed_because and not self._calls:
            self._kill(self._doomed_because)

    def _on_overdue(self, call: _Call) -> None:
        """Kill the worker, but give a shared call as long again: the others may have held up its event loop."""
        grace = self._timeout if call.is_shared else 0
        call.deadline = self._loop.call_later(grace, self._kill, timed_out(self._timeout))

    def _kill(self, cause: str) -> None:
        self._doomed_because = self._doomed_because or cause
        self._guard.send_signal(STOP_SIGNAL)
        self._loop.call_later(KILL_SECONDS, self._on_exit)

    def _on_exit(self) -> None:
        if self.exited.done():
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)  # in case the guard could not
        death = f"its process {describe_exit(self._guard.wait())}"
        for number, call in list(self._calls.items()):
            status = Status.LOST_WITH_OTHERS if call.is_shared else Status.FAILED
            self._finish(Reply(number, status, failure=self._doomed_because or death))
        self.exited.set_result(None)

    def _finish(self, reply: Reply) -> None:
        call = self._calls.pop(reply.number)
        call.deadline.cancel()
        call.reply.set_result(reply)
        self._changed.set()
