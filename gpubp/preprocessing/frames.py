"""Conversion of in-memory data (data frames, dicts, lists, arrays) to a `Table` or a matrix.

Data frames go through narwhals to Arrow. pandas is the exception: its object columns and duplicate
labels have no Arrow equivalent, and narwhals would multiply the latency of predicting one row.
"""

import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpubp.preprocessing.table import Block, Column, ColumnGetter, Table, TextColumn, format_value
from gpubp.utils.checks import check_same_index

_DICT_ERROR = "a dict must hold a list for each column, all of one length, or one row of scalars"


class _LazySource:
    """A source that converts each column on first use, so unused columns cost nothing."""

    def __init__(self, convert_column: ColumnGetter) -> None:
        self._convert_column = convert_column
        self._cache: dict[int, Column] = {}

    def _get_column(self, index: int) -> Column:
        if index not in self._cache:
            self._cache[index] = self._convert_column(index)
        return self._cache[index]

    def get_dtype(self, index: int) -> np.dtype:
        column = self._get_column(index)
        if isinstance(column, np.ndarray) and column.dtype.kind != "M":
            return column.dtype
        return np.dtype(np.float64)

    def iter_blocks(self, indices: Sequence[int], rows: range, verbatim: bool) -> Iterator[Block]:
        yield len(rows), lambda index: self._get_column(index)[rows.start : rows.stop]


def is_frame(data: Any) -> bool:
    """Return whether `data` is a data frame of any library, without importing one."""
    return hasattr(type(data), "columns")


def _is_instance_of(data: Any, module: str, class_name: str) -> bool:
    return isinstance(data, getattr(sys.modules.get(module), class_name, ()))


def is_null(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    if value is None or (pandas and (value is pandas.NA or value is pandas.NaT)):
        return True
    return isinstance(value, float | np.generic) and bool(value != value)


def _convert_cells(cells: Any, name: object) -> Column:
    """Convert a 1-D array or a list of Python values to a column."""
    if isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "biufMm":
        return cells / np.timedelta64(1, "s") if cells.dtype.kind == "m" else cells
    cells = cells.tolist() if isinstance(cells, np.ndarray) else cells
    for cell_type in set(map(type, cells)):
        if issubclass(cell_type, list | tuple | dict | set | np.ndarray | complex):
            raise ValueError(
                f"column {name!r} holds {cell_type.__name__} values; "
                "split it into columns of real numbers or text, or ignore it"
            )
    cells = [None if is_null(value) else value for value in cells]
    if all(v is None or (isinstance(v, numbers.Real) and not isinstance(v, bool)) for v in cells):
        return np.array(cells, np.float64)
    return TextColumn.from_cells(map(format_value, cells))


def _convert_pandas_series(series: Any) -> Column:
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return _convert_cells(series.to_numpy(), series.name)
    if hasattr(dtype, "pyarrow_dtype"):
        import pyarrow as pa

        from gpubp.preprocessing.arrow import to_column

        return to_column(pa.array(series), series.name)
    if getattr(dtype, "tz", None):
        utc, local = series.dt.tz_convert(None), series.dt.tz_localize(None)
        return np.column_stack([utc.to_numpy(), local.to_numpy()])
    if dtype.name == "category" or dtype.name.startswith("str"):
        codes, distinct = series.factorize()
        values, missing = list(map(format_value, distinct.tolist())), codes < 0
        if missing.any():
            codes = np.where(missing, len(values), codes)
            values.append("")
        return TextColumn(values, codes, dtype.name == "category")
    return _convert_cells(series.to_numpy(), series.name)


def _convert_pandas_frame(frame: Any) -> Table:
    labels = frame.columns.tolist()
    names = len(labels) if labels == list(range(len(labels))) else [str(name) for name in labels]
    dtypes = set(frame.dtypes.tolist())
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf":
        return wrap_matrix(frame.to_numpy(), names)
    series = [column for _, column in frame.items()]  # faster than indexing each
    source = _LazySource(lambda index: _convert_pandas_series(series[index]))
    return Table.from_source(source, names, len(frame))


def collect_frame(data: Any) -> Any:
    """Evaluate a lazy frame. Any other `data` is returned unchanged."""
    if not is_frame(data) or hasattr(type(data), "to_numpy") or hasattr(data, "column_names"):
        return data
    import narwhals

    wrapped = narwhals.from_native(data)
    return wrapped.collect().to_native() if isinstance(wrapped, narwhals.LazyFrame) else data


def _convert_frame(frame: Any) -> Table:
    frame = collect_frame(frame)
    if _is_instance_of(frame, "pandas", "DataFrame"):
        return _convert_pandas_frame(frame)
    if _is_instance_of(frame, "pyarrow", "RecordBatch"):
        frame = sys.modules["pyarrow"].Table.from_batches([frame])
    elif not _is_instance_of(frame, "pyarrow", "Table"):
        import narwhals

        wrapped = narwhals.from_native(frame)
        dtypes = set(getattr(wrapped.to_native(), "dtypes", ()))  # faster than wrapped.schema
        if len(dtypes) == 1 and str(dtypes.pop()).lower().startswith("float"):
            return wrap_matrix(wrapped.to_numpy(), wrapped.columns)
        frame = wrapped.to_arrow()
    from gpubp.preprocessing.arrow import ArrowSource

    return Table.from_source(ArrowSource(frame), frame.column_names, frame.num_rows)


def get_native_columns(data: Any) -> list[tuple[Any, Any]]:
    """Return the label and native series of each column of a dict or a frame, else []."""
    is_dict = isinstance(data, Mapping) and not hasattr(data, "shape")  # not a sparse DOK matrix
    if is_dict or _is_instance_of(data, "pandas", "DataFrame"):
        return list(data.items())
    if not is_frame(data):
        return []
    if hasattr(data, "column_names"):  # Arrow
        return list(zip(data.column_names, data.columns, strict=True))
    import narwhals

    wrapped = narwhals.from_native(collect_frame(data))
    return [(series.name, series.to_native()) for series in wrapped.iter_columns()]


def wrap_matrix(matrix: np.ndarray, names: Sequence[str] | int | None = None) -> Table:
    source = _LazySource(lambda index: _convert_cells(matrix[:, index], index + 1))
    numeric = matrix if matrix.dtype.kind in "iuf" else None
    return Table.from_source(source, names or matrix.shape[1], len(matrix), matrix=numeric)


def _is_sequence(value: Any) -> bool:
    is_text = isinstance(value, str | bytes)
    return hasattr(value, "__len__") and not is_text and getattr(value, "ndim", 1) > 0


def _convert_mapping(mapping: Mapping[Any, Any]) -> Table:
    names, columns = [str(name) for name in mapping], list(mapping.values())
    if not any(map(_is_sequence, columns)):
        columns = [[value[()] if isinstance(value, np.ndarray) else value] for value in columns]
    if not all(map(_is_sequence, columns)) or len(set(map(len, columns))) != 1:
        raise ValueError(_DICT_ERROR)
    if any(isinstance(column, Mapping) for column in columns):
        raise ValueError(_DICT_ERROR)
    check_same_index({"X": mapping})
    source = _LazySource(lambda index: _convert_cells(columns[index], names[index]))
    return Table.from_source(source, names, len(columns[0]))


def _convert_rows(rows: Sequence[Any]) -> Any:
    if not rows:
        return np.empty((0, 0))
    if all(isinstance(row, Mapping) or _is_instance_of(row, "pandas", "Series") for row in rows):
        names = dict.fromkeys(name for row in rows for name, _ in row.items())
        return _convert_mapping({name: [row.get(name) for row in rows] for name in names})
    try:
        array = np.asarray(rows)
    except ValueError:
        raise ValueError("the rows differ in length; give every row the same columns") from None
    return _convert_array(array if array.dtype.kind in "biuf" else np.array(rows, object))


def _convert_array(X: Any) -> Any:
    if isinstance(X, np.ma.MaskedArray):
        X = np.array(X.tolist(), object) if np.ma.is_masked(X) else X.data
    elif not hasattr(X, "shape"):
        X = np.asarray(X)
    if len(X.shape) != 2:
        raise ValueError(
            f"X must have 2 dimensions, a row for each example, not the shape {tuple(X.shape)}; "
            "reshape it: X.reshape(1, -1) is one row, X.reshape(len(X), -1) keeps the rows"
        )
    kind = getattr(X.dtype, "kind", "f")
    if kind == "c":
        raise ValueError("X holds complex numbers; give the real and imaginary parts a column each")
    return X if kind in "biuf" else wrap_matrix(X)


def to_table_or_matrix(X: Any) -> Any:
    """Convert `X` to a `Table`. A numeric matrix of any array library is returned unchanged."""
    if isinstance(X, Table):
        return X
    if isinstance(X, list | tuple):
        return _convert_rows(X)
    if isinstance(X, Mapping) and not hasattr(X, "shape"):
        return _convert_mapping(X)
    if isinstance(X, np.ndarray) and X.dtype.names:
        return _convert_mapping({name: X[name] for name in X.dtype.names})
    return _convert_frame(X) if is_frame(X) else _convert_array(X)
