"""How much of a small adapter a merged bf16 checkpoint keeps.

    python -m benchmarks.merge HuggingFaceTB/SmolLM2-135M-Instruct gsm8k/train.jsonl

PEFT trains an adapter at Lockstep's default rank and rate on the file's answers, one row a step. At several steps the
adapter is merged, by `lockstep export --merge`'s code and by rounding to the nearest. transformers scores the answers
of other rows in fp32, so that the only rounding is that of the weights.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from lockstep.rl.config import Config
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.export.merged import write_merged
from lockstep.rl.formats.hub import open_model
from lockstep.rl.formats.peft_format import Adapter, read_adapter
from lockstep.rl.model.names import FACTORS, factor_name

MEASURED_STEPS = (1, 10, 100)
NUM_HELD_OUT = 24

type Example = tuple[list[int], list[int]]  # the tokens of a prompt and of its answer


def read_examples(path: Path, folder: Path, count: int) -> list[Example]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    examples = []
    for line in path.read_text("utf-8").splitlines()[:count]:
        row = json.loads(line)
        messages = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        examples.append((tokenizer.encode(prompt), tokenizer.encode(row["answer"], add_special_tokens=False)))
    return examples


def answer_logprobs(model: Any, examples: list[Example]) -> Tensor:
    logprobs = []
    for prompt, answer in examples:
        logits = model(input_ids=torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        logprobs.append(logits.float().log_softmax(-1)[range(len(answer)), answer])
    return torch.cat(logprobs)


def load(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def merged_to_nearest(base: Checkpoint, adapter: Adapter) -> tuple[Any, float]:
    """The model with each sum rounded to the nearest bf16 value, and the share of the update that it keeps."""
    model = load(base.folder)
    overlap = 0.0
    squared_norm = 0.0
    for module, lora in adapter.spec.modules.items():
        a, b = (adapter.tensors[factor_name(module, factor)] for factor in FACTORS)
        update = lora.scale * b @ a
        weight = model.get_submodule(module).weight
        rounded = (weight + update).bfloat16().float()
        overlap += float(((rounded - weight) * update).sum())
        squared_norm += float(update.square().sum())
        weight.copy_(rounded)
    return model, overlap / squared_norm


@torch.no_grad()
def measure(step: int, model: Any, base: Checkpoint, held_out: list[Example], before: Tensor) -> None:
    adapted = answer_logprobs(model, held_out)
    gain = float((adapted - before).mean())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model.save_pretrained(folder / "adapter")
        adapter = read_adapter(folder / "adapter", base)
        exported_share = write_merged(folder, adapter, base)
        merges = {"export": (load(folder), exported_share), "nearest": merged_to_nearest(base, adapter)}
    for name, (merged, share) in merges.items():
        logprobs = answer_logprobs(merged, held_out)
        gain_kept = float((logprobs - before).mean()) / gain
        noise = float((logprobs - adapted).square().mean().sqrt())
        print(f"{step:5}  {name:8}  {gain:7.4f}  {share:11.1%}  {gain_kept:9.1%}  {noise:14.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a bf16 Llama checkpoint's folder or hub id")
    parser.add_argument("data", type=Path, help="JSON lines with a question and an answer, such as GSM8K's")
    arguments = parser.parse_args()
    base = open_model(arguments.model)
    examples = read_examples(arguments.data, base.folder, NUM_HELD_OUT + MEASURED_STEPS[-1])
    held_out = examples[:NUM_HELD_OUT]

    model = load(base.folder)
    with torch.no_grad():
        before = answer_logprobs(model, held_out)
        in_bf16 = answer_logprobs(load(base.folder, torch.bfloat16), held_out)
    bf16_noise = float((in_bf16 - before).square().mean().sqrt())
    print(f"{len(before)} held-out tokens. Running the base in bf16 moves their logprobs by {bf16_noise:.4f} (RMS).")

    config = Config()
    torch.manual_seed(config.seed)
    lora = LoraConfig(r=config.lora.rank, lora_alpha=int(config.lora.alpha), target_modules="all-linear")
    model = get_peft_model(model, lora)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, config.lr, config.trainer.adam_betas)
    print("steps  merge        gain  update kept  gain kept  gap to adapter")
    for step, example in enumerate(examples[NUM_HELD_OUT:], 1):
        optimizer.zero_grad()
        (-answer_logprobs(model, [example]).mean()).backward()
        optimizer.step()
        if step in MEASURED_STEPS:
            measure(step, model, base, held_out, before)


if __name__ == "__main__":
    main()
