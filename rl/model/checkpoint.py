"""A Hugging Face checkpoint, read as it is. Opening one accounts for every tensor, from the headers alone."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from rl.errors import UserError
from rl.kernels.records import Int4
from rl.model.geometry import read_geometry
from rl.model.quantization import Quantized, read_format
from rl.model.shards import Stored, read, read_headers, read_stacked
from rl.sync.names import Entry, NameTable, Shape, is_mtp

UNUSED = re.compile(r"(model\.)?(language_model\.)?visual\.|mtp\.|.*\.rotary_emb\.inv_freq$")
FLOATS = ("BF16", "F16", "F32")
FINGERPRINT_BYTES = 4096


class Checkpoint:
    def __init__(self, folder: Path, headers: Mapping[str, Stored] | None = None) -> None:
        """`headers` stands in for the files', to check a listing of tensors that have not been downloaded."""
        self.folder = folder
        geometry = read_geometry(folder)
        self.format = read_format(folder)
        found = read_headers(folder) if headers is None else headers
        self.stored = {geometry.family.serving_name(name): stored for name, stored in found.items()}
        self.modules: dict[str, dict[str, Stored]] = defaultdict(dict)
        for name, stored in self.stored.items():
            module, _, part = name.rpartition(".")
            self.modules[module][part] = stored
        # As in transformers, a head that is in the file is used even where the config ties it.
        self.geometry = replace(geometry, tied=geometry.tied and "lm_head" not in self.modules)
        self.names = NameTable(self.geometry)

        self.used = self.account(self.names.trunk.values())
        if unknown := [s for name, s in self.stored.items() if name not in self.used and not UNUSED.match(name)]:
            raise UserError(
                f"{unknown[0].file} holds {unknown[0].name}{_and_more(unknown)}, which this model has no use for."
            )

    def is_quantized(self, module: str) -> bool:
        return self.format is not None and self.format.CODES in self.modules.get(module, ())

    def sources(self, entry: Entry) -> dict[str, Shape]:
        """An entry's weights as this checkpoint lays them out, by the names they would have unquantized."""
        if entry.is_experts and next(iter(entry.parts)) not in self.stored:
            return {f"{module}.weight": shape for expert in entry.single_experts() for module, shape in expert.items()}
        return entry.tensors()

    def account(self, entries: Iterable[Entry]) -> dict[str, Shape]:
        """The stored tensors that these entries are read from. Each must be there and fit."""
        needed: dict[str, Shape] = {}
        integers = set()
        for name, shape in (source for entry in entries for source in self.sources(entry).items()):
            if self.format and len(shape) == 2 and self.is_quantized(module := name.removesuffix(".weight")):
                shapes = {part: stored.shape for part, stored in self.modules[module].items()}
                parts = self.format.shapes(shape, self.format.num_groups(shape[1], shapes), shapes)
                needed |= {f"{module}.{part}": part_shape for part, part_shape in parts.items()}
                integers |= {f"{module}.{part}" for part in parts if part != self.format.SCALES}
            else:
                needed[name] = shape

        if missing := [name for name in needed if name not in self.stored]:
            raise UserError(f"{self.folder} lacks {missing[0]}{_and_more(missing)}, which its config.json calls for.")
        for name, shape in needed.items():
            found = self.stored[name]
            if found.shape != shape:
                raise UserError(
                    f"{found.file}: {found.name} is {list(found.shape)}, but config.json implies {list(shape)}."
                )
            dtypes = FLOATS if name not in integers else ("I32",) if len(shape) == 2 else ("I32", "I64")
            if found.dtype not in dtypes:
                raise UserError(f"{found.file}: {found.name} is {found.dtype}, but must be one of {', '.join(dtypes)}.")
        return needed

    def require_mtp(self, purpose: str) -> None:
        """The head is accounted for only when it is wanted: many checkpoints declare one and hold none."""
        problem = None
        if not any(map(is_mtp, self.stored)):
            problem = "has no mtp.* tensors"
        elif not (self.names.mtp and self.geometry.family.hybrid):
            problem = "has mtp.* tensors, but its config.json declares no Qwen3.5 head by mtp_num_hidden_layers"
        if problem:
            raise UserError(f"{purpose} needs the model's MTP head, and {self.folder} {problem}. Use one that has it.")
        used = self.account(self.names.mtp.values())
        if unknown := [s for name, s in self.stored.items() if is_mtp(name) and name not in used]:
            raise UserError(f"{unknown[0].file} holds {unknown[0].name}{_and_more(unknown)}, unknown to an MTP head.")

    def group_size(self, modules: Sequence[str], num_inputs: int) -> int:
        """Of modules that are all quantized in the same way, so that they can be joined. Otherwise 0."""
        if self.format is None or not all(map(self.is_quantized, modules)):
            return 0
        scales = [self.modules[module][self.format.SCALES] for module in modules]
        counts = {stored.shape[self.format.GROUP_AXIS] for stored in scales}
        kinds = {frozenset((part, s.dtype) for part, s in self.modules[module].items()) for module in modules}
        return num_inputs // counts.pop() if len(counts) == len(kinds) == 1 else 0

    def tensor(self, name: str, device: torch.device | str) -> Tensor:
        """A tensor in its stored type; the `weight` of a quantized module is expanded to bf16."""
        if self.is_quantized(module := name.removesuffix(".weight")):
            return self.quantized([module], device).expand()[0]
        return read(self.stored[name], device)

    def quantized(self, modules: Sequence[str], device: torch.device | str) -> Quantized:
        """Modules of one shape, stacked."""
        assert self.format is not None
        parts = {
            part: read_stacked([self.modules[m][part] for m in modules], device) for part in self.modules[modules[0]]
        }
        try:
            return self.format.unpack(parts)
        except UserError as error:
            raise UserError(f"{self.modules[modules[0]][self.format.CODES].file}, {modules[0]}: {error}.") from None

    def num_bytes(self, entries: Iterable[Entry], packed: bool) -> int:
        """What these entries take on a device: 2 bytes a value, or 4 bits and 4 bytes a group."""
        total = 0.0
        for name, shape in (source for entry in entries for source in self.sources(entry).items()):
            group_size = self.group_size([name.removesuffix(".weight")], shape[-1]) if packed else 0
            total += math.prod(shape) * (0.5 + 4 / group_size if Int4.fits(shape[-1], group_size) else 2)
        return int(total)

    def fingerprint(self) -> str:
        """Tells models apart wherever they lie: the config's meaning, and the start of every tensor that is used."""
        starts = {}
        for path, names in groupby(
            sorted(self.used, key=lambda n: str(self.stored[n].file)), lambda n: self.stored[n].file
        ):
            with path.open("rb", buffering=0) as file:
                for name in names:
                    file.seek(self.stored[name].offset)
                    starts[name] = xxhash.xxh3_128_hexdigest(
                        file.read(min(self.stored[name].num_bytes, FINGERPRINT_BYTES))
                    )
        g = self.geometry
        meaning = [f"{number:.6e}" for number in (g.norm_eps, g.experts.top_k if g.experts else 0, *g.rope_frequencies)]
        tensors = [f"{name} {list(self.used[name])} {starts[name]}" for name in sorted(starts)]
        return xxhash.xxh3_128_hexdigest("\n".join(meaning + tensors).encode())


def _and_more(items: list) -> str:
    return f" and {len(items) - 1} more" if len(items) > 1 else ""
