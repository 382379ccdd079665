"""The run's record in wandb.

wandb waits without a deadline, raises from `log` and exits the process when its server or its service goes away. So it
runs in a process of its own, the writer, which a thread feeds. Training only ever puts a row into a queue.
"""

import logging
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING

import psutil

from rl.config import Config, to_table
from rl.errors import UserError
from rl.run.tracking.messages import Failure, Mode, Request

if TYPE_CHECKING:  # it imports torch, which the writer has no use for
    from rl.run.metrics import Metrics

log = logging.getLogger(__name__)

PATIENCE = 10.0  # how long the server may hold up the start of training
CONNECT_TIMEOUT = 60.0  # from then on the run is recorded offline
UPLOAD_TIMEOUT = 60.0  # how long the server may hold up the end
TIMEOUT = 120.0  # for what needs no server: to load wandb, and to finish an offline record


@contextmanager
def wandb_record(config: Config, run_id: str, history: Sequence["Metrics"]) -> Iterator[Callable[["Metrics"], None]]:
    """Yields a function that logs one step, whose samples must be in the run's folder by then.

    A kill loses what wandb had not yet written, so the steps that it lacks are first sent again from `history`.
    Offline that is all of them: each writer makes a new file of the same run, and the newest one is whole.
    """
    mode = config.wandb.mode or ("online" if config.wandb.project else "offline")
    if mode == "disabled":
        yield lambda metrics: None
        return
    feeder, exit_code = _Feeder(config, run_id, history, mode), 1
    try:
        feeder.begin()
        yield lambda metrics: feeder.queue.put(dict(metrics))
        exit_code = 0
    finally:
        feeder.finish(exit_code)


class _Feeder(threading.Thread):
    """If the first writer fails, at any moment, a second one records the whole run offline."""

    def __init__(self, config: Config, run_id: str, history: Sequence["Metrics"], mode: Mode) -> None:
        super().__init__(name="wandb", daemon=True)
        assert config.out is not None
        self.config, self.run_id, self.mode, self.folder = config, run_id, mode, Path(config.out).absolute()
        self.queue = SimpleQueue["Metrics | int"]()  # rows, and last the run's exit code
        self.taken: list[Metrics | int] = [*history]
        self.loaded, self.started = threading.Event(), threading.Event()
        self.writer: psutil.Popen | None = None
        self.refusal: str | None = None
        self.is_late = self.is_abandoned = False

    def begin(self) -> None:
        self.start()
        if not (self.loaded.wait(TIMEOUT) and self.started.wait(PATIENCE)):
            log.warning("wandb has not answered yet. The run goes on, and its steps are kept for wandb.")
            self.started.set()
        if self.refusal is not None:
            advice = "Run `wandb login` and check --wandb.project and --wandb.entity, or pass --wandb.mode offline."
            raise UserError(f"wandb did not start: {self.refusal}" + (f"\n{advice}" if self.mode == "online" else ""))

    def finish(self, exit_code: int) -> None:
        self.queue.put(exit_code)
        try:
            self.join(UPLOAD_TIMEOUT if self.mode == "online" else 0)
            if self.is_alive() and self.mode == "online":
                self.is_late = True
                self._kill_writer()
            self.join(TIMEOUT)
        finally:
            self.is_late = self.is_abandoned = True
            self._kill_writer()
            self.join(PATIENCE)

    def run(self) -> None:
        try:
            failure = self._write()
            if failure and failure.is_mistake and not self.started.is_set():
                self.refusal = failure.reason
                return
            if failure and not self.is_abandoned:
                self.mode = "offline"
                sync = shlex.join(["wandb", "sync", str(self.folder / "wandb" / "latest-run")])
                log.warning("Lost wandb (%s). Recording the whole run offline; `%s` uploads it.", failure.reason, sync)
                self.started.set()
                failure = self._write()
            if failure:
                log.warning("The wandb record is incomplete (%s). metrics.jsonl has every step.", failure.reason)
        finally:
            self.loaded.set()
            self.started.set()

    def _write(self) -> Failure | None:
        """The writer answers once loaded, once started and once finished: with None, or with its failure."""
        ours, theirs = Pipe()
        try:
            with theirs:
                self.writer = self._spawn(theirs.fileno())
            with suppress(ConnectionError):  # its last words can still be read
                ours.send(
                    Request(self.folder, self.run_id, self.mode, to_table(self.config), sys.argv, CONNECT_TIMEOUT)
                )
                for event in (self.loaded, self.started):
                    if not ours.poll(TIMEOUT):
                        return Failure("it did not start in time")
                    if failure := ours.recv():
                        return failure
                    event.set()
                for message in self._messages():
                    ours.send(message)
            return ours.recv()  # `finish` sets the deadline
        except (EOFError, OSError) as error:
            ended = "its process ended" if isinstance(error, EOFError | ConnectionError) else str(error)
            return Failure("it did not finish in time" if self.is_late else ended)
        finally:
            self._kill_writer()
            ours.close()

    def _messages(self) -> Iterator["Metrics | int"]:
        yield from self.taken
        while not (self.taken and isinstance(self.taken[-1], int)):
            self.taken.append(self.queue.get())
            yield self.taken[-1]

    def _spawn(self, descriptor: int) -> psutil.Popen:
        """In a session of its own, so that it outlives Ctrl-C and ends the record."""
        tables = str(self.folder / "wandb")  # an offline record points to them, so they stay in the run's folder
        defaults = {"WANDB_ERROR_REPORTING": "false", "WANDB_DATA_DIR": tables, "WANDB_CACHE_DIR": tables}
        environment = defaults | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(sys.path)}
        environment.pop("WANDB_SERVICE", None)  # that of a program that calls Lockstep and uses wandb itself
        command = [sys.executable, "-P", "-m", "rl.run.tracking.writer", str(descriptor), str(os.getpid())]
        return psutil.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[descriptor], start_new_session=True
        )

    def _kill_writer(self) -> None:
        if (writer := self.writer) is None:
            return
        with suppress(psutil.NoSuchProcess):
            for process in [writer, *writer.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        with suppress(psutil.TimeoutExpired):
            writer.wait(PATIENCE)
