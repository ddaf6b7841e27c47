"""The caller's requirements on a file's columns, which determine how each is parsed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpubp.io.layout import SchemaHints
from gpubp.io.options import ReadOptions
from gpubp.preprocessing.categories import OneHotEncoder
from gpubp.preprocessing.cells import MISSING_TOKENS
from gpubp.preprocessing.encoders import NumberEncoder
from gpubp.preprocessing.identifiers import is_identifier_name
from gpubp.preprocessing.matching import INDEX_COLUMN_NAME, make_ambiguity_error
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.preprocessing.table import Table, find_columns


class ColumnRoles(NamedTuple):
    """Column indices by role. The sets may overlap."""

    targets: set[int]
    inputs: set[int]
    verbatim: set[int]  # kept as text, even if the cells are numeric
    numeric: set[int]  # parsed as numbers if the cells are numeric


def _find_existing_columns(names: Sequence[str], table: Table) -> set[int]:
    return {index for index in find_columns(names, table.names) if index is not None}


@dataclass(frozen=True)
class ReadRequest:
    """The arguments of `read_data` that the readers need."""

    options: ReadOptions = field(default_factory=ReadOptions)
    preprocessor: Preprocessor | None = None  # of the model that will receive the rows
    has_targets: bool = False  # among the file's columns
    target: tuple[str, ...] = ()
    text_target: bool = False
    classes: np.ndarray | None = None  # of the model
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()

    def get_schema_hints(self) -> SchemaHints:
        encoders = self.preprocessor.active_encoders if self.preprocessor else ()
        categories = {c for e in encoders if isinstance(e, OneHotEncoder) for c in e.categories}
        if self.preprocessor and self.preprocessor.has_names:
            names = [encoder.name for encoder in encoders]
        else:
            names = [name for name in self.target if not name.isdecimal()]
        return SchemaHints(self.options.header, names, categories - MISSING_TOKENS)

    def find_targets(self, table: Table) -> list[int]:
        """Return the columns `target`, or else the last that is neither an input nor ignored."""
        if not self.has_targets:
            return []
        is_found = bool(self.target) and None not in find_columns(self.target, table.names)
        if not (is_found and table.has_names) and (indices := self._match_targets(table, is_found)):
            return indices
        if self.target:
            return table.get_indices(self.target, "for the target")
        inputs = (self.preprocessor.feature_names if self.preprocessor else None) or ()
        excluded = _find_existing_columns((*inputs, *self.ignore), table)
        candidates = set(range(len(table.names))) - excluded
        if not candidates:
            raise ValueError("the data has only inputs; add the target column, or give --labels")
        return [max(candidates)]

    def _match_targets(self, table: Table, is_found: bool) -> list[int]:
        """Return the training file's target columns, if columns are matched by position."""
        preprocessor = self.preprocessor
        if preprocessor is None or (table.has_names and preprocessor.has_names):
            return []
        if is_found and self.target != tuple(str(i + 1) for i in preprocessor.target_indices):
            return []  # `target` selects other columns
        offset = 1 if table.names[0] == INDEX_COLUMN_NAME else 0
        column_count = len(table.names) - offset
        matches = {m.target_indices for m in preprocessor.match_by_position(column_count)} - {()}
        if len(matches) > 1:
            raise make_ambiguity_error(column_count)
        return [offset + index for indices in matches for index in indices]

    def assign_roles(self, table: Table) -> ColumnRoles:
        targets = self.find_targets(table)
        verbatim = _find_existing_columns(self.categorical, table)
        inputs = set(table.source_indices) - _find_existing_columns(self.ignore, table) - {*targets}
        numeric = inputs - verbatim
        if self.preprocessor:
            rest = table.drop_targets(targets)
            indices = [rest.source_indices[i] for i in self.preprocessor.match_columns(rest)]
            encoders = dict(zip(indices, self.preprocessor.active_encoders, strict=True))
            inputs = set(indices)
            verbatim = {i for i, encoder in encoders.items() if isinstance(encoder, OneHotEncoder)}
            numeric = {i for i, encoder in encoders.items() if isinstance(encoder, NumberEncoder)}
        numeric = numeric if self.text_target else numeric | set(targets)
        verbatim |= _find_existing_columns(self.keep, table)
        return ColumnRoles(set(targets), inputs, verbatim, numeric)


@dataclass(frozen=True)
class LabelsRequest(ReadRequest):
    """A request for a labels file, which holds the targets and optionally join keys."""

    input_names: tuple[str, ...] = ()  # the columns of the data file

    def find_targets(self, table: Table) -> list[int]:
        indices = list(range(len(table.names)))
        candidates = [i for i in indices if not is_identifier_name(table.names[i])] or indices
        if self.target and len(candidates) > 1:
            return table.get_indices(self.target, "for the target")
        keys = _find_existing_columns(self.input_names, table) if table.has_names else set()
        return [index for index in candidates if index not in keys] or candidates
