"""The precision-recall curve and the calibration curve of a model with two classes."""

from typing import TYPE_CHECKING

import numpy as np

from gpubp.model.evaluation import Evaluation
from gpubp.model.thresholds import ThresholdCurve
from gpubp.plots.figure import get_or_create_axes, truncate_label
from gpubp.utils.arrays import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CALIBRATION_BINS = 10  # of equal row counts, so that a rare class fills them too


def _get_positive_class(evaluation: Evaluation) -> tuple[Array, Array, str]:
    """Return each row's probability of the positive class, whether it has that class, its name."""
    metrics = evaluation.figures
    if evaluation.probabilities is None or evaluation.is_positive is None:
        raise ValueError(f"this curve requires two classes, but the task is {metrics['task']}")
    return evaluation.probabilities, evaluation.is_positive, truncate_label(metrics["positive"])


def precision_recall(evaluation: Evaluation, ax: Axes | None = None) -> Axes:
    """Plot the positive class's precision against its recall, and mark the reported thresholds.

    Raises ValueError unless the model has two classes, and the rows have both.
    """
    probabilities, is_positive, label = _get_positive_class(evaluation)
    curve = ThresholdCurve.from_scores(probabilities, is_positive, evaluation.weights)
    if not curve.has_both_classes:
        raise ValueError("a precision-recall curve requires rows of both classes, but y has one")
    ax, metrics = get_or_create_axes(ax), evaluation.figures
    ax.step(np.append(0, curve.recall), np.append(curve.precision[0], curve.precision))
    prior = metrics["baseline"]["average_precision"]
    ax.axhline(prior, color="gray", linestyle=":", label="constant guess")
    for point in metrics["thresholds"].values():
        name = f"threshold {point['threshold']}"
        ax.plot(point["recall"], point["precision"], "o", label=name, clip_on=False)
    ax.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    title = f"class {label}: average precision {metrics['average_precision']:.4g}"
    ax.set_title(title, parse_math=False)
    ax.legend()
    return ax


def calibration(evaluation: Evaluation, ax: Axes | None = None) -> Axes:
    """Plot the positive class's frequency against its mean probability, in ten quantile bins.

    Raises ValueError unless the model has two classes.
    """
    probabilities, is_positive, label = _get_positive_class(evaluation)
    weights = np.ones(len(probabilities)) if evaluation.weights is None else evaluation.weights
    edges = np.quantile(probabilities, np.linspace(0, 1, _CALIBRATION_BINS + 1)[1:-1])
    bins = np.searchsorted(edges, probabilities)
    totals = np.bincount(bins, weights)
    predicted, observed = (
        np.bincount(bins, weights * values)[totals > 0] / totals[totals > 0]
        for values in (probabilities, is_positive)
    )
    ax, limit = get_or_create_axes(ax), max(predicted.max(), observed.max())
    ax.plot(predicted, observed, marker="o", label="model")
    ax.plot([0, limit], [0, limit], color="gray", linestyle=":", label="perfect calibration")
    ax.set(xlabel="mean predicted probability", ylabel="observed frequency")
    ax.set_title(f"class {label}", parse_math=False)
    ax.legend()
    return ax
