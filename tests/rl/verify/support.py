"""Checkpoints to verify, and ways to spoil them."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import load_file

from lockstep.launch.commands.verify import run_verification
from lockstep.rl.config import Config
from lockstep.rl.formats.quantization import Quantized
from lockstep.rl.formats.synth import write_checkpoint
from lockstep.rl.formats.tokenizer_files import copy_tokenizer
from tests.models import edited_copy

FORMATS = ["awq", "compressed-tensors", "gptq"]
EIGHTS = 0x88888888 - 2**32  # as an int32


def verify(folder, device="cpu", adapter=None, **settings):
    device_type = torch.device(device).type
    return run_verification(Config(model=str(folder), adapter=adapter and str(adapter), device=device_type, **settings))


def first_departure(verdict):
    block = next(gap.block for gap in verdict.measurements.block_gaps if gap.departs)
    assert verdict.problems[0].startswith(f"{block} is the first block that departs")
    assert str(verdict).endswith("failed")
    return block


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


@dataclass
class Rounded:
    """A checkpoint's tensors, quantized. The zeros of int4 are stored too large by `shift`."""

    tensors: dict
    shift: int

    def dense(self, name, shape):
        return self.tensors[name]

    def packed(self, name, shape, form, group_size):
        if not self.shift:
            return form.quantize(self.tensors[name], group_size)
        nearest = Quantized.nearest(self.tensors[name], group_size)
        zeros = (nearest.zeros + self.shift).clamp(max=15)
        return form.pack(Quantized(nearest.codes, nearest.scales, zeros))


def rounded_copy(source, destination, quant, shift=0):
    destination.mkdir()
    copy_tokenizer(source, destination)
    tensors = load_file(source / "model.safetensors")
    write_checkpoint(destination, read_config(source), Rounded(tensors, shift), quant)
    return destination


def symmetric_gptq_copy(source, destination):
    """As in Qwen's own GPTQ files: `sym`, with a stored 8 where the format would have a 7."""

    def store_eights(tensors):
        for name, tensor in tensors.items():
            if name.endswith(".qzeros"):
                tensor.fill_(EIGHTS)

    settings = read_config(source)["quantization_config"] | {"sym": True}
    return edited_copy(source, destination, store_eights, quantization_config=settings)
