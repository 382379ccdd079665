"""How much memory a device has, and how much of it this process has used."""

import ctypes
import gc
import resource

import psutil
import torch

SPARE_FRACTION = 0.07  # of a GPU, left free by the trainer: a sampler needs more for a longer prefill or a top-p draw
M_TRIM_THRESHOLD = -1  # parameters of glibc's `mallopt`
M_MMAP_THRESHOLD = -3


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def leave_spare_memory(device: torch.device) -> None:
    """Free torch's cached memory if the GPU is nearly full. Batches of many sizes make it grow, and freeing is slow."""
    if device.type != "cuda":
        return
    free_bytes, _ = torch.cuda.mem_get_info(device)
    if free_bytes < SPARE_FRACTION / 2 * total_memory(device):
        torch.cuda.empty_cache()


def freeze_garbage_collector() -> None:
    """Exempt all existing objects from garbage collection, once a worker has started.

    A collection that walks everything the worker has imported idles the GPU for 0.5 s.
    """
    gc.collect()
    gc.freeze()


def reuse_freed_memory() -> None:
    """Make glibc keep the memory of freed CPU tensors, because faulting it in again is slow."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
