"""A Hugging Face checkpoint, read as it is. Opening one accounts for every tensor, from the headers alone."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from lockstep.rl.kernels.weights import Int4
from lockstep.rl.model.geometry import read_geometry
from lockstep.rl.model.names import Entry, NameTable, Shape, is_mtp

UNUSED = re.compile(r"(model\.)?(language_model\.)?visual\.|mtp\.|.*\.rotary_emb\.inv_freq$")
FLOATS = ("BF16", "F16", "F32")
FINGERPRINT_BYTES = 4096


class Checkpoint:
    """A model's config and the index of its tensors, by serving name. Tensors are read when they are asked for."""

    def __init__(
        self, folder: Path, headers: Mapping[str, StoredTensor] | None = None, revision: str | None = None
    ) -> None:
        """`headers` stands in for the files', to check a listing of tensors that have not been downloaded."""
        self.folder = folder
        self.revision = revision  # the commit of a hub model
        self.has_weights = headers is None
        geometry = read_geometry(folder)
        self.format = read_format(folder)
        if headers is None:
            headers = read_headers(folder)
        self.stored = {geometry.family.serving_name(name): stored for name, stored in headers.items()}
        self.modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)  # each module's tensors, by last name
        for name, stored in self.stored.items():
            module, _, part = name.rpartition(".")
            self.modules[module][part] = stored
        # As in transformers, a head that is in the file is used even where the config ties it.
        self.geometry = replace(geometry, tied=geometry.tied and "lm_head" not in self.modules)
        self.names = NameTable(self.geometry)

        self.used = self.require_tensors(self.names.trunk.values())
        unknown = [stored for name, stored in self.stored.items() if name not in self.used and not UNUSED.match(name)]
        if unknown:
            raise UserError(
                f"{unknown[0].file} holds {unknown[0].name}{_and_more(unknown)}, which this model has no use for."
            )

    def is_quantized(self, module: str) -> bool:
        return self.format is not None and self.format.CODES in self.modules.get(module, ())

    def format_of(self, module: str) -> Format:
        """The format of a quantized module, with the settings that the config gives that one."""
        assert self.format is not None
        codes = self.modules[module][self.format.CODES]
        name_in_file = codes.name.rpartition(".")[0]
        return self.format.for_module(name_in_file)

    def sources(self, entry: Entry) -> dict[str, Shape]:
        """An entry's weights as this checkpoint lays them out, by the names they would have unquantized."""
        if entry.is_experts and not any(stack in self.stored for stack in entry.parts):
            return {f"{module}.weight": shape for expert in entry.single_experts() for module, shape in expert.items()}
        return entry.tensors()

    def require_tensors(self, entries: Iterable[Entry]) -> dict[str, Shape]:
        """Check that the files hold these entries' tensors in the right shapes and types, and return the shapes."""
        shapes: dict[str, Shape] = {}
        integer_dtypes: dict[str, tuple[str, ...]] = {}
        for name, shape in self._all_sources(entries):
            module = name.removesuffix(".weight")
            if len(shape) != 2 or not self.is_quantized(module):
                shapes[name] = shape
                continue
            form = self.format_of(module)
            stored_shapes = {part: stored.shape for part, stored in self.modules[module].items()}
            num_groups = form.num_groups(shape[1], stored_shapes)
            for part, part_shape in form.shapes(shape, num_groups, stored_shapes).items():
                shapes[f"{module}.{part}"] = part_shape
                if part != form.SCALES:
                    integer_dtypes[f"{module}.{part}"] = form.dtypes(part)

        missing = [name for name in shapes if name not in self.stored]
        if missing:
            raise UserError(f"{self.folder} lacks {missing[0]}{_and_more(missing)}, which its config.json calls for.")
        for name, shape in shapes.items():
            _check_tensor(self.stored[name], shape, integer_dtypes.get(name, FLOATS))
        return shapes

    def require_mtp(self, purpose: str) -> None:
        """Check that the MTP head is there and whole. Opening does not: many checkpoints declare one and hold none."""
        problem = None
        if not any(map(is_mtp, self.stored)):
            problem = "has no mtp.* tensors"
        elif not (self.names.mtp and self.geometry.family.hybrid):
            problem = "has mtp.* tensors, but its config.json declares no Qwen3.5 head by mtp_num_hidden_layers"
        if problem:
            raise UserError(f"{purpose} needs the model's MTP head, and {self.folder} {problem}. Use one that has it.")
        used = self.require_tensors(self.names.mtp.values())
        unknown = [stored for name, stored in self.stored.items() if is_mtp(name) and name not in used]
        if unknown:
            raise UserError(f"{unknown[0].file} holds {unknown[0].name}{_and_more(unknown)}, unknown to an MTP head.")

    def group_size(self, modules: Sequence[str], num_inputs: int) -> int:
        """The group size of these modules, or 0 unless all are quantized in the same way and so can be joined."""
        if self.format is None or not all(map(self.is_quantized, modules)):
            return 0
        group_counts = set()
        layouts = set()
        for module in modules:
            parts = self.modules[module]
            group_counts.add(parts[self.format.SCALES].shape[self.format.GROUP_AXIS])
            layouts.add(frozenset((part, stored.dtype) for part, stored in parts.items()))
        if len(group_counts) != 1 or len(layouts) != 1:
            return 0
        return num_inputs // group_counts.pop()

    def tensor(self, name: str, device: torch.device | str) -> Tensor:
        """Read a tensor in its stored type. The `weight` of a quantized module is expanded to bf16."""
        module = name.removesuffix(".weight")
        if self.is_quantized(module):
            return self.quantized([module], device).expand()[0]
        return read(self.stored[name], device)

    def quantized(self, modules: Sequence[str], device: torch.device | str) -> Quantized:
        """Read quantized modules of one shape, stacked along a new first axis."""
        forms = [self.format_of(module) for module in modules]
        if len({form.symmetric for form in forms}) > 1:
            return Quantized.cat([self.quantized([module], device) for module in modules])
        form = forms[0]
        first_module = self.modules[modules[0]]
        stacks = {}
        for part in first_module:
            stacks[part] = read_stacked([self.modules[module][part] for module in modules], device)
        try:
            return form.unpack(stacks)
        except UserError as error:
            raise UserError(f"{first_module[form.CODES].file}, {modules[0]}: {error}.") from None

    def num_bytes(self, entries: Iterable[Entry], packed: bool) -> int:
        """The bytes that these entries take on a device: 2 a value or, packed, half a byte a value and 4 a group."""
        total = 0.0
        for name, shape in self._all_sources(entries):
            num_inputs = shape[-1]
            group_size = self.group_size([name.removesuffix(".weight")], num_inputs) if packed else 0
            bytes_per_value = 0.5 + 4 / group_size if Int4.fits(num_inputs, group_size) else 2
            total += math.prod(shape) * bytes_per_value
        return int(total)

    def fingerprint(self) -> str:
        """Hash the config's constants and the start of every tensor of the policy. Every stored run holds this."""
        return self._fingerprint

    def digest(self) -> str:
        """Hash the config's constants and every byte of the language model and its MTP head, however they are sharded.

        The head counts even where it is not used, so that a run may start or stop speculating.
        """
        return self._digest

    @cached_property
    def _fingerprint(self) -> str:
        hashes = {}
        for path, names in self._by_file(self.used).items():
            with path.open("rb", buffering=0) as file:
                for name in names:
                    stored = self.stored[name]
                    file.seek(stored.offset)
                    start = file.read(min(stored.num_bytes, FINGERPRINT_BYTES))
                    hashes[name] = xxhash.xxh3_128_hexdigest(start)
        lines = [f"{name} {list(self.used[name])} {hashes[name]}" for name in sorted(hashes)]
        return self._hash_with_constants(lines)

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
                lines.append(f"{module} {self.format_of(module).zeros_convention()}")
        return self._hash_with_constants(sorted(lines))

    def _hash_with_constants(self, lines: list[str]) -> str:
        """Hash these lines, after the settings that change the arithmetic and no tensor's shape."""
        geometry = self.geometry
        top_k = geometry.experts.top_k if geometry.experts else 0
        constants = [f"{number:.6e}" for number in (geometry.norm_eps, top_k, *geometry.rope_frequencies)]
        return xxhash.xxh3_128_hexdigest("\n".join(constants + lines).encode())

    def _all_sources(self, entries: Iterable[Entry]) -> Iterator[tuple[str, Shape]]:
        for entry in entries:
            yield from self.sources(entry).items()

    def _by_file(self, names: Iterable[str]) -> dict[Path, list[str]]:
        """Group tensors by their file, in the order in which they lie there."""
        assert self.has_weights
        files = defaultdict(list)
        for name in sorted(names, key=lambda name: self.stored[name].offset):
            files[self.stored[name].file].append(name)
        return files


def _check_tensor(stored: StoredTensor, shape: Shape, dtypes: Sequence[str]) -> None:
    if stored.shape != shape:
        raise UserError(f"{stored.file}: {stored.name} is {list(stored.shape)}, but config.json implies {list(shape)}.")
    if stored.dtype not in dtypes:
        raise UserError(f"{stored.file}: {stored.name} is {stored.dtype}, but must be one of {', '.join(dtypes)}.")


def _and_more(items: list) -> str:
    return f" and {len(items) - 1} more" if len(items) > 1 else ""
