"""Detection of columns that must not become inputs: identifiers, personal data, target leakage."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from gpubp.preprocessing import cells
from gpubp.preprocessing.encoders import NumberEncoder
from gpubp.preprocessing.table import Column, Table, TextColumn, to_text

_IDENTIFIER_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|#|index|idx|key|no\.?|nr\.?|unnamed: 0|\.\.\.1"
    r"|(row|record|serial|sr|sl|s)[\W_]*(no\.?|num|number|names?|id)|row)|.*[a-z]I[dD]"
)
_PERSONAL_DATA = re.compile(
    r"[^@]*[^@\s]@[^@\s]+\.\w.*"  # text with an e-mail address
    r"|(([01]?\d?\d|2[0-4]\d|25[0-5])(\.|$)){4}"  # an IP address
    r"|(?=(\D*\d){9})\+?\(?\d+([-() ]{1,2}\d+){2,}"  # a telephone or social security number
)
_MIN_LEAKAGE_ROWS = 10  # fewer rows can equal the target by chance
_SAMPLE_ROWS = 64  # eliminate most candidates before the whole table is read


def is_identifier_name(name: str) -> bool:
    return bool(_IDENTIFIER_NAME.fullmatch(name.strip()))


def is_personal_data(texts: Collection[str]) -> bool:
    """Return whether most of `texts` are contact details, which a model file must not store."""
    return 2 * sum(bool(_PERSONAL_DATA.fullmatch(text.strip())) for text in texts) > len(texts)


def _equals_target(column: Column, y: np.ndarray) -> bool:
    if not isinstance(column, TextColumn):
        return column.dtype.kind != "M" and y.dtype.kind in "biuf" and bool((column == y).all())
    text = column.remove_unused_values()
    if y.dtype.kind in "iuf":
        return _equals_target(NumberEncoder("").parse_text(text)[0][text.codes], y)
    labels = np.array([cells.normalize_text(value) for value in text.values], object)
    return bool((labels[text.codes] == y.astype(str)).all())


def _determines_target(column: Column, y: np.ndarray) -> bool:
    """Return whether `y` is a recoding or a monotonic function of `column`, not a lagged copy."""
    if y.dtype.kind == "O":
        y = y.astype(str)
    codes = to_text(column).codes
    order = np.argsort(codes, kind="stable")
    codes, y = codes[order], y[order]
    if (y[1:] != y[:-1])[codes[1:] == codes[:-1]].any():
        return False
    is_discrete = isinstance(column, TextColumn) or y.dtype.kind != "f" or codes[-1] < len(y) / 2
    return is_discrete or bool((y[1:] >= y[:-1]).all() or (y[1:] <= y[:-1]).all())


class _Candidate(NamedTuple):
    """A column that may leak a target."""

    column_index: int
    target: np.ndarray
    leaks_target: Callable[[Column, np.ndarray], bool]


def _filter_candidates(table: Table, candidates: list[_Candidate]) -> list[_Candidate]:
    """Return the candidates that leak their target in every block of `table`."""
    selected = table.select_columns([candidate.column_index for candidate in candidates])
    remaining, rows = list(enumerate(candidates)), slice(0, 0)
    for row_numbers, get_column in selected.iter_blocks():
        rows = slice(rows.stop, rows.stop + len(row_numbers))
        remaining = [(i, c) for i, c in remaining if c.leaks_target(get_column(i), c.target[rows])]
    return [candidate for _, candidate in remaining]


def find_leaked_targets(table: Table, y: np.ndarray, target_names: Sequence[str]) -> set[int]:
    """Return the columns that equal the target, or that have a target's name and determine it."""
    if not len(y) or len(y) != len(table):
        return set()
    targets = y.reshape(len(y), -1).T
    by_name = dict(zip(map(cells.normalize_name, target_names), targets, strict=False))
    candidates = []
    for index, name in enumerate(map(cells.normalize_name, table.names)):
        if table.has_names and name in by_name:
            candidates.append(_Candidate(index, by_name[name], _determines_target))
        elif len(targets) == 1 and len(y) >= _MIN_LEAKAGE_ROWS:
            candidates.append(_Candidate(index, targets[0], _equals_target))
    candidates = _filter_candidates(table[:_SAMPLE_ROWS], candidates)
    return {candidate.column_index for candidate in _filter_candidates(table, candidates)}


def find_target_in_matrix(X: np.ndarray, y: np.ndarray) -> list[int]:
    """Return the indices of the columns that equal a single numeric target."""
    if len(X) < _MIN_LEAKAGE_ROWS or y.size != len(X) or y.dtype.kind not in "biuf":
        return []
    X, y, step = np.asarray(X), y.reshape(-1, 1), len(X) // _SAMPLE_ROWS + 1
    candidates = np.flatnonzero(np.equal(X[::step], y[::step]).all(axis=0))
    if (y[::step] == y[0]).all():  # with a rare class, every constant column would be a candidate
        row = int((y != y[0]).argmax())
        candidates = candidates[X[row, candidates] == y[row]]
    return [index for index in candidates.tolist() if np.array_equal(X[:, [index]], y)]
