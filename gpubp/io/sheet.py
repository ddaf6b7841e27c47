"""Loading of one worksheet with calamine. It runs in a subprocess, so its imports are minimal."""

import sys
from array import array
from collections.abc import Iterable, Sequence
from datetime import timedelta
from math import nan
from typing import IO, Any, NamedTuple
from zipfile import ZipFile, is_zipfile

import python_calamine as calamine

from gpubp.io.sheet_xml import Position, find_uncached_formulas, iter_ods_merged_ranges

_SAMPLE_ROWS = 200
_UNCACHED_FORMULA = "a formula with no stored value (open and save the file in a spreadsheet)"
_OUTSIDE_TABLE = "a value outside the table"

type Rows = list[list[Any]]


class Sheet(NamedTuple):
    """A worksheet's values. The first `_SAMPLE_ROWS` rows, which include any header, are text."""

    worksheet_names: list[str]  # the visible ones first
    name: str | None = None  # None if the requested worksheet does not exist
    head: Sequence[list[str]] = ()  # rows
    head_numbers: Sequence[list[bool]] = ()  # for each row, whether each cell is a number or empty
    tail: Sequence[array[float] | list[str]] = ()  # the columns of the other rows
    skipped_cells: Sequence[tuple[str, int, str]] = ()  # cause, count and the first cell's address


def _format_address(row: int, column: int) -> str:
    letters = ""
    while column >= 0:
        letters, column = chr(ord("A") + column % 26) + letters, column // 26 - 1
    return f"{letters}{row + 1}"


def format_cell(value: Any) -> str:
    """Return the text that a CSV file has for `value`. A duration is its seconds."""
    value = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, float):
        return repr(value).removesuffix(".0") if value == value else ""
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _is_number(value: Any) -> bool:
    return type(value) in (float, int)


def _fill_merged_ranges(rows: Rows, ranges: Iterable[tuple[Position, Position]]) -> None:
    """Copy each range's value to all its rows and, except in titles and headers, its columns."""
    for (top, left), (bottom, right) in ranges:
        if top < len(rows) and left < len(rows[top]):
            width = len(rows[top][left : right + 1]) if any(map(_is_number, rows[top])) else 1
            for row in rows[top : bottom + 1]:
                row[left : left + width] = [rows[top][left]] * width


def _find_table_columns(rows: Rows) -> range:
    """Return the columns from the first with a value to the first empty one after the header."""
    is_used = [column.count(None) < len(rows) for column in zip(*rows, strict=True)]
    filled = [[i for i, cell in enumerate(row) if cell is not None] for row in rows[:_SAMPLE_ROWS]]
    max_count = max(map(len, filled), default=0)
    last = next((row[-1] for row in filled if 2 * len(row) > max_count), len(is_used) - 1)
    return range([*is_used, True].index(True), [*is_used, False].index(False, max(last, 0)))


def _clear_unusable_cells(rows: Rows, formulas: list[Position]) -> dict[str, list[Position]]:
    """Empty the error cells, `formulas` and cells outside the table; return them by cause."""
    skipped = {_UNCACHED_FORMULA: formulas}
    for i, row in enumerate(rows):
        if calamine.CellError in map(type, row):
            for j, cell in enumerate(row):
                if isinstance(cell, calamine.CellError):
                    skipped.setdefault(f"the error {cell.value!a}", []).append((i, j))
    for positions in skipped.values():
        for i, j in positions:
            if i < len(rows) and j < len(rows[i]):
                rows[i][j] = None
    columns = _find_table_columns(rows)
    skipped[_OUTSIDE_TABLE] = []
    for i, row in enumerate(rows):
        outside = enumerate(row[columns.stop :], columns.stop)
        skipped[_OUTSIDE_TABLE] += [(i, j) for j, cell in outside if cell is not None]
        del row[columns.stop :], row[: columns.start]
    return skipped


def _pack_column(cells: Sequence[Any]) -> array[float] | list[str]:
    if set(map(type, cells)) <= {float, int, type(None)}:
        return array("d", [nan if cell is None else cell for cell in cells])
    return list(map(format_cell, cells))


def _limit_memory(byte_count: int) -> None:
    """Make a larger allocation fail at once. calamine allocates a sheet's whole bounding box."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(
            resource.RLIMIT_AS, (byte_count, resource.getrlimit(resource.RLIMIT_AS)[1])
        )


def load_sheet(stream: IO[bytes], max_bytes: str, requested: str | None = None) -> Sheet:
    """Load the worksheet `requested`, or else the first visible one, in `max_bytes` of memory."""
    _limit_memory(int(max_bytes))
    workbook = calamine.CalamineWorkbook.from_filelike(stream)
    sheets = [s for s in workbook.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
    sheets.sort(key=lambda sheet: sheet.visible != calamine.SheetVisibleEnum.Visible)
    names = [sheet.name for sheet in sheets]
    name = next((name for name in names if requested in (None, name)), None)
    if name is None:
        return Sheet(names)
    archive = ZipFile(stream) if is_zipfile(stream) else None
    members = archive.namelist() if archive else []
    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells="content.xml" not in members)
    except calamine.CalamineError as error:
        raise MemoryError if "limit exceeded" in str(error) else error from None
    rows: Rows = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
    if archive and "content.xml" in members:
        _fill_merged_ranges(rows, iter_ods_merged_ranges(archive, name))
    else:
        _fill_merged_ranges(rows, sheet.merged_cell_ranges)
    formulas = []
    if archive and "xl/workbook.xml" in members:
        formulas = find_uncached_formulas(archive, name)
    skipped = _clear_unusable_cells(rows, formulas)
    while rows and not any(format_cell(cell).strip() for cell in rows[-1]):
        rows.pop()
    start = next((i for i, row in enumerate(rows) if row.count(None) < len(row)), 0)
    head, tail = rows[start : start + _SAMPLE_ROWS], rows[start + _SAMPLE_ROWS :]
    return Sheet(
        names,
        name,
        [list(map(format_cell, row)) for row in head],
        [[cell is None or _is_number(cell) for cell in row] for row in head],
        list(map(_pack_column, zip(*tail, strict=True))),
        [(cause, len(c), _format_address(*c[0])) for cause, c in skipped.items() if c],
    )
