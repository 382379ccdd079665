"""What the trainer's Ray actor runs. The driver can import this without importing Megatron."""

import gc
import logging
import os
import warnings

import torch

from rl.config import TrainerConfig
from rl.losses import Objective
from rl.model.weights import ModelSpec
from rl.workers import Trainer

# One rank talks to itself only, so nothing needs to listen beyond loopback.
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}


def start_trainer(
    spec: ModelSpec, config: TrainerConfig, objective: Objective, temperature: float, device: str
) -> Trainer:
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # Megatron announces every optional package that is missing, and Lockstep needs none of them.
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", message="Triton is not supported")
    for name in ("megatron", "fla", "torch.utils.cpp_extension", "torchao"):
        logging.getLogger(name).setLevel(logging.ERROR)
    from trainer.policy import MegatronTrainer

    trainer = MegatronTrainer(spec, config, objective, temperature, torch.device(device))
    gc.collect()
    gc.freeze()  # or every few steps a collection would walk all that the imports made, while the card idles
    return trainer
