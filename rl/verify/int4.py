"""Unpacks int4 weights as the serving engines do. It shares no code with `rl.formats.quantization`, which it checks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from torch import Tensor

type Parts = Mapping[str, Tensor]  # one module's tensors, by their last name
type Settings = Mapping[str, Any]  # the checkpoint's quantization_config


@dataclass(frozen=True)
class Unpacked:
    levels: Tensor  # [outputs, inputs] integers: each code less its zero
    scales: Tensor  # [outputs, inputs] fp32


def unpack(parts: Parts, settings: Settings) -> Unpacked:
    """One module's weight, which is `levels * scales`."""
    return UNPACKERS[settings["quant_method"].lower()](parts, settings)


def _unpack_awq(parts: Parts, settings: Settings) -> Unpacked:
    codes, zeros = AutoAWQConverter.unpack_awq(parts["qweight"], parts["qzeros"], bits=4)
    codes, zeros = AutoAWQConverter.reverse_awq_order(codes, zeros, bits=4)
    assert zeros is not None
    return _by_group(codes.T & 15, zeros.T & 15, parts["scales"].T)


def _unpack_compressed_tensors(parts: Parts, settings: Settings) -> Unpacked:
    words = parts["weight_packed"]
    scales = parts["weight_scale"]
    codes = unpack_from_int32(words, 4, torch.Size([len(words), 8 * words.shape[1]]))
    symmetric = all(group["weights"].get("symmetric", True) for group in settings["config_groups"].values())
    if symmetric or "weight_zero_point" not in parts:
        zeros = codes.new_zeros(scales.shape)
    else:
        zeros = unpack_from_int32(parts["weight_zero_point"], 4, scales.shape, packed_dim=0)
    return _by_group(codes, zeros, scales)


def _unpack_gptq(parts: Parts, settings: Settings) -> Unpacked:
    """Unpack GPTQ by the format's definition, since no installed library but SGLang reads it."""
    codes = _nibbles(parts["qweight"].T)
    words = parts["qzeros"]
    if str(settings.get("checkpoint_format") or settings.get("format")).lower() == "gptq_v2":
        zeros = _nibbles(words)
    elif "gptqmodel" in str(settings.get("meta")).lower():
        zeros = _nibbles(words + 0x11111111)  # GPTQModel subtracts from whole words
    else:
        zeros = (_nibbles(words) + 1) % 16
    symmetric = settings.get("sym")
    if symmetric is None:
        symmetric = zeros.min() == zeros.max()
    if symmetric:
        zeros = torch.full_like(zeros, 8)
    return _by_group(codes, zeros.T, parts["scales"].T)


def _nibbles(words: Tensor) -> Tensor:
    """The eight 4-bit values of each word in a row, lowest first."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return ((words[:, :, None] >> shifts) & 15).flatten(1).to(torch.int8)


def _by_group(codes: Tensor, zeros: Tensor, scales: Tensor) -> Unpacked:
    """Combine [outputs, inputs] codes with a zero and a scale for each group of consecutive inputs."""
    group_size = codes.shape[1] // scales.shape[1]
    return Unpacked(
        levels=codes - zeros.repeat_interleave(group_size, dim=1),
        scales=scales.float().repeat_interleave(group_size, dim=1),
    )


UNPACKERS: dict[str, Callable[[Parts, Settings], Unpacked]] = {
    "awq": _unpack_awq,
    "compressed-tensors": _unpack_compressed_tensors,
    "gptq": _unpack_gptq,
}
