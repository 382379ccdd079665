"""Settings from a TOML file or a table of Python values, with each one's name and type checked."""

import codecs
import datetime
import difflib
import logging
import numbers
import os
import tomllib
import types
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from lockstep.rl.backslashes import check_backslashes
from lockstep.rl.config import Config, flatten
from lockstep.rl.errors import UserError

log = logging.getLogger(__name__)

BAD_ESCAPES = ("Unescaped '\\'", "Invalid hex value")  # tomllib's words for \sqrt and \underline


def read_recipe(path: Path, base: Config) -> Config:
    """Return `base` with the recipe's settings."""
    try:
        table = tomllib.loads(_decode(path.read_bytes()))
        if path.name == "config.toml" and path.with_name("run.json").exists():
            return _merge_stored(base, table)
        return merge(base, table)
    except OSError as error:
        raise UserError(f"The recipe {path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        fix = ". Put text that has backslashes in single quotes." if str(error).startswith(BAD_ESCAPES) else ""
        raise UserError(f"{path}: {error}{fix}") from None


def merge(section: Any, table: Mapping[str, Any]) -> Any:
    """Return the settings in `section` with those of `table` in their place."""
    merged = _merge(section, table, prefix="")
    _check_strings(table)
    return merged


def _merge_stored(base: Config, table: Mapping[str, Any]) -> Config:
    """A run's own recipe records what it was trained with, so it opens even if that was a slip."""
    try:
        _check_strings(table)
    except UserError as error:
        log.warning("The run's %s", error)
    return _merge(base, table, prefix="")


def _check_strings(table: Mapping[str, Any]) -> None:
    for key, value in flatten(table).items():
        check_backslashes(key, value)


def _decode(content: bytes) -> str:
    """Windows editors add a byte order mark, and PowerShell writes UTF-16."""
    try:
        return content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise UserError(f"line {line} is not UTF-8. Save the file as UTF-8.") from None


def _merge(section: Any, table: Mapping[str, Any], prefix: str) -> Any:
    hints = get_type_hints(type(section))
    changes = {}
    for spelled, value in table.items():
        name = spelled.replace("-", "_")
        if name not in hints:
            close = _closest(prefix + name.lower())
            raise UserError(f"{prefix}{spelled} is not a setting." + "".join(f" Did you mean {c}?" for c in close))
        if name in changes:
            raise UserError(f"{prefix}{name} is given twice, with - and with _.")
        if not is_dataclass(hints[name]):
            changes[name] = _convert(value, hints[name], prefix + name)
        elif isinstance(value, Mapping):
            changes[name] = _merge(getattr(section, name), value, f"{prefix}{name}.")
        else:
            raise UserError(f"{prefix}{name} must be a table: [{prefix}{name}].")
    return replace(section, **changes)


def _closest(key: str) -> list[str]:
    """A setting under the wrong table, as any is that is added at the end of a recipe, or else one spelt alike."""
    known = list(flatten(asdict(Config())))
    misplaced = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
    if misplaced and "." in key and "." not in misplaced[0]:
        return [f"{misplaced[0]}, above the first [table]"]
    return misplaced[:1] or difflib.get_close_matches(key, known, 1)


def _convert(value: Any, hint: Any, key: str) -> Any:
    origin = get_origin(hint)
    options = get_args(hint)
    if origin in (Union, types.UnionType):
        return None if value is None else _convert(value, options[0], key)
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        if options[-1] is not ... and len(items) != len(options):
            raise UserError(f"{key} must be a list of {len(options)} values, not {value!r}.")
        return tuple(_convert(item, options[0], key) for item in items)
    if origin is Literal:
        if value not in options:
            raise UserError(f"{key} must be one of {', '.join(options)}, not {value!r}.")
        return value
    if key == "date" and isinstance(value, datetime.date):  # TOML reads it so without quotes
        return value.isoformat()
    accepted = {int: numbers.Integral, float: numbers.Real, str: str | os.PathLike, bool: bool}[hint]
    if not isinstance(value, accepted) or (isinstance(value, bool) and hint is not bool):  # type: ignore[arg-type]
        kind = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}[hint]
        raise UserError(f"{key} must be {kind}, not {value!r}.")
    return hint(value)
