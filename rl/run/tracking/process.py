"""The writer as the run sees it: a process to start, to talk to, and to end without a trace."""

import os
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

import psutil

from lockstep.rl.run.tracking.scratch import Scratch

EXIT_TIMEOUT = 0.5  # for a killed process to go


class WriterProcess:
    """It has a session of its own, so that it outlives Ctrl-C and ends the record."""

    def __init__(self, run: Path) -> None:
        self.scratch = Scratch.create(run)
        self.connection, theirs = Pipe()
        command = [
            sys.executable,
            "-P",
            "-m",
            "lockstep.rl.run.tracking.writer",
            str(theirs.fileno()),
            str(os.getpid()),
        ]
        try:
            self.process = psutil.Popen(
                command,
                env=_environment(run),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        except OSError:
            self.scratch.remove()
            raise
        finally:
            theirs.close()

    def kill(self) -> None:
        """Ends the writer and wandb's services, and removes their temporary files. Any thread may call it, again."""
        with suppress(psutil.NoSuchProcess):
            for process in [self.process, *self.process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        with suppress(psutil.TimeoutExpired):
            self.process.wait(EXIT_TIMEOUT)
        self.scratch.remove()


def _environment(run: Path) -> dict[str, str]:
    environment = {"WANDB_ERROR_REPORTING": "false"} | dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    # wandb keeps copies of the tables in these two, and an offline record points to them.
    environment["WANDB_DATA_DIR"] = str(run / "wandb")
    environment["WANDB_CACHE_DIR"] = str(run / "wandb")
    environment.pop("WANDB_SERVICE", None)  # that of a program that calls Lockstep and uses wandb itself
    return environment
