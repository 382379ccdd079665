"""Reads and writes the safetensors files of a checkpoint, a piece at a time.

Reading goes by the files' headers and not through the safetensors library, which maps whole files, parses a header on
every open, and cannot say which tensor a short file cuts off. An int4 mixture of experts has 90,000 tensors.
"""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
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
MAX_HEADER_BYTES = 100 << 20
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "BOOL": torch.bool,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


@dataclass(frozen=True, slots=True)
class StoredTensor:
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
    """By the names in the files. As in transformers, a single file goes before an index."""
    if (folder / SINGLE).exists():
        files = [folder / SINGLE]
    elif (folder / INDEX).exists():
        for file_name, name in (listed := listed_files(folder)).items():
            if not (folder / file_name).exists():
                raise UserError(f"{folder / file_name} is missing; {INDEX} expects {name} in it. Download it again.")
        files = sorted(folder / file_name for file_name in listed)
    else:
        files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise UserError(f"{folder} has no model*.safetensors. To try a config without weights, use `lockstep synth`.")
    headers: dict[str, StoredTensor] = {}
    for path in files:
        for stored in read_header(path):
            if stored.name in headers:
                raise UserError(f"{stored.name} is in both {headers[stored.name].file} and {path}.")
            headers[stored.name] = stored
    for path in sorted(set(folder.glob(MTP_FILES)) - set(files)):
        headers = {stored.name: stored for stored in read_header(path) if stored.name.startswith("mtp.")} | headers
    return headers


def read_header(path: Path) -> list[StoredTensor]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            size = os.fstat(file.fileno()).st_size
            header = json.loads(file.read(min(length, MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        found = [
            StoredTensor(path, name, about["dtype"], tuple(about["shape"]), 8 + length + start, end - start)
            for name, about in header.items()
            for start, end in [about["data_offsets"]]
        ]
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            f"{path} has no whole safetensors header; it may be a Git LFS pointer. Download it again."
        ) from None
    for stored in sorted(found, key=lambda stored: stored.offset):
        if stored.offset + stored.num_bytes > size:
            raise UserError(f"{path} is cut short, from {stored.name} on. Download it again.")
        if stored.dtype in DTYPES and stored.num_bytes != math.prod(stored.shape) * DTYPES[stored.dtype].itemsize:
            raise UserError(f"{path} is damaged: the bytes of {stored.name} do not match its shape. Download it again.")
    return found


def read_stacked(tensors: Sequence[StoredTensor], device: torch.device | str = "cpu") -> Tensor:
    """Tensors of one shape and type, along a new first axis."""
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
    """Holds one shard in memory at a time."""
    weight_map: dict[str, int] = {}
    shard: dict[str, Tensor] = {}
    sizes = [0]

    def save() -> None:
        write_tensors(folder / f"shard-{len(sizes)}", shard)
        weight_map.update(dict.fromkeys(shard, len(sizes)))
        shard.clear()

    for piece in pieces:
        if sizes[-1] >= SHARD_BYTES:
            save()
            sizes.append(0)
        shard |= piece
        sizes[-1] += sum(tensor.nbytes for tensor in piece.values())
    save()
    count = len(sizes)
    names = {n: f"model-{n:05}-of-{count:05}.safetensors" if count > 1 else SINGLE for n in range(1, count + 1)}
    for number, name in names.items():
        (folder / f"shard-{number}").rename(folder / name)
    if count > 1:
        index = {"metadata": {"total_size": sum(sizes)}, "weight_map": {k: names[n] for k, n in weight_map.items()}}
        (folder / INDEX).write_text(json.dumps(index, indent=1) + "\n")
