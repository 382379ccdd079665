"""What the sampler's Ray actor runs. The driver can import this without importing SGLang."""

import ctypes
import logging
import os
import resource
import signal
import warnings
from typing import TYPE_CHECKING

import torch

from lockstep.rl.config import RolloutConfig
from lockstep.rl.errors import WorkerLost
from lockstep.rl.formats.weights import ModelSpec
from lockstep.rl.memory.plans import SamplerPlan
from lockstep.rl.memory.units import BF16_BYTES
from lockstep.rl.memory.usage import freeze_garbage_collector
from lockstep.rollout.patches.scheduler_processes import SpareProcesses
from lockstep.rollout.server import SamplerServer

if TYPE_CHECKING:
    from lockstep.rollout.engine import SglangSampler

# SGLang reads these on import, here and in the scheduler's process.
ENVIRONMENT = {
    # A replica's ranks share a machine, and SGLang would otherwise find its address by probing a public one.
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_MAMBA_CONV_DTYPE": "bfloat16",  # this cache ignores the engine's dtype
    "SGLANG_TRITON_PREFILL_TRUNCATION_ALIGN_SIZE": "1",  # our prefill may be cut anywhere
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",  # the trainer may be on only some of a replica's GPUs
    # SGLang reports at multiples of this length. It is prime, so speculative steps cannot always skip it.
    "SGLANG_FORCE_STREAM_INTERVAL": "47",
    "SGLANG_DISABLE_CONSECUTIVE_PREFILL_OVERLAP": "0",  # no state may be evicted between a match and its pass
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
    "SGLANG_USE_CPU_ENGINE": "0",  # 1 asks for a build with Intel's kernels
    "SGLANG_USE_PICKLE_IPC": "1",  # a request carries its images as arrays
    "TQDM_DISABLE": "1",
    "TORCH_LOGS": "-torch.utils.cpp_extension",  # it looks for a CUDA compiler, which Lockstep does not need
    "PYTHONWARNINGS": "ignore::UserWarning",  # it warns of every format that this machine could not serve
}


def start_server(
    spec: ModelSpec, config: RolloutConfig, plan: SamplerPlan, timeout: float, device: str
) -> SamplerServer:
    _end_on_sigquit()
    return SamplerServer(start_sampler(spec, config, plan, timeout, device))


def start_sampler(
    spec: ModelSpec, config: RolloutConfig, plan: SamplerPlan, timeout: float, device: str
) -> "SglangSampler":
    os.environ.update(ENVIRONMENT)
    if device == "cpu":
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # or torch's idle threads spin on the cores that ours need
        os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("0" * config.tp)  # required, but only for Intel's kernels
    warnings.filterwarnings("ignore", category=UserWarning)
    for name in ("sglang", "fla", "torch.utils.cpp_extension", "torchao"):
        logging.getLogger(name).setLevel(logging.ERROR)
    schedulers = SpareProcesses(config.tp, BF16_BYTES * spec.adapter.num_parameters)
    try:
        from lockstep.rollout.engine import SglangSampler

        sampler = SglangSampler(spec, config, plan, timeout, torch.device(device), schedulers)
    except BaseException as error:
        was_killed = schedulers.any_was_killed()
        schedulers.kill()  # or this process would wait for them at exit
        if was_killed:
            raise WorkerLost(f"A scheduler of SGLang's was killed while it started: {error!r}") from None
        raise
    freeze_garbage_collector()
    return sampler


def _end_on_sigquit() -> None:
    """Let SIGQUIT, which a failed scheduler sends, end this process, and without a core dump.

    A background job starts with that signal ignored. Python can change this only on the main thread, which an async
    actor's code does not run on.
    """
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.CDLL(None).signal(int(signal.SIGQUIT), None)
