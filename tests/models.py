"""Tiny random checkpoints and adapters."""

import json
import shutil
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.synth import RandomWeights, synthesize, write_checkpoint
from lockstep.rl.formats.weights import ModelSpec
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.geometry import layer_types
from lockstep.rl.seeds import derive_seed

VOCAB = 320
COMMON = dict(
    vocab_size=VOCAB,
    hidden_size=128,
    intermediate_size=256,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    rms_norm_eps=1e-6,
    max_position_embeddings=4096,
    eos_token_id=256,
)
QWEN = COMMON | dict(
    model_type="qwen3_5_text",
    num_hidden_layers=4,
    layer_types=layer_types(4, 4),
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=64,
    linear_value_head_dim=32,
    linear_conv_kernel_dim=4,
    rope_parameters=dict(
        rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True
    ),
)
VISION = dict(
    depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=128, num_position_embeddings=4
)
LLAMA3_ROPE = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
MOE = {key: value for key, value in QWEN.items() if key != "intermediate_size"} | dict(
    model_type="qwen3_5_moe_text",
    num_hidden_layers=2,
    layer_types=layer_types(2, 2),
    num_experts=6,
    num_experts_per_tok=3,
    moe_intermediate_size=128,
    shared_expert_intermediate_size=256,
)
# Heads for four ranks, on two key-value heads, and a vocabulary that they cannot share equally.
WIDE = dict(linear_num_key_heads=4, linear_num_value_heads=8, linear_value_head_dim=64, vocab_size=VOCAB - 1)
WIDE |= dict(mtp_num_hidden_layers=1)
# Seven queries on each key-value head, and a window that is switched off, as in the published Qwen2.5.
QWEN2 = {key: value for key, value in COMMON.items() if key != "head_dim"} | dict(
    model_type="qwen2",
    architectures=["Qwen2ForCausalLM"],
    hidden_size=448,
    num_attention_heads=14,
    num_hidden_layers=2,
    rope_theta=1e4,
    sliding_window=16,
    use_sliding_window=False,
    max_window_layers=1,
    tie_word_embeddings=True,
)
QWEN3 = COMMON | dict(
    model_type="qwen3",
    architectures=["Qwen3ForCausalLM"],
    head_dim=128,
    num_hidden_layers=2,
    attention_bias=False,
    rope_theta=1e4,
    rope_scaling=None,
    sliding_window=None,
    use_sliding_window=False,
    tie_word_embeddings=False,
)
QWEN3_MOE = QWEN3 | dict(
    model_type="qwen3_moe",
    architectures=["Qwen3MoeForCausalLM"],
    head_dim=64,
    num_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=128,
    norm_topk_prob=True,
    decoder_sparse_step=1,
    mlp_only_layers=[],
)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64)
EVERYTHING = ("all-linear", "experts", "shared_expert_gate")
CONFIGS = {
    "moe": dict(
        model_type="qwen3_5_moe",
        architectures=["Qwen3_5MoeForConditionalGeneration"],
        text_config=MOE | dict(mtp_num_hidden_layers=1),
        vision_config=VISION,
        tie_word_embeddings=False,
    ),
    "moe-text": MOE | dict(architectures=["Qwen3_5MoeForCausalLM"], tie_word_embeddings=True),
    "vision": dict(
        model_type="qwen3_5",
        architectures=["Qwen3_5ForConditionalGeneration"],
        text_config=QWEN | dict(mtp_num_hidden_layers=1),
        vision_config=VISION,
        tie_word_embeddings=True,
    ),
    "text": QWEN | dict(architectures=["Qwen3_5ForCausalLM"], tie_word_embeddings=False),
    "real-heads": QWEN
    | dict(
        architectures=["Qwen3_5ForCausalLM"],
        num_hidden_layers=2,
        layer_types=layer_types(2, 2),
        head_dim=256,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        rope_parameters=QWEN["rope_parameters"] | dict(mrope_section=[11, 11, 10]),
    ),
    **{
        f"wide-{name}": config | WIDE | dict(architectures=[f"Qwen3_5{kind}ForCausalLM"], tie_word_embeddings=not kind)
        for name, config, kind in (("dense", QWEN, ""), ("moe", MOE | dict(num_experts=8), "Moe"))
    },
    "llama": COMMON
    | dict(
        model_type="llama",
        architectures=["LlamaForCausalLM"],
        num_hidden_layers=2,
        tie_word_embeddings=True,
        rope_theta=1e4,
        rope_scaling=LLAMA3_ROPE | dict(original_max_position_embeddings=64),
    ),
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3-moe": QWEN3_MOE,
    "qwen2-yarn": QWEN2 | dict(max_position_embeddings=64, rope_scaling=YARN),
    "text-yarn": QWEN
    | dict(
        architectures=["Qwen3_5ForCausalLM"], max_position_embeddings=64, rope_parameters=QWEN["rope_parameters"] | YARN
    ),
}


def make_model(folder, config, quant=None, seed=0):
    source = folder.with_name(folder.name + "-config")
    source.mkdir(parents=True)
    (source / "config.json").write_text(json.dumps(CONFIGS[config] if isinstance(config, str) else config))
    synthesize(source, folder, quant and quant.removesuffix("+mtp"), None, seed)
    if quant and quant.endswith("+mtp"):  # as in some community checkpoints, the head is quantized too
        write_checkpoint(folder, CONFIGS[config], RandomWeights(True, seed), quant.removesuffix("+mtp"), packs_mtp=True)
    return folder


def targets_for(config):
    """Every kind of module that this one of `CONFIGS` can adapt."""
    if "moe" not in config:
        return ("all-linear",)
    return ("all-linear", "experts") if config == "qwen3-moe" else EVERYTHING


def model_spec(folder, targets=("all-linear",), rank=4, storage="auto"):
    checkpoint = Checkpoint(folder)
    adapter = AdapterSpec.for_targets(checkpoint.names, targets, rank, 2 * rank, 3, checkpoint.format)
    return ModelSpec(folder, adapter, storage)


def with_mtp(spec, rank=4):
    return replace(spec, adapter=spec.adapter | AdapterSpec.for_mtp(Checkpoint(spec.folder).names, rank, 2 * rank))


def random_adapter(spec, seed=0):
    """With B away from zero: a fresh adapter would hide every adapter bug."""
    tensors = spec.adapter.fresh(seed)
    for name, tensor in tensors.items():
        if "lora_B" in name:
            tensor.normal_(0, 0.02, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
    return tensors


def random_tokens(length, seed=0, vocab=256):
    return tuple(
        torch.randint(vocab, (length,), generator=torch.Generator().manual_seed(seed * 1000 + length)).tolist()
    )


def edited_copy(source, destination, edit=None, **config):
    """A copy of a checkpoint, with `edit(tensors)` applied in place and some keys of its config replaced."""
    shutil.copytree(source, destination)
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    if edit:
        edit(tensors)
    save_file(tensors, destination / "model.safetensors", {"format": "pt"})
    path = destination / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return destination
