"""`Preprocessor`: the fitted transformation from a table to the model's input matrix."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np

from gpubp.preprocessing import matching
from gpubp.preprocessing.cross_fitting import CrossFitter
from gpubp.preprocessing.encoders import ColumnEncoder, Input, NumberEncoder, ScalarEncoder
from gpubp.preprocessing.frames import to_table_or_matrix, wrap_matrix
from gpubp.preprocessing.hashing import HashedEncoder
from gpubp.preprocessing.matrix import build_matrix, iter_matrix_blocks
from gpubp.preprocessing.schema import SchemaInference
from gpubp.preprocessing.serialization import deserialize_encoder, serialize_encoder
from gpubp.preprocessing.table import Names, Table, format_names
from gpubp.preprocessing.table_statistics import (
    TableStatistics,
    compute_statistics,
    merge_statistics,
)
from gpubp.utils.logs import log_message
from gpubp.utils.memory import is_mapped

_BLOCK_CELLS = 1 << 23  # of a memory-mapped matrix
_MAX_DIRECT_COPY_CELLS = 1 << 20  # a smaller numeric frame is copied whole, not column by column


@dataclass(frozen=True)
class Preprocessor:
    """Schema, imputation and encoding of a model's input columns. Stored in the model file."""

    width: int  # of the input matrix
    column_encoders: tuple[ColumnEncoder, ...] = ()  # empty for a plain matrix
    has_names: bool = False
    target_indices: tuple[int, ...] = ()  # in the training file
    decimal_mark: str | None = None  # of the training file

    @classmethod
    def fit(
        cls,
        X: Any,
        *,
        derive_features: bool = False,
        ignore: Names = (),
        categorical: Names = (),
        y: np.ndarray | None = None,
        target_names: Sequence[str] = (),
        gather: Callable[[Any], list[Any]] = lambda local: [local],
        date_order: str | None = None,
        cross_fitter: CrossFitter | None = None,
    ) -> Self:
        """Infer the schema of `X` and fit an encoder for each column.

        `derive_features` adds missing indicators, an input for rare categories and calendar
        features. A column that leaks the targets `y` is excluded. `gather` is MPI's allgather.
        `cross_fitter` fits the hashed encoders, which without it have only one-hot inputs.
        """
        local: TableStatistics | Exception
        try:
            local = compute_statistics(X, ignore, categorical, y, target_names)
        except (ValueError, OSError, MemoryError) as error:
            local = error  # raising here would deadlock the other ranks
        merged = merge_statistics(gather(local))
        if merged.columns is None:
            return cls(int(merged.shape[1]))
        leaked = merged.leaked_indices
        if len(leaked | merged.ignored_indices) == len(merged.columns):
            leaked = frozenset()  # the targets are the only inputs, as in an autoencoder
        inference = SchemaInference(derive_features, date_order)
        encoders = inference.fit_encoders(merged.columns, merged.ignored_indices, leaked)
        if cross_fitter or any(isinstance(encoder, HashedEncoder) for encoder in encoders):
            cross_fitter = cross_fitter or CrossFitter(gather=gather)
            encoders = cross_fitter.fit_encoders(X, encoders, inference.candidates)
        width = sum(encoder.width for encoder in encoders)
        report = inference.format_report(encoders)
        if not width:
            raise ValueError(f"no column is left to train on. {report}")
        if report:
            log_message(report)
        return cls(width, encoders, merged.has_names, merged.target_indices, merged.decimal_mark)

    @classmethod
    def from_column_names(cls, names: Sequence[str]) -> Self:
        """Return the identity transformation of numeric columns with these names."""
        return cls(len(names), tuple(map(NumberEncoder, names)), has_names=True)

    def refit_scores(self, X: Any, cross_fitter: CrossFitter) -> None:
        """Give `cross_fitter` out-of-fold scores of X, if this was fitted to the same rows."""
        if any(isinstance(encoder, HashedEncoder) for encoder in self.column_encoders):
            X = self._align_columns(X)
            if all(cross_fitter.gather(isinstance(X, Table) or not X.shape[0])):
                cross_fitter.refit_scores(X, self.active_encoders)

    def transform(self, X: Any) -> Any:
        """Return the input matrix of `X`. A numeric matrix of `width` columns is not copied."""
        is_encoded = type(X) is np.ndarray and X.shape[1:] == (self.width,)
        if is_encoded and X.dtype.kind in "biuf" and not self._has_ambiguous_width:
            return X
        X = self._align_columns(X)
        return build_matrix(X, self.active_encoders) if isinstance(X, Table) else X

    def transform_blocks(self, X: Any) -> Iterator[Any]:
        """Yield the rows of `transform(X)`, in blocks of bounded size if `X` is on disk."""
        X = self._align_columns(X)
        if isinstance(X, Table) and X.on_disk and len(X):
            yield from iter_matrix_blocks(X, self.active_encoders)
        elif is_mapped(X) and len(X):
            step = max(1, _BLOCK_CELLS // self.width)
            yield from (X[start : start + step] for start in range(0, len(X), step))
        else:
            yield build_matrix(X, self.active_encoders) if isinstance(X, Table) else X

    @cached_property
    def feature_names(self) -> tuple[str, ...] | None:
        """The names of the training columns, excluded ones too; None if they had no names."""
        return tuple(encoder.name for encoder in self.column_encoders) if self.has_names else None

    @cached_property
    def active_encoders(self) -> tuple[ColumnEncoder, ...]:
        """The encoders that produce at least one input."""
        encoders = self.column_encoders or [NumberEncoder(str(i + 1)) for i in range(self.width)]
        return tuple(encoder for encoder in encoders if encoder.width)

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        """A description of each column of the input matrix."""
        return tuple(entry for encoder in self.active_encoders for entry in encoder.inputs)

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(entry.name for entry in self.inputs)

    @cached_property
    def input_slices(self) -> dict[str, slice]:
        """The columns of the input matrix that each table column produces."""
        encoders = self.active_encoders
        stops = accumulate(encoder.width for encoder in encoders)
        return {
            e.name: slice(stop - e.width, stop) for e, stop in zip(encoders, stops, strict=True)
        }

    def legend(self) -> list[str]:
        """Return sentences that specify the input matrix, for users of an exported model."""
        lines = (line for encoder in self.column_encoders for line in encoder.describe_inputs())
        return list(dict.fromkeys(lines))

    def has_same_schema(self, other: Self) -> bool:
        """Compare all but the imputed values, whose rounding depends on the number of ranks."""
        return self._drop_imputed_values() == other._drop_imputed_values()

    def _drop_imputed_values(self) -> Self:
        encoders = (
            replace(encoder, imputed_value=None)
            if isinstance(encoder, ScalarEncoder | HashedEncoder)
            else encoder
            for encoder in self.column_encoders
        )
        return replace(self, column_encoders=tuple(encoders))

    def match_by_position(self, column_count: int) -> set[matching.PositionalMatch]:
        encoders = self.column_encoders or self.active_encoders
        return matching.match_by_position(encoders, self.target_indices, column_count)

    def match_columns(self, table: Table) -> list[int]:
        """Return the column index in `table` of each active encoder, by name or by position."""
        if table.has_names and self.has_names:
            return matching.match_by_name(self.active_encoders, table.names)
        column_count = len(table.names)
        offset = 1 if table.names[:1] == (matching.INDEX_COLUMN_NAME,) else 0
        matches = {
            match.input_indices
            for match in self.match_by_position(column_count - offset)
            if not (match.target_indices and table.target_indices)  # already dropped
        }
        if not matches:
            raise self._make_width_error(column_count - offset)
        indices = [offset + index for index in matches.pop()]
        may_be_shifted = column_count > len(indices) and indices[0] == 0
        first_encoder = self.active_encoders[0]
        if matches or (may_be_shifted and matching.may_start_with_index(table, first_encoder)):
            raise matching.make_ambiguity_error(column_count)
        return indices

    def _make_width_error(self, column_count: int) -> ValueError:
        names = f" ({format_names(self.feature_names)})" if self.feature_names else ""
        return ValueError(
            f"the model takes {len(self.column_encoders) or self.width} columns{names} and the "
            f"data has {column_count}; give it the columns that it was trained on"
        )

    @cached_property
    def _is_identity(self) -> bool:
        """Whether each active encoder copies finite numbers unchanged to one input."""
        return not self.column_encoders or all(
            isinstance(encoder, NumberEncoder) and encoder.width == 1
            for encoder in self.active_encoders
        )

    @cached_property
    def _has_ambiguous_width(self) -> bool:
        """Whether a numeric matrix of raw columns has the same width as an encoded one."""
        is_numeric = all(encoder.accepts_numbers for encoder in self.column_encoders)
        return is_numeric and len(self.column_encoders) == self.width > len(self.active_encoders)

    def _align_columns(self, X: Any) -> Any:
        """Return an encoded matrix, or a table with one column for each active encoder."""
        X = to_table_or_matrix(X)
        if not isinstance(X, Table):
            if X.shape[1] == self.width and not self._has_ambiguous_width:
                return X
            if X.shape == (0, 0):
                return np.empty((0, self.width))
            if X.shape[1] == self.width and self.has_names:
                raise matching.make_ambiguity_error(self.width)
            raw_widths = len(self.column_encoders), len(self.active_encoders)
            if not isinstance(X, np.ndarray) or X.shape[1] not in raw_widths:
                raise self._make_width_error(X.shape[1])
            X = wrap_matrix(X)
        indices = self.match_columns(X)
        if X.matrix is not None and X.matrix.size < _MAX_DIRECT_COPY_CELLS and self._is_identity:
            matrix = X.matrix if indices == list(range(X.shape[1])) else X.matrix[:, indices]
            if np.isfinite(matrix).all():
                return np.ascontiguousarray(matrix)
        return X.select_columns(indices)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object of the model file. Empty and false entries are omitted."""
        stored = {
            "width": self.width,
            "columns": [serialize_encoder(encoder) for encoder in self.column_encoders],
            "named": self.has_names,
            "targets": list(self.target_indices),
            "decimal": self.decimal_mark,
        }
        return {key: value for key, value in stored.items() if value}

    @classmethod
    def from_dict(cls, stored: Any) -> Self:
        """Validate and invert `to_dict`."""
        try:
            width, has_names = stored["width"], stored.get("named", False)
            encoders = tuple(map(deserialize_encoder, stored.get("columns", ())))
            targets, decimal_mark = tuple(stored.get("targets", ())), stored.get("decimal")
            if (
                type(width) is int
                and width > 0
                and (sum(e.width for e in encoders) == width or stored.keys() == {"width"})
                and type(has_names) is bool
                and all(type(i) is int and 0 <= i < len(encoders) + len(targets) for i in targets)
                and len(set(targets)) == len(targets)
                and decimal_mark in (None, ".", ",")
            ):
                return cls(width, encoders, has_names, targets, decimal_mark)
        except AttributeError, KeyError, OverflowError, TypeError, ValueError:
            pass
        raise ValueError("the description of the model's input columns is malformed")
