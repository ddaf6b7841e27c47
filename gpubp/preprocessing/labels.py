"""Conversion of targets to a NumPy array, and matching of labels to a model's classes."""

import numbers
import re
from ast import literal_eval
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpubp.preprocessing import cells
from gpubp.preprocessing.categories import CategoryIndex
from gpubp.preprocessing.encoders import NumberEncoder
from gpubp.preprocessing.frames import get_native_columns, is_null
from gpubp.preprocessing.table import TextColumn, find_columns, format_names, format_value
from gpubp.utils.devices import use_device_of
from gpubp.utils.logs import log_message

_NOT_FOUND = -1
_CODE = re.compile(r"[^\W\d]\d|[a-z][A-Z]")  # as in Cm7 and AbM
_BYTES_LITERAL = re.compile(r"b'([^'\\]|\\.)*'")
# These missing tokens are also words, names or chemical symbols.
_WORDS = frozenset({"none", "None", "NONE", "na", "Na", "Nan", "nat", "Nat", "NAT"})
_MISSING_LABELS = cells.MISSING_TOKENS - _WORDS
# A missing token is a class if it and another label match one of these patterns.
_SYMBOL = re.compile(r"[^\w\s]+")  # "-" beside "+"
_ABBREVIATION = re.compile(r"(?!(YES|NO|TRUE|FALSE)$)([A-Z]{2,5}|0\d+)")  # "NA" beside "EU"


def format_label(label: object) -> str:
    """Convert a label to text. Bytes are decoded, also where a reader has formatted them."""
    if isinstance(label, str) and _BYTES_LITERAL.fullmatch(label):
        with suppress(SyntaxError, ValueError):
            label = literal_eval(label)
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)


def are_distinct_codes(first: str, second: str) -> bool:
    """Return whether two variants of a category are codes, whose letter case is significant."""
    is_code = bool(_CODE.search(first) or _CODE.search(second))
    return is_code and re.sub(r"\W", "", first) != re.sub(r"\W", "", second)


def find_missing_labels(y: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    """Return a mask of the rows with a missing token, such as "?", that is not a class."""
    values = y.ravel().tolist()
    labels = {label for label in set(values) if isinstance(label, str)}
    tokens = {label for label in labels if label.strip() in _MISSING_LABELS}
    others = labels - tokens
    if classes is not None:
        tokens -= set(classes.tolist())
    else:
        if any(map(_SYMBOL.fullmatch, others)):
            tokens = {token for token in tokens if not _SYMBOL.fullmatch(token)}
        if "NA" in tokens and any(map(_ABBREVIATION.fullmatch, others)):
            tokens.remove("NA")
            log_message("In the target, 'NA' is a class; empty those cells if it is missing.")
        if len(labels - tokens) == 1 and y.dtype.kind == "U":  # training needs a second class
            tokens = {token for token in tokens if not token.strip()}
    if not tokens:
        return np.zeros(len(y), bool)
    is_token = [isinstance(value, str) and value in tokens for value in values]
    return np.reshape(is_token, (len(y), -1)).any(axis=1)


def parse_amounts(y: np.ndarray) -> np.ndarray:
    """Parse text as an input column's numbers. NaN marks other text, or a less frequent unit."""
    if y.ndim > 1:
        return np.column_stack([parse_amounts(column) for column in y.T])
    text = TextColumn.from_cells(map(format_value, y.tolist()))
    pairs = [cells.split_unit(value) for value in text.values]
    values, _ = NumberEncoder("").parse_text(replace(text, values=[number for number, _ in pairs]))
    for common_unit, _ in Counter(unit for _, unit in pairs if unit).most_common(1):
        values[[unit not in ("", common_unit) for _, unit in pairs]] = np.nan
    return values[text.codes]


def make_missing_target_error(row_number: int, name: str | None = None) -> ValueError:
    subject = "the target" if name is None else f"the target {name!r}"
    return ValueError(f"{subject} is missing in row {row_number}; supply it or remove the row")


def get_target_names(y: Any) -> tuple[str, ...] | None:
    """Return the column labels of a frame or the name of a series, except for default ones."""
    labels = [label for label, _ in get_native_columns(y)] or [getattr(y, "name", None)]
    if len(labels) == 1:
        return (labels[0],) if labels[0] and isinstance(labels[0], str) else None
    return None if labels == list(range(len(labels))) else tuple(map(str, labels))


def match_target_columns(
    y: np.ndarray, names: Sequence[str] | None, model_names: Sequence[str] | None
) -> np.ndarray:
    """Return the columns of `y` in the model's order. Unnamed columns are numbered from 0.

    Names that do not match raise ValueError, unless one side has only column numbers.
    """
    if y.ndim < 2 or names == model_names:
        return y
    default_names = [str(index) for index in range(y.shape[1])]
    requested, available = model_names or default_names, names or default_names
    indices = find_columns(requested, available)
    if None not in indices and len(indices) == y.shape[1]:
        return y[:, np.array(indices)]
    if any(all(map(str.isdecimal, side)) for side in (requested, available)):
        return y
    raise ValueError(
        f"the targets are {format_names(available)}, but the model's are "
        f"{format_names(requested)}; give them the model's names"
    )


def stack_targets(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Stack columns into a matrix, without converting numbers to text."""
    is_mixed = len({column.dtype.kind in "biuf" for column in columns}) > 1
    return np.stack(columns, axis=1, dtype=object if is_mixed else None)


def _to_host_array(y: Any) -> np.ndarray:
    if columns := get_native_columns(y):
        return stack_targets([convert_labels(column)[0] for _, column in columns])
    if hasattr(y, "to_pylist"):
        y = y.to_pylist()
    elif hasattr(y, "toarray"):
        y = y.toarray()
    if hasattr(y, "__cuda_array_interface__") and hasattr(y, "get"):
        with use_device_of(y):
            y = y.get()
    return np.array(y, object) if isinstance(y, list | tuple) else np.asarray(y)


def convert_labels(y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return `y` as a NumPy array of the labels' own type, and a mask of rows with a null."""
    labels = _to_host_array(y)
    missing = np.ma.getmask(y) if isinstance(y, np.ma.MaskedArray) else np.False_
    if labels.dtype.kind in "OT":
        values = labels.ravel().tolist()
        types = set(map(type, values))
        if any(issubclass(label_type, list | tuple | np.ndarray) for label_type in types):
            raise ValueError("the rows of y differ in length; give every row the same targets")
        is_numeric = all(issubclass(label_type, numbers.Real | np.bool_) for label_type in types)
        is_text = all(issubclass(label_type, str) for label_type in types) or types == {bytes}
        if is_numeric or is_text:
            labels = np.array(values).reshape(labels.shape)
        else:
            missing = missing | np.reshape([is_null(value) for value in values], labels.shape)
    if labels.dtype.kind in "fMm":
        missing = missing | np.isnan(labels)
    if not np.any(missing):
        return labels, np.broadcast_to(False, labels.shape[:1] or 1)
    return labels, np.asarray(np.atleast_1d(missing).any(axis=tuple(range(1, labels.ndim))))


def to_labels(y: Any) -> np.ndarray:
    """Return `y` as a NumPy array of the labels' own type. A missing label raises ValueError."""
    labels, missing = convert_labels(y)
    if missing.any():
        raise make_missing_target_error(int(missing.argmax()) + 1)
    return labels


def match_classes(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Replace each label that is a variant of one of `classes` by that class.

    "Yes." matches "yes", "3.0" matches 3, and "TRUE" or 1 matches True. Other labels are unchanged.
    """
    class_list, is_numeric = classes.tolist(), classes.dtype.kind in "biuf"
    names = [format_label(format_value(float(c) if is_numeric else c)) for c in class_list]
    class_index = CategoryIndex(names, lenient=True)

    def match_label(label: object) -> object:
        boolean = cells.parse_boolean(format_value(label)) if is_numeric else None
        text = format_label(format_value(label if boolean is None else boolean))
        index = class_index.get_index(text, _NOT_FOUND)
        if index == _NOT_FOUND or (not is_numeric and are_distinct_codes(text, names[index])):
            return label
        return class_list[index]

    labels, class_set = y.ravel().tolist(), set(class_list)
    matched = {label: label if label in class_set else match_label(label) for label in set(labels)}
    dtype = classes.dtype if class_set.issuperset(matched.values()) else np.dtype(object)
    return np.array([matched[label] for label in labels], dtype).reshape(y.shape)
