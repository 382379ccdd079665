"""Each family's config is read as transformers reads it, or is refused by the key that Lockstep cannot follow."""

import json
import re
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lockstep.rl.errors import UserError
from lockstep.rl.formats.weights import Weights
from lockstep.rl.kernels import ops
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model.decoder import Decoder
from lockstep.rl.model.families import FAMILIES
from lockstep.rl.model.geometry import parse_geometry
from lockstep.rl.model.sharding import check_tensor_parallel
from tests import peft_reference
from tests.models import COMMON, CONFIGS, make_model, model_spec, random_tokens

MANUAL = Path(__file__).parents[3] / "docs/models.md"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
QWEN2 = CONFIGS["qwen2"] | {"hidden_size": 14 * 64, "rope_theta": 1e6, "max_position_embeddings": 32768}
QWEN3 = CONFIGS["qwen3"] | {"rope_theta": 1e6, "max_position_embeddings": 40960}
QWEN3_5 = CONFIGS["real-heads"] | {"max_position_embeddings": 262144}
QWEN3_5_YARN = QWEN3_5["rope_parameters"] | YARN | {"rope_theta": 1e7, "original_max_position_embeddings": 262144}


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def in_transformers(config):
    return transformers.AutoConfig.for_model(**deepcopy(config))


@pytest.mark.parametrize(
    ("config", "max_positions"),
    [
        (QWEN2 | {"rope_scaling": without(YARN, "rope_type") | {"type": "yarn"}}, 131072),
        (QWEN2 | {"rope_scaling": without(YARN, "original_max_position_embeddings")}, 131072),
        (QWEN3 | {"rope_scaling": YARN}, 131072),
        (QWEN3 | {"rope_scaling": YARN | {"factor": 2}}, 65536),
        (QWEN3 | {"rope_scaling": YARN, "max_position_embeddings": 131072}, 131072),
        (QWEN3 | {"rope_scaling": YARN | {"attention_factor": 1.5, "beta_fast": 16, "beta_slow": 2}}, 131072),
        (QWEN3 | {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 1.0, "truncate": False}}, 131072),
        (QWEN3_5 | {"rope_parameters": QWEN3_5_YARN}, 1048576),
        (CONFIGS["qwen2-yarn"], 256),
    ],
)
def test_yarn_is_that_of_transformers_and_lengthens_the_context(config, max_positions):
    frequencies, scale = ROPE_INIT_FUNCTIONS["yarn"](in_transformers(config))
    geometry = parse_geometry(config)
    assert geometry.rope_frequencies == pytest.approx(frequencies.tolist(), rel=1e-5, abs=0)
    assert geometry.rope_scale == pytest.approx(scale)
    assert geometry.max_positions == max_positions


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "qwen3-moe", "qwen2-yarn"])
def test_a_config_means_the_same_once_transformers_has_saved_it(name):
    saved = json.loads(in_transformers(CONFIGS[name]).to_json_string())
    assert parse_geometry(saved) == parse_geometry(CONFIGS[name])


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "qwen3-moe"])
def test_keys_that_are_left_out_have_the_defaults_of_transformers(name):
    config = without(CONFIGS[name], "head_dim", "use_sliding_window", "rope_theta", "tie_word_embeddings")
    config["sliding_window"] = 16
    assert parse_geometry(config) == parse_geometry(in_transformers(config).to_dict())


@pytest.mark.parametrize(
    ("change", "max_positions"),
    [
        ({}, 32768),
        ({"use_sliding_window": True}, 16),
        ({"dual_chunk_attention_config": {"chunk_size": 8192, "local_size": 256}}, 8192),
    ],
)
def test_the_context_ends_where_attention_would_stop_being_full(change, max_positions):
    assert parse_geometry(QWEN2 | change).max_positions == max_positions


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (QWEN3 | {"attention_bias": True}, "attention_bias = True"),
        (QWEN2 | {"use_mrope": True}, "use_mrope = True"),
        (CONFIGS["qwen3-moe"] | {"norm_topk_prob": False}, "norm_topk_prob = False"),
        (without(CONFIGS["qwen3-moe"], "norm_topk_prob"), "norm_topk_prob = False"),
        (CONFIGS["qwen3-moe"] | {"decoder_sparse_step": 2}, "decoder_sparse_step = 2"),
        (CONFIGS["qwen3-moe"] | {"mlp_only_layers": [0]}, "mlp_only_layers"),
        (CONFIGS["qwen3-moe"] | {"num_experts_per_tok": 9}, "only 8 experts"),
        (QWEN3 | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic' is not supported"),
        (QWEN3 | {"rope_scaling": without(YARN, "factor")}, "YaRN needs a factor"),
        (QWEN3 | {"rope_scaling": YARN | {"factor": 0.5}}, "YaRN needs a factor of at least 1, not 0.5"),
        (QWEN3 | {"rope_scaling": YARN | {"attn_factor": 0.88}}, "attn_factor = 0.88"),
        (QWEN3_5 | {"rope_parameters": {"mrope_section": [16, 16]}}, "mrope_section must be three"),
        *[(QWEN3 | {"model_type": name}, f"'{name}' is not supported") for name in ("qwen2_moe", "qwen4_exp")],
    ],
)
def test_other_arithmetic_is_refused_by_name(config, message):
    with pytest.raises(UserError, match=message):
        parse_geometry(config)


def test_only_interleaved_axes_are_offered_to_images():
    assert parse_geometry(QWEN3_5).mrope_section == (11, 11, 10)
    assert parse_geometry(QWEN3_5 | {"rope_parameters": {"mrope_interleaved": False}}).mrope_section is None
    assert parse_geometry(QWEN3).mrope_section is None


def test_a_tensor_parallel_size_that_splits_a_head_is_refused_with_those_that_fit():
    with pytest.raises(UserError, match=r"does not divide the model's 14 attention heads\. These do: 1, 2\."):
        check_tensor_parallel("--trainer.tp", 4, parse_geometry(QWEN2), with_experts=False)


def test_the_manuals_file_and_row_add_a_family(tmp_path, monkeypatch):
    section = MANUAL.read_text().partition("## Adding a family")[2]
    source, row = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    config = COMMON | {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "num_hidden_layers": 2}
    with pytest.raises(UserError, match="'mistral' is not supported"):
        parse_geometry(config)

    module = type(re)("mistral")
    exec(source, vars(module))
    ((model_type, family),) = eval(f"{{{row}}}", {"mistral": module}).items()
    monkeypatch.setitem(FAMILIES, model_type, family)
    folder = make_model(tmp_path / "model", config, "awq")
    tokens = random_tokens(60)
    with torch.no_grad():
        decoder = Decoder(Weights(model_spec(folder), torch.device("cpu")))
        hidden = decoder(torch.tensor(tokens[:-1]), Sequences.whole([len(tokens) - 1], torch.device("cpu")))
        ours = ops.token_logprobs(hidden, decoder.head, torch.tensor(tokens[1:]), 1.0)
        dense = peft_reference.dense_copy(folder, tmp_path / "dense")
        wanted, bf16 = (
            peft_reference.logprobs(peft_reference.load_base(dense, dtype), tokens[:1], tokens[1:], 1.0)
            for dtype in (torch.float32, torch.bfloat16)
        )
    assert (ours - wanted).abs().mean() < 1.25 * (bf16 - wanted).abs().mean() < 0.1
