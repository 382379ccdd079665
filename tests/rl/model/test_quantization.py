"""Unpacking, against the code of those who define each format."""

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationScheme
from hypothesis import given
from hypothesis import strategies as st

from rl.errors import UserError
from rl.model.checkpoint import Checkpoint
from rl.model.quantization import FORMATS, Quantized, find_format
from tests import peft_reference
from tests.models import edited_copy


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
    config, groups = compressed_config(**weights), (num_outputs, 256 // (group_size or 256))
    arguments = config["config_groups"]["group_0"]["weights"]
    unpacked = {"weight": torch.randn(num_outputs, 256), "weight_scale": (torch.rand(groups) / 4 + 0.1).bfloat16()}
    unpacked |= {} if symmetric else {"weight_zero_point": torch.randint(-8, 8, groups, dtype=torch.int8)}
    module = PackedQuantizationCompressor.compress(unpacked, QuantizationScheme(targets=["Linear"], weights=arguments))
    ours, shapes = form("compressed-tensors", **config), {name: tuple(t.shape) for name, t in module.items()}
    assert ours.shapes((num_outputs, 256), ours.num_groups(256, shapes), shapes) == shapes
    assert torch.equal(ours.unpack(module).expand(), peft_reference.expand_compressed(module, **arguments).bfloat16())


@pytest.mark.parametrize(("variant", "zeros"), [("gptq", 0x77777777), ("gptq_v2", 0x88888888 - 2**32)])
def test_gptqs_symmetric_zero_is_8_in_both_variants(variant, zeros):
    module = {"qweight": torch.full((1, 8), 0x76543210), "qzeros": torch.tensor([[zeros]])}
    module = {name: tensor.int() for name, tensor in module.items()} | {"scales": torch.ones(1, 8)}
    assert form("gptq", checkpoint_format=variant).unpack(module).expand().tolist() == [list(range(-8, 0))] * 8


@given(
    name=st.sampled_from(list(FORMATS)), outputs=st.integers(1, 4), groups=st.integers(1, 3), seed=st.integers(0, 99)
)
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
        ("gptq", {"desc_act": True}, "activation order"),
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
