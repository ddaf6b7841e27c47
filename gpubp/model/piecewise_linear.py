"""Piecewise-linear encoding of numeric columns over quantile bins: the scaler for tables.

Each bin is one network input, so a single weight changes the slope in one interval, as a tree's
split does. The scales below set the relative penalty on each kind of input. They were tuned with
benchmarks/accuracy.py.
"""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np

from gpubp.model.moments import Moments
from gpubp.model.scaler import Scaler
from gpubp.utils.arrays import Array

_INDICATOR_SCALE, _CATEGORY_SCALE = 2.0, 0.9  # the distance from 0 to 1, whatever the frequency
_BINS_SCALE = 2.3  # the Euclidean distance between the encodings of a column's minimum and maximum
_WINSORIZED_FRACTION = 0.01  # at each tail, for the mean and standard deviation
_MAX_EXTRAPOLATION = 0.03  # of the outer bins beyond the training range, as a fraction of it
_CLIP_DEVIATIONS = 4  # standard deviations from the mean, at which a value is clipped


class _InputBlock(NamedTuple):
    """The `Scaler` arrays for some inputs that derive from one column."""

    low: Array
    high: Array
    shift: Array
    scale: Array


class _Distribution(NamedTuple):
    values: Array  # distinct, ascending
    weights: Array


def _compute_distribution(column: Array, weights: Array | None) -> _Distribution:
    if weights is None:
        return _Distribution(*np.unique(column, return_counts=True))
    values, inverse = np.unique(column, return_inverse=True)
    return _Distribution(values, np.bincount(inverse, weights))


def _fit_clipped_value(distribution: _Distribution, extrapolate: bool) -> _InputBlock:
    """Fit the input that is the value itself, standardized by winsorized statistics."""
    values, weights = distribution
    cumulative = np.cumsum(weights)
    tail_weight = _WINSORIZED_FRACTION * cumulative[-1]
    first, last = np.searchsorted(cumulative, [tail_weight, cumulative[-1] - tail_weight])
    first, last = max(first, 1), min(last, len(values) - 2)  # an extreme may be a sentinel value
    winsorized = values.clip(values[first], values[last]) if first < last else values
    mean = np.average(winsorized, weights=weights)
    std = sqrt(np.average((winsorized - mean) ** 2, weights=weights))
    low, high = mean - _CLIP_DEVIATIONS * std, mean + _CLIP_DEVIATIONS * std
    if not extrapolate:
        low, high = max(low, values[0]), min(high, values[-1])
    return _InputBlock(*np.array([[low], [high], [mean], [1 / std]]))


def _fit_bins(distribution: _Distribution, max_bins: int, extrapolate: bool) -> _InputBlock:
    """Fit bins of about equal weight. A frequent value counts for at most one bin's weight."""
    values, weights = distribution
    total = weights.sum()
    capped = np.minimum(weights, total / max_bins)
    midpoints = np.cumsum(capped) - capped / 2
    bin_count = min(max(round(max_bins * capped.sum() / total), 2), max_bins)
    quantiles = np.linspace(midpoints[0], midpoints[-1], bin_count + 1)
    edges = np.unique(np.searchsorted(midpoints, quantiles).clip(max=len(values) - 1))
    low, high = values[edges[:-1]], values[edges[1:]]
    below = (np.cumsum(weights)[edges] - weights[edges]) / total  # the fraction below each edge
    mean = high - (high - low) * (below[:-1] + weights[edges[:-1]] / total + below[1:]) / 2
    scale = _BINS_SCALE / sqrt(len(low)) / (high - low)
    if extrapolate:  # new rows fall slightly outside the training range
        margins = np.minimum((high - low)[[0, -1]], _MAX_EXTRAPOLATION * (high[-1] - low[0]))
        low[0] -= margins[0]
        high[-1] += margins[1]
    return _InputBlock(low, high, mean, scale)


def find_numeric_columns(moments: Moments) -> Array:
    """Return a mask of the columns that are neither constant nor 0/1 indicators."""
    return moments.is_varying & ~moments.is_indicator


def fit_piecewise_linear(
    moments: Moments, sample: Array, weights: Array | None, roles: Sequence[str], max_bins: int
) -> Scaler:
    """Fit a piecewise-linear encoding. Constant columns produce no inputs.

    Parameters
    ----------
    moments : Moments
        The statistics of all training rows.
    sample : ndarray of shape (sample_size, numeric_column_count)
        Sampled rows of the columns that `find_numeric_columns` selects.
    weights : ndarray of shape (sample_size,) or None
    roles : sequence of str
        Each column's role, from `Preprocessor.inputs`.
    max_bins : int
        The limit for each column, which `train` calls `knots`.
    """
    samples = dict(zip(np.flatnonzero(find_numeric_columns(moments)), sample.T, strict=True))
    sources, blocks = [], []
    for j in np.flatnonzero(moments.is_varying).tolist():
        column = _compute_distribution(samples[j].astype(float), weights) if j in samples else None
        if column and len(column.values) > 2:
            extrapolate = roles[j] == "number"
            new_blocks = [
                _fit_clipped_value(column, extrapolate),
                _fit_bins(column, max_bins, extrapolate),
            ]
        else:
            low, high = moments.low[j : j + 1], moments.high[j : j + 1]
            distance = _CATEGORY_SCALE if roles[j] == "category" else _INDICATOR_SCALE
            new_blocks = [_InputBlock(low, high, moments.mean[j : j + 1], distance / (high - low))]
        blocks += new_blocks
        sources += [j] * sum(len(block.low) for block in new_blocks)
    low, high, shift, scale = map(np.concatenate, zip(*blocks, strict=True))
    if moments.is_float32:  # so that float32 rows are transformed as exactly as float64 rows
        low, high, shift = np.array([low, high, shift], np.float32).astype(float)
    return Scaler(shift, scale, moments.bounds, np.array(sources, np.int64), low, high)
