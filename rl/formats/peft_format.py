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
from lockstep.rl.formats.safetensors_files import read, read_header, write_tensors
from lockstep.rl.model.adapter import AdapterSpec, Lora, ends_in
from lockstep.rl.model.geometry import Family, read_json
from lockstep.rl.model.names import FACTORS, Shape, factor_name, is_expert_stack

log = logging.getLogger(__name__)

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"
PREFIX = "base_model.model."
MTP_FOLDER = "mtp"
PEFT_DEFAULT_RANK = 8
PEFT_DEFAULT_ALPHA = 8
REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole saved modules",
    "trainable_token_indices": "trained embedding rows",
    "lora_bias": "a bias on B",
    "layer_replication": "replicated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
}
VISION_OR_MTP = re.compile(r"(^|\.)(visual|mtp)\.")
SINGLE_EXPERT = re.compile(r"\.experts\.\d+\.")
CHANGES_THE_BASE = re.compile("pissa|olora|corda|astra|loftq|lora_ga", re.IGNORECASE)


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
    config = read_adapter_config(folder)
    path, stored = _read_tensors(folder)
    family = model.geometry.family
    unread = _stored_names(stored, family, of_mtp, path)
    candidates = model.names.projections(of_mtp)
    # Patterns in the config speak of the modules by the prefix that the adapter was made with.
    has_vision_prefix = any(".language_model." in name for name in unread.values())
    prefix = "model.language_model." if has_vision_prefix else "model."
    config_names = {module: module if of_mtp else prefix + module.removeprefix(family.prefix) for module in candidates}
    adapted_stacks = [
        module
        for module, shape in candidates.items()
        if is_expert_stack(shape) and _is_stack_target(config, config_names[module])
    ]

    loras = {}
    tensors = {}
    for module, shape in candidates.items():
        names = [factor_name(_peft_module(module, adapted_stacks), factor) for factor in FACTORS]
        if is_expert_stack(shape):
            is_adapted = module in adapted_stacks
        else:
            is_adapted = _is_target(config, config_names[module]) or any(name in unread for name in names)
        if not is_adapted:
            continue
        loras[module] = _lora(config, config_names[module], shape)
        factors = {}
        for name in names:
            if name not in unread:
                raise UserError(f"{path} lacks {name}, which its {CONFIG} calls for. Is it for another model?")
            stored_name = unread.pop(name)
            factors[stored_name] = stored[stored_name].float()
        a, b = _convert_factors(factors, loras[module], config, path)
        tensors[factor_name(module, "lora_A")] = a
        tensors[factor_name(module, "lora_B")] = b
    if unread:
        raise UserError(
            f"{path} holds {next(iter(unread.values()))}, which is no LoRA factor of a projection of this model. "
            "It may be for another model; embeddings, heads and routers cannot be adapted."
        )
    if not loras:
        raise UserError(f"{path} adapts nothing in the language model.")
    return Adapter(AdapterSpec(loras), tensors)


def _stored_names(stored: Collection[str], family: Family, of_mtp: bool, path: Path) -> dict[str, str]:
    """Map the serving name of each tensor that must be read to its name in the file."""
    names = {family.serving_name(name.removeprefix(PREFIX)): name for name in stored}
    unused = [] if of_mtp else [name for name in names if VISION_OR_MTP.search(name)]
    if unused:
        log.warning("Leaving out %d vision or MTP tensors of %s, which the policy never uses.", len(unused), path)
    for name in unused:
        del names[name]
    for name in names.values():
        if SINGLE_EXPERT.search(name):
            raise UserError(f"{path} holds {name}. Pairs per single expert are not supported, only target_parameters.")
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


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Read PEFT's config, and refuse what Lockstep cannot honour."""
    path = folder / CONFIG
    config = read_json(path)
    if config.get("peft_type") != "LORA":
        raise UserError(f"{path}: peft_type {config.get('peft_type')!r} is not supported, only 'LORA'.")
    for key, feature in REFUSED.items():
        if config.get(key):
            raise UserError(f"{path} uses {feature} ({key} = {config[key]!r}), which Lockstep cannot honour.")
    initialization = str(config.get("init_lora_weights"))
    if CHANGES_THE_BASE.match(initialization):
        raise UserError(
            f"{path}: init_lora_weights = {initialization!r} changes the base weights. Convert it to plain LoRA first."
        )
    rank_pattern = config.get("rank_pattern") or {}
    alpha_pattern = config.get("alpha_pattern") or {}
    ranks = [config.get("r", PEFT_DEFAULT_RANK), *rank_pattern.values()]
    alphas = [config.get("lora_alpha", PEFT_DEFAULT_ALPHA), *alpha_pattern.values()]
    if not all(type(rank) is int and rank > 0 for rank in ranks):
        raise UserError(f"{path}: r and rank_pattern must hold positive whole numbers.")
    if not all(isinstance(alpha, int | float) and math.isfinite(alpha) for alpha in alphas):
        raise UserError(f"{path}: lora_alpha and alpha_pattern must hold finite numbers.")
    patterns = [*rank_pattern, *alpha_pattern, config.get("target_modules")]
    try:
        for pattern in patterns:
            re.compile(pattern if isinstance(pattern, str) else "")
    except re.error as error:
        raise UserError(f"{path}: {error.pattern!r} is not a regular expression ({error}).") from None
    return config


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


def _is_target(config: Mapping[str, Any], module: str) -> bool:
    """Whether the config surely calls for this module. Where it picks layers or excludes some, the tensors decide."""
    targets = config.get("target_modules") or []
    if config.get("layers_to_transform") is not None or config.get("exclude_modules"):
        return False
    if isinstance(targets, str):
        return re.fullmatch(targets, module) is not None
    return any(ends_in(module, target) for target in targets)


def _is_stack_target(config: Mapping[str, Any], stack: str) -> bool:
    return any(ends_in(stack, target) for target in config.get("target_parameters") or [])


def _lora(config: Mapping[str, Any], module: str, shape: Shape) -> Lora:
    """Look up a module's rank and alpha."""
    default_rank = config.get("r", PEFT_DEFAULT_RANK)
    default_alpha = config.get("lora_alpha", PEFT_DEFAULT_ALPHA)
    rank = _first_match(config.get("rank_pattern") or {}, module, default_rank)
    alpha = float(_first_match(config.get("alpha_pattern") or {}, module, default_alpha))
    if config.get("use_rslora"):  # it divides by the root of the rank, which is plain LoRA with a larger alpha
        alpha *= rank**0.5
    return Lora(shape, rank, alpha)


def _first_match(values_by_pattern: Mapping[str, Any], module: str, default: Any) -> Any:
    """The value of the first pattern that matches the end of the module's name."""
    for pattern, value in values_by_pattern.items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default
