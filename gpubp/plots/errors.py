"""The residual plot and the permutation importance plot."""

from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np

from gpubp.model.evaluation import Evaluation
from gpubp.plots.figure import get_or_create_axes, truncate_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_POINTS = 20_000
_LARGEST_ERROR_COUNT = 20  # always drawn, even when the rows are subsampled
_MAX_OPAQUE_POINTS = 2000  # more are drawn with a lower alpha
_MAX_LEGEND_ENTRIES = 10  # colours in Matplotlib's cycle
_MAX_BARS = 25
_BAR_INCHES = 0.25


def residuals(evaluation: Evaluation, ax: Axes | None = None) -> Axes:
    """Plot the residuals of a `gpubp.evaluate` result against the predictions.

    Several targets are each standardized. Raises ValueError unless the task is a regression.
    """
    metrics = evaluation.figures
    if metrics["task"] != "regression":
        raise ValueError("only a regression has residuals; plot the confusion matrix")
    ax, row_count, per_target = get_or_create_axes(ax), metrics["rows"], metrics["per_target"]
    actual = evaluation.actual.reshape(row_count, -1).astype(float)
    predicted, suffix = evaluation.predicted.reshape(row_count, -1), ""
    if len(per_target) > 1:
        mean, std, suffix = actual.mean(axis=0), actual.std(axis=0), ", standardised"
        actual, predicted = ((v - mean) / np.where(std > 0, std, 1) for v in (actual, predicted))
    errors, step = actual - predicted, ceil(actual.size / _MAX_POINTS)
    style: dict[str, Any] = {
        "s": 10,
        "alpha": 0.6 if actual.size < _MAX_OPAQUE_POINTS else 0.25,
        "lw": 0,
    }
    collections = []
    for x, error in zip(predicted.T, errors.T, strict=True):
        largest = np.argsort(np.abs(error))[-_LARGEST_ERROR_COUNT:]
        indices = np.union1d(np.arange(0, row_count, step), largest)
        collections.append(ax.scatter(x[indices], error[indices], rasterized=True, **style))
    if 1 < len(per_target) <= _MAX_LEGEND_ENTRIES:
        legend = ax.legend(
            collections, [truncate_label(entry["target"]) for entry in per_target], markerscale=2
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    ax.axhline(0, color="black", linewidth=0.8)
    ax.set(xlabel=f"predicted{suffix}", ylabel=f"actual - predicted{suffix}")
    ax.set_title(f"R² {metrics['r2']:.4f}, RMSE {metrics['rmse']:.4g} on {row_count:,} rows")
    return ax


def importance(rises: dict[Any, float], ax: Axes | None = None) -> Axes:
    """Plot `rises`, the result of `gpubp.importance`, as up to 25 bars with the largest on top."""
    columns = sorted(rises, key=rises.__getitem__, reverse=True)[:_MAX_BARS]
    ax = get_or_create_axes(ax, (6.4, 1.2 + _BAR_INCHES * len(columns)))
    ax.barh(range(len(columns)), [rises[column] for column in columns])
    ax.set_yticks(range(len(columns)), map(truncate_label, columns), parse_math=False)
    ax.set_ylim(len(columns) - 0.5, -0.5)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_xlabel("rise in loss when the column is shuffled")
    if len(columns) < len(rises):
        ax.set_title(f"the first {len(columns)} of {len(rises):,} columns")
    return ax
