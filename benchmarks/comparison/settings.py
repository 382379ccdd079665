"""The settings that the command line passes on to Lockstep's sides and to stock SGLang's."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from lockstep.launch.settings.validation import merge
from lockstep.rl.config import Config, flag
from lockstep.rl.errors import UserError

type Settings = Mapping[str, Any]

# Lockstep's settings, or their prefixes, that would give its sides another work than the peers'.
SET_BY_THE_WORK = (
    "model",
    "adapter",
    "lora.",
    "data",
    "out",
    "reward",
    "environment",
    "steps",
    "prompts_per_step",
    "samples_per_prompt",
    "max_prompt_tokens",
    "max_new_tokens",
    "temperature",
    "partial_rollouts",
    "device",
)


def stock_settings(given: Sequence[str]) -> Settings:
    settings = _parse("--stock", given)
    if name := next((name for name in settings if name in ("disable_cuda_graph", "disable_prefill_cuda_graph")), None):
        raise UserError(
            f"SGLang would keep its prefill graphs despite {name}. Pass cuda_graph_backend_prefill=disabled."
        )
    return settings


def lockstep_settings(given: Sequence[str]) -> Settings:
    """Read and check Lockstep's settings, and return them by dotted key."""
    settings = _parse("--lockstep", given)
    for key in settings:
        section, dot, _ = key.partition(".")
        if section + dot in SET_BY_THE_WORK:
            raise UserError(f"The benchmark sets {key} itself, so that all sides do the same work.")
    as_config(settings)
    return settings


def as_config(settings: Settings) -> Config:
    """Return Lockstep's defaults with these settings in their place."""
    table: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (table.setdefault(section, {}) if section else table)[name] = value
    return merge(Config(), table)


def as_flags(settings: Settings) -> list[str]:
    """Spell settings as `lockstep train` takes them."""
    flags = []
    for key, value in settings.items():
        if isinstance(value, list | tuple):
            flags += [flag(key), *map(str, value)]
        else:
            flags += [flag(key), str(value)]
    return flags


def _parse(option: str, given: Sequence[str]) -> dict[str, Any]:
    """Read NAME=VALUE pairs. A value is a Python literal, `true`, `false`, or else a string."""
    settings: dict[str, Any] = {}
    for setting in given:
        name, equals, text = setting.partition("=")
        if not equals:
            raise UserError(f"{option} {name} has no value. Write it as NAME=VALUE.")
        try:
            value = ast.literal_eval(text.title() if text in ("true", "false") else text)
        except (ValueError, SyntaxError):
            value = text
        settings[name.replace("-", "_")] = value
    return settings
