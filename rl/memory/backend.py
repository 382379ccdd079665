"""The two kinds of memory that torch's allocator does not offer, on any device."""

from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor


class Releasable(Protocol):
    """Bytes that keep their address while the memory behind them is given back, so CUDA graphs stay valid."""

    data: Tensor  # uint8, and zeros after each `acquire`

    def release(self) -> None: ...

    def acquire(self) -> None: ...


class MemoryBackend(Protocol):
    """A failed allocation raises `torch.OutOfMemoryError`."""

    def device_id(self) -> str:
        """Name this process's device, so that other processes on the machine can tell whether theirs is the same."""

    def allocate(self, num_bytes: int) -> int:
        """Return a file descriptor for new memory. It is freed once no process has the descriptor or a mapping."""

    def map_memory(self, descriptor: int, num_bytes: int, writable: bool) -> Tensor:
        """View the memory behind a descriptor as uint8, for as long as the tensor or a view of it lives."""

    def releasable(self, num_bytes: int) -> Releasable: ...


BACKENDS = {"cpu": "cpu", "cuda": "gpu"}


def for_device(device: torch.device) -> MemoryBackend:
    return cast(MemoryBackend, import_module(f"lockstep.rl.memory.{BACKENDS[device.type]}"))
