"""From a command line to a run's settings: the defaults, then the recipe, then the flags."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import tyro

from launch.miles_flags import MILES_FLAGS
from rl.config import Config, LoraConfig, RolloutConfig, flatten, to_table, validate
from rl.data import data_name, resolve_data
from rl.errors import UserError
from rl.recipes import merge, read_recipe
from rl.rewards.loading import resolve_spec
from rl.rewards.scoring import resolve_reward

type Command = Literal["train", "check", "eval"]

RECIPES = Path(__file__).parent / "recipes"
# Settings that say how a run is carried out and watched, not what it learns.
SAME_EXPERIMENT = (
    *(
        "steps",
        "save_every",
        "eval_",
        "timeout",
        "reward_timeout",
        "reward_workers",
        "reward_max_failures",
        "device",
        "weights",
    ),
    *("trainer.tokens_per_batch", "trainer.recompute", "rollout.", "wandb."),
    *("trainer.dp", "trainer.tp", "trainer.pp", "trainer.ep", "trainer.resource"),
    *("split", "placement", "max_restarts", "stale_check_share"),
)
DEMO = Config(
    reward="launch.demo:reward",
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
    recipe, flags = (arguments[0], arguments[1:]) if has_recipe else (None, arguments)
    for name in (argument.partition("=")[0] for argument in flags):
        if ours := MILES_FLAGS.get(name.replace("_", "-")):
            raise UserError(f"{name} is a flag of Miles. Here: {ours.replace('`', '')}.")
    flags = [flag.capitalize() if flag in ("true", "false") else flag for flag in flags]  # as recipes spell them
    prog = f"lockstep {command} [RECIPE.toml]" + (" [--json] [--gpu-memory GIB]" if command == "check" else "")
    return _settle(command, recipe, lambda defaults: tyro.cli(Config, args=flags, default=defaults, prog=prog))


def settings_from(command: Command, recipe: str | None, table: Mapping[str, Any]) -> Config:
    return _settle(command, recipe, lambda defaults: merge(defaults, table))


def _settle(command: Command, recipe: str | None, override: Callable[[Config], Config]) -> Config:
    """Paths come back absolute. `model` and `data` stay None for the demo, which makes its own."""
    config = _layered(command, Config(), recipe, override)
    if command == "train" and config.model is None and config.data is None:
        config = _layered(command, DEMO, recipe, override)
    elif config.model is None:
        who = "--data" if command == "train" else f"lockstep {command}"
        raise UserError(f"{who} needs --model, a checkpoint folder or a hub id.")
    elif command == "eval" and not config.eval_data:
        raise UserError("lockstep eval needs --eval-data, the prompts to score on.")
    elif command != "eval" and config.data is None:
        raise UserError("--model needs --data, a file of prompts. `lockstep train` alone runs the demo.")
    targets = tuple(name for group in config.lora.targets for name in group.split(",") if name)
    config = replace(config, lora=replace(config.lora, targets=targets))
    validate(config)
    is_local = config.model is not None and Path(_absolute(config.model)).exists()
    config = replace(
        config,
        model=_absolute(config.model) if config.model and is_local else config.model,
        adapter=config.adapter and _absolute(config.adapter),
        data=resolve_data(config.data) if config.data and command != "eval" else None,
        eval_data=tuple(map(resolve_data, config.eval_data)),
        reward=resolve_reward(config.reward),
        environment=config.environment and resolve_spec(config.environment),
        tools=config.tools and _absolute(config.tools),
    )
    out = config.out or _default_out(config, command)
    return replace(config, out=str((_lasting_directory() / _expanded(out)).resolve()))


def _layered(command: Command, defaults: Config, recipe: str | None, override: Callable[[Config], Config]) -> Config:
    if recipe is not None:
        path = _find_recipe(recipe)
        defaults = read_recipe(path, defaults)
        is_of_a_run = path.name == "config.toml" and path.with_name("run.json").exists()
        if command == "eval":  # a recipe's folder is for training, and a run's adapter is what there is to score
            adapter = str(path.with_name("adapter")) if is_of_a_run else defaults.adapter
            defaults = replace(defaults, out=None, adapter=adapter)
        elif is_of_a_run:
            defaults = replace(defaults, out=_absolute(str(path.parent)))  # the run may have been moved or copied
    config = override(defaults)
    if config.adapter and config.lora != defaults.lora and command != "eval":
        raise UserError("--adapter brings its own modules, ranks and scales. Leave out the --lora flags.")
    return config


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
    defaults, own = (flatten(to_table(c)) for c in (Config() if config.model else DEMO, config))
    ignored = tuple(key for key in SAME_EXPERIMENT if (command, key) != ("eval", "eval_"))
    changed = sorted((k, v) for k, v in own.items() if v != defaults.get(k) and not k.startswith(ignored))
    suffix = "-" + hashlib.sha256(repr(changed).encode()).hexdigest()[:6] if changed else ""
    name = f"{Path(config.model).name}-{data_name(config.data) if config.data else 'eval'}" if config.model else "demo"
    return f"runs/{name}{suffix}"


def _lasting_directory() -> Path:
    """With `ray job submit --working-dir`, the working directory is a copy that Ray deletes."""
    is_uploaded = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "working_dir_files" in Path.cwd().parts
    return Path.home() / "lockstep" if is_uploaded else Path.cwd()
