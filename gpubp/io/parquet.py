"""Reader of Parquet files and Hive-partitioned directories, which stay on disk."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpubp.io.arrow_formats import get_column_names
from gpubp.io.data_file import DataFile, translate_errors
from gpubp.io.observations import validate_observations
from gpubp.preprocessing.arrow import (
    convert_intervals,
    find_expandable_lists,
    get_element_names,
    get_list_length,
    get_numeric_dtype,
    split_lists,
    to_column,
    to_verbatim_column,
)
from gpubp.preprocessing.table import Block, Column, ColumnGetter, Table, TextColumn, format_names

_BLOCK_CELLS = 1 << 23
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 256, 1 << 16
_LIST_SAMPLE_ROWS = 2048
_COLUMN_BUFFER_BYTES = 1 << 14  # without a buffer, Arrow reads a whole row group at once
_SUFFIXES = ("", ".parquet", ".parq", ".pq")
_INT96_UNIT = "us"  # Arrow's default, nanoseconds, overflows silently outside 1677 to 2262
_MAX_VALIDATED_CELLS = 1 << 20  # the search for a total row decodes the file once more
# Formats whose log, not the directory listing, determines which files and rows are current.
_TABLE_FORMAT_BY_GLOB = {
    "_delta_log": "Delta Lake",
    "metadata/*.metadata.json": "Apache Iceberg",
    ".hoodie": "Apache Hudi",
    "snapshot/snapshot-*": "Apache Paimon",
    "_spark_metadata": "Spark Structured Streaming",
    "ducklake-*.parquet": "DuckLake",
}


def _open_native_file(file: DataFile) -> pa.NativeFile:
    if file.buffer is None:
        return pa.OSFile(str(file.path.absolute()))
    return pa.BufferReader(file.buffer)


@dataclass(frozen=True)
class _Fragment:
    """One Parquet file of a data set."""

    file: DataFile
    metadata: pq.FileMetaData
    types: dict[str, pa.DataType]  # of the stored columns
    leaf_indices: dict[str, int]  # of the stored columns in the row groups' statistics
    intervals: set[str]  # the INTERVAL columns, which Arrow reads as bytes
    partition_keys: dict[str, str]  # from directory names such as year=2024

    @classmethod
    def open(cls, file: DataFile, partition_keys: dict[str, str]) -> Self:
        with translate_errors(file, "Parquet"), _open_native_file(file) as handle:
            reader = pq.ParquetFile(handle, coerce_int96_timestamp_unit=_INT96_UNIT)
            schema, metadata = reader.schema_arrow, reader.metadata
            leaves = list(map(reader.schema.column, range(metadata.num_columns)))
            leaf_indices = {leaf.path: index for index, leaf in enumerate(leaves)}
            intervals = {leaf.path for leaf in leaves if leaf.converted_type == "INTERVAL"}
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            if sum(group.num_rows for group in groups) != metadata.num_rows:
                raise EOFError("its row counts disagree")
        types = {name: schema.field(name).type for name in get_column_names(schema)}
        partition_keys = {key: value for key, value in partition_keys.items() if key not in types}
        return cls(file, metadata, types, leaf_indices, intervals, partition_keys)

    def get_dtype(self, name: str, is_element: bool) -> np.dtype:
        if name in self.partition_keys:
            return np.dtype(np.float64)
        arrow_type = self.types[name].value_type if is_element else self.types[name]
        has_nulls = not pa.types.is_floating(arrow_type) and self._may_have_nulls(name)
        return get_numeric_dtype(arrow_type, has_nulls)

    def _may_have_nulls(self, name: str) -> bool:
        if name not in self.leaf_indices:
            return True
        groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        statistics = (group.column(self.leaf_indices[name]).statistics for group in groups)
        return any(s is None or not s.has_null_count or s.null_count for s in statistics)

    def iter_batches(
        self, names: list[str], start: int, stop: int, max_rows: int = _MAX_BLOCK_ROWS
    ) -> Iterator[pa.RecordBatch]:
        """Yield the rows `start` to `stop`, skipping the row groups outside that range."""
        stored = [name for name in dict.fromkeys(names) if name not in self.partition_keys]
        batch_size = min(max_rows, max(_MIN_BLOCK_ROWS, _BLOCK_CELLS // max(1, len(names))))
        with translate_errors(self.file, "Parquet"), _open_native_file(self.file) as handle:
            reader = pq.ParquetFile(
                handle,
                metadata=self.metadata,
                pre_buffer=False,
                buffer_size=_COLUMN_BUFFER_BYTES,
                coerce_int96_timestamp_unit=_INT96_UNIT,
                page_checksum_verification=True,
            )
            group_stop = 0
            for group in range(self.metadata.num_row_groups):
                row, group_stop = group_stop, group_stop + self.metadata.row_group(group).num_rows
                if max(row, start) >= min(group_stop, stop):
                    continue
                for batch in reader.iter_batches(min(batch_size, stop - row), [group], stored):
                    if row + batch.num_rows > start:
                        yield batch[max(0, start - row) : stop - row]
                    row += batch.num_rows
                    if row >= stop:
                        return
                if row != group_stop:
                    raise EOFError("rows are missing")


@dataclass(frozen=True)
class _ParquetSource:
    fragments: list[_Fragment]
    columns: list[tuple[str, int]]  # the stored name, and the index within a list
    list_lengths: dict[str, int]  # of the expanded list columns
    integer_keys: set[str]  # the partition keys whose values are all integers

    def get_dtype(self, index: int) -> np.dtype:
        name, _ = self.columns[index]
        return np.result_type(
            *{f.get_dtype(name, name in self.list_lengths) for f in self.fragments}
        )

    def _make_getter(
        self, fragment: _Fragment, batch: pa.RecordBatch, verbatim: bool
    ) -> ColumnGetter:
        @cache
        def get_arrays(name: str) -> list[pa.Array]:
            array = batch.column(name)
            if name in self.list_lengths:
                return split_lists(array, self.list_lengths[name], name)
            return [convert_intervals(array) if name in fragment.intervals else array]

        def get_column(index: int) -> Column:
            (name, element), keys = self.columns[index], fragment.partition_keys
            if name in self.integer_keys:
                return np.full(batch.num_rows, int(keys[name]))
            if name in keys:
                return TextColumn([keys[name]], np.zeros(batch.num_rows, np.intp))
            return (to_verbatim_column if verbatim else to_column)(get_arrays(name)[element], name)

        return get_column

    def iter_blocks(self, indices: Sequence[int], rows: range, verbatim: bool) -> Iterator[Block]:
        names, start, stop = [self.columns[index][0] for index in indices], rows.start, rows.stop
        for fragment in self.fragments:
            row_count = fragment.metadata.num_rows
            if start < row_count and stop > 0:
                for batch in fragment.iter_batches(names, start, stop):
                    yield batch.num_rows, self._make_getter(fragment, batch, verbatim)
            start, stop = start - row_count, stop - row_count


def _check_no_table_format(root: Path, paths: list[Path]) -> None:
    """Raise if `root` is, contains or is part of a table whose files may hold deleted rows."""
    while "=" in root.name or root.name == "data":  # a partition, or Iceberg's data directory
        root = root.parent
    directories = {parent for path in paths for parent in path.parents}
    for directory in sorted(d for d in directories if d.is_relative_to(root)):
        for pattern, table_format in _TABLE_FORMAT_BY_GLOB.items():
            if any(directory.glob(pattern)):
                raise ValueError(
                    f"{directory} is a table of {table_format}, whose Parquet files include "
                    "deleted rows; read it with that format's library, and save it as Parquet"
                )


def _find_list_length(fragments: list[_Fragment], name: str) -> int:
    """Return the length of the lists in the first batch that has any, or 0 if they differ."""
    for fragment in fragments:
        for batch in fragment.iter_batches(
            [name], 0, fragment.metadata.num_rows, _LIST_SAMPLE_ROWS
        ):
            if batch.column(name).null_count < batch.num_rows:
                return get_list_length(batch.column(name))
    return 0


def _open_directory(directory: Path) -> list[_Fragment]:
    """Open the files below `directory` in natural sort order, without markers such as _SUCCESS."""
    import pyarrow.dataset as ds  # lazily, because it imports pandas if that is installed

    root = directory.resolve()
    with translate_errors(DataFile(directory), "a directory of Parquet files"):
        files = ds.dataset(root, pa.schema([]), "parquet").files  # given a schema, it opens none
    paths = [Path(name) for name in files if Path(name).suffix.lower() in _SUFFIXES]
    if not paths:
        raise ValueError(f"the directory {directory} holds no Parquet files; name a data file")
    _check_no_table_format(root, paths)
    paths.sort(key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), str(path)))
    fragments = []
    for path in paths:
        relative = path.relative_to(root)
        # Declare the keys as strings: Arrow's type inference would read code=007 as 7.
        names = [unquote(name.partition("=")[0]) for name in relative.parts[:-1] if "=" in name]
        partitioning = ds.HivePartitioning(pa.schema([(name, pa.string()) for name in names]))
        values = ds.get_partition_keys(partitioning.parse(relative.as_posix()))
        keys = {name: values[name] or "" for name in names}
        fragments.append(_Fragment.open(DataFile(directory / relative), keys))
    return fragments


def read_parquet(file: DataFile, unexpanded: Collection[str] = ()) -> Table:
    """Open a file or a directory. `unexpanded` is as for `expand_lists`."""
    is_directory = file.buffer is None and file.path.is_dir()
    fragments = _open_directory(file.path) if is_directory else [_Fragment.open(file, {})]
    first = fragments[0]
    names = [*first.types, *first.partition_keys]
    for fragment in fragments:
        if mismatched := sorted(set(names) ^ {*fragment.types, *fragment.partition_keys}):
            raise ValueError(
                f"only one of {first.file} and {fragment.file} has the column "
                f"{format_names(mismatched)}; give every file in the directory the same columns"
            )
    integer_keys = {
        key
        for key in first.partition_keys
        if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", f.partition_keys.get(key, "")) for f in fragments)
    }
    lists = find_expandable_lists(pa.schema(first.types), unexpanded)
    lengths = {name: length for name in lists if (length := _find_list_length(fragments, name))}
    columns = [(name, element) for name in names for element in range(lengths.get(name, 1))]
    names = [n for name in names for n in get_element_names(name, lengths.get(name, 0)) or [name]]
    source = _ParquetSource(fragments, columns, lengths, integer_keys)
    row_count = sum(fragment.metadata.num_rows for fragment in fragments)
    table = Table.from_source(source, names, row_count, on_disk=True)
    if not is_directory and row_count * len(names) <= _MAX_VALIDATED_CELLS:
        validate_observations(table, str(file))
    return table
