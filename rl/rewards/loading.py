"""Finds the user's function or class from `file.py:name` or `package.module:name`."""

import difflib
import importlib
import importlib.util
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from lockstep.rl.errors import UserError
from lockstep.rl.pool.user_code import add_folders, import_file, user_traceback


def resolve_spec(spec: str) -> str:
    """The same object, named in a way that holds in any working directory."""
    location, _, name = spec.rpartition(":")
    return f"{Path(location).expanduser().resolve()}:{name}" if location.endswith(".py") else spec


def load_module(spec: str, flag: str) -> ModuleType:
    """Imports the file or the module that a spec names."""
    location, _, name = resolve_spec(spec).rpartition(":")
    if not location or not name:
        raise UserError(f"{flag} {spec} must be file.py:name or package.module:name.")
    return import_location(location, f"{flag} {spec}")


def import_location(location: str, setting: str) -> ModuleType:
    """Imports a file or a module. Errors name the `setting`, which is a flag with its value."""
    if location.endswith(".py") and not Path(location).is_file():
        raise UserError(f"{setting}: there is no file {location}.")
    try:
        if location.endswith(".py"):
            return import_file(Path(location))
        if not importlib.util.find_spec(location.partition(".")[0]):
            add_folders([str(Path.cwd())])
        return importlib.import_module(location)
    except (Exception, SystemExit) as error:
        needs_miles = isinstance(error, ModuleNotFoundError) and error.name in ("miles", "slime")
        hint = "\nIn place of its Sample, use `from lockstep import MilesSample as Sample`." if needs_miles else ""
        raise UserError(f"{setting} cannot be imported:\n{user_traceback(error)}{hint}") from None


def load_object(spec: str, flag: str) -> Any:
    """Loads what a spec names. It, and instances of its module's classes, can be sent to a pool's workers and back."""
    module = load_module(spec, flag)
    location, _, name = resolve_spec(spec).rpartition(":")
    if not hasattr(module, name):
        raise UserError(f"{flag} {spec}: {location} has no {name}.{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or nothing if none is close."""
    closest = difflib.get_close_matches(name, known, n=1)
    return f" Did you mean {closest[0]}?" if closest else ""
