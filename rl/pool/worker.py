"""A worker is two processes: one runs the calls, and its parent, which runs none of the user's code, ends them."""

import asyncio
import ctypes
import inspect
import os
import pickle
import signal
import socket
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from lockstep.rl.pool.messages import KILLED_BY, Kind, encode, take_messages
from lockstep.rl.pool.signals import DRIVER_SIGNALS, STOP_SIGNAL, ignore_driver_signals
from lockstep.rl.pool.user_code import add_files, add_folders, import_from_pinned, pickled, user_traceback

PR_SET_CHILD_SUBREAPER = 36
WATCHED = {signal.SIGCHLD, STOP_SIGNAL}


def main(descriptor: int, lifeline: int, driver: int, beat: float) -> None:
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # a daemon that a call starts stays a descendant
    signal.pthread_sigmask(signal.SIG_SETMASK, WATCHED | DRIVER_SIGNALS)
    if child := os.fork():
        guard(child, driver)
    os.close(lifeline)
    ignore_driver_signals()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with suppress(ConnectionError):
        Server(channel, beat).serve()


def guard(child: int, driver: int) -> NoReturn:
    """Kills every descendant once the child ends, or the driver ends or says so. Exits as the child did."""
    import psutil  # after the fork, so that the first call does not wait for it

    statuses: dict[int, int] = {}
    while child not in statuses and os.getppid() == driver:
        received = signal.sigtimedwait(WATCHED, 0.2)
        if received and received.si_signo == STOP_SIGNAL:
            break
        statuses = _reap()
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        signal.sigtimedwait({signal.SIGCHLD}, 0.05)
        statuses |= _reap()
    os._exit(statuses[child] if statuses[child] >= 0 else KILLED_BY - statuses[child])


def _reap() -> dict[int, int]:
    statuses = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return statuses


class Server:
    """Everything runs on the main thread, where signals work. The loop pauses for a plain call, which may start one."""

    def __init__(self, channel: socket.socket, beat: float) -> None:
        self.channel = channel
        self.beat = beat
        self.loop = asyncio.new_event_loop()
        self.pinned: dict[Path, bytes] = {}
        self.tasks: dict[int, asyncio.Task[None]] = {}

    def serve(self) -> None:
        import_from_pinned(self.pinned)
        received = bytearray()
        self.loop.add_reader(self.channel, self.loop.stop)
        self.loop.call_soon(self._beat)
        while True:
            asyncio.set_event_loop(self.loop)
            self.loop.run_forever()
            try:
                data = self.channel.recv(1 << 18, socket.MSG_DONTWAIT)
            except BlockingIOError:
                continue
            if not data:
                return
            received += data
            for kind, number, body in take_messages(received):
                if kind is Kind.IMPORTS:
                    add_folders(body.folders)
                    add_files(body.files)
                    self.pinned.update(body.pinned)
                elif kind is Kind.CALL:
                    self._call(number, body)
                elif number in self.tasks:
                    self.tasks[number].cancel()

    def _call(self, number: int, call: bytes) -> None:
        try:
            function, args = pickle.loads(call)
            self._send(Kind.STARTED, number)
            result = function(*args)
            if inspect.isawaitable(result):
                self.tasks[number] = self.loop.create_task(self._await(number, result))
                self.loop.call_soon(self._send, Kind.AWAITING, number)  # after the task's first step
            else:
                self._send(Kind.RETURNED, number, pickled(result))
        except BaseException as error:
            self._send(Kind.RAISED, number, user_traceback(error))

    async def _await(self, number: int, pending: Awaitable[Any]) -> None:
        try:
            self._send(Kind.RETURNED, number, pickled(await pending))
        except BaseException as error:
            self._send(Kind.RAISED, number, user_traceback(error))
        finally:
            del self.tasks[number]

    def _beat(self) -> None:
        if self.tasks:
            self._send(Kind.BEAT, body=self.beat)
        self.loop.call_later(self.beat, self._beat)

    def _send(self, kind: Kind, number: int = -1, body: Any = None) -> None:
        with suppress(ConnectionError):  # the driver has gone, which `serve` finds out next
            self.channel.sendall(encode(kind, number, body))
