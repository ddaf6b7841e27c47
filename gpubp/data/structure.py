"""Detection of related rows: duplicates, repeated identifiers and dates.

Every MPI rank tests the same gathered sample, so all reach the same decision.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpubp.backends.host import to_numpy
from gpubp.data.keys import MISSING_HASH, RowKeys, hash_column, hash_rows, parse_times, read_groups
from gpubp.data.rows import Rows
from gpubp.distributed.communicator import Communicator
from gpubp.preprocessing.dates import DateEncoder
from gpubp.preprocessing.encoders import ColumnEncoder, NumberEncoder
from gpubp.preprocessing.hashing import MAX_CLEAR_CATEGORIES, HashedEncoder
from gpubp.preprocessing.identifiers import is_identifier_name
from gpubp.preprocessing.table import Block, Column, Table, TextColumn, to_text
from gpubp.utils.arrays import Array
from gpubp.utils.logs import log_message

_MAX_SCREENED_COLUMNS = 128  # of a wider table: the first and last ones, and named identifiers
_MAX_PREFILTER_COLUMNS = 32  # of a matrix, which is hashed whole only if these have duplicates
_MIN_DUPLICATE_FRACTION = 0.01  # fewer duplicates barely change a score
_MAX_COLLISION_PROBABILITY = 0.01  # of a duplicate row's values, under independent columns
_MIN_REPEATED_FRACTION = 0.2  # of an identifier's cells, which equal an earlier one
_MIN_GROUP_COUNT = 10  # for duplicates, and for a column with an identifier's name
# A value is constant within groups if it changes there at most at this fraction of its overall
# rate, given that the overall rate would cause this many changes.
_MAX_CHANGE_RATIO, _MIN_EXPECTED_CHANGES = 0.05, 10
_MAX_TESTED_PAIRS = 500
_MAX_ENTITY_SIZE_RATIO = 2  # to the median row count of a value; a measurement has a higher mode
_TARGET_BIN_COUNT = 4  # for comparing the regression targets of adjacent identifiers
_MIN_DISTINCT_DATES = 5
_DAY_SECONDS = 86_400
_NUMERIC_DATE_NAME = re.compile(r"(?i)year|(.*[\W_])?(date|datetime|timestamp)")


@dataclass(frozen=True)
class _ColumnSource:
    columns: list[Column]
    dtypes: list[np.dtype[Any]]

    def get_dtype(self, index: int) -> np.dtype[Any]:
        return self.dtypes[index]

    def iter_blocks(self, indices: Sequence[int], rows: range, verbatim: bool) -> Iterator[Block]:
        yield len(rows), lambda index: self.columns[index][rows.start : rows.stop]


def _concatenate_blocks(blocks: Sequence[Any]) -> Column:
    texts = [block for block in blocks if isinstance(block, TextColumn)]
    if len(blocks) == 1 or not texts:
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
    blocks = list(map(to_text, blocks))
    merged = TextColumn.from_cells(value for block in blocks for value in block.values)
    offsets = np.cumsum([0, *(len(block.values) for block in blocks)])
    codes = [merged.codes[offsets[index] + block.codes] for index, block in enumerate(blocks)]
    return replace(texts[0], values=merged.values, codes=np.concatenate(codes))


def gather_table(table: Table, rows: Array | None, communicator: Communicator) -> Table:
    """Return the selected `rows` of all ranks as a table in memory. None selects all rows."""
    indices = range(len(table.names))
    if rows is not None:
        mask = np.zeros(len(table), bool)
        mask[rows] = True
        table = table[mask]
    local = [list(map(get_column, indices)) for _, get_column in table.iter_blocks()]
    blocks = [block for rank_blocks in communicator.allgather(local) for block in rank_blocks]
    columns = list(map(_concatenate_blocks, zip(*blocks, strict=True)))
    dtypes = [table.source.get_dtype(index) for index in table.source_indices]
    return replace(
        table,
        source=_ColumnSource(columns, dtypes),
        source_indices=tuple(indices),
        rows=range(len(columns[0])),
        on_disk=False,
        matrix=None,
    )


def _is_integer(column: Column) -> bool:
    is_number = isinstance(column, np.ndarray) and column.dtype.kind in "iuf"
    return is_number and not (np.floor(column) < column).any()  # type: ignore[arg-type]


def _compute_change_rate(values: Array) -> float:
    """Return the probability that two random elements differ."""
    return 1 - float(np.sum((np.unique(values, return_counts=True)[1] / len(values)) ** 2))


def _is_constant_in_pairs(changes: Array, overall_rate: Any) -> Any:
    """`changes` has a boolean for each pair of rows along its last axis."""
    expected = overall_rate * changes.shape[-1]
    is_rare = changes.sum(axis=-1) <= _MAX_CHANGE_RATIO * expected
    return is_rare & (expected >= _MIN_EXPECTED_CHANGES)


class _Identifier(NamedTuple):
    """A column whose values repeat, and are too many for plain categories."""

    column_index: int
    value_count: int
    pairs: Array  # shape (2, pair_count); rows with equal values


@dataclass(frozen=True)
class RowSample:
    """A random sample of the rows, and the tests on it. Its methods are collective."""

    X: Any  # this rank's rows: a `Table` without the ignored columns, or a matrix
    y: Array  # their encoded targets, of shape (row_count, columns)
    rows: Array | None  # the local indices of the sample; None for all rows
    is_regression: bool
    communicator: Communicator

    def gather_rows(self, values: Array) -> Array:
        local = values if self.rows is None else values[self.rows]
        return np.concatenate([part for part in self.communicator.allgather(local) if len(part)])

    @cached_property
    def is_table(self) -> bool:
        """Whether all ranks have a table with the same columns."""
        names = self.communicator.allgather(isinstance(self.X, Table) and self.X.names)
        return bool(names[0]) and len(set(names)) == 1

    @cached_property
    def _sampled_fraction(self) -> float:
        """The fraction of repeated values in the sample is lower by about this factor."""
        return len(self._target_hashes) / self.communicator.locate_rows(len(self.y))[1]

    @cached_property
    def _target_hashes(self) -> Array:
        return hash_rows(Rows(self.gather_rows(self.y)))

    @cached_property
    def _table(self) -> Table:
        names, margin = self.X.names, _MAX_SCREENED_COLUMNS // 2
        indices = [
            index
            for index, name in enumerate(names)
            if not margin <= index < len(names) - margin or is_identifier_name(name)
        ]
        return gather_table(self.X.select_columns(indices), self.rows, self.communicator)

    @cached_property
    def _columns(self) -> list[Column]:
        [(_, get_column)] = self._table.iter_blocks()
        return list(map(get_column, range(len(self._table.names))))

    @cached_property
    def _cell_hashes(self) -> Array:
        """Shape (column_count, row_count)."""
        return np.array(list(map(hash_column, self._columns)))

    @cached_property
    def _value_counts(self) -> Array:
        """The number of distinct values in each column."""
        return 1 + np.count_nonzero(np.diff(np.sort(self._cell_hashes)), axis=1)

    @cached_property
    def _identifiers(self) -> list[_Identifier]:
        """The candidates. Those with an identifier's name come first, then the coarsest."""
        names, found = self._table.names, []
        min_repeated = _MIN_REPEATED_FRACTION * self._sampled_fraction * len(self._table)
        for index, count in enumerate(self._value_counts.tolist()):
            is_named = is_identifier_name(names[index])
            min_count = _MIN_GROUP_COUNT if is_named else MAX_CLEAR_CATEGORIES + 1
            if min_count <= count <= len(self._table) - min_repeated:
                hashes = self._cell_hashes[index]
                order = np.argsort(hashes)
                ordered = hashes[order]
                is_pair = (ordered[1:] == ordered[:-1]) & (ordered[1:] != MISSING_HASH)
                pairs = np.array([order[:-1][is_pair], order[1:][is_pair]])
                if pairs.shape[1] >= min_repeated:
                    found.append((not is_named, count, index, pairs))
        return [_Identifier(index, count, pairs) for _, count, index, pairs in sorted(found)]

    def detect_groups(self) -> RowKeys:
        """Group the rows by an identifier with a constant target, or else by their duplicates."""
        for identifier in self._identifiers if self.is_table else ():
            if self._determines_target(identifier):
                name = self._table.names[identifier.column_index]
                log_message(
                    f"Rows with the same {name!r} have one target, so they share a fold. To "
                    "predict its known values instead, give row numbers as the groups."
                )
                return self._make_group_keys(self.X.select_columns([self.X.names.index(name)]))
        is_matrix = not any(self.communicator.allgather(isinstance(self.X, Table)))
        if not ((self.is_table or is_matrix) and self._has_copied_rows()):
            return RowKeys()
        X = Rows(self.X)
        if self.is_table:
            excluded = {self._table.names[index] for index in self._unique_columns}
            X = self.X.select_columns([i for i, n in enumerate(self.X.names) if n not in excluded])
        return RowKeys(hash_rows(X), scope="rows that duplicate no training row")

    def _make_group_keys(self, column: Table, is_gathered: bool = False) -> RowKeys:
        """A row without a value is a group of its own."""
        groups = read_groups(column)
        offset = 0 if is_gathered else self.communicator.locate_rows(len(groups))[0]
        missing_rows = np.flatnonzero(groups == MISSING_HASH)
        groups[missing_rows] = missing_rows + offset
        return RowKeys(groups, scope=f"new values of {column.names[0]!r}")

    @cached_property
    def _target_change_rate(self) -> float:
        return _compute_change_rate(self._target_hashes)

    def _has_constant_target(self, pairs: Array) -> bool:
        changes = np.not_equal(*self._target_hashes[pairs])
        return bool(_is_constant_in_pairs(changes, self._target_change_rate))

    def _determines_target(self, identifier: _Identifier) -> bool:
        """Whether each value has one target, which is no smooth function or recoding of it."""
        (index, value_count, pairs), targets = identifier, self._target_hashes
        if not self._has_constant_target(pairs):
            return False
        if not self.is_regression and value_count < 2 * len(np.unique(targets)):
            return False
        column = self._columns[index]
        if isinstance(column, TextColumn) or is_identifier_name(self._table.names[index]):
            return True
        rows = np.unique(column if column.ndim == 1 else column[:, 0], return_index=True)[1]
        targets = targets[rows]
        if self.is_regression:
            y = self.gather_rows(self.y)[rows, 0]
            targets = np.searchsorted(np.sort(y), y) * _TARGET_BIN_COUNT // len(y)
        return bool(np.mean(targets[1:] != targets[:-1]) > _compute_change_rate(targets) / 2)

    @cached_property
    def _unique_columns(self) -> list[int]:
        """Row identifiers, in which duplicate rows may differ."""
        indices = np.flatnonzero(self._value_counts == len(self._table)).tolist()
        is_text = [isinstance(column, TextColumn) for column in self._columns]
        return [index for index in indices if is_text[index] or _is_integer(self._columns[index])]

    def _gather_hashes(self, X: Rows) -> Array:
        return np.concatenate(self.communicator.allgather(hash_rows(X)))

    def _has_duplicates(self, hashes: Array) -> bool:
        duplicate_fraction = np.count_nonzero(np.diff(np.sort(hashes)) == 0) / len(hashes)
        return bool(duplicate_fraction >= _MIN_DUPLICATE_FRACTION * self._sampled_fraction)

    def _has_copied_rows(self) -> bool:
        """Whether most duplicates are copies. Chance duplicates recur in new data, and do not leak.

        Copies have one target, and values that independent columns would rarely repeat.
        """
        if self.is_table:
            cells = np.delete(self._cell_hashes, self._unique_columns, axis=0)
            factors = np.random.default_rng(0).integers(1 << 64, size=len(cells), dtype="u8")
            hashes = np.einsum("ij,i->j", cells, factors | 1)
        else:
            X = Rows(self.X, self.rows)
            screened = self.X
            if isinstance(screened, np.ndarray):
                screened = screened[:, :: X.width // _MAX_PREFILTER_COLUMNS + 1]
            if not self._has_duplicates(self._gather_hashes(replace(X, stored=screened))):
                return False
            hashes = self._gather_hashes(X)
        if not self._has_duplicates(hashes):
            return False
        _, first_rows, inverse, counts = np.unique(hashes, True, True, True)
        if (distinct_count := len(counts)) < _MIN_GROUP_COUNT:
            return False
        targets = self._target_hashes
        is_copy = np.bincount(inverse, targets != targets[first_rows][inverse]) == 0
        if self.is_table or max(self.communicator.allgather(X.width)) <= _MAX_SCREENED_COLUMNS:
            if not self.is_table:
                blocks = self.communicator.allgather(to_numpy(X[:]))
                cells = np.concatenate([block for block in blocks if len(block)]).T
            expected = np.full(distinct_count, float(distinct_count))
            for column in (*cells, targets):
                _, codes, frequencies = np.unique(column[first_rows], False, True, True)
                expected *= frequencies[codes] / distinct_count
            is_copy &= expected <= _MAX_COLLISION_PROBABILITY
        return bool(np.average(is_copy, weights=counts - 1) > 1 / 2)

    def detect_time(self, encoders: Sequence[ColumnEncoder]) -> RowKeys | None:
        """Return the gathered sample's keys for the date column that best orders the rows."""
        candidates = []
        for encoder in encoders:
            is_named = _NUMERIC_DATE_NAME.fullmatch(encoder.name.strip())
            is_date = isinstance(encoder, DateEncoder)
            if is_date or (is_named and isinstance(encoder, NumberEncoder)):
                column = self.X.select_columns([self.X.names.index(encoder.name)])
                time = parse_times(gather_table(column, self.rows, self.communicator), encoder)
                present = time[~np.isnan(time)]
                value_count, steps = len(np.unique(present)), np.diff(present)
                is_time_of_day = is_date and (np.abs(present) < _DAY_SECONDS).all()
                if value_count >= _MIN_DISTINCT_DATES and not is_time_of_day:
                    is_sorted = (steps >= 0).all() or (steps <= 0).all()
                    scope = f"later values of {encoder.name!r}"
                    keys = RowKeys(None, np.fmax(time, present.min()), scope)
                    candidates.append(((is_date, is_sorted, value_count), keys))
        return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None

    def detect_entities(self, encoders: Sequence[ColumnEncoder]) -> RowKeys | None:
        """Return the gathered sample's keys for the identifier that most explains the target."""
        by_name, y = {encoder.name: encoder for encoder in encoders}, self.gather_rows(self.y)
        candidates = []
        for identifier in self._identifiers:
            index, _, pairs = identifier
            encoder = by_name[self._table.names[index]]
            if not self._has_constant_target(pairs) and self._identifies_entities(
                identifier, encoder
            ):
                first, second = y[pairs]
                distance = np.abs(first - second) if self.is_regression else first != second
                candidates.append((distance.mean(), index))
        if not candidates:
            return None
        return self._make_group_keys(self._table.select_columns([min(candidates)[1]]), True)

    def _identifies_entities(self, identifier: _Identifier, encoder: ColumnEncoder) -> bool:
        """An integer column needs evidence: its name, or another column that it determines."""
        index, _, pairs = identifier
        if isinstance(encoder, HashedEncoder):
            return bool(encoder.value_table or len(encoder.categories) > MAX_CLEAR_CATEGORIES)
        if is_identifier_name(encoder.name):
            return True
        is_number = isinstance(encoder, NumberEncoder) and _is_integer(self._columns[index])
        if not is_number or _NUMERIC_DATE_NAME.fullmatch(encoder.name.strip()):
            return False
        counts = np.unique(self._cell_hashes[index], return_counts=True)[1]
        if counts.max() > _MAX_ENTITY_SIZE_RATIO * np.median(counts):
            return False
        rows = pairs[:, :: pairs.shape[1] // _MAX_TESTED_PAIRS + 1]
        others = np.delete(self._cell_hashes[:, rows], index, axis=0)
        shuffled = others[:, 1, np.random.default_rng(0).permutation(rows.shape[1])]
        overall_rates = np.mean(others[:, 0] != shuffled, axis=1)
        return bool(_is_constant_in_pairs(others[:, 0] != others[:, 1], overall_rates).any())
