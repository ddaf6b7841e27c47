"""One pass over the training rows that collects column statistics, and their merge over ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpubp.preprocessing.column_statistics import ColumnStatistics
from gpubp.preprocessing.frames import to_table_or_matrix, wrap_matrix
from gpubp.preprocessing.identifiers import find_leaked_targets, find_target_in_matrix
from gpubp.preprocessing.table import Names, Table, find_columns, format_names, to_names
from gpubp.utils.logs import log_message


@dataclass(frozen=True)
class TableStatistics:
    """The statistics of one MPI rank's rows. See `Table` for the metadata fields."""

    shape: tuple[int, int]
    columns: list[ColumnStatistics] | None = None  # None for a plain matrix
    has_names: bool = False
    target_indices: tuple[int, ...] = ()
    decimal_mark: str | None = None
    ignored_indices: frozenset[int] = frozenset()
    leaked_indices: frozenset[int] = frozenset()  # of the columns that leak the target

    def get_names_or_width(self) -> list[str] | int:
        return self.shape[1] if self.columns is None else [column.name for column in self.columns]


def _get_first_target(y: np.ndarray | None, row_count: int) -> np.ndarray:
    """Return one target for each row, or zeros if `y` is absent or has another length."""
    if y is None or y.shape[:1] != (row_count,) or not y.size:
        return np.zeros(row_count, bool)
    return y.reshape(row_count, -1)[:, 0]


def _log_target_in_matrix(X: Any, y: np.ndarray | None) -> None:
    """Log only: a plain matrix keeps all its columns, since the caller may rely on their count."""
    if isinstance(X, np.ndarray) and y is not None and (indices := find_target_in_matrix(X, y)):
        numbers = format_names([str(index + 1) for index in indices])
        log_message(f"Column {numbers} of X is the target itself; ignore it unless it is intended.")


def compute_statistics(
    X: Any, ignore: Names, categorical: Names, y: np.ndarray | None, target_names: Sequence[str]
) -> TableStatistics:
    X, ignore, categorical = to_table_or_matrix(X), to_names(ignore), to_names(categorical)
    if not X.shape[0] or not (isinstance(X, Table) or ignore or categorical):
        _log_target_in_matrix(X, y)
        return TableStatistics(tuple(X.shape))
    if not isinstance(X, Table | np.ndarray):
        raise ValueError("ignore and categorical need a table, a file or a NumPy array as X")
    table = X if isinstance(X, Table) else wrap_matrix(X)
    find_columns(table.names, table.names)  # raises for a duplicate name
    ignored = frozenset(table.get_indices(ignore, "to ignore"))
    declared = table.get_indices(categorical, "to read as categories")
    statistics = [ColumnStatistics(name, i in declared) for i, name in enumerate(table.names)]
    indices = [index for index in range(len(statistics)) if index not in ignored]
    selected, targets = table.select_columns(indices), _get_first_target(y, len(table))
    for row_numbers, get_column in selected.iter_blocks():
        block_targets, targets = targets[: len(row_numbers)], targets[len(row_numbers) :]
        for selected_index, index in enumerate(indices):
            if not statistics[index].is_final():
                statistics[index].add_block(get_column(selected_index), row_numbers, block_targets)
    leaked = () if y is None else find_leaked_targets(selected, y, target_names)
    return TableStatistics(
        table.shape,
        statistics,
        table.has_names,
        table.target_indices,
        table.decimal_mark,
        ignored,
        frozenset(indices[index] for index in leaked),
    )


def merge_statistics(results: Sequence[TableStatistics | Exception]) -> TableStatistics:
    """Merge the results of all ranks, or raise the first exception among them."""
    shards = []
    for result in results:
        if isinstance(result, Exception):
            raise result
        if result.shape[0]:
            shards.append(result)
    if not shards:
        raise ValueError("the data has no rows to train on")
    first = shards[0]
    if not first.shape[1]:
        raise ValueError("the data has no input columns; for a text file, give its --separator")
    if any(shard.get_names_or_width() != first.get_names_or_width() for shard in shards):
        raise ValueError("the ranks hold different columns; give each the same, in one order")
    if first.columns is None or len(shards) == 1:
        return first
    merged = [ColumnStatistics(column.name) for column in first.columns]
    for shard in shards:
        for total, column in zip(merged, shard.columns or (), strict=True):
            total.merge(column)
    leaked = frozenset.intersection(*(shard.leaked_indices for shard in shards))
    return replace(first, columns=merged, leaked_indices=leaked)
