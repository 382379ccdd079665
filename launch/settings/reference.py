"""Writes the tables in the docs that come from the code. A test keeps them in step.

Run it as `python -m lockstep.launch.settings.reference`.
"""

import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from tyro._docstrings import get_field_docstring

from lockstep.launch.settings.miles_flags import MILES_FLAGS
from lockstep.rl.config import Config, flag

DOCS = Path(__file__).resolve().parents[2] / "docs"
TABLE = re.compile(r"(?<=\n\|---\|---\|).*\n(\|.*\n)*")


def _settings(section: Any, prefix: str = "") -> Iterator[str]:
    """Yield the table's row for each setting of a section."""
    for name, hint in get_type_hints(type(section)).items():
        value = getattr(section, name)
        if is_dataclass(value):
            yield from _settings(value, f"{prefix}{name}.")
            continue
        items = value if isinstance(value, tuple) else [value]
        default = " ".join(f"{item:g}" if isinstance(item, float) else str(item) for item in items if item is not None)
        meaning = get_field_docstring(type(section), name, ())
        for option in (hint, *get_args(hint)):
            if get_origin(option) is Literal:
                meaning = f"One of {', '.join(get_args(option))}. {meaning}"
        yield f"| `{flag(prefix + name)}` | {default} | {meaning} |\n"


def pages() -> dict[Path, str]:
    """Each page, with its first table as it should be."""
    tables = {
        DOCS / "settings.md": "---|\n" + "".join(_settings(Config())),
        DOCS / "miles.md": "\n" + "".join(f"| `{theirs}` | {ours} |\n" for theirs, ours in MILES_FLAGS.items()),
    }
    return {path: TABLE.sub(table.replace("\\", r"\\"), path.read_text(), 1) for path, table in tables.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
