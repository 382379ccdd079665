"""One GRPO step of SmolLM2-135M on the CPU: Lockstep's real loop against plain fp32 transformers + PEFT.

    python benchmarks/cpu_step.py [the model as a folder]

Both sample the same number of tokens from the same prompts, then take one forward and backward pass without recompute
and an Adam step. The first step of each is a warm-up.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.any_reward import REWARD
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.formats.hub import locate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 4
PROMPTS = 4
GROUP = 4
NEW_TOKENS = 48
RANK = 32


def lockstep_steps(model: Path, texts: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "prompts.jsonl")
        out = Path(scratch, "run")
        data.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
        files = ["--model", str(model), "--data", str(data), "--out", str(out), "--reward", REWARD]
        sizes = f"--steps {STEPS} --prompts-per-step {PROMPTS} --samples-per-prompt {GROUP} --lora.rank {RANK}"
        flags = f"{sizes} --max-new-tokens {NEW_TOKENS} --device cpu --trainer.recompute False".split()
        subprocess.run([sys.executable, "-m", "lockstep.launch.cli", "train", *files, *flags], check=True, timeout=1800)
        rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert all(row["rollout/response_len/mean"] > 0.95 * NEW_TOKENS for row in rows), "the responses stopped early"
    for phase in ("rollout", "train", "update_weights"):
        print(f"Lockstep's {phase}: median {statistics.median(row[f'perf/{phase}_time'] for row in rows[1:]):.1f} s")
    return [row["perf/step_time"] for row in rows]


def plain_steps(model: Path, texts: list[str]) -> list[float]:
    chat = ChatFormat(model)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    policy = get_peft_model(base, LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], lr=1e-5)
    prompts = torch.tensor([chat.encode(chat.render(text)) for text in texts]).repeat_interleave(GROUP, 0)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        tokens = policy.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=True, top_k=0, **lengths)
        logits = policy(tokens[:, :-1], logits_to_keep=NEW_TOKENS, use_cache=False).logits
        logprobs = logits.log_softmax(-1).gather(2, tokens[:, -NEW_TOKENS:, None])
        (logprobs * torch.randn(len(tokens), 1, 1)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    return times


def main(name: str = MODEL) -> None:
    model = locate(name)
    texts = [
        f"Write a long story, in at least {number} paragraphs, about a lighthouse." for number in range(5, 5 + PROMPTS)
    ]
    medians = []
    for name, times in (("Lockstep", lockstep_steps(model, texts)), ("transformers + PEFT", plain_steps(model, texts))):
        medians.append(statistics.median(times[1:]))
        print(f"{name}: median {medians[-1]:.1f} s, from {min(times[1:]):.1f} to {max(times[1:]):.1f}")
    print(f"ratio {medians[0] / medians[1]:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
