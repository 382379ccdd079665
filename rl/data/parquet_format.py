"""Parquet files. Rows stay in Arrow's form until they are drawn."""

import base64
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from lockstep.rl.data.blocks import (
    BLOCK_SIZE,
    MAX_DEPTH,
    MAX_ROW_SIZE,
    TOO_DEEP,
    TOO_LARGE,
    BadRow,
    Block,
    Packed,
    Record,
)
from lockstep.rl.errors import UserError

MAX_BLOCK_ROWS = 512


@dataclass(frozen=True)
class ParquetBlock(Block):
    schema: pa.Schema

    unit = "row"
    pads_with_nulls = True

    def record(self, index: int) -> Record:
        return _plain(_batch(self.packed, self.schema).slice(index, 1).to_pylist()[0])

    def scan(self, is_wanted: Callable[[str], bool]) -> Iterator[Record]:
        fields = [field for field in self.schema if is_wanted(field.name)] or list(self.schema)
        records = _batch(self.packed, self.schema).select([field.name for field in fields]).to_pylist()
        return iter(records) if all(_is_plain(field.type) for field in fields) else map(_plain, records)


@lru_cache(maxsize=1)
def _batch(packed: Packed, schema: pa.Schema) -> pa.RecordBatch:
    """Rows that are read in order open each block once."""
    return pa.ipc.read_record_batch(pa.py_buffer(packed.open()), schema)


def read_parquet(stream: BinaryIO, file: str) -> Iterator[Block]:
    try:
        table = pq.ParquetFile(stream, buffer_size=16 * BLOCK_SIZE, pre_buffer=False)
        fields = [field for field in table.schema_arrow if not field.name.startswith("__index_level_")]
        schema = pa.schema([field.with_type(_readable(field.type, depth=2)) for field in fields])
        if len(set(schema.names)) < len(schema):
            raise UserError(f"{file} has two columns of one name among {', '.join(schema.names)}. Rename one.")
        first = 1
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            row_size = group.total_byte_size // max(group.num_rows, 1)
            if row_size > MAX_ROW_SIZE:
                where = f"row {first}" if group.num_rows == 1 else f"a row from {first} to {first + group.num_rows - 1}"
                raise UserError(f"{file}, {where} {TOO_LARGE}")
            num_rows = min(MAX_BLOCK_ROWS, 1 + 4 * BLOCK_SIZE // max(row_size, 1))
            for read in table.iter_batches(num_rows, [index], use_threads=False):
                batch = read if read.schema == schema else read.select(schema.names).cast(schema)
                batch.validate(full=True)
                for offset in range(len(batch)) if batch.nbytes > MAX_ROW_SIZE else ():
                    if batch.slice(offset, 1).nbytes > MAX_ROW_SIZE:
                        raise UserError(f"{file}, row {first + offset} {TOO_LARGE}")
                yield ParquetBlock(file, range(first, first + len(batch)), Packed.of(batch.serialize()), schema)
                first += len(batch)
    except BadRow as problem:
        raise UserError(f"{file} {problem}") from None
    except (pa.ArrowException, OSError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{file} cannot be read as Parquet ({reason}). Copy or write it again.") from None


def _readable(kind: pa.DataType, depth: int) -> pa.DataType:
    """Dates and decimals become text in Arrow, where nanoseconds and far years, which Python lacks, cannot fail."""
    if pa.types.is_nested(kind) and depth > MAX_DEPTH:
        raise BadRow(TOO_DEEP)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_readable(field.type, depth + 1)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_readable(kind.key_type, depth + 1), _readable(kind.item_type, depth + 1))
    if pa.types.is_nested(kind):
        return pa.list_(kind.value_field.with_type(_readable(kind.value_type, depth + 1)))
    if pa.types.is_dictionary(kind):
        return _readable(kind.value_type, depth)
    return pa.string() if pa.types.is_temporal(kind) or pa.types.is_decimal(kind) else kind


def _is_plain(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind) or pa.types.is_list(kind):
        return all(_is_plain(kind.field(index).type) for index in range(kind.num_fields))
    return kind in (pa.string(), pa.large_string(), pa.bool_(), pa.null()) or pa.types.is_integer(kind)


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        if value and isinstance(value[0], tuple):  # the pairs of a map
            return {str(_plain(key)): _plain(item) for key, item in value}
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return str(value)
