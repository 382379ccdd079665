"""The GPU's properties, and the instructions that only some GPUs have.

From Hopper on, a kernel launched with `launch_pdl` may start while the one before it still runs, which hides the gaps
between a decode step's hundreds of launches. Such a kernel must call `take_turn` before it writes
to memory, or reads what the one before it may write.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

HOPPER = 9


@cache
def _properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


def has_large_shared_memory(device: torch.device) -> bool:
    """Whether a block gets the 227 KiB of Hopper and data-centre Blackwell. Other GPUs offer as little as 99."""
    return _properties(device).shared_memory_per_block_optin >= 200 * 1024


def has_tensor_memory(device: torch.device) -> bool:
    """Whether a product's accumulators have their own memory, 512 columns wide, as on data-centre Blackwell."""
    return is_after_hopper(device) and has_large_shared_memory(device)


def num_processors(device: torch.device) -> int:
    return _properties(device).multi_processor_count


def is_hopper(device: torch.device) -> bool:
    return _properties(device).major == HOPPER


def is_after_hopper(device: torch.device) -> bool:
    return _properties(device).major > HOPPER


def can_overlap(device: torch.device) -> bool:
    """Whether kernels can be launched with `launch_pdl`."""
    return _properties(device).major >= HOPPER


@triton.jit
def wait_for_previous() -> None:
    if cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def release_next() -> None:
    if cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def take_turn() -> None:
    """Wait for the previous kernel, and only then let the next one start, so that at most two overlap."""
    wait_for_previous()
    release_next()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Ask for these addresses' cache lines without waiting for them."""
    if cuda_capability_geq(8):
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)
