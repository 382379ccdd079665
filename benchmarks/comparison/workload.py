"""The random models, adapters and tokens that every side works on."""

import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.synth import synthesize
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.geometry import layer_types
from lockstep.rl.samples import Tokens

PROMPT_TOKENS = 256
RANK = 32
# All that stock SGLang can serve: it has no LoRA on in_proj_a and in_proj_b.
ATTENTION_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP_TARGETS = ("gate_proj", "up_proj", "down_proj")
MIXER_TARGETS = (*ATTENTION_TARGETS, "in_proj_qkv", "in_proj_z", "out_proj")
TARGETS = (*MIXER_TARGETS, *MLP_TARGETS)

type Kind = Literal["dense", "moe", "qwen3"]  # the geometry of Qwen3.5-4B, Qwen3.5-35B-A3B or Qwen3-8B
type Figures = dict[str, float]  # of one run: its `seconds`, and whatever else the side knows

SHARED_SIZES: dict[str, Any] = dict(
    vocab_size=248320,
    eos_token_id=248044,
    max_position_embeddings=262144,
    rms_norm_eps=1e-6,
    num_attention_heads=16,
    head_dim=256,
    attn_output_gate=True,
    full_attention_interval=4,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_conv_kernel_dim=4,
    dtype="bfloat16",
    mamba_ssm_dtype="float32",
    rope_parameters=dict(
        rope_type="default",
        rope_theta=1e7,
        partial_rotary_factor=0.25,
        mrope_section=[11, 11, 10],
        mrope_interleaved=True,
    ),
)
DENSE_SIZES = dict(hidden_size=2560, num_key_value_heads=4, intermediate_size=9216)  # Qwen3.5-4B
MOE_SIZES = dict(  # Qwen3.5-35B-A3B
    hidden_size=2048,
    num_key_value_heads=2,
    num_experts=256,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
)
QWEN3_SIZES: dict[str, Any] = dict(  # Qwen3-8B
    vocab_size=151936,
    eos_token_id=151645,
    max_position_embeddings=40960,
    rms_norm_eps=1e-6,
    hidden_size=4096,
    intermediate_size=12288,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    dtype="bfloat16",
    rope_theta=1e6,
)
# For a rehearsal on a CPU, in place of the sizes above.
TINY_SIZES: dict[str, Any] = dict(
    vocab_size=2048,
    eos_token_id=2047,
    hidden_size=64,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=32,
    linear_num_key_heads=1,
    linear_num_value_heads=2,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
    rope_parameters=SHARED_SIZES["rope_parameters"] | dict(mrope_section=[2, 1, 1]),
    intermediate_size=64,
    num_experts=16,
    moe_intermediate_size=32,
    shared_expert_intermediate_size=32,
)
# Stock SGLang serves LoRA on the vision-language class alone. No side runs the tower, so it is a token one.
TOWER: dict[str, Any] = dict(depth=1, hidden_size=128, intermediate_size=128, num_heads=2, deepstack_visual_indexes=[])


@dataclass(frozen=True)
class Model:
    work: Path
    kind: Kind
    num_layers: int
    quant: str | None
    is_tiny: bool = False

    @property
    def has_experts(self) -> bool:
        return self.kind == "moe"

    @property
    def folder(self) -> Path:
        prefix = "tiny-" if self.is_tiny else ""
        return self.work / f"{prefix}{self.kind}-{self.num_layers}-{self.quant or 'bf16'}"

    @property
    def device(self) -> str:
        return "cpu" if self.is_tiny else "cuda"

    @property
    def num_ids(self) -> int:
        """Random tokens are drawn from the ids below the end token."""
        return self.sizes["eos_token_id"]

    @property
    def targets(self) -> tuple[str, ...]:
        """The adapter's modules. On a MoE it leaves out the experts, shared and routed."""
        return {"dense": TARGETS, "moe": MIXER_TARGETS, "qwen3": (*ATTENTION_TARGETS, *MLP_TARGETS)}[self.kind]

    @property
    def sizes(self) -> dict[str, Any]:
        sizes = {"dense": SHARED_SIZES | DENSE_SIZES, "moe": SHARED_SIZES | MOE_SIZES, "qwen3": QWEN3_SIZES}[self.kind]
        return {key: TINY_SIZES.get(key, size) for key, size in sizes.items()} if self.is_tiny else sizes

    @property
    def config(self) -> dict[str, Any]:
        sizes = self.sizes
        if self.kind == "qwen3":
            family = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": False}
            return family | sizes | {"num_hidden_layers": self.num_layers}
        kind, name = ("qwen3_5_moe", "Qwen3_5Moe") if self.has_experts else ("qwen3_5", "Qwen3_5")
        head = {"tie_word_embeddings": not self.has_experts}
        layers = {"num_hidden_layers": self.num_layers, "layer_types": layer_types(self.num_layers, 4)}
        return head | {
            "model_type": kind,
            "architectures": [f"{name}ForConditionalGeneration"],
            "text_config": {"model_type": f"{kind}_text", **sizes, **layers, **head},
            "vision_config": TOWER | {"out_hidden_size": sizes["hidden_size"], "num_position_embeddings": 4},
        }

    def write(self) -> None:
        if not self.folder.exists():
            with tempfile.TemporaryDirectory() as source:
                Path(source, "config.json").write_text(json.dumps(self.config))
                synthesize(Path(source), self.folder, self.quant, None)

    def adapter(self) -> tuple[AdapterSpec, dict[str, Tensor]]:
        """Make an adapter that is non-zero, and the same in every process."""
        spec = AdapterSpec.for_targets(Checkpoint(self.folder).names, self.targets, RANK, RANK)
        return spec, non_zero_adapter(spec)


def non_zero_adapter(spec: AdapterSpec) -> dict[str, Tensor]:
    tensors = spec.fresh(0)
    generator = torch.Generator().manual_seed(0)
    for name in (name for name in tensors if "lora_B" in name):
        tensors[name].normal_(0, 0.002, generator=generator)
    return tensors


def random_tokens(count: int, length: int, num_ids: int = SHARED_SIZES["eos_token_id"]) -> list[Tokens]:
    """Sequences that share no prefix."""
    generator = random.Random(length)
    ids = range(num_ids)
    return [(first, *generator.choices(ids, k=length - 1)) for first in generator.sample(ids, count)]
