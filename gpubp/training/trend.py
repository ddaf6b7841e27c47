"""Extrapolation of linear trends beyond the training range, for a trained regression.

Each trend bypasses the trained units through two added units for each output. With the
piecewise-linear encoding those read added inputs, which are 0 inside the training range.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpubp.backends import get_backend
from gpubp.backends.host import to_numpy
from gpubp.model.ensemble import Thetas, merge_members
from gpubp.model.model import Model
from gpubp.model.scaler import Scaler
from gpubp.training.dataset import SplitDataset
from gpubp.training.input_scaling import get_input_roles
from gpubp.utils.arrays import Array

_SAMPLE_ROWS, _MIN_ROWS = 1000, 20
_MIN_DISTINCT_VALUES = 6
_MIN_T_STATISTIC = 10  # of the slope over the whole range
_MAX_SLOPE_DEVIATION = 0.15  # of the slope in a third of the range, relative to the overall one
_MAX_STANDARD_ERRORS = 2.5  # the deviation that noise explains, in addition
_MAX_TOTAL_DEVIATION = 0.5  # relative, however large the noise is
_MAX_ERROR_RATIO = 2  # by which replacing a tanh network's column with a line may raise its error
_NEGLIGIBLE_VARIANCE = 1e-6  # of the residuals, for standardized targets
_TAIL_RANGES = 20  # training ranges; prediction warns about a value that is farther out
_TANH_GAIN = 1e-3  # keeps tanh linear for hundreds of standard deviations


class _Sample(NamedTuple):
    X: Array
    Y: Array  # standardized
    weights: Array


class _Trend(NamedTuple):
    column: int
    low: float  # the training range, without sentinel values
    high: float
    slopes: Array  # shape (output_count,); 0 for an output without a trend


def extend_trends(model: Model, dataset: SplitDataset) -> Model:
    """Return a model that continues each linear trend. Without a trend it is `model` itself."""
    is_smooth = model.activation == "tanh"
    has_bounded_inputs = is_smooth or not model.scaler.affine
    if model.loss != "squared" or not has_bounded_inputs or dataset.row_count < _MIN_ROWS:
        return model
    sample = _gather_sample(model, dataset)
    trends = dataset.communicator.broadcast(_find_trends(model, dataset, sample))
    if not trends:
        return model
    return _replace_columns(model, trends) if is_smooth else _add_tails(model, trends)


def restore_trends(model: Model, initial: Model, dataset: SplitDataset) -> Model:
    """Undo the weight decay of the trends of `initial`, a warm start, if no row reaches them."""
    scaler = model.scaler
    if scaler.affine or model.loss != "squared" or len(model.architecture.layers) != 3:
        return model
    bounds = dataset.get_input_moments(model.params.dtype).bounds
    is_active = np.r_[True, scaler.make_converter(get_backend("cpu"), float)(bounds).any(axis=0)]
    restored = replace(model, params=model.params.copy())
    (Theta1, Theta2), (initial1, initial2) = restored.stacked_thetas, initial.stacked_thetas
    is_unused = ~(initial1[..., is_active].any(axis=-1) | Theta1[..., is_active].any(axis=-1))
    np.copyto(Theta1, initial1, where=is_unused[..., None])
    np.copyto(Theta2[..., 1:], initial2[..., 1:], where=is_unused[:, None])
    return restored


def _gather_sample(model: Model, dataset: SplitDataset) -> _Sample:
    sample = dataset.training.subsample(_SAMPLE_ROWS, 0, dataset.communicator)
    weights = np.ones(len(sample.y)) if sample.weights is None else sample.weights
    X, y, weights = (
        np.concatenate(dataset.communicator.allgather(array)).astype(float)
        for array in (to_numpy(sample.X[:]), sample.y, weights)
    )
    scaler = model.targets.scaler
    assert scaler is not None
    return _Sample(X, (y - scaler.shift) * scaler.scale, weights)


def _find_trends(model: Model, dataset: SplitDataset, sample: _Sample) -> list[_Trend]:
    """Fit a line to each column's partial residuals: the targets less all other columns' effect."""
    scaler, backend = model.scaler, get_backend("cpu")
    inputs = scaler.make_converter(backend, model.params.dtype)(sample.X)
    first, *others = (
        Theta.T.astype(inputs.dtype) for Theta in merge_members(model.get_member_thetas())
    )
    z = inputs @ first[1:] + first[0]
    activate = np.tanh if model.activation == "tanh" else partial(np.maximum, 0)

    def compute_residuals(z: Array) -> Array:
        for ThetaT in others:
            z = activate(z) @ ThetaT[1:] + ThetaT[0]
        return sample.Y - z

    assert scaler.training_range is not None
    sources = np.arange(scaler.width) if scaler.source is None else scaler.source
    max_variance = _MAX_ERROR_RATIO**2 * np.average(compute_residuals(z) ** 2, 0, sample.weights)
    trends = []
    for column in np.flatnonzero(np.isin(get_input_roles(dataset), ("number", "time"))).tolist():
        x, is_source = sample.X[:, column], sources == column
        values = np.unique(x)
        if len(values) < _MIN_DISTINCT_VALUES:
            continue
        low, high = _find_inlier_range(values, scaler.training_range[:, column])
        rows = (x >= low) & (x <= high)
        # The inputs are centered, so omitting them holds the column at its mean.
        residuals = compute_residuals(z - inputs[:, is_source] @ first[1:][is_source])
        points = _Sample(x[rows], residuals[rows], sample.weights[rows])
        slopes, variances = _fit_trend(points)
        if model.activation == "tanh":
            slopes *= variances < np.maximum(max_variance, _NEGLIGIBLE_VARIANCE)
        if slopes.all() if model.activation == "tanh" else slopes.any():
            trends.append(_Trend(column, low, high, slopes))
    return trends


def _find_inlier_range(values: Array, bounds: Array) -> tuple[float, float]:
    """Return the range of the distinct `values` and `bounds`, without those beyond any tail."""
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    values = np.concatenate([values, bounds])
    values = values[np.abs(values - median) < 4 * _TAIL_RANGES * (high - low)]
    return values.min(), values.max()


def _fit_line(points: _Sample) -> tuple[Array, Array, Array]:
    """Return each output's weighted least-squares slope, its standard error and the variance."""
    weights = points.weights / points.weights.sum()
    x, Y = points.X - weights @ points.X, points.Y - weights @ points.Y
    coefficients = weights * x / (weights @ x**2)
    slopes = coefficients @ Y
    squares = (Y - x[:, None] * slopes) ** 2
    return slopes, np.sqrt(coefficients**2 @ squares), weights @ squares


def _fit_trend(points: _Sample) -> tuple[Array, Array]:
    """Return the slopes that are significant and hold in each third of the range, else 0.

    The second result is the residual variance around each line.
    """
    slopes, errors, variances = _fit_line(points)
    is_linear = np.abs(slopes) > _MIN_T_STATISTIC * errors
    for values in np.array_split(np.unique(points.X), 3):
        if len(values) < 2:
            return 0 * slopes, variances
        rows = (values[0] <= points.X) & (values[-1] >= points.X)
        local_slopes, errors, _ = _fit_line(_Sample(*(array[rows] for array in points)))
        tolerance = _MAX_SLOPE_DEVIATION * np.abs(slopes) + _MAX_STANDARD_ERRORS * errors
        is_linear &= np.abs(local_slopes - slopes) < np.minimum(
            tolerance, np.abs(slopes) * _MAX_TOTAL_DEVIATION
        )
    return slopes * is_linear, variances


def _add_tails(model: Model, trends: list[_Trend]) -> Model:
    """Add inputs that follow each trend for `_TAIL_RANGES` ranges and then return to 0.

    A value farther out is probably a sentinel, so its prediction is that of the range's bound.
    """
    scaler = model.scaler
    assert scaler.source is not None and scaler.low is not None and scaler.high is not None
    lows, highs, tails, weights = scaler.low.copy(), scaler.high.copy(), [], []
    for column, low, high, slopes in trends:
        is_source, span = scaler.source == column, high - low
        for edges in (lows, highs):  # the trained inputs become constant where the tails start
            edges[is_source] = edges[is_source].clip(low, high)
        for bound, length in ((low, -_TAIL_RANGES * span), (high, _TAIL_RANGES * span)):
            for start, sign in ((bound, 1), (bound + length, -1)):
                tails.append((start, 1 / span, column, *sorted([start, start + length])))
                weights.append(sign * slopes * span)
    arrays = scaler.shift, scaler.scale, scaler.source, lows, highs
    shift, scale, *clipping = (
        np.concatenate(pair) for pair in zip(arrays, zip(*tails, strict=True), strict=True)
    )
    members = model.get_member_thetas()
    for thetas in members:
        thetas[0] = np.pad(thetas[0], ((0, 0), (0, len(tails))))
    bypass = np.pad(np.transpose(weights), ((0, 0), (scaler.width, 0)))
    scaler = Scaler(shift, scale, scaler.training_range, *clipping)
    return _add_bypass(replace(model, scaler=scaler), members, bypass)


def _replace_columns(model: Model, trends: list[_Trend]) -> Model:
    """Disconnect each trend's column from the tanh units, which saturate, and use its line."""
    members, bypass = model.get_member_thetas(), np.zeros((model.targets.width, model.scaler.width))
    for trend in trends:
        bypass[:, trend.column] = trend.slopes / model.scaler.scale[trend.column]
        for thetas in members:
            thetas[0][:, 1 + trend.column] = 0
    return _add_bypass(model, members, bypass)


def _add_bypass(model: Model, members: list[Thetas], bypass: Array) -> Model:
    """Add t = `bypass` @ inputs to each member's logits, as relu(t) - relu(-t) or tanh's analog."""
    gain, readout = (_TANH_GAIN, 0.5 / _TANH_GAIN) if model.activation == "tanh" else (1.0, 1.0)
    identity, unit_count = np.eye(len(bypass)), 2 * len(bypass)
    extended = []
    for first, *middle, last in members:
        units = np.pad(gain * np.vstack([bypass, -bypass]), ((0, 0), (1, 0)))
        thetas = [np.vstack([first, units])]
        for Theta in middle:
            thetas.append(np.pad(Theta, (0, unit_count)))
            thetas[-1][-unit_count:, -unit_count:] = np.eye(unit_count)
        thetas.append(np.hstack([last, readout * identity, -readout * identity]))
        extended.append(thetas)
    return model.replace_members(extended)
