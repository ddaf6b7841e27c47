"""Parsing of a table's target columns, and the join of a labels file to the data's rows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpubp.preprocessing.categories import merge_variants
from gpubp.preprocessing.column_statistics import ColumnStatistics
from gpubp.preprocessing.encoders import BooleanEncoder, NumberEncoder
from gpubp.preprocessing.identifiers import is_identifier_name
from gpubp.preprocessing.labels import are_distinct_codes, format_label, stack_targets
from gpubp.preprocessing.matching import INDEX_COLUMN_NAME
from gpubp.preprocessing.table import (
    Column,
    Table,
    TextColumn,
    drop_local_time,
    find_columns,
    format_names,
    get_cell_text,
    to_text,
)
from gpubp.utils.logs import log_message

_NUMERIC_CODE = re.compile(r"-?(0\d+|\d{19,})")  # digits that do not round-trip through int64
_DECIMAL_FRACTION = re.compile(r"[.,]0+[1-9]")  # 1.05 is a quantity, not a version or a section
_INTEGER_FORMATTING = re.compile(r"^\+|[.,]0+(?!\d)|[,' ](?=\d{3})")  # of +1,000.0
MAX_NUMBER_LIKE_CLASSES = 100


class Labels(NamedTuple):
    y: np.ndarray  # undefined where `missing_mask` is True
    missing_mask: np.ndarray  # of shape (row_count,)
    names: tuple[str, ...] | None = None


def _has_colliding_labels(labels: list[str], numbers: np.ndarray, row_count: int) -> bool:
    """Return whether distinct class labels, such as 1.1 and 1.10, parse as one number."""
    if len(labels) > min(MAX_NUMBER_LIKE_CLASSES, row_count / 2):
        return False
    if any(map(_DECIMAL_FRACTION.search, labels)):
        return False
    number_by_label = {
        _INTEGER_FORMATTING.sub("", label): number
        for label, number in zip(labels, numbers.tolist(), strict=True)
        if number == number
    }
    return len(set(number_by_label.values())) < len(number_by_label)


def _parse_numeric_labels(text: TextColumn, labels: list[str], name: str) -> np.ndarray | None:
    """Return `text.values` as numbers (NaN if missing), or None if they are text or codes."""
    if any(map(_NUMERIC_CODE.fullmatch, labels)):
        return None
    numbers, unparseable = NumberEncoder(name).parse_text(text)
    if np.isnan(numbers).all():
        return None
    if not unparseable.any():
        return None if _has_colliding_labels(labels, numbers, len(text)) else numbers
    statistics = ColumnStatistics(name)
    statistics.add_block(text, range(1, len(text) + 1), text.codes)
    statistics.infer_scalar_type()  # raises for an unparseable value among numbers
    return None


def _merge_label_variants(labels: list[str], codes: np.ndarray, name: str) -> list[str]:
    """Replace each label by the most frequent variant of its class."""
    counts = Counter[str]()
    for label, count in zip(labels, np.bincount(codes, minlength=len(labels)), strict=True):
        counts[label] += int(count)
    canonical = {
        label: label if are_distinct_codes(label, variant) else variant
        for label, variant in merge_variants(counts).items()
    }
    if changed := [label for label in canonical if label != canonical[label]]:
        merged = format_names([canonical[label] for label in changed], 3)
        log_message(f"In the target {name!r}, {format_names(changed, 3)} is read as {merged}.")
    return [canonical[label] for label in labels]


def _parse_text_labels(text: TextColumn, name: str, may_be_numeric: bool) -> Labels:
    labels = [unicodedata.normalize("NFC", value.strip()) for value in text.values]
    values = _parse_numeric_labels(text, labels, name) if may_be_numeric else None
    if values is None:
        missing = np.array([not label for label in labels])
        values = np.array(_merge_label_variants(labels, text.codes, name))
    else:
        missing = np.isnan(values)
        labels = ["0" if null else s for s, null in zip(labels, missing.tolist(), strict=True)]
        if all(re.fullmatch(r"[-+]?\d+", label) for label in labels):
            values = np.array(list(map(int, labels)))
    return Labels(values[text.codes], missing[text.codes])


def _concatenate_blocks(blocks: Sequence[Column]) -> Column:
    arrays = [drop_local_time(block) for block in blocks if isinstance(block, np.ndarray)]
    if len(arrays) == len(blocks):
        kinds = {array.dtype.kind for array in arrays}
        if "M" not in kinds or len(kinds) == 1:  # an all-missing block of dates has a float dtype
            return np.concatenate(arrays)
    code_by_value: dict[str, int] = {}
    texts = list(map(to_text, blocks))
    codes = [
        np.array([code_by_value.setdefault(v, len(code_by_value)) for v in text.values])[text.codes]
        for text in texts
    ]
    return replace(texts[0], values=list(code_by_value), codes=np.concatenate(codes))


def _load_columns(table: Table) -> list[Column]:
    indices = range(len(table.names))
    blocks = [list(map(get_column, indices)) for _, get_column in table.iter_blocks()]
    return [_concatenate_blocks(column) for column in zip(*blocks, strict=True)]


def _parse_target_column(column: Column, index: int, table: Table, text_target: bool) -> Labels:
    name = table.names[index]
    if isinstance(column, TextColumn):
        # Booleans with nulls are read as text, but only true text has the dtype float64.
        is_boolean = table.source.get_dtype(table.source_indices[index]) != np.float64
        if len(table.names) > 1 or (is_boolean and not (table.untyped or text_target)):
            values, unparseable = BooleanEncoder(name).parse_text(column)
            if not unparseable.any():  # an indicator, not two class names
                return Labels(values[column.codes] == 1, np.isnan(values)[column.codes])
        if not table.untyped:
            column = replace(column, values=list(map(format_label, column.values)))
    if text_target or isinstance(column, TextColumn):
        return _parse_text_labels(to_text(column), name, table.untyped and not text_target)
    missing = np.isnan(column)
    if missing.any() and column.dtype.kind == "f":
        present = column[~missing]
        if (np.abs(present) < 2**53).all() and (present == np.floor(present)).all():
            column = np.where(missing, 0, column).astype(np.int64)  # only NaN made it float
    return Labels(column, missing)


def read_targets(table: Table, text_target: bool) -> Labels:
    """Parse every column of `table` as labels: 1-D for one column, 2-D for several."""
    targets, masks = [], []
    for index, (name, column) in enumerate(zip(table.names, _load_columns(table), strict=True)):
        y, missing, _ = _parse_target_column(column, index, table, text_target)
        if y.dtype.kind == "f" and np.isinf(y).any():
            row = int(np.isinf(y).argmax())
            raise NumberEncoder(name).make_parse_error(row + 1, get_cell_text(column, row))
        targets.append(y)
        masks.append(missing)
    y = targets[0] if len(targets) == 1 else stack_targets(targets)
    return Labels(y, np.any(masks, axis=0), table.names)


def _read_keys(table: Table) -> list[tuple[str, ...]]:
    texts = map(to_text, _load_columns(table))
    cells = [np.array([v.strip() for v in text.values], object)[text.codes] for text in texts]
    return list(zip(*cells, strict=True))


def _check_identifier_order(inputs: Table, labels: Table) -> None:
    """Raise if identifier columns with different names are permutations of each other."""
    left, right = (
        table.select_columns([i for i, n in enumerate(table.names) if is_identifier_name(n)][-1:])
        for table in (inputs, labels)
    )
    if not (left.names and right.names):
        return
    left_keys, right_keys = _read_keys(left), _read_keys(right)
    if left_keys != right_keys and sorted(left_keys) == sorted(right_keys):
        raise ValueError(
            f"the data's {left.names[0]!r} and the labels' {right.names[0]!r} have the same "
            "values in different orders; give them one name to join on it, or remove one"
        )


def join_rows(inputs: Table, labels: Table) -> np.ndarray | None:
    """Return the row index in `labels` of each row of `inputs`, joined on their shared columns.

    None means that the rows correspond in order.
    """
    have_names = inputs.has_names and labels.has_names
    indices = find_columns(labels.names, inputs.names) if have_names else []
    shared = {right: left for right, left in enumerate(indices) if left is not None}
    if len(shared) > 1:  # prefer a real key to the index column that pandas writes
        shared = {i: left for i, left in shared.items() if labels.names[i] != INDEX_COLUMN_NAME}
    if not shared:
        _check_identifier_order(inputs, labels)
        return None
    keys = labels.select_columns(list(shared))
    input_keys, label_keys = _read_keys(inputs.select_columns([*shared.values()])), _read_keys(keys)
    if input_keys == label_keys:
        return None
    row_by_key, names = {key: row for row, key in enumerate(label_keys)}, format_names(keys.names)
    absent = next((key for key in input_keys if key not in row_by_key), None)
    if absent or len(row_by_key) < len(label_keys) or keys.names == (INDEX_COLUMN_NAME,):
        cause = f"the labels lack {format_names(absent)}" if absent else "it is not a unique key"
        raise ValueError(
            f"the data and the labels differ in their column {names}, and cannot be "
            f"joined on it, since {cause}; put both in one order, or remove that column"
        )
    log_message(f"Joined the labels to the rows on the column {names}.")
    return np.array([row_by_key[key] for key in input_keys])
