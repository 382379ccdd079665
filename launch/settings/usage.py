"""The help of the commands that take a run's settings. Each shows the flags that it acts on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass, make_dataclass, replace
from typing import Annotated, Any, Literal, NoReturn, get_type_hints

import tyro
from tyro._docstrings import get_field_docstring

from lockstep.rl.config import Config
from lockstep.rl.redaction import hide_secrets

type Command = Literal["train", "check", "eval", "verify", "policy"]


@dataclass(frozen=True)
class Usage:
    synopsis: str
    description: str
    settings: tuple[str, ...] = ("",)  # by the start of their keys


MODEL = ("model", "revision", "adapter", "other_base", "device")
USAGES: dict[Command, Usage] = {
    "train": Usage(
        "lockstep train [RECIPE]",
        "Train a LoRA adapter by RL. Flags override the recipe. Without --model and --data, the demo runs.",
    ),
    "check": Usage(
        "lockstep check [RECIPE] [--json] [--gpu-memory GIB]",
        "Show what `lockstep train` would do with the same recipe and flags: its prompt, reward, adapter, exports and "
        "memory. It starts no Ray and reads no weights. --json prints the same as data, and --gpu-memory plans for "
        "cards of that many GiB instead of this machine's.",
    ),
    "eval": Usage(
        "lockstep eval [RECIPE|RUN|CHECKPOINT]",
        "Score --model, with or without --adapter, on --eval-data. A run or one of its checkpoints brings its own "
        "settings and adapter, and --adapter None then scores its base.",
        (
            *MODEL,
            "out",
            "eval_data",
            "eval_prompts",
            "eval_samples_per_prompt",
            "eval_pass_reward",
            "eval_temperature",
            "eval_top_",
            "prompt_",
            "label_key",
            "reward",
            "environment",
            "tools",
            "system_prompt",
            "thinking",
            "date",
            "seed",
            "temperature",
            "max_turns",
            "max_prompt_tokens",
            "max_new_tokens",
            "max_restarts",
            "split",
            "weights",
            "timeout",
            "rollout",
        ),
    ),
    "verify": Usage(
        "lockstep verify [RECIPE|RUN|CHECKPOINT]",
        "Check that --model, with or without --adapter, loads as the model that it is: by its perplexity on a built-in "
        "text and by its gap to transformers. The status is 1 if either says that it was misread.",
        MODEL,
    ),
}


def exit_with_help(command: Command, defaults: Config) -> NoReturn:
    usage = USAGES[command]
    shown = _subset(replace(defaults, reward=hide_secrets(defaults.reward)), usage.settings)
    tyro.cli(shown, args=["--help"], prog=usage.synopsis, description=usage.description)
    raise AssertionError("tyro exits after the help")


def _subset(defaults: Config, starts: Sequence[str]) -> type:
    """A dataclass with some of the settings, their help and these defaults."""
    hints = get_type_hints(Config)
    chosen: list[Any] = []
    for name in (setting.name for setting in fields(Config) if setting.name.startswith(tuple(starts))):
        value = getattr(defaults, name)
        text = None if is_dataclass(value) else get_field_docstring(Config, name, ())
        chosen.append((name, Annotated[hints[name], tyro.conf.arg(help=text)], field(default=value)))
    return make_dataclass("Settings", chosen, frozen=True)
