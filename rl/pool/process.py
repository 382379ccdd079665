"""The driver's end of one worker. Sending and receiving never block, whatever state the worker is in."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

from rl.pool.messages import KILLED_BY, Kind, Message, encode, take_messages
from rl.pool.user_code import FILES

STOP_SECONDS = 5.0
STDERR = 2
DEATHS = {KILLED_BY + number: f"was killed by {number.name}" for number in signal.Signals}
DEATHS[KILLED_BY + signal.SIGKILL] += ", perhaps for lack of memory"


class WorkerProcess:
    def __init__(self, beat: float) -> None:
        self.channel, theirs = socket.socketpair()
        self.channel.setblocking(False)
        self.unsent, self._received, self._imports = bytearray(), bytearray(), (_path(), dict(FILES))
        start = f"from rl.pool.worker import main; main({theirs.fileno()}, {os.getpid()}, {beat})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", f"import sys; sys.path[:] = {_path()!r}; {start}"],
                stdin=subprocess.DEVNULL,
                stdout=STDERR,  # the driver's own output may be JSON
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        self.unsent += encode(Kind.IMPORTS, body=self._imports)

    def send(self, kind: Kind, number: int, body: Any = None) -> None:
        if (imports := (_path(), dict(FILES))) != self._imports:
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

    def stop(self, grace: float = 0.0) -> str:
        """Ends it with all that it started, and says how it ended. It has `grace` seconds to exit by itself."""
        self.channel.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # in case its guard could not
        status = self._process.poll()
        return DEATHS.get(KILLED_BY - status if status and status < 0 else status or 0, f"exited with status {status}")


def _path() -> list[str]:
    return [str(folder) for folder in sys.path]
