"""The run's record in wandb.

wandb waits without a deadline, raises from `log` and exits the process when its server or its service goes away. So it
runs in a process of its own, the writer, which a thread feeds. Training only ever puts a row into a queue.
"""

import logging
import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING

from lockstep.rl.config import Config, to_table
from lockstep.rl.errors import UserError
from lockstep.rl.interrupts import before_forced_exit
from lockstep.rl.redaction import hide_secrets
from lockstep.rl.run.changes import read_changes
from lockstep.rl.run.report.secrets import without_secrets
from lockstep.rl.run.tracking.messages import Failure, Mode, Request
from lockstep.rl.run.tracking.process import WriterProcess

if TYPE_CHECKING:  # it imports torch, which the writer has no use for
    from lockstep.rl.run.metrics import Metrics

log = logging.getLogger(__name__)

PATIENCE = 10.0  # how long the server may hold up the start of training
CONNECT_TIMEOUT = 60.0  # from then on the run is recorded offline
UPLOAD_TIMEOUT = 60.0  # how long the server may hold up the end
TIMEOUT = 120.0  # for what needs no server: to load wandb, and to finish an offline record
INTERRUPT_TIMEOUT = 2.0  # how long wandb may hold up the end after Ctrl-C or SIGTERM
FEEDER_TIMEOUT = 0.5  # for the feeder to notice that its writer has been killed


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
    feeder = _Feeder(config, run_id, history, mode)
    with before_forced_exit(feeder.abandon):
        try:
            feeder.begin()
            yield lambda metrics: feeder.queue.put(dict(metrics))
        except BaseException as error:
            feeder.finish(exit_code=1, is_interrupted=_follows_interrupt(error))
            raise
        feeder.finish(exit_code=0, is_interrupted=False)


def _follows_interrupt(error: BaseException | None) -> bool:
    """Whether the error is an interrupt, or arose while one was handled."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _follows_interrupt(error.__context__))


class _Feeder(threading.Thread):
    """If the first writer fails before the run is interrupted, a second one records the whole run offline."""

    def __init__(self, config: Config, run_id: str, history: Sequence["Metrics"], mode: Mode) -> None:
        super().__init__(name="wandb", daemon=True)
        assert config.out is not None
        self.config = config
        self.run_id = run_id
        self.mode = mode
        self.folder = Path(config.out).absolute()
        self.changes = [f"After step {change.step}: {change.description}" for change in read_changes(self.folder)]
        self.queue = SimpleQueue["Metrics | int"]()  # rows, and last the run's exit code
        self.taken: list[Metrics | int] = [*history]
        self.loaded = threading.Event()
        self.started = threading.Event()
        self.lock = threading.Lock()  # no writer starts while one is being killed
        self.writer: WriterProcess | None = None
        self.refusal: str | None = None
        self.is_late = False
        self.may_start_writer = True

    def begin(self) -> None:
        self.start()
        if not (self.loaded.wait(TIMEOUT) and self.started.wait(PATIENCE)):
            log.warning("wandb has not answered yet. The run goes on, and its steps are kept for wandb.")
            self.started.set()
        if self.refusal is not None:
            advice = "Run `wandb login` and check --wandb.project and --wandb.entity, or pass --wandb.mode offline."
            raise UserError(f"wandb did not start: {self.refusal}" + (f"\n{advice}" if self.mode == "online" else ""))

    def finish(self, exit_code: int, is_interrupted: bool) -> None:
        """Closes the record. After an interrupt it hardly waits, since a resume fills in whatever is missing."""
        try:
            self.may_start_writer = not is_interrupted
            self.queue.put(exit_code)
            if is_interrupted:
                self.join(INTERRUPT_TIMEOUT)
                return
            self.join(UPLOAD_TIMEOUT if self.mode == "online" else 0)
            with self.lock:
                if self.mode == "online":
                    self._kill_late_writer()
            self.join(TIMEOUT)
        finally:
            self.abandon()
            self.join(FEEDER_TIMEOUT)

    def abandon(self) -> None:
        """Leaves the record as it is, and no process or temporary file of wandb's."""
        with self.lock:
            self.may_start_writer = False
            self._kill_late_writer()

    def run(self) -> None:
        try:
            failure = self._write()
            if failure and failure.is_mistake and not self.started.is_set():
                self.refusal = failure.reason
                return
            if failure and self.may_start_writer:
                self.mode = "offline"
                sync = shlex.join(["wandb", "sync", str(self.folder / "wandb" / "latest-run")])
                log.warning("Lost wandb (%s). Recording the whole run offline; `%s` uploads it.", failure.reason, sync)
                self.started.set()
                failure = self._write()
            if failure:
                log.warning("The wandb record is incomplete (%s). The same command fills it in.", failure.reason)
        finally:
            self.loaded.set()
            self.started.set()

    def _write(self) -> Failure | None:
        """Starts a writer and feeds it to the end. Returns its failure, if any."""
        try:
            with self.lock:
                if not self.may_start_writer:
                    return Failure("the run was stopped")
                self.writer = WriterProcess(self.folder)
            try:
                return self._feed(self.writer)
            finally:
                self.writer.kill()
                self.writer.connection.close()
        except (EOFError, OSError) as error:
            ended = "its process ended" if isinstance(error, EOFError | ConnectionError) else str(error)
            return Failure("it did not finish in time" if self.is_late else ended)

    def _feed(self, writer: WriterProcess) -> Failure | None:
        """The writer answers once loaded, once started and once finished: with None, or with its failure."""
        connection = writer.connection
        with suppress(ConnectionError):  # its last words can still be read
            connection.send(self._request(writer))
            for event in (self.loaded, self.started):
                if not connection.poll(TIMEOUT):
                    return Failure("it did not start in time")
                if failure := connection.recv():
                    return failure
                event.set()
            for message in self._messages():
                connection.send(message)
        return connection.recv()  # `finish` sets the deadline

    def _request(self, writer: WriterProcess) -> Request:
        reward = self.config.reward
        return Request(
            folder=self.folder,
            run_id=self.run_id,
            mode=self.mode,
            settings=to_table(self.config),
            command=[without_secrets(argument.replace(reward, hide_secrets(reward))) for argument in sys.argv],
            changes=[without_secrets(change) for change in self.changes],
            timeout=CONNECT_TIMEOUT if self.mode == "online" else TIMEOUT,
            scratch=writer.scratch,
        )

    def _messages(self) -> Iterator["Metrics | int"]:
        yield from self.taken
        while not (self.taken and isinstance(self.taken[-1], int)):
            self.taken.append(self.queue.get())
            yield self.taken[-1]

    def _kill_late_writer(self) -> None:
        """The caller holds the lock."""
        self.is_late = True
        if self.writer:
            self.writer.kill()
