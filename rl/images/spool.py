"""Keeps the bytes of images that have no file of their own on disk, so that a large data set does not fill memory."""

import os
import tempfile
import threading

from xxhash import xxh3_128_hexdigest

from lockstep.rl.errors import UserError
from lockstep.rl.images.image import FileSlice

REFERENCE = "kept-image:"  # with a key after it, text that stands for bytes which are kept here

_lock = threading.Lock()
_slices: dict[str, FileSlice] = {}
_file = None  # it has no name, so it goes with this process. The workers read it through /proc


def keep(key: str, data: bytes) -> FileSlice:
    """Write the bytes, unless some have been kept under this key, and return where they are."""
    global _file
    with _lock:
        if key not in _slices:
            try:
                _file = _file or tempfile.TemporaryFile()  # noqa: SIM115
                offset = _file.tell()
                _file.write(data)
                _file.flush()
            except OSError as error:
                raise UserError(
                    f"The data's images cannot be kept in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with room for them."
                ) from None
            _slices[key] = FileSlice.of(data, f"/proc/{os.getpid()}/fd/{_file.fileno()}", offset)
        return _slices[key]


def keep_by_content(data: bytes) -> FileSlice:
    return keep(xxh3_128_hexdigest(data), data)


def refer_to(data: bytes, key: str | None = None) -> str:
    """Keep the bytes, and return text that can stand for them in JSON. By default the key is their hash."""
    key = key or xxh3_128_hexdigest(data)
    keep(key, data)
    return REFERENCE + key


def find(reference: str) -> FileSlice | None:
    return _slices.get(reference.removeprefix(REFERENCE)) if reference.startswith(REFERENCE) else None
