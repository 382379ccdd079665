"""Reading users' text files, and writes that a kill or a power cut leaves either done or not done."""

import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from gzip import GzipFile
from pathlib import Path

from lockstep.rl.errors import UserError

PARTIAL = ".partial"


def read_lines(stream: io.BufferedReader | GzipFile, name: str, max_length: int = -1) -> Iterator[str]:
    """Yield the lines of a UTF-8 or UTF-16 file, without its byte order mark and with `\\n` for every line end.

    A line longer than `max_length` comes in several pieces. `name` stands for the file in errors.
    """
    fix = 'Save the file as UTF-8 (in Excel, "CSV UTF-8").'
    number = 1
    with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4))) as text:
        try:
            while line := text.readline(max_length):
                if "\0" in line:
                    raise UserError(f"{name}, line {number} has a zero byte, so it is binary or mixes encodings. {fix}")
                yield line
                number += line.endswith("\n")
        except UnicodeDecodeError as error:
            number += len(error.object[: error.start + 1].splitlines()) - 1
            raise UserError(f"{name}, line {number} is not {error.encoding.upper()}. {fix}") from None


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_empty(path: Path) -> None:
    """Refuses a destination that holds something, or that cannot be a folder."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists and is not an empty folder. Choose another destination.")
    for parent in path.parents:
        if parent.is_file():
            raise UserError(f"{path} cannot be made, because {parent} is a file.")


def write_file(path: Path, content: str | bytes) -> None:
    """Replaces a file's content in one step."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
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
                target = path / file.relative_to(partial)
                target.parent.mkdir(parents=True, exist_ok=True)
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
