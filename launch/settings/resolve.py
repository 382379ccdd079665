"""Works out a command's settings: the defaults, then the recipe, then the flags or keywords."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from lockstep.launch.settings.flags import apply_flags, warn_of_repeated_lists
from lockstep.launch.settings.paths import out_folder, with_absolute_inputs
from lockstep.launch.settings.peer_settings import refuse_peers_setting
from lockstep.launch.settings.recipe_files import (
    RECIPES,
    check_strings,
    find_recipe,
    is_of_a_run,
    merge_stored,
    read_recipe,
)
from lockstep.launch.settings.validation import check_combination, merge, refuse_sampling_settings
from lockstep.rl.config import Config, LoraConfig, PolicyConfig, RolloutConfig, narrow
from lockstep.rl.errors import UserError
from lockstep.rl.formats.stored_settings import CONFIG

type Command = Literal["train", "sft", "check", "eval", "verify", "serve", "policy"]
type Override = Callable[[Config], Config]

RUN_COMMANDS = ("train", "sft", "check")  # they go on with a run that is their recipe; the others only read it
DEMO = Config(
    reward=("lockstep.launch.demo.task:reward",),
    steps=80,
    prompts_per_step=16,
    max_prompt_tokens=32,
    max_new_tokens=6,
    lr=2e-3,
    save_every=20,
    eval_every=20,
    lora=LoraConfig(rank=8, alpha=8.0),
    rollout=RolloutConfig(max_batch=128),
)
SFT_DEFAULTS = Config(method="sft", reward=(), epochs=1.0, lr=1e-4, lr_decay="linear", eval_every=100, save_every=100)
AGENT_TURNS = 100  # an agent has its own limit, which this should seldom undercut
# Partial rollouts decode several steps' responses together.
PARTIAL_ROLLOUT = RolloutConfig(max_batch=(1 + Config.max_wait_steps) * RolloutConfig.max_batch)
SERVE_DEFAULTS = Config(max_prompt_tokens=24576, max_new_tokens=8192, rollout=RolloutConfig(max_batch=256))


def parse_settings(arguments: Sequence[str], command: Command = "train") -> Config:
    """The settings of a command line, which may begin with a recipe."""
    for previous, argument in pairwise(["", *arguments]):
        name, equals, _ = argument.partition("=")
        if equals and "." in name and not name.startswith("-") and not previous.startswith("--"):  # verl's form
            refuse_peers_setting(name, is_flag=True)
    has_recipe = bool(arguments) and not arguments[0].startswith("-")
    recipe = arguments[0] if has_recipe else None
    flags = arguments[1:] if has_recipe else arguments
    warn_of_repeated_lists(flags)
    return _resolve(command, recipe, lambda defaults: apply_flags(defaults, flags, command))


def settings_from(command: Command, recipe: str | None, keywords: Mapping[str, Any]) -> Config:
    """The settings of a call from Python. For a policy, those outside `PolicyConfig` are at their defaults."""
    check_strings(keywords)
    if command == "policy":
        _refuse_settings_of_a_task(keywords)
    return _resolve(command, recipe, lambda defaults: merge(defaults, keywords))


def settings_of_adapter(folder: Path) -> Config | None:
    """What an adapter was trained with, if it is a checkpoint, or lies in a run or in a folder of `Policy.save`."""
    run = folder.resolve().parent
    if (folder / "state.json").is_file():
        return merge_stored(Config(), _settings_of_checkpoint(folder))
    if (run / "checkpoint" / "state.json").is_file():
        return merge_stored(Config(), _settings_of_checkpoint(run / "checkpoint"))
    return read_recipe(run / CONFIG, Config()) if is_of_a_run(run / CONFIG) else None


def _resolve(command: Command, recipe: str | None, override: Override) -> Config:
    """Layer and check the settings. The demo has no `model` and no `data`, since it makes its own."""
    config = _layered(command, {"sft": SFT_DEFAULTS, "serve": SERVE_DEFAULTS}.get(command, Config()), recipe, override)
    if command == "sft" and config.method != "sft":
        raise UserError("These settings are for RL. To fine-tune the result of a run, name it with --adapter.")
    is_demo = config.method == "rl" and command == "train" and config.model is None and not config.data
    if is_demo:
        config = _layered(command, DEMO, recipe, override)
    else:
        if (defaults := _defaults_for(command, config)) != Config():
            config = _layered(command, defaults, recipe, override)
        _require_inputs(command, config)
    if command not in RUN_COMMANDS:
        config = replace(config, data=())
    if command in ("policy", "serve"):
        config = narrow(narrow(config, PolicyConfig), Config)
    targets = tuple(name for group in config.lora.targets for name in group.split(",") if name)
    config = replace(config, lora=replace(config.lora, targets=targets))
    # Turning partial rollouts off names the same run as no flag, whatever a recipe or a run had set for them.
    if config.partial_rollouts is False:
        config = replace(config, partial_rollouts=None, span_tokens=None, max_wait_steps=Config.max_wait_steps)
    check_combination(config)
    config = with_absolute_inputs(config)
    if command in ("policy", "serve"):
        return config
    return replace(config, out=out_folder(config, DEMO if is_demo else Config(), is_evaluation=command == "eval"))


def _defaults_for(command: Command, config: Config) -> Config:
    """Return the defaults that follow from the other settings."""
    if command == "serve":
        return SERVE_DEFAULTS
    defaults = SFT_DEFAULTS if config.method == "sft" else Config()
    if config.agent:
        defaults = replace(defaults, max_turns=AGENT_TURNS)
    if config.method == "sft":
        return defaults
    if config.partial_rollouts and command in RUN_COMMANDS:
        defaults = replace(defaults, rollout=PARTIAL_ROLLOUT)
    if config.has_teacher or config.agent:
        defaults = replace(defaults, reward=())
    return defaults


def _layered(command: Command, defaults: Config, recipe: str | None, override: Override) -> Config:
    if recipe is not None:
        defaults = _with_recipe(command, defaults, recipe)
    config = override(defaults)
    if config.adapter and config.lora != defaults.lora and command not in ("eval", "verify", "serve"):
        raise UserError("--adapter brings its own modules, ranks and scales. Leave out the --lora flags.")
    if defaults.model not in (None, config.model) and config.revision == defaults.revision:
        config = replace(config, revision=None)  # it was the other model's
    if defaults.teacher not in (None, config.teacher) and config.teacher_revision == defaults.teacher_revision:
        config = replace(config, teacher_revision=None)
    if config.teacher_coef not in (defaults.teacher_coef, Config.teacher_coef) and not config.has_teacher:
        raise UserError("--teacher-coef needs --teacher or --teacher-adapter.")
    if command in RUN_COMMANDS and config.method == "sft" and not config.has_reward:
        refuse_sampling_settings(config, defaults)
    return config


def _with_recipe(command: Command, defaults: Config, recipe: str) -> Config:
    """Apply a recipe, a run, or a run's checkpoint or adapter. A command that only reads a run leaves its folder."""
    if Path(recipe, "checkpoint", "state.json").is_file():  # as `Policy.save` writes it
        recipe = str(Path(recipe, "checkpoint"))
    if Path(recipe, "state.json").is_file():
        if command in RUN_COMMANDS:
            raise UserError(f"{recipe} is a checkpoint. Name its run to resume that, or start from it with --adapter.")
        stored = merge_stored(defaults, _settings_of_checkpoint(Path(recipe)))
        return _with_trained_adapter(command, stored, Path(recipe))
    if Path(recipe, "adapter_config.json").is_file() and Path(recipe).resolve().with_name("run.json").is_file():
        if command in RUN_COMMANDS:
            raise UserError(f"{recipe} is an adapter. Name its run to resume that, or start from it with --adapter.")
        stored = read_recipe(Path(recipe).resolve().with_name(CONFIG), defaults)
        return _with_trained_adapter(command, stored, Path(recipe))
    path = find_recipe(recipe)
    config = read_recipe(path, defaults)
    if path.parent == RECIPES and defaults.method == "sft":  # their rate is RL's, and they would drop all reasoning
        config = replace(config, lr=defaults.lr, thinking=defaults.thinking)
    if path.parent == RECIPES and command == "serve":
        config = _with_room_to_serve(config)
    if not is_of_a_run(path):
        return config if command in RUN_COMMANDS else replace(config, out=None)
    if command in RUN_COMMANDS:
        return replace(config, out=str(path.parent.absolute()))  # the run may have been moved or copied
    return _with_trained_adapter(command, config, path.with_name("adapter"))


def _with_trained_adapter(command: Command, config: Config, adapter: Path) -> Config:
    """Use a run's result as --adapter. The run's --other-base was said of the adapter that it started from."""
    config = replace(config, adapter=str(adapter), other_base=False, out=None)
    return _with_room_to_serve(config) if command == "serve" else config


def _with_room_to_serve(run: Config) -> Config:
    """Lift the limits that a run has for the sake of its trainer and its data."""
    max_batch = max(run.rollout.max_batch, SERVE_DEFAULTS.rollout.max_batch)
    return replace(
        run,
        max_prompt_tokens=max(run.max_prompt_tokens, SERVE_DEFAULTS.max_prompt_tokens),
        max_new_tokens=max(run.max_new_tokens, SERVE_DEFAULTS.max_new_tokens),
        rollout=replace(run.rollout, max_batch=max_batch, cache_tokens=None, memory_fraction=None),
    )


def _settings_of_checkpoint(path: Path) -> dict[str, Any]:
    from lockstep.rl.formats.run_checkpoint import DamagedCheckpoint, read_state  # it imports torch

    try:
        return read_state(path).settings
    except DamagedCheckpoint as reason:
        raise UserError(f"{path} is damaged: {reason}. Name another checkpoint.") from None


def _require_inputs(command: Command, config: Config) -> None:
    if config.model is None:
        subject = {"train": "--data", "policy": "A Policy"}.get(command, f"lockstep {command}")
        setting = "`model`" if command == "policy" else "--model"
        raise UserError(f"{subject} needs {setting}, a checkpoint folder or a hub id.")
    if command == "eval" and not config.eval_data:
        raise UserError("lockstep eval needs --eval-data, the prompts to score on.")
    if command in RUN_COMMANDS and config.method == "sft" and not any(config.data):
        raise UserError("SFT needs --data, a file of conversations, or of prompts and completions.")
    if command in RUN_COMMANDS and not any(config.data):
        raise UserError("--model needs --data, a file of prompts. `lockstep train` alone runs the demo.")


def _refuse_settings_of_a_task(keywords: Mapping[str, Any]) -> None:
    of_a_task = {field.name for field in fields(Config)} - {field.name for field in fields(PolicyConfig)}
    for key in keywords:
        if key in of_a_task:
            raise UserError(
                f"{key} has no effect on a Policy, so leave it out. "
                "A Policy takes the settings of the model, its adapter, the chat template, sampling and the cluster."
            )
