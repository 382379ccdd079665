"""Chooses the measurements of one call."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from benchmarks.comparison.targets import LIMITS, RATIOS
from lockstep.rl.errors import UserError


def choose(names: Sequence[str], only: Sequence[str], skip: Sequence[str]) -> list[str]:
    """Return the names that `only` selects, or all, without those that `skip` does."""
    wanted = _select(names, only) if only else set(names)
    wanted -= _select(names, skip)
    if not wanted:
        raise UserError("--skip leaves nothing to measure.")
    return [name for name in names if name in wanted]


def _select(names: Sequence[str], selectors: Sequence[str]) -> set[str]:
    """A selector is a key of the report, a side, or "side/work". The last two may have a shell's wildcards."""
    selected = set()
    for selector in selectors:
        if target := RATIOS.get(selector) or LIMITS.get(selector):
            patterns = target.names
        else:
            patterns = [selector if "/" in selector else f"{selector}/*"]
        matches = {name for name in names for pattern in patterns if fnmatchcase(name, pattern)}
        if not matches:
            raise UserError(f"{selector} is no key, side or side/work that can run here. --list shows them.")
        selected |= matches
    return selected
