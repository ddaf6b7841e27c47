"""Weighted column statistics, computed in one pass over blocks of rows and MPI ranks."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpubp.backends import Backend
from gpubp.backends.base import WorkloadSize
from gpubp.backends.host import to_numpy
from gpubp.data.rows import Rows, is_sparse
from gpubp.distributed.communicator import Communicator
from gpubp.utils.arrays import Array, DType

# The count and the fraction of columns with similar ranges that indicate a common unit (pixels).
_MIN_COMMON_UNIT_COLUMNS, _MIN_COMMON_UNIT_FRACTION = 32, 0.4
_TWO_VALUED_VARIANCE_RATIO = 0.999  # to the Bhatia-Davis upper bound
_FLOPS_PER_VALUE, _BYTES_PER_VALUE = 300, 40  # the estimated cost of the pass
_MAX_DENSE_ZERO_FRACTION = 0.1
_MAJORITY_THRESHOLD = 0.50001  # exactly 0.5 is common, and must not depend on rounding


@dataclass(frozen=True)
class Moments:
    """Weighted statistics, each of shape (column_count,). `+` merges those of disjoint rows."""

    weight: float  # the total sample weight
    mean: Array
    variance: Array
    low: Array
    high: Array
    zero_fraction: Array
    is_float32: bool = False  # whether the columns are stored in float32

    def __add__(self, other: Moments) -> Moments:
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight = self.weight + other.weight
        ratio, delta = other.weight / weight, other.mean - self.mean
        return Moments(
            weight,
            self.mean + ratio * delta,
            (1 - ratio) * (self.variance + ratio * delta * delta) + ratio * other.variance,
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.zero_fraction + ratio * (other.zero_fraction - self.zero_fraction),
            self.is_float32 and other.is_float32,
        )

    def check_finite(self, name: str) -> None:
        """Raise ValueError if the variance of a column of the array `name` overflowed."""
        if not np.isfinite(self.variance).all():
            column = int(np.argmin(np.isfinite(self.variance)))
            raise ValueError(
                f"column {column} of {name} holds numbers too large to square "
                f"({self.high[column]:g}, {self.low[column]:g}); scale it down"
            )

    @property
    def rounded_mean(self) -> Array:
        """The mean, rounded to the precision of the stored columns."""
        return self.mean.astype(np.float32).astype(float) if self.is_float32 else self.mean

    @property
    def bounds(self) -> Array:
        """The minima and maxima, with shape (2, column_count)."""
        return np.array([self.low, self.high])

    @property
    def span(self) -> Array:
        """The maximum less the minimum."""
        return self.high - self.low

    @property
    def is_varying(self) -> Array:
        """A mask of the columns whose range exceeds rounding error."""
        epsilon = np.finfo(np.float32 if self.is_float32 else float).eps
        return (self.span > 2 * epsilon * np.abs(self.mean)) & (self.variance > 0)

    @property
    def is_mostly_zero(self) -> Array:
        """A mask of the columns in which zeros have more than half of the weight."""
        return self.zero_fraction > _MAJORITY_THRESHOLD

    @property
    def is_dense(self) -> bool:
        """Whether few values are zero, as in embeddings and unlike in pixels or word counts."""
        return bool(np.mean(self.zero_fraction) < _MAX_DENSE_ZERO_FRACTION)

    @property
    def is_two_valued(self) -> Array:
        """A mask of the columns with two values, up to rounding, or with one dominant outlier."""
        upper_bound = _TWO_VALUED_VARIANCE_RATIO * (self.mean - self.low) * (self.high - self.mean)
        return self.variance > upper_bound

    @property
    def is_indicator(self) -> Array:
        """A mask of the columns of 0 and 1."""
        return self.is_two_valued & (self.low == 0) & (self.high == 1)

    @property
    def has_common_unit(self) -> bool:
        """Whether enough columns have similar ranges to be in a common unit, as pixels are."""
        is_similar = (self.span >= self.span.max() / 2) & ~self.is_two_valued
        min_count = _MIN_COMMON_UNIT_FRACTION * np.count_nonzero(self.span)
        return bool(is_similar.sum() >= max(_MIN_COMMON_UNIT_COLUMNS, min_count))


_EMPTY = Moments(0, 0, 0, 0, 0, 0)


@np.errstate(all="ignore")
def compute_moments(
    rows: Rows,
    weights: Array | None,
    backend: Backend,
    communicator: Communicator,
    dtype: DType = np.float64,
) -> Moments:
    """Compute the column statistics of the rows of all MPI ranks.

    `weights` has shape (row_count,) or is None. `dtype` is the one in which training runs.
    """
    if is_sparse(rows.stored):
        local = _compute_sparse_moments(rows.copy_sparse_rows(), weights)
    else:
        local = _compute_dense_moments(rows, weights, backend, dtype)
    local = replace(local, is_float32=rows.stored.dtype == np.float32)
    return sum(communicator.allgather(local), _EMPTY)


def _compute_sparse_moments(matrix: Any, weights: Array | None) -> Moments:
    """Compute the statistics of a CSR matrix in time proportional to its nonzero count."""
    if weights is None:
        weights = np.ones(matrix.shape[0])
    elif not weights.all():
        matrix, weights = matrix[weights > 0], weights[weights > 0]
    if not len(weights):
        return _EMPTY
    matrix.eliminate_zeros()
    row_count, column_count = matrix.shape
    entry_weights = np.repeat(weights / weights.sum(), np.diff(matrix.indptr))

    def sum_by_column(values: Array) -> Array:
        return np.bincount(matrix.indices, entry_weights * values, column_count).astype(float)

    mean = sum_by_column(matrix.data)
    is_dense = np.bincount(matrix.indices, None, column_count) == row_count
    zeros = np.where(is_dense, 0, np.maximum(1 - sum_by_column(1), 0))
    variance = sum_by_column((matrix.data - mean[matrix.indices]) ** 2) + zeros * mean * mean
    csc = matrix.tocsc()
    low, high = (reduce(axis=0).toarray().ravel() for reduce in (csc.min, csc.max))
    return Moments(weights.sum(), mean, variance, low, high, zeros)


def _compute_dense_moments(
    rows: Rows, weights: Array | None, backend: Backend, training_dtype: DType
) -> Moments:
    xp = backend.xp
    # float32 is accurate enough for the squares of 8-bit integers, and twice as fast.
    dtype = training_dtype if rows.stored.dtype.itemsize == 1 else np.float64

    def compute_block_moments(block: Array, w: Array = None) -> Moments:
        if w is None:
            w = xp.ones(block.shape[0])
        elif not xp.all(w > 0):
            block, w = block[w > 0], w[w > 0]
        if not block.shape[0]:
            return _EMPTY
        total_weight = xp.sum(w)
        w = xp.astype(w / total_weight, dtype)
        x = xp.astype(block, dtype)
        mean = xp.matmul(w, x)
        x -= mean
        x *= x
        variance = xp.matmul(w, x)
        x[...] = block == 0
        vectors = mean, variance, xp.min(block, axis=0), xp.max(block, axis=0), xp.matmul(w, x)
        return Moments(float(total_weight), *[to_numpy(vector).astype(float) for vector in vectors])

    sources = [rows] + ([] if weights is None else [weights])
    row_count, width = rows.shape[0], rows.width
    workload = WorkloadSize(row_count, _FLOPS_PER_VALUE * width, _BYTES_PER_VALUE * width, 0)
    return backend.sum_rows(compute_block_moments, sources, workload) if row_count else _EMPTY
