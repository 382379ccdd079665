"""Writes a cell's value as text for a prompt, with a line for each item of a list."""

import json
import re
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from lockstep.rl.data.records import BadRow, load_json

MARKED = re.compile(r"\(?([A-Za-z]|\d+)[.):]")


def cell_text(value: Any, first_mark: str = "") -> str:
    """Return `value` as text. With a `first_mark` of A, 0 or 1, a list's items are lettered or numbered from it."""
    if first_mark:
        value = as_choices(value)
    if isinstance(value, dict):
        separator = ". " if first_mark else ": "
        return "\n".join(f"{key}{separator}{_inline(item)}" for key, item in value.items() if item is not None)
    if not isinstance(value, list):
        return _inline(value)
    items = [_inline(item) for item in value]
    if first_mark and not _is_marked(items):
        items = [f"{_mark(first_mark, index)}. {item}" for index, item in enumerate(items)]
    return "\n".join(items)


def as_choices(value: Any) -> Any:
    """Return choices as a list, or by their own labels if they have any, as ARC's and CommonsenseQA's do."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(BadRow):
            value = load_json(value)
    if isinstance(value, list) and value and all(_is_labelled(item) for item in value):
        return {item["label"]: item["text"] for item in value}
    if _is_labelled(value) and isinstance(value["label"], list) and isinstance(value["text"], list):
        if len(value["label"]) != len(value["text"]):
            raise BadRow("has choices with more or fewer labels than texts.")
        return dict(zip(map(str, value["label"]), value["text"], strict=True))
    if isinstance(value, dict) and isinstance(value.get("choices"), list):
        return value["choices"]  # what lies beside them, as in TruthfulQA, says which is right
    return value


def _is_labelled(value: Any) -> bool:
    return isinstance(value, dict) and "label" in value and "text" in value


def _is_marked(items: list[str]) -> bool:
    """Whether the items begin with their own letters or numbers, in order, as in `A) 21`."""
    if any(re.match(r"\d+[.:]\d", item) for item in items):  # a decimal or a time
        return False
    marks = "".join(found[1].upper() if found else "?" for found in map(MARKED.match, items))
    letters = "".join(_mark("A", index) for index in range(len(items)))
    numbers = "".join(_mark("1", index) for index in range(len(items)))
    return marks in (letters, numbers)


def _mark(first: str, index: int) -> str:
    if first != "A":
        return str(int(first) + index)
    rounds, letter = divmod(index, len(ascii_uppercase))
    return ascii_uppercase[letter] * (rounds + 1)


def _inline(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
