"""Writes that a kill or a power cut leaves either done or not done."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lockstep.rl.errors import UserError

PARTIAL = ".partial"


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_empty(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists and is not an empty folder. Choose another destination.")
    if file := next((parent for parent in path.parents if parent.is_file()), None):
        raise UserError(f"{path} cannot be made, because {file} is a file.")


def write_file(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        partial.write_text(text, encoding="utf-8")
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    flush(path.parent)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill, which then becomes `path`. If `path` has files, each is replaced on its own."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}{PARTIAL}")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        _follow_umask(partial)
        for written in [*partial.rglob("*"), partial]:
            flush(written)
        if path.exists() and any(path.iterdir()):
            for file in sorted(file for file in partial.rglob("*") if file.is_file()):
                (target := path / file.relative_to(partial)).parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
                flush(target.parent)
        else:
            partial.replace(path)
        flush(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def new_output(path: Path) -> Iterator[Path]:
    """A `new_folder` for a command's result. It overwrites nothing, and if it fails it leaves nothing behind."""
    require_empty(path)
    new_parents = [parent for parent in path.resolve().parents if not parent.exists()]
    try:
        with new_folder(path) as folder:
            yield folder
    except OSError as error:
        raise OSError(f"{path} could not be written: {error}. Free some space, or choose another place.") from None
    finally:
        for parent in new_parents:
            with suppress(OSError):  # it holds the result
                parent.rmdir()


def _follow_umask(folder: Path) -> None:
    """Gives a new folder's files the mode of any new file. The safetensors library makes its own private."""
    mode = folder.stat().st_mode & 0o666
    for path in folder.rglob("*"):
        if path.is_file():
            with suppress(OSError):  # some network file systems have no modes
                path.chmod(mode)
