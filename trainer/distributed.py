"""Sets a process up as a Megatron rank."""

from datetime import timedelta
from importlib import import_module

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from lockstep.rl.config import TrainerConfig
from lockstep.rl.memory.usage import reuse_freed_memory
from lockstep.trainer.hooks import fuse_gradient_norm, run_on_cpu
from lockstep.trainer.rendezvous import Rendezvous

DEFAULT_TIMEOUT = 600.0  # in seconds, for a single rank


def initialize(
    device: torch.device, config: TrainerConfig, rank: int = 0, rendezvous: Rendezvous | None = None
) -> None:
    """Join the process group, and build Megatron's groups for the layout.

    A later call in the same process may change the layout, but not the rank or the number of ranks.
    """
    timeout = rendezvous.timeout if rendezvous else DEFAULT_TIMEOUT
    if not dist.is_initialized():
        _configure_process(device)
        dist.init_process_group(
            backend=_backend(device, config.num_ranks),
            store=rendezvous.store(rank) if rendezvous else dist.HashStore(),
            rank=rank,
            world_size=config.num_ranks,
            timeout=timedelta(seconds=timeout),
        )
    assert dist.get_rank() == rank
    assert dist.get_world_size() == config.num_ranks
    if parallel_state.model_parallel_is_initialized():
        if config.num_ranks == 1:
            return
        parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=config.tp,
        pipeline_model_parallel_size=config.pp,
        expert_model_parallel_size=config.ep,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=timeout / 60,
        create_gloo_process_groups=False,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def _backend(device: torch.device, num_ranks: int) -> str:
    """A single rank has nothing to exchange, and NCCL would take almost a GiB for each of Megatron's groups."""
    if num_ranks == 1:
        import_module("torch.testing._internal.distributed.fake_pg")  # registers it; it leaves every tensor as it is
        return "fake"
    return "gloo" if device.type == "cpu" else "nccl"


def _configure_process(device: torch.device) -> None:
    fuse_gradient_norm()
    if device.type == "cpu":
        run_on_cpu()
        reuse_freed_memory()
        return
    torch.cuda.set_device(0)
    # A resumed run equals an unbroken one only if the backward pass repeats. This also refuses ops that cannot.
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def from_every_rank[T](value: T) -> list[T]:
    """Gather a picklable value from all ranks, in the order of their ranks."""
    if dist.get_world_size() == 1:
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
