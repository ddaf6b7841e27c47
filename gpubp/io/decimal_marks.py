"""Inference of the decimal mark of each column of a text file.

A column's own numbers determine its mark. If they are ambiguous, as 1,200 is, the other numeric
columns in use determine it. Text columns and unused columns are never evidence.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import islice

from gpubp.io.layout import Row
from gpubp.preprocessing import cells
from gpubp.preprocessing.identifiers import is_personal_data

_SAMPLE_COLUMNS = 200  # among those that contain a point or a comma
_SAMPLE_CELLS = 30


def _sample_cells(texts: Iterable[str]) -> list[str]:
    present = (text for text in texts if text.strip() not in cells.MISSING_TOKENS)
    return list(islice(present, _SAMPLE_CELLS))


def may_be_numeric(texts: Iterable[str]) -> bool:
    """Return whether the first non-missing cells are numbers, and not IP addresses."""
    sample = _sample_cells(texts)
    return None not in map(cells.parse_number, sample) and not is_personal_data(sample)


def infer_sample_marks(rows: Sequence[Row], numeric_indices: Collection[int]) -> set[str]:
    """Return the decimal marks that occur unambiguously in these columns of `rows`."""
    columns = (_sample_cells(row[index] for row in rows) for index in sorted(numeric_indices))
    with_marks = (column for column in columns if any("." in c or "," in c for c in column))
    numeric = filter(may_be_numeric, islice(with_marks, _SAMPLE_COLUMNS))
    return {mark for mark in map(cells.infer_decimal_mark, numeric) if mark}


def _get_default_mark(cell: str, name: str, separator: str, training_mark: str | None) -> str:
    """Return the mark of an ambiguous `cell` in a file with no other evidence, or raise."""
    if separator == ",":
        return "."
    if training_mark == "," or ("," not in cell and (training_mark or separator != ";")):
        return training_mark or "."
    raise ValueError(
        f"cannot infer whether {cell.strip()!r} in column {name!r} has a decimal mark or a "
        "thousands separator; give the mark with --decimal"
    )


def resolve_marks(
    columns: Sequence[tuple[str, list[str]]],
    sample_marks: set[str],
    separator: str,
    training_mark: str | None,
) -> tuple[list[str], str | None]:
    """Return the mark of each column (a name and distinct cells), and the file's if it has one."""
    column_marks = [cells.infer_decimal_mark(texts) for _, texts in columns]
    observed = sample_marks | {mark for mark in column_marks if mark}
    file_mark = observed.pop() if len(observed) == 1 else None
    marks = []
    for (name, texts), column_mark in zip(columns, column_marks, strict=True):
        mark = column_mark or file_mark
        if not mark and (ambiguous := next(filter(cells.depends_on_decimal_mark, texts), None)):
            mark = _get_default_mark(ambiguous, name, separator, training_mark)
        marks.append(mark or ".")
    return marks, file_mark
