"""How much memory a device has, how much of it this process has used, and how its allocators behave."""

import ctypes
import gc
import re
import resource
from dataclasses import replace

import psutil
import pynvml
import torch

from lockstep.rl.memory.plans import DeviceInfo
from lockstep.rl.memory.units import GIB

HOST_FRACTION = 0.7  # of a CPU's memory: the driver, Ray and the rewards need the rest
FREE_STEP = GIB // 4  # free memory is rounded down to this, so that a resumed run is likely to get the same plan
HOPPER = 9  # its major compute capability
M_TRIM_THRESHOLD = -1  # parameters of glibc's `mallopt`
M_MMAP_THRESHOLD = -3


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def describe_device(device: torch.device) -> DeviceInfo:
    """Say which kernels the backward pass uses there, as `rl.kernels` chooses them."""
    if device.type == "cpu":
        return DeviceInfo(has_fla=False)
    properties = torch.cuda.get_device_properties(device)
    flash_processors = 0 if properties.major == HOPPER else properties.multi_processor_count
    return DeviceInfo(has_fla=properties.major <= HOPPER, flash_processors=flash_processors)


def measure_devices(device: str) -> DeviceInfo:
    """Describe the worst of the devices that this process sees, with the memory that a run could take of it."""
    if device == "cpu":
        cpu = torch.device(device)
        return replace(describe_device(cpu), available=int(HOST_FRACTION * total_memory(cpu)))
    gpus = []
    for index in range(torch.cuda.device_count()):
        available = _free_bytes(index) // FREE_STEP * FREE_STEP
        gpus.append(replace(describe_device(torch.device(device, index)), available=available))
    return DeviceInfo.worst(gpus)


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
