"""What every reader yields: runs of consecutive records, kept compressed, and the limits on a record."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import orjson
import pyarrow as pa

from lockstep.rl.errors import UserError

MAX_ROW_SIZE = 16_000_000  # characters; in Parquet, bytes
MAX_DEPTH = 64
BLOCK_SIZE = 1 << 16
TOO_LARGE = f"is over the limit of {MAX_ROW_SIZE:,} characters a row. Keep large data elsewhere, and its path here."
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."

type Record = dict[str, Any]


class BadRow(ValueError):
    """The rest of a sentence that begins with the file and the line."""


@dataclass(frozen=True)
class Packed:
    data: bytes
    size: int

    @classmethod
    def of(cls, content: bytes | pa.Buffer) -> "Packed":
        return cls(pa.compress(content, "zstd", asbytes=True), len(content))

    def open(self) -> bytes:
        return pa.decompress(self.data, self.size, "zstd", asbytes=True)


@lru_cache(maxsize=1)
def packed_lines(packed: Packed) -> list[bytes]:
    """Rows that are read in order open each block once."""
    return packed.open().split(b"\n")[:-1]


@dataclass(frozen=True)
class Block(ABC):
    """A copy, so a file that is edited during a run cannot change the run's rows."""

    file: str
    numbers: Sequence[int]  # of each record's line or row, from 1
    packed: Packed

    unit: ClassVar[str] = "line"
    pads_with_nulls: ClassVar[bool] = False  # an object has every field that any object in its column has

    @abstractmethod
    def record(self, index: int) -> Record:
        """Exact and whole, of JSON's types alone."""

    @abstractmethod
    def scan(self, is_wanted: Callable[[str], bool]) -> Iterable[Record]:
        """Every record, quickly, for checking: unwanted columns may be left out, and numbers rounded."""

    def source(self, index: int) -> str:
        return f"{self.file}, {self.unit} {self.numbers[index]}"

    def error(self, index: int, problem: BadRow) -> UserError:
        return UserError(f"{self.source(index)} {problem}")


def load_json(text: str, exact: bool = True) -> Any:
    """orjson is the quicker, but it rounds integers beyond 64 bits and refuses the NaN that Python writes."""
    try:
        value = _load_exactly(text) if exact else orjson.loads(text)
    except orjson.JSONDecodeError:
        value = _load_exactly(text)
    if text.count("{") + text.count("[") > MAX_DEPTH and _too_deep(value):
        raise BadRow(TOO_DEEP)
    return value


def _finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def _load_exactly(text: str) -> Any:
    try:
        value = DECODER.decode(text)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise json_problem(error) from None
    return value


def json_problem(error: ValueError | RecursionError) -> BadRow:
    if isinstance(error, RecursionError):
        return BadRow(TOO_DEEP)
    if isinstance(error, UnicodeEncodeError):
        return BadRow("holds half of a surrogate pair, which is no character. Remove it.")
    if isinstance(error, json.JSONDecodeError):
        fix = " Write each backslash twice." if "escape" in error.msg else ""
        return BadRow(f"is not JSON ({error.msg.removesuffix(' at')} at {error.doc[error.pos :][:20]!r}).{fix}")
    return BadRow("holds a number with too many digits. Put it in quotes.")


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (level := [item for item in level if isinstance(item, dict | list)]):
            return False
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return True
