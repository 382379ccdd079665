"""Step time and peak memory of the real loop, on random AWQ weights of a real geometry.

    python benchmarks/random_weights.py CONFIG_DIR WORK_DIR [flags of lockstep train]

A step is 8 prompts of 256 tokens with 8 samples each, and a random model nearly always runs to all 512 new tokens.
Step 1 samples from the fresh adapter and compiles the kernels, so the figures are of the steps after it.
"""

import json
import math
import random
import statistics
import string
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import psutil
from safetensors.torch import load_file

from benchmarks.any_reward import REWARD
from benchmarks.cards import PeakWatch, cached_kernels
from benchmarks.comparison.workload import PROMPT_TOKENS
from lockstep.launch.cli import main as lockstep
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.run.metrics import Metrics

POLL_SECONDS = 0.05


def write_prompts(path: Path, chat: ChatFormat, lengths: Sequence[int] = (PROMPT_TOKENS,) * 64) -> None:
    generator = random.Random(0)
    rows = []
    for length in lengths:
        text = ""
        while (missing := length - len(chat.encode(chat.render(text)))) > 0:
            text += "".join(generator.choices(string.ascii_lowercase + " ", k=missing))
        rows.append(json.dumps({"prompt": text}) + "\n")
    path.write_text("".join(rows))


@dataclass(frozen=True)
class Memory:
    gpu_gib: float  # that the run held on one card, at most
    host_gib: float  # the largest resident size of any one process
    estimate: dict[str, Any]  # by `lockstep check`


@dataclass(frozen=True)
class Run:
    status: int
    out: Path
    steps: list[Metrics]
    start_seconds: float  # from the command to the start of step 1
    kernels_compiled: int  # that were not in Triton's cache
    memory: Memory | None


def train(model: Path, work: Path, flags: Sequence[str], with_memory: bool = True) -> Run:
    """Watching the memory asks the driver every POLL_SECONDS, which may slow the steps."""
    data = work / "prompts.jsonl"
    out = Path(flags[flags.index("--out") + 1]) if "--out" in flags else work / "run"
    if out.exists():
        sys.exit(f"{out} exists, and a resumed run would not be a measurement. Remove it, or pass --out.")
    if not data.exists():
        write_prompts(data, ChatFormat(model))
    settings = f"--steps 4 --max-prompt-tokens {PROMPT_TOKENS + 8} --max-new-tokens 512 --temperature 0.7 --lr 1e-4"
    files = ["--model", str(model), "--data", str(data), "--out", str(out), "--reward", REWARD]
    metrics = out / "metrics.jsonl"
    cached = cached_kernels()
    started = time.monotonic()
    command = [sys.executable, "-m", "lockstep.launch.cli"]
    arguments = [*files, *settings.split(), *flags]
    gpu = PeakWatch()
    if with_memory:  # it has measured the free memory long before the run takes any
        checking = subprocess.Popen([*command, "check", "--json", *arguments], stdout=subprocess.PIPE)
    process = psutil.Popen([*command, "train", *arguments])
    host = 0.0
    first_row = math.inf
    for poll in takewhile(lambda _: process.poll() is None, count()):
        if with_memory:
            gpu.read()
        if with_memory and poll % 20 == 0:
            with suppress(psutil.NoSuchProcess):
                family = process, *process.children(recursive=True)
                host = max(host, *(p.memory_info().rss / 2**30 for p in family))
        time.sleep(POLL_SECONDS)
        if metrics.exists() and metrics.stat().st_size:
            first_row = min(first_row, time.monotonic() - started)
    steps = [json.loads(line) for line in metrics.read_text().splitlines()] if metrics.exists() else []
    start = first_row - steps[0]["perf/step_time"] if steps else math.inf
    memory = None
    if with_memory:
        checked, _ = checking.communicate(timeout=600)
        memory = Memory(gpu.gib, host, json.loads(checked or "{}").get("memory_gib") or {})
    return Run(process.returncode, out, steps, start, len(cached_kernels() - cached), memory)


def main(config_dir: str, work_dir: str, *flags: str) -> int:
    model = Path(work_dir, "model")
    if not model.exists() and (status := lockstep(["synth", config_dir, str(model), "--quant", "awq"])):
        return status
    run = train(model, Path(work_dir), flags)
    size = sum(p.stat().st_size for p in model.glob("*.safetensors")) / 2**30
    assert run.memory is not None
    print(f"GiB: checkpoint {size:.1f}, GPU's peak {run.memory.gpu_gib:.1f}, largest process {run.memory.host_gib:.1f}")
    print(f"lockstep check estimates {run.memory.estimate}")
    if run.status:
        return run.status

    first, *steps = run.steps
    print(f"step 1 began after {run.start_seconds:.0f} s and took {first['perf/step_time']:.1f} s")
    print(f"{run.kernels_compiled} kernels were compiled")
    for key in steps[0]:
        if key.startswith("perf/") or key.endswith(("max_diff", "response_len/mean")):
            values = [step[key] for step in steps]
            print(f"{key:42} median {statistics.median(values):9.3f}   from {min(values):.3f} to {max(values):.3f}")
    tensors = load_file(run.out / "adapter/adapter_model.safetensors")
    factors = [t for name, t in tensors.items() if "lora_B" in name]
    print(f"{sum(bool(factor.any()) for factor in factors)} of {len(factors)} B matrices are non-zero")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)
