"""Detection, by their values, of rows that are no observation: totals and repeated headers."""

import math
import re
from collections import Counter
from contextlib import suppress

import numpy as np

from gpubp.preprocessing import cells
from gpubp.preprocessing.table import Column, Table, TextColumn, format_names, get_cell_text

_MAX_COLUMNS = 32  # examined: half from each end of the table
_FOOTER_ROWS = 3  # a total may be followed by a mean or a note
_MAX_UNSCREENED_ROWS, _SCREENING_ROWS = 5000, 100
_TOLERANCE = 0.005  # relative rounding error of a displayed sum or mean
_MIN_TERMS = 5  # a sum of fewer non-zero terms, such as 1 + 2 = 3, can be a coincidence
_MIN_SUM_RATIO, _OUTLIER_RATIO = 1.25, 3  # of a sum to its largest term
_MIN_MEAN_COLUMNS, _MEAN_DEVIATIONS = 3, 0.02
# Needed only where the values are inconclusive, as in a table of very few rows.
_SUMMARY_LABEL = re.compile(r"(?i)((grand |sub)?totals?|sum|summe|gesamt|average|mean):?")


def _get_column_blocks(table: Table, index: int) -> list[Column]:
    with suppress(ValueError):  # a nested column, which is an error only if it is used
        return [get_column(0) for _, get_column in table.select_columns([index]).iter_blocks()]
    return [np.full(len(table), np.nan)]


def _get_row_text(table: Table, row: int) -> list[str]:
    blocks = (_get_column_blocks(table[row : row + 1], i) for i in range(len(table.names)))
    texts = (get_cell_text(column, 0) for [column] in blocks)
    return ["" if text == "nan" else text.removesuffix(".0") for text in texts]


def _parse_numbers(column: Column) -> np.ndarray:
    """Return the column as floats, with NaN for every cell that is not a finite number."""
    if isinstance(column, TextColumn):
        text = column.remove_unused_values()
        numbers = [cells.parse_number(value, text.decimal_mark or ".") for value in text.values]
        column = np.array(numbers, np.float64)[text.codes]
    if column.dtype.kind not in "iuf":
        return np.full(len(column), np.nan)
    return np.where(np.isfinite(column), column.astype(np.float64), np.nan)


def _read_numbers(table: Table) -> np.ndarray:
    """Return an array of shape (column_count, row_count)."""
    blocks = (_get_column_blocks(table, index) for index in range(len(table.names)))
    return np.array([np.concatenate(list(map(_parse_numbers, column))) for column in blocks])


def _has_label(table: Table, row: int) -> bool:
    return any(map(_SUMMARY_LABEL.fullmatch, _get_row_text(table, row)))


def _may_have_summary(table: Table) -> bool:
    """Return whether a long table starts or ends with an outlier, or ends with a summary label."""
    head = np.nan_to_num(np.abs(_read_numbers(table[:_SCREENING_ROWS])))
    tail = np.nan_to_num(np.abs(_read_numbers(table[-_SCREENING_ROWS:])))
    edges = np.hstack([head[:, :1], tail[:, -_FOOTER_ROWS:]]).max(axis=1)
    inner = np.hstack([head[:, 1:], tail[:, :-_FOOTER_ROWS]]).max(axis=1)
    return bool((edges > _OUTLIER_RATIO * inner).any()) or _has_label(table, len(table) - 1)


def _is_summary(values: np.ndarray, other_rows: np.ndarray, has_label: bool) -> bool:
    """Return whether `values`, one for each column, are the sums or the means of `other_rows`."""
    votes, has_sum, mean_count = [], False, 0
    for value, column in zip(values.tolist(), other_rows, strict=True):
        terms = column[~np.isnan(column)]
        if math.isnan(value) or not len(terms) or terms.min() == terms.max():
            continue
        total, max_term = float(terms.sum()), float(np.abs(terms).max())
        is_sum, is_sum_of_subtotals, is_mean = (
            math.isclose(value, total / divisor, rel_tol=_TOLERANCE)
            for divisor in (1, 2, len(terms))
        )
        votes.append(is_sum or is_sum_of_subtotals or is_mean)
        if np.count_nonzero(terms) >= _MIN_TERMS:
            is_exact = math.isclose(value, total, rel_tol=_TOLERANCE / len(terms))
            if is_exact and abs(value) > _OUTLIER_RATIO * max_term:
                return True
            has_sum |= (is_sum or is_sum_of_subtotals) and abs(value) > _MIN_SUM_RATIO * max_term
            mean_count += is_mean and abs(value - terms.mean()) < _MEAN_DEVIATIONS * terms.std()
    # A row of means has a label, which distinguishes it from the centre point of an experiment.
    has_means = _MIN_MEAN_COLUMNS <= mean_count == len(votes) and bool(np.isnan(values).any())
    return has_means or (2 * sum(votes) > len(votes) and (has_sum or has_label))


@np.errstate(all="ignore")
def _find_summary_row(table: Table) -> int | None:
    if len(table) > _MAX_UNSCREENED_ROWS and not _may_have_summary(table):
        return None
    numbers = _read_numbers(table)
    footer = np.flatnonzero(~np.isnan(numbers).all(axis=0))[-_FOOTER_ROWS:].tolist()
    for row in footer:
        if _is_summary(numbers[:, row], numbers[:, :row], _has_label(table, row)):
            return row
    maxima = Counter(np.nan_to_num(np.abs(c)).argmax() for c in numbers if not np.isnan(c).all())
    for row, _ in maxima.most_common(_FOOTER_ROWS):
        if _is_summary(numbers[:, row], np.delete(numbers, row, axis=1), has_label=False):
            return int(row)
    return None


def _normalize_cell(text: str) -> str:
    return cells.normalize_name(text.removeprefix("\N{BYTE ORDER MARK}"))


def _find_repeated_header(table: Table) -> int | None:
    """Return the first row that consists mostly of column names, in any order."""
    names = set(map(_normalize_cell, table.names))
    words = [
        index
        for index, name in enumerate(table.names)
        if not (cells.is_scalar(name) or cells.is_missing(name) or name.startswith("Unnamed: "))
    ]
    # A repeated header makes a text column of every column whose name is a word.
    if not all(isinstance(_get_column_blocks(table[:1], i)[0], TextColumn) for i in words):
        return None
    for index in words[:1] + words[1:][-1:]:
        masks = [
            np.array([_normalize_cell(value) in names for value in column.values])[column.codes]
            if isinstance(column, TextColumn)
            else np.zeros(len(column), bool)
            for column in _get_column_blocks(table, index)
        ]
        rows = np.flatnonzero(np.concatenate(masks))[:_SCREENING_ROWS].tolist()
        # A name that also occurs in other rows is a value, such as y in a column y of y and n.
        matches = (names.intersection(map(_normalize_cell, _get_row_text(table, r))) for r in rows)
        if rows and all(2 * len(match) > len(names) for match in matches):
            return rows[0]
    return None


def validate_observations(table: Table, description: str) -> None:
    """Raise ValueError if a row repeats the header or summarizes the other rows."""
    if len(table) < 3 or not table.names:
        return
    indices, half = list(range(len(table.names))), _MAX_COLUMNS // 2
    table = table.select_columns(indices[:half] + indices[half:][-half:])
    has_header = table.has_names and len(table.names) > 1
    if has_header and (row := _find_repeated_header(table)) is not None:
        raise ValueError(
            f"row {row + 1} of {description} repeats the header, as in concatenated files; "
            "remove every header but the first"
        )
    if (row := _find_summary_row(table)) is not None:
        position = "the last row" if row == len(table) - 1 else f"row {row + 1}"
        values = format_names([text for text in _get_row_text(table, row) if text], 3)
        raise ValueError(
            f"{position} of {description} is a summary ({values}): it holds the sums or means of "
            "the other rows; remove it"
        )
