"""The GPU back end without a GPU: on tensors that have shapes and no values, with launches that are only noted.

Whatever would wait for the card, and so break a CUDA graph, raises. It says nothing about what a kernel computes.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from lockstep.rl.kernels import backend, gpu
from lockstep.rl.kernels.gpu import device

DRY = torch.device("meta")
KIB = 1024


@dataclass(frozen=True)
class Card:
    """A GPU's properties, under torch's names where it has them."""

    name: str
    major: int
    minor: int
    multi_processor_count: int
    shared_memory_per_block_optin: int
    tensor_memory_columns: int = 0

    @property
    def target(self):
        return GPUTarget("cuda", 10 * self.major + self.minor, 32)

    def __str__(self):
        return f"sm{self.target.arch}"


A100 = Card("A100", 8, 0, 108, 163 * KIB)
A10 = Card("A10", 8, 6, 72, 99 * KIB)
L40S = Card("L40S", 8, 9, 142, 99 * KIB)
H200 = Card("H200", 9, 0, 132, 227 * KIB)
B200 = Card("B200", 10, 0, 148, 227 * KIB, tensor_memory_columns=512)
RTX_5090 = Card("RTX 5090", 12, 0, 170, 99 * KIB)
CARDS = [A100, A10, L40S, H200, B200, RTX_5090]


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: JITFunction
    grid: tuple[int, ...]
    arguments: dict  # the kernel's own, by name
    options: dict  # Triton's, such as `num_warps`

    @property
    def name(self):
        return self.kernel.__name__


def dry_driver(card):
    """Make Triton take `card` for the current GPU."""
    stand_in = SimpleNamespace(
        get_current_device=lambda: card,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: card.target,
        utils=SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": card.shared_memory_per_block_optin}),
    )
    return mock.patch.object(driver, "_active", stand_in)


@contextmanager
def dry_card(compiles=False, card=H200):
    """Yield a list that collects the launches made on `DRY` tensors."""
    launches = []
    run = JITFunction.run

    def launch(kernel, *args, grid, warmup, **keywords):
        options = {name: value for name, value in keywords.items() if name not in kernel.arg_names}
        named = {name: value for name, value in keywords.items() if name in kernel.arg_names}
        arguments = kernel.signature.bind(*args, **named).arguments
        assert all(value.device == DRY for value in arguments.values() if isinstance(value, torch.Tensor))
        sizes = grid(arguments) if callable(grid) else grid
        launches.append(Launch(kernel, tuple(sizes), arguments, options))
        if compiles:
            compiled = run(kernel, *args, grid=grid, warmup=True, **keywords)
            assert compiled.metadata.shared <= card.shared_memory_per_block_optin

    with (
        mock.patch.dict(backend.BACKENDS, meta="gpu"),
        mock.patch.object(device, "_properties", lambda _: card),
        dry_driver(card),
        mock.patch.object(JITFunction, "run", launch),
    ):
        assert backend.for_device(DRY) is gpu
        yield launches


def dry_zeros(shape, dtype):
    return torch.zeros(shape, dtype=dtype, device=DRY)
