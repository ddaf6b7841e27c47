"""Exclusion of an isolated regression target, such as the missing-value code 99999."""

import numpy as np

from gpubp.distributed.communicator import Communicator
from gpubp.utils.arrays import Array
from gpubp.utils.logs import log_message

_MAX_TARGETS = 32  # more are a signal or an image, and are not checked
_TAIL_ROWS = 50  # the largest deviations, from which the tail index is estimated
_MIN_TAIL_ROWS = 10
_MAX_OUTLIER_FRACTION = 0.05  # of the rows
_MAX_MEDIAN_ROWS = 10_000  # evenly spaced
_MIN_DEVIATION_RATIO = 20  # of an outlier to the next largest
# In a Pareto tail, the largest log gap is exponential, with the Hill estimate as its mean. It
# exceeds this multiple of the estimate in about 1 of 10,000 samples.
_MIN_RELATIVE_GAP = 10


def _find_outliers(column: Array, communicator: Communicator) -> Array | None:
    """Return a mask of the rows with the largest deviation, unless the tail explains it."""
    sample = column[:: len(column) // _MAX_MEDIAN_ROWS + 1]
    deviations = np.abs(column - np.median(np.concatenate(communicator.allgather(sample))))
    is_largest = deviations == max(communicator.allgather(deviations.max(initial=0)))
    others = deviations[~is_largest & (deviations > 0)]
    if len(others) > _TAIL_ROWS:
        others = np.partition(others, -_TAIL_ROWS)[-_TAIL_ROWS:]
    local = others, deviations.max(initial=0), is_largest.sum(), len(column)
    tails, maxima, outlier_counts, row_counts = zip(*communicator.allgather(local), strict=True)
    tail = np.log(np.sort(np.concatenate(tails))[-_TAIL_ROWS:])
    max_count = max(_MAX_OUTLIER_FRACTION * sum(row_counts), 1)
    if len(tail) < _MIN_TAIL_ROWS or sum(outlier_counts) > max_count:
        return None
    tail = tail[-max(min(sum(row_counts) // 4, len(tail)), _MIN_TAIL_ROWS) :]
    hill_estimate = np.mean(tail[1:] - tail[0])
    min_gap = max(np.log(_MIN_DEVIATION_RATIO), _MIN_RELATIVE_GAP * hill_estimate)
    return is_largest if np.log(max(maxima)) - tail[-1] > min_gap else None


def exclude_outliers(
    y: Array, weights: Array | None, communicator: Communicator
) -> tuple[Array, Array | None]:
    """Return y, of shape (row_count, target_count), and weights that are 0 for its outliers."""
    for index in range(y.shape[1] if y.shape[1] <= _MAX_TARGETS else 0):
        mask = _find_outliers(y[:, index].astype(float, copy=False), communicator)
        if mask is None:
            continue
        values = np.concatenate(communicator.allgather(y[mask, index]))
        log_message(
            f"Excluded the target {values[0]:g} in {len(values):,} of the rows: it is far beyond "
            "all others, like a missing-value code. To train on it, set the loss to squared."
        )
        y = y.copy()
        y[mask, index] = y[~mask, index][:1].sum()  # a weight of 0 does not cancel an overflow
        weights = np.where(mask, 0.0, 1.0 if weights is None else weights)
    return y, weights
