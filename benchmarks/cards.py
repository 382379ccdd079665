"""Who holds how much of the cards' memory, read from the driver. Starting nvidia-smi for it would disturb a run."""

from pathlib import Path
from typing import Any

import pynvml
import triton


def find_cards() -> list[Any]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]


def holders_of(card: Any) -> dict[int, int]:
    """Bytes by process id."""
    return {holder.pid: holder.usedGpuMemory or 0 for holder in pynvml.nvmlDeviceGetComputeRunningProcesses(card)}


class PeakWatch:
    """The most that any card has held beyond what it held at first. The driver gives shared memory to no process."""

    def __init__(self) -> None:
        self.cards = find_cards()
        self.at_first = self._used()
        self.gib = 0.0

    def read(self) -> None:
        for used, at_first in zip(self._used(), self.at_first, strict=True):
            self.gib = max(self.gib, (used - at_first) / 2**30)

    def _used(self) -> list[int]:
        return [pynvml.nvmlDeviceGetMemoryInfo(card).used for card in self.cards]


def cached_kernels() -> set[Path]:
    """The binaries that Triton has compiled for any process of this user."""
    return set(Path(triton.knobs.cache.dir).glob("*/*.cubin"))
