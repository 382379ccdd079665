"""What a machine needs to run Lockstep on its GPUs. A lack would otherwise show only after the workers' start."""

import os
import shutil
import sysconfig
import warnings
from pathlib import Path

import pynvml
import torch

from lockstep.rl.errors import UserError
from lockstep.rl.memory.plans import DeviceInfo
from lockstep.rl.memory.usage import measure_devices

MIN_DRIVER = 580  # torch 2.11 is built for CUDA 13
MIN_CAPABILITY = (8, 0)  # bf16 on tensor cores


def gpu_problems() -> list[str]:
    """Why the GPUs that this process sees cannot be used. Nothing, if it sees none."""
    with warnings.catch_warnings(action="ignore"):  # torch warns of what is reported here
        if not torch.cuda.device_count():
            return []
        problems = _capability_problems() if torch.cuda.is_available() else [_driver_problem()]
    return problems + _compiler_problems()


def require_usable_gpus() -> None:
    if problems := gpu_problems():
        raise UserError("\n".join([*problems, "--device cpu runs without a GPU, which suits only a tiny model."]))


def inspect_devices(device: str) -> DeviceInfo:
    """Refuse GPUs that cannot be used, and describe the worst device of this process."""
    if device == "cuda":
        require_usable_gpus()
    return measure_devices(device)


def _driver_problem() -> str:
    version = _driver_version()
    if version and int(version.partition(".")[0]) < MIN_DRIVER:
        return f"The NVIDIA driver is {version}, and Lockstep needs {MIN_DRIVER} or newer, for CUDA 13. Upgrade it."
    return "This machine has a GPU, but CUDA does not start on it. Check `nvidia-smi`."


def _driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


def _capability_problems() -> list[str]:
    problems = []
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        if (major, minor) < MIN_CAPABILITY:
            problems.append(
                f"GPU {index}, {torch.cuda.get_device_name(index)}, is sm{major}{minor}, and Lockstep needs sm80 "
                "(Ampere) or newer. CUDA_VISIBLE_DEVICES chooses other GPUs."
            )
    return problems


def _compiler_problems() -> list[str]:
    """What Triton lacks to build each kernel's launcher as a Python extension."""
    problems = []
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        problems.append(f"Triton needs a C compiler, and there is no {' or '.join(compilers)}. Install gcc, or set CC.")
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.is_file():
        problems.append(f"Triton needs {header}, which is missing. Install Python's headers, such as python3.12-dev.")
    return problems
