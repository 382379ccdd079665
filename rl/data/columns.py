"""Finds a column by the name that a user gives it, and reads its value from a record."""

from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from lockstep.rl.data.records import BadRow, Record, load_json

type Key = tuple[str, ...]  # the way to a value, as the file spells it


def fold(name: str) -> str:
    """Return a column's name as it is compared: without letter case and outer spaces."""
    return name.strip().casefold()


def as_object(value: Any) -> Any:
    """Return the object that a cell holds as JSON text, or any other value as it is."""
    if isinstance(value, str) and value.startswith("{"):
        with suppress(BadRow):
            return load_json(value)
    return value


def find_key(record: Any, name: str) -> Key:
    """Return the key that `name` stands for, or an empty one.

    The exact name wins over one in other letter case, and a column with a dot in its name over nesting.
    """
    if not isinstance(record, dict):
        return ()
    if name in record:
        return (name,)
    alike = [key for key in record if fold(key) == fold(name)]
    if len(alike) > 1:
        raise BadRow(f"has both {alike[0]!r} and {alike[1]!r}. Rename one.")
    if alike:
        return (alike[0],)
    head, dot, rest = name.partition(".")
    outer = find_key(record, head) if dot else ()
    inner = find_key(as_object(record[outer[0]]), rest) if outer else ()
    return outer + inner if inner else ()


def value_at(record: Record, key: Key) -> Any:
    try:
        if len(key) == 1:
            return record[key[0]]
        return as_object(value_at(record, key[:-1]))[key[-1]]
    except (KeyError, TypeError):
        raise BadRow(f"has no {'.'.join(key)!r}, which the first row has; its columns are {listed(record)}.") from None


def no_such_column(record: Record, name: str, flag: str) -> str:
    """Return the message for a column that `flag` names and the record lacks."""
    hint = "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, list(record), n=1))
    return f"has no {name!r}, which {flag} names; its columns are {listed(record)}.{hint}"


def listed(record: Record) -> str:
    return ", ".join(name[:40] for name in list(record)[:30]) or "none"
