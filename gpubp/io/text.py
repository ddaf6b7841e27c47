"""Reader of CSV, TSV and whitespace-separated files, on Arrow's CSV parser."""

import codecs
import re

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpubp.io.arrow_formats import read_json_lines
from gpubp.io.data_file import Buffer, DataFile, translate_errors
from gpubp.io.decoding import read_as_utf8
from gpubp.io.layout import detect_layout, detect_separator, infer_width, is_r_table, split_rows
from gpubp.io.parse_plan import ParsePlan, make_no_rows_error
from gpubp.io.request import ReadRequest
from gpubp.preprocessing.cells import MISSING_TOKENS
from gpubp.preprocessing.table import Table, format_count, truncate_text
from gpubp.utils.logs import log_message
from gpubp.utils.memory import require_memory

MAX_COLUMNS = 100_000
MAX_LINE_BYTES = 1 << 22
_MIN_SAMPLE_BYTES, _MIN_SAMPLE_LINES = 1 << 16, 16  # for layout detection
_MIN_PARALLEL_BYTES = 1 << 20
_BLOCK_BYTES_PER_COLUMN, _MAX_BLOCK_BYTES = 1 << 14, 1 << 28  # Arrow is slow on blocks of few rows
_OVERHEAD_BYTES_PER_COLUMN = 40_000  # in Arrow, independent of the row count (measured)
_INTEGERS_ONLY_MARK = "\x01"  # as Arrow's decimal point, it leaves fractional numbers as text
_PADDING = " \t\r\n\0\x1a`"  # whitespace, the DOS end-of-file byte and a Markdown code fence
_DATE_THEN_TIME = re.compile(rb"((?<!\S)\d{4}-\d\d-\d\d) (?=\d\d:\d\d)")
_JSON_LINES = re.compile(rb'([#/`].*\n)*\s*\{\s*"')
_LIBSVM = (
    rb"(#.*\n)*(\S+( \d+:\S+)? *\r?\n){0,9}"  # comments, and rows too short to be evidence
    rb"[-+]?[\d.,]+( qid:\d+)?( \d+:[-+\d.eE]+){2,} *(#.*)?\r?\n"
)
_UNSUPPORTED_FORMATS = {
    rb"\s*\[\s*[\[{]": "one JSON array; save it as JSON Lines, an object on each line, or as CSV",
    rb"(?i)\s*<(\?xml|!doctype|html|table)": "XML or HTML; save its table as CSV",
    rb"(?i)(%.*\n|\r?\n)*@relation": "in Weka's ARFF format; save it as CSV",
    _LIBSVM: "in libsvm's format; load it in Python with scikit-learn's load_svmlight_file",
}


def _make_size_error(file: DataFile, cause: str) -> ValueError:
    return ValueError(
        f"{file} has {cause}; a text file may have {MAX_COLUMNS:,} columns and lines of "
        f"{MAX_LINE_BYTES >> 20} MiB, so save wider data as .npy"
    )


def _read_first_lines(file: DataFile, data: Buffer) -> list[bytes]:
    byte_count = _MIN_SAMPLE_BYTES
    while True:
        lines = data[:byte_count].splitlines(keepends=True)
        if max(map(len, lines), default=0) > MAX_LINE_BYTES:
            raise _make_size_error(file, "too long a line")
        if byte_count >= len(data):
            return lines
        if len(lines) > _MIN_SAMPLE_LINES or byte_count > 2 * MAX_LINE_BYTES:
            return lines[:-1]
        byte_count *= 4


def _decode_lines(lines: list[bytes]) -> list[str]:
    return [line.decode("utf-8-sig") for line in lines] or [""]


def _collapse_whitespace(file: DataFile, data: Buffer, head: list[bytes]) -> bytes:
    """Return whitespace-separated text with one space between cells.

    A date followed by a time becomes one cell, unless the header has a name for each.
    """
    require_memory(4 * len(data), f"reading {file}", "save it with commas between the cells")
    text = b"\n".join(b" ".join(line.split()) for line in data[:].splitlines())
    if not any(map(_DATE_THEN_TIME.search, head)):
        return text
    joined = _DATE_THEN_TIME.sub(rb"\1T", text)
    rows = list(split_rows(_decode_lines(_read_first_lines(file, joined)), " ").values())
    max_width = max((len(row) for row in rows if row[0] != "#"), default=0)
    return joined if max_width <= infer_width(rows) else text


def _find_data_start(data: Buffer) -> int:
    """Return the offset after any byte-order mark, blank lines and Markdown code fence."""
    prefix = re.compile(rb"(\xef\xbb\xbf)?([\r\n]*```.*\n)?[\r\n]*").match(data)
    return prefix.end() if prefix else 0


def _find_data_end(data: Buffer, separator: str) -> int:
    """Return the end offset of the last non-empty row. Spreadsheets export trailing empty rows."""
    padding, end = (_PADDING + separator).encode(), len(data)
    while end:
        start = max(0, end - _MIN_SAMPLE_BYTES)
        end = start + len(data[start:end].rstrip(padding))
        if end > start:
            break
    line_end = re.compile(rb"[\r\n\x1a]|\Z").search(data, end)
    return line_end.start() if line_end else len(data)


def _parse_csv(plan: ParsePlan, text: pa.Buffer, has_quotes: bool) -> pa.Table:
    """Parse the data rows. Arrow infers the type of each column not in `plan.text_indices`."""
    width, separator, marks = plan.layout.width, plan.separator, plan.sample_marks
    # If the rows contain their targets, skipping a row of separators cannot misalign them.
    padding = _PADDING + (f'"{separator}' if plan.request.has_targets else "")
    invalid_rows = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(padding):
            return "skip"
        invalid_rows.append(row)
        return "error"

    names = [str(index) for index in range(width)]
    read_options = pyarrow.csv.ReadOptions(
        column_names=names,
        block_size=min(_MAX_BLOCK_BYTES, max(MAX_LINE_BYTES, width * _BLOCK_BYTES_PER_COLUMN)),
        use_threads=len(text) > _MIN_PARALLEL_BYTES,
    )
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=separator,
        newlines_in_values=has_quotes,  # False lets Arrow split the text into blocks faster
        ignore_empty_lines=width > 1,  # in a single column they are missing values
        invalid_row_handler=handle_invalid_row,
    )
    convert_options = pyarrow.csv.ConvertOptions(
        check_utf8=False,
        column_types={names[index]: pa.string() for index in plan.text_indices},
        null_values=sorted(MISSING_TOKENS),
        true_values=[],
        false_values=[],
        decimal_point=min(marks) if len(marks) == 1 else _INTEGERS_ONLY_MARK,
    )
    try:
        with translate_errors(plan.file, "a table"):
            stream = pa.BufferReader(text)
            return pyarrow.csv.read_csv(stream, read_options, parse_options, convert_options)
    except ValueError as error:
        raise _explain_parse_error(error, plan, invalid_rows) from None


def _explain_parse_error(
    error: ValueError, plan: ParsePlan, invalid_rows: list[pyarrow.csv.InvalidRow]
) -> ValueError:
    if invalid_rows:
        row = invalid_rows[0]
        return ValueError(
            f"{plan.file} has {format_count(plan.layout.width, 'column')} but the row "
            f"{truncate_text(row.text)!r} has {row.actual_columns}; give it a cell for each "
            "column, with quotes around any cell that holds the separator, or give --separator"
        )
    if "straddl" in str(error.__cause__):
        return _make_size_error(plan.file, "a quote that is never closed, or too long a line")
    return error


def _check_balanced_quotes(plan: ParsePlan, cells: pa.Table) -> None:
    """Raise if an unbalanced quote has merged several rows into one cell."""
    for column in cells.columns:
        if column.type != pa.string():
            continue
        buffers = (bytes(chunk.buffers()[2] or b"") for chunk in column.chunks)
        if not any(b"\n" in data or b"\r" in data for data in buffers):
            continue
        for text in column.filter(pc.match_substring_regex(column, r"[\r\n]")).to_pylist():
            lines = [line for line in text.splitlines() if line.strip()]
            contains_rows = text.count(plan.separator) == (cells.num_columns - 1) * (len(lines) - 1)
            # With two columns, prose often has as many commas as line breaks.
            is_conclusive = cells.num_columns > 2 or text == column[-1].as_py()
            if len(lines) > 1 and contains_rows and is_conclusive:
                raise ValueError(
                    f"{plan.file} has an unbalanced quote before {truncate_text(lines[0])!r}, "
                    "which merges the next rows into one cell; close or remove the quote"
                )


def _make_plan(
    file: DataFile, head: list[bytes], separator: str, request: ReadRequest
) -> tuple[ParsePlan, int]:
    """Return the plan for the first lines `head`, and the byte count of the titles and header."""
    lines = _decode_lines(head)
    rows = split_rows(lines, separator)
    width = infer_width(list(rows.values()))
    if width > MAX_COLUMNS:
        raise _make_size_error(file, f"{width:,} columns")
    try:
        layout = detect_layout(list(rows.values()), request.get_schema_hints(), is_r_table(lines))
    except ValueError as error:
        raise ValueError(f"in {file}, {error}") from None
    line_range = list(rows)[layout.title_count]
    first_line = line_range.stop if layout.header else line_range.start if layout.title_count else 0
    return ParsePlan(file, layout, request, separator), sum(map(len, head[:first_line]))


def _read_delimited(file: DataFile, data: Buffer, request: ReadRequest) -> Table:
    head = _read_first_lines(file, data)
    separator = request.options.separator
    separator = separator or detect_separator(_decode_lines(head), request.get_schema_hints())
    if separator == " ":
        data = _collapse_whitespace(file, data, head)
        head = _read_first_lines(file, data)
    plan, start = _make_plan(file, head, separator, request)
    start, end = start or _find_data_start(data), _find_data_end(data, separator)
    if end <= start:
        raise make_no_rows_error(file)
    # A cell takes 8 bytes as a number, and its own length as text.
    width = plan.layout.width
    cells_per_byte = len(plan.layout.sample) * width / sum(map(len, head))
    byte_count = int(len(data) * (1 + 8 * cells_per_byte)) + width * _OVERHEAD_BYTES_PER_COLUMN
    require_memory(byte_count, f"reading {file}", "save it as Parquet or .npy, which stay on disk")
    has_quotes = data.find(b'"', start) >= 0
    cells = _parse_csv(plan, pa.py_buffer(data)[start : end + 1], has_quotes)
    if has_quotes:
        _check_balanced_quotes(plan, cells)
    if separator == "|":  # such tables are padded for alignment, so " -  " is no accounting zero
        trimmed = [pc.utf8_trim_whitespace(c) if c.type == pa.string() else c for c in cells]
        cells = pa.Table.from_arrays(trimmed, cells.column_names)
    if not request.has_targets and data.find(separator.encode(), end) >= 0:
        log_message(f"Skipped the empty rows at the end of {file}.")
    return plan.build_table(cells)


def read_text(file: DataFile, request: ReadRequest) -> Table:
    data = read_as_utf8(file, request.options.text_encoding)
    head = data[:_MIN_SAMPLE_BYTES].removeprefix(codecs.BOM_UTF8)
    if request.options.separator is None:
        if _JSON_LINES.match(head):
            return read_json_lines(file, data, (*request.ignore, *request.keep))
        for pattern, description in _UNSUPPORTED_FORMATS.items():
            if re.match(pattern, head):
                raise ValueError(f"{file} is {description}")
    return _read_delimited(file, data, request)
