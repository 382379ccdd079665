"""Lets every switch stand alone, or take true or false as in a recipe.

tyro wants `--name` or `--no-name` for a switch with a default, and `--name True` for one without.
"""

from collections.abc import Sequence

from lockstep.launch.settings.validation import setting_types
from lockstep.rl.config import flag
from lockstep.rl.errors import UserError


def respell_switches(flags: Sequence[str]) -> list[str]:
    """Return the flags with each switch as tyro takes it."""
    switches = {flag(key): key for key, hint in setting_types().items() if hint in (bool, bool | None)}
    remaining = list(flags)
    respelled = []
    while remaining:
        argument = remaining.pop(0)
        name, equals, value = argument.partition("=")
        key = switches.get(name.replace("_", "-"))
        if key is None:
            respelled.append(argument)
            continue
        if not equals:
            has_value = bool(remaining) and not remaining[0].startswith("-")
            value = remaining.pop(0) if has_value else "true"
        respelled += _spell(key, value)
    return respelled


def _spell(key: str, value: str) -> list[str]:
    word = value.capitalize()
    has_default = setting_types()[key] is bool
    if not has_default and word in ("True", "False", "None"):
        return [flag(key), word]
    if word == "True":
        return [flag(key)]
    if word == "False":
        section, dot, name = key.rpartition(".")
        return [flag(f"{section}{dot}no_{name}")]
    raise UserError(f"{flag(key)} must be true or false, not {value!r}.")
