"""FP8 checkpoints: their values against the libraries that define them, how they are held, and what is refused."""

import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.quantization import FORMATS, find_format
from lockstep.rl.formats.weight_layout import WeightLayout, keeps_packed
from lockstep.rl.formats.weights import Weights
from lockstep.rl.kernels import reference
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.kernels.weights import Fp8
from lockstep.rl.model.collectives import Ranks
from lockstep.rl.model.decoder import Decoder
from tests import peft_reference
from tests.models import CONFIGS, edited_copy, make_model, model_spec, random_tokens

CPU = torch.device("cpu")
FORMS = ["fp8", "fp8-dynamic"]
UP = "model.layers.1.mlp.up_proj"
EXPERT = "model.layers.1.mlp.experts.4.up_proj"
FINITE_CODES = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)


def compressed(**weights):
    config = FORMATS["fp8-dynamic"].config(128, [])
    config["config_groups"]["group_0"]["weights"] |= weights
    return config


def random_codes(*shape):
    choices = torch.randint(len(FINITE_CODES), shape, generator=torch.Generator().manual_seed(0))
    return FINITE_CODES[choices].view(torch.float8_e4m3fn)


def random_scales(shape, dtype=torch.bfloat16):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(1)) / 100 + 1e-4).to(dtype)


def values(config, module):
    form = find_format({"quantization_config": config})
    shapes = {part: tuple(tensor.shape) for part, tensor in module.items()}
    assert form.expected_shapes(shapes["weight"], shapes) == shapes
    return form.unpack(module).expand()


@torch.no_grad()
def hidden(folder, device=CPU, split=1, **options):
    weights = Weights(replace(model_spec(folder, ("q_proj",), **options), split=split), device)
    return Decoder(weights)(torch.tensor(random_tokens(20), device=device), Sequences.whole([20], device))


def stack_experts(tensors):
    """Store the experts as transformers holds them."""
    for parent in {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts.0." in name}:
        count = sum(name.startswith(parent) and name.endswith(".up_proj.weight") for name in tensors)
        prefix = f"{parent}.0.up_proj.weight"
        for suffix in [name.removeprefix(prefix) for name in tensors if name.startswith(prefix)]:
            for stack, modules in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.items():
                names = [
                    [f"{parent}.{expert}.{module}.weight{suffix}" for module in modules] for expert in range(count)
                ]
                tensors[f"{parent}.{stack}{suffix}"] = torch.stack(
                    [torch.cat([*map(tensors.pop, row)]) for row in names]
                )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_blocks_equal_transformers(dtype):
    module = {"weight": random_codes(256, 384), "weight_scale_inv": random_scales((2, 3), dtype)}
    assert torch.equal(values(FORMATS["fp8"].config(128, []), module), peft_reference.expand_fp8(module).bfloat16())


@pytest.mark.parametrize(
    ("weights", "shape", "scales_shape"),
    [
        ({"strategy": "channel"}, (20, 200), (20, 1)),
        ({"strategy": "tensor"}, (20, 200), (1,)),
        ({"strategy": "group", "group_size": 64}, (20, 256), (20, 4)),
        ({"strategy": "block", "block_structure": [128, 128]}, (256, 384), (2, 3)),
        ({"strategy": "block", "block_structure": [128, 128]}, (192, 448), (2, 4)),
        ({"strategy": "block", "block_structure": [64, 128]}, (130, 200), (3, 2)),
    ],
)
def test_each_strategy_equals_the_compressed_tensors_library_also_in_partial_blocks(weights, shape, scales_shape):
    config = compressed(**weights)
    module = {"weight": random_codes(*shape), "weight_scale": random_scales(scales_shape)}
    wanted = peft_reference.expand_fp8(module, **config["config_groups"]["group_0"]["weights"]).bfloat16()
    assert torch.equal(values(config, module), wanted)
    if weights["strategy"] == "block":
        as_qwens = {"quant_method": "fp8", "weight_block_size": weights["block_structure"]}
        module["weight_scale_inv"] = module.pop("weight_scale")
        assert torch.equal(values(as_qwens, module), wanted)


def test_fp8_without_blocks_has_one_scale_for_a_weight():
    module = {"weight": random_codes(8, 128), "weight_scale": torch.tensor(0.25)}
    assert torch.equal(values({"quant_method": "fp8"}, module), module["weight"].bfloat16() / 4)


@pytest.mark.parametrize("quant", FORMS)
@pytest.mark.parametrize(("config", "split"), [("text", 1), ("moe", 2), ("qwen2", 1)])
def test_packed_and_expanded_weights_give_the_bits_of_a_dequantized_copy(
    models, device, tmp_path, config, split, quant
):
    folder = models(config, quant)
    if config == "qwen2" and quant == "fp8":  # transformers misplaces partial blocks, so the other library reads them
        folder = as_compressed_blocks(folder, tmp_path / "blocks")
    wanted = hidden(peft_reference.dense_copy(folder, tmp_path / "dense"), device, split)
    assert torch.equal(hidden(models(config, quant), device, split), wanted)
    assert torch.equal(hidden(folder, device, split, storage="expanded"), wanted)


def as_compressed_blocks(source, destination):
    def rename(tensors):
        for name in [name for name in tensors if name.endswith("_inv")]:
            tensors[name.removesuffix("_inv")] = tensors.pop(name)

    config = compressed(strategy="block", block_structure=[128, 128])
    return edited_copy(source, destination, rename, quantization_config=config)


@pytest.mark.parametrize("quant", FORMS)
@pytest.mark.parametrize(("tp", "ep", "split"), [(1, 1, 1), (2, 2, 4), (4, 4, 4)])
def test_every_rank_holds_its_shard_in_8_bits(tmp_path_factory, device, quant, tp, ep, split):
    """A rank's Gated DeltaNet keys may be a part of a block. A part of a row has that row's one scale."""
    sizes = {"head_dim": 128, "linear_value_head_dim": 64, "shared_expert_intermediate_size": 512}
    sizes["rope_parameters"] = CONFIGS["real-heads"]["rope_parameters"] | {"mrope_section": [6, 5, 5]}
    folder = make_model(tmp_path_factory.mktemp("wide") / "m", CONFIGS["wide-moe"] | sizes, quant)
    spec = replace(model_spec(folder), split=split)
    ranks = Ranks(tp_rank=tp - 1, tp_size=tp, ep_rank=ep - 1, ep_size=ep)
    packed = Weights(spec, device, ranks)
    expanded = Weights(replace(spec, storage="expanded"), device, ranks)
    for key, entry in packed.checkpoint.names.trunk.items():
        if not entry.is_projection or key.endswith("shared_experts.gate"):
            continue
        found, wanted = (
            [weights.experts(key).weight] if entry.is_experts else weights.projection(key).blocks
            for weights in (packed, expanded)
        )
        if key.endswith("in_proj"):  # in_proj_b and in_proj_a are in bf16
            found = found[:1]
            wanted = [wanted[0][: found[0].shape[0]]]
        for block, dense in zip(found, wanted, strict=True):
            assert isinstance(block, Fp8)
            assert torch.equal(reference.expand(block), dense)


@pytest.mark.parametrize(("quant", "scale_bytes"), [("fp8", 4), ("fp8-dynamic", 2)])
def test_the_plan_counts_a_byte_for_a_code_and_the_scales_of_each_output(models, quant, scale_bytes):
    checkpoint = Checkpoint(models("text", quant))
    key = "decoder.layers.0.mlp.linear_fc2"
    wanted = 128 * (256 + scale_bytes)
    assert keeps_packed(checkpoint, "auto", memory=1 << 40)
    assert checkpoint.num_bytes([checkpoint.names.trunk[key]], packed=True) == wanted
    (block,) = WeightLayout(checkpoint, "auto", 1 << 40).blocks(key)
    assert wanted <= block.num_bytes < wanted + 512


@pytest.mark.parametrize("quant", FORMS)
def test_stacked_experts_are_read_as_single_ones(models, tmp_path, quant):
    source = models("moe", f"{quant}+mtp")
    stacked = edited_copy(source, tmp_path / "m", stack_experts)
    assert not any(".experts.0." in name for name in load_file(stacked / "model.safetensors"))
    assert torch.equal(hidden(stacked), hidden(source))
    Checkpoint(stacked).require_mtp("A test")
    assert Checkpoint(stacked).digest() == Checkpoint(source).digest()


def test_a_stack_whose_blocks_straddle_gate_and_up_is_refused(models, tmp_path):
    name = "model.layers.0.mlp.experts.gate_up_proj_scale_inv"

    def edit(tensors):
        stack_experts(tensors)
        tensors[name] = torch.ones(6, 3, 1)

    with pytest.raises(UserError, match=re.escape(f"{name} is [6, 3, 1], which does not divide")):
        Checkpoint(edited_copy(models("moe-text", "fp8"), tmp_path / "m", edit))


def test_scales_for_activations_and_the_cache_change_nothing(models, tmp_path):
    source = models("llama", "fp8-dynamic")
    extras = [f"{UP}.input_scale", f"{UP}.input_zero_point", "model.layers.0.self_attn.k_scale"]
    static = edited_copy(source, tmp_path / "m", lambda t: t.update({name: torch.full((1,), 3.0) for name in extras}))
    assert torch.equal(hidden(static), hidden(source))


def set_first(name, value):
    def edit(tensors):
        tensor = tensors[name]
        (tensor.view(torch.uint8) if name.endswith("weight") else tensor).view(-1)[0] = value

    return edit


@pytest.mark.parametrize("storage", ["auto", "expanded"])
@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("weight", 0x7F, "holds NaN"),
        ("weight", 0xFF, "holds NaN"),
        ("weight_scale_inv", torch.nan, "holds nan"),
        ("weight_scale_inv", torch.inf, "holds inf"),
        ("weight_scale_inv", -1.0, "holds -1"),
        ("weight_scale_inv", 4096.0, "holds 4096.*may be inverted"),
    ],
)
def test_bad_values_are_refused_by_the_name_of_their_own_expert(models, tmp_path, storage, part, value, message):
    folder = edited_copy(models("moe-text", "fp8"), tmp_path / "m", set_first(f"{EXPERT}.{part}", value))
    with pytest.raises(UserError, match=f"{re.escape(EXPERT)}: its {part} {message}"):
        hidden(folder, storage=storage)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("weight", lambda codes: codes.view(torch.float8_e5m2), "weight is F8_E5M2, but must be one of F8_E4M3"),
        ("weight", lambda codes: codes.bfloat16(), "weight is BF16, but must be one of F8_E4M3"),
        (
            "weight_scale_inv",
            lambda scales: scales.T.contiguous(),
            r"inv is \[1, 2\], but config.json implies \[2, 1\]",
        ),
        ("weight_scale_inv", lambda scales: scales.to(torch.uint8), "weight_scale_inv is U8"),
        ("weight_scale_inv", None, "lacks .*up_proj.weight_scale_inv"),
        ("weight", None, "lacks .*up_proj.weight,"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named_on_opening(models, tmp_path, part, change, message):
    def edit(tensors):
        tensor = tensors.pop(f"{UP}.{part}")
        if change:
            tensors[f"{UP}.{part}"] = change(tensor)

    with pytest.raises(UserError, match=message):
        Checkpoint(edited_copy(models("llama", "fp8"), tmp_path / "m", edit))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "fmt": "e4m3fnuz"}, "e4m3fnuz"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, r"weight_block_size gives FP8 blocks of \[128\]"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "two positive whole numbers"),
        ({"quant_method": "fbgemm_fp8"}, "'fbgemm_fp8' is not supported"),
        (compressed() | {"format": "mxfp8-quantized"}, "mxfp8-quantized"),
        (compressed(num_bits=4) | {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        (compressed(type="int") | {"format": "int-quantized"}, "int-quantized"),
        (compressed(symmetric=False), "symmetric = False"),
        (compressed(strategy="block"), "block_structure"),
        (compressed() | {"transform_config": {"hadamard": 1}}, "transform_config"),
    ],
)
def test_other_variants_are_refused_by_name(config, message):
    with pytest.raises(UserError, match=message):
        find_format({"quantization_config": config})
