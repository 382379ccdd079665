"""Reads a run's settings from the command line, with tyro.

Each of these commands accepts every setting, so that one line of flags serves them all. Its help is that of its class
below, which has only the settings that the command acts on.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

import tyro
from tyro.conf import Suppress

from lockstep.launch.settings.peer_settings import refuse_peers_setting
from lockstep.launch.settings.switches import respell_switches
from lockstep.launch.settings.validation import merge, setting_types, with_one_length
from lockstep.rl.backslashes import check_backslashes
from lockstep.rl.config import (
    ChatConfig,
    ClusterConfig,
    Config,
    DataConfig,
    EvalConfig,
    LoraConfig,
    ModelConfig,
    MtpConfig,
    OutputConfig,
    PolicyConfig,
    RewardConfig,
    SamplingConfig,
    ScheduleConfig,
    SftConfig,
    TrainerConfig,
    flag,
    narrow,
    without_secrets,
)
from lockstep.rl.endpoint.limits import Limits

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TrainHelp(Config):
    """Train a LoRA adapter by RL. Flags override the recipe. Without --model and --data, the demo runs."""


@dataclass(frozen=True, kw_only=True)
class SftHelp(
    ClusterConfig,
    OutputConfig,
    EvalConfig,
    SamplingConfig,
    RewardConfig,
    ScheduleConfig,
    ChatConfig,
    SftConfig,
    DataConfig,
    ModelConfig,
):
    """Fine-tune a LoRA adapter on the assistant's turns in --data, and measure the loss on --eval-data. With a --reward
    it also starts a sampler, and scores responses to those prompts."""

    method: Suppress[Literal["rl", "sft"]] = "sft"


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print the findings as JSON."""


@dataclass(frozen=True, kw_only=True)
class CheckHelp(Config, CheckOptions):
    """Show what `lockstep train`, or with --method sft `lockstep sft`, would do with the same recipe and flags: its
    prompt, reward, adapter, exports and memory. It starts no Ray and reads no weights."""


@dataclass(frozen=True, kw_only=True)
class EvalHelp(PolicyConfig, EvalConfig, RewardConfig, DataConfig, ModelConfig):
    """Score --model, with or without --adapter, on --eval-data. A run or one of its checkpoints brings its own settings
    and adapter, and --adapter None then scores its base."""

    out: str | None = None
    """The folder for the samples and the scores. By default one under runs/, named after the other settings."""
    data: Suppress[tuple[str, ...]] = ()
    eval_every: Suppress[int] = 0
    placement: Suppress[Literal["auto", "shared", "separate"]] = "auto"
    lora: Suppress[LoraConfig] = field(default_factory=LoraConfig)
    mtp: Suppress[MtpConfig] = field(default_factory=MtpConfig)
    trainer: Suppress[TrainerConfig] = field(default_factory=TrainerConfig)


@dataclass(frozen=True, kw_only=True)
class VerifyHelp(ModelConfig):
    """Check that --model, with or without --adapter, loads as the model that it is: by its perplexity on a built-in
    text and by its gap to transformers. The status is 1 if either says that it was misread."""

    device: Literal["auto", "cuda", "cpu"] = "auto"
    """auto is cuda if this machine has a GPU."""
    lora: Suppress[LoraConfig] = field(default_factory=LoraConfig)
    mtp: Suppress[MtpConfig] = field(default_factory=MtpConfig)


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    host: str = "127.0.0.1"
    """The address to listen on. Any but a loopback one needs a key, in LOCKSTEP_API_KEY."""
    port: int = 8000
    """The port to listen on; 0 takes any free one."""
    name: str | None = None
    """The model's name in the API. By default that of the run, or else of --adapter or --model."""
    max_open_requests: int = Limits.max_open_requests
    """How many requests may be running or waiting, each counted once for every choice. More get a 429."""


@dataclass(frozen=True, kw_only=True)
class ServeHelp(ClusterConfig, SamplingConfig, ChatConfig, ModelConfig, ServeOptions):
    """Answer OpenAI's API with --model, with or without --adapter. A run, its best/ or one of its checkpoints brings
    its own adapter, and its chat and sampling settings are then the requests' defaults."""

    max_prompt_tokens: int = 0
    """This and --max-new-tokens add up to the context, which a request may divide in any way."""
    max_new_tokens: int = 0
    """The longest response to a request without max_tokens."""
    temperature: float = 1.0
    """For a request that names none."""
    stop: tuple[str, ...] = ()
    """Stop strings for every request, beside its own."""
    tools: str | None = None
    """A JSON file of tool schemas, for a request that has no tools."""
    seed: Suppress[int] = 0
    placement: Suppress[Literal["auto", "shared", "separate"]] = "auto"
    lora: Suppress[LoraConfig] = field(default_factory=LoraConfig)
    mtp: Suppress[MtpConfig] = field(default_factory=MtpConfig)
    trainer: Suppress[TrainerConfig] = field(default_factory=TrainerConfig)


HELP: dict[str, type] = {
    "train": TrainHelp,
    "sft": SftHelp,
    "check": CheckHelp,
    "eval": EvalHelp,
    "verify": VerifyHelp,
    "serve": ServeHelp,
}


def apply_flags(defaults: Config, flags: Sequence[str], command: str) -> Config:
    """Return `defaults` with the flags in their place. Exits after --help, and on a flag that cannot be parsed."""
    names = [argument.partition("=")[0] for argument in flags if argument.startswith("--")]
    ours = set(map(flag, setting_types()))
    for name in names:
        if name.replace("_", "-") not in ours:
            refuse_peers_setting(name, is_flag=True)
    check_backslashes("A flag", flags)
    recipes = "RECIPE|RUN|CHECKPOINT" if command in ("eval", "verify", "serve") else "RECIPE"
    synopsis = f"lockstep {command} [{recipes}]"
    if "--help" in flags or "-h" in flags:
        shown: object = narrow(without_secrets(defaults), HELP[command])
        tyro.cli(HELP[command], args=["--help"], default=shown, prog=synopsis)
    parsed = tyro.cli(Config, args=respell_switches(flags), default=defaults, prog=synopsis)
    checked = merge(parsed, {})  # tyro checks no range
    return with_one_length(checked, [name.removeprefix("--") for name in names])


def warn_of_repeated_lists(flags: Sequence[str]) -> None:
    """A later flag overrides an earlier one, as scripts rely on. For a list, the user may have meant to add to it."""
    names = [argument.partition("=")[0].replace("_", "-") for argument in flags]
    for name in (flag(key) for key, hint in setting_types().items() if ... in get_args(hint)):
        if names.count(name) > 1:
            log.warning("Only the last %s counts. For several values, write %s A B.", name, name)
