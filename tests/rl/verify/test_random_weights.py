"""`verify` on tiny random checkpoints: good files pass, and a reader that is made to misread them fails."""

import json
import weakref
from dataclasses import replace

import pytest
import torch
import transformers

import lockstep
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.errors import UserError
from lockstep.rl.formats import checkpoint
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.quantization import FORMATS as READERS
from lockstep.rl.formats.synth import synthesize
from lockstep.rl.formats.tokenizer_files import copy_tokenizer
from lockstep.rl.formats.weights import ModelSpec, Weights
from lockstep.rl.kernels import ops
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model import layers
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.decoder import Decoder
from lockstep.rl.model.geometry import layer_types
from lockstep.rl.verify import comparison, local_model
from lockstep.rl.verify.measurements import MAX_TOKENS
from lockstep.rl.verify.perplexity import measure_perplexity, text_tokens
from lockstep.rl.verify.reference import Reference
from lockstep.rl.verify.synthetic import is_synthetic
from tests.models import CONFIGS, edited_copy, make_model
from tests.rl.verify.support import FORMATS, first_departure, read_config, rounded_copy, symmetric_gptq_copy, verify


def misread_geometry(monkeypatch, change):
    read = checkpoint.read_geometry
    monkeypatch.setattr(checkpoint, "read_geometry", lambda folder: change(read(folder)))


@pytest.mark.parametrize("quant", [None, *FORMATS])
@pytest.mark.parametrize("config", ["llama", "text", "vision", "moe", "moe-text"])
def test_each_layout_and_format_passes(models, device, config, quant):
    verdict = verify(models(config, quant), device, weights="packed")
    assert verdict.problems == []
    assert 0 < verdict.measurements.logprob_gap < 0.02
    assert bool(verdict.measurements.int4_means) == bool(quant)
    assert "not judged" in str(verdict)
    assert str(verdict).endswith("passed")


@pytest.mark.parametrize(
    ("config", "quant"),
    [("qwen2", None), ("qwen2-yarn", "gptq"), ("qwen3", "awq"), ("qwen3-moe", None), ("text-yarn", None)],
)
def test_the_other_families_and_yarn_pass(models, device, config, quant):
    verdict = verify(models(config, quant), device, weights="packed")
    assert verdict.problems == []
    assert 0 < verdict.measurements.logprob_gap < 0.02


def test_yarn_without_its_attention_factor_fails(models, monkeypatch):
    misread_geometry(monkeypatch, lambda geometry: replace(geometry, rope_scale=1.0))
    assert first_departure(verify(models("qwen2-yarn"))) == "layers.0.self_attn"


@torch.no_grad()
def test_the_perplexity_is_that_of_the_samplers_decoder(models, device):
    folder = models("moe", "awq")
    chat = ChatFormat(folder)
    ids = text_tokens(chat, MAX_TOKENS)
    tokens = torch.tensor(ids, device=device)
    decoder = Decoder(Weights(ModelSpec(folder, AdapterSpec({})), device))
    hidden = decoder(tokens, Sequences.whole([len(ids)], device))
    logprobs = ops.token_logprobs(hidden[:-1], decoder.head, tokens[1:], 1.0)
    assert verify(folder, device).measurements.perplexity == measure_perplexity(chat, ids, logprobs.tolist())


def test_a_text_only_export_under_the_wrappers_model_type_passes(models, tmp_path):
    assert verify(edited_copy(models("text"), tmp_path / "m", model_type="qwen3_5")).problems == []


def test_a_sharded_checkpoint_passes(tmp_path, monkeypatch):
    monkeypatch.setattr("lockstep.rl.formats.safetensors_files.SHARD_BYTES", 100_000)
    folder = make_model(tmp_path / "m", "moe-text", "gptq")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert verify(folder).problems == []


def test_symmetric_gptq_passes_and_fails_if_its_stored_zeros_are_believed(models, device, tmp_path, monkeypatch):
    folder = symmetric_gptq_copy(models("moe", "gptq"), tmp_path / "m")
    assert verify(folder, device).problems == []
    believe = READERS["gptq"].__init__
    monkeypatch.setattr(READERS["gptq"], "__init__", lambda self, config: believe(self, config | {"sym": False}))
    assert first_departure(verify(folder, device)) == "layers.0.linear_attn"


def test_symmetric_compressed_tensors_pass(models, tmp_path):
    def drop_zeros(tensors):
        for name in [name for name in tensors if name.endswith("weight_zero_point")]:
            del tensors[name]

    source = models("text", "compressed-tensors")
    settings = read_config(source)["quantization_config"]
    settings["config_groups"]["group_0"]["weights"]["symmetric"] = True
    assert verify(edited_copy(source, tmp_path / "m", drop_zeros, quantization_config=settings)).problems == []


@pytest.mark.parametrize("quant", FORMATS)
def test_zeros_that_are_read_wrongly_fail(models, device, monkeypatch, quant):
    folder = models("llama", quant)
    unpack = READERS[quant].unpack

    def off_by_one(*arguments):
        weight = unpack(*arguments)
        return replace(weight, zeros=weight.zeros + 1)

    monkeypatch.setattr(READERS[quant], "unpack", off_by_one)
    assert first_departure(verify(folder, device)) == "layers.0.self_attn"


def test_wrong_zeros_in_one_layers_experts_are_traced_to_it(models, device, monkeypatch):
    read = Checkpoint.quantized

    def off_by_one(self, modules, device):
        weight = read(self, modules, device)
        is_hit = ".layers.1.mlp.experts." in modules[0]
        return replace(weight, zeros=weight.zeros + int(is_hit))

    monkeypatch.setattr(Checkpoint, "quantized", off_by_one)
    assert first_departure(verify(models("moe", "awq"), device)) == "layers.1.mlp"


@pytest.mark.parametrize("quant", FORMATS)
def test_zeros_that_are_stored_wrongly_fail_although_both_readers_agree(models, tmp_path, quant):
    assert verify(rounded_copy(models("text"), tmp_path / "good", quant)).problems == []
    (problem,) = verify(rounded_copy(models("text"), tmp_path / "bad", quant, shift=1)).problems
    assert "their zeros are not stored as quantization_config says" in problem


@pytest.mark.parametrize(("config", "block"), [("llama", "layers.0.self_attn"), ("real-heads", "layers.1.self_attn")])
def test_a_rope_theta_that_is_read_twice_too_large_fails(models, device, monkeypatch, config, block):
    def double_theta(geometry):
        count = len(geometry.rope_frequencies)
        frequencies = tuple(value * 2 ** (-i / count) for i, value in enumerate(geometry.rope_frequencies))
        return replace(geometry, rope_frequencies=frequencies)

    folder = models(config)
    misread_geometry(monkeypatch, double_theta)
    assert first_departure(verify(folder, device)) == block


def test_a_norm_that_scales_by_the_bare_weight_fails(models, device, monkeypatch):
    monkeypatch.setattr(layers, "_gain", lambda weights, key: weights.tensor(f"{key}.weight"))
    assert first_departure(verify(models("text"), device)) == "layers.0.input_layernorm"


def test_a_head_that_is_tied_by_mistake_fails(models, monkeypatch):
    monkeypatch.setattr(local_model, "HEAD_KEY", local_model.EMBEDDING_KEY)
    assert first_departure(verify(models("text"))) == "lm_head"


def test_layers_that_are_joined_wrongly_fail(models, monkeypatch):
    monkeypatch.setattr(local_model, "add_residual", lambda update, residual: update)
    (problem,) = verify(models("text")).problems
    assert problem.startswith("The logprobs differ from transformers'")


def test_token_ids_that_are_not_the_files_fail(models, monkeypatch):
    encode = ChatFormat.encode
    monkeypatch.setattr(ChatFormat, "encode", lambda self, text: encode(self, text.replace(" ", "")))
    (problem,) = verify(models("llama")).problems
    assert "are not those that" in problem


def test_a_tokenizer_that_is_larger_than_the_model_fails(models, tmp_path):
    folder = edited_copy(models("llama"), tmp_path / "m")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"word{number}" for number in range(100)])
    tokenizer.save_pretrained(folder)
    (problem,) = verify(folder).problems
    assert "359 tokens, and the model only 320" in problem


def test_weights_that_are_not_finite_fail(models, tmp_path):
    def spoil(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan

    verdict = verify(edited_copy(models("llama"), tmp_path / "m", spoil))
    assert "not finite" in verdict.problems[0]
    assert "layers.1.mlp" in verdict.problems[0]


def test_a_config_that_transformers_reads_otherwise_fails(models, tmp_path):
    folder = edited_copy(models("text"), tmp_path / "m")
    config = read_config(folder)
    del config["head_dim"]  # transformers' default is 256, and not the hidden size over the heads
    (folder / "config.json").write_text(json.dumps(config))
    (problem,) = verify(folder).problems
    assert problem.startswith("transformers takes layers.3.self_attn.q_proj.weight to be [2048, 128]")


def test_sharp_attention_is_held_to_transformers_own_rounding(models, device, tmp_path):
    def sharpen(tensors):
        tensors["model.layers.0.self_attn.q_proj.weight"] *= 30

    verdict = verify(edited_copy(models("llama"), tmp_path / "m", sharpen), device)
    assert max(gap.size for gap in verdict.measurements.block_gaps) > comparison.MAX_GAP
    assert verdict.problems == []


def test_many_experts_with_near_ties_pass(device, tmp_path):
    config = CONFIGS["moe-text"] | dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=32)
    assert verify(make_model(tmp_path / "m", config), device).problems == []


@pytest.mark.slow
def test_deep_random_experts_pass_although_their_routing_drifts_apart(device, tmp_path):
    sizes = dict(hidden_size=512, moe_intermediate_size=32, shared_expert_intermediate_size=32)
    depth = dict(num_hidden_layers=80, layer_types=layer_types(80, 4), tie_word_embeddings=False)
    config = CONFIGS["moe-text"] | sizes | depth | dict(num_experts=256, num_experts_per_tok=8)
    verdict = verify(make_model(tmp_path / "m", config), device)
    assert verdict.measurements.logprob_gap > 0.2
    assert verdict.problems == []


def test_one_layer_is_held_at_a_time(models, monkeypatch):
    alive = weakref.WeakSet()
    counts = []

    def counted(build):
        def build_and_count(*arguments):
            module = build(*arguments)
            alive.add(module)
            counts.append(len(alive))
            return module

        return build_and_count

    monkeypatch.setattr(local_model, "Layer", counted(local_model.Layer))
    monkeypatch.setattr(Reference, "load", counted(Reference.load))
    verify(models("moe", "awq"))
    assert counts == [1] * 5


def test_a_model_that_transformers_initialized_anew_fails_as_noise(models, tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(models("llama"))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    copy_tokenizer(models("llama"), tmp_path)
    (problem,) = verify(tmp_path).problems
    assert "bits per byte" in problem


def test_random_weights_are_recognized_for_any_seed_and_not_with_a_structured_embedding(models, tmp_path):
    for seed in (1, 2, 20260101):
        synthesize(models("llama"), tmp_path / str(seed), None, None, seed)
        assert is_synthetic(Checkpoint(tmp_path / str(seed)))

    def share_a_direction(tensors):
        tensors["model.embed_tokens.weight"] += tensors["model.embed_tokens.weight"][0] / 2

    assert not is_synthetic(Checkpoint(edited_copy(models("llama"), tmp_path / "m", share_a_direction)))


def test_a_model_is_needed():
    with pytest.raises(UserError, match="needs --model"):
        lockstep.verify()
