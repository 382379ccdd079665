"""A checkpoint's tensors as the safetensors library reads them, by their names inside transformers' text model."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lockstep.rl.verify import fp8
from lockstep.rl.verify.int4 import Settings, unpack

PREFIX = re.compile(r"^model\.(language_model\.)*")
EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.\d+")
CODES = {"qweight", "weight_packed"}
MIN_WEIGHTS_FOR_A_MEAN = 8192


@dataclass(frozen=True)
class _Sums:
    """Sums over the weights of one int4 module."""

    weights: float
    scales: float  # the size of each weight's scale
    count: int


class StoredTensors:
    """Reads a checkpoint's tensors. It uses `pread`, because a host with little memory refuses to map a large file."""

    def __init__(self, folder: Path) -> None:
        self.quantization = _quantization_settings(folder)
        self.modules: dict[str, dict[str, tuple[Any, str]]] = defaultdict(dict)  # each part's file and stored name
        self.sums: dict[str, _Sums] = {}
        self.transposed_scales: list[str] = []  # of the FP8 weights that were read
        for path in _weight_files(folder):
            file = safe_open(path, framework="pt", backend="pread")
            for stored_name in file.offset_keys():
                module, _, part = PREFIX.sub("", stored_name).rpartition(".")
                self.modules[module][part] = (file, stored_name)

    def __contains__(self, name: str) -> bool:
        module, _, part = name.rpartition(".")
        return part in self.modules.get(module, {}) or (part == "weight" and self._is_packed(module))

    def read(self, name: str, device: torch.device) -> Tensor:
        """A tensor in its stored type, or a quantized weight in fp32. A quantized stack of experts is in bf16."""
        module, _, part = name.rpartition(".")
        if part != "weight" or not self._is_packed(module):
            for scales_part in (part + suffix for suffix in fp8.SCALE_SUFFIXES):
                if scales_part in self.modules[module]:
                    return self._read_fp8(module, part, scales_part, device)
            return self._read_part(module, part).to(device)
        parts = {part: self._read_part(module, part).to(device) for part in self.modules[module]}
        unpacked = unpack(parts, self.quantization)
        weight = unpacked.levels * unpacked.scales
        self.sums[module] = _Sums(weight.sum().item(), unpacked.scales.abs().sum().item(), weight.numel())
        return weight

    def int4_means(self) -> dict[str, float]:
        """The mean weight of each int4 module that was read, in steps of its grid.

        A layer's routed experts are taken together, so that one which training left empty does not count.
        """
        pooled = defaultdict(list)
        for module, sums in self.sums.items():
            pooled[EXPERT_NUMBER.sub("", module)].append(sums)
        means = {}
        for module, members in pooled.items():
            scales = sum(member.scales for member in members)
            if scales > 0 and sum(member.count for member in members) >= MIN_WEIGHTS_FOR_A_MEAN:
                means[module] = sum(member.weights for member in members) / scales
        return means

    def _read_fp8(self, module: str, part: str, scales_part: str, device: torch.device) -> Tensor:
        codes = self._read_part(module, part).to(device)
        scales = self._read_part(module, scales_part).to(device)
        if codes.dim() == 2:
            if fp8.looks_transposed(codes, scales):
                self.transposed_scales.append(f"{module}.{scales_part}")
            return fp8.dequantize(codes, scales, self.quantization)

        stack = torch.empty_like(codes, dtype=torch.bfloat16)
        for weight, expert_codes, expert_scales in zip(stack, codes, scales, strict=True):
            # The gate and the up projection have blocks of their own, unless they have one scale between them.
            num_modules = 2 if part == "gate_up_proj" and expert_scales.numel() > 1 else 1
            pieces = (torch.atleast_1d(tensor).chunk(num_modules) for tensor in (weight, expert_codes, expert_scales))
            for rows, row_codes, row_scales in zip(*pieces, strict=True):
                rows.copy_(fp8.dequantize(row_codes, row_scales, self.quantization))
        return stack

    def _is_packed(self, module: str) -> bool:
        return not CODES.isdisjoint(self.modules.get(module, {}))

    def _read_part(self, module: str, part: str) -> Tensor:
        file, stored_name = self.modules[module][part]
        return file.get_tensor(stored_name)


def _quantization_settings(folder: Path) -> Settings:
    """Read the settings in config.json, completed by the file in which GPTQ's quantizers keep theirs."""
    config = json.loads((folder / "config.json").read_bytes())
    side_file = folder / "quantize_config.json"
    settings = json.loads(side_file.read_bytes()) if side_file.exists() else {}
    for key in ("compression_config", "quantization_config"):
        for section in (config.get("text_config") or {}, config):
            settings |= {name: value for name, value in (section.get(key) or {}).items() if value is not None}
    return settings


def _weight_files(folder: Path) -> list[Path]:
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    return sorted(folder.glob("model*.safetensors"))
