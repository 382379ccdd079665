"""Whether a run is going on or how it ended, and the lock that tells a live run from a killed one. Imports no torch."""

import fcntl
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Literal

from lockstep.rl.errors import UserError
from lockstep.rl.files import write_file

STATUS = "status.json"
LOCK = ".lock"
LOCK_ATTEMPTS = 5  # `read_status` holds the lock for a moment
LOCK_PAUSE = 0.05

type State = Literal["running", "finished", "interrupted", "failed", "killed"]


@dataclass(frozen=True)
class Status:
    state: State
    cause: str | None = None  # the error's message, if the run failed


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Creates the folder and keeps other runs out of it. The lock dies with the process."""
    try:
        run.mkdir(parents=True, exist_ok=True)
        lock = (run / LOCK).open("w")
    except OSError as error:
        raise UserError(f"--out {run} cannot be used as a folder: {error.strerror}.") from None
    with lock:
        for _ in range(LOCK_ATTEMPTS):
            if _try_to_lock(lock, fcntl.LOCK_EX):
                break
            time.sleep(LOCK_PAUSE)
        else:
            raise UserError(f"Another run is using {run}. Stop it, or choose another --out.")
        yield


@contextmanager
def recording_status(run: Path) -> Iterator[None]:
    """Records that the run is going on, and then how the block ended. The caller holds the lock."""
    write_status(run, Status("running"))
    try:
        yield
    except BaseException as error:
        with suppress(OSError):  # a full disk must not hide the error
            write_status(run, _status_after(error))
        raise
    write_status(run, Status("finished"))


def read_status(run: Path) -> Status | None:
    """Reads a run's status. Returns None if it has no readable one, as a run of format 1 has not."""
    try:
        status = Status(**json.loads((run / STATUS).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    if status.state == "running" and not _is_locked(run):
        return Status("killed")
    return status


def _status_after(error: BaseException) -> Status:
    if isinstance(error, KeyboardInterrupt):
        return Status("interrupted")
    return Status("failed", str(error) or type(error).__name__)


def write_status(run: Path, status: Status) -> None:
    write_file(run / STATUS, json.dumps(asdict(status), indent=1) + "\n")


def _is_locked(run: Path) -> bool:
    try:
        with (run / LOCK).open() as lock:
            return not _try_to_lock(lock, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_to_lock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
