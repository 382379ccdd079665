"""Writes that a kill or a power cut leaves either done or not done."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rl.errors import UserError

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
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(path)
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
