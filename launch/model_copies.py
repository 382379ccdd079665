"""Brings the model to a worker's machine if it does not see the driver's folder. Imports nothing heavy."""

import hashlib
import logging
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

PIECE_BYTES, SAMPLE_BYTES = 64 << 20, 1 << 16


def _files(folder: Path) -> list[Path]:
    return sorted(
        path for pattern in ("*config.json", "*.index.json", "*.safetensors") for path in folder.glob(pattern)
    )


def signature(folder: Path) -> str:
    """Of each file's name, size, start, middle and end."""
    digest = hashlib.blake2b(digest_size=12)
    for path in _files(folder):
        digest.update(f"{path.name} {(size := path.stat().st_size)}".encode())
        with path.open("rb") as file:
            for offset in (0, size // 2, max(0, size - SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()


def model_on(run: Callable[..., Any], folder: Path) -> Path:
    """Where the worker finds the model. `run(function, *args)` calls on its machine."""
    wanted, partial = signature(folder), f".{secrets.token_hex(4)}.partial"
    if found := run(_find, folder, wanted):
        return found
    log.info("A worker's machine does not have %s, so it is copied to %s there.", folder, "~/.cache/lockstep/models")
    for path in _files(folder):
        with path.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                run(_append, partial, path.name, piece)
    return run(_finish, partial, wanted)


def _cache() -> Path:
    return Path.home() / ".cache/lockstep/models"


def _find(folder: Path, wanted: str) -> Path | None:
    return next((place for place in (folder, _cache() / wanted) if signature(place) == wanted), None)


def _append(partial: str, name: str, piece: bytes) -> None:
    (_cache() / partial).mkdir(parents=True, exist_ok=True)
    with (_cache() / partial / name).open("ab") as file:
        file.write(piece)


def _finish(partial: str, wanted: str) -> Path:
    if signature(copy := _cache() / wanted) == wanted:  # another run was faster
        shutil.rmtree(_cache() / partial)
    else:
        shutil.rmtree(copy, ignore_errors=True)
        (_cache() / partial).rename(copy)
    return copy
