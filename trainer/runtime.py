"""Sets a process up as a Megatron rank."""

from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from rl.memory import reuse_freed_memory
from trainer.hooks import run_on_cpu


def initialize(device: torch.device) -> None:
    if dist.is_initialized():
        return
    if device.type == "cpu":
        run_on_cpu()
        reuse_freed_memory()
    else:
        torch.cuda.set_device(0)
        # A resumed run equals an unbroken one only if the backward pass repeats. This also refuses ops that cannot.
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    backend = "gloo" if device.type == "cpu" else "nccl"
    # A TCP store would listen on every interface.
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(minutes=10))
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
