"""`Table`: the common view of files and data frames, as named columns read in blocks of rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from gpubp.preprocessing.cells import normalize_name

_MAX_QUOTED_LENGTH = 60  # characters of user data in a message


@dataclass(frozen=True)
class TextColumn:
    """A dictionary-encoded column: row i is `values[codes[i]]`, and "" where it is missing."""

    values: list[str]
    codes: np.ndarray
    categorical: bool = False  # the source has a categorical dtype
    decimal_mark: str | None = None  # inferred from the file

    @classmethod
    def from_cells(cls, cells: Iterable[str]) -> Self:
        code_by_value: dict[str, int] = {}
        codes = [code_by_value.setdefault(cell, len(code_by_value)) for cell in cells]
        return cls(list(code_by_value), np.array(codes, np.intp))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return replace(self, codes=self.codes[rows])

    def remove_unused_values(self) -> Self:
        used, codes = np.unique(self.codes, return_inverse=True)
        return replace(self, values=[self.values[code] for code in used.tolist()], codes=codes)


# An array holds numbers, booleans or dates; NaN and NaT are missing values. Dates with a time zone
# have the shape (row_count, 2): UTC and local time.
type Column = np.ndarray | TextColumn
type ColumnGetter = Callable[[int], Column]
type Block = tuple[int, ColumnGetter]  # a row count, and the columns by source index
type RowNumbers = range | np.ndarray  # 1-based, as in messages
type Names = str | int | Iterable[str | int] | None  # column names, or 1-based column numbers


def to_names(names: Names) -> tuple[str, ...]:
    if names is None:
        return ()
    return tuple(map(str, [names] if isinstance(names, str | int) else names))


def format_value(value: Any) -> str:
    """Convert a Python value to text. 3.0 gives "3": a missing value makes integers floats."""
    if value is None or (isinstance(value, float) and value != value):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def is_datetime(column: Column) -> bool:
    return isinstance(column, np.ndarray) and column.dtype.kind == "M"


def drop_local_time(column: np.ndarray) -> np.ndarray:
    """Return a 1-D array: the UTC times of dates with a time zone, and otherwise `column`."""
    return column[:, 0] if column.ndim == 2 else column


def to_text(column: Column) -> TextColumn:
    if isinstance(column, TextColumn):
        return column
    values, codes = np.unique(drop_local_time(column), return_inverse=True)
    return TextColumn([format_value(value) for value in values.tolist()], codes)


def get_cell_text(column: Column, row: int) -> str:
    if isinstance(column, TextColumn):
        return column.values[column.codes[row]].strip()
    return str(drop_local_time(column)[row])


def truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_QUOTED_LENGTH else text[: _MAX_QUOTED_LENGTH - 3] + "..."


def format_names(names: Sequence[str], max_count: int = 6) -> str:
    """Quote the first `max_count` names and count the rest."""
    quoted = ", ".join(repr(truncate_text(name)) for name in names[:max_count])
    return quoted + (f" and {len(names) - max_count:,} more" if len(names) > max_count else "")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def find_columns(requested: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Return the index of each requested name, matched exactly or else by `normalize_name`.

    The index is None for an absent name. A name that matches several columns raises ValueError.
    """
    if not requested or (tuple(requested) == tuple(names) and len(set(names)) == len(names)):
        return list(range(len(requested)))
    exact: dict[str, list[int]] = {}
    normalized: dict[str, list[int]] = {}
    reserved = set(requested)
    for index, name in enumerate(names):
        exact.setdefault(name, []).append(index)
        if name not in reserved:
            normalized.setdefault(normalize_name(name), []).append(index)
    indices: list[int | None] = []
    for name in requested:
        matches = exact.get(name) or normalized.pop(normalize_name(name), [])
        if len(matches) > 1:
            raise ValueError(f"{len(matches)} columns are named {name!r}; make the names unique")
        indices.append(matches[0] if matches else None)
    return indices


class Source(Protocol):
    """The storage behind a `Table`."""

    def get_dtype(self, index: int) -> np.dtype:
        """Return a dtype that holds the column's numbers and missing values in every block."""

    def iter_blocks(self, indices: Sequence[int], rows: range, verbatim: bool) -> Iterator[Block]:
        """Yield `rows` in order, with at least the columns `indices`.

        With `verbatim`, `to_text` of a column reproduces its stored cells without loss.
        """


def _take_rows(get_column: ColumnGetter, rows: slice | np.ndarray, index: int) -> Column:
    column = get_column(index)[rows]
    return column.remove_unused_values() if isinstance(column, TextColumn) else column


@dataclass(frozen=True)
class _CopiedSource:
    """A deep copy of a range of another source's rows."""

    dtypes: dict[int, np.dtype]
    blocks: list[tuple[range, dict[int, Column]]]

    def get_dtype(self, index: int) -> np.dtype:
        return self.dtypes[index]

    def iter_blocks(self, indices: Sequence[int], rows: range, verbatim: bool) -> Iterator[Block]:
        for stored, columns in self.blocks:
            overlap = slice(max(rows.start - stored.start, 0), max(rows.stop - stored.start, 0))
            if stored[overlap]:
                yield len(stored[overlap]), partial(_take_rows, columns.__getitem__, overlap)


@dataclass(frozen=True, eq=False)
class Table:
    """A view of a subset of the columns and rows of a `Source`."""

    source: Source
    names: tuple[str, ...]
    source_indices: tuple[int, ...]  # of each column
    rows: range | np.ndarray  # ascending row indices in the source
    has_names: bool = True  # if False, `names` are 1-based column numbers
    on_disk: bool = False
    untyped: bool = False  # from a text file, JSON or a sheet, where numbers may be stored as text
    decimal_mark: str | None = None  # inferred from the file
    target_indices: tuple[int, ...] = ()  # of the columns that `drop_targets` removed
    matrix: np.ndarray | None = None  # all cells, if they are numbers of one dtype

    @classmethod
    def from_source(
        cls, source: Source, names: Sequence[str] | int, row_count: int, **fields: Any
    ) -> Self:
        """Return a view of all of `source`. `names` is a column count if there are no names."""
        has_names = not isinstance(names, int)
        names = [str(index + 1) for index in range(names)] if isinstance(names, int) else names
        indices = tuple(range(len(names)))
        return cls(source, tuple(names), indices, range(row_count), has_names, **fields)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.names)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        """Select rows by a contiguous slice or a boolean mask."""
        selected = self.rows[rows] if isinstance(rows, slice) else np.asarray(self.rows)[rows]
        return replace(self, rows=selected, matrix=None)

    def get_indices(self, names: Sequence[str], purpose: str) -> list[int]:
        """Return the indices of the columns `names`. An absent name raises ValueError."""
        indices = find_columns(names, self.names)
        if None in indices:
            available = format_names(self.names, 12)
            if not self.has_names:
                available = f"no header: use 1 to {len(self.names) + len(self.target_indices)}"
            name = names[indices.index(None)]
            raise ValueError(f"there is no column {name!r} {purpose}; the data has {available}")
        return list(dict.fromkeys(index for index in indices if index is not None))

    def select_columns(self, indices: Sequence[int]) -> Self:
        names = tuple(self.names[index] for index in indices)
        source_indices = tuple(self.source_indices[index] for index in indices)
        return replace(self, names=names, source_indices=source_indices, matrix=None)

    def drop_targets(self, indices: Sequence[int]) -> Self:
        remaining = sorted(set(range(len(self.names))) - set(indices))
        return replace(self.select_columns(remaining), target_indices=tuple(indices))

    def _iter_source_blocks(self, verbatim: bool = False) -> Iterator[tuple[range, ColumnGetter]]:
        """Yield the source's blocks from this table's first row to its last."""
        if len(self) and self.names:
            start = int(self.rows[0])
            rows = range(start, int(self.rows[-1]) + 1)
            for count, get_column in self.source.iter_blocks(self.source_indices, rows, verbatim):
                yield range(start, start + count), get_column
                start += count

    def copy(self) -> Self:
        """Copy the selected rows, so that the source's memory can be freed."""
        blocks = [
            (rows, {index: deepcopy(get_column(index)) for index in self.source_indices})
            for rows, get_column in self._iter_source_blocks()
        ]
        dtypes = {index: self.source.get_dtype(index) for index in self.source_indices}
        source = _CopiedSource(dtypes, blocks)
        return replace(self, source=source, rows=deepcopy(self.rows), matrix=None)

    def iter_blocks(self, verbatim: bool = False) -> Iterator[tuple[RowNumbers, ColumnGetter]]:
        """Yield each block's row numbers, and a function that converts its column at an index."""
        for block, get_column in self._iter_source_blocks(verbatim):
            row_numbers: RowNumbers = range(block.start + 1, block.stop + 1)
            if not isinstance(self.rows, range):
                rows = self.rows[slice(*np.searchsorted(self.rows, [block.start, block.stop]))]
                row_numbers = rows + 1
                get_column = partial(_take_rows, get_column, rows - block.start)
            if len(row_numbers):
                yield row_numbers, partial(self._get_column, get_column)

    def _get_column(self, get_source_column: ColumnGetter, index: int) -> Column:
        return get_source_column(self.source_indices[index])

    def iter_text_rows(self) -> Iterator[tuple[str, ...]]:
        """Yield each row's cells verbatim."""
        for _, get_column in self.iter_blocks(verbatim=True):
            texts = (to_text(get_column(index)) for index in range(len(self.names)))
            yield from zip(*(np.array(t.values, object)[t.codes] for t in texts), strict=True)
