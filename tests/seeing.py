"""Random images, and prompts with them, for the tests of the engines."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from transformers import AutoImageProcessor

from lockstep.rl.config import PolicyConfig
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.task.model import PolicyModel
from lockstep.rl.vision.records import PromptImage, digest_pixels, without_images
from lockstep.rl.vision.sight import Sight
from tests.fakes import LocalEncoder
from tests.models import random_tokens
from tests.policies import request_for

TOKEN_SIDE = 32
START, END, PAD = 259, 260, 261


def random_pixels(height, width, seed=0):
    return np.random.default_rng([seed, height, width]).integers(0, 256, (height, width, 3), np.uint8)


def placed(sight, pixels):
    return sight.place(digest_pixels(pixels), *pixels.shape[:2], lambda: pixels)


def image_of(rows, columns, seed=0):
    """An image that the tiny models need not resize."""
    pixels = random_pixels(TOKEN_SIDE * rows, TOKEN_SIDE * columns, seed)
    return PromptImage(digest_pixels(pixels), rows, columns, lambda: pixels)


def prompt_of(*parts):
    """Join images, tokens, and numbers that stand for so many random tokens. Return the tokens and the images."""
    tokens = []
    for part in parts:
        if isinstance(part, PromptImage):
            tokens += [START, *part.tokens, END]
        else:
            tokens += random_tokens(part) if isinstance(part, int) else part
    return tokens, tuple(part for part in parts if isinstance(part, PromptImage))


def request_of(*parts, seed=0, **params):
    tokens, images = prompt_of(*parts)
    return replace(request_for(tokens, seed, **params), images=images)


def encoder_for(spec, device, teacher=None):
    return LocalEncoder(PolicyModel(Checkpoint(spec.folder), spec.adapter, {}, teacher), device)


@cache
def sight_of(folder, max_pixels=PolicyConfig.max_image_pixels):
    return Sight.open(folder, max_pixels)


def transformers_inputs(folder, datum):
    """The arguments of `Qwen3_5ForConditionalGeneration`, by its own processor. The datum lists its images in order."""
    tokens = datum.all_tokens
    processor = AutoImageProcessor.from_pretrained(folder)
    input_ids = torch.tensor([without_images(tokens.tolist(), PAD)])
    processed = processor([image.pixels() for image in datum.images], return_tensors="pt")
    return {"input_ids": input_ids, "mm_token_type_ids": (input_ids == PAD).int(), **processed}
