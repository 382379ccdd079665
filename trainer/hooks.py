"""Every patch of Megatron. One is for MTP and one for speed; on a CPU its literal uses of CUDA are redirected."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from megatron.core.optimizer import clip_grads
from megatron.core.tensor_parallel import random
from megatron.core.transformer import multi_token_prediction
from megatron.core.utils import local_multi_tensor_l2_norm


def without_inference_linears() -> contextlib.AbstractContextManager[Any]:
    """Let Megatron build an MTP layer, which looks for linear classes that exist only with TransformerEngine."""
    return mock.patch.object(multi_token_prediction, "is_inference_column_parallel_linear", lambda module: False)


def fuse_gradient_norm() -> None:
    """Patch Megatron's gradient norm for the life of the process.

    Without TransformerEngine, its own would wait for the GPU once for every tensor.
    """

    def norm(chunk_size: int, flag: Any, tensor_lists: list[list[torch.Tensor]], *_: Any) -> tuple[torch.Tensor, None]:
        tensor_norms = torch.stack(torch._foreach_norm(tensor_lists[0]))
        return tensor_norms.norm()[None], None

    if clip_grads.l2_norm_impl is local_multi_tensor_l2_norm:
        clip_grads.l2_norm_impl = norm


def _cpu_for_cuda(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap a tensor factory so that `device="cuda"` means the CPU."""

    def create(*args: Any, **options: Any) -> torch.Tensor:
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return factory(*args, **options)

    return create


class _NoStream:
    def wait_stream(self, other: Any) -> None: ...


def cpu_patches() -> list[tuple[Any, str, Any]]:
    """List the patches that Megatron needs on a CPU, each as a module, an attribute and its replacement."""
    return [
        # Buffers and parameters are made on `current_device()`.
        (torch.cuda, "current_device", lambda: torch.device("cpu")),
        # The RNG tracker and activation recompute save and restore the CUDA generator.
        (torch.cuda, "get_rng_state", lambda device=None: torch.get_rng_state()),
        (torch.cuda.random, "get_rng_state", lambda device=None: torch.get_rng_state()),
        (torch.cuda, "manual_seed", torch.default_generator.manual_seed),
        (random, "_set_cuda_rng_state", lambda state, device=-1, graph_safe=False: torch.set_rng_state(state)),
        # The optimizer and the schedules spell out device="cuda".
        (torch, "tensor", _cpu_for_cuda(torch.tensor)),
        (torch, "zeros", _cpu_for_cuda(torch.zeros)),
        # DDP reduces gradients on a stream.
        (torch.cuda, "Stream", _NoStream),
        (torch.cuda, "current_stream", _NoStream),
        (torch.cuda, "stream", lambda stream: contextlib.nullcontext()),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        # Pipeline stages wait for the GPU after an exchange.
        (torch.cuda, "synchronize", lambda device=None: None),
    ]


def run_on_cpu() -> None:
    """Redirect Megatron's uses of CUDA to the CPU, for the life of the process."""
    for owner, name, replacement in cpu_patches():
        assert hasattr(owner, name), f"{owner.__name__}.{name} is gone, so its patch would do nothing"
        setattr(owner, name, replacement)
