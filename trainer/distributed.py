"""Sets a process up as a Megatron rank."""

from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from lockstep.rl.config import TrainerConfig
from lockstep.rl.memory import reuse_freed_memory
from lockstep.trainer.hooks import run_on_cpu, take_norms_together
from lockstep.trainer.rendezvous import Rendezvous


def initialize(
    device: torch.device, config: TrainerConfig, rank: int = 0, rendezvous: Rendezvous | None = None
) -> None:
    """A process keeps its first rank for good."""
    if not dist.is_initialized():
        take_norms_together()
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
        store = rendezvous.store(rank) if rendezvous else dist.HashStore()
        timeout = timedelta(seconds=rendezvous.timeout if rendezvous else 600)
        dist.init_process_group(backend, store=store, rank=rank, world_size=config.num_ranks, timeout=timeout)
    assert (dist.get_rank(), dist.get_world_size()) == (rank, config.num_ranks)
    if parallel_state.model_parallel_is_initialized():
        if config.num_ranks == 1:
            return
        parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        *(config.tp, config.pp),
        expert_model_parallel_size=config.ep,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=rendezvous.timeout / 60 if rendezvous else 10,
        create_gloo_process_groups=False,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def from_every_rank[T](value: T) -> list[T]:
    if dist.get_world_size() == 1:
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
