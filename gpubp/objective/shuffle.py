"""The order in which an epoch visits the rows.

It depends only on the data's shape, so it is the same in memory, on disk and on any MPI ranks.
"""

import numpy as np

from gpubp.utils.arrays import Array, DType

_WINDOW_VALUES = 1 << 27  # few enough to stay in the page cache while they are used
_STRATUM_COUNT = 1024


def make_epoch_permutation(rng: np.random.Generator, row_count: int, width: int) -> Array:
    """Return a random permutation of the row indices.

    Random access to a disk is slow, so large data is shuffled one window at a time. A window takes
    a random run of consecutive rows from each of many equal strata, so it is a representative
    sample even of a file that is sorted by class.
    """
    if row_count * width <= 2 * _WINDOW_VALUES:
        return rng.permutation(row_count)
    run_length = max(_WINDOW_VALUES // (_STRATUM_COUNT * width), 1)
    window_count = -(-row_count // (_STRATUM_COUNT * run_length))
    dtype: DType = np.int32 if 2 * row_count < 1 << 31 else np.int64
    starts = np.arange(_STRATUM_COUNT * window_count, dtype=dtype) * run_length
    permutation, offset = np.empty(row_count, dtype), 0
    for window_starts in rng.permuted(starts.reshape(_STRATUM_COUNT, -1), axis=1).T:
        window = window_starts[:, None] + np.arange(run_length, dtype=dtype)
        rng.shuffle(window := window[window < row_count])
        permutation[offset : offset + len(window)] = window
        offset += len(window)
    return permutation
