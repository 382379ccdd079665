"""Reads and writes the safetensors files of a checkpoint, a piece at a time.

Reading goes by the files' headers and not through the safetensors library, which maps whole files, parses a header on
every open, and cannot say which tensor a short file cuts off. An int4 mixture of experts has 90,000 tensors.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.model.geometry import read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
MTP_FILES = "*mtp*.safetensors"  # quantizers add the MTP head afterwards, and do not always list it
SHARD_BYTES = 1 << 30
LENGTH_BYTES = 8  # a file begins with the length of its header
MAX_HEADER_BYTES = 100 << 20
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "BOOL": torch.bool,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """Where a tensor lies in a safetensors file."""

    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0
    num_bytes: int = 0


def listed_files(folder: Path) -> dict[str, str]:
    """The files that the index names, each with one of its tensors."""
    listed = read_json(folder / INDEX).get("weight_map")
    if not isinstance(listed, dict):
        raise UserError(f"{folder / INDEX} has no weight_map.")
    return {file_name: name for name, file_name in reversed(listed.items())}


def read_headers(folder: Path) -> dict[str, StoredTensor]:
    """List the tensors of the checkpoint in a folder, by their names in the files."""
    files = _weight_files(folder)
    if not files:
        raise UserError(f"{folder} has no model*.safetensors. To try a config without weights, use `lockstep synth`.")
    headers: dict[str, StoredTensor] = {}
    for path in files:
        for stored in read_header(path):
            if stored.name in headers:
                raise UserError(f"{stored.name} is in both {headers[stored.name].file} and {path}.")
            headers[stored.name] = stored
    for path in sorted(set(folder.glob(MTP_FILES)) - set(files)):
        unlisted = {stored.name: stored for stored in read_header(path) if stored.name.startswith("mtp.")}
        headers = unlisted | headers
    return headers


def _weight_files(folder: Path) -> list[Path]:
    """Find a checkpoint's files. As in transformers, a single file goes before an index."""
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        return sorted(folder.glob("model*.safetensors"))
    listed = listed_files(folder)
    for file_name, name in listed.items():
        if not (folder / file_name).exists():
            raise UserError(f"{folder / file_name} is missing; {INDEX} expects {name} in it. Download it again.")
    return sorted(folder / file_name for file_name in listed)


def read_header(path: Path) -> list[StoredTensor]:
    """List the tensors in one file, and check that it holds all their bytes."""
    try:
        file_bytes = path.stat().st_size
        tensors = _parse_header(path)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            f"{path} has no whole safetensors header; it may be a Git LFS pointer. Download it again."
        ) from None
    for stored in sorted(tensors, key=lambda stored: stored.offset):
        if stored.offset + stored.num_bytes > file_bytes:
            raise UserError(f"{path} is cut short, from {stored.name} on. Download it again.")
        if stored.dtype in DTYPES and stored.num_bytes != math.prod(stored.shape) * DTYPES[stored.dtype].itemsize:
            raise UserError(f"{path} is damaged: the bytes of {stored.name} do not match its shape. Download it again.")
    return tensors


def _parse_header(path: Path) -> list[StoredTensor]:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(LENGTH_BYTES), "little")
        header = json.loads(file.read(min(header_bytes, MAX_HEADER_BYTES)))
    header.pop("__metadata__", None)
    data_start = LENGTH_BYTES + header_bytes
    tensors = []
    for name, fields in header.items():
        start, end = fields["data_offsets"]
        shape = tuple(fields["shape"])
        tensors.append(StoredTensor(path, name, fields["dtype"], shape, data_start + start, num_bytes=end - start))
    return tensors


def read_stacked(tensors: Sequence[StoredTensor], device: torch.device | str = "cpu") -> Tensor:
    """Read tensors of one shape and type, stacked along a new first axis."""
    first = tensors[0]
    if first.dtype not in DTYPES:
        raise UserError(f"{first.file}: {first.name} is {first.dtype}, which Lockstep does not read.")
    buffer = torch.empty(len(tensors), first.num_bytes, dtype=torch.uint8, device="cpu")
    for path, group in groupby(zip(tensors, buffer.numpy(), strict=True), key=lambda pair: pair[0].file):
        with path.open("rb") as file:
            for stored, target in group:
                file.seek(stored.offset)
                if file.readinto(target) != first.num_bytes:
                    raise UserError(f"{path} changed while it was being read: {stored.name} is cut short.")
    return buffer.to(device).view(DTYPES[first.dtype]).view(len(tensors), *first.shape)


def read(stored: StoredTensor, device: torch.device | str = "cpu") -> Tensor:
    return read_stacked([stored], device)[0]


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Writes a safetensors file. A full disk is an `OSError`, as for any other file."""
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None


def write_shards(folder: Path, pieces: Iterable[Mapping[str, Tensor]]) -> None:
    """Write a checkpoint's files and their index, with one file's tensors in memory at a time.

    The tensors of one piece go into the same file.
    """
    tensor_names: list[list[str]] = []  # of each file
    total_bytes = 0
    for shard in _in_shards(pieces):
        write_tensors(folder / f"shard-{len(tensor_names) + 1}", shard)
        tensor_names.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()  # frees the tensors before the next ones are made

    # A file's name holds the number of files, which is known only at the end.
    num_files = len(tensor_names)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(tensor_names, start=1):
        file_name = f"model-{number:05}-of-{num_files:05}.safetensors" if num_files > 1 else SINGLE
        (folder / f"shard-{number}").rename(folder / file_name)
        weight_map.update(dict.fromkeys(names, file_name))
    if num_files > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=1) + "\n")


def _in_shards(pieces: Iterable[Mapping[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    shard_bytes = 0
    for piece in pieces:
        if shard_bytes >= SHARD_BYTES:
            yield shard
            shard = {}
            shard_bytes = 0
        shard |= piece
        shard_bytes += sum(tensor.nbytes for tensor in piece.values())
    yield shard
