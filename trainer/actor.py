"""What the trainer's Ray actor runs. The driver can import this without importing Megatron."""

import logging
import os
import warnings
from typing import Any

import torch

from lockstep.rl.config import MtpConfig, TrainerConfig
from lockstep.rl.formats.weights import ModelSpec
from lockstep.rl.memory.plans import TrainerPlan
from lockstep.rl.memory.usage import freeze_garbage_collector, limit_allocator
from lockstep.trainer.rendezvous import Rendezvous


def start_trainer(
    spec: ModelSpec,
    config: TrainerConfig,
    mtp: MtpConfig,
    plan: TrainerPlan,
    device: str,
    rank: int = 0,
    rendezvous: Rendezvous | None = None,
) -> Any:
    """Start one rank of an `rl.protocols.Trainer`. Ranks on one machine need nothing to listen beyond loopback."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[name] = os.environ.get(name) or (rendezvous.interface() if rendezvous else "lo")
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")  # else a larger message takes more buffers, after the plan
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Megatron announces every optional package that is missing, and Lockstep needs none of them.
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", message="Triton is not supported")
    for name in ("megatron", "fla", "torch.utils.cpp_extension", "torchao"):
        logging.getLogger(name).setLevel(logging.ERROR)
    from lockstep.trainer.distributed import initialize
    from lockstep.trainer.trainer import MegatronTrainer

    initialize(torch.device(device), config, rank, rendezvous)
    limit_allocator(torch.device(device), plan.limit)
    trainer = MegatronTrainer(spec, config, mtp, plan, torch.device(device))
    freeze_garbage_collector()
    return trainer
