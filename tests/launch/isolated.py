"""Runs a command where nothing but loopback exists, and finds the processes that it leaves behind."""

import os
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
LOCKSTEP = [sys.executable, "-m", "lockstep.launch.cli"]
NOT_INHERITED = ("RAY_", "WANDB_", "TORCHINDUCTOR_")
UNSHARE = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
# SIOCSIFFLAGS with IFF_UP | IFF_RUNNING on lo, then the command itself.
ENTER = (
    "import fcntl, os, socket, struct, sys\n"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH14x', b'lo', 0x41))\n"
    "os.execvp(sys.argv[1], sys.argv[1:])"
)


@cache
def can_isolate():
    with suppress(FileNotFoundError):
        return subprocess.run([*UNSHARE, "true"], capture_output=True, timeout=30).returncode == 0
    return False


def require_isolation():
    """Skip the test on a machine that cannot run it. In CI fail it, so that a green run has tested Ray."""
    if not can_isolate():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs `unshare --net`, to keep Ray off the network")


class Isolated:
    """As a context manager it ends, by id, whatever the command started."""

    def __init__(self, command, folder, **variables):
        require_isolation()
        self.mark = uuid.uuid4().hex
        self.log = folder / f"output-{time.time_ns()}.log"
        self.temporary = tempfile.TemporaryDirectory(dir="/tmp")  # a short path, as Ray's sockets need
        (folder / "home").mkdir(exist_ok=True)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}
        environment |= {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(folder / "home"),
            "TMPDIR": self.temporary.name,
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_WAIT_POLICY": "passive",  # other tests share the cores
            "RAY_worker_niceness": "0",  # and would otherwise starve Ray's workers
            "no_proxy": "127.0.0.1,localhost",
            "SPT_NOENV": "1",  # else a process that renames itself overwrites the mark
            "LOCKSTEP_TEST_MARK": self.mark,
        }
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*UNSHARE, sys.executable, "-SP", "-c", ENTER, *map(str, command)],
                cwd=folder,
                env=environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.alive():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait(30)
        self.temporary.cleanup()

    def litter(self):
        """What is in the command's temporary folder."""
        return sorted(path.name for path in Path(self.temporary.name).iterdir())

    def alive(self):
        found = psutil.process_iter(["environ"])
        return [process for process in found if (process.info["environ"] or {}).get("LOCKSTEP_TEST_MARK") == self.mark]

    def wait_until(self, condition, timeout=300, every=0.05):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(every)

    def wait_for_orphans(self, timeout=20):
        """Give the processes of a killed command time to notice, and to end."""
        deadline = time.monotonic() + timeout
        while self.alive() and time.monotonic() < deadline:
            time.sleep(0.2)

    def finish(self, timeout=500):
        assert self.process.wait(timeout) == 0, self.log.read_text()
        return self.log.read_text()

    def listening_addresses(self):
        """Of every TCP socket in the namespace, as the kernel prints them."""
        tables = [Path(f"/proc/{self.process.pid}/net/{name}") for name in ("tcp", "tcp6")]
        rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
        return {row[1].partition(":")[0] for row in rows if row[3] == "0A"}

    def packets_for_elsewhere(self):
        """Attempts to reach any other address, which found no route."""
        names, values = (
            line.split() for line in Path(f"/proc/{self.process.pid}/net/snmp").read_text().splitlines()[:2]
        )
        return int(values[names.index("OutNoRoutes")])
