"""What lets a random checkpoint see: the tower's tensors, the processor's config and the image tokens."""

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from lockstep.rl.chat.byte_tokenizer import BYTE_VOCAB_SIZE, write_byte_tokenizer
from lockstep.rl.errors import UserError
from lockstep.rl.model.names import Shape
from lockstep.rl.vision.sight import PROCESSOR_FILES

TOWER_PREFIX = "model.visual."
VISION_TOKENS = {  # by the config's key for their ids
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is sequence and message.content is not string %}{% for part in message.content %}"
    "{% if 'text' in part %}{{ part.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% else %}{{ message.content }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MIN_IMAGE_TOKENS = 4
MAX_IMAGE_TOKENS = 16384


def write_seeing_tokenizer(folder: Path, vocab_size: int) -> dict[str, int]:
    """Write the byte tokenizer with the tokens and the template for images, and return their ids for the config."""
    least = BYTE_VOCAB_SIZE + len(VISION_TOKENS)
    if vocab_size < least:
        raise UserError(f"Without a tokenizer of its own, a model that sees needs a vocab_size of at least {least}.")
    write_byte_tokenizer(folder, vocab_size, TEMPLATE)
    path = str(folder / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.add_special_tokens(list(VISION_TOKENS.values()))
    tokenizer.save(path)
    return {key: tokenizer.token_to_id(token) for key, token in VISION_TOKENS.items()}


def write_processor(source: Path, folder: Path, config: Mapping[str, Any]) -> None:
    """Copy the image processor's settings from `source`, or else write some that fit the tower."""
    found = [name for name in PROCESSOR_FILES if (source / name).is_file()]
    for name in found:
        shutil.copyfile(source / name, folder / name)
    if found:
        return
    tower = _tower_config(config)
    token_pixels = (tower.patch_size * tower.spatial_merge_size) ** 2
    settings = {
        "size": {"longest_edge": MAX_IMAGE_TOKENS * token_pixels, "shortest_edge": MIN_IMAGE_TOKENS * token_pixels},
        "patch_size": tower.patch_size,
        "temporal_patch_size": tower.temporal_patch_size,
        "merge_size": tower.spatial_merge_size,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "processor_class": "Qwen3VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessorFast",
    }
    (folder / PROCESSOR_FILES[0]).write_text(json.dumps(settings, indent=2) + "\n")


def tower_shapes(config: Mapping[str, Any]) -> dict[str, Shape]:
    from transformers import Qwen3_5VisionModel

    with torch.device("meta"):
        tower = Qwen3_5VisionModel(_tower_config(config))
    return {TOWER_PREFIX + name: tuple(tensor.shape) for name, tensor in tower.state_dict().items()}


def tower_tensor(name: str, noise: Tensor) -> Tensor:
    """Make one of the tower's tensors from standard normal noise. Its outputs are as large as the token embeddings."""
    if noise.dim() == 1:
        values = noise / 10 + (".norm" in name and name.endswith(".weight"))
    elif "pos_embed" in name:
        values = noise / 4
    else:
        values = noise * math.prod(noise.shape[1:]) ** -0.5
    if ".merger.linear_fc2." in name:
        values *= len(noise) ** -0.5
    elif ".attn.proj." in name or ".mlp.linear_fc2." in name:  # or the blocks would drown the pixels
        values /= 4
    return values.bfloat16()


def _tower_config(config: Mapping[str, Any]) -> Any:
    from transformers import Qwen3_5VisionConfig

    return Qwen3_5VisionConfig(**{key: value for key, value in config["vision_config"].items() if key != "model_type"})
