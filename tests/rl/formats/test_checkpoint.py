import json
import re
import shutil
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

from lockstep.rl.errors import UserError
from lockstep.rl.formats import checkpoint, synth
from lockstep.rl.formats import safetensors_files as shards
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.weight_layout import WeightLayout
from lockstep.rl.formats.weights import Weights
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.kernels.weights import Int4
from lockstep.rl.model.decoder import Decoder
from lockstep.rl.model.geometry import parse_geometry
from lockstep.rl.model.layers import Norm
from lockstep.rl.model.names import EMBEDDING_KEY
from tests.megatron_state_dict import to_megatron, to_serving
from tests.models import CONFIGS, edited_copy, make_model, model_spec, random_tokens

CPU = torch.device("cpu")
UP = "model.layers.1.mlp.up_proj"


def weights(folder, **options):
    return Weights(model_spec(folder, **options), CPU)


@torch.no_grad()
def hidden(folder, **options):
    return Decoder(weights(folder, **options))(torch.tensor(random_tokens(20)), Sequences.whole([20], CPU))


def test_the_tensors_decide_what_is_quantized_not_the_ignore_list(models, tmp_path):
    misleading = {"quant_method": "awq", "modules_to_not_convert": ["linear_attn", "mlp"]}
    folder = edited_copy(models("text", "awq"), tmp_path / "m", quantization_config=misleading)
    checkpoint = Checkpoint(folder)
    layer = "model.layers.0.linear_attn.in_proj_"
    assert [checkpoint.is_quantized(layer + part) for part in ("qkv", "z", "b", "a")] == [True, True, False, False]
    packed, dense = weights(folder, storage="packed").projection("decoder.layers.0.self_attention.in_proj").blocks
    assert isinstance(packed, Int4) and dense.shape == (8, 128)


@pytest.mark.parametrize("dense", ["self_attn.k_proj", "linear_attn.in_proj_qkv", "mlp.up_proj"])
def test_a_fused_projection_may_be_quantized_in_part(models, tmp_path, dense):
    source = Checkpoint(models("text", "awq"))

    def expand_some(tensors):
        for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(f"{dense}.qweight")]:
            tensors[f"{module}.weight"] = source.tensor(f"{module}.weight", CPU)
            for part in ("qweight", "qzeros", "scales"):
                del tensors[f"{module}.{part}"]

    mixed = edited_copy(source.folder, tmp_path / "m", expand_some)
    assert torch.equal(hidden(mixed, storage="packed"), hidden(source.folder, storage="expanded"))


def test_adapter_sizes_come_from_the_geometry_not_the_packed_tensor(models):
    assert load_file(models("text", "awq") / "model.safetensors")[f"{UP}.qweight"].shape == (128, 32)
    shapes = model_spec(models("text", "awq"), rank=4).adapter.shapes()
    assert (shapes[f"{UP}.lora_A.weight"], shapes[f"{UP}.lora_B.weight"]) == ((4, 128), (256, 4))


@pytest.mark.parametrize(
    ("storage", "memory", "packed"),
    [
        ("auto", 4 << 20, [True, True]),
        ("auto", 1 << 30, [True, False]),
        ("packed", 1 << 30, [True, True]),
        ("expanded", 4 << 20, [False, False]),
    ],
)
def test_only_narrow_weights_are_expanded_and_only_where_memory_is_plentiful(models, storage, memory, packed):
    layout = WeightLayout(Checkpoint(models("text", "awq")), storage, memory)
    blocks = [layout.blocks(f"decoder.layers.0.mlp.{name}")[0] for name in ("linear_fc1", "linear_fc2")]
    assert [block.packing is not None for block in blocks] == packed


def test_norms_keep_their_conventions_in_fp32(models, tmp_path):
    def edit(tensors):
        tensors["model.norm.weight"] = torch.full((128,), 0.001)
        tensors["model.layers.0.linear_attn.norm.weight"] = torch.full((32,), 0.001)
        tensors["model.layers.0.linear_attn.A_log"] = torch.full((4,), 1.0001)

    decoder = Decoder(weights(edited_copy(models("text"), tmp_path / "m", edit)))
    mixer = decoder.layers[0].self_attention
    found = [float(t[0]) for t in (decoder.final_layernorm.gain, mixer.gain, mixer.a_log)]
    assert found == pytest.approx([1.001, 0.001, 1.0001], rel=1e-6)
    llama = weights(models("llama"))
    assert torch.equal(Norm(llama, "decoder.final_layernorm").gain, llama.tensor("decoder.final_layernorm.weight"))


def test_a_text_only_checkpoint_may_have_either_prefix(models, tmp_path):
    def add_prefix(tensors):
        for name in [name for name in tensors if name.startswith("model.")]:
            tensors[name.replace("model.", "model.language_model.")] = tensors.pop(name)

    assert torch.equal(hidden(edited_copy(models("text"), tmp_path / "m", add_prefix)), hidden(models("text")))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(f"{UP}.scales"), rf"lacks {UP}\.scales"),
        (lambda t: t.update({f"{UP}.scales": t[f"{UP}.scales"].repeat(2, 1)}), rf"{UP}\.scales is \[2, 256\]"),
        (lambda t: t.pop("lm_head.weight"), r"lacks lm_head\.weight"),
        (lambda t: t.update({f"{UP}.bias": torch.zeros(256)}), rf"model\.safetensors holds {UP}\.bias"),
        (lambda t: t.update({f"{UP}.qweight": t[f"{UP}.qweight"][1:]}), rf"safetensors: {UP}\.qweight is \[127, 32\]"),
        (lambda t: t.update({"model.norm.weight": torch.zeros(128, dtype=torch.int8)}), r"norm\.weight is I8"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(models, tmp_path, edit, message):
    with pytest.raises(UserError, match=message):
        Checkpoint(edited_copy(models("text", "awq"), tmp_path / "m", edit))


def test_a_truncated_or_missing_shard_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 19)
    folder = make_model(tmp_path / "m", "text")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(UserError, match=rf"{shard.name} is cut short, from model\.layers\.\d\.\w+"):
        Checkpoint(folder)
    shard.unlink()
    with pytest.raises(UserError, match=rf"{shard.name} is missing.* model\.layers"):
        Checkpoint(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"hidden_size": "64"}, "hidden_size must be a positive whole number"),
        ({"num_key_value_heads": 3}, "cannot share 3"),
        ({"attention_bias": True}, "attention_bias"),
        ({"layer_types": ["full_attention"] + 3 * ["linear_attention"]}, "layer_types"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope' is not supported"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "'default' in rope_parameters and 'yarn' in rope_scaling"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e7}}}, "settings of its own for full_attention"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5 in the config itself and 0.25"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type = 'sigmoid'"),
        ({"rope_is_neox_style": False}, "rope_is_neox_style"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"is_causal": False}, "is_causal"),
        ({"compression_config": {"quant_method": "mxfp8"}}, "'mxfp8' is not supported"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "'mxfp4' is not supported"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "gemv"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(models, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        Checkpoint(edited_copy(models("text"), tmp_path / "m", **change))


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_theta": 5e5, "rope_scaling": None},
        {"rope_theta": 1e4, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"type": "llama3", "original_max_position_embeddings": 64}},
        {"rope_parameters": LLAMA3 | {"rope_type": "llama3", "rope_theta": 5e5}},
    ],
)
def test_the_rotary_frequencies_are_those_of_transformers(rope):
    config = {key: value for key, value in CONFIGS["llama"].items() if not key.startswith("rope")} | rope
    theirs = LlamaRotaryEmbedding(LlamaConfig(**deepcopy(config))).inv_freq
    assert parse_geometry(config).rope_frequencies == pytest.approx(theirs.tolist(), rel=1e-5)


def test_a_sliding_window_ends_the_context():
    config = CONFIGS["llama"] | {"sliding_window": 512}
    assert parse_geometry(config).max_positions == 512
    assert parse_geometry(config | {"use_sliding_window": False}).max_positions == 4096


def test_synth_cuts_layers_and_overwrites_nothing(tmp_path):
    config = CONFIGS["vision"] | {
        "text_config": CONFIGS["vision"]["text_config"] | {"num_hidden_layers": 8, "layer_types": None}
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    synth.synthesize(tmp_path, tmp_path / "m", "awq", num_layers=4)
    assert parse_geometry(config).num_layers == 8 and Checkpoint(tmp_path / "m").geometry.num_layers == 4
    with pytest.raises(UserError, match="already exists"):
        synth.synthesize(tmp_path, tmp_path / "m", None, None)
    shutil.rmtree(tmp_path / "m")
    with pytest.raises(UserError, match="at least 4"):
        synth.synthesize(tmp_path, tmp_path / "m", None, num_layers=2)


def test_experts_may_be_stacked_single_or_quantized_in_part(models, tmp_path):
    source = Checkpoint(models("moe-text", "awq"))

    def expand(tensors, which):
        for module in [name.removesuffix(".qweight") for name in tensors if re.search(which + r".*\.qweight", name)]:
            tensors[f"{module}.weight"] = source.tensor(f"{module}.weight", CPU)
            for part in ("qweight", "qzeros", "scales"):
                del tensors[f"{module}.{part}"]

    def stack(tensors):
        expand(tensors, "")
        tensors.update(to_serving(source.names, to_megatron(source.names, tensors)))
        for name in [name for name in tensors if re.search(r"experts\.\d", name)]:
            del tensors[name]

    edits = {"single": partial(expand, which=""), "one": partial(expand, which=r"experts\.2\.up"), "stacked": stack}
    for name, edit in edits.items():
        assert torch.equal(hidden(edited_copy(source.folder, tmp_path / name, edit)), hidden(source.folder)), name
    assert isinstance(weights(source.folder).experts("decoder.layers.0.mlp.experts.linear_fc1").weight, Int4)


def test_loading_reads_a_piece_at_a_time(tmp_path, monkeypatch):
    folder = make_model(tmp_path / "m", CONFIGS["moe-text"] | {"num_experts": 256}, "awq")
    monkeypatch.setattr("lockstep.rl.formats.weight_reader.VALUES_PER_READ", 1 << 20)
    largest = []
    read_stacked = checkpoint.read_stacked
    monkeypatch.setattr(checkpoint, "read_stacked", lambda *a: largest.append((t := read_stacked(*a)).nbytes) or t)
    loaded = Decoder(weights(folder))
    assert 0 < max(largest) < (folder / "model.safetensors").stat().st_size / 20
    assert loaded.layers and str(folder) not in Path("/proc/self/maps").read_text()


def test_a_layer_that_is_dropped_is_freed_and_a_tensor_in_use_is_loaded_once(models):
    weights = Weights(model_spec(models("text")), CPU)
    embedding = weights.tensor(EMBEDDING_KEY)
    first_layer = StorageWeakRef(weights.tensor("decoder.layers.0.input_layernorm.weight").untyped_storage())
    assert not first_layer.expired()
    weights.projection("decoder.layers.1.mlp.linear_fc1")
    assert first_layer.expired() and weights.tensor(EMBEDDING_KEY) is embedding
