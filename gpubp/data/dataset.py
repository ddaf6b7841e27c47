"""Input rows with their targets and sample weights."""

from dataclasses import dataclass, replace
from math import inf
from typing import Any, Self

import numpy as np

from gpubp.data.rows import Rows, is_sparse
from gpubp.distributed.communicator import Communicator
from gpubp.utils import checks
from gpubp.utils.arrays import Array
from gpubp.utils.memory import is_mapped

_MAX_DENSE_COPY_BYTES = 1 << 28  # of a memory-mapped or sparse matrix


@dataclass(frozen=True)
class Dataset:
    """The rows of one MPI rank. They are neither scaled nor copied to a device."""

    X: Rows
    y: Array  # shape (row_count, columns): class indices, binary labels or regression targets
    weights: Array | None = None  # shape (row_count,); None weights all rows equally

    @classmethod
    def from_matrix(cls, matrix: Any, y: Array, weights: Array | None = None) -> Self:
        """Wrap all rows of a matrix. One that is dense and in memory may be cached as floats."""
        max_bytes = _MAX_DENSE_COPY_BYTES if is_mapped(matrix) or is_sparse(matrix) else inf
        return cls(Rows(matrix, max_cache_bytes=max_bytes), y, weights)

    def select_rows(self, indices: Array | None) -> Dataset:
        """Return the rows at `indices` without copying X, or `self` if `indices` is None."""
        if indices is None:
            return self
        X = replace(self.X, index=indices if self.X.index is None else self.X.index[indices])
        return Dataset(X, self.y[indices], None if self.weights is None else self.weights[indices])

    def subsample(self, max_rows: int, seed: int, communicator: Communicator) -> Dataset:
        """Return the rows that `sample_rows` selects."""
        return self.select_rows(
            sample_rows(len(self.y), self.weights, max_rows, seed, communicator)
        )

    def compute_size(self, communicator: Communicator) -> tuple[int, float]:
        """Return the row count and the total weight over all ranks."""
        local_weight = float(len(self.y) if self.weights is None else self.weights.sum())
        total_weight = sum(communicator.allgather(local_weight))
        checks.check_total_weight(total_weight)
        return communicator.locate_rows(len(self.y))[1], total_weight


def sample_rows(
    row_count: int, weights: Array | None, max_rows: int, seed: int, communicator: Communicator
) -> Array | None:
    """Return the local indices of a random sample of at most `max_rows` rows of nonzero weight.

    The result is None, on every rank, if the sample is the whole dataset. The sample is
    independent of the number of MPI ranks.
    """
    candidates = None
    if weights is not None and not all(communicator.allgather(bool(weights.all()))):
        candidates = np.flatnonzero(weights)
        row_count = len(candidates)
    offset, total_count = communicator.locate_rows(row_count)
    if total_count <= max_rows:
        return candidates
    rng = np.random.default_rng([seed, 3])
    indices = np.sort(rng.choice(total_count, max_rows, replace=False)) - offset
    indices = indices[(indices >= 0) & (indices < row_count)]
    return indices if candidates is None else candidates[indices]
