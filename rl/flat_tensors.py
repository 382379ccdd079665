"""Named tensors in one buffer, the form in which they cross processes. Renaming them copies nothing."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
import xxhash
from torch import Tensor

PIECE_BYTES = 8 << 20
MAX_THREADS = 8
BUCKET_BYTES = 256 << 20


@dataclass(frozen=True)
class FlatTensors:
    shapes: Mapping[str, tuple[int, ...]]  # in the buffer's order
    dtype: torch.dtype
    data: np.ndarray  # bytes

    @classmethod
    @torch.no_grad()
    def of(cls, tensors: Mapping[str, Tensor], dtype: torch.dtype, pinned: bool = False) -> "FlatTensors":
        """Pinned memory leaves a GPU several times faster, but torch never gives it back."""
        flat = torch.cat([tensor.flatten() for tensor in tensors.values()]).to(dtype)
        if pinned and flat.is_cuda:
            flat = torch.empty_like(flat, device="cpu", pin_memory=True).copy_(flat)
        return cls({name: tuple(t.shape) for name, t in tensors.items()}, dtype, flat.cpu().view(torch.uint8).numpy())

    @staticmethod
    def joined(bundles: Sequence["FlatTensors"]) -> "FlatTensors":
        shapes = {name: shape for bundle in bundles for name, shape in bundle.shapes.items()}
        return FlatTensors(shapes, bundles[0].dtype, np.concatenate([bundle.data for bundle in bundles]))

    def tensors(self, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        flat = torch.tensor(self.data, device=device).view(self.dtype)
        pieces = flat.split([math.prod(shape) for shape in self.shapes.values()])
        return {name: piece.view(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)}

    def renamed(self, rename: Callable[[str], str]) -> "FlatTensors":
        shapes = {rename(name): shape for name, shape in self.shapes.items()}
        assert len(shapes) == len(self.shapes), "two tensors were given one name"
        return replace(self, shapes=shapes)

    def checksum(self) -> str:
        digests = _by_piece(lambda piece: xxhash.xxh3_128_digest(self.data[piece].data), len(self.data))
        return xxhash.xxh3_128_hexdigest(b"".join(["\n".join(self.shapes).encode(), *digests]))

    def copy_to(self, buffer: np.ndarray) -> None:
        assert buffer.shape == self.data.shape
        _by_piece(lambda piece: np.copyto(buffer[piece], self.data[piece]), len(buffer))


@dataclass(frozen=True)
class AdapterUpdate:
    """One version of the whole adapter, in bf16 and by serving name."""

    version: int
    buckets: Sequence[FlatTensors]
    checksums: Sequence[str]

    @classmethod
    def of(cls, version: int, *buckets: FlatTensors) -> "AdapterUpdate":
        return cls(version, buckets, [bucket.checksum() for bucket in buckets])

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for bucket in self.buckets for name, shape in bucket.shapes.items()}


def in_buckets(shapes: Mapping[str, tuple[int, ...]], value_bytes: int, limit: int = BUCKET_BYTES) -> list[list[str]]:
    """The names in order, in runs of at most `limit` bytes. A larger tensor is alone in its bucket."""
    buckets = list[list[str]]()
    size = math.inf
    for name, shape in shapes.items():
        if (size := size + math.prod(shape) * value_bytes) > limit:
            buckets.append([])
            size = math.prod(shape) * value_bytes
        buckets[-1].append(name)
    return buckets


def _by_piece[T](work: Callable[[slice], T], num_bytes: int) -> list[T]:
    """One core reads memory at a fraction of the speed that several do."""
    with ThreadPoolExecutor(MAX_THREADS) as pool:
        return list(pool.map(work, (slice(first, first + PIECE_BYTES) for first in range(0, num_bytes, PIECE_BYTES))))
