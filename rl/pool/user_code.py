"""What the driver and the workers share about the user's code: how it is imported, pickled and blamed."""

import importlib.util
import io
import itertools
import marshal
import re
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Self

import cloudpickle
import xxhash

OUR_FRAMES = (f"{Path(__file__).parents[1]}/", "<frozen importlib", str(Path(importlib.__file__).parent))
OUR_MODULE = re.compile(r"^lockstep\.[\w.]+\.(?=\w+:)", re.MULTILINE)  # before the name of one of our exceptions


@dataclass(frozen=True)
class UserFile:
    """A file that was named by its path. Workers get the text that the driver read."""

    path: str
    source: bytes


FILES: dict[str, UserFile] = {}  # by module name
ADDED_FOLDERS: set[str] = set()  # of the import path, for the user's files
_PINNED: dict[Path, bytes] = {}  # in a worker: the text of the user's other files, by their resolved paths


class _Importer(SourceFileLoader):
    """Imports the modules in FILES."""

    @classmethod
    def find_spec(cls, name: str, *_: object) -> ModuleSpec | None:
        if name not in FILES:
            return None
        return importlib.util.spec_from_file_location(name, FILES[name].path, loader=cls(name, FILES[name].path))

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(FILES[fullname].source, self.path)


def _add_files(files: dict[str, UserFile]) -> None:
    FILES.update(files)
    if _Importer not in sys.meta_path:
        sys.meta_path.append(_Importer)


def add_folders(folders: list[str]) -> None:
    """Add folders to the end of the import path, where they shadow nothing."""
    for folder in folders:
        if folder not in sys.path:
            sys.path.append(folder)
            ADDED_FOLDERS.add(folder)


@dataclass(frozen=True)
class Imports:
    """What a worker needs to import the same code as the driver."""

    folders: list[str]
    files: dict[str, UserFile]
    pinned: dict[Path, bytes]

    @classmethod
    def of_driver(cls, pinned: Mapping[Path, bytes]) -> Self:
        return cls([str(folder) for folder in sys.path], dict(FILES), dict(pinned))

    def apply(self) -> None:
        add_folders(self.folders)
        _add_files(self.files)
        _PINNED.update(self.pinned)


def import_from_pinned() -> None:
    """Make this process import the pinned text of a file, whatever is on the disk by then."""
    from_disk = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        source = _PINNED.get(Path(loader.path).resolve())
        return from_disk(loader, fullname) if source is None else loader.source_to_code(source, loader.path)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


def import_file(path: Path) -> ModuleType:
    """Import a file under a name of its own, so that its functions and classes pickle by reference."""
    file = UserFile(str(path), _PINNED.get(path.resolve()) or path.read_bytes())
    name = f"{path.stem.replace('.', '_')}_{xxhash.xxh32_hexdigest(bytes(path) + file.source)}"
    add_folders([str(path.parent)])
    _add_files({name: file})
    return importlib.import_module(name)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled(value: Any) -> bytes:
    """Pickle as cloudpickle does, but code keeps its file's name, so that a traceback can show a script's lines."""
    with io.BytesIO() as file:
        _Pickler(file).dump(value)
        return file.getvalue()


def user_traceback(error: BaseException, also_ours: tuple[str, ...] = ()) -> str:
    """Format an error without the frames that led to the user's code: Lockstep's, and those in `also_ours` folders."""
    summary = traceback.TracebackException.from_exception(error)
    ours = OUR_FRAMES + also_ours
    summary.stack[:] = itertools.dropwhile(lambda frame: frame.filename.startswith(ours), summary.stack)
    return OUR_MODULE.sub("", "".join(summary.format())).rstrip()
