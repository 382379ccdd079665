"""Finds the user's own files that some code imports, at any depth, without running any of them."""

import csv
import dis
import functools
import importlib.util
import inspect
import pkgutil
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

PACKAGE = Path(__file__).parents[2]
NOT_THE_USERS = (
    Path(sysconfig.get_path("stdlib")).resolve(),
    PACKAGE.resolve(),
    *((PACKAGE / link).resolve() for link in ("launch", "rl", "rollout", "trainer")),
)
INSTALLED = {"site-packages", "dist-packages"}
IMPORT_FUNCTIONS = ("import_module", "__import__")


@dataclass(frozen=True)
class Code:
    code: CodeType
    package: str  # where its relative imports start


type Importer = ModuleType | Code


@functools.cache
def is_library(file: str) -> bool:
    """Whether a file belongs to Python, an installed package or Lockstep."""
    path = Path(file).resolve()
    if INSTALLED.intersection(path.parts) or any(map(path.is_relative_to, NOT_THE_USERS)):
        return True
    return any(path.relative_to(folder).as_posix() in _installed_into(folder) for folder in path.parents)


@functools.cache
def _installed_into(folder: Path) -> frozenset[str]:
    """The files that an installer has put into a folder of any name, as `pip install --target` does."""
    records = [record.read_text(encoding="utf-8") for record in folder.glob("*.dist-info/RECORD")]
    return frozenset(row[0] for record in records for row in csv.reader(record.splitlines()) if row)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of each function and class in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def find_user_files(starts: Iterable[Importer]) -> dict[Path, bytes]:
    """The text of the user's files that these modules are in, or that they or this code import, by resolved path.

    It goes by import statements, so it also finds what a function imports only when it is called.
    """
    search = _Search(list(starts))
    while search.pending:
        importer = search.pending.pop()
        if isinstance(importer, Code):
            search.add_imports(importer)
        else:
            search.add_module(importer)
    return search.texts


class _Search:
    def __init__(self, pending: list[Importer]) -> None:
        self.pending = pending
        self.texts: dict[Path, bytes] = {}
        self._seen_modules: set[ModuleType] = set()

    def add_module(self, module: ModuleType) -> None:
        file = vars(module).get("__file__")
        if module in self._seen_modules or not file or module.__name__ == "__main__":
            return
        self._seen_modules.add(module)
        if is_library(file):
            return
        package = module.__package__ or ""
        self._add_file(file, package)
        self._add_name(package)
        self.pending.extend(_modules_in_globals(module))

    def add_imports(self, code: Code) -> None:
        for inner in nested_code(code.code):
            for name in _imported_names(inner):
                with suppress(ImportError):  # a relative import outside any package
                    whole = importlib.util.resolve_name(name, code.package)
                    self._add_name(whole + "*" if whole.endswith(".") else whole)

    def _add_name(self, name: str) -> None:
        """Adds each module along a dotted name, as far as it names modules. A last `*` is every module there."""
        parts = name.split(".")
        folders = None
        for length in range(1, len(parts) + 1):
            if parts[length - 1] == "*":
                for found in pkgutil.iter_modules(folders or []):
                    self._add_name(".".join([*parts[:-1], found.name]))
                return
            spec = _find_spec(".".join(parts[:length]), folders)
            if spec is None or (spec.origin and (not spec.has_location or is_library(spec.origin))):
                return
            if spec.origin:
                self._add_file(spec.origin, spec.parent or "")
            if module := sys.modules.get(spec.name):
                self.pending.append(module)
            folders = list(spec.submodule_search_locations or ())

    def _add_file(self, file: str, package: str) -> None:
        path = Path(file).resolve()
        if path in self.texts or not path.is_file():
            return
        self.texts[path] = path.read_bytes()
        try:
            with warnings.catch_warnings(action="ignore"):
                code = compile(self.texts[path], file, "exec", dont_inherit=True)
        except (SyntaxError, ValueError):  # an extension module, or a file that will fail when it is imported
            return
        self.pending.append(Code(code, package))


def _find_spec(name: str, folders: list[str] | None) -> ModuleSpec | None:
    """Finds a module without importing its packages, which `importlib.util.find_spec` would do."""
    if not name or name == "__main__":
        return None
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if folders is None:
        return importlib.util.find_spec(name)
    for finder in filter(None, map(pkgutil.get_importer, folders)):
        if spec := finder.find_spec(name):
            return spec
    return None


def _imported_names(code: CodeType) -> Iterator[str]:
    """The dotted names that one function or module may import. Relative ones start with dots."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level = steps[index - 2].argval
            members = steps[index - 1].argval or ()
            name = "." * level + step.argval
            yield name
            separator = "." if step.argval else ""
            yield from (name + separator + member for member in members)
        elif step.opname == "LOAD_CONST" and _is_import_function(steps[index - 1]):
            yield str(step.argval)  # of f"graders.{task}", the part before the first field


def _is_import_function(step: dis.Instruction) -> bool:
    return step.opname != "LOAD_CONST" and step.argval in IMPORT_FUNCTIONS


def _modules_in_globals(module: ModuleType) -> Iterator[ModuleType]:
    """The modules behind its globals and their items, which shows what it has loaded by a computed name or path."""
    for name, value in list(vars(module).items()):
        if name.startswith("__") or value is sys.modules or value is sys.modules.get(f"{module.__name__}.{name}"):
            continue  # a package gains an attribute whenever anyone imports one of its modules
        items = [value]
        if type(value) in (dict, list, tuple):
            items = list(value.values() if isinstance(value, dict) else value)
        for item in items:
            if issubclass(type(item), ModuleType):
                yield item
            elif issubclass(type(item), FunctionType | type):
                home = inspect.getmodule(item)
                if home:
                    yield home
