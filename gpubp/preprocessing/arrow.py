"""Arrow data as the source of a `Table`.

`pyarrow.array`, `pyarrow.scalar`, `to_numpy` and `pyarrow.dataset` all import pandas if it is
installed, which takes longer than a small command's whole run, so buffers are read directly.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from gpubp.preprocessing.table import (
    Block,
    Column,
    TextColumn,
    find_columns,
    format_value,
    truncate_text,
)

_BLOCK_ROWS = 1 << 16
_DAY_SECONDS, _MONTH_DAYS = 86_400, 30  # as in DuckDB and PostgreSQL
_INTERVAL = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])
# Dates with a UTC offset for each row, which Arrow's timestamp type cannot represent.
OFFSET_TIMESTAMP = pa.struct({"utc": pa.timestamp("us", "UTC"), "local": pa.timestamp("us")})


@cache
def _get_numpy_dtype(arrow_type: pa.DataType) -> np.dtype | None:
    """Return the NumPy equivalent of an integer or float type, and None for other types."""
    if pa.types.is_floating(arrow_type):
        return np.dtype(f"f{arrow_type.byte_width}")
    return np.dtype(str(arrow_type)) if pa.types.is_integer(arrow_type) else None


def get_numeric_dtype(arrow_type: pa.DataType, has_nulls: bool) -> np.dtype:
    """Return the dtype that holds a column of `arrow_type` once it is converted to numbers."""
    dtype = np.dtype(bool) if arrow_type == pa.bool_() else _get_numpy_dtype(arrow_type)
    if dtype is None:
        return np.dtype(np.float64)
    return np.result_type(dtype, np.float32) if has_nulls else dtype


def _unpack_bits(array: pa.Array, buffer_index: int) -> np.ndarray:
    byte_offset, offset = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer_index], np.uint8, offset=byte_offset)
    return np.unpackbits(packed, count=offset + len(array), bitorder="little")[offset:].view(bool)


def _to_numpy(array: pa.Array, dtype: Any, null_value: Any) -> np.ndarray:
    dtype = np.dtype(dtype)
    values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    return np.where(_unpack_bits(array, 0), values, null_value) if array.null_count else values


def wrap_array(arrow_type: pa.DataType, is_valid: np.ndarray, *buffers: Any) -> pa.Array:
    """Return an Arrow array on `buffers`, with nulls where the mask `is_valid` is False."""
    validity = np.packbits(is_valid, bitorder="little")
    wrapped = [pa.py_buffer(buffer) for buffer in (validity, *buffers)]
    return pa.Array.from_buffers(arrow_type, len(is_valid), wrapped)


def _get_validity(array: pa.Array) -> np.ndarray:
    return _unpack_bits(array, 0) if array.null_count else np.ones(len(array), bool)


def convert_intervals(array: pa.Array) -> pa.Array:
    """Convert Arrow's intervals, or Parquet's of 12 bytes, to seconds."""
    is_arrow = pa.types.is_interval(array.type)
    dtype, tick_seconds = (_INTERVAL, 1e-9) if is_arrow else (np.dtype("<u4,<u4,<u4"), 1e-3)
    fields = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    months, days, ticks = (fields[name].astype(np.float64) for name in dtype.names or ())
    seconds = (months * _MONTH_DAYS + days) * _DAY_SECONDS + ticks * tick_seconds
    return wrap_array(pa.float64(), _get_validity(array), seconds)


def _is_numeric_list(arrow_type: pa.DataType) -> bool:
    is_list = isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_list and _get_numpy_dtype(arrow_type.value_type) is not None


def get_list_length(array: pa.Array | pa.ChunkedArray) -> int:
    """Return the length that all non-null lists have, or else 0."""
    import pyarrow.compute as pc

    lengths = pc.list_value_length(array).drop_null().unique().to_pylist()
    return lengths[0] if len(lengths) == 1 else 0


def split_lists(array: pa.Array, length: int, name: str) -> list[pa.Array]:
    """Return an array for each element of lists that have `length` elements or are null."""
    is_valid = _get_validity(array)
    if is_valid.any() and get_list_length(array) != length:
        raise ValueError(
            f"column {name!r} holds lists of different lengths; pad them, or ignore it"
        )
    values = np.asarray(to_column(array.flatten())).reshape(-1, length)
    elements = np.zeros((length, len(array)), values.dtype)
    elements[:, is_valid] = values.T
    return [wrap_array(pa.from_numpy_dtype(values.dtype), is_valid, row) for row in elements]


def get_element_names(name: str, length: int) -> list[str]:
    return [f"{name}[{index}]" for index in range(length)]


def find_expandable_lists(schema: pa.Schema, unexpanded: Collection[str]) -> list[str]:
    """Return the names of the columns of numeric lists, except for `unexpanded`."""
    names = [field.name for field in schema if _is_numeric_list(field.type)]
    excluded = find_columns(list(unexpanded), names)
    return [name for index, name in enumerate(names) if index not in excluded]


def expand_lists(table: pa.Table, unexpanded: Collection[str] = ()) -> pa.Table:
    """Replace each column of numeric lists of one length by `name[0]`, `name[1]` and so on.

    The columns `unexpanded` stay whole, so that options such as `ignore` can name them.
    """
    lengths = {
        n: get_list_length(table[n]) for n in find_expandable_lists(table.schema, unexpanded)
    }
    names, columns = [], []
    for name, column in zip(table.column_names, table.columns, strict=True):
        length = lengths.get(name, 0)
        names += get_element_names(name, length) or [name]
        columns += split_lists(column.combine_chunks(), length, name) if length else [column]
    return pa.Table.from_arrays(columns, names)


def _convert_ticks(array: pa.Array) -> np.ndarray:
    """Convert dates and times to datetime64, and durations to seconds."""
    unit = getattr(array.type, "unit", "D" if array.type == pa.date32() else "ms")
    dtype, not_a_time = np.dtype(f"i{array.type.byte_width}"), np.int64(np.iinfo(np.int64).min)
    ticks = _to_numpy(array, dtype, not_a_time)
    is_infinite = np.abs(ticks) == np.iinfo(dtype).max  # DuckDB's infinity and -infinity
    ticks = np.where(is_infinite, not_a_time, ticks)
    if pa.types.is_duration(array.type):
        return ticks.astype(f"m8[{unit}]") / np.timedelta64(1, "s")
    return ticks.astype(f"M8[{unit}]")


def _convert_temporal(array: pa.Array) -> np.ndarray:
    """Apply `_convert_ticks`, adding the local time of dates with a time zone."""
    if pa.types.is_interval(array.type):
        return _to_numpy(convert_intervals(array), np.float64, np.nan)
    if array.type == OFFSET_TIMESTAMP:
        return np.column_stack([_convert_ticks(dates) for dates in array.flatten()])
    if getattr(array.type, "tz", None) in (None, "UTC"):
        return _convert_ticks(array)
    import pyarrow.compute as pc

    utc = _convert_ticks(array)
    finite = wrap_array(array.type, ~np.isnat(utc), utc.view(np.int64))
    return np.column_stack([utc, _convert_ticks(pc.local_timestamp(finite))])


def _convert_text(array: pa.Array, name: str) -> TextColumn:
    if pa.types.is_nested(array.type):
        raise ValueError(
            f"column {name!r} holds {truncate_text(str(array.type))}, not scalars; "
            "split it into columns of numbers or text, or ignore it"
        )
    categorical = pa.types.is_dictionary(array.type)
    encoded = array if categorical else array.dictionary_encode()
    values, indices = encoded.dictionary.to_pylist(), encoded.indices
    if encoded.dictionary.null_count or not pa.types.is_string(encoded.dictionary.type):
        values = [format_value(value) for value in values]
    codes = _to_numpy(indices, _get_numpy_dtype(indices.type), np.int64(len(values)))
    return TextColumn([*values, ""] if indices.null_count else values, codes, categorical)


def to_column(array: pa.Array | pa.ChunkedArray, name: str = "") -> Column:
    """Convert an Arrow array to a column, without a copy if it holds numbers and no nulls."""
    if isinstance(array, pa.ChunkedArray) and len(array):
        array = array.combine_chunks()
    if array.null_count == len(array):
        return np.full(len(array), np.nan, np.float32)
    if (dtype := _get_numpy_dtype(array.type)) is not None:
        return _to_numpy(array, dtype, np.float32("nan"))
    is_extension = isinstance(array, pa.ExtensionArray)
    if is_extension or pa.types.is_decimal(array.type):
        return to_column(array.storage if is_extension else array.cast(pa.float64()), name)
    if pa.types.is_boolean(array.type) and not array.null_count:
        return _unpack_bits(array, 1)
    if pa.types.is_temporal(array.type) or array.type == OFFSET_TIMESTAMP:
        return _convert_temporal(array)
    return _convert_text(array, name)


def to_verbatim_column(array: pa.Array, name: str) -> Column:
    """Convert to text, with every digit of an int64 and no spurious digit of a float32."""
    is_castable = pa.types.is_primitive(array.type) and not pa.types.is_interval(array.type)
    if is_castable or pa.types.is_decimal(array.type):
        return to_column(array.cast(pa.string()), name)
    return TextColumn.from_cells(map(format_value, array.to_pylist()))


@dataclass(frozen=True)
class ArrowSource:
    table: pa.Table
    decimal_marks: Mapping[int, str] = field(default_factory=dict)  # of text columns, by index

    def get_dtype(self, index: int) -> np.dtype:
        column = self.table.column(index)
        return get_numeric_dtype(column.type, column.null_count > 0)

    def iter_blocks(self, indices: Sequence[int], rows: range, verbatim: bool) -> Iterator[Block]:
        names, convert = self.table.column_names, to_verbatim_column if verbatim else to_column

        def get_column(batch: pa.RecordBatch, index: int) -> Column:
            column = convert(batch.column(index), names[index])
            if isinstance(column, TextColumn) and index in self.decimal_marks:
                return replace(column, decimal_mark=self.decimal_marks[index])
            return column

        for batch in self.table.slice(rows.start, len(rows)).to_batches(_BLOCK_ROWS):
            if batch.num_rows:
                yield batch.num_rows, partial(get_column, batch)
