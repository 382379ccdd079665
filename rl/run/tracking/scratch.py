"""Where wandb keeps its temporary files. wandb removes them only when it exits in good order, so Lockstep does."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Scratch:
    files: Path  # tables on their way hold prompts and responses, so this lies in the run's folder
    sockets: Path  # not every file system can hold these, so this lies in the system's temporary folder

    @classmethod
    def create(cls, run: Path) -> "Scratch":
        files = run / "wandb" / "tmp"
        files.mkdir(parents=True, exist_ok=True)
        return cls(files, Path(tempfile.mkdtemp(prefix="lockstep-wandb-")))

    def use(self) -> None:
        """Sends this process's temporary files to `files`, and those of wandb's services to `sockets`.

        A socket's path has about 100 bytes at most, and with a longer one wandb turns to /tmp. So the services get
        the folder under a short name.
        """
        tempfile.tempdir = str(self.files)
        os.environ["TMPDIR"] = f"/proc/{os.getpid()}/fd/{os.open(self.sockets, os.O_RDONLY)}"

    def remove(self) -> None:
        shutil.rmtree(self.files, ignore_errors=True)
        shutil.rmtree(self.sockets, ignore_errors=True)
