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
    """Tensors of one type, laid end to end in a NumPy buffer."""

    shapes: Mapping[str, tuple[int, ...]]  # in the buffer's order
    dtype: torch.dtype
    data: np.ndarray  # bytes

    @classmethod
    @torch.no_grad()
    def of(cls, tensors: Mapping[str, Tensor], dtype: torch.dtype, pinned: bool = False) -> "FlatTensors":
        """Copy tensors into one buffer. A GPU fills pinned memory several times faster, but torch never frees it."""
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        flat = torch.cat([tensor.flatten() for tensor in tensors.values()]).to(dtype)
        if pinned and flat.is_cuda:
            flat = torch.empty_like(flat, device="cpu", pin_memory=True).copy_(flat)
        return cls(shapes, dtype, flat.cpu().view(torch.uint8).numpy())

    @staticmethod
    def joined(buckets: Sequence["FlatTensors"]) -> "FlatTensors":
        """Concatenate several buffers into one."""
        shapes = {name: shape for bucket in buckets for name, shape in bucket.shapes.items()}
        data = np.concatenate([bucket.data for bucket in buckets])
        return FlatTensors(shapes, buckets[0].dtype, data)

    def tensors(self, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        """Copy the buffer to a device, and view each tensor in the copy."""
        flat = torch.tensor(self.data, device=device).view(self.dtype)
        return split_flat(flat, self.shapes)

    def renamed(self, rename: Callable[[str], str]) -> "FlatTensors":
        shapes = {rename(name): shape for name, shape in self.shapes.items()}
        assert len(shapes) == len(self.shapes), "two tensors were given one name"
        return replace(self, shapes=shapes)

    def checksum(self) -> str:
        """Hash the names and the bytes."""
        names = "\n".join(self.shapes).encode()
        digests = _map_pieces(lambda piece: xxhash.xxh3_128_digest(self.data[piece].data), len(self.data))
        return xxhash.xxh3_128_hexdigest(names + b"".join(digests))

    def copy_to(self, buffer: np.ndarray) -> None:
        assert buffer.shape == self.data.shape
        _map_pieces(lambda piece: np.copyto(buffer[piece], self.data[piece]), len(buffer))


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


def split_flat(flat: Tensor, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """View a one-dimensional tensor as consecutive tensors of these names and shapes."""
    pieces = flat.split([math.prod(shape) for shape in shapes.values()])
    return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}


def in_buckets(shapes: Mapping[str, tuple[int, ...]], value_bytes: int, limit: int = BUCKET_BYTES) -> list[list[str]]:
    """Split the names, in order, into buckets of at most `limit` bytes. A larger tensor is alone in its bucket."""
    buckets: list[list[str]] = []
    bucket_bytes = 0
    for name, shape in shapes.items():
        tensor_bytes = math.prod(shape) * value_bytes
        if not buckets or bucket_bytes + tensor_bytes > limit:
            buckets.append([])
            bucket_bytes = 0
        buckets[-1].append(name)
        bucket_bytes += tensor_bytes
    return buckets


def _map_pieces[T](work: Callable[[slice], T], num_bytes: int) -> list[T]:
    """Call `work` on each piece of a buffer, in threads: several cores read memory much faster than one."""
    pieces = [slice(start, start + PIECE_BYTES) for start in range(0, num_bytes, PIECE_BYTES)]
    with ThreadPoolExecutor(MAX_THREADS) as pool:
        return list(pool.map(work, pieces))
