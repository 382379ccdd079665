"""The memory of a rank's caches. It can be lent to the trainer, and comes back at the same addresses."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lockstep.rl.memory.backend import Releasable, for_device
from lockstep.rl.memory.usage import limit_allocator

FREEING_TIMEOUT = 10.0  # for the driver to free the memory of a process that has ended
RETRY_SECONDS = 0.2
CACHE_DTYPES = (torch.bfloat16, torch.float32)


class CacheMemory(TorchFunctionMode):
    """Makes releasable tensors. As a context, it also makes the floats that SGLang's pools ask `torch.zeros` for."""

    def __init__(self, device: torch.device, limit: float) -> None:
        """`limit` is for the caches and torch's allocator together."""
        super().__init__()
        self.device = device
        self.limit = limit
        self.num_bytes = 0
        self._parts: list[Releasable] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.zeros and kwargs.get("dtype") in CACHE_DTYPES:
            return self.zeros(kwargs.get("size") or args[0], kwargs["dtype"])
        return function(*args, **kwargs)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        if not num_bytes:
            return torch.empty(shape, dtype=dtype, device=self.device)
        part = _patiently(partial(for_device(self.device).releasable, num_bytes))
        self._parts.append(part)
        self.num_bytes += num_bytes
        limit_allocator(self.device, self.limit - self.num_bytes)
        return part.data.view(dtype).view(*shape)

    def holds(self, tensor: Tensor) -> bool:
        return any(
            part.data.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr() for part in self._parts
        )

    def release(self) -> None:
        for part in self._parts:
            part.release()
        torch.cuda.empty_cache()

    def acquire(self) -> None:
        for part in self._parts:
            _patiently(part.acquire)


def _patiently[T](allocate: Callable[[], T]) -> T:
    deadline = time.monotonic() + FREEING_TIMEOUT
    while time.monotonic() < deadline:
        with suppress(torch.OutOfMemoryError):
            return allocate()
        time.sleep(RETRY_SECONDS)
    return allocate()
