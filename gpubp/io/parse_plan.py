"""Column typing and validation that the readers of text files and workbooks share."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpubp.io.data_file import DataFile
from gpubp.io.decimal_marks import infer_sample_marks, may_be_numeric, resolve_marks
from gpubp.io.layout import Layout
from gpubp.io.observations import validate_observations
from gpubp.io.request import ColumnRoles, ReadRequest
from gpubp.io.targets import MAX_NUMBER_LIKE_CLASSES
from gpubp.preprocessing.arrow import OFFSET_TIMESTAMP, ArrowSource, to_column
from gpubp.preprocessing.cells import MISSING_TOKENS
from gpubp.preprocessing.table import Table, format_count
from gpubp.utils.logs import log_message

_CANONICAL_INTEGER = r"^(0|-?[1-9]\d{0,17})$"  # text that round-trips through int64
_DATE_WITH_OFFSET = re.compile(r"\d{4}-\d\d-\d\d[ T][\d:.]+[-+Z]")  # ISO 8601


def make_no_rows_error(file: DataFile) -> ValueError:
    return ValueError(f"{file} has a header but no rows of data; export it again")


def _match_cells(column: pa.ChunkedArray, pattern: str) -> np.ndarray:
    """Return a mask of the non-null cells that match `pattern`."""
    mask = pc.and_kleene(pc.match_substring_regex(column, pattern), column.is_valid())
    return np.asarray(to_column(mask), bool)


def _find_empty_rows(columns: list[pa.ChunkedArray]) -> np.ndarray:
    """Return a mask of the rows that are null or blank in all `columns`."""
    empty = np.ones(len(columns[0]), bool)
    for column in sorted(columns, key=lambda column: column.type == pa.string()):
        nulls = np.asarray(to_column(column.is_null()), bool)
        empty &= nulls | _match_cells(column, r"^\s*$") if column.type == pa.string() else nulls
        if not empty.any():
            break
    return empty


def _cast_target(column: pa.ChunkedArray, has_decimal_points: bool) -> pa.ChunkedArray:
    """Cast a target column to a numeric type, if that is fast and lossless."""
    with suppress(pa.ArrowInvalid):
        if column.type == pa.float64():  # a sheet has no integer type
            return column.cast(pa.int64())
        if has_decimal_points and pc.any(pc.match_substring(column[:1000], ".")).as_py():
            has_few_values = all(  # which may be labels, such as 1.1 and 1.10
                len(cells.unique()) <= MAX_NUMBER_LIKE_CLASSES for cells in (column[:1000], column)
            )
            return column if has_few_values else column.cast(pa.float64())
        if all(_match_cells(cells, _CANONICAL_INTEGER).all() for cells in (column[:9], column)):
            return column.cast(pa.int64())
    return column


def _cast_offset_timestamps(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast text to OFFSET_TIMESTAMP if every cell is one. Otherwise it is parsed cell by cell."""
    has_time = pc.match_substring(column, ":")
    if not MISSING_TOKENS.issuperset(column.filter(pc.invert(has_time)).unique().to_pylist()):
        return column
    dates = pc.if_else(has_time, column, pa.nulls(len(column), pa.string()))
    local = pc.ascii_rtrim(pc.ascii_rtrim(dates, "0123456789:"), "+-Z")  # the offset, its sign
    with suppress(pa.ArrowInvalid):
        fields = (
            dates.cast(OFFSET_TIMESTAMP["utc"].type),
            local.cast(OFFSET_TIMESTAMP["local"].type),
        )
        return pc.make_struct(*fields, field_names=["utc", "local"])
    return column


@dataclass(frozen=True)
class ParsePlan:
    """Determines the column types for the parser, and builds the `Table` from its output."""

    file: DataFile
    layout: Layout
    request: ReadRequest
    separator: str = ","

    def _make_empty_table(self, width: int) -> Table:
        """Return the first `width` columns, without rows."""
        header = self.layout.header or ()
        names = [name or f"Unnamed: {index}" for index, name in enumerate(header[:width])]
        return Table.from_source(ArrowSource(None), names or width, 0, untyped=True)

    @cached_property
    def _sample_width(self) -> int:
        """The column count. A trailing separator adds no column, unless the model requires it."""
        preprocessor = self.request.preprocessor
        required = len(preprocessor.active_encoders) if preprocessor else 1
        if self.layout.header:
            names = self.request.get_schema_hints().names
            unnamed = (re.fullmatch(r"Unnamed: (\d+)", name) for name in names)
            required = max((int(match[1]) + 1 for match in unnamed if match), default=1)
        return max(self.layout.get_nonempty_width(), min(required, self.layout.width))

    @cached_property
    def _roles(self) -> ColumnRoles:
        return self.request.assign_roles(self._make_empty_table(self._sample_width))

    @cached_property
    def _offset_indices(self) -> set[int]:
        """The input columns with UTC offsets, which Arrow's parser would discard."""
        cells = (pair for row in self.layout.sample for pair in enumerate(row))
        indices = {index for index, cell in cells if ":" in cell and _DATE_WITH_OFFSET.match(cell)}
        return indices - self._roles.targets - self._roles.verbatim

    @property
    def text_indices(self) -> set[int]:
        """The columns to parse as text. One that is empty in the sample may be the target."""
        trailing = range(self._sample_width, self.layout.width)
        return self._roles.targets | self._roles.verbatim | self._offset_indices | set(trailing)

    @cached_property
    def sample_marks(self) -> set[str]:
        """The explicit decimal mark, or else those that are unambiguous in the sample."""
        explicit = self.request.options.decimal
        return (
            {explicit} if explicit else infer_sample_marks(self.layout.sample, self._roles.numeric)
        )

    def build_table(self, cells: pa.Table) -> Table:
        if not cells.num_rows:
            raise make_no_rows_error(self.file)
        width, roles = self._sample_width, self._roles
        if width < self.layout.width and not _find_empty_rows(cells.columns[width:]).all():
            width = self.layout.width
            roles = self.request.assign_roles(self._make_empty_table(width))
        table = self._make_empty_table(width)
        for index in (roles.targets & roles.numeric) - roles.verbatim:
            if cells.column(index).type in (pa.string(), pa.float64()):
                target = _cast_target(cells.column(index), self.sample_marks == {"."})
                cells = cells.set_column(index, str(index), target)
        column_marks, file_mark = self._infer_decimal_marks(cells, table, roles.numeric)
        self._log_layout(width)
        self._check_empty_rows(cells, roles.inputs)
        for index in self._offset_indices - roles.targets:
            cells = cells.set_column(
                index, str(index), _cast_offset_timestamps(cells.column(index))
            )
        source = ArrowSource(cells, column_marks)
        table = replace(table, source=source, rows=range(cells.num_rows), decimal_mark=file_mark)
        validate_observations(table, str(self.file))
        return table

    def _infer_decimal_marks(
        self, cells: pa.Table, table: Table, numeric_indices: Collection[int]
    ) -> tuple[dict[int, str], str | None]:
        """Return the mark of each numeric column that is still text, and that of the file."""
        explicit, preprocessor = self.request.options.decimal, self.request.preprocessor
        if explicit:
            return dict.fromkeys(numeric_indices, explicit), explicit
        types, sample, columns = cells.schema.types, self.layout.sample, {}
        for index in sorted(numeric_indices):
            if types[index] == pa.string() and may_be_numeric(row[index] for row in sample):
                distinct = cells.column(index).unique().drop_null().to_pylist()
                if may_be_numeric(distinct):
                    columns[index] = (
                        table.names[index],
                        [c for c in distinct if "." in c or "," in c],
                    )
        training_mark = preprocessor.decimal_mark if preprocessor else None
        marks, file_mark = resolve_marks(
            list(columns.values()), self.sample_marks, self.separator, training_mark
        )
        if (self.separator, file_mark) == (",", "."):
            file_mark = None  # the default pair is no evidence about a later file with semicolons
        return dict(zip(columns, marks, strict=True)), file_mark

    def _log_layout(self, width: int) -> None:
        if self.layout.title_count:
            lines = format_count(self.layout.title_count, "line")
            log_message(f"Skipped {lines} above the table in {self.file}.")
        if not self.layout.header and self.request.options.header is None and width > 1:
            log_message(
                f"{self.file} seems to have no header, so its first row is data and its columns "
                "are numbered from 1; --header or --no-header overrides."
            )

    def _check_empty_rows(self, cells: pa.Table, input_indices: Collection[int]) -> None:
        """Raise if all training rows are empty. At prediction, log the empty ones."""
        indices = input_indices if self.request.preprocessor else range(cells.num_columns)
        empty = np.flatnonzero(_find_empty_rows([cells.column(index) for index in indices]))
        if len(empty) == cells.num_rows and not self.request.preprocessor:
            raise make_no_rows_error(self.file)
        if len(empty) and not self.request.has_targets:
            log_message(
                f"{self.file} has {format_count(len(empty), 'row')} without any value to use, "
                f"first row {empty[0] + 1}; such a row is kept, to preserve the row numbers."
            )
