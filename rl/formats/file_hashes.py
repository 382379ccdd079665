"""Hashes parts of large files in parallel, and remembers the hashes while a file stays as it is. Imports no torch."""

import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import xxhash

from lockstep.rl.files import write_file

NUM_THREADS = 8
READ_BYTES = 1 << 20
REMEMBERED_BYTES = 64 << 20  # a smaller file is hashed in milliseconds
SETTLED_SECONDS = 3  # file times are coarse, so a file that has just changed may change again and keep them


def cache_folder() -> Path:
    return Path.home() / ".cache/lockstep"


def stamp(path: Path) -> list[int]:
    """The file's status fields that change whenever it is written or replaced. No program can set the ctime back."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def hash_ranges(path: Path, ranges: Sequence[tuple[int, int]]) -> list[str]:
    """The xxh3 hash of each range of the file, given by its offset and its length."""
    before = stamp(path)
    request = repr((str(path.resolve()), ranges))
    memo = cache_folder() / "hashes" / xxhash.xxh3_128_hexdigest(request.encode())
    with suppress(OSError, ValueError):
        remembered_stamp, hashes = json.loads(memo.read_bytes())
        if remembered_stamp == before:
            return hashes

    status = path.stat()
    is_settled = time.time() - status.st_ctime > SETTLED_SECONDS
    with path.open("rb", buffering=0) as file, ThreadPoolExecutor(NUM_THREADS) as pool:
        hashes = list(pool.map(partial(_hash_range, file.fileno()), ranges))
    if is_settled and status.st_size >= REMEMBERED_BYTES:
        with suppress(OSError):  # the home folder may be read-only or full
            memo.parent.mkdir(parents=True, exist_ok=True)
            write_file(memo, json.dumps([before, hashes]))
    return hashes


def _hash_range(descriptor: int, span: tuple[int, int]) -> str:
    offset, length = span
    end = offset + length
    digest = xxhash.xxh3_128()
    for start in range(offset, end, READ_BYTES):
        digest.update(os.pread(descriptor, min(READ_BYTES, end - start), start))
    return digest.hexdigest()
