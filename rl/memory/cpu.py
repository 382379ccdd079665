"""A `MemoryBackend` on the host's memory."""

import mmap
import os
import warnings

import torch
from torch import Tensor


def device_id() -> str:
    return "host"


def allocate(num_bytes: int) -> int:
    descriptor = os.memfd_create("lockstep-weights")
    os.ftruncate(descriptor, num_bytes)
    return descriptor


def map_memory(descriptor: int, num_bytes: int, writable: bool) -> Tensor:
    mapping = mmap.mmap(descriptor, num_bytes, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
    with warnings.catch_warnings(action="ignore"):  # torch knows no read-only tensors, and says so
        return torch.frombuffer(mapping, dtype=torch.uint8)


class _Releasable:
    def __init__(self, num_bytes: int) -> None:
        self._mapping = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
        self.data = torch.frombuffer(self._mapping, dtype=torch.uint8)

    def release(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def acquire(self) -> None:
        """Do nothing: the kernel supplies a page of zeros at each first touch."""


releasable = _Releasable
