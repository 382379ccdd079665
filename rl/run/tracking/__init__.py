"""The run's record in wandb.

wandb waits without a deadline, raises from `log` and exits the process when its server or its service goes away. So
`writer` runs in a pool's worker, which a thread feeds. Training only ever puts a row into a queue.
"""

import logging
import math
import shlex
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from queue import SimpleQueue
from typing import TYPE_CHECKING

from lockstep.rl.config import Config
from lockstep.rl.errors import UserError
from lockstep.rl.pool import CallFailed, Pool
from lockstep.rl.run.tracking import writer
from lockstep.rl.run.tracking.tables import Schedule

if TYPE_CHECKING:  # it imports torch, which the writer has no use for
    from lockstep.rl.run.metrics import Metrics

log = logging.getLogger(__name__)

PATIENCE = 10.0  # how long the server may hold up the start of training
CONNECT_TIMEOUT = 60.0  # from then on the run is recorded offline
UPLOAD_TIMEOUT = 60.0  # how long the server may hold up the end
TIMEOUT = 120.0  # for what needs no server: to load wandb, and to finish an offline record
INTERRUPT_TIMEOUT = 2.0  # how long wandb may hold up the end after Ctrl-C or SIGTERM
TOO_LATE = "it did not finish in time"
LOGIN_ADVICE = "\nRun `wandb login` and check --wandb.project and --wandb.entity, or pass --wandb.mode offline."


@contextmanager
def wandb_record(config: Config, run_id: str, history: Sequence["Metrics"]) -> Iterator[Callable[["Metrics"], None]]:
    """Yield a function that logs one step, whose samples must be in the run's folder by then.

    A kill loses what wandb had not yet written, so the steps that it lacks are first sent again from `history`.
    Offline that is all of them: each writer makes a new file of the same run, and the newest one is whole.
    """
    if config.wandb.mode == "disabled":
        yield lambda metrics: None
        return
    feeder = _Feeder(writer.RunInfo.of(config, run_id), history)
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
    """Feeds a writer. If that fails before the run is interrupted, a second one records the whole run offline."""

    def __init__(self, info: writer.RunInfo, history: Sequence["Metrics"]) -> None:
        super().__init__(name="wandb", daemon=True)
        self.info = info
        self.rows = list(history)
        self.queue = SimpleQueue["Metrics | None"]()  # None follows the last row
        self.first_pool = Pool(max_workers=1, timeout=math.inf)  # wandb may wait for its server until the run ends
        self.second_pool = Pool(max_workers=1, timeout=math.inf)
        self.loaded = threading.Event()
        self.started = threading.Event()
        self.refusal: str | None = None
        self.exit_code = 0
        self.may_fall_back = True

    def begin(self) -> None:
        self.start()
        if not (self.loaded.wait(TIMEOUT) and self.started.wait(PATIENCE)):
            log.warning("wandb has not answered yet. The run goes on, and its steps are kept for wandb.")
            self.started.set()
        if self.refusal is not None:
            raise UserError(f"wandb did not start: {self.refusal}{LOGIN_ADVICE if self.info.is_online else ''}")

    def finish(self, exit_code: int, is_interrupted: bool) -> None:
        """Close the record. After an interrupt hardly wait, since a resume fills in whatever is missing."""
        try:
            self.may_fall_back = not is_interrupted
            self.exit_code = exit_code
            self.queue.put(None)
            if self.info.is_online and not is_interrupted:
                self.join(UPLOAD_TIMEOUT)
                self.first_pool.close(TOO_LATE)
            self.join(INTERRUPT_TIMEOUT if is_interrupted else TIMEOUT)
        finally:
            self.may_fall_back = False
            self.first_pool.close(TOO_LATE)
            self.second_pool.close(TOO_LATE)
            self.join(INTERRUPT_TIMEOUT)

    def run(self) -> None:
        failure = self._write(self.first_pool, self.info)
        self.loaded.set()
        self.started.set()
        if failure and self.may_fall_back:
            sync = shlex.join(["wandb", "sync", str(self.info.folder / "wandb" / "latest-run")])
            log.warning("Lost wandb (%s). Recording the whole run offline; `%s` uploads it.", failure, sync)
            failure = self._write(self.second_pool, replace(self.info, is_online=False))
        if failure:
            log.warning("The wandb record is incomplete (%s). The same command fills it in.", failure)

    def _write(self, pool: Pool, info: writer.RunInfo) -> str | None:
        """Record the whole run through a pool's worker. Return why that failed, if it did."""
        try:
            pool.submit(writer.load, info).result(TIMEOUT)
            self.loaded.set()
            refusal = pool.submit(writer.start, info, CONNECT_TIMEOUT if info.is_online else TIMEOUT).result(TIMEOUT)
            if refusal:
                self.refusal = refusal
                return refusal if self.started.is_set() else None  # before training, `begin` raises it
            self.started.set()
            schedule = Schedule(info.folder, info.settings["steps"])
            next_step = pool.submit(writer.next_step).result(TIMEOUT)
            for row in self._all_rows():
                tables = schedule.due(row)
                if row["step"] >= next_step:
                    pool.submit(writer.log, row, tables).result()  # `finish` sets the deadline
            pool.submit(writer.finish, self.exit_code).result()
        except CallFailed as error:
            return str(error).splitlines()[-1]
        except TimeoutError:
            return "it did not start in time"
        finally:
            pool.close()
        return None

    def _all_rows(self) -> Iterator["Metrics"]:
        """Yield every row of the run, also those that an earlier writer took from the queue."""
        yield from self.rows
        for row in iter(self.queue.get, None):
            self.rows.append(row)
            yield row
        self.queue.put(None)  # for the next writer
