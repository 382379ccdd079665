"""Published configs and tensor lists: each is planned in full or refused with the reason."""

import json
import math
import re

import pytest

from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.quantization import find_format
from lockstep.rl.formats.quantization.int4 import Int4Format
from lockstep.rl.formats.safetensors_files import DTYPES, StoredTensor
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.geometry import read_geometry, read_json
from lockstep.rl.model.names import NameTable


def listed(real, name):
    rows = (line.split("\t") for line in (real / f"rebuilt/tensors/{name}.tsv").read_text().splitlines())
    return {name: StoredTensor(real, name, dtype, tuple(map(int, shape.split("x")))) for name, dtype, shape in rows}


def imagined(folder, is_packed=lambda module: False, group_size=lambda module: 128):
    """The headers of a checkpoint of this config in which the chosen modules are quantized."""
    names = NameTable(read_geometry(folder))
    form = find_format(read_json(folder / "config.json"))
    headers = {}
    for entry in names.entries.values():
        if entry.is_experts and form is None:
            headers |= {name: StoredTensor(folder, name, "BF16", shape) for name, shape in entry.parts.items()}
            continue
        modules = {m: s for e in entry.single_experts() for m, s in e.items()} if entry.is_experts else entry.parts
        for module, shape in modules.items():
            tensors = {module + ".weight" * entry.is_projection: ("BF16", shape)}
            if entry.is_projection and is_packed(module):
                stored = {"weight_shape": (2,)}
                if isinstance(form, Int4Format):
                    stored |= form.shapes(shape, shape[1] // group_size(module), stored)
                parts = form.expected_shapes(shape, stored)
                dtypes = {part: form.dtypes(part)[0] for part in parts} | {form.SCALES: "F16"}
                tensors = {f"{module}.{part}": (dtypes[part], sizes) for part, sizes in parts.items()}
            headers |= {name: StoredTensor(folder, name, *about) for name, about in tensors.items()}
    return headers


def with_quantization(real, size, quantization, folder):
    config = read_json(real / f"configs/Qwen3.5-{size}/config.json") | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("config", "listing", "num_mtp"),
    [
        ("Qwen3.5-4B", "Qwen3.5-4B", 15),
        ("Qwen3.5-27B", "dense-27B", 15),
        ("Qwen3.6-27B", "dense-27B", 15),
        ("Qwen3.5-35B-A3B", "Qwen3.5-35B-A3B", 785),
        ("Qwen3.6-35B-A3B", "Qwen3.6-35B-A3B", 19),
        ("Qwen3.5-397B-A17B", "Qwen3.5-397B-A17B", 1553),
    ],
)
def test_every_listed_tensor_is_the_trunks_the_mtp_heads_or_the_vision_towers(real, config, listing, num_mtp):
    headers = listed(real, listing)
    checkpoint = Checkpoint(real / "configs" / config, headers)
    mtp = checkpoint.require_tensors(checkpoint.names.mtp.values())
    vision = [name for name in headers if ".visual." in name]
    assert len(mtp) == num_mtp and sorted([*checkpoint.used, *mtp, *vision]) == sorted(headers)


def test_a_checkpoint_that_declares_mtp_and_has_none_opens_without_it(real):
    headers = {name: stored for name, stored in listed(real, "Qwen3.5-4B").items() if not name.startswith("mtp.")}
    checkpoint = Checkpoint(real / "configs/Qwen3.5-4B", headers)
    with pytest.raises(UserError, match=r"lacks mtp\..* and 14 more"):
        checkpoint.require_tensors(checkpoint.names.mtp.values())


def test_every_config_is_planned_or_refused_for_its_format(real):
    refused = {}
    for path in real.glob("*/*/config.json"):
        try:
            checkpoint = Checkpoint(path.parent, imagined(path.parent))
            assert checkpoint.geometry.heads.dim == 256 and len(checkpoint.geometry.rope_frequencies) == 32
            assert checkpoint.geometry.tied == bool(re.search(r"-(0\.8|2|4)B", path.parent.name))
        except UserError as error:
            refused[path.parent.name] = re.search(r"method (.*) is not supported", str(error))[1]
    assert refused == {
        "nvidia--Qwen3.5-122B-A10B-NVFP4": "'modelopt' (NVFP4)",
        "nvidia--Qwen3.6-27B-NVFP4": "'modelopt' (MIXED_PRECISION)",
    }


def test_the_compressed_tensors_listing_is_packed_where_its_ignore_list_says_otherwise(real):
    folder = real / "quant/Qwen3.6-27B-compressed-tensors-W4A16-asym"
    names = set((real / "rebuilt/tensors/Qwen3.6-27B-compressed-tensors.names.txt").read_text().split())
    headers = imagined(folder, lambda m: f"{m}.weight_packed" in names, lambda m: 32 if m.startswith("mtp") else 128)
    assert headers.keys() == {name for name in names if ".visual." not in name}
    checkpoint = Checkpoint(folder, headers)
    layer = "model.language_model.layers.0.linear_attn"
    assert layer in read_json(folder / "config.json")["quantization_config"]["ignore"]
    assert [checkpoint.is_quantized(f"{layer}.in_proj_{part}") for part in ("qkv", "b", "a")] == [True, False, False]
    for entries, count in ((checkpoint.names.trunk, 400), (checkpoint.names.mtp, 7)):
        assert sum(name.endswith("weight_packed") for name in checkpoint.require_tensors(entries.values())) == count
    assert headers[f"{layer}.in_proj_qkv.weight_packed"].shape == (10240, 640)
    adapter = AdapterSpec.for_targets(checkpoint.names, ["in_proj_qkv"], 8, 8)
    assert adapter.shapes()[f"{layer}.in_proj_qkv.lora_A.weight"] == (8, 5120)


def as_qwens_fp8(config_folder, folder):
    """Qwen's FP8 files have every projection in FP8, the MTP head's too, but for the narrow ones and mtp.fc."""
    declared = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = {"quantization_config": declared} | read_json(config_folder / "config.json")
    (folder / "config.json").write_text(json.dumps(config))
    return imagined(folder, lambda module: not module.endswith(("in_proj_a", "in_proj_b", "expert_gate", "mtp.fc")))


@pytest.mark.parametrize(
    ("config", "listing", "num_tensors", "num_scales", "gigabytes"),
    [
        ("Qwen3.6-27B", "dense-27B", 1606, 407, 30.87),  # Qwen/Qwen3.8-27B-FP8, which has this geometry
        ("Qwen3.6-35B-A3B", "Qwen3.6-35B-A3B", 64_196, 30_970 + 775, 37.45),  # Qwen/Qwen3.6-35B-A3B-FP8
    ],
)
def test_qwens_fp8_listings_have_the_published_counts_and_sizes(
    real, tmp_path, config, listing, num_tensors, num_scales, gigabytes
):
    """The figures are third parties' counts of the hub's headers. The second model's 775 scales of MTP are inferred."""
    tower = {name: stored for name, stored in listed(real, listing).items() if ".visual." in name}
    headers = as_qwens_fp8(real / "configs" / config, tmp_path) | tower
    checkpoint = Checkpoint(tmp_path, headers)
    checkpoint.require_mtp("A test")
    num_bytes = sum(math.prod(stored.shape) * DTYPES[stored.dtype].itemsize for stored in headers.values())
    assert len(headers) == num_tensors
    assert sum(name.endswith(".weight_scale_inv") for name in headers) == num_scales
    assert round(num_bytes / 1e9, 2) == gigabytes


def test_the_published_fp8_config_leaves_dense_what_its_listing_does(real, tmp_path):
    source = real / "quant/Qwen3.5-122B-A10B-FP8"
    checkpoint = Checkpoint(tmp_path, as_qwens_fp8(source, tmp_path))
    left_dense = set(read_json(source / "config.json")["quantization_config"]["modules_to_not_convert"])
    matrices = {name.removesuffix(".weight") for name, stored in checkpoint.stored.items() if name.endswith(".weight")}
    matrices = {module for module in matrices if len(checkpoint.modules[module]["weight"].shape) > 1}
    assert {module for module in matrices if not checkpoint.is_quantized(module)} == left_dense & matrices
    scales = checkpoint.stored["model.language_model.layers.0.linear_attn.in_proj_qkv.weight_scale_inv"]
    assert scales.shape == (12288 // 128, 3072 // 128)


def quanttrio(real, size, folder):
    quoted = read_json(real / "rebuilt/quantization_configs.json")
    quantization = next(v for k, v in quoted.items() if k.startswith(f"QuantTrio/Qwen3.5-{size}-AWQ"))[
        "quantization_config"
    ]
    with_quantization(real, size, quantization, folder)
    return Checkpoint(
        folder, imagined(folder, lambda m: not any(x in m for x in quantization["modules_to_not_convert"]))
    )


def published(real, model, folder):
    """The headers that a model on the hub has, going by its quoted quantization config."""
    size, kind = re.search(r"Qwen3\.5-(.*?)(-AWQ|-GPTQ-Int4)?$", model).groups()
    if kind == "-AWQ":
        return quanttrio(real, size, folder)
    if kind is None:
        config = real / "configs" / ("Qwen3.5-2B-text-only" if size == "2B" else f"Qwen3.5-{size}")
        return Checkpoint(config, imagined(config))
    quoted = read_json(real / "rebuilt/quantization_configs.json")["Qwen/Qwen3.5-{35B-A3B,122B-A10B}-GPTQ-Int4"]
    with_quantization(real, size, quoted["quantization_config"], folder)
    return Checkpoint(folder, imagined(folder, lambda module: not re.search("attn|shared_expert|mtp", module)))


def test_a_fused_projection_is_dense_if_its_parts_are(real, tmp_path):
    checkpoint = quanttrio(real, "27B", tmp_path)
    layer = "decoder.layers.3.self_attention"
    qkv, out = (list(checkpoint.names.trunk[f"{layer}.{key}"].parts) for key in ("linear_qkv", "linear_proj"))
    assert (checkpoint.packing(qkv, 5120), checkpoint.packing(out, 6144).group_size) == (None, 128)


def test_every_quoted_int4_config_is_accepted(real):
    quoted = [
        entry
        for entry in read_json(real / "rebuilt/quantization_configs.json").values()
        if "quantization_config" in entry
    ]
    assert {type(find_format(entry)).__name__ for entry in quoted} == {"AutoAwq", "Gptq", "CompressedTensors"}
