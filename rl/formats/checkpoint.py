"""A Hugging Face checkpoint, read as it is. Opening one accounts for every tensor, from the headers alone."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.formats.file_hashes import hash_ranges
from lockstep.rl.formats.quantization import Format, Quantized, read_format
from lockstep.rl.formats.safetensors_files import StoredTensor, read, read_headers, read_stacked
from lockstep.rl.kernels.records import Int4
from lockstep.rl.model.geometry import read_geometry
from lockstep.rl.model.names import Entry, NameTable, Shape, is_mtp

UNUSED = re.compile(r"(model\.)?(language_model\.)?visual\.|mtp\.|.*\.rotary_emb\.inv_freq$")
FLOATS = ("BF16", "F16", "F32")
FINGERPRINT_BYTES = 4096


class Checkpoint:
    def __init__(
        self, folder: Path, headers: Mapping[str, StoredTensor] | None = None, revision: str | None = None
    ) -> None:
        """`headers` stands in for the files', to check a listing of tensors that have not been downloaded."""
        self.folder = folder
        self.revision = revision  # the commit of a hub model
        self.has_weights = headers is None
        geometry = read_geometry(folder)
        self.format = read_format(folder)
        found = read_headers(folder) if headers is None else headers
        self.stored = {geometry.family.serving_name(name): stored for name, stored in found.items()}
        self.modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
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

    def format_of(self, module: str) -> Format:
        """The format of a quantized module, with the settings that the config gives that one."""
        assert self.format is not None
        return self.format.for_module(self.modules[module][self.format.CODES].name.rpartition(".")[0])

    def sources(self, entry: Entry) -> dict[str, Shape]:
        """An entry's weights as this checkpoint lays them out, by the names they would have unquantized."""
        if entry.is_experts and next(iter(entry.parts)) not in self.stored:
            return {f"{module}.weight": shape for expert in entry.single_experts() for module, shape in expert.items()}
        return entry.tensors()

    def account(self, entries: Iterable[Entry]) -> dict[str, Shape]:
        """The stored tensors that these entries are read from. Each must be there and fit."""
        needed: dict[str, Shape] = {}
        integer_dtypes: dict[str, tuple[str, ...]] = {}
        for name, shape in (source for entry in entries for source in self.sources(entry).items()):
            if len(shape) == 2 and self.is_quantized(module := name.removesuffix(".weight")):
                form = self.format_of(module)
                shapes = {part: stored.shape for part, stored in self.modules[module].items()}
                parts = form.shapes(shape, form.num_groups(shape[1], shapes), shapes)
                needed |= {f"{module}.{part}": part_shape for part, part_shape in parts.items()}
                integer_dtypes |= {f"{module}.{part}": form.dtypes(part) for part in parts if part != form.SCALES}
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
            dtypes = integer_dtypes.get(name, FLOATS)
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
        forms = [self.format_of(module) for module in modules]
        if len({form.symmetric for form in forms}) > 1:
            return Quantized.cat([self.quantized([module], device) for module in modules])
        first = self.modules[modules[0]]
        parts = {part: read_stacked([self.modules[module][part] for module in modules], device) for part in first}
        try:
            return forms[0].unpack(parts)
        except UserError as error:
            raise UserError(f"{first[forms[0].CODES].file}, {modules[0]}: {error}.") from None

    def num_bytes(self, entries: Iterable[Entry], packed: bool) -> int:
        """What these entries take on a device: 2 bytes a value, or 4 bits and 4 bytes a group."""
        total = 0.0
        for name, shape in (source for entry in entries for source in self.sources(entry).items()):
            group_size = self.group_size([name.removesuffix(".weight")], shape[-1]) if packed else 0
            total += math.prod(shape) * (0.5 + 4 / group_size if Int4.fits(shape[-1], group_size) else 2)
        return int(total)

    def fingerprint(self) -> str:
        """Hashes the config's meaning and the start of every tensor of the policy. Every stored run holds this."""
        return self._fingerprint

    def digest(self) -> str:
        """Hashes the config's meaning and every byte of the language model and its MTP head, however they are sharded.

        The head counts even where it is not used, so that a run may start or stop speculating.
        """
        return self._digest

    @cached_property
    def _fingerprint(self) -> str:
        starts = {}
        for path, names in self._by_file(self.used).items():
            with path.open("rb", buffering=0) as file:
                for name in names:
                    file.seek(self.stored[name].offset)
                    start = file.read(min(self.stored[name].num_bytes, FINGERPRINT_BYTES))
                    starts[name] = xxhash.xxh3_128_hexdigest(start)
        tensors = [f"{name} {list(self.used[name])} {starts[name]}" for name in sorted(starts)]
        return xxhash.xxh3_128_hexdigest("\n".join(self._meaning() + tensors).encode())

    @cached_property
    def _digest(self) -> str:
        lines = []
        for path, names in self._by_file([*self.used, *filter(is_mtp, self.stored)]).items():
            tensors = [self.stored[name] for name in names]
            hashes = hash_ranges(path, [(stored.offset, stored.num_bytes) for stored in tensors])
            for name, stored, content in zip(names, tensors, hashes, strict=True):
                lines.append(f"{name} {stored.dtype} {list(stored.shape)} {content}")
        for module in filter(self.is_quantized, self.modules):
            if not UNUSED.match(module) or is_mtp(module):
                lines.append(f"{module} {self.format_of(module).reading()}")
        return xxhash.xxh3_128_hexdigest("\n".join(self._meaning() + sorted(lines)).encode())

    def _meaning(self) -> list[str]:
        """The settings that change the arithmetic and no tensor's shape."""
        geometry = self.geometry
        top_k = geometry.experts.top_k if geometry.experts else 0
        return [f"{number:.6e}" for number in (geometry.norm_eps, top_k, *geometry.rope_frequencies)]

    def _by_file(self, names: Iterable[str]) -> dict[Path, list[str]]:
        """The tensors of each file, in the order in which they lie there."""
        assert self.has_weights
        files = defaultdict(list)
        for name in sorted(names, key=lambda name: self.stored[name].offset):
            files[self.stored[name].file].append(name)
        return files


def _and_more(items: list) -> str:
    return f" and {len(items) - 1} more" if len(items) > 1 else ""
