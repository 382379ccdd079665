"""Who holds how much of the cards' memory, read from the driver. Starting nvidia-smi for it would disturb a run."""

from collections.abc import Collection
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
    """The most that some processes have held of one card."""

    def __init__(self) -> None:
        self.cards = find_cards()
        self.used = dict[int, int]()
        self.own = 0
        self.whole = 0

    def read(self, pids: Collection[int]) -> None:
        """A card's holders are listed only when its use has changed, to leave the driver alone during timed steps."""
        for index, card in enumerate(self.cards):
            if (used := pynvml.nvmlDeviceGetMemoryInfo(card).used) != self.used.get(index):
                self.used[index], self.whole = used, max(self.whole, used)
                self.own = max(self.own, sum(held for pid, held in holders_of(card).items() if pid in pids))

    @property
    def gib(self) -> float:
        """In a container the driver may name processes by the host's ids. Then all that was in use counts."""
        return (self.own or self.whole) / 2**30


def cached_kernels() -> set[Path]:
    """The binaries that Triton has compiled for any process of this user."""
    return set(Path(triton.knobs.cache.dir).glob("*/*.cubin"))
