"""Writes checkpoints, and makes up random ones of a given geometry."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from rl.chat import write_byte_tokenizer
from rl.errors import UserError
from rl.files import new_folder
from rl.model.checkpoint import INDEX
from rl.model.geometry import layer_types, parse_geometry, read_geometry, read_json
from rl.model.quantization import FORMATS, Quantized
from rl.seeds import derive_seed
from rl.sync.names import NameTable, Shape, leaf

SHARD_BYTES = 1 << 30
GROUP_SIZES = (128, 64, 32)
KEPT_DENSE = ("in_proj_a", "in_proj_b")  # too narrow for other servers' int4 kernels, so published models skip them
TOKENIZER_FILES = ("tokenizer*", "vocab.json", "merges.txt", "special_tokens_map.json", "chat_template.jinja")


def synthesize(source: Path, destination: Path, quant: str | None, num_layers: int | None, seed: int = 0) -> None:
    """A random checkpoint with the geometry of `source/config.json`."""
    geometry, config = read_geometry(source), read_json(source / "config.json")
    if num_layers is not None:
        if num_layers < geometry.attention_interval:
            raise UserError(f"--layers must be at least {geometry.attention_interval}, to include an attention layer.")
        text = config.get("text_config", config)
        text["num_hidden_layers"] = num_layers
        if "layer_types" in text:
            text["layer_types"] = layer_types(num_layers, geometry.attention_interval)
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UserError(f"{destination} already exists and is not an empty folder. Choose another destination.")

    with new_folder(destination) as folder:
        if any((source / name).exists() for name in ("tokenizer.json", "vocab.json")):
            for path in (path for pattern in TOKENIZER_FILES for path in source.glob(pattern)):
                shutil.copyfile(path, folder / path.name)
        else:
            write_byte_tokenizer(folder, geometry.vocab_size)
        zero_centred = geometry.family.hybrid
        write_checkpoint(folder, config, lambda name, shape: random_tensor(name, shape, zero_centred, seed), quant)


def random_tensor(name: str, shape: Shape, zero_centred: bool, seed: int) -> Tensor:
    """No tensor has the default value that would hide a wrong convention."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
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
    # Blocks that add as much as the stream already holds make a random model chaotic, which no trained one is.
    gain = 0.05 if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")) else 1
    return noise.mul_(gain * noise[0].numel() ** -0.5).bfloat16()


def write_checkpoint(
    folder: Path, config: Mapping[str, Any], make: Callable[[str, Shape], Tensor], quant: str | None
) -> None:
    """Write every tensor that `config` implies, as `make` gives it, with the trunk's projections in format `quant`."""
    written = deepcopy(dict(config))
    for section in (written, written.get("text_config", {})):
        section.pop("quantization_config", None)
    names = NameTable(parse_geometry(written))
    packed = {
        module: shape for module, shape in names.projections().items() if quant and leaf(module) not in KEPT_DENSE
    }
    group_size = next((size for size in GROUP_SIZES if all(k % size == 0 == n % 8 for n, k in packed.values())), 0)
    if quant:
        if not group_size:
            raise UserError("To be quantized, projections need a multiple of 32 inputs and of 8 outputs.")
        written["quantization_config"] = FORMATS[quant].config(group_size, [*KEPT_DENSE, "visual", "mtp"])

    def stored(name: str, shape: Shape) -> dict[str, Tensor]:
        if not quant or (module := name.removesuffix(".weight")) not in packed:
            return {name: make(name, shape)}
        parts = FORMATS[quant].pack(Quantized.nearest(make(name, shape), group_size))
        return {f"{module}.{part}": tensor for part, tensor in parts.items()}

    shapes = dict(_vision_shapes(written))
    for entry in (names.trunk | names.mtp).values():
        shapes |= {name + ".weight" * entry.is_projection: shape for name, shape in entry.parts.items()}
    shards, weight_map, total_size = _shards(shapes), dict[str, str](), 0
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for number, shard in enumerate(shards, 1):
            tensors = {name: t for part in pool.map(stored, shard, shard.values()) for name, t in part.items()}
            file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
            save_file(tensors, folder / file, {"format": "pt"})
            weight_map |= dict.fromkeys(tensors, file)
            total_size += sum(tensor.nbytes for tensor in tensors.values())
    if len(shards) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(written, indent=2) + "\n")


def _shards(shapes: Mapping[str, Shape]) -> list[dict[str, Shape]]:
    shards: list[dict[str, Shape]] = [{}]
    size = 0
    for name, shape in shapes.items():
        if size >= SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = shape
        size += 2 * torch.Size(shape).numel()
    return shards


def _vision_shapes(config: Mapping[str, Any]) -> Iterator[tuple[str, Shape]]:
    if "vision_config" in config:
        from transformers import Qwen3_5Config, Qwen3_5VisionModel

        with torch.device("meta"):
            tower = Qwen3_5VisionModel(Qwen3_5Config(vision_config=dict(config["vision_config"])).vision_config)
        for name, tensor in tower.state_dict().items():
            yield f"model.visual.{name}", tuple(tensor.shape)
