"""The demo's model: a tiny Qwen3.5 that sorts digits badly, quantized to AWQ.

It starts from random weights and imitates a careless teacher, who sorts only some of the time. It then knows how to
sort and often does not, much as a pretrained model is partly able at a real task.
"""

import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lockstep.rl.chat.byte_tokenizer import BYTE_VOCAB_SIZE, write_byte_tokenizer
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.quantization import Format
from lockstep.rl.formats.synth import random_tensor, write_checkpoint
from lockstep.rl.formats.weights import ModelSpec, Weights
from lockstep.rl.kernels import ops
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model.adapter import ALL_LINEAR, AdapterSpec
from lockstep.rl.model.decoder import Decoder, MtpHead
from lockstep.rl.model.geometry import layer_types
from lockstep.rl.model.names import Shape, factor_name
from lockstep.rl.model.projection import projections

CPU = torch.device("cpu")
TEACHER_CARE = 0.3
TEACHING_STEPS = 500
TEACHING_BATCH = 48
TEACHING_LR = 4e-3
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


def build_model(folder: Path, numbers: list[str], generator: random.Random, with_mtp: bool) -> None:
    """Teach the model and write it to `folder`. An MTP head is taught afterwards, and changes no other weight."""
    folder.mkdir()
    write_byte_tokenizer(folder, BYTE_VOCAB_SIZE, TEMPLATE)
    chat = ChatFormat(folder)
    config = MODEL | ({"mtp_num_hidden_layers": 1} if with_mtp else {})

    def lessons() -> Tensor:
        chosen = generator.choices(numbers, k=TEACHING_BATCH)
        texts = [f"{number}={_teacher(number, generator)}<|im_end|>" for number in chosen]
        return torch.tensor(chat.encode("".join(texts))).view(TEACHING_BATCH, -1)

    with _one_thread(), tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(Path(scratch), MODEL, _Student({}), quant=None)
        updates = _teach_model(Path(scratch), lessons)
        write_checkpoint(folder, config, _Student(updates), "awq")
        if with_mtp:
            write_checkpoint(folder, config, _Student(updates | _teach_head(folder, lessons)), "awq")


@contextmanager
def _one_thread() -> Iterator[None]:
    """A model this small gains nothing from more, and on a busy machine they mostly wait for each other."""
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(num_threads)


@dataclass(frozen=True)
class _Student:
    """The source of a checkpoint's tensors: random weights plus what teaching has added."""

    updates: dict[str, Tensor]

    def dense(self, name: str, shape: Shape) -> Tensor:
        # The embedding and the head are not taught, so they are made large enough to tell tokens apart firmly.
        scale = {"model.embed_tokens.weight": HIDDEN**0.5, "lm_head.weight": 2}.get(name, 1)
        start = random_tensor(name, shape, zero_centred=True, seed=0) * scale
        return (start + self.updates.get(name, 0)).bfloat16()

    def packed(self, name: str, shape: Shape, form: Format, group_size: int) -> dict[str, Tensor]:
        return form.quantize(self.dense(name, shape), group_size)


def _teacher(number: str, generator: random.Random) -> str:
    if generator.random() < TEACHER_CARE:
        return "".join(sorted(number))
    return generator.choice([number, "".join(sorted(number, reverse=True))])


def _teach_model(base: Path, lessons: Callable[[], Tensor]) -> dict[str, Tensor]:
    adapter = AdapterSpec.for_targets(Checkpoint(base).names, [ALL_LINEAR], HIDDEN, HIDDEN)
    decoder = Decoder(Weights(ModelSpec(base, adapter), CPU))

    def loss(tokens: Tensor) -> Tensor:
        inputs = tokens[:, :-1]
        hidden = decoder(inputs.flatten(), _whole(inputs))
        return _answer_loss(hidden, decoder.head, tokens)

    return _fit(decoder, adapter, lambda: loss(lessons()))


def _teach_head(base: Path, lessons: Callable[[], Tensor]) -> dict[str, Tensor]:
    adapter = AdapterSpec.for_mtp(Checkpoint(base).names, HIDDEN, HIDDEN)
    weights = Weights(ModelSpec(base, adapter), CPU)
    decoder = Decoder(weights)
    head = MtpHead(weights)

    def loss(tokens: Tensor) -> Tensor:
        inputs = tokens[:, :-2]
        sequences = _whole(inputs)
        with torch.no_grad():
            hidden = decoder(inputs.flatten(), sequences)
        next_embeddings = decoder.embedding[tokens[:, 1:-1].flatten()]
        return _answer_loss(head(next_embeddings, hidden, sequences), decoder.head, tokens)

    return _fit(head, adapter, lambda: loss(lessons()))


def _whole(tokens: Tensor) -> Sequences:
    return Sequences.whole([tokens.shape[1]] * len(tokens), CPU)


def _answer_loss(hidden: Tensor, head: Tensor, tokens: Tensor) -> Tensor:
    """The cross-entropy of each lesson's second half, its answer, which the last rows of `hidden` predict."""
    length = tokens.shape[1] // 2
    rows = hidden.unflatten(0, (len(tokens), -1))[:, -length:].flatten(0, 1)
    return -ops.token_logprobs(rows, head, tokens[:, -length:].flatten(), 1.0).mean()


def _fit(model: torch.nn.Module, adapter: AdapterSpec, loss: Callable[[], Tensor]) -> dict[str, Tensor]:
    """Supervised training of a full-rank adapter. Returns what it adds to each weight."""
    start = adapter.fresh(seed=0)
    masters: dict[str, torch.nn.Parameter] = {}
    for projection in projections(model):
        projection.load_adapter(start)
        projection.add_masters()
        masters |= projection.masters()
    optimizer = torch.optim.Adam(masters.values(), TEACHING_LR, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, TEACHING_STEPS)
    for _ in range(TEACHING_STEPS):
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(masters.values(), 1.0)
        optimizer.step()
        schedule.step()
        for projection in projections(model):
            projection.load_adapter(masters)
    return {
        f"{module}.weight": (masters[factor_name(module, "lora_B")] @ masters[factor_name(module, "lora_A")]).detach()
        for module in adapter.modules
    }
