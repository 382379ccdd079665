"""A `MemoryBackend` on CUDA's virtual memory, for the current GPU.

The driver counts the references to such memory. That of `torch.multiprocessing` belongs to the process that made it,
and is undefined once that has died.
"""

import os
import weakref
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

PAGE_BYTES = 2 << 20
AS_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
ON_DEVICE = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
READ = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ
READ_WRITE = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE


def device_id() -> str:
    return str(torch.cuda.get_device_properties().uuid)


def allocate(num_bytes: int) -> int:
    handle = _create(_whole_pages(num_bytes), is_shared=True)
    descriptor = int(_checked(driver.cuMemExportToShareableHandle(handle, AS_DESCRIPTOR, 0)))
    _checked(driver.cuMemRelease(handle))
    os.set_inheritable(descriptor, False)
    return descriptor


def map_memory(descriptor: int, num_bytes: int, writable: bool) -> Tensor:
    addresses = _AddressRange(num_bytes)
    addresses.map(_checked(driver.cuMemImportFromShareableHandle(descriptor, AS_DESCRIPTOR)), writable)
    return torch.as_tensor(addresses)


class _Releasable:
    def __init__(self, num_bytes: int) -> None:
        self._addresses = _AddressRange(num_bytes)
        self._addresses.map(_create(self._addresses.size), writable=True)
        self.data = torch.as_tensor(self._addresses).zero_()

    def release(self) -> None:
        torch.cuda.synchronize()
        _checked(driver.cuMemUnmap(self._addresses.start, self._addresses.size))

    def acquire(self) -> None:
        self._addresses.map(_create(self._addresses.size), writable=True)
        self.data.zero_()
        torch.cuda.synchronize()  # its users may be on other streams


releasable = _Releasable


class _AddressRange:
    """Reserved addresses. A tensor made from this object keeps it alive."""

    def __init__(self, num_bytes: int) -> None:
        torch.cuda.synchronize()  # gives this thread torch's context
        self.size = _whole_pages(num_bytes)
        self.start = _checked(driver.cuMemAddressReserve(self.size, PAGE_BYTES, 0, 0))
        self.__cuda_array_interface__ = {
            "shape": (num_bytes,),
            "typestr": "|u1",
            "data": (int(self.start), False),
            "version": 2,
        }
        weakref.finalize(self, _free_addresses, self.start, self.size).atexit = False

    def map(self, handle: Any, writable: bool) -> None:
        """Put an allocation behind the addresses, and give up its handle."""
        access = driver.CUmemAccessDesc()
        access.location.type = ON_DEVICE
        access.location.id = torch.cuda.current_device()
        access.flags = READ_WRITE if writable else READ
        _checked(driver.cuMemMap(self.start, self.size, 0, handle, 0))
        _checked(driver.cuMemRelease(handle))
        _checked(driver.cuMemSetAccess(self.start, self.size, [access], 1))


def _free_addresses(start: Any, size: int) -> None:
    torch.cuda.synchronize()
    driver.cuMemUnmap(start, size)  # a released range has no mapping
    driver.cuMemAddressFree(start, size)


def _create(num_bytes: int, is_shared: bool = False) -> Any:
    torch.cuda.synchronize()  # gives this thread torch's context
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = ON_DEVICE
    properties.location.id = torch.cuda.current_device()
    if is_shared:
        properties.requestedHandleTypes = AS_DESCRIPTOR
    return _checked(driver.cuMemCreate(num_bytes, properties, 0))


def _whole_pages(num_bytes: int) -> int:
    return num_bytes + -num_bytes % PAGE_BYTES


def _checked(result: tuple[Any, ...]) -> Any:
    """Return the value of a call to the driver, or raise its error."""
    status, *values = result
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("CUDA is out of memory.")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA's virtual memory failed with {status.name}.")
    return values[0] if values else None
