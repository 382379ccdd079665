"""The published Qwen2.5, Qwen3 and Qwen3.8: their sizes, the rule that names their tensors, and their recipes."""

import json
import math
import re

import pytest

from lockstep.launch.settings.recipe_files import RECIPES
from lockstep.launch.settings.resolve import parse_settings
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.export.run import export_obstacles
from lockstep.rl.formats.safetensors_files import StoredTensor
from lockstep.rl.memory.units import GIB
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.geometry import layer_types, parse_geometry
from lockstep.rl.model.names import NameTable
from tests.launch.memory.test_plan import OTHER_CARDS, planned


def sizes(hidden, mlp, layers, heads, kv_heads, vocab=151936, tied=False):
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "rms_norm_eps": 1e-6,
    }


DENSE = {"hidden_act": "silu", "rope_theta": 1e6, "use_sliding_window": False}
QWEN2 = DENSE | {"model_type": "qwen2", "max_position_embeddings": 32768, "sliding_window": 131072}
QWEN3 = DENSE | {"model_type": "qwen3", "max_position_embeddings": 40960, "sliding_window": None, "head_dim": 128}
QWEN3_MOE = QWEN3 | {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
PUBLISHED = {
    "Qwen2.5-1.5B": QWEN2 | sizes(1536, 8960, 28, 12, 2, tied=True),
    "Qwen2.5-3B": QWEN2 | sizes(2048, 11008, 36, 16, 2, tied=True),
    "Qwen2.5-7B": QWEN2 | sizes(3584, 18944, 28, 28, 4, vocab=152064),
    "Qwen3-4B": QWEN3 | sizes(2560, 9728, 36, 32, 8, tied=True),
    "Qwen3-8B": QWEN3 | sizes(4096, 12288, 36, 32, 8),
    "Qwen3-30B-A3B": QWEN3_MOE | sizes(2048, 6144, 48, 32, 4) | {"moe_intermediate_size": 768},
    "Qwen3-235B-A22B": QWEN3_MOE | sizes(4096, 12288, 94, 64, 4) | {"moe_intermediate_size": 1536},
}


def listed_shapes(config):
    """The tensors in a published model's files, written out without the name table."""
    hidden = config["hidden_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    query_width = config["num_attention_heads"] * head_dim
    key_width = config["num_key_value_heads"] * head_dim
    layer = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.o_proj.weight": (hidden, query_width),
    }
    for module, width in [("q_proj", query_width), ("k_proj", key_width), ("v_proj", key_width)]:
        layer[f"self_attn.{module}.weight"] = (width, hidden)
        if config["model_type"] == "qwen2":
            layer[f"self_attn.{module}.bias"] = (width,)
    if config["model_type"] != "qwen2":
        layer["self_attn.q_norm.weight"] = (head_dim,)
        layer["self_attn.k_norm.weight"] = (head_dim,)
    mlps = {"mlp": config["intermediate_size"]}
    if "num_experts" in config:
        mlps = {f"mlp.experts.{expert}": config["moe_intermediate_size"] for expert in range(config["num_experts"])}
        layer["mlp.gate.weight"] = (config["num_experts"], hidden)
    for mlp, size in mlps.items():
        layer[f"{mlp}.gate_proj.weight"] = (size, hidden)
        layer[f"{mlp}.up_proj.weight"] = (size, hidden)
        layer[f"{mlp}.down_proj.weight"] = (hidden, size)

    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def open_published(model, folder):
    config = PUBLISHED[model]
    (folder / "config.json").write_text(json.dumps(config))
    headers = {name: StoredTensor(folder, name, "BF16", shape) for name, shape in listed_shapes(config).items()}
    return Checkpoint(folder, headers)


def num_bytes(shapes):
    return 2 * sum(map(math.prod, shapes.values()))


@pytest.mark.parametrize(
    ("model", "total_size"),
    [
        ("Qwen2.5-3B", 6_171_877_376),
        ("Qwen2.5-7B", 15_231_233_024),
        ("Qwen3-8B", 16_381_470_720),
        ("Qwen3-30B-A3B", 61_064_245_248),
    ],
)
def test_the_tensors_that_are_read_have_the_total_size_of_the_published_index(tmp_path, model, total_size):
    used = open_published(model, tmp_path).used
    assert used == listed_shapes(PUBLISHED[model])
    assert num_bytes(used) == total_size


@pytest.mark.parametrize(
    ("model", "length"), [("Qwen3-8B", 32_878), ("Qwen3-30B-A3B", 1_699_758), ("Qwen3-235B-A22B", 3_332_207)]
)
def test_their_names_give_an_index_of_the_published_length(tmp_path, model, length):
    used = open_published(model, tmp_path).used
    weight_map = dict.fromkeys(used, "model-00001-of-00001.safetensors")
    index = {"metadata": {"total_size": num_bytes(used)}, "weight_map": weight_map}
    assert len(json.dumps(index, indent=2) + "\n") == length


QWEN3_8 = {
    "attention_bias": False,
    "attn_output_gate": True,
    "head_dim": 256,
    "hidden_act": "silu",
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "output_gate_type": "swish",
    "partial_rotary_factor": 0.25,
    "rope_parameters": {"partial_rotary_factor": 0.25, "rope_theta": 10000000, "rope_type": "default"},
}


def trunk_parameters(config):
    entries = NameTable(parse_geometry(config)).trunk.values()
    return sum(math.prod(shape) for entry in entries for shape in entry.parts.values())


def test_the_dense_qwen3_8_loads():
    text = QWEN3_8 | sizes(5120, 17408, 64, 24, 4, vocab=248320)
    text["layer_types"] = layer_types(64, 4)
    text["linear_num_value_heads"] = 48
    text["rope_parameters"] = text["rope_parameters"] | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    config = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": text}
    assert round(trunk_parameters(config), -9) == 27e9


def test_the_largest_qwen3_8_loads():
    config = QWEN3_8 | sizes(8192, None, 92, 64, 4, vocab=248320)
    config |= {
        "model_type": "qwen3_5_moe_text",
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "layer_types": layer_types(92, 4),
        "linear_num_value_heads": 128,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 2048,
        "shared_expert_intermediate_size": 2048,
    }
    assert round(trunk_parameters(config), -11) == 2.4e12


@pytest.mark.parametrize(
    "recipe", sorted([*RECIPES.glob("qwen2.5-*.toml"), *RECIPES.glob("qwen3-*.toml")]), ids=lambda path: path.stem
)
def test_each_recipe_fits_the_gpu_that_it_names(tmp_path, recipe):
    config = parse_settings([recipe.stem, "--data", "train.jsonl"])
    gigabytes = int(re.search(r"one GPU of (\d+) GB", recipe.read_text())[1])
    usable_gib = {8: 7.5, 12: 11, 16: 15, 24: 22, 32: 31, 48: 44, 80: 79}[gigabytes]
    model = open_published(config.model.removeprefix("Qwen/").removesuffix("-Instruct"), tmp_path)
    for card in ({}, *OTHER_CARDS.values()):
        estimate = planned(model, config, config.max_prompt_tokens, available=usable_gib * GIB, **card).estimate
        assert estimate.max_batch >= 16 and not estimate.offloads
    adapter = AdapterSpec.for_targets(model.names, config.lora.targets, config.lora.rank, config.lora.alpha)
    assert not any(export_obstacles(adapter, model).values())
