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
from lockstep.rl.formats.quantization import Format, Packing, Quantized, read_format
from lockstep.rl.formats.quantization.expert_stacks import unstack_experts
from lockstep.rl.formats.quantization.format import FLOATS
from lockstep.rl.formats.safetensors_files import DTYPES, StoredTensor, read, read_headers, read_stacked
from lockstep.rl.model.geometry import read_geometry
from lockstep.rl.model.names import Entry, NameTable, Shape, is_expert_stack, is_mtp, leaf

UNUSED = re.compile(r"(model\.)?(language_model\.)?visual\.|mtp\.|.*\.rotary_emb\.inv_freq$")
TOWER = re.compile(r"(?:model\.)?(?:language_model\.)?visual\.(.+)")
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
        if self.format is not None:
            in_use = {name: stored for name, stored in headers.items() if leaf(name) not in self.format.UNUSED_PARTS}
            headers = unstack_experts(in_use, self.format)
        self.stored = {geometry.family.serving_name(name): stored for name, stored in headers.items()}
        self.modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)  # each module's tensors, by last name
        for name, stored in self.stored.items():
            module, _, part = name.rpartition(".")
            self.modules[module][part] = stored
        # As in transformers, a head that is in the file is used even where the config ties it.
        self.geometry = replace(geometry, tied=geometry.tied and "lm_head" not in self.modules)
        self.names = NameTable(self.geometry)

        self.used = self.require_tensors(self.names.trunk.values())
        if self.format is not None and self.format.WRITES_ZERO_BIASES:
            self._drop_zero_biases()
        unknown = [stored for name, stored in self.stored.items() if name not in self.used and not UNUSED.match(name)]
        if unknown:
            raise UserError(
                f"{unknown[0].file} holds {unknown[0].name}{_and_more(unknown)}, which this model has no use for."
            )

    def is_quantized(self, module: str) -> bool:
        return self.format is not None and self.format.is_quantized(self.modules.get(module, {}))

    def format_of(self, module: str) -> Format:
        """The format of a quantized module, with the settings that the config gives that one."""
        assert self.format is not None
        return self.format.for_module(self.name_in_file(module))

    def name_in_file(self, module: str) -> str:
        any_part = next(iter(self.modules[module].values()))
        return any_part.name.rpartition(".")[0]

    def part_names(self, module: str) -> list[str]:
        """The last names of a module's tensors, as it would have them unquantized."""
        parts = self.modules[module]
        if not self.is_quantized(module):
            return list(parts)
        return ["weight", "bias"] if "bias" in parts else ["weight"]

    def sources(self, entry: Entry) -> dict[str, Shape]:
        """An entry's weights as this checkpoint lays them out, by the names they would have unquantized."""
        if entry.is_experts and not any(stack in self.stored for stack in entry.parts):
            return {f"{module}.weight": shape for expert in entry.single_experts() for module, shape in expert.items()}
        return entry.tensors()

    def require_tensors(self, entries: Iterable[Entry]) -> dict[str, Shape]:
        """Check that the files hold these entries' tensors in the right shapes and types, and return the shapes."""
        shapes: dict[str, Shape] = {}
        dtypes: dict[str, tuple[str, ...]] = {}
        for name, shape in self._all_sources(entries):
            module = name.removesuffix(".weight")
            if len(shape) != 2 or not self.is_quantized(module):
                shapes[name] = shape
                continue
            form = self.format_of(module)
            for part, part_shape in form.expected_shapes(shape, self._weight_shapes(module)).items():
                shapes[f"{module}.{part}"] = part_shape
                dtypes[f"{module}.{part}"] = form.dtypes(part)

        missing = [name for name in shapes if name not in self.stored]
        if missing:
            raise UserError(f"{self.folder} lacks {missing[0]}{_and_more(missing)}, which its config.json calls for.")
        for name, shape in shapes.items():
            _check_tensor(self.stored[name], shape, dtypes.get(name, FLOATS))
        return shapes

    def require_mtp(self, purpose: str) -> None:
        """Check that the MTP head is there and whole. Opening does not: many checkpoints declare one and hold none."""
        problem = None
        if not any(map(is_mtp, self.stored)):
            problem = "has no mtp.* tensors"
        elif not self.names.mtp:
            problem = "has mtp.* tensors, but its config.json declares no Qwen3.5 head by mtp_num_hidden_layers"
        if problem:
            raise UserError(f"{purpose} needs the model's MTP head, and {self.folder} {problem}. Use one that has it.")
        used = self.require_tensors(self.names.mtp.values())
        unknown = [stored for name, stored in self.stored.items() if is_mtp(name) and name not in used]
        if unknown:
            raise UserError(f"{unknown[0].file} holds {unknown[0].name}{_and_more(unknown)}, unknown to an MTP head.")

    def packing(self, modules: Sequence[str], num_inputs: int, width: int | None = None) -> Packing | None:
        """How these modules are held as one packed weight, or as parts of it with `width` inputs each.

        It is None unless all are quantized in the same way, and in sizes that the kernels take.
        """
        if self.format is None or not all(map(self.is_quantized, modules)):
            return None
        group_sizes = set()
        layouts = set()
        for module in modules:
            group_sizes.add(self.format.group_size(num_inputs, self._weight_shapes(module)))
            layouts.add(frozenset((part, stored.dtype) for part, stored in self._weight_parts(module).items()))
        if len(group_sizes) != 1 or len(layouts) != 1:
            return None
        scale_dtype = DTYPES[self.modules[modules[0]][self.format.SCALES].dtype]
        return Packing.fitting(self.format.RECORD, width or num_inputs, group_sizes.pop(), scale_dtype)

    def tensor(self, name: str, device: torch.device | str) -> Tensor:
        """Read a tensor in its stored type. The `weight` of a quantized module is expanded to bf16."""
        module = name.removesuffix(".weight")
        if self.is_quantized(module):
            return self.quantized([module], device).expand()[0]
        return read(self.stored[name], device)

    def quantized(self, modules: Sequence[str], device: torch.device | str) -> Quantized:
        """Read quantized modules of one shape, stacked along a new first axis."""
        forms = [self.format_of(module) for module in modules]
        shapes = {frozenset(self._weight_shapes(module).items()) for module in modules}
        if len(shapes) == 1 and len({form.symmetric for form in forms}) == 1:
            parts = self._weight_parts(modules[0])
            stacks = {part: read_stacked([self.modules[module][part] for module in modules], device) for part in parts}
            try:
                return forms[0].unpack(stacks)
            except UserError as error:
                if len(modules) == 1:  # or else reading them one by one names the module at fault
                    raise UserError(f"{parts[forms[0].CODES].file}, {modules[0]}: {error}.") from None
        return Quantized.join([self.quantized([module], device) for module in modules], torch.cat)

    def num_bytes(self, entries: Iterable[Entry], packed: bool) -> int:
        """The bytes that these entries take on a device, in bf16 or, where they can be, packed."""
        total = 0
        for name, shape in self._all_sources(entries):
            packing = self.packing([name.removesuffix(".weight")], shape[-1]) if packed else None
            tensors = packing.tensors(shape) if packing else [(shape, torch.bfloat16)]
            total += sum(math.prod(sizes) * dtype.itemsize for sizes, dtype in tensors)
        return total

    def token_operations(self) -> int:
        """The forward operations of the projections that one token passes through."""
        experts = self.geometry.experts
        num_weights = 0
        for shape in self.names.projections().values():
            used = (experts.top_k, *shape[1:]) if experts and is_expert_stack(shape) else shape
            num_weights += math.prod(used)
        return 2 * num_weights

    def fingerprint(self) -> str:
        """Hash the config's constants and the start of every tensor of the policy. Every stored run holds this."""
        return self._fingerprint

    def digest(self) -> str:
        """Hash the config's constants and every byte of the language model and its MTP head, however they are sharded.

        The head counts even where it is not used, so that a run may start or stop speculating.
        """
        return self._digest

    def tower_digest(self) -> str | None:
        """Hash every byte of the vision tower, if there is one."""
        return self._tower_digest

    def has_weights_of(self, other: "Checkpoint") -> bool:
        return self.digest() == other.digest() and towers_agree(self.tower_digest(), other.tower_digest())

    def tower_names(self) -> dict[str, str]:
        """Map transformers' name of each tensor of the vision tower to the checkpoint's."""
        return {match[1]: match[0] for match in map(TOWER.fullmatch, self.stored) if match}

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
        contents = self._hash_tensors([*self.used, *filter(is_mtp, self.stored)])
        lines = [f"{name} {content}" for name, content in contents.items()]
        for module in filter(self.is_quantized, self.modules):
            if not UNUSED.match(module) or is_mtp(module):
                lines.append(f"{module} {self.format_of(module).convention()}")
        return self._hash_with_constants(sorted(lines))

    @cached_property
    def _tower_digest(self) -> str | None:
        names = self.tower_names()
        contents = self._hash_tensors(list(names.values()))
        lines = [f"{name} {contents[names[name]]}" for name in sorted(names)]
        return xxhash.xxh3_128_hexdigest("\n".join(lines).encode()) if lines else None

    def _hash_tensors(self, wanted: list[str]) -> dict[str, str]:
        """Return each tensor's type and shape, and a hash of its bytes."""
        contents = {}
        for path, names in self._by_file(wanted).items():
            tensors = [self.stored[name] for name in names]
            hashes = hash_ranges(path, [(stored.offset, stored.num_bytes) for stored in tensors])
            for name, stored, content in zip(names, tensors, hashes, strict=True):
                contents[name] = f"{stored.dtype} {list(stored.shape)} {content}"
        return contents

    def _hash_with_constants(self, lines: list[str]) -> str:
        """Hash these lines, after the settings that change the arithmetic and no tensor's shape."""
        geometry = self.geometry
        top_k = geometry.experts.top_k if geometry.experts else 0
        numbers = [geometry.norm_eps, top_k, *geometry.rope_frequencies]
        if geometry.rope_scale != 1:
            numbers.append(geometry.rope_scale)
        constants = [f"{number:.6e}" for number in numbers]
        return xxhash.xxh3_128_hexdigest("\n".join(constants + lines).encode())

    def _drop_zero_biases(self) -> None:
        """Pass over the biases of quantized modules that have none in the model. Any that are not zero stay unknown."""
        for module, parts in self.modules.items():
            name = f"{module}.bias"
            is_extra = name in self.stored and name not in self.used and (is_mtp(name) or not UNUSED.match(name))
            if is_extra and self.is_quantized(module) and not (self.has_weights and read(parts["bias"]).any()):
                del self.stored[name]
                del parts["bias"]

    def _weight_parts(self, module: str) -> dict[str, StoredTensor]:
        return {part: stored for part, stored in self.modules[module].items() if part != "bias"}

    def _weight_shapes(self, module: str) -> dict[str, Shape]:
        return {part: stored.shape for part, stored in self._weight_parts(module).items()}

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


def towers_agree(digest: str | None, other: str | None) -> bool:
    """A copy without its vision tower is the same model, since it refuses images."""
    return digest is None or other is None or digest == other
