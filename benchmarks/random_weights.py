"""Step time and peak memory of the real loop, on random AWQ weights of a real geometry.

    python benchmarks/random_weights.py CONFIG_DIR WORK_DIR [flags of lockstep train]

A step is 8 prompts of 256 tokens with 8 samples each, and a random model nearly always runs to all 512 new tokens.
Step 1 samples from the fresh adapter and compiles the kernels, so the figures are of the steps after it.
"""

import json
import random
import shutil
import statistics
import string
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from safetensors.torch import load_file

from launch.cli import main as lockstep
from rl.chat import ChatFormat
from rl.samples import Sample

PROMPT_TOKENS = 256


def reward(sample: Sample) -> float:
    """It only has to vary within a group, so that the adapter moves."""
    return statistics.fmean(token % 2 for token in sample.response_tokens)


def write_prompts(path: Path, chat: ChatFormat) -> None:
    generator, rows = random.Random(0), []
    for _ in range(64):
        text = ""
        while len(chat.encode(chat.render(text))) < PROMPT_TOKENS:
            text += generator.choice(string.ascii_lowercase + " ")
        rows.append(json.dumps({"prompt": text}) + "\n")
    path.write_text("".join(rows))


def run_watched(arguments: list[str]) -> tuple[int, float, float]:
    """The exit status, the GiB in use on the GPU at most, and the largest resident size of any one process."""
    process, gpu, host = psutil.Popen([sys.executable, "-m", "launch.cli", *arguments]), 0.0, 0.0
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            host = max(host, *(p.memory_info().rss / 2**30 for p in (process, *process.children(recursive=True))))
        if shutil.which(query[0]):
            gpu = max(gpu, *(int(mib) / 1024 for mib in subprocess.check_output(query, timeout=30).split()))
        time.sleep(0.5)
    return process.returncode, gpu, host


def main(config_dir: str, work_dir: str, *flags: str) -> int:
    model, data = Path(work_dir, "model"), Path(work_dir, "prompts.jsonl")
    out = Path(flags[flags.index("--out") + 1]) if "--out" in flags else Path(work_dir, "run")
    if not model.exists() and (status := lockstep(["synth", config_dir, str(model), "--quant", "awq"])):
        return status
    if not data.exists():
        write_prompts(data, ChatFormat(model))
    settings = f"--steps 4 --max-prompt-tokens {PROMPT_TOKENS + 8} --max-new-tokens 512 --temperature 0.7 --lr 1e-4"
    files = ["--model", str(model), "--data", str(data), "--out", str(out), "--reward", f"{__file__}:reward"]
    status, gpu, host = run_watched(["train", *files, *settings.split(), *flags])
    size = sum(path.stat().st_size for path in model.glob("*.safetensors")) / 2**30
    print(f"checkpoint {size:.1f} GiB; peak on the whole GPU {gpu:.1f} GiB; largest process on the host {host:.1f} GiB")
    if status:
        return status

    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()][1:]
    for key in steps[0]:
        if key.startswith("perf/") or key.endswith(("max_diff", "response_len/mean")):
            values = [step[key] for step in steps]
            print(f"{key:42} median {statistics.median(values):9.3f}   from {min(values):.3f} to {max(values):.3f}")
    factors = [t for name, t in load_file(out / "adapter/adapter_model.safetensors").items() if "lora_B" in name]
    print(f"{sum(bool(factor.any()) for factor in factors)} of {len(factors)} B matrices are non-zero")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)
