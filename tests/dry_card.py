"""The GPU back end without a GPU: on tensors that have shapes and no values, with launches that are only noted.

Whatever would wait for the card, and so break a CUDA graph, raises. It says nothing about what a kernel computes.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from rl.kernels import backend, gpu
from rl.kernels.gpu import device

DRY = torch.device("meta")
HOPPER = SimpleNamespace(major=9, multi_processor_count=132, shared_memory_per_block_optin=227 * 1024)
DRIVER = SimpleNamespace(
    get_current_device=lambda: "dry",
    get_current_stream=lambda _: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
)


@contextmanager
def dry_card(compiles=False):
    """Yields the launches, each as the kernel's name and its arguments by name."""
    launches, run = [], JITFunction.run

    def launch(kernel, *args, grid, warmup, **options):
        arguments = kernel.signature.bind(
            *args, **{k: v for k, v in options.items() if k in kernel.arg_names}
        ).arguments
        assert all(value.device == DRY for value in arguments.values() if isinstance(value, torch.Tensor))
        launches.append((kernel.__name__, {**arguments, **options, "grid": tuple(grid)}))
        if compiles:
            compiled = run(kernel, *args, grid=grid, warmup=True, **options)
            assert compiled.metadata.shared <= HOPPER.shared_memory_per_block_optin

    with (
        mock.patch.dict(backend.BACKENDS, meta="gpu"),
        mock.patch.object(device, "_properties", lambda _: HOPPER),
        mock.patch.object(driver, "_active", DRIVER),
        mock.patch.object(JITFunction, "run", launch),
    ):
        assert backend.for_device(DRY) is gpu
        yield launches
