"""Detection of inputs far outside the training range, which usually indicate other units."""

from typing import Any

import numpy as np

from gpubp.backends.host import to_numpy
from gpubp.data.rows import Rows, estimate_sparse_cost
from gpubp.model.scaler import Scaler
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.preprocessing.table import format_names
from gpubp.utils.arrays import Array
from gpubp.utils.logs import log_message

_MARGIN_RANGES = 20  # beyond either bound: more than a long tail, less than a change to percent
_MIN_CHECKED_VALUES = 1 << 14  # however small the network is
_FLOPS_PER_CHECK = 8000  # network FLOPs for each further checked value: about 2% overhead


class RangeChecker:
    """Warns of out-of-range inputs, for a network that spends `row_flops` on each row."""

    def __init__(self, scaler: Scaler, preprocessor: Preprocessor, row_flops: int) -> None:
        self._preprocessor, self._row_flops = preprocessor, row_flops
        self._is_enabled = scaler.training_range is not None
        # Encoding a table or binning its values costs far more than checking all of them.
        self._checks_all_rows = bool(preprocessor.column_encoders) or not scaler.affine
        if scaler.training_range is None:
            return
        low, high = scaler.training_range
        span = high - low
        if scaler.affine:  # a border pixel has a tiny range, but the scale of all pixels
            span = np.maximum(span, 1 / np.where(scaler.scale > 0, scaler.scale, np.inf))
        margin = np.where(span > 0, _MARGIN_RANGES * span, np.inf)  # constant inputs are ignored
        self._low, self._high = low - margin, high + margin

    def check_rows(self, X: Any, reported: set[str]) -> None:
        """Log the columns with an outlier that are not yet in `reported`, and add them to it.

        A large matrix that goes directly into a small network is checked at evenly spaced rows.
        """
        if not self._is_enabled:
            return
        is_small = type(X) is np.ndarray and X.size <= _MIN_CHECKED_VALUES
        is_outlier = self._find_outliers(X) if is_small else self._find_outliers_in_sample(X)
        if np.count_nonzero(is_outlier):
            self._log_columns(np.flatnonzero(is_outlier.any(axis=0)), reported)

    def _find_outliers(self, block: Array) -> Array:
        return (block < self._low) | (block > self._high)

    def _find_outliers_in_sample(self, X: Any) -> Array:
        """Return a mask of shape (1, column_count) of the columns with a sampled outlier."""
        row_count, column_count = X.shape
        flops = row_count * self._row_flops * estimate_sparse_cost(X)
        max_values = max(_MIN_CHECKED_VALUES, int(flops / _FLOPS_PER_CHECK))
        step = 1 if self._checks_all_rows else max(row_count * column_count // max_values, 1)
        block_rows = step * max(2 * _MIN_CHECKED_VALUES // column_count, 1)
        has_outlier = np.zeros((1, column_count), bool)
        for start in range(0, row_count, block_rows):
            is_outlier = self._find_outliers(to_numpy(Rows(X)[start : start + block_rows : step]))
            if np.count_nonzero(is_outlier):
                has_outlier |= is_outlier.any(axis=0)
        return has_outlier

    def _log_columns(self, input_indices: Array, reported: set[str]) -> None:
        names = [self._preprocessor.inputs[i].column for i in input_indices]
        names = [name for name in dict.fromkeys(names) if name not in reported]
        reported.update(names)
        if names:
            log_message(
                f"Values far outside the training range are in column {format_names(names)}. Check "
                "the units: predictions for such rows are unreliable."
            )
