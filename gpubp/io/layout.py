"""Detection of a text file's or sheet's layout from its first rows: separator, titles, header."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from gpubp.preprocessing.cells import MISSING_TOKENS, is_scalar, normalize_name, normalize_text

type Row = list[str]

_SEPARATORS = "\t;|,"  # in order of preference; whitespace comes last
_MAX_TITLE_ROWS = 50
_MAX_REPEATED_HEADER_FRACTION = 0.1  # of the rows, in a table with only text
_MAX_HEADER_SAMPLE_CELLS = 4000
_SEPARATOR_SAMPLE_LINES, _SEPARATOR_SAMPLE_CHARACTERS = 200, 10**6
_MIN_NUMERIC_HEADER_WIDTH = 10  # a shorter row 0, 1, 2, ... above integers is data
_QUOTED_CELL_THEN_SPACE = re.compile(r'"[^"]*" +[^\s,;|]')


class SchemaHints(NamedTuple):
    """Prior knowledge of the table, from the user or from a model."""

    has_header: bool | None
    names: Collection[str]  # a row with most of these is the header
    categories: Collection[str]  # a row with one of these is data


@dataclass(frozen=True)
class Layout:
    width: int
    header: Row | None
    title_count: int  # non-empty rows above the table
    sample: list[Row]  # the first data rows

    def get_nonempty_width(self) -> int:
        """Return `width` without the trailing columns that are empty in the header and sample."""
        rows = [self.header, *self.sample] if self.header else self.sample
        return next((n for n in range(self.width, 0, -1) if any(row[n - 1] for row in rows)), 1)


def split_rows(lines: Sequence[str], separator: str) -> dict[range, Row]:
    """Return the non-empty rows, keyed by their line ranges. " " means any whitespace."""
    normalized = (" ".join(line.split()) for line in lines) if separator == " " else lines
    reader = csv.reader(normalized, delimiter=separator, skipinitialspace=True)
    rows, start = {}, 0
    with suppress(csv.Error):  # a cell above the field size limit implies another separator
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not cells[0].startswith("```"):
                rows[range(start, reader.line_num)] = cells
            start = reader.line_num
    return rows


def infer_width(rows: Sequence[Row]) -> int:
    """Return the most frequent cell count of the later rows, which cannot be titles."""
    widths = Counter(map(len, rows[len(rows) // 2 :] if len(rows) > 4 else rows[-3:]))
    return max(widths, key=lambda width: (widths[width], width), default=0)


class _SeparatorScore(NamedTuple):
    width: int
    row_count: int  # of rows with that width, if it is above 1
    scalar_fraction: float  # of their cells that are numbers, dates or booleans


def _score_separator(lines: Sequence[str], separator: str) -> _SeparatorScore:
    rows = list(split_rows(lines, separator).values())
    width = infer_width(rows)
    rows = [row for row in rows if len(row) == width > 1]
    cells = [cell for row in rows[-10:] for cell in row[:20]]
    return _SeparatorScore(width, len(rows), sum(map(is_scalar, cells)) / max(1, len(cells)))


def is_r_table(lines: Sequence[str]) -> bool:
    """Return whether most lines start with a quoted cell and a space, as in R's write.table."""
    match_count = sum(bool(_QUOTED_CELL_THEN_SPACE.match(line)) for line in lines)
    return 2 * match_count >= max(len(lines), 1)


def detect_separator(lines: Sequence[str], hints: SchemaHints) -> str:
    """Return the separator that gives the most rows of one width."""
    if [normalize_name(lines[0])] == [normalize_name(name) for name in hints.names]:
        return " " if is_r_table(lines[1:2]) else "\t"  # one column, so a comma is a decimal mark
    max_length = 1 + max(map(len, lines[:_MAX_TITLE_ROWS]))
    lines = lines[
        : max(8, min(_SEPARATOR_SAMPLE_LINES, _SEPARATOR_SAMPLE_CHARACTERS // max_length))
    ]
    if is_r_table(lines):
        return " "
    scores = {separator: _score_separator(lines, separator) for separator in _SEPARATORS}
    separator = max(scores, key=lambda separator: scores[separator].row_count)
    best, space = scores[separator], _score_separator(lines, " ")
    # Text contains spaces, so they separate only if that yields more scalars, or more consistent
    # rows from lines that are aligned with tabs or that no other separator splits.
    scalar_gain = space.scalar_fraction - best.scalar_fraction
    has_more_scalars = space.row_count >= max(1, best.row_count) and scalar_gain > 0
    is_aligned = space.row_count > best.row_count and (separator == "\t" or not best.row_count)
    is_plausible = scalar_gain >= 0 and (space.scalar_fraction > 0 or space.width > 2)
    if has_more_scalars or (is_aligned and is_plausible):
        return " "
    return separator if best.row_count else ","


def _compute_differences(cells: Sequence[str]) -> list[float]:
    """Return the differences of consecutive cells, or [] unless all are unsigned decimals."""
    is_numeric = all(cell.replace(".", "", 1).isdecimal() for cell in cells)
    return [b - a for a, b in pairwise(map(float, cells))] if is_numeric else []


def _are_consecutive_integers(cells: Sequence[str]) -> bool:
    return set(_compute_differences(cells)) == {1} and all(map(str.isdecimal, cells))


def _is_range_header(row: Row, body: list[Row]) -> bool:
    """Return whether a numeric row is the header 0, 1, 2, ... that pandas writes."""
    if not body:
        return False
    if row == ["", *map(str, range(len(row) - 1))] and all(cells[0] for cells in body):
        return True  # with an index column
    indices = [i for i, cell in enumerate(row[:_MAX_HEADER_SAMPLE_CELLS]) if is_scalar(cell)]
    if not _are_consecutive_integers([row[index] for index in indices]):
        return False
    if not any(cells[index].isdecimal() for cells in body[:20] for index in indices):
        return True
    is_next_consecutive = _are_consecutive_integers([body[0][index] for index in indices])
    return len(indices) >= _MIN_NUMERIC_HEADER_WIDTH and not is_next_consecutive


def _infer_is_header(row: Row, body: list[Row]) -> bool:
    """Return whether `row` is a header, judging by the types of the cells below it."""
    words, scalars, occurs_in_body = [], [], False  # words: text above a column of scalars
    other_rows = [cells for cells in body if cells != row]  # concatenated files repeat a header
    if len(row) > 1 and len(other_rows) >= (1 - _MAX_REPEATED_HEADER_FRACTION) * len(body):
        body = other_rows
    for index, cell in enumerate(row[:_MAX_HEADER_SAMPLE_CELLS]):
        if is_scalar(cell):
            scalars.append(cell)
            continue
        if cell in MISSING_TOKENS:
            continue
        occurs_in_body = occurs_in_body or any(cells[index] == cell for cells in body)
        column = [cells[index] for cells in other_rows if cells[index] not in MISSING_TOKENS]
        if cell not in column and 2 * sum(map(is_scalar, column[:9])) > len(column[:9]):
            words.append(cell)
    if not scalars:
        return bool(words) or not (occurs_in_body or set(row) <= MISSING_TOKENS)
    if not words:
        return _is_range_header(row, body)
    # Besides words, a header may have monotonic numbers, such as years or wavelengths.
    differences = _compute_differences(scalars)
    is_monotonic = len(differences) >= 4 and (min(differences) > 0 or max(differences) < 0)
    if is_monotonic or _are_consecutive_integers(scalars) or len(words) > len(scalars):
        return True
    raise ValueError(
        f"row 1 holds the word {words[0]!r} above a column of numbers, yet also the value "
        f"{scalars[0]!r}; correct the word if the row is data, or give --header"
    )


def _is_header(row: Row, body: list[Row], hints: SchemaHints) -> bool:
    if hints.has_header is not None:
        return hints.has_header
    cells, names = set(map(normalize_name, row)), set(map(normalize_name, hints.names))
    words = {name for name in names if not is_scalar(name)}
    if 2 * len(words & cells) > len(words) or (names and names <= cells):
        return True
    return set(row).isdisjoint(hints.categories) and _infer_is_header(row, body)


def _align_header(row: Row, body: list[Row], width: int, from_r: bool) -> Row:
    """Pad or trim a candidate header to `width`, by the conventions of common writers."""
    if row[0] == "#" and len(row) == width + 1:  # numpy.savetxt prefixes it with "# "
        return row[1:]
    if len(row) == width - 1 and body and (width > 2 or from_r):
        if not any(cells[-1] for cells in body):
            return [*row, ""]
        row_names = {cells[0] for cells in body}
        if len(row_names) == len(body) and (from_r or not any(map(is_scalar, row))):
            return ["", *row]  # R writes no header cell for its row names
    return [row[0].removeprefix("# "), *(row[1:] if any(row[width:]) else row[1:width])]


def _count_titles(rows: list[Row], width: int) -> int:
    """Count the comments and single-cell text rows above a table without a header."""
    for index, row in enumerate(rows):
        has_comment_prefix = row[0].startswith(("#", "%")) and row[0] not in MISSING_TOKENS
        is_comment = has_comment_prefix and len(row) != width
        if not is_comment and (len(row) > 1 or width < 3 or is_scalar(row[0])):
            return index
    return len(rows) - 1


def detect_layout(rows: list[Row], hints: SchemaHints, from_r: bool = False) -> Layout:
    """Detect the layout from a file's first non-empty rows."""
    if not rows:
        raise ValueError("there are no rows; export the data again")
    width = infer_width(rows)
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        body = [cells for cells in rows[index + 1 :] if len(cells) == width]
        header = _align_header(row, body, width, from_r)
        # Most cells of a title are empty. A header's first cell may be, above an index column.
        if len(header) != width or 2 * (1 + sum(map(bool, header[1:]))) <= width:
            continue
        if len(row) != width and body and not any(map(is_scalar, body[0])):
            continue  # a title that is one cell short, above the real header
        if _is_header(header, body, hints):
            return Layout(width, list(map(normalize_text, header)), index, body)
        break
    if hints.has_header:
        raise ValueError(f"no row near the top names all {width} columns; add the missing names")
    title_count = _count_titles(rows, width)
    sample = [row for row in rows[title_count:] if len(row) == width]
    return Layout(width, None, title_count, sample)
