"""Unpacking, against the code of those who define each format."""

import json
import re

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationScheme
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.quantization import FORMATS, Quantized, find_format
from tests import peft_reference
from tests.models import edited_copy

INT4 = ["awq", "compressed-tensors", "gptq"]


def form(name, **changes):
    return find_format({"quantization_config": FORMATS[name].config(32, []) | changes})


def compressed_config(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4, "strategy": "group"} | weights}
    return {"config_groups": {"group_0": group}}


def random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape, generator=torch.Generator().manual_seed(sum(shape))).int()


def test_each_format_packs_in_its_own_order():
    run = torch.arange(8, dtype=torch.uint8)
    assert form("awq").pack_codes(run[:, None]).tolist() == [[0x75316420]]
    assert (
        form("compressed-tensors").pack_codes(run[None]).tolist()
        == form("gptq").pack_codes(run[None]).tolist()
        == [[0x76543210]]
    )


def test_awq_equals_sglangs_dequantizer():
    module = {"qweight": random_words(256, 6), "qzeros": random_words(4, 6), "scales": torch.rand(4, 48).half()}
    assert torch.equal(form("awq").unpack(module).expand(), peft_reference.expand_awq(module).bfloat16())


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("num_outputs", "group_size"), [(48, 16), (48, 32), (1, 128), (20, None)])
def test_compressed_tensors_equals_its_library(symmetric, num_outputs, group_size):
    weights = {"symmetric": symmetric} | ({"group_size": group_size} if group_size else {"strategy": "channel"})
    config = compressed_config(**weights)
    groups = (num_outputs, 256 // (group_size or 256))
    arguments = config["config_groups"]["group_0"]["weights"]
    unpacked = {"weight": torch.randn(num_outputs, 256), "weight_scale": (torch.rand(groups) / 4 + 0.1).bfloat16()}
    unpacked |= {} if symmetric else {"weight_zero_point": torch.randint(-8, 8, groups, dtype=torch.int8)}
    module = PackedQuantizationCompressor.compress(unpacked, QuantizationScheme(targets=["Linear"], weights=arguments))
    ours = form("compressed-tensors", **config)
    shapes = {name: tuple(t.shape) for name, t in module.items()}
    assert ours.shapes((num_outputs, 256), ours.num_groups(256, shapes), shapes) == shapes
    assert torch.equal(ours.unpack(module).expand(), peft_reference.expand_compressed(module, **arguments).bfloat16())


def gptq_zeros(words, **changes):
    """The zeros of a module of eight outputs whose groups store these words."""
    stored = torch.tensor(words)[:, None].int()
    module = {"qweight": random_words(len(words), 8), "qzeros": stored, "scales": torch.ones(len(words), 8)}
    return form("gptq", **changes).unpack(module).zeros.T.tolist()


@pytest.mark.parametrize("variant", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("sym", [True, None])
@pytest.mark.parametrize("word", [0x77777777, 0x88888888, 0])
def test_gptqs_symmetric_zero_is_8_whatever_is_stored(variant, sym, word):
    assert gptq_zeros([word, word], checkpoint_format=variant, sym=sym) == [[8] * 8] * 2


def test_zeros_that_differ_count_unless_the_config_says_symmetric():
    assert gptq_zeros([0x76543210], sym=True) == [[8] * 8]
    assert gptq_zeros([0x76543210], sym=None) == gptq_zeros([0x76543210], sym=False) == [[1, 2, 3, 4, 5, 6, 7, 8]]
    assert gptq_zeros([0x88888888], sym=False) == [[9] * 8]


def test_a_zero_of_0_is_read_as_its_quantizer_wrapped_it():
    zeros = [[0, 5, 8, 8, 8, 8, 8, 8]]
    assert gptq_zeros([0x7777774F]) == zeros
    assert gptq_zeros([0x88888850 - 0x11111111], meta={"quantizer": ["optimum:2.0", "gptqmodel:5.6.12"]}) == zeros


def test_a_symmetric_gptq_checkpoint_with_stored_eights_gives_the_weights_that_were_quantized(models, tmp_path):
    module = "model.layers.0.mlp.up_proj"
    steps = torch.randint(-8, 8, (256, 128), generator=torch.Generator().manual_seed(0))

    def edit(tensors):
        tensors[f"{module}.qweight"] = form("gptq").pack_codes((steps + 8).to(torch.uint8))
        tensors[f"{module}.qzeros"].fill_(0x88888888 - 2**32)
        tensors[f"{module}.scales"].fill_(0.25)

    declared = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "dynamic": {"-:.*attn.*": {}}}
    folder = edited_copy(models("llama", "gptq"), tmp_path / "m", edit, quantization_config=declared)
    assert torch.equal(Checkpoint(folder).tensor(f"{module}.weight", "cpu"), (steps / 4).bfloat16())


def symmetric_modules(folder):
    """Those of the first layer's experts whose zeros are read as 8. The random checkpoints store 6 to 9."""
    checkpoint = Checkpoint(folder)
    modules = [f"model.layers.0.mlp.experts.{expert}.up_proj" for expert in range(4)]
    zeros = checkpoint.quantized(modules, "cpu").zeros
    return [expert for expert in range(4) if (zeros[expert] == 8).all()]


@pytest.mark.parametrize(
    ("sym", "dynamic", "wanted"),
    [
        (False, {r"+:.*experts\.[13]\.": {"sym": True}}, [1, 3]),
        (True, {r".*experts\.1\.": {"group_size": 128}, r".*experts\.[12]\.": {"sym": False}}, [0, 1, 3]),
        (False, {r"experts\.1": {"sym": True}}, []),
    ],
)
def test_the_first_dynamic_rule_that_matches_a_module_decides_its_symmetry(models, tmp_path, sym, dynamic, wanted):
    declared = FORMATS["gptq"].config(128, []) | {"sym": sym, "dynamic": dynamic}
    folder = edited_copy(models("moe-text", "gptq"), tmp_path / "m", quantization_config=declared)
    assert symmetric_modules(folder) == wanted


def test_a_symmetric_compressed_tensors_weight_passes_over_stored_zeros(models, tmp_path):
    def group(targets, symmetric):
        return {"targets": targets, "weights": {"type": "int", "num_bits": 4, "strategy": "group"} | symmetric}

    def copy(name, *groups, edit=None):
        declared = FORMATS["compressed-tensors"].config(128, []) | {"config_groups": dict(enumerate(groups))}
        source = models("moe-text", "compressed-tensors")
        return edited_copy(source, tmp_path / name, edit, quantization_config=declared)

    def unpacked_zeros(tensors):
        for name in [name for name in tensors if name.endswith("weight_zero_point")]:
            tensors[name] = torch.zeros_like(tensors[name.replace("zero_point", "scale")], dtype=torch.int8)

    assert symmetric_modules(copy("default", group(["Linear"], {}))) == [0, 1, 2, 3]
    assert symmetric_modules(copy("unpacked", group(["Linear"], {}), edit=unpacked_zeros)) == [0, 1, 2, 3]
    groups = [
        group(["Linear", "model.layers.0.mlp.experts.2.up_proj"], {"symmetric": False}),
        group([r"re:.*experts\.[12]\."], {"symmetric": True}),
    ]
    assert symmetric_modules(copy("mixed", *groups)) == [1]
    needed = "model.layers.0.mlp.experts.0.up_proj.weight_zero_point"
    with pytest.raises(UserError, match=f"lacks {re.escape(needed)}"):
        Checkpoint(copy("incomplete", *groups, edit=lambda tensors: tensors.pop(needed)))


def test_quantize_config_fills_the_gaps_of_the_config_and_may_not_contradict_it(models, tmp_path):
    source = models("llama", "gptq")
    folder = edited_copy(source, tmp_path / "m")
    modules = ["model.layers.0.mlp.up_proj"]
    (folder / "quantize_config.json").write_text(json.dumps({"sym": False, "format": "gptq_v2"}))
    as_v1 = Checkpoint(source).quantized(modules, "cpu").zeros
    assert torch.equal(Checkpoint(folder).quantized(modules, "cpu").zeros, as_v1 - 1)
    (folder / "quantize_config.json").write_text(json.dumps({"sym": True}))
    with pytest.raises(UserError, match=r"sym = False, but quantize_config\.json has True"):
        Checkpoint(folder)


@given(name=st.sampled_from(INT4), outputs=st.integers(1, 4), groups=st.integers(1, 3), seed=st.integers(0, 99))
def test_a_stack_unpacks_to_what_was_packed(name, outputs, groups, seed):
    torch.manual_seed(seed)
    codes, zeros = (torch.randint(16, (2, 8 * outputs, n * groups), dtype=torch.uint8) for n in (32, 1))
    scales = torch.rand(zeros.shape).half()
    packed = [form(name).pack(Quantized(*fields)) for fields in zip(codes, scales, zeros, strict=True)]
    found = form(name).unpack({part: torch.stack([module[part] for module in packed]) for part in packed[0]})
    assert all(map(torch.equal, (found.codes, found.scales, found.zeros), (codes, scales, zeros)))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported"),
        ("awq", {"bits": 8}, "4 bits"),
        ("awq", {"w_bit": 8}, "4 bits"),
        ("awq", {"version": None, "format": "gemv_fast"}, "gemv_fast"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("gptq", {"desc_act": True}, "activation order"),
        ("gptq", {"dynamic": {".*down": {"desc_act": True}}}, "activation order"),
        ("gptq", {"rotation": "hadamard"}, "rotated weights"),
        ("gptq", {"sym": "false"}, "true or false"),
        ("gptq", {"dynamic": {"+:*down": {}}}, "not a regular expression"),
        ("gptq", {"dynamic": ["down"]}, "malformed"),
        ("gptq", {"dynamic": {".*down": {"bits": 8}}}, r"\[4, 8\] bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("compressed-tensors", {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        ("compressed-tensors", compressed_config(num_bits=8), "num_bits = 8"),
        ("compressed-tensors", compressed_config(actorder="group"), "actorder = 'group'"),
        ("compressed-tensors", {"transform_config": {"hadamard": 1}}, "transform_config"),
    ],
)
def test_other_variants_are_refused_by_name(name, changes, message):
    with pytest.raises(UserError, match=message):
        form(name, **changes)


def test_autogptqs_biases_are_passed_over_only_if_they_are_zero(models, tmp_path):
    source = models("qwen2", "gptq")
    name = "model.layers.0.self_attn.o_proj.bias"
    zero = Checkpoint(edited_copy(source, tmp_path / "a", lambda t: t.update({name: torch.zeros(448).half()})))
    assert zero.digest() == Checkpoint(source).digest()
    assert zero.part_names(name.removesuffix(".bias")) == ["weight"]
    with pytest.raises(UserError, match=f"holds {re.escape(name)}"):
        Checkpoint(edited_copy(source, tmp_path / "b", lambda t: t.update({name: torch.eye(448)[-1].half()})))


def test_an_undeclared_activation_order_or_missing_zeros_are_not_misread(models, tmp_path):
    up = "model.layers.0.mlp.shared_expert.down_proj"
    flipped = edited_copy(
        models("moe-text", "gptq"), tmp_path / "a", lambda t: t[f"{up}.g_idx"].copy_(t[f"{up}.g_idx"].flip(0))
    )
    with pytest.raises(UserError, match=f"{up}: its g_idx reorders"):
        Checkpoint(flipped).tensor(f"{up}.weight", "cpu")
    with pytest.raises(UserError, match=f"lacks {up}.weight_zero_point"):
        Checkpoint(
            edited_copy(
                models("moe-text", "compressed-tensors"), tmp_path / "b", lambda t: t.pop(f"{up}.weight_zero_point")
            )
        )
