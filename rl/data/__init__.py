"""Prompt files: finding them, reading them into rows, and drawing prompts from the rows. Imports no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lockstep.rl.data.spec import data_name, resolve_data

if TYPE_CHECKING:
    from lockstep.rl.data.held_out import held_out_prompts
    from lockstep.rl.data.prompts import PromptSet, Survey
    from lockstep.rl.data.rows import Rows, read_rows

__all__ = ["PromptSet", "Rows", "Survey", "data_name", "held_out_prompts", "read_rows", "resolve_data"]
_HOMES = {
    "PromptSet": "prompts",
    "Survey": "prompts",
    "Rows": "rows",
    "read_rows": "rows",
    "held_out_prompts": "held_out",
}


def __getattr__(name: str) -> Any:
    """The readers load on first use, so that parsing the command line does not wait for NumPy and Arrow."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
