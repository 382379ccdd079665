"""Step time and peak memory of the real loop, on random AWQ weights of a real geometry.

    python benchmarks/random_weights.py CONFIG_DIR WORK_DIR [flags of lockstep train]

A step is 8 prompts of 256 tokens with 8 samples each, and a random model nearly always runs to all 512 new tokens.
Step 1 samples from the fresh adapter and compiles the kernels, so the figures are of the steps after it.
"""

import json
import random
import statistics
import string
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from safetensors.torch import load_file

from benchmarks.any_reward import REWARD
from benchmarks.comparison.workload import PROMPT_TOKENS
from benchmarks.watched_run import Run, watch_run
from lockstep.launch.cli import main as lockstep
from lockstep.rl.chat.format import ChatFormat

STEP_TIMEOUT = 3600.0


def write_prompts(path: Path, chat: ChatFormat, lengths: Sequence[int] = (PROMPT_TOKENS,) * 64) -> None:
    generator = random.Random(0)
    rows = []
    for length in lengths:
        text = ""
        while (missing := length - len(chat.encode(chat.render(text)))) > 0:
            text += "".join(generator.choices(string.ascii_lowercase + " ", k=missing))
        rows.append(json.dumps({"prompt": text}) + "\n")
    path.write_text("".join(rows))


def train(model: Path, work: Path, flags: Sequence[str]) -> Run:
    """Train on the folder's prompts, or on new ones, and watch the memory."""
    data = work / "prompts.jsonl"
    out = Path(flags[flags.index("--out") + 1]) if "--out" in flags else work / "run"
    if out.exists():
        sys.exit(f"{out} exists, and a resumed run would not be a measurement. Remove it, or pass --out.")
    if not data.exists():
        write_prompts(data, ChatFormat(model))
    settings = f"--steps 4 --max-prompt-tokens {PROMPT_TOKENS + 8} --max-new-tokens 512 --temperature 0.7 --lr 1e-4"
    files = ["--model", str(model), "--data", str(data), "--reward", REWARD]
    return watch_run([*files, *settings.split(), *flags], out, STEP_TIMEOUT, with_memory=True)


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
