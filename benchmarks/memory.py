"""Whether a model trains within a GPU of a given size, and how near `lockstep check` comes to the peak.

    python benchmarks/memory.py MODEL WORK_DIR TOKENS GIB [flags of lockstep train]

MODEL comes from `lockstep synth`. This process holds all of the first GPU but GIB, and the peak is what the driver
counts beyond that. Each of three steps has 16 prompts with 4 samples, and a random model nearly always runs to all 128
new tokens. The prompts have 64 tokens, but for one that is so long that its samples have TOKENS tokens.
"""

import json
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import xxhash

from benchmarks.random_weights import train, write_prompts
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.memory.units import GIB, MIB

NUM_PROMPTS = 16
PROMPT_TOKENS = 64
NEW_TOKENS = 128
SLACK_BYTES = 4 * MIB  # torch rounds the held memory up to whole pages


def main(model_dir: str, work_dir: str, tokens: str, gib: str, *flags: str) -> int:
    model = Path(model_dir)
    work = Path(work_dir)
    work.mkdir(parents=True, exist_ok=True)
    longest = int(tokens) - NEW_TOKENS
    write_prompts(work / "prompts.jsonl", ChatFormat(model), [longest, *[PROMPT_TOKENS] * (NUM_PROMPTS - 1)])
    free_bytes, _ = torch.cuda.mem_get_info()
    _held = torch.empty(max(0, free_bytes - int(float(gib) * GIB) - SLACK_BYTES), dtype=torch.uint8, device="cuda")

    settings = f"--steps 3 --prompts-per-step {NUM_PROMPTS} --samples-per-prompt 4 --wandb.mode disabled"
    settings += f" --max-prompt-tokens {longest} --max-new-tokens {NEW_TOKENS} --gpu-memory {gib} --max-restarts 0"
    run = train(model, work, [*settings.split(), *flags])
    assert run.memory is not None
    figures: dict[str, Any] = {
        "estimate_gib": run.memory.estimate.get("peak"),
        "peak_gib": round(run.memory.gpu_gib, 2),
    }
    if run.steps:
        first_samples = (run.out / "samples/step-000001.jsonl").read_bytes()
        figures |= {
            "start_seconds": round(run.start_seconds),
            "first_samples": xxhash.xxh3_64_hexdigest(first_samples),
        }
        for key in ("step_time", "rollout_peak_batch", "trainer_peak_memory_gib", "rollout_peak_memory_gib"):
            figures[key] = [round(step[f"perf/{key}"], 1) for step in run.steps]
        figures["max_diff"] = [step["train/train_rollout_logprob_max_diff"] for step in run.steps]
    print(json.dumps(figures))
    return run.status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 4 else __doc__)
