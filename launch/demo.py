"""The demo: a tiny Qwen3.5 that sorts digits badly, quantized to AWQ, for RL to improve.

The model starts from random weights and imitates a careless teacher, who sorts only some of the time. It then knows
how to sort and often does not, much as a pretrained model is partly able at a real task.
"""

import json
import logging
import random
import tempfile
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from rl.chat import BYTE_VOCAB_SIZE, ChatFormat, write_byte_tokenizer
from rl.config import Config
from rl.files import new_folder
from rl.kernels import ops
from rl.kernels.records import Sequences
from rl.model.adapter import ALL_LINEAR, AdapterSpec
from rl.model.checkpoint import Checkpoint
from rl.model.decoder import Decoder
from rl.model.geometry import layer_types
from rl.model.projection import projections
from rl.model.quantization import Format, Quantized
from rl.model.synth import random_tensor, write_checkpoint
from rl.model.weights import ModelSpec, Weights
from rl.samples import Sample
from rl.sync.names import Shape, factor_name

log = logging.getLogger(__name__)

INTRODUCTION = (
    "This is the demo, since no --model was given. It builds a tiny Qwen3.5 from random weights that sorts digits "
    "badly, quantizes it to AWQ and improves it by RL."
)
NEXT_STEP = """That was the demo. For a real run:
  lockstep train --model Qwen/Qwen3.5-4B --data train.jsonl --eval-data test.jsonl --reward math --out runs/math"""

NUM_DIGITS, NUM_HELD_OUT = 4, 500
TEACHER_CARE = 0.3
TEACHING_STEPS, TEACHING_BATCH, TEACHING_LR = 500, 48, 4e-3
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ '=' if m.role == 'user' else '<|im_end|>' }}{% endfor %}"
HIDDEN = 64
MODEL = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": BYTE_VOCAB_SIZE,
    "hidden_size": HIDDEN,
    "intermediate_size": 2 * HIDDEN,
    "num_hidden_layers": 2,
    "layer_types": layer_types(2, 2),
    "full_attention_interval": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}


def reward(sample: Sample) -> float:
    return float(sample.response == sample.label)


def prepare(config: Config) -> Config:
    """Build the model and its data inside the run's folder, unless they are there, and point the settings at them."""
    assert config.out is not None
    folder = Path(config.out) / "demo"
    if not folder.exists():
        log.info("Teaching the tiny model.")
        with new_folder(folder) as partial:
            _build(partial)
    eval_data = config.eval_data or (str(folder / "heldout.jsonl"),)
    return replace(config, model=str(folder / "model"), data=str(folder / "train.jsonl"), eval_data=eval_data)


def _build(folder: Path) -> None:
    generator = random.Random(0)
    numbers = ["".join(digits) for digits in product("0123456789", repeat=NUM_DIGITS)]
    generator.shuffle(numbers)
    held_out, seen = numbers[:NUM_HELD_OUT], numbers[NUM_HELD_OUT:]
    for name, part in (("heldout", held_out), ("train", seen)):
        rows = ({"prompt": number, "label": "".join(sorted(number))} for number in part)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    model = folder / "model"
    model.mkdir()
    write_byte_tokenizer(model, BYTE_VOCAB_SIZE, TEMPLATE)
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(Path(scratch), MODEL, _Student({}), quant=None)
        updates = _teach(Path(scratch), ChatFormat(model), seen, generator)
    write_checkpoint(model, MODEL, _Student(updates), "awq")


@dataclass(frozen=True)
class _Student:
    updates: dict[str, Tensor]

    def dense(self, name: str, shape: Shape) -> Tensor:
        """The embedding and the head stay as they are, so they are made large enough to tell tokens apart firmly."""
        scale = {"model.embed_tokens.weight": HIDDEN**0.5, "lm_head.weight": 2}.get(name, 1)
        return (random_tensor(name, shape, zero_centred=True, seed=0) * scale + self.updates.get(name, 0)).bfloat16()

    def packed(self, name: str, shape: Shape, form: Format, group_size: int) -> dict[str, Tensor]:
        return form.pack(Quantized.nearest(self.dense(name, shape), group_size))


def _teacher(number: str, generator: random.Random) -> str:
    if generator.random() < TEACHER_CARE:
        return "".join(sorted(number))
    return generator.choice([number, "".join(sorted(number, reverse=True))])


def _teach(base: Path, chat: ChatFormat, numbers: list[str], generator: random.Random) -> dict[str, Tensor]:
    """Supervised training of a full-rank adapter. Returns what it adds to each weight."""
    cpu, adapter = torch.device("cpu"), AdapterSpec.for_targets(Checkpoint(base).names, [ALL_LINEAR], HIDDEN, HIDDEN)
    decoder, start = Decoder(Weights(ModelSpec(base, adapter), cpu)), adapter.fresh(seed=0)
    masters: dict[str, torch.nn.Parameter] = {}
    for projection in projections(decoder):
        projection.load_adapter(start)
        projection.add_masters()
        masters |= projection.masters()
    optimizer = torch.optim.Adam(masters.values(), TEACHING_LR, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, TEACHING_STEPS)
    sequences = Sequences.whole([2 * NUM_DIGITS + 1] * TEACHING_BATCH, cpu)
    answers = sequences.positions >= NUM_DIGITS
    for _ in range(TEACHING_STEPS):
        lessons = [f"{n}={_teacher(n, generator)}<|im_end|>" for n in generator.choices(numbers, k=TEACHING_BATCH)]
        tokens = torch.tensor(chat.encode("".join(lessons))).view(TEACHING_BATCH, -1)
        hidden = decoder(tokens[:, :-1].flatten(), sequences)
        optimizer.zero_grad()
        (-ops.token_logprobs(hidden[answers], decoder.head, tokens[:, 1:].flatten()[answers], 1.0).mean()).backward()
        torch.nn.utils.clip_grad_norm_(masters.values(), 1.0)
        optimizer.step()
        schedule.step()
        for projection in projections(decoder):
            projection.load_adapter(masters)
    return {
        f"{module}.weight": (masters[factor_name(module, "lora_B")] @ masters[factor_name(module, "lora_A")]).detach()
        for module in adapter.modules
    }
