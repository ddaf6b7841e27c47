"""Per-feature penalty factors (adaptive ridge): inputs with small weights are penalized more.

This is soft feature selection. It suppresses irrelevant columns, and lets a few bins of the
piecewise-linear encoding be steep. The exponents were tuned with the benchmark `accuracy`.
"""

from dataclasses import replace

import numpy as np

from gpubp.model.model import Model
from gpubp.network import layout
from gpubp.utils.arrays import Array

# The penalty is divided by (norm / mean norm + offset) ** exponent, for the column and the input.
_COLUMN_EXPONENT, _INPUT_EXPONENT = 1.5, 0.8
_COLUMN_OFFSET, _INPUT_OFFSET = 0.05, 0.1  # bound the penalty, so a suppressed input can recover
_EPSILON = 1e-30


def _get_input_weights(params: Array, model: Model) -> Array:
    """Return a view of shape (ensemble_size, input_count, unit_count)."""
    return layout.get_weights(model.architecture.split_by_member(np, params)[0])


def compute_penalty_factors(model: Model) -> Array | None:
    """Return the multipliers of lam, shape (ensemble_size, input_count); None if standardized.

    Each ensemble member has its own factors, since shared ones would leak its validation fold.
    """
    if model.scaler.source is None:
        return None
    column_starts = [span.start for span in model.encoding.input_slices.values()]
    source_columns = np.searchsorted(column_starts, model.scaler.source, side="right")
    _, first_inputs, columns, input_counts = np.unique(source_columns, True, True, True)
    weights = _get_input_weights(model.params, model)
    squares = np.square(weights, dtype=float).sum(axis=-1) + _EPSILON
    column_squares = np.add.reduceat(squares, first_inputs, axis=1)
    norms = np.sqrt(column_squares / np.sqrt(input_counts))  # discounts columns with many inputs
    column_ratios = norms / norms.mean(axis=1, keepdims=True) + _COLUMN_OFFSET
    input_ratios = np.sqrt(squares / (column_squares / input_counts)[:, columns]) + _INPUT_OFFSET
    return 1 / (column_ratios[:, columns] ** _COLUMN_EXPONENT * input_ratios**_INPUT_EXPONENT)


def fold_penalty_factors(model: Model) -> Model:
    """Move the factors into the input scaler, so a uniform lam has their effect.

    The predictions are unchanged.
    """
    factors = compute_penalty_factors(model)
    if factors is None:
        return model
    gains = np.sqrt(np.mean(1 / factors, axis=0))
    params = model.params.copy()
    _get_input_weights(params, model)[...] /= gains[:, None]
    scaler = replace(model.scaler, scale=model.scaler.scale * gains)
    return replace(model, params=params, scaler=scaler)
