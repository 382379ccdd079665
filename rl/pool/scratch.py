"""The temporary folder of a pool's workers, which is removed however the run ends.

A grader often writes the response to a temporary file, and one that is killed cannot remove it.
"""

import os
import subprocess
import tempfile

from lockstep.rl.pool.signals import signals_blocked

SWEEP = 'trap "" HUP INT TERM; read -r _; chmod -R u+rwx "$1"; rm -rf "$1"'


class Scratch:
    """One folder for all workers, because an episode's turns may run in different ones.

    A shell waits for the end of `lifeline`, a pipe that the driver and each worker's guard hold open. If the driver
    is killed, the shell therefore removes the folder once nothing can write to it.
    """

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="lockstep-", ignore_cleanup_errors=True)
        self.path = self._folder.name
        shells_end, self.lifeline = os.pipe()
        with signals_blocked():
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", SWEEP, "lockstep-sweeper", self.path],
                stdin=shells_end,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        os.close(shells_end)

    def remove(self) -> None:
        self._folder.cleanup()
        self._shell.kill()
        self._shell.wait()
        os.close(self.lifeline)
