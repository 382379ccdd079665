"""How much memory a device has, and how much of it this process has used."""

import ctypes
import gc
import resource

import psutil
import torch

SPARE_FRACTION = 0.07  # of a card, left free by the trainer: a sampler needs more for a longer prefill or a top-p draw


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def leave_spare_memory(device: torch.device) -> None:
    """Batches of many sizes make torch's cache grow. Freeing it is slow, so it waits until the card is full."""
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < SPARE_FRACTION / 2 * total_memory(device):
        torch.cuda.empty_cache()


def freeze_garbage_collector() -> None:
    """Once a worker has started. A garbage collection that walks all it has imported idles the card for 0.5 s."""
    gc.collect()
    gc.freeze()


def reuse_freed_memory() -> None:
    """For a process that computes on the CPU. glibc gives freed tensors back, and faulting them in again is slow."""
    libc = ctypes.CDLL(None)
    trim_threshold = -1
    mmap_threshold = -3
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(mmap_threshold, 32 << 20)
