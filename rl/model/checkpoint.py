"""A Hugging Face checkpoint, read as it is. Opening one accounts for every tensor, from the headers alone."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rl.errors import UserError
from rl.model.geometry import Geometry, read_geometry, read_json
from rl.model.quantization import Format, Quantized, find_format
from rl.sync.names import NameTable, Shape

UNUSED = re.compile(r"(model\.)?visual\.|mtp\.|.*\.rotary_emb\.inv_freq$")
FLOATS = ("BF16", "F16", "F32")
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Stored:
    file: Path
    name: str
    dtype: str
    shape: Shape


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        geometry = read_geometry(folder)
        self.format = find_format(read_json(folder / "config.json"))
        self.stored = {_serving_name(name, geometry): stored for name, stored in _headers(folder).items()}
        # As in transformers, a head that is in the file is used even where the config ties it.
        has_head = any(name.startswith("lm_head.") for name in self.stored)
        self.geometry = replace(geometry, tied=geometry.tied and not has_head)
        self.names = NameTable(self.geometry)
        self._packed = account(self.names, self.format, self.stored, folder)

    def is_quantized(self, module: str) -> bool:
        return module in self._packed

    def tensor(self, name: str, device: torch.device) -> Tensor:
        """A tensor in its stored type; the `weight` of a quantized module is expanded to bf16."""
        if self.is_quantized(module := name.removesuffix(".weight")):
            return self.quantized(module, device).expand()
        with safe_open(self.stored[name].file, "pt") as file:
            return file.get_tensor(self.stored[name].name).to(device)

    def quantized(self, module: str, device: torch.device) -> Quantized:
        assert self.format is not None
        return self.format.unpack({part: self.tensor(f"{module}.{part}", device) for part in self._packed[module]})

    def fingerprint(self) -> str:
        """Tells models apart wherever they lie: the config's meaning, and the start of every tensor that is used."""
        g, digest = self.geometry, xxhash.xxh3_128()
        digest.update(f"{g.norm_eps} {[f'{frequency:.6e}' for frequency in g.rope_frequencies]}".encode())
        by_file = defaultdict(list)
        for name, stored in self.stored.items():
            if not UNUSED.match(name):
                by_file[stored.file].append(name)
        starts = {}
        for path, names in by_file.items():
            with safe_open(path, "pt") as file:
                for name in names:
                    rows = 1024 if len(self.stored[name].shape) == 1 else 2
                    start = file.get_slice(self.stored[name].name)[:rows].contiguous().view(torch.uint8)
                    starts[name] = xxhash.xxh3_128_hexdigest(start.numpy().tobytes())
        for name in sorted(starts):
            digest.update(f"{name} {list(self.stored[name].shape)} {starts[name]}".encode())
        return digest.hexdigest()


def account(
    names: NameTable, quantization: Format | None, stored: Mapping[str, Stored], folder: Path
) -> dict[str, list[str]]:
    """Check that every tensor is there, fits and is used or known. Returns the quantized modules' tensors."""
    by_module: dict[str, dict[str, Shape]] = defaultdict(dict)
    for name, found in stored.items():
        module, _, part = name.rpartition(".")
        by_module[module][part] = found.shape

    needed: dict[str, Shape] = {}
    packed: dict[str, list[str]] = {}
    for entry in names.trunk.values():
        for name, shape in entry.parts.items():
            module = name.removesuffix(".weight")
            if quantization and len(shape) == 2 and quantization.codes in by_module[module]:
                parts = quantization.shapes(shape, by_module[module])
                packed[module] = list(parts)
                needed |= {f"{module}.{part}": part_shape for part, part_shape in parts.items()}
            else:
                needed[f"{name}.weight" if entry.is_projection else name] = shape

    if missing := [name for name in needed if name not in stored]:
        raise UserError(f"{folder} lacks {missing[0]}{_and_more(missing)}, which its config.json calls for.")
    if unknown := [found for name, found in stored.items() if name not in needed and not UNUSED.match(name)]:
        raise UserError(
            f"{unknown[0].file} holds {unknown[0].name}{_and_more(unknown)}, which this model has no use for."
        )
    for name, shape in needed.items():
        found, (module, _, part) = stored[name], name.rpartition(".")
        if found.shape != shape:
            raise UserError(
                f"{found.file}: {found.name} is {list(found.shape)}, but config.json implies {list(shape)}."
            )
        dtypes = ("I32", "I64") if module in packed and "scale" not in part else FLOATS
        if found.dtype not in dtypes:
            raise UserError(f"{found.file}: {found.name} is {found.dtype}, but must be one of {', '.join(dtypes)}.")
    return packed


def _and_more(items: list) -> str:
    return f" and {len(items) - 1} more" if len(items) > 1 else ""


def _serving_name(name: str, geometry: Geometry) -> str:
    """Text-only checkpoints come with either prefix."""
    return re.sub(r"^model\.(language_model\.)?(?=layers\.|embed_tokens\.|norm\.)", geometry.family.prefix, name)


def _headers(folder: Path) -> dict[str, Stored]:
    if (folder / INDEX).exists():
        listed = read_json(folder / INDEX).get("weight_map", {})
        for name, file_name in listed.items():
            if not (folder / file_name).exists():
                raise UserError(f"{folder / file_name} is missing; {INDEX} expects {name} in it. Download it again.")
        files = sorted({folder / file_name for file_name in listed.values()})
    else:
        files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise UserError(f"{folder} has no model*.safetensors. To try a config without weights, use `lockstep synth`.")

    headers: dict[str, Stored] = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    if name in headers:
                        raise UserError(f"{name} is in both {headers[name].file} and {path}.")
                    piece = file.get_slice(name)
                    headers[name] = Stored(path, name, piece.get_dtype(), tuple(piece.get_shape()))
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is damaged or incomplete ({error}). Download it again.") from None
    return headers
