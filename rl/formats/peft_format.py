"""Adapters on disk, as PEFT has them.

PEFT adapts a stack of experts as a parameter of the `experts` module. It joins the experts' factors into two matrices,
and names them by how it nests its wrappers: with both stacks adapted, `gate_up_proj` is the inner one, `base_layer`.

transformers has no MTP head, so its factors are a second adapter in the subfolder `mtp`, which PEFT passes over.
"""

import json
import logging
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.peft_config import CONFIG, is_stack_target, is_target, lora_of, read_adapter_config
from lockstep.rl.formats.safetensors_files import read, read_header, write_tensors
from lockstep.rl.formats.single_experts import Factors, join_experts
from lockstep.rl.model.adapter import AdapterSpec, Lora
from lockstep.rl.model.geometry import Family
from lockstep.rl.model.names import FACTORS, Entry, Shape, factor_name, is_expert_stack

log = logging.getLogger(__name__)

WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"
PREFIX = "base_model.model."
MTP_FOLDER = "mtp"
VISION_OR_MTP = re.compile(r"(^|\.)(visual|mtp)\.")


@dataclass(frozen=True)
class Adapter:
    spec: AdapterSpec
    tensors: Mapping[str, Tensor]  # fp32, by serving name

    def digest(self) -> str:
        """Hashes the policy's factors and scales, in whatever kind of folder they were stored."""
        digest = xxhash.xxh3_128()
        for module, lora in sorted(self.spec.policy.modules.items()):
            digest.update(f"{module} {lora.scale:.6e}".encode())
            for factor in FACTORS:
                digest.update(self.tensors[factor_name(module, factor)].contiguous().numpy().tobytes())
        return digest.hexdigest()


def _peft_module(module: str, adapted: Collection[str]) -> str:
    """The module under which PEFT stores a module's factors. For a stack it depends on which stacks are `adapted`."""
    parent, _, name = module.rpartition(".")
    if not parent.endswith(".experts"):
        return module
    is_inner_wrapper = name == "gate_up_proj" and f"{parent}.down_proj" in adapted
    return f"{parent}.base_layer" if is_inner_wrapper else parent


def write_files(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write PEFT's config and weights, from the settings that vary and from tensors in PEFT's layout."""
    full_config = {"peft_type": "LORA", "lora_dropout": 0.0, "bias": "none", "inference_mode": True, **config}
    (folder / CONFIG).write_text(json.dumps(full_config, indent=2) + "\n")
    write_tensors(folder / WEIGHTS, {PREFIX + name: tensor.contiguous().clone() for name, tensor in tensors.items()})


def write_adapter(
    folder: Path,
    tensors: Mapping[str, Tensor],
    spec: AdapterSpec,
    base: str,
    family: Family,
    revision: str | None = None,
) -> None:
    """Writes PEFT's two files. `base` and `revision` name the model that the adapter is for."""
    _write_folder(folder, tensors, spec.policy, base, family, revision)
    if spec.mtp.modules:
        (folder / MTP_FOLDER).mkdir()
        _write_folder(folder / MTP_FOLDER, tensors, spec.mtp, base, family, revision)


def _write_folder(
    folder: Path, tensors: Mapping[str, Tensor], spec: AdapterSpec, base: str, family: Family, revision: str | None
) -> None:
    first = next(iter(spec.modules.values()))
    loras = spec.modules.items()
    stored: dict[str, Tensor] = {}
    for module, lora in loras:
        a = tensors[factor_name(module, "lora_A")]
        b = tensors[factor_name(module, "lora_B")]
        if is_expert_stack(lora.weight):
            a = a.flatten(0, 1)  # [experts * rank, inputs]
            b = b.permute(1, 2, 0).flatten(1)  # [outputs, rank * experts]
        peft_module = _peft_module(module, spec.modules)
        stored[factor_name(peft_module, "lora_A")] = a
        stored[factor_name(peft_module, "lora_B")] = b
    config = {
        "task_type": "CAUSAL_LM" if family.architecture.endswith("ForCausalLM") else None,
        "peft_version": "0.19.0",  # the first with this layout of the experts' factors
        "base_model_name_or_path": base,
        "revision": revision,
        "auto_mapping": {"base_model_class": family.architecture, "parent_library": "transformers"},
        "r": first.rank,
        "lora_alpha": first.alpha,
        "rank_pattern": {module: lora.rank for module, lora in loras if lora.rank != first.rank},
        "alpha_pattern": {module: lora.alpha for module, lora in loras if lora.alpha != first.alpha},
        # Whole names: on a class with another prefix PEFT then stops, where short ones would load nothing silently.
        "target_modules": [module for module, lora in loras if not is_expert_stack(lora.weight)],
        "target_parameters": [module for module, lora in loras if is_expert_stack(lora.weight)] or None,
    }
    write_files(folder, config, stored)


def read_adapter(folder: Path, model: Checkpoint, with_mtp: bool = False) -> Adapter:
    """Read a PEFT folder as an adapter for this model."""
    policy = _read_folder(folder, model, of_mtp=False)
    if not (with_mtp and (folder / MTP_FOLDER).is_dir()):
        return policy
    head = _read_folder(folder / MTP_FOLDER, model, of_mtp=True)
    return Adapter(policy.spec | head.spec, {**policy.tensors, **head.tensors})


def _read_folder(folder: Path, model: Checkpoint, of_mtp: bool) -> Adapter:
    """Read one pair of PEFT's files. The tensors say which modules are adapted, and the config how each is scaled."""
    files = _Files(folder, model.geometry.family, of_mtp)
    candidates = model.names.projections(of_mtp)
    stacks = {entry.only_part()[0]: entry for entry in model.names.trunk.values() if entry.is_experts}
    adapted_stacks = [module for module in stacks if is_stack_target(files.config, files.config_name(module))]

    loras = {}
    tensors = {}
    for module, shape in candidates.items():
        if module in adapted_stacks or (module not in stacks and files.adapts(module)):
            loras[module] = files.lora(module, shape)
            a, b = files.take(_peft_module(module, adapted_stacks), loras[module])
        elif module in stacks and (joined := _take_single_experts(files, stacks[module])):
            loras[module], (a, b) = joined
        else:
            continue
        tensors[factor_name(module, "lora_A")] = a
        tensors[factor_name(module, "lora_B")] = b
    if files.unread:
        raise UserError(
            f"{files.path} holds {next(iter(files.unread.values()))}, which is no LoRA factor of a projection of this "
            "model. It may be for another model; embeddings, heads and routers cannot be adapted."
        )
    if not loras:
        raise UserError(f"{files.path} adapts nothing in the language model.")
    return Adapter(AdapterSpec(loras), tensors)


class _Files:
    """An adapter's config, and the factors that have not been taken yet. Modules go by their serving names."""

    def __init__(self, folder: Path, family: Family, of_mtp: bool) -> None:
        self.config = read_adapter_config(folder)
        self.path, self._stored = _read_tensors(folder)
        self.unread = _stored_names(self._stored, family, of_mtp, self.path)
        self._family = family
        self._of_mtp = of_mtp
        has_vision_prefix = any(".language_model." in name for name in self.unread.values())
        self._prefix = "model.language_model." if has_vision_prefix else "model."

    def config_name(self, module: str) -> str:
        """Patterns in the config speak of a module by the prefix that the adapter was made with."""
        return module if self._of_mtp else self._prefix + module.removeprefix(self._family.prefix)

    def holds(self, module: str) -> bool:
        return any(factor_name(module, factor) in self.unread for factor in FACTORS)

    def adapts(self, module: str) -> bool:
        return self.holds(module) or is_target(self.config, self.config_name(module))

    def lora(self, module: str, shape: Shape) -> Lora:
        return lora_of(self.config, self.config_name(module), shape)

    def take(self, module: str, lora: Lora) -> Factors:
        factors = {}
        for name in (factor_name(module, factor) for factor in FACTORS):
            if name not in self.unread:
                raise UserError(f"{self.path} lacks {name}, which its {CONFIG} calls for. Is it for another model?")
            stored_name = self.unread.pop(name)
            factors[stored_name] = self._stored[stored_name].float()
        return _convert_factors(factors, lora, self.config, self.path)


def _take_single_experts(files: _Files, stack: Entry) -> tuple[Lora, Factors] | None:
    """Return a stack's LoRA and its factors, if the files have factors for its experts one by one."""
    name, shape = stack.only_part()
    experts = stack.single_experts()
    loras = [
        tuple(files.lora(module, size) if files.holds(module) else None for module, size in modules.items())
        for modules in experts
    ]
    distinct = {lora for of_expert in loras for lora in of_expert if lora}
    if not distinct:
        return None
    if len(distinct) > 1 or len(set(loras)) > 1:
        raise UserError(f"{files.path}: all experts of {name} must be adapted alike, with one rank and one alpha.")
    (lora,) = distinct
    factors = [[files.take(module, lora) if files.holds(module) else None for module in modules] for modules in experts]
    return join_experts(shape, lora, factors)


def _stored_names(stored: Collection[str], family: Family, of_mtp: bool, path: Path) -> dict[str, str]:
    """Map the serving name of each tensor that must be read to its name in the file."""
    names = {family.serving_name(name.removeprefix(PREFIX)): name for name in stored}
    unused = [] if of_mtp else [name for name in names if VISION_OR_MTP.search(name)]
    if unused:
        log.warning("Leaving out %d vision or MTP tensors of %s, which the policy never uses.", len(unused), path)
    for name in unused:
        del names[name]
    return names


def _convert_factors(
    factors: Mapping[str, Tensor], lora: Lora, config: Mapping[str, Any], path: Path
) -> tuple[Tensor, Tensor]:
    """Check a module's A and B, given by their names in the file, and bring them into our shapes."""
    a, b = factors.values()
    *expert_axis, num_outputs, num_inputs = lora.weight
    are_swapped = _are_swapped(a, lora, config)
    a_columns = num_outputs if are_swapped else num_inputs
    b_rows = num_inputs if are_swapped else num_outputs
    total_rank = math.prod(expert_axis) * lora.rank
    expected_shapes = [(total_rank, a_columns), (b_rows, total_rank)]
    for (name, tensor), expected in zip(factors.items(), expected_shapes, strict=True):
        if tensor.shape != expected:
            problem = f"{name} is {list(tensor.shape)}, but this model at rank {lora.rank} needs {list(expected)}"
            raise UserError(f"{path}: {problem}. Is it for another model?")
        if not tensor.isfinite().all():
            raise UserError(f"{path}: {name} holds values that are not finite.")
    if expert_axis:
        a = a.unflatten(0, (-1, lora.rank))
        b = b.unflatten(1, (lora.rank, -1)).permute(2, 0, 1)
    return (b.mT, a.mT) if are_swapped else (a, b)


def _are_swapped(a: Tensor, lora: Lora, config: Mapping[str, Any]) -> bool:
    """Whether these are experts' factors from PEFT before 0.19, which took an expert's outputs for its inputs."""
    if not is_expert_stack(lora.weight):
        return False
    _, num_outputs, num_inputs = lora.weight
    if num_outputs != num_inputs:
        return a.shape[-1] == num_outputs
    version = str(config.get("peft_version") or "0.17.")  # 0.17 wrote no version
    return version.startswith(("0.17.", "0.18."))


def _read_tensors(folder: Path) -> tuple[Path, dict[str, Tensor]]:
    """Read the adapter's weights, and say which file they came from."""
    path = folder / WEIGHTS
    if path.exists():
        return path, {stored.name: read(stored) for stored in read_header(path)}
    path = folder / PICKLED_WEIGHTS
    if not path.exists():
        raise UserError(f"{folder} has no {WEIGHTS}.")
    try:
        return path, dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # whatever the unpickler makes of a bad file
        raise UserError(f"{path} cannot be read as plain tensors: {str(error).splitlines()[0]}") from None
