"""Adapters on disk, as PEFT has them.

PEFT adapts a stack of experts as a parameter of the `experts` module. It joins the experts' factors into two matrices,
and names them by how it nests its wrappers: with both stacks adapted, `gate_up_proj` is the inner one, `base_layer`.

transformers has no MTP head, so its pairs are a second adapter in the subfolder `mtp`, which PEFT passes over.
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
from lockstep.rl.model.names import FACTORS, factor_name

log = logging.getLogger(__name__)

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"
PREFIX = "base_model.model."
MTP_FOLDER = "mtp"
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
    parent, _, name = module.rpartition(".")
    if not parent.endswith(".experts"):
        return module
    return f"{parent}.base_layer" if name == "gate_up_proj" and f"{parent}.down_proj" in adapted else parent


def write_files(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    fixed = {"peft_type": "LORA", "lora_dropout": 0.0, "bias": "none", "inference_mode": True}
    (folder / CONFIG).write_text(json.dumps(fixed | dict(config), indent=2) + "\n")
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
    _write_pairs(folder, tensors, spec.policy, base, family, revision)
    if spec.mtp.modules:
        (folder / MTP_FOLDER).mkdir()
        _write_pairs(folder / MTP_FOLDER, tensors, spec.mtp, base, family, revision)


def _write_pairs(
    folder: Path, tensors: Mapping[str, Tensor], spec: AdapterSpec, base: str, family: Family, revision: str | None
) -> None:
    first = next(iter(spec.modules.values()))
    loras = spec.modules.items()
    stored: dict[str, Tensor] = {}
    for module, lora in loras:
        a, b = (tensors[factor_name(module, factor)] for factor in FACTORS)
        pair = (a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)) if len(lora.weight) == 3 else (a, b)
        stored |= {factor_name(_peft_module(module, spec.modules), f): t for f, t in zip(FACTORS, pair, strict=True)}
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
        "target_modules": [module for module, lora in loras if len(lora.weight) == 2],
        "target_parameters": [module for module, lora in loras if len(lora.weight) == 3] or None,
    }
    write_files(folder, config, stored)


def read_adapter(folder: Path, model: Checkpoint, with_mtp: bool = False) -> Adapter:
    policy = _read_pairs(folder, model, of_mtp=False)
    if not (with_mtp and (folder / MTP_FOLDER).is_dir()):
        return policy
    head = _read_pairs(folder / MTP_FOLDER, model, of_mtp=True)
    return Adapter(policy.spec | head.spec, {**policy.tensors, **head.tensors})


def _read_pairs(folder: Path, model: Checkpoint, of_mtp: bool) -> Adapter:
    """The file's tensors say which modules are adapted, and the config says how each is scaled."""
    config = read_adapter_config(folder)
    path, found = _read_tensors(folder)
    family = model.geometry.family
    candidates = model.names.projections(of_mtp)
    own_names = {family.serving_name(name.removeprefix(PREFIX)): name for name in found}
    if unused := {name for name in own_names if not of_mtp and re.search(r"(^|\.)(visual|mtp)\.", name)}:
        log.warning("Leaving out %d vision or MTP tensors of %s, which the policy never uses.", len(unused), path)
    left = {name: own for name, own in own_names.items() if name not in unused}
    if single := next((own for own in left.values() if re.search(r"\.experts\.\d+\.", own)), None):
        raise UserError(f"{path} holds {single}. Pairs per single expert are not supported, only target_parameters.")
    # Patterns in the config speak of the modules by the prefix that the adapter was made with.
    prefix = "model.language_model." if any(".language_model." in own for own in left.values()) else "model."
    spelled = {module: module if of_mtp else prefix + module.removeprefix(family.prefix) for module in candidates}
    stacks = [m for m, shape in candidates.items() if len(shape) == 3 and _is_stack_target(config, spelled[m])]

    loras = {}
    tensors = dict[str, Tensor]()
    for module, shape in candidates.items():
        names = [factor_name(_peft_module(module, stacks), factor) for factor in FACTORS]
        is_target = module in stacks if len(shape) == 3 else _is_target(config, spelled[module])
        if not is_target and (len(shape) == 3 or not any(name in left for name in names)):
            continue
        loras[module] = _lora(config, spelled[module], shape)
        if missing := [name for name in names if name not in left]:
            raise UserError(f"{path} lacks {missing[0]}, which its {CONFIG} calls for. Is it for another model?")
        stored = {own: found[own].float() for own in map(left.pop, names)}
        pair = _pair(stored, loras[module], config, path)
        tensors |= {factor_name(module, factor): tensor for factor, tensor in zip(FACTORS, pair, strict=True)}
    if left:
        problem = f"{path} holds {next(iter(left.values()))}, which is no LoRA factor of a projection of this model"
        raise UserError(f"{problem}. It may be for another model; embeddings, heads and routers cannot be adapted.")
    if not loras:
        raise UserError(f"{path} adapts nothing in the language model.")
    return Adapter(AdapterSpec(loras), tensors)


def _pair(stored: Mapping[str, Tensor], lora: Lora, config: Mapping[str, Any], path: Path) -> tuple[Tensor, Tensor]:
    """A and B in our shapes. Before 0.19, PEFT took an expert's outputs for its inputs and swapped the factors."""
    (*stack, num_outputs, num_inputs), (a, b) = lora.weight, stored.values()
    is_old = bool(re.match(r"0\.1[78]\.", str(config.get("peft_version") or "0.17.")))  # 0.17 wrote no version
    swapped = bool(stack) and (is_old if num_outputs == num_inputs else a.shape[-1] == num_outputs)
    columns, rows = (num_outputs, num_inputs) if swapped else (num_inputs, num_outputs)
    ranks = math.prod(stack) * lora.rank
    for (name, tensor), expected in zip(stored.items(), [(ranks, columns), (rows, ranks)], strict=True):
        if tensor.shape != expected:
            problem = f"{name} is {list(tensor.shape)}, but this model at rank {lora.rank} needs {list(expected)}"
            raise UserError(f"{path}: {problem}. Is it for another model?")
        if not tensor.isfinite().all():
            raise UserError(f"{path}: {name} holds values that are not finite.")
    if stack:
        a = a.unflatten(0, (-1, lora.rank))
        b = b.unflatten(1, (lora.rank, -1)).permute(2, 0, 1)
    return (b.mT, a.mT) if swapped else (a, b)


def read_adapter_config(folder: Path) -> dict[str, Any]:
    config = read_json(path := folder / CONFIG)
    if config.get("peft_type") != "LORA":
        raise UserError(f"{path}: peft_type {config.get('peft_type')!r} is not supported, only 'LORA'.")
    for key, feature in REFUSED.items():
        if config.get(key):
            raise UserError(f"{path} uses {feature} ({key} = {config[key]!r}), which Lockstep cannot honour.")
    if CHANGES_THE_BASE.match(start := str(config.get("init_lora_weights"))):
        raise UserError(
            f"{path}: init_lora_weights = {start!r} changes the base weights. Convert it to plain LoRA first."
        )
    ranks = [config.get("r", 8), *(config.get("rank_pattern") or {}).values()]
    alphas = [config.get("lora_alpha", 8), *(config.get("alpha_pattern") or {}).values()]
    if not all(type(rank) is int and rank > 0 for rank in ranks):
        raise UserError(f"{path}: r and rank_pattern must hold positive whole numbers.")
    if not all(isinstance(alpha, int | float) and math.isfinite(alpha) for alpha in alphas):
        raise UserError(f"{path}: lora_alpha and alpha_pattern must hold finite numbers.")
    patterns = [*(config.get("rank_pattern") or {}), *(config.get("alpha_pattern") or {}), config.get("target_modules")]
    try:
        for pattern in patterns:
            re.compile(pattern if isinstance(pattern, str) else "")
    except re.error as error:
        raise UserError(f"{path}: {error.pattern!r} is not a regular expression ({error}).") from None
    return config


def _read_tensors(folder: Path) -> tuple[Path, dict[str, Tensor]]:
    if (path := folder / WEIGHTS).exists():
        return path, {stored.name: read(stored) for stored in read_header(path)}
    if not (path := folder / PICKLED_WEIGHTS).exists():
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


def _lora(config: Mapping[str, Any], module: str, shape: tuple[int, ...]) -> Lora:
    def setting(key: str, patterns: str) -> Any:
        matches = (v for k, v in (config.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({k})", module))
        return next(matches, config.get(key, 8))

    rank = setting("r", "rank_pattern")
    alpha = float(setting("lora_alpha", "alpha_pattern"))
    # rsLoRA divides by the root of the rank, which is plain LoRA with a larger alpha.
    return Lora(shape, rank, alpha * rank**0.5 if config.get("use_rslora") else alpha)
