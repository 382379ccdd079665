"""How much memory a device has, how much of it this process has used, and how its allocators behave."""

import ctypes
import gc
import math
import re
import resource
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import pynvml
import torch

from lockstep.rl.memory.units import GIB

HOST_FRACTION = 0.7  # of a CPU's memory: the driver, Ray and the rewards need the rest
FREE_STEP = GIB // 4  # free memory is rounded down to this, so that a resumed run is likely to get the same plan
AFTER_HOPPER = (10, 0)  # a compute capability
M_TRIM_THRESHOLD = -1  # parameters of glibc's `mallopt`
M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class DeviceInfo:
    """What a memory plan needs to know of a device."""

    available: float = math.inf  # the bytes that a run could take
    has_fla: bool = True  # without it, the delta rule's backward pass needs more

    @classmethod
    def worst(cls, devices: Sequence["DeviceInfo"]) -> "DeviceInfo":
        return cls(min(device.available for device in devices), all(device.has_fla for device in devices))


def has_fla(gpu: torch.device | int) -> bool:
    return torch.cuda.get_device_capability(gpu) < AFTER_HOPPER


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def measure_devices(device: str) -> DeviceInfo:
    """Describe the worst of the devices that this process sees."""
    if device == "cpu":
        return DeviceInfo(int(HOST_FRACTION * total_memory(torch.device(device))))
    gpus = range(torch.cuda.device_count())
    return DeviceInfo.worst([DeviceInfo(_free_bytes(gpu) // FREE_STEP * FREE_STEP, has_fla(gpu)) for gpu in gpus])


def _free_bytes(gpu: int) -> int:
    """Ask NVML. CUDA would first take memory for a context."""
    properties = torch.cuda.get_device_properties(gpu)
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")).free
    except pynvml.NVMLError:  # it does not know a MIG slice by this name
        return properties.total_memory


def peak_memory(device: torch.device, mapped_bytes: int) -> int:
    """`mapped_bytes` are those that did not come from torch's allocator."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) + mapped_bytes
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def limit_allocator(device: torch.device, limit: float) -> None:
    """Have torch free its cache, and then raise, rather than hold more than `limit` bytes of a GPU.

    Its segments become expandable, or a small tensor that lives long would keep a large segment from being freed.
    """
    if device.type == "cuda":
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, limit / total_memory(device))))


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's allocator has an error of its own for that. CUDA, cuBLAS and Triton say it in words."""
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search("out of memory|ALLOC_FAILED", str(error)))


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
