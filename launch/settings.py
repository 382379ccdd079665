"""From a command line to a run's settings: the defaults, then the recipe, then the flags."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import tyro

from rl.config import Config, LoraConfig, RolloutConfig, flatten, read_recipe, to_table, validate
from rl.errors import UserError
from rl.rewards.scoring import resolve_reward

RECIPES = Path(__file__).parent / "recipes"
# Settings that say how a run is carried out and watched, not what it learns.
SAME_EXPERIMENT = (
    *("steps", "save_every", "eval_", "timeout", "reward_timeout", "device", "weights"),
    *("trainer.tokens_per_batch", "trainer.recompute", "rollout.", "wandb."),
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


def parse_settings(arguments: Sequence[str]) -> Config:
    """Paths come back absolute. `model` and `data` stay None for the demo, which makes its own."""
    config = _parse(arguments, Config())
    if config.model is None and config.data is None:
        config = _parse(arguments, DEMO)
    elif config.data is None:
        raise UserError("--model needs --data, a JSONL file of prompts. Leave both out for the demo.")
    elif config.model is None:
        raise UserError("--data needs --model, a checkpoint folder or a hub id. Leave both out for the demo.")
    targets = tuple(name for group in config.lora.targets for name in group.split(",") if name)
    config = replace(config, lora=replace(config.lora, targets=targets))
    validate(config)
    is_local = config.model is not None and Path(_absolute(config.model)).exists()
    config = replace(
        config,
        model=_absolute(config.model) if config.model and is_local else config.model,
        adapter=config.adapter and _absolute(config.adapter),
        data=config.data and _absolute(config.data),
        eval_data=tuple(map(_absolute, config.eval_data)),
        reward=resolve_reward(config.reward),
    )
    return replace(config, out=str((_lasting_directory() / _expanded(config.out or _default_out(config))).resolve()))


def _parse(arguments: Sequence[str], defaults: Config) -> Config:
    if arguments and not arguments[0].startswith("-"):
        recipe, arguments = _find_recipe(arguments[0]), arguments[1:]
        defaults = read_recipe(recipe, defaults)
        if recipe.name == "config.toml" and recipe.with_name("run.json").exists():
            defaults = replace(defaults, out=_absolute(str(recipe.parent)))  # the run may have been moved or copied
    config = tyro.cli(Config, args=arguments, default=defaults, prog="lockstep train [RECIPE.toml]")
    if config.adapter and config.lora != defaults.lora:
        raise UserError("--adapter brings its own modules, ranks and scales. Leave out the --lora flags.")
    return config


def _find_recipe(name: str) -> Path:
    shipped = {path.stem: path for path in sorted(RECIPES.glob("*.toml"))}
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


def _default_out(config: Config) -> str:
    """Another experiment gets another folder, so trying a flag never resumes, or finds finished, some other run."""
    defaults, own = (flatten(to_table(c)) for c in (Config() if config.model else DEMO, config))
    changed = sorted((k, v) for k, v in own.items() if v != defaults.get(k) and not k.startswith(SAME_EXPERIMENT))
    suffix = "-" + hashlib.sha256(repr(changed).encode()).hexdigest()[:6] if changed else ""
    name = f"{Path(config.model).name}-{Path(config.data).stem}" if config.model and config.data else "demo"
    return f"runs/{name}{suffix}"


def _lasting_directory() -> Path:
    """With `ray job submit --working-dir`, the working directory is a copy that Ray deletes."""
    is_uploaded = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "working_dir_files" in Path.cwd().parts
    return Path.home() / "lockstep" if is_uploaded else Path.cwd()
