"""The driver's end of one worker. Sending and receiving never block, whatever state the worker is in."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep.rl.pool.messages import KILLED_BY, Kind, Message, encode, take_messages
from lockstep.rl.pool.scratch import Scratch
from lockstep.rl.pool.signals import STOP_SIGNAL, signals_blocked
from lockstep.rl.pool.user_code import Imports

STOP_SECONDS = 5.0
STDERR = 2
DEATHS = {KILLED_BY + number: f"was killed by {number.name}" for number in signal.Signals}
DEATHS[KILLED_BY + signal.SIGKILL] += ", perhaps for lack of memory"


class WorkerProcess:
    def __init__(self, beat: float, scratch: Scratch, pinned: Mapping[Path, bytes]) -> None:
        self.channel, theirs = socket.socketpair()
        self.channel.setblocking(False)
        self._received = bytearray()
        self._pinned = pinned
        self._imports = Imports.of_driver(pinned)
        self.unsent = bytearray(encode(Kind.IMPORTS, body=self._imports))
        program = (
            f"import sys; sys.path[:] = {self._imports.folders!r}; from lockstep.rl.pool.worker import main; "
            f"main({theirs.fileno()}, {scratch.lifeline}, {os.getpid()}, {beat})"
        )
        with theirs, signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=STDERR,  # the driver's own output may be JSON
                env=os.environ | {"TMPDIR": scratch.path},
                pass_fds=[theirs.fileno(), scratch.lifeline],
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )

    def send(self, kind: Kind, number: int, body: Any = None) -> None:
        if (imports := Imports.of_driver(self._pinned)) != self._imports:
            self._imports = imports
            self.unsent += encode(Kind.IMPORTS, body=imports)
        self.unsent += encode(kind, number, body)
        self.flush()

    def flush(self) -> None:
        with suppress(BlockingIOError, ConnectionError):  # `receive` reports a worker's end
            while self.unsent:
                del self.unsent[: self.channel.send(self.unsent, socket.MSG_NOSIGNAL)]

    def receive(self) -> tuple[list[Message], bool]:
        """What has arrived, and whether the worker still lives."""
        try:
            with suppress(ConnectionError):
                while data := self.channel.recv(1 << 16):
                    self._received += data
        except BlockingIOError:
            return take_messages(self._received), True
        return take_messages(self._received), False

    def wait(self, seconds: float) -> None:
        """Waits for it to exit, at most for that long."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def begin_stop(self) -> None:
        """Tells its guard to kill it and all that it started."""
        self.channel.close()
        self._process.send_signal(STOP_SIGNAL)

    def stop(self) -> str:
        """Ends it with all that it started, and says how it ended."""
        self.begin_stop()
        self.wait(STOP_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # in case its guard could not
        status = self._process.poll()
        return DEATHS.get(KILLED_BY - status if status and status < 0 else status or 0, f"exited with status {status}")
