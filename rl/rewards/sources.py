"""What defines the user's reward or environment, for noticing that it has changed."""

import argparse
import dis
import functools
import inspect
import math
import re
import sys
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import xxhash

from lockstep.rl.pool.user_code import FILES
from lockstep.rl.rewards.loading import load_module
from lockstep.rl.rewards.user_files import Code, Importer, find_user_files, is_library, nested_code

DEEPEST = 40  # levels of values within values
LARGEST_ARRAY = 1 << 16  # elements
ABSOLUTE_PATH = re.compile(r"(/[\w .,@+=~-]+){2,}/?")


@dataclass(frozen=True)
class Sources:
    files: dict[Path, bytes]  # the user's own
    digest: bytes  # of those and of the values that the code holds; the same in any process and any folder


def source_of(found: Any) -> bytes:
    """The text that defines an object: its whole file if a spec named that, and otherwise only its own lines.

    Run folders hold the digest of these bytes, so they must stay the same for the same code.
    """
    while isinstance(found, functools.partial):
        found = found.func
    if file := FILES.get(getattr(found, "__module__", "")):
        return file.source
    with suppress(OSError, TypeError):
        return inspect.getsource(found if inspect.isroutine(found) or inspect.isclass(found) else type(found)).encode()
    return b""


def find_sources(given: Any, flag: str) -> Sources:
    """All that defines a reward or an environment, as the user gave it to `flag`: a spec, a function, a class or so.

    A spec stands for its file and all that this imports. So does an object that workers import by name. Any other
    travels to them by value, and stands for its code and the values that it holds, but not for its whole script.
    """
    reader = _Reader()
    values = reader.digest(load_module(given, flag) if isinstance(given, str) else given)
    texts = find_user_files(reader.importers)
    files = sorted(f"{path.name} {xxhash.xxh3_128_hexdigest(text)}" for path, text in texts.items())
    return Sources(texts, _hash([values, files]).encode())


class _Reader:
    """Digests values, and collects the modules and the code behind them. A library's object counts only by its type."""

    def __init__(self) -> None:
        self.importers: list[Importer] = []
        self._known: dict[int, tuple[Any, str]] = {}  # by id; holding the value keeps its id from being used again
        self._depth = 0

    def digest(self, value: Any) -> str:
        if value is None or type(value) in (bytes, bool, float):
            return repr(value)
        if type(value) is int:
            return hex(value)  # repr refuses a very long one
        if type(value) is str:
            return repr(_movable(PurePath(value)) if ABSOLUTE_PATH.fullmatch(value) else value)
        if id(value) not in self._known and self._depth < DEEPEST:
            self._known[id(value)] = (value, "a cycle")
            self._depth += 1
            try:
                parts = self._parts(value)
            except Exception:  # reading an object runs the user's code, and one that cannot be read may still work
                parts = [type(value).__qualname__]
            self._known[id(value)] = (value, _hash([self.digest(part) for part in parts]))
            self._depth -= 1
        return self._known.get(id(value), (value, "too deep"))[1]

    def _parts(self, value: Any) -> list[Any]:
        """The values that `value` is made of."""
        match value:
            case ModuleType():
                self.importers.append(value)
                return [] if value.__name__ in FILES else [value.__name__]  # those names hold a digest of the path
            case FunctionType():
                return self._name(value) or self._function_parts(value)
            case type():
                return self._name(value) or _class_parts(value)
            case CodeType():
                return [value.co_code, value.co_consts, value.co_names]
            case MethodType():
                return [value.__func__, value.__self__]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case property():
                return [value.fget]
            case staticmethod() | classmethod():
                return [value.__func__]
            case functools.cached_property():
                return [value.func]
        return [type(value), *self._contents(value), *_attributes(value)]

    def _contents(self, value: Any) -> list[Any]:
        """What a container or another plain value holds."""
        match value:
            case dict():
                items = sorted(self.digest(key) + self.digest(item) for key, item in value.items())
                return [*items, value.default_factory] if isinstance(value, defaultdict) else items
            case set() | frozenset():
                return sorted(map(self.digest, value))
            case list() | tuple() | deque():
                return list(value)
            case re.Pattern():
                return [value.pattern, value.flags]
            case Enum():
                return [value.name, value.value]
            case Number() | str() | range() | PurePath():
                return [str(value)]
        if hasattr(type(value), "tolist") and math.prod(getattr(value, "shape", ())) <= LARGEST_ARRAY:
            return [value.tolist()]
        return [value.__name__, value.__self__] if inspect.isbuiltin(value) else []

    def _name(self, value: FunctionType | type) -> list[str]:
        """The name of a function or class that workers import, whose file is then added. Empty for any other."""
        module = sys.modules.get(value.__module__)
        if module is None or module.__name__ == "__main__":
            return []
        found = module
        for name in value.__qualname__.split("."):
            found = getattr(found, name, None)  # type: ignore[assignment]
        if found is not value and not (isinstance(value, type) and _is_from_library(value)):
            return []
        self.importers.append(module)
        return [value.__qualname__]

    def _function_parts(self, function: FunctionType) -> list[Any]:
        parts: list[Any] = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                parts.append(cell.cell_contents)
        scope = function.__globals__
        if scope.get("__file__") and is_library(scope["__file__"]):
            return [function.__code__.co_qualname, *parts]
        self.importers.append(Code(function.__code__, scope.get("__package__") or ""))
        instructions = [each for code in nested_code(function.__code__) for each in dis.get_instructions(code)]
        names = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        used_globals = {name: scope[name] for name in sorted(names) if name in scope}
        return [function.__code__, used_globals, *parts]


def _movable(path: PurePath) -> str:
    """What stays of an absolute path when the user's folder moves: its last name, unless it leads to that folder."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    folder = Path(script).resolve().parent if script else Path.cwd()
    return "" if folder.is_relative_to(path) else path.name


def _class_parts(kind: type) -> list[Any]:
    """A class's bases and members. Special attributes count only if they are methods: Python adds others later."""
    members = {name: member for name, member in vars(kind).items() if name[:2] != "__" or inspect.isfunction(member)}
    return [kind.__bases__, members]


def _attributes(value: Any) -> list[Any]:
    """The state of an instance of the user's own class, or the function that a library's decorator wraps."""
    if isinstance(value, SimpleNamespace | argparse.Namespace) or not _is_from_library(type(value)):
        return [value.__getstate__()]
    return [inspect.getattr_static(value, "__wrapped__", None)]


def _is_from_library(kind: type) -> bool:
    if kind.__module__ == "__main__":
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_library(file) if file else kind.__module__ in sys.stdlib_module_names


def _hash(parts: list[Any]) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())
