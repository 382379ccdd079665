"""Times a block of a side's work."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from benchmarks.cards import cached_kernels
from benchmarks.comparison.workload import Figures
from lockstep.rl.memory.units import GIB


@contextmanager
def timed() -> Iterator[Figures]:
    """Yield figures that get the block's `seconds`, and `kernels_compiled`, which is 0 if the warm-up sufficed."""
    figures: Figures = {}
    cached = cached_kernels()
    start = time.perf_counter()
    yield figures
    figures["seconds"] = time.perf_counter() - start
    figures["kernels_compiled"] = len(cached_kernels() - cached)


@contextmanager
def timed_on(device: str) -> Iterator[Figures]:
    """Time a block that launches its own kernels. On a GPU, also record its peak and then free its memory."""
    if device == "cpu":
        with timed() as figures:
            yield figures
        return
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.synchronize()
    with timed() as figures:
        yield figures
        torch.cuda.synchronize()
    figures["peak_gib"] = torch.cuda.max_memory_allocated() / GIB
    torch.cuda.empty_cache()
