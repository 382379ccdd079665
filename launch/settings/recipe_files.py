"""Finds and reads recipes: TOML files of settings, among them each run's config.toml."""

import logging
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.launch.settings.validation import merge
from lockstep.rl.backslashes import check_backslashes
from lockstep.rl.config import Config, flatten
from lockstep.rl.errors import UserError
from lockstep.rl.files import read_lines
from lockstep.rl.formats.stored_settings import CONFIG, from_stored

log = logging.getLogger(__name__)

RECIPES = Path(__file__).parents[1] / "recipes"
BAD_ESCAPES = ("Unescaped '\\'", "Invalid hex value")  # tomllib's words for \sqrt and \underline


def find_recipe(name: str) -> Path:
    """The file that RECIPE stands for: a run's settings, a file of the user's, or one of Lockstep's recipes."""
    if _is_a_run(Path(name)):
        return Path(name, CONFIG)
    if Path(name).is_file() or name.endswith(".toml"):
        return Path(name)
    shipped = {path.stem: path for path in sorted(RECIPES.glob("*.toml"))}
    if name not in shipped:
        raise UserError(f"{name} is neither a recipe file nor one of {', '.join(shipped)}.")
    return shipped[name]


def is_of_a_run(recipe: Path) -> bool:
    return recipe.name == CONFIG and _is_a_run(recipe.parent)


def _is_a_run(folder: Path) -> bool:
    """A user deletes run.json to go on from an earlier checkpoint."""
    return (folder / "run.json").is_file() or any(folder.glob("checkpoints/step-*/state.json"))


def read_recipe(path: Path, base: Config) -> Config:
    """Return `base` with the recipe's settings."""
    try:
        with path.open("rb") as stream:
            text = "".join(read_lines(stream, str(path)))
    except OSError as error:
        raise UserError(f"The recipe {path} cannot be read: {error.strerror}.") from None
    try:
        table = tomllib.loads(text)
        if is_of_a_run(path):
            return merge_stored(base, from_stored(table))
        check_strings(table)
        return merge(base, table)
    except ValueError as error:
        fix = ". Put text that has backslashes in single quotes." if str(error).startswith(BAD_ESCAPES) else ""
        raise UserError(f"{path}: {error}{fix}") from None


def merge_stored(base: Config, table: Mapping[str, Any]) -> Config:
    """Return `base` with a run's settings. They record what it was trained with, so a lost backslash only warns."""
    try:
        check_strings(table)
    except UserError as error:
        log.warning("The run's %s", error)
    return merge(base, table)


def check_strings(table: Mapping[str, Any]) -> None:
    """Refuse a setting in which a backslash was read as an escape."""
    for key, value in flatten(table).items():
        check_backslashes(key, value)
