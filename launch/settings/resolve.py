"""From a command line to a run's settings: the defaults, then the recipe, then the flags."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import tyro

from lockstep.launch.settings.miles_flags import MILES_FLAGS
from lockstep.launch.settings.recipe_files import merge, read_recipe
from lockstep.launch.settings.usage import USAGES, Command, exit_with_help
from lockstep.rl.backslashes import check_backslashes
from lockstep.rl.config import OPERATIONAL, Config, LoraConfig, PolicyConfig, RolloutConfig, flatten, validate
from lockstep.rl.data import data_name, resolve_data
from lockstep.rl.errors import UserError
from lockstep.rl.rewards.loading import resolve_spec
from lockstep.rl.rewards.scoring import resolve_reward

RECIPES = Path(__file__).parents[1] / "recipes"
FORMAT_1_TARGETS = ("all-linear",)
DEMO = Config(
    reward="lockstep.launch.demo.task:reward",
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


def parse_settings(arguments: Sequence[str], command: Command = "train") -> Config:
    has_recipe = bool(arguments) and not arguments[0].startswith("-")
    recipe = arguments[0] if has_recipe else None
    flags = arguments[1:] if has_recipe else arguments
    for name in (argument.partition("=")[0] for argument in flags):
        if ours := MILES_FLAGS.get(name.replace("_", "-")):
            raise UserError(f"{name} is a flag of Miles. Here: {ours.replace('`', '')}.")
    check_backslashes("A flag", flags)
    flags = [flag.capitalize() if flag in ("true", "false") else flag for flag in flags]  # as recipes spell them

    def with_flags(defaults: Config) -> Config:
        if "--help" in flags or "-h" in flags:
            exit_with_help(command, defaults)
        return tyro.cli(Config, args=flags, default=defaults, prog=USAGES[command].synopsis)

    return _settle(command, recipe, with_flags)


def settings_from(command: Command, recipe: str | None, table: Mapping[str, Any]) -> Config:
    if command == "policy":
        _refuse_settings_of_a_task(table)
    return _settle(command, recipe, lambda defaults: merge(defaults, table))


def _refuse_settings_of_a_task(table: Mapping[str, Any]) -> None:
    of_a_task = {field.name for field in fields(Config)} - {field.name for field in fields(PolicyConfig)}
    for key in table:
        if key in of_a_task:
            raise UserError(
                f"{key} has no effect on a Policy, so leave it out. "
                "A Policy takes the settings of the model, its adapter, the chat template, sampling and the cluster."
            )


def _settle(command: Command, recipe: str | None, override: Callable[[Config], Config]) -> Config:
    """Paths come back absolute. `model` and `data` stay None for the demo, which makes its own."""
    config = _layered(command, Config(), recipe, override)
    if command == "policy":
        config = Config(**{field.name: getattr(config, field.name) for field in fields(PolicyConfig)})
        if config.model is None:
            raise UserError("A Policy needs `model`, a checkpoint folder or a hub id.")
    trains = command in ("train", "check")
    if command == "train" and config.model is None and config.data is None:
        config = _layered(command, DEMO, recipe, override)
    elif config.model is None:
        who = "--data" if command == "train" else f"lockstep {command}"
        raise UserError(f"{who} needs --model, a checkpoint folder or a hub id.")
    elif command == "eval" and not config.eval_data:
        raise UserError("lockstep eval needs --eval-data, the prompts to score on.")
    elif trains and config.data is None:
        raise UserError("--model needs --data, a file of prompts. `lockstep train` alone runs the demo.")
    targets = tuple(name for group in config.lora.targets for name in group.split(",") if name)
    config = replace(config, lora=replace(config.lora, targets=targets))
    validate(config)
    is_local = config.model is not None and Path(_absolute(config.model)).exists()
    config = replace(
        config,
        model=_absolute(config.model) if config.model and is_local else config.model,
        adapter=config.adapter and _absolute(config.adapter),
        data=resolve_data(config.data) if config.data and trains else None,
        eval_data=tuple(map(resolve_data, config.eval_data)),
        reward=resolve_reward(config.reward),
        environment=config.environment and resolve_spec(config.environment),
        tools=config.tools and _absolute(config.tools),
    )
    if command == "policy":
        return config
    out = config.out or _default_out(config, command)
    return replace(config, out=str((_lasting_directory() / _expanded(out)).resolve()))


def _layered(command: Command, defaults: Config, recipe: str | None, override: Callable[[Config], Config]) -> Config:
    only_reads = command in ("eval", "verify", "policy")
    if recipe is not None and Path(recipe, "state.json").is_file():
        if not only_reads:
            raise UserError(f"{recipe} is a checkpoint. Name its run to resume that, or start from it with --adapter.")
        defaults = replace(_settings_of_checkpoint(Path(recipe), defaults), out=None, adapter=recipe)
    elif recipe is not None:
        path = _find_recipe(recipe)
        defaults = read_recipe(path, defaults)
        is_of_a_run = path.name == "config.toml" and path.with_name("run.json").exists()
        if only_reads:  # a recipe's folder is for training, and a run's adapter is what there is to score
            adapter = str(path.with_name("adapter")) if is_of_a_run else defaults.adapter
            defaults = replace(defaults, out=None, adapter=adapter)
        elif is_of_a_run:
            defaults = replace(defaults, out=_absolute(str(path.parent)))  # the run may have been moved or copied
    if only_reads and recipe is not None and _is_stored(Path(recipe)):  # it was said of the run's starting adapter
        defaults = replace(defaults, other_base=False)
    config = override(defaults)
    if config.adapter and config.lora != defaults.lora and command not in ("eval", "verify"):
        raise UserError("--adapter brings its own modules, ranks and scales. Leave out the --lora flags.")
    if defaults.model not in (None, config.model) and config.revision == defaults.revision:
        config = replace(config, revision=None)  # it was the other model's
    return config


def _is_stored(recipe: Path) -> bool:
    """Whether a recipe is a run's own settings."""
    folder = recipe.parent if recipe.name == "config.toml" else recipe
    return (folder / "run.json").is_file() or (folder / "state.json").is_file()


def _settings_of_checkpoint(path: Path, defaults: Config) -> Config:
    from lockstep.rl.formats.run_checkpoint import DamagedCheckpoint, read_state  # it imports torch

    try:
        return merge(defaults, read_state(path).settings)
    except DamagedCheckpoint as reason:
        raise UserError(f"{path} is damaged: {reason}. Name another checkpoint.") from None


def _find_recipe(name: str) -> Path:
    shipped = {path.stem: path for path in sorted(RECIPES.glob("*.toml"))}
    if Path(name, "run.json").is_file():
        return Path(name, "config.toml")
    if Path(name).is_file() or name.endswith(".toml"):
        return Path(name)
    if name not in shipped:
        raise UserError(f"{name} is neither a recipe file nor one of {', '.join(shipped)}.")
    return shipped[name]


def _expanded(path: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise UserError(f"{path} starts with the home folder of a user who does not exist.") from None


def _absolute(path: str) -> str:
    return str(_expanded(path).absolute())


def _default_out(config: Config, command: Command) -> str:
    """Another experiment gets another folder, so trying a flag never resumes, or finds finished, some other run."""
    if config.lora.targets == FORMAT_1_TARGETS:  # as the default, they were no part of a folder's name
        unnamed = _default_out(replace(config, lora=replace(config.lora, targets=LoraConfig.targets)), command)
        if _stored_targets(_lasting_directory() / unnamed) == FORMAT_1_TARGETS:
            return unnamed
    defaults = flatten(asdict(Config() if config.model else DEMO))
    ignored = OPERATIONAL if command == "eval" else (*OPERATIONAL, "eval_", "revision")
    changed = [
        (key, list(value) if isinstance(value, tuple) else value)
        for key, value in sorted(flatten(asdict(config)).items())
        if value not in (None, defaults[key]) and not key.startswith(ignored)
    ]
    described = repr(changed)
    if _is_uploaded():  # the copy's path changes with the head's session and with any file in it
        described = described.replace(f"{Path.cwd()}/", "")
    suffix = "-" + hashlib.sha256(described.encode()).hexdigest()[:6] if changed else ""
    name = f"{Path(config.model).name}-{data_name(config.data) if config.data else 'eval'}" if config.model else "demo"
    return f"runs/{name}{suffix}"


def _stored_targets(run: Path) -> tuple[str, ...] | None:
    return read_recipe(run / "config.toml", Config()).lora.targets if (run / "config.toml").is_file() else None


def _is_uploaded() -> bool:
    """With `ray job submit --working-dir`, the working directory is a copy that Ray deletes."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "working_dir_files" in Path.cwd().parts


def _lasting_directory() -> Path:
    return Path.home() / "lockstep" if _is_uploaded() else Path.cwd()
