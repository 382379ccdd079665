"""The int4 formats of checkpoints. A new one is a subclass and a row of `FORMATS`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from rl.errors import UserError
from rl.kernels import reference
from rl.sync.names import Shape


@dataclass(frozen=True)
class Quantized:
    """A weight in no particular format."""

    codes: Tensor  # [outputs, inputs] uint8, 0 to 15
    scales: Tensor  # [outputs, groups]
    zeros: Tensor  # [outputs, groups] uint8

    @classmethod
    def nearest(cls, weight: Tensor, group_size: int) -> "Quantized":
        """Round to nearest, without calibration."""
        groups = weight.float().unflatten(1, (-1, group_size))
        low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        scales = ((high - low) / 15).clamp(min=1e-6).half()
        zeros = (-low / scales).round().clamp(0, 15)
        codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
        return cls(codes.flatten(1).to(torch.uint8), scales, zeros.to(torch.uint8))

    @property
    def group_size(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    def expand(self) -> Tensor:
        return reference.dequantize(self.codes, self.scales, self.zeros, self.group_size)


class Format(ABC):
    """Reads and writes one module's tensors, which are keyed by their last name."""

    codes: ClassVar[str]  # a module is quantized if and only if it has this tensor

    @abstractmethod
    def check(self, config: Mapping[str, Any]) -> None:
        """Refuse the variants of `quantization_config` that would be misread."""

    @abstractmethod
    def config(self, group_size: int, dense_modules: list[str]) -> dict[str, Any]: ...

    @abstractmethod
    def shapes(self, weight: Shape, stored: Mapping[str, Shape]) -> dict[str, Shape]:
        """The tensors that a weight of this shape needs. `stored` settles what is free, such as the group size."""

    @abstractmethod
    def unpack(self, tensors: Mapping[str, Tensor]) -> Quantized: ...

    @abstractmethod
    def pack(self, weight: Quantized) -> dict[str, Tensor]: ...


def _unpack_nibbles(words: Tensor) -> Tensor:
    """[..., n] int32 as [..., 8 n] uint8, lowest nibble first."""
    octets = words.contiguous().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def _pack_nibbles(nibbles: Tensor) -> Tensor:
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous().view(torch.int32)


def _num_groups(num_inputs: int, stored: int) -> int:
    """The stored number of groups if it is a possible one. Otherwise 1, which makes the shape check fail."""
    return stored if stored and num_inputs % stored == 0 else 1


class AutoAwq(Format):
    """Transposed, with eight outputs to a word: the even ones in the low half, the odd ones in the high half."""

    codes = "qweight"

    def check(self, config: Mapping[str, Any]) -> None:
        found = config.get("bits", 4), str(config.get("version", "gemm")).lower(), config.get("zero_point", True)
        if found != (4, "gemm", True):
            raise UserError(f"AWQ is supported with 4 bits, version gemm and zero points, not {found}.")

    def config(self, group_size: int, dense_modules: list[str]) -> dict[str, Any]:
        fixed = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True}
        return fixed | {"group_size": group_size, "modules_to_not_convert": dense_modules}

    def shapes(self, weight: Shape, stored: Mapping[str, Shape]) -> dict[str, Shape]:
        outputs, inputs = weight
        groups = _num_groups(inputs, stored.get("scales", (1,))[0])
        return {"qweight": (inputs, outputs // 8), "scales": (groups, outputs), "qzeros": (groups, outputs // 8)}

    def unpack(self, tensors: Mapping[str, Tensor]) -> Quantized:
        codes, zeros = (
            _unpack_nibbles(tensors[name]).unflatten(1, (-1, 2, 4)).mT.flatten(1).T for name in ("qweight", "qzeros")
        )
        return Quantized(codes.contiguous(), tensors["scales"].T.contiguous(), zeros.contiguous())

    def pack(self, weight: Quantized) -> dict[str, Tensor]:
        codes, zeros = (_pack_nibbles(t.T.unflatten(1, (-1, 4, 2)).mT.flatten(1)) for t in (weight.codes, weight.zeros))
        return {"qweight": codes, "scales": weight.scales.T.contiguous(), "qzeros": zeros}


FORMATS: dict[str, Format] = {"awq": AutoAwq()}


def find_format(config: Mapping[str, Any]) -> Format | None:
    """The format that a `config.json` declares."""
    declared = config.get("quantization_config") or config.get("text_config", {}).get("quantization_config")
    if not declared:
        return None
    method = declared.get("quant_method")
    if method not in FORMATS:
        raise UserError(f"The quantization method {method!r} is not supported; these are: {', '.join(FORMATS)}.")
    FORMATS[method].check(declared)
    return FORMATS[method]
