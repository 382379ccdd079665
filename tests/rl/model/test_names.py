import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.errors import SyncError
from lockstep.rl.kernels.records import Heads
from lockstep.rl.model.geometry import parse_geometry, read_geometry
from lockstep.rl.model.names import FACTORS, Entry, NameTable, factor_name
from tests.models import CONFIGS

NAMES = NameTable(parse_geometry(CONFIGS["vision"]))


def qkv_entry(heads):
    q, gate, k, v = (heads.num_groups * n * heads.dim for n in heads.sections)
    return Entry("qkv", {"q": (q + gate, 1), "k": (k, 1), "v": (v, 1)}, True, heads)


def test_megatron_groups_queries_then_gates_and_serving_pairs_them():
    rows = qkv_entry(Heads(num_groups=2, per_group=2, dim=1, gated=True)).rows()
    assert {name: r.tolist() for name, r in rows.items()} == {"q": [0, 2, 1, 3, 6, 8, 7, 9], "k": [4, 10], "v": [5, 11]}


@given(heads=st.builds(Heads, st.integers(1, 4), st.integers(1, 5), st.integers(1, 8), st.booleans()))
def test_fusing_and_taking_apart_is_the_identity(heads):
    entry = qkv_entry(heads)
    parts = [torch.randn(shape) for shape in entry.parts.values()]
    assert all(
        torch.equal(entry.fuse(parts)[rows], part) for rows, part in zip(entry.rows().values(), parts, strict=True)
    )
    views = entry.views(entry.fuse(parts)).values()
    assert all(torch.equal(view.reshape(part.shape), part) for view, part in zip(views, parts, strict=True))


def test_every_adapter_tensor_has_one_key_and_comes_back():
    modules = [name for entry in NAMES.entries.values() if entry.is_projection for name in entry.parts]
    names = [factor_name(module, factor) for module in modules for factor in FACTORS]
    keys = [NAMES.to_megatron(name) for name in names]
    assert len(set(keys)) == len(names) and [NAMES.to_serving(key) for key in keys] == names


@pytest.mark.parametrize("prefix", ["", "module.", "module.module.language_model."])
@pytest.mark.parametrize(
    ("key", "name"),
    [
        (
            "decoder.layers.0.self_attention.in_proj.lora_B.in_proj_a",
            "model.language_model.layers.0.linear_attn.in_proj_a",
        ),
        ("mtp.layers.0.mtp_model_layer.self_attention.linear_qkv.lora_B.v_proj", "mtp.layers.0.self_attn.v_proj"),
        ("mtp.layers.0.transformer_layer.mlp.linear_fc1.lora_B.up_proj", "mtp.layers.0.mlp.up_proj"),
        ("mtp.layers.0.eh_proj.lora_B.fc", "mtp.fc"),
    ],
)
def test_megatron_spellings_have_serving_names(prefix, key, name):
    assert NAMES.to_serving(prefix + key) == f"{name}.lora_B.weight"


def test_an_unknown_key_or_name_is_an_error_that_names_it():
    with pytest.raises(SyncError, match=r"layers\.0\.self_attention\.linear_qkv"):
        NAMES.to_serving("decoder.layers.0.self_attention.linear_qkv.lora_A.q_proj")
    with pytest.raises(SyncError, match=r"model\.layers\.3\.mlp"):
        NAMES.to_megatron("model.layers.3.mlp.up_proj.lora_A.weight")


@pytest.mark.parametrize(("config", "listing"), [("Qwen3.5-4B", "Qwen3.5-4B"), ("Qwen3.5-27B", "dense-27B")])
def test_the_table_is_exactly_a_real_checkpoints_tensors(real, config, listing):
    names = NameTable(read_geometry(real / "configs" / config))
    rows = [line.split("\t") for line in (real / f"rebuilt/tensors/{listing}.tsv").read_text().splitlines()]
    listed = {name: tuple(map(int, shape.split("x"))) for name, _, shape in rows if "visual" not in name}
    entries = names.entries.values()
    assert {n + ".weight" * e.is_projection: shape for e in entries for n, shape in e.parts.items()} == listed


def test_the_twelve_kinds_of_projection_are_those_that_peft_adapts(real):
    adapted = json.loads((real / "adapters/Qwen3.5-0.8B-all-linear/adapter_config.json").read_text())["target_modules"]
    ours = NameTable(read_geometry(real / "configs/Qwen3.5-0.8B")).projections()
    assert {name.rpartition(".")[2] for name in ours} == set(adapted)
