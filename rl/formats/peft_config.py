"""Reads PEFT's config: which modules an adapter is for, and how each is scaled."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.rl.errors import UserError
from lockstep.rl.model.adapter import Lora, ends_in
from lockstep.rl.model.geometry import read_json
from lockstep.rl.model.names import Shape

CONFIG = "adapter_config.json"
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
CHANGES_THE_BASE = re.compile("pissa|olora|corda|astra|loftq|lora_ga", re.IGNORECASE)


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


def is_target(config: Mapping[str, Any], module: str) -> bool:
    """Whether the config surely calls for this module. Where it picks layers or excludes some, the tensors decide."""
    targets = config.get("target_modules") or []
    if config.get("layers_to_transform") is not None or config.get("exclude_modules"):
        return False
    if isinstance(targets, str):
        return re.fullmatch(targets, module) is not None
    return any(ends_in(module, target) for target in targets)


def is_stack_target(config: Mapping[str, Any], stack: str) -> bool:
    return any(ends_in(stack, target) for target in config.get("target_parameters") or [])


def lora_of(config: Mapping[str, Any], module: str, shape: Shape) -> Lora:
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
