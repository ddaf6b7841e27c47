"""Reader of Excel and OpenDocument workbooks. calamine can abort, so it runs in a subprocess."""

from array import array
from contextlib import suppress

import numpy as np
import pyarrow as pa

from gpubp.io.data_file import DataFile, translate_errors
from gpubp.io.isolation import ParserCrashError, call_isolated
from gpubp.io.layout import detect_layout
from gpubp.io.parse_plan import ParsePlan, make_no_rows_error
from gpubp.io.request import ReadRequest
from gpubp.io.sheet import Sheet, format_cell, load_sheet
from gpubp.preprocessing.arrow import wrap_array
from gpubp.preprocessing.table import Table, format_count, format_names
from gpubp.utils.logs import log_message
from gpubp.utils.memory import format_bytes, get_available_memory

# The subprocess's memory limit. A full sheet needs about 30 bytes for each byte of its file.
_BASE_MEMORY_BYTES, _MEMORY_PER_FILE_BYTE = 1 << 29, 1000


def _load_sheet(file: DataFile, requested: str | None) -> Sheet:
    max_bytes = _BASE_MEMORY_BYTES + _MEMORY_PER_FILE_BYTE * len(file.map_contents())
    max_bytes = min(max_bytes, get_available_memory())
    arguments = [str(max_bytes)] if requested is None else [str(max_bytes), requested]
    sheet = None
    with (
        file.open() as stream,
        translate_errors(file, "a workbook without a password"),
        suppress(ParserCrashError, MemoryError),
    ):
        sheet = call_isolated(load_sheet, stream, *arguments)
    if sheet is None:
        raise ValueError(
            f"{file} is damaged, or its sheet's used range needs over {format_bytes(max_bytes)}; "
            "delete any stray cell far from the table (Ctrl+End goes there), or save it as CSV"
        )
    names = sheet.worksheet_names
    if sheet.name is None:
        missing = "worksheet" if requested is None else f"sheet {requested!r}"
        raise ValueError(f"{file} has no {missing}; it has {format_names(names, 12) or 'charts'}")
    if requested is None and len(names) > 1:
        log_message(
            f"Read the first sheet of {file} that is visible; "
            f"--sheet selects: {format_names(names)}."
        )
    for cause, count, address in sheet.skipped_cells:
        cells = format_count(count, "cell")
        log_message(f"{file} has {cause} in {cells}, first {address}; read as empty.")
    return sheet


def _build_column(sheet: Sheet, index: int, first_row: int) -> pa.Array:
    """Return a column from `first_row` on: float64 if it has only numbers, otherwise text."""
    head = [row[index] for row in sheet.head[first_row:]]
    tail = sheet.tail[index] if sheet.tail else array("d")
    if isinstance(tail, array) and all(row[index] for row in sheet.head_numbers[first_row:]):
        numbers = np.concatenate([[float(cell or "nan") for cell in head], tail])
        return wrap_array(pa.float64(), ~np.isnan(numbers), numbers)
    cells = [cell.encode() for cell in (*head, *map(format_cell, tail))]
    offsets = np.cumsum([0, *map(len, cells)])
    text = wrap_array(pa.large_string(), np.diff(offsets) > 0, offsets, b"".join(cells))
    return text.cast(pa.string())


def read_workbook(file: DataFile, request: ReadRequest) -> Table:
    sheet = _load_sheet(file, request.options.sheet)
    rows = dict(enumerate([cell.strip() for cell in row] for row in sheet.head))
    rows = {index: row for index, row in rows.items() if any(row)}
    try:
        layout = detect_layout(list(rows.values()), request.get_schema_hints())
    except ValueError as error:
        raise ValueError(f"in the sheet {sheet.name!r} of {file}, {error}") from None
    if not layout.sample:
        raise make_no_rows_error(file)
    first_row = list(rows)[layout.title_count] + (1 if layout.header else 0)
    columns = {str(i): _build_column(sheet, i, first_row) for i in range(layout.width)}
    cells = pa.Table.from_arrays(list(columns.values()), list(columns))
    return ParsePlan(file, layout, request).build_table(cells)
