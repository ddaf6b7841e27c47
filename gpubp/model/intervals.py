"""Prediction intervals: split conformal prediction with normalized residuals (Lei et al., 2018).

An additive model predicts the log of a row's residual scale from its inputs and its prediction. The
validation residuals, divided by that scale, are the conformal scores.
"""

from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np

from gpubp.backends.base import split_range
from gpubp.backends.host import to_numpy
from gpubp.data.rows import Rows, as_matrix
from gpubp.utils.arrays import Array, get_namespace
from gpubp.utils.devices import use_device_of

MIN_CALIBRATION_ROWS = 20
_BLOCK_ROWS = 1 << 14


@dataclass(frozen=True, eq=False)
class Calibration:
    """The residual scale model and the conformal scores of a regression.

    Attributes
    ----------
    source, low, high : ndarray of shape (feature_count,)
        Feature j is clip(v[source[j]], low[j], high[j]) - low[j], where v is a row's predictions
        followed by its raw inputs.
    Theta : ndarray of shape (target_count, feature_count + 1)
        From the features to the log of the scale, with the bias in column 0.
    scores : ndarray of shape (score_count, target_count)
        Signed residuals over their scales, in ascending order.
    """

    source: Array
    low: Array
    high: Array
    Theta: Array
    scores: Array

    @property
    def is_finite(self) -> bool:
        """Whether every array is."""
        return all(np.isfinite(array).all() for array in vars(self).values())

    def check_arrays(self, target_count: int, input_count: int) -> None:
        """Raise ValueError unless the arrays are finite and consistent, as a file's may not be."""
        feature_count = len(self.source)
        if not (
            self.source.shape == self.low.shape == self.high.shape == (feature_count,)
            and self.source.dtype.kind == "i"
            and np.all((self.source >= 0) & (self.source < target_count + input_count))
            and self.Theta.shape == (target_count, feature_count + 1)
            and self.scores.shape[1:] == (target_count,)
            and self.is_finite
        ):
            raise ValueError("the tensors of its calibration are inconsistent or not finite")

    def find_score_bounds(self, coverage: float) -> Array:
        """Return the bounds, of shape (2, target_count), of a new score with that probability.

        The range is the shortest one, so it is asymmetric for skewed residuals.
        """
        # n scores divide the line into n + 1 equally probable gaps, of which two are unbounded.
        score_count = len(self.scores)
        gap_count = ceil((score_count + 1) * coverage)
        if gap_count >= score_count:
            raise ValueError(
                f"coverage={coverage:g} is above {(score_count - 1) / (score_count + 1):.3g}, the "
                f"maximum for the model's {score_count:,} calibration scores"
            )
        start = np.argmin(self.scores[gap_count:] - self.scores[:-gap_count], axis=0)
        return np.take_along_axis(self.scores, np.stack([start, start + gap_count]), axis=0)

    def compute_bounds(
        self, score_bounds: Array, minimum: float, X: Any, predictions: Array
    ) -> tuple[Array, Array]:
        """Return the lower and upper bounds for raw inputs X, shaped like `predictions`."""
        xp, matrix = get_namespace(predictions), predictions.reshape(-1, len(self.Theta))
        with use_device_of(predictions):
            bounds = matrix + xp.asarray(score_bounds)[:, None] * self.compute_scales(X, matrix)
            lower, upper = xp.clip(bounds, minimum, None).reshape(2, *predictions.shape)
        return lower, upper

    def compute_scales(self, X: Any, predictions: Array) -> Array:
        """Return the residual scales, with the shape and the device of the 2-D `predictions`."""
        xp, target_count = get_namespace(predictions), predictions.shape[1]
        columns, indices = np.unique([*range(target_count), *self.source], return_inverse=True)
        input_columns, X = columns[target_count:] - target_count, as_matrix("X", X)
        with use_device_of(predictions):
            indices, low, high, Theta = map(
                xp.asarray, (indices[target_count:], self.low, self.high, self.Theta)
            )
            scales = xp.empty_like(predictions)
            for rows in split_range(0, len(predictions), _BLOCK_ROWS):
                inputs = Rows(X[rows][:, input_columns])[:]
                inputs = to_numpy(inputs) if xp is np else xp.asarray(inputs)
                values = xp.concat([predictions[rows], inputs], axis=1)[:, indices]
                features = xp.minimum(xp.maximum(values, low), high) - low
                scales[rows] = xp.exp(features @ Theta[:, 1:].T + Theta[:, 0])
        return scales
