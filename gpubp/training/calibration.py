"""Fitting the calibration of prediction intervals to validation residuals.

The constants were tuned with the benchmark `intervals`.
"""

from typing import NamedTuple

import numpy as np

from gpubp.backends.host import to_numpy
from gpubp.data.dataset import sample_rows
from gpubp.model.intervals import MIN_CALIBRATION_ROWS, Calibration
from gpubp.model.targets import Targets
from gpubp.training.evaluator import OutOfFoldEvaluator
from gpubp.utils.arrays import Array

_MIN_SAMPLE_ROWS, _MAX_SAMPLE_CELLS = 1000, 1 << 19
_MAX_INPUTS = 1024  # with more, the scale depends only on the predictions
# More scores are replaced by quantiles. The limit is shared by the targets, down to the minimum.
_MAX_SCORES, _MIN_SCORES = 1999, 199
_MAX_COLUMNS = 16  # of the scale model: predictions and inputs
_PREDICTION_BINS, _INPUT_BINS = 8, 4
_RESIDUAL_OFFSET = 0.6  # times the median absolute residual; bounds the log of a small one
_PENALTIES = 3.0, 30.0, 300.0, 1e9  # the last gives a constant scale
_GAINS = np.linspace(1, 1.6, 4)
_FOLD_COUNT = 5
_MAX_VARIANCE_REDUCTION = 0.25  # as a fraction of the mean squared score
_TINY = 1e-300


class _Sample(NamedTuple):
    """Validation rows. The first three arrays have shape (row_count, target_count)."""

    residuals: Array
    predictions: Array
    excess_variances: Array  # of one member's prediction over that of the ensemble
    inputs: Array
    weights: Array
    folds: Array


def _select_columns(values: Array, responses: Array) -> Array:
    """Return the indices of the predictions and of the inputs most correlated with `responses`."""
    centered = values - values.mean(axis=0)
    covariances = np.linalg.norm(responses.T @ centered, axis=0)
    correlations = covariances / (np.linalg.norm(centered, axis=0) + _TINY)
    correlations[: responses.shape[1]] = np.inf
    return np.argsort(-correlations, kind="stable")[:_MAX_COLUMNS]


def _make_bins(values: Array, columns: Array, target_count: int) -> tuple[Array, Array, Array]:
    """Return the column index and the edges of each quantile bin."""
    bins = []
    for column in columns:
        bin_count = _PREDICTION_BINS if column < target_count else _INPUT_BINS
        ordered = np.sort(values[:, column])
        edges = np.unique(ordered[np.linspace(0, len(ordered) - 1, bin_count + 1).astype(int)])
        bins.append((np.full(len(edges) - 1, column), edges[:-1], edges[1:]))
    source, low, high = map(np.concatenate, zip(*bins, strict=True))
    return source, low, high


def _fit_ridge(features: Array, responses: Array, folds: Array) -> tuple[Array, Array]:
    """Return the coefficients and the out-of-fold predictions for the best penalty."""
    masks = [folds == fold for fold in np.unique(folds)]
    blocks = [features[mask] for mask in masks]
    grams = np.array([block.T @ block for block in blocks])
    moments = np.array([b.T @ responses[mask] for b, mask in zip(blocks, masks, strict=True)])
    gram, moment, candidates = grams.sum(axis=0), moments.sum(axis=0), []
    for penalty in _PENALTIES:
        penalized = gram + penalty * np.eye(len(gram))
        solutions = np.linalg.solve(penalized - grams, moment - moments)
        predicted = np.empty_like(responses)
        for mask, block, solution in zip(masks, blocks, solutions, strict=True):
            predicted[mask] = block @ solution
        candidates.append((np.linalg.solve(penalized, moment), predicted))
    return min(candidates, key=lambda candidate: np.sum((candidate[1] - responses) ** 2))


def _fit_sample(sample: _Sample) -> Calibration:
    """Fit the scale model, and score each residual by a copy that did not see the row's fold."""
    row_count, target_count = sample.residuals.shape
    values, errors = np.hstack([sample.predictions, sample.inputs]), np.abs(sample.residuals)
    log_errors = np.log(errors + _RESIDUAL_OFFSET * np.median(errors, axis=0) + _TINY)
    mean_log_error = log_errors.mean(axis=0)
    responses = log_errors - mean_log_error
    source, low, high = _make_bins(values, _select_columns(values, responses), target_count)
    features = (np.clip(values[:, source], low, high) - low) / (high - low)
    feature_means, folds = features.mean(axis=0), sample.folds % _FOLD_COUNT
    if not np.ptp(folds):  # consecutive rows are often related, so they share a fold
        folds = np.arange(row_count) * _FOLD_COUNT // row_count
    coefficients, log_scales = _fit_ridge(features - feature_means, responses, folds)
    # The offset attenuates the coefficients. Restore them by a heavy-tailed likelihood.
    losses = [np.sqrt(errors / np.exp(gain * log_scales)).mean(axis=0) for gain in _GAINS]
    gains = _GAINS[np.argmin(losses, axis=0)]
    coefficients, log_scales = gains * coefficients, gains * log_scales
    bias = mean_log_error - feature_means @ coefficients
    Theta = np.column_stack([bias, coefficients.T / (high - low)])

    scales, weights = np.exp(log_scales + mean_log_error), sample.weights
    scores = sample.residuals / scales
    # An out-of-fold residual is that of one member, whose variance the ensemble averages away.
    excess = weights @ (sample.excess_variances / scales / scales)
    scores *= np.sqrt(1 - np.fmin(excess / (weights @ scores**2), _MAX_VARIANCE_REDUCTION))
    score_count = min(row_count, max(_MAX_SCORES // target_count, _MIN_SCORES))
    levels = np.arange(1, score_count + 1) / (score_count + 1)
    quantiles = np.quantile(scores, levels, axis=0, weights=weights, method="inverted_cdf")
    return Calibration(source, low, high, Theta, quantiles)


def _predict_out_of_fold(
    targets: Targets, logits: Array, fold_masks: Array | None
) -> tuple[Array, Array, Array]:
    """Return each row's prediction, its excess variance and its fold index."""
    ensemble_size, row_count, _ = logits.shape
    if fold_masks is None:
        predictions = targets.compute_outputs(np, logits.mean(axis=0))
        return predictions, np.zeros_like(predictions), np.zeros(row_count, int)
    outputs, folds = targets.compute_outputs(np, logits), fold_masks.argmax(axis=0)
    predictions = outputs[folds, np.arange(row_count)]
    # The members that trained on a row agree more than on a new one, so this is a lower bound.
    is_trained = ~fold_masks[..., None]
    counts = np.maximum(is_trained.sum(axis=0), 1)
    deviations = (outputs - np.sum(outputs * is_trained, axis=0) / counts) * is_trained
    variances = np.sum(deviations**2, axis=0) / np.maximum(counts - 1, 1)
    return predictions, variances * (1 - 1 / ensemble_size), folds


@np.errstate(all="ignore")  # a result that is not finite is discarded
def fit_calibration(
    evaluator: OutOfFoldEvaluator, params: Array, use_inputs: bool
) -> Calibration | None:
    """Return the same calibration on every MPI rank, or None with too few validation rows.

    Without `use_inputs`, the residual scale depends only on the predictions.
    """
    dataset, fold_masks = evaluator.dataset, evaluator.fold_masks
    targets, communicator = evaluator.targets, evaluator.communicator
    logits = evaluator.objective.logits(params)
    weights = np.ones(len(dataset.y)) if dataset.weights is None else dataset.weights
    if fold_masks is not None:
        weights = weights * fold_masks.any(axis=0)
    input_count = dataset.X.width if use_inputs and dataset.X.width <= _MAX_INPUTS else 0
    row_cells = max(input_count, _MAX_COLUMNS * _INPUT_BINS) + targets.width
    max_rows = max(_MAX_SAMPLE_CELLS // row_cells, _MIN_SAMPLE_ROWS)
    rows = sample_rows(len(weights), weights, max_rows, 0, communicator)
    rows = np.arange(len(weights)) if rows is None else rows
    predictions, variances, folds = _predict_out_of_fold(
        targets, logits[:, rows], None if fold_masks is None else fold_masks[:, rows]
    )
    inputs = to_numpy(dataset.X[rows]) if input_count else np.empty((len(rows), 0))
    local = dataset.y[rows] - predictions, predictions, variances, inputs, weights[rows], folds
    sample = _Sample(*map(np.concatenate, zip(*communicator.allgather(local), strict=True)))
    if len(sample.weights) < MIN_CALIBRATION_ROWS or not np.isfinite(sample.residuals).all():
        return None
    calibration = communicator.run_on_root(lambda: _fit_sample(sample))
    return calibration if calibration.is_finite else None
