"""Fitting of the hashed encoders: one ridge regression on their columns' values and words.

A training row gets the scores of a model that was fitted without its fold. Every MPI rank fits the
same gathered sample, so the result is independent of the number of ranks.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gpubp.preprocessing import hashing
from gpubp.preprocessing.categories import OneHotEncoder
from gpubp.preprocessing.column_statistics import compute_min_count
from gpubp.preprocessing.encoders import ColumnEncoder, IdentifierColumn
from gpubp.preprocessing.frames import to_table_or_matrix, wrap_matrix
from gpubp.preprocessing.hashing import HashedEncoder
from gpubp.preprocessing.ridge import RidgeProblem, has_group_effects
from gpubp.preprocessing.table import Table, to_text

MAX_SAMPLE_ROWS = 500_000
MAX_ONE_HOT_CARDINALITY = 300  # above this, only dominant values get a one-hot input
_DOMINANT_FRACTION, _MIN_DOMINANT_ROWS = 0.02, 5
_MAX_ONE_HOT_COVERAGE = 0.95  # of the rows; above this, scores would add only their noise
_MAX_COVARIATES = 32
_MAX_INTEGER_COLUMNS = 100  # more are pixels or counts, not identifiers
_MAX_SCREENED_ROWS = 50_000  # for the detection of integer identifiers
_MIN_INTEGER_GAIN = 0.01  # of the targets' variance, for hashing a column of integers
_MAX_TABLE_VALUES = 1 << 22  # hashes times scores, in one table
_MAX_SCORES = 24  # more outputs are projected at random
_MIN_OVERLAP = 0.75  # of a fitted encoder's hashes: rows with that many may be its training rows


class Candidate(NamedTuple):
    encoder: HashedEncoder  # unfitted; with an `imputed_value`, that of a column of integers
    is_categorical: bool = False  # keeps one-hot inputs even if it shows no signal


class Sample(NamedTuple):
    """Training rows of one rank. Validation and test rows are never among them."""

    rows: np.ndarray  # ascending indices
    y: np.ndarray  # shape (row_count, columns)
    class_count: int  # 0 unless y holds class indices
    weights: np.ndarray
    masks: np.ndarray  # shape (fold_count, row_count); each row is in at least one fold


class _Features(NamedTuple):
    """The values or the words of one column."""

    column_index: int
    is_words: bool
    hashes: np.ndarray  # ascending
    scale: np.ndarray  # of each hash: the inverse document frequency of a word, or 1
    matrix: Any  # sparse, shape (row_count, len(hashes))


def _make_targets(y: np.ndarray, class_count: int) -> np.ndarray:
    """Return at most _MAX_SCORES columns, each with a standard deviation of about 1."""
    width = class_count or y.shape[1]
    basis = np.eye(min(width, _MAX_SCORES))
    if width > _MAX_SCORES:
        basis = np.random.default_rng(0).normal(size=(width, _MAX_SCORES))
    if class_count:
        targets = basis[y[:, 0]]
        return targets / (np.sqrt(targets.var(axis=0).mean()) or 1)
    deviations = y.std(axis=0, dtype=float)
    return (y - y.mean(axis=0, dtype=float)) / np.where(deviations > 0, deviations, 1) @ basis


def _read_numbers(table: Table, encoders: Mapping[int, ColumnEncoder]) -> np.ndarray:
    """Return each column's numbers or category indices, with NaN where they are missing."""
    blocks = [np.empty((0, len(encoders)))]
    for row_numbers, get_column in table.select_columns(list(encoders)).iter_blocks():
        blocks.append(np.empty((len(row_numbers), len(encoders))))
        for index, encoder in enumerate(encoders.values()):
            parsed = encoder.parse_column(get_column(index), row_numbers)
            blocks[-1][:, index] = parsed.values
            if parsed.missing_mask is not None:
                blocks[-1][parsed.missing_mask, index] = np.nan
    return np.concatenate(blocks) if encoders else np.empty((len(table), 0))


def _read_hashes(table: Table, index: int, encoder: HashedEncoder) -> list[np.ndarray]:
    """Return each row's value hash, the word hashes of all rows, and each row's word count."""
    blocks = [(np.empty(0, np.uint32), np.empty(0, np.uint32), np.empty(0, int))]
    for _, get_column in table.select_columns([index]).iter_blocks():
        text = to_text(get_column(0))
        values = [hashing.hash_value(value, encoder.is_numeric) for value in text.values]
        words, counts = hashing.hash_words(
            [""] * len(text.values) if encoder.is_numeric else text.values
        )
        starts, counts = (np.cumsum(counts) - counts)[text.codes], counts[text.codes]
        indices = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        blocks.append((np.array(values, np.uint32)[text.codes], words[indices], counts))
    return [np.concatenate(arrays) for arrays in zip(*blocks, strict=True)]


def _make_features(index: int, hashes: np.ndarray, counts: Any, max_count: int) -> _Features:
    """Build the matrix of the `max_count` most frequent hashes. `counts` is None for values."""
    from scipy.sparse import csr_array

    is_words = counts is not None
    counts = counts if is_words else np.ones(len(hashes), int)
    distinct, columns = np.unique(hashes, return_inverse=True)
    data = np.repeat(1 / np.sqrt(np.maximum(counts, 1)), counts)
    matrix = csr_array((data, columns, np.r_[0, np.cumsum(counts)]), (len(counts), len(distinct)))
    matrix.sum_duplicates()
    frequencies = np.bincount(matrix.indices, minlength=len(distinct))
    scale = np.ones(len(distinct))
    if is_words:
        scale += np.log((1 + len(counts)) / (1 + frequencies))
        scale /= np.sqrt(np.average(scale**2, weights=frequencies))
    matrix.data = (matrix.data * scale[matrix.indices]).astype(np.float32)
    kept = np.sort(np.argsort(-frequencies, kind="stable")[:max_count])
    return _Features(index, is_words, distinct[kept], scale[kept], matrix[:, kept])


def _select_categories(hashes: np.ndarray, is_informative: bool) -> tuple[tuple[str, ...], float]:
    """Return the values that get one-hot inputs, and the fraction of the rows that have one."""
    distinct, counts = np.unique(hashes, return_counts=True)
    min_count = max(_DOMINANT_FRACTION * len(hashes), _MIN_DOMINANT_ROWS)
    if is_informative and len(distinct) <= MAX_ONE_HOT_CARDINALITY:
        min_count = max(compute_min_count(len(hashes)), 2)
    is_frequent = counts >= min_count
    categories = tuple(map(hashing.format_hash, distinct[is_frequent].tolist()))
    return categories, counts[is_frequent].sum() / len(hashes)


@dataclass
class CrossFitter:
    """Fits hashed encoders, and keeps the out-of-fold inputs of this rank's sampled rows."""

    make_sample: Callable[[int], Sample] | None = None  # collective; takes a maximum row count
    gather: Callable[[Any], list[Any]] = lambda local: [local]
    rank: int = 0
    _rows: np.ndarray = field(default_factory=lambda: np.empty(0, int), init=False)
    _inputs: dict[str, np.ndarray] = field(default_factory=dict, init=False)  # by column name
    _interacting: set[int] = field(default_factory=set, init=False)  # column indices

    def _concatenate(self, local: np.ndarray, axis: int = 0) -> np.ndarray:
        return np.concatenate(self.gather(local), axis)

    def _select_rows(self, X: Any, rows: np.ndarray, column_count: int) -> Table:
        table = to_table_or_matrix(X)
        if not table.shape[0]:  # a rank without rows need not know the columns
            return wrap_matrix(np.empty((0, column_count)))
        table = table if isinstance(table, Table) else wrap_matrix(table)
        mask = np.zeros(len(table), bool)
        mask[rows] = True
        return table if mask.all() else table[mask]

    def _find_integer_identifiers(
        self, X: Any, encoders: Sequence[ColumnEncoder], indices: list[int]
    ) -> list[int]:
        if not (self.make_sample and 0 < len(indices) <= _MAX_INTEGER_COLUMNS):
            return []
        sample = self.make_sample(_MAX_SCREENED_ROWS)
        table = self._select_rows(X, sample.rows, len(encoders))
        numbers = self._concatenate(_read_numbers(table, {i: encoders[i] for i in indices}))
        y = self._concatenate(sample.y)
        if not sample.class_count:  # ranks, since a heavy tail would pass for roughness
            y = np.column_stack([np.searchsorted(np.sort(column), column) for column in y.T])
        targets, min_count = _make_targets(y, sample.class_count), hashing.MAX_CLEAR_CATEGORIES
        columns = zip(indices, numbers.T, strict=True)
        return [i for i, values in columns if has_group_effects(values, targets, min_count)]

    def fit_encoders(
        self, X: Any, encoders: Sequence[ColumnEncoder], candidates: Mapping[int, Candidate]
    ) -> tuple[ColumnEncoder, ...]:
        """Return `encoders` with each candidate fitted, excluded, or left as a number."""
        integers = [i for i, c in candidates.items() if c.encoder.imputed_value is not None]
        smooth = set(integers) - set(self._find_integer_identifiers(X, encoders, integers))
        unfitted = {i: c.encoder for i, c in candidates.items() if i not in smooth}
        result = list(encoders)
        for index, (encoder, hashes) in self._fit_columns(X, encoders, unfitted).items():
            if index in integers and not encoder.score_count:
                continue
            is_informative = bool(encoder.score_count) or candidates[index].is_categorical
            is_informative |= index in self._interacting
            categories, coverage = _select_categories(hashes, is_informative)
            encoder = replace(encoder, categories=categories)
            if coverage > _MAX_ONE_HOT_COVERAGE:
                encoder = replace(encoder, score_count=0, value_table=b"", word_table=b"")
                self._inputs.pop(encoder.name, None)
            result[index] = encoder if encoder.width else IdentifierColumn(encoder.name)
        return tuple(result)

    def refit_scores(self, X: Any, encoders: Sequence[ColumnEncoder]) -> None:
        """Cross-fit again the fitted `encoders` that may have seen the targets of these rows.

        X has one column for each of `encoders`.
        """
        fitted = {i: e for i, e in enumerate(encoders) if isinstance(e, HashedEncoder)}
        fitted = {index: encoder for index, encoder in fitted.items() if encoder.score_count}
        for index, (new, _) in self._fit_columns(X, encoders, fitted).items():
            old = fitted[index]
            table = "values" if old.value_table else "words"
            known, current = getattr(old, table)[0], getattr(new, table)[0]
            is_subset = np.isin(current, known).all()
            may_be_seen = is_subset or np.isin(known, current).mean() >= _MIN_OVERLAP
            if not may_be_seen or new.fitted_width != old.fitted_width:
                self._inputs.pop(old.name, None)

    def write_inputs(self, matrix: Any, encoders: Sequence[ColumnEncoder]) -> None:
        """Replace the scores and counts of the sampled rows by their out-of-fold values."""
        stop = 0
        for encoder in encoders:
            stop += encoder.width
            if (inputs := self._inputs.get(encoder.name)) is not None:
                matrix[self._rows, stop - inputs.shape[1] : stop] = inputs

    def _fit_columns(
        self, X: Any, encoders: Sequence[ColumnEncoder], hashed: Mapping[int, HashedEncoder]
    ) -> dict[int, tuple[HashedEncoder, np.ndarray]]:
        """Return each of `hashed` with new tables, and the value hashes of the sample."""
        if not hashed:
            return {}
        sample = self.make_sample(MAX_SAMPLE_ROWS) if self.make_sample else None
        row_count = min(to_table_or_matrix(X).shape[0], MAX_SAMPLE_ROWS)
        self._rows = sample.rows if sample else np.arange(row_count)
        table = self._select_rows(X, self._rows, len(encoders))
        hashes = {
            index: list(map(self._concatenate, _read_hashes(table, index, encoder)))
            for index, encoder in hashed.items()
        }
        fitted = {i: replace(e, value_table=b"", word_table=b"") for i, e in hashed.items()}
        if sample:
            others = [(i, e) for i, e in enumerate(encoders) if e.width and i not in hashed]
            others = [(i, e) for i, e in others if not isinstance(e, HashedEncoder)]
            others.sort(key=lambda item: isinstance(item[1], OneHotEncoder))  # numbers first
            covariates = dict(others[:_MAX_COVARIATES])
            weights = self._concatenate(sample.weights)
            problem = RidgeProblem(
                _make_targets(self._concatenate(sample.y), sample.class_count),
                weights / weights.mean(),
                self._concatenate(sample.masks, axis=1),
                self._concatenate(_read_numbers(table, covariates)),
            )
            offset = sum(self.gather(len(table))[: self.rank])
            for index, inputs in _fit_tables(problem, hashes, fitted).items():
                self._inputs[fitted[index].name] = inputs[offset : offset + len(table)]
            for index in (index for index in hashed if not fitted[index].score_count):
                values, groups = np.unique(hashes[index][0], return_inverse=True)
                if len(values) <= MAX_ONE_HOT_CARDINALITY and problem.has_interactions(groups):
                    self._interacting.add(index)
        return {index: (fitted[index], hashes[index][0]) for index in hashed}


def _fit_tables(
    problem: RidgeProblem, hashes: Mapping[int, list[np.ndarray]], fitted: dict[int, HashedEncoder]
) -> dict[int, np.ndarray]:
    """Add tables to the encoders in `fitted` that have signal; return their out-of-fold inputs."""
    from scipy.sparse import hstack

    row_count, score_count = problem.targets.shape
    blocks, penalties = [], []
    for index, (values, words, counts) in hashes.items():
        min_gain = 0 if fitted[index].imputed_value is None else _MIN_INTEGER_GAIN
        for arrays in [(values, None), (words, counts)][: 1 + (counts.max() > 1)]:
            block = _make_features(index, *arrays, _MAX_TABLE_VALUES // score_count)
            if penalty := problem.select_penalty(block.matrix, min_gain):
                blocks.append(block)
                penalties += [penalty] * len(block.hashes)
    if not blocks:
        return {}
    X = hstack([block.matrix for block in blocks], format="csr")
    solutions = [problem.solve(X, penalties, model) for model in range(len(problem.masks) + 1)]
    inputs: dict[int, np.ndarray] = {}
    stop = 0
    for index, is_words, block_hashes, scale, matrix in blocks:
        start, stop = stop, stop + len(block_hashes)
        tables = [solution[start:stop] for solution in solutions]
        if not is_words:
            totals = [(w > 0) @ matrix / np.mean(w > 0) for w in problem.model_weights]
            tables = [np.c_[t, np.log1p(c)] for t, c in zip(tables, totals, strict=True)]
        width = tables[0].shape[1]
        out = inputs.setdefault(index, np.zeros((row_count, width), np.float32))
        for rows, weights in zip(problem.scored_rows, tables[:-1], strict=True):
            out[rows, :width] += matrix[rows] @ weights
        packed = hashing.pack_table(block_hashes, tables[-1] * scale[:, None])
        table: Any = {"word_table" if is_words else "value_table": packed}
        fitted[index] = replace(fitted[index], score_count=score_count, **table)
    return inputs
