"""Matching of new data's columns to a model's: by name, or by position if that is unambiguous."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpubp.preprocessing.encoders import ColumnEncoder, NumberEncoder
from gpubp.preprocessing.identifiers import is_identifier_name
from gpubp.preprocessing.row_numbers import MIN_SEQUENCE_LENGTH
from gpubp.preprocessing.table import Table, TextColumn, find_columns, format_names

INDEX_COLUMN_NAME = "Unnamed: 0"  # of a first column with an empty header, as in pandas
_MIN_INDEX_ROWS = 3
_SAMPLE_ROWS = 64


class PositionalMatch(NamedTuple):
    """One possible assignment of unnamed columns to a model's inputs and targets."""

    input_indices: tuple[int, ...]
    target_indices: tuple[int, ...]


def match_by_position(
    encoders: Sequence[ColumnEncoder], target_indices: Sequence[int], column_count: int
) -> set[PositionalMatch]:
    """Return the subsets of the training file's columns that have `column_count` columns.

    The targets are optional, and so are the excluded columns.
    """
    all_indices = list(range(len(encoders) + len(target_indices)))
    non_targets = [index for index in all_indices if index not in target_indices]
    active = [index for index, encoder in zip(non_targets, encoders, strict=True) if encoder.width]
    matches = set()
    for subset in (all_indices, non_targets, active, sorted([*active, *target_indices])):
        if len(subset) == column_count:
            new_index = {index: position for position, index in enumerate(subset)}
            targets = tuple(new_index[index] for index in target_indices if index in new_index)
            matches.add(PositionalMatch(tuple(new_index[index] for index in active), targets))
    return matches


def match_by_name(encoders: Sequence[ColumnEncoder], names: Sequence[str]) -> list[int]:
    indices = find_columns([encoder.name for encoder in encoders], names)
    absent = [e.name for e, index in zip(encoders, indices, strict=True) if index is None]
    if absent:
        raise ValueError(
            f"the data lacks the model's column {format_names(absent)}; "
            f"add or rename it (the data has {format_names(names)})"
        )
    return [index for index in indices if index is not None]


def name_default_columns(table: Table, encoders: Sequence[ColumnEncoder]) -> Table:
    """Name a frame's columns by their default labels 0, 1, ..., if the model has such names."""
    labels = tuple(str(index) for index in table.source_indices)
    if {encoder.name for encoder in encoders}.isdisjoint(labels):
        return table
    return replace(table, names=labels, has_names=True)


def select_default_columns(table: Table, encoders: Sequence[ColumnEncoder]) -> Table:
    """Select columns with integer labels for a model whose columns had the labels 0, 1, ...

    A model of a plain matrix has no `encoders`, and rejects those labels in another order.
    """
    labels = [name.removesuffix(".0") for name in table.names]
    if not all(label.removeprefix("-").isdecimal() for label in labels):
        return table
    if encoders:
        labelled = [ColumnEncoder(str(int(e.name) - 1)) for e in encoders if e.width]
        return replace(table.select_columns(match_by_name(labelled, labels)), has_names=False)
    indices = list(map(int, labels))
    if indices != sorted(indices) == list(range(len(indices))):
        raise ValueError(
            f"the columns have the labels {format_names(labels)}, but the model was trained on a "
            "plain matrix; sort them, or pass an array to match them by position"
        )
    return table


def make_ambiguity_error(column_count: int) -> ValueError:
    return ValueError(
        f"the data's {column_count} columns match the model's in more than one way; give them the "
        "names that they had in training, or keep only the columns that the model uses"
    )


def _equals_row_index(table: Table, index: int) -> bool:
    """Return whether the first rows of a column are consecutive integers from 0 or 1."""
    if len(table) < _MIN_INDEX_ROWS:
        return False
    row_numbers, get_column = next(table.select_columns([index])[:_SAMPLE_ROWS].iter_blocks())
    column = get_column(0)
    if isinstance(column, TextColumn) or column.dtype.kind not in "iuf":
        return False
    return set((np.asarray(row_numbers) - column).tolist()) in ({0}, {1})


def may_start_with_index(table: Table, first_encoder: ColumnEncoder) -> bool:
    """Return whether the first column may be a row index instead of `first_encoder`'s column."""
    if table.has_names and is_identifier_name(table.names[0]):
        return True
    # A column that was sequential in training too has a mean such as 100 or 100.5.
    mean = (first_encoder.imputed_value or 0) if isinstance(first_encoder, NumberEncoder) else 0
    was_sequential = 2 * mean % 1 == 0 and 2 * mean + 1 >= MIN_SEQUENCE_LENGTH
    return _equals_row_index(table, 0) and (not was_sequential or _equals_row_index(table, 1))
