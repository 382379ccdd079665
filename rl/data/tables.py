"""Rows that come from Python: a list of dicts, a `datasets.Dataset` or a DataFrame, read as the equal JSONL file."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xxhash import xxh3_128

from lockstep.rl.data.python_values import json_value
from lockstep.rl.data.records import MAX_ROW_SIZE, TOO_LARGE, BadRow, FileRow, json_problem
from lockstep.rl.errors import UserError
from lockstep.rl.images import spool

ROWS_PER_BATCH = 32  # of a Dataset with images
ENCODER = json.JSONEncoder(ensure_ascii=False)


@dataclass(frozen=True)
class Table:
    """A copy of the rows, so that nothing which the caller does later can change them."""

    name: str  # in metrics and messages
    digest: str  # of the content alone
    lines: tuple[bytes, ...] = field(repr=False)  # each row as a line of JSON
    is_padded: tuple[bool, ...] = field(repr=False)  # for each row, whether it has been through Arrow

    def __len__(self) -> int:
        return len(self.lines)

    def read(self, digest: xxh3_128) -> Iterator[FileRow]:
        """Yield the rows, and add them to `digest`."""
        for index, (line, is_padded) in enumerate(zip(self.lines, self.is_padded, strict=True)):
            digest.update(line)
            yield FileRow(json.loads(line), _source(self.name, index), is_padded=is_padded)


type Source = str | Table  # text names a file, a folder or a data set on the hub


def as_sources(value: Any, name: str) -> tuple[Source, ...]:
    """Return the sources in a value of `data` or `eval_data`: one, a list of them, or a dict of tables by name."""
    if value is None:
        return ()
    if isinstance(value, Mapping):
        if not value or not all(isinstance(key, str) and _is_table(item) for key, item in value.items()):
            raise UserError(
                f"{name} is a dict, which must give a name to each of several tables. One table is a list with a dict "
                "for each row, a Dataset or a DataFrame."
            )
        if _is_dataset_dict(value):
            first = next(iter(value))
            raise UserError(f"{name} has the splits {', '.join(value)}. Choose one, as in dataset[{first!r}].")
        return tuple(_as_source(item, key) for key, item in value.items())
    if not isinstance(value, list | tuple) or _is_table(value):
        return (_as_source(value, name),)
    if len(value) == 1:
        return (_as_source(value[0], name),)
    return tuple(_as_source(item, f"{name}-{number}") for number, item in enumerate(value, 1))


def _as_source(value: Any, name: str) -> Source:
    if isinstance(value, Table):
        return value
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    lines = []
    paddings = []
    digest = xxh3_128()
    for index, (record, is_padded) in enumerate(_records(value, name)):
        try:
            line = _line(record)
        except BadRow as problem:
            raise UserError(f"{_source(name, index)} {problem}") from None
        digest.update(line)
        lines.append(line)
        paddings.append(is_padded)
    if not lines:
        raise UserError(f"{name} has no rows.")
    return Table(name, digest.hexdigest(), tuple(lines), tuple(paddings))


def _is_table(value: Any) -> bool:
    """Whether `value` is meant as one table, rather than as a path, a column or a list of sources."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping) and not _is_dataset_dict(value[0])
    return isinstance(value, Table) or hasattr(value, "columns") or hasattr(value, "column_names")


def _is_dataset_dict(value: Mapping[str, Any]) -> bool:
    return hasattr(value, "column_names")


def _records(table: Any, name: str) -> Iterator[tuple[Any, bool]]:
    """Yield each row, and whether Arrow has padded its objects with the fields of the other rows'."""
    if isinstance(table, list | tuple):
        yield from ((record, False) for record in table)
        return

    import pandas  # slow to import, as is `datasets`, and most runs read files

    if isinstance(table, pandas.DataFrame):
        if table.columns.has_duplicates:
            raise UserError(f"{name} has two columns named {table.columns[table.columns.duplicated()][0]!r}.")
        names = list(table.columns)
        for cells in zip(*(column.array for _, column in table.items()), strict=True):
            # Lists that pandas got from Arrow, as in `read_parquet`, are arrays of objects.
            is_from_arrow = any(isinstance(cell, np.ndarray) and cell.dtype == object for cell in cells)
            yield dict(zip(names, cells, strict=True)), is_from_arrow
        return

    import datasets

    if isinstance(table, datasets.IterableDataset):
        raise UserError(
            f"{name} is a stream, which may have no end. Pass its rows, as in "
            "Dataset.from_list(list(dataset.take(10_000)))."
        )
    if not isinstance(table, datasets.Dataset):
        raise UserError(
            f"{name} must be a path, a list of dicts, a datasets.Dataset or a pandas DataFrame, "
            f"not a {type(table).__name__}."
        )
    if table.format["type"] not in (None, "custom"):  # a transform stays, but tensors would round the numbers
        table = table.with_format(None, columns=table.format["columns"])
    is_plain = table.format["type"] is None
    with_images = [name for name, feature in table.features.items() if is_plain and _has_images(feature)]
    yield from ((record, True) for record in (_undecoded(table, with_images) if with_images else table))


def _has_images(feature: Any) -> bool:
    import datasets

    if isinstance(feature, Mapping):
        return any(map(_has_images, feature.values()))
    return _has_images(feature.feature) if hasattr(feature, "feature") else isinstance(feature, datasets.Image)


def _undecoded(table: Any, with_images: list[str]) -> Iterator[dict[str, Any]]:
    """Yield a Dataset's rows with the images as they are stored. Decoding them would be slow, and lose their files."""
    for batch in table.with_format("arrow", columns=table.format["columns"]).iter(ROWS_PER_BATCH):
        for stored in batch.to_pylist():
            kept = {name: _with_bytes_kept(stored[name]) for name in with_images if name in stored}
            others = {name: value for name, value in stored.items() if name not in kept}
            yield stored | table.features.decode_example(others) | kept


def _with_bytes_kept(value: Any) -> Any:
    if isinstance(value, bytes):
        return spool.refer_to(value)
    if isinstance(value, dict):
        return {key: _with_bytes_kept(item) for key, item in value.items()}
    return list(map(_with_bytes_kept, value)) if isinstance(value, list) else value


def _line(record: Any) -> bytes:
    if not isinstance(record, Mapping):
        raise BadRow(f'is not a dict such as {{"prompt": "..."}}: {record!r:.40}')
    plain = json_value(record)
    try:
        text = ENCODER.encode(plain)
        line = text.encode() + b"\n"
    except ValueError as error:
        raise json_problem(error) from None
    if len(text) > MAX_ROW_SIZE:
        raise BadRow(TOO_LARGE)
    return line


def _source(name: str, index: int) -> str:
    return f"{name}, index {index}"
