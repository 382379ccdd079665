"""Writes checkpoints, and makes up random ones of a given geometry."""

import json
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from lockstep.rl.chat.byte_tokenizer import write_byte_tokenizer
from lockstep.rl.errors import UserError
from lockstep.rl.files import new_output
from lockstep.rl.formats.quantization import CONFIG_KEYS, FORMATS, Format, find_format
from lockstep.rl.formats.safetensors_files import write_shards
from lockstep.rl.formats.synth_vision import (
    TOWER_PREFIX,
    tower_shapes,
    tower_tensor,
    write_processor,
    write_seeing_tokenizer,
)
from lockstep.rl.formats.tokenizer_files import copy_tokenizer
from lockstep.rl.model.geometry import layer_types, parse_geometry, read_geometry, read_json
from lockstep.rl.model.names import Entry, NameTable, Shape, leaf
from lockstep.rl.seeds import derive_seed

GROUP_SIZES = (128, 64, 32)
KEPT_DENSE = ("in_proj_a", "in_proj_b", "shared_expert_gate")  # too narrow for other servers' kernels


def synthesize(source: Path, destination: Path, quant: str | None, num_layers: int | None, seed: int = 0) -> None:
    """Write a random checkpoint with the geometry of `source/config.json`."""
    geometry = read_geometry(source)
    config = read_json(source / "config.json")
    if num_layers is not None:
        if num_layers < geometry.attention_interval:
            raise UserError(f"--layers must be at least {geometry.attention_interval}, to include an attention layer.")
        text = config.get("text_config", config)
        text["num_hidden_layers"] = num_layers
        if "layer_types" in text:
            text["layer_types"] = layer_types(num_layers, geometry.attention_interval)
    sees = bool(config.get("vision_config"))
    with new_output(destination) as folder:
        if any((source / name).exists() for name in ("tokenizer.json", "vocab.json")):
            copy_tokenizer(source, folder)
        elif sees:
            config |= write_seeing_tokenizer(folder, geometry.vocab_size)
        else:
            write_byte_tokenizer(folder, geometry.vocab_size)
        if sees:
            write_processor(source, folder, config)
        write_checkpoint(folder, config, RandomWeights(geometry.family.zero_centred_norms, seed), quant)


@dataclass(frozen=True)
class RandomWeights:
    """A `Source` in which each tensor depends only on the seed and its name."""

    zero_centred: bool  # the model's norms scale by 1 + w
    seed: int

    def dense(self, name: str, shape: Shape) -> Tensor:
        return random_tensor(name, shape, self.zero_centred, self.seed)

    def packed(self, name: str, shape: Shape, form: Format, group_size: int) -> dict[str, Tensor]:
        return form.random(shape, _weight_std(name, shape[1]), group_size, derive_seed(self.seed, name))


def _weight_std(name: str, num_inputs: int) -> float:
    """The standard deviation of a random matrix.

    A block's last matrix is small: blocks that add as much as the residual stream already holds make a random model
    chaotic, which no trained one is.
    """
    is_last = name.removesuffix(".weight").endswith(("o_proj", "out_proj", "down_proj"))
    return (0.05 if is_last else 1) * num_inputs**-0.5


def random_tensor(name: str, shape: Shape, zero_centred: bool, seed: int) -> Tensor:
    """Draw an unquantized tensor. None gets its default value, which would hide a wrong convention."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
    if name.startswith(TOWER_PREFIX):
        return tower_tensor(name, noise)
    if name.endswith(".bias"):
        return noise.bfloat16()
    if name.endswith("A_log"):
        return noise / 2
    if name.endswith("dt_bias"):
        return (noise - 2).bfloat16()
    if name.endswith("linear_attn.norm.weight"):
        return 1 + noise / 10
    if name.endswith("conv1d.weight"):  # large, so that silu leaves keys and queries positive and their product off 0
        return (2 * noise).bfloat16()
    if name.endswith("model.norm.weight"):  # of either sign, or a tied head would only ever repeat its input
        return (noise - float(zero_centred)).bfloat16()
    if len(shape) == 1:
        return (noise / 10 + (not zero_centred)).bfloat16()
    return noise.mul_(_weight_std(name, shape[-1])).bfloat16()


class Source(Protocol):
    """Supplies the tensors that `write_checkpoint` writes."""

    def dense(self, name: str, shape: Shape) -> Tensor: ...

    def packed(self, name: str, shape: Shape, form: Format, group_size: int) -> dict[str, Tensor]: ...


def write_checkpoint(
    folder: Path, config: Mapping[str, Any], source: Source, quant: str | None, packs_mtp: bool = False
) -> None:
    """Write every tensor that `config` implies, with the trunk's projections in the format `quant`.

    As in published checkpoints, quantized experts are stored one by one, and bf16 ones as their family has them.
    """
    written = deepcopy(dict(config))
    for section in (written, written.get("text_config", {})):
        for key in CONFIG_KEYS:
            section.pop(key, None)
    geometry = parse_geometry(written)
    names = NameTable(geometry)
    shapes = tower_shapes(written) if written.get("vision_config") else {}
    packed_shapes: dict[str, Shape] = {}
    for entry in names.entries.values():
        is_quantized = quant and entry.is_projection and (packs_mtp or entry.key in names.trunk)
        is_unstacked = entry.is_experts and not geometry.family.stacks_experts
        if not (is_quantized or is_unstacked):
            shapes |= entry.tensors()
            continue
        for module, shape in _separate_modules(entry).items():
            shapes[f"{module}.weight"] = shape
            if is_quantized and leaf(module) not in KEPT_DENSE:
                packed_shapes[f"{module}.weight"] = shape
    group_size = _largest_group_size(packed_shapes.values())
    if quant:
        unquantized_parts = ["visual", "lm_head"] if packs_mtp else ["visual", "mtp", "lm_head"]
        written["quantization_config"] = FORMATS[quant].config(group_size, [*KEPT_DENSE, *unquantized_parts])
    form = find_format(written)

    def make_tensors(name: str) -> dict[str, Tensor]:
        if form is None or name not in packed_shapes:
            return {name: source.dense(name, shapes[name])}
        module = name.removesuffix(".weight")
        parts = source.packed(name, shapes[name], form, group_size)
        return {f"{module}.{part}": tensor for part, tensor in parts.items()}

    num_threads = torch.get_num_threads()
    with ThreadPoolExecutor(num_threads) as pool:
        batches = batched(shapes, 2 * num_threads)  # so that only a few tensors wait in memory
        write_shards(folder, (piece for batch in batches for piece in pool.map(make_tensors, batch)))
    (folder / "config.json").write_text(json.dumps(written, indent=2) + "\n")


def _separate_modules(entry: Entry) -> Mapping[str, Shape]:
    """A projection's modules, with a stack of experts taken apart."""
    if not entry.is_experts:
        return entry.parts
    return {module: shape for expert in entry.single_experts() for module, shape in expert.items()}


def _largest_group_size(shapes: Collection[Shape]) -> int:
    for group_size in GROUP_SIZES:
        if all(num_outputs % 8 == 0 and num_inputs % group_size == 0 for num_outputs, num_inputs in shapes):
            return group_size
    raise UserError("To be quantized, projections need a multiple of 32 inputs and of 8 outputs.")
