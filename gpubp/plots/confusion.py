"""The confusion matrix plot."""

from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np

from gpubp.model.evaluation import Evaluation
from gpubp.plots.figure import get_or_create_axes, truncate_label
from gpubp.utils.arrays import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_ANNOTATED_CLASSES = 15
_MAX_TICK_LABELS = 40
_MAX_CELLS_PER_AXIS = 200  # so that rasterization drops no cell
_MAX_DIGITS_PER_ROW = 32  # at the default font size
_MAX_HORIZONTAL_CHARACTERS = 36  # of all x tick labels; more are rotated
_WHITE_TEXT_THRESHOLD = 0.4  # the fraction above which a cell is dark
_RECALL_BINS = 20


def _label_axis(axis: Any, labels: list[Any], title: str, **style: Any) -> None:
    if len(labels) <= _MAX_TICK_LABELS:
        size = "medium" if len(labels) <= _MAX_ANNOTATED_CLASSES else "x-small"
        axis.set_ticks(
            range(len(labels)), map(truncate_label, labels), parse_math=False, size=size, **style
        )
        axis.set_label_text(title)
    else:
        axis.set_label_text(f"{title}, by index among {len(labels):,}")


def _draw_heatmap(ax: Axes, counts: Array, fractions: Array, legend: str, **style: Any) -> None:
    """Draw `fractions` on a square-root color scale, annotated with `counts` if they fit."""
    from matplotlib.colors import PowerNorm

    image = ax.imshow(fractions, cmap="Blues", norm=PowerNorm(0.5, 0, 1), **style)
    ax.figure.colorbar(image, ax=ax, label=legend, ticks=[0, 0.01, 0.1, 0.25, 0.5, 1], format="%g")
    if len(counts) <= _MAX_ANNOTATED_CLASSES:
        size = (
            "medium"
            if counts.shape[1] * len(str(counts.max())) <= _MAX_DIGITS_PER_ROW
            else "xx-small"
        )
        for (i, j), count in np.ndenumerate(counts):
            color = "white" if fractions[i, j] > _WHITE_TEXT_THRESHOLD else "black"
            ax.text(j, i, str(count or ""), ha="center", va="center", color=color, size=size)


def _draw_multilabel_counts(evaluation: Evaluation, ax: Axes) -> None:
    """Draw each label's binary confusion matrix as one row."""
    per_class, row_count = evaluation.figures["per_class"], evaluation.figures["rows"]
    support = np.array([entry["support"] for entry in per_class])
    true_positives = np.rint(support * [entry["recall"] for entry in per_class]).astype(int)
    false_positives = np.count_nonzero(evaluation.predicted, axis=0) - true_positives
    negatives = row_count - support
    counts = np.column_stack(
        [true_positives, support - true_positives, false_positives, negatives - false_positives]
    )
    totals = np.column_stack([support, support, negatives, negatives])
    legend = "fraction of the rows with, or without, the label"
    _draw_heatmap(ax, counts, counts / np.maximum(totals, 1), legend, aspect="auto")
    outcomes = ["true\npositive", "false\nnegative", "false\npositive", "true\nnegative"]
    ax.set_xticks(range(4), outcomes)
    _label_axis(ax.yaxis, [entry["label"] for entry in per_class], "label")


def _draw_class_counts(metrics: dict[str, Any], ax: Axes) -> None:
    labels = [entry["label"] for entry in metrics["per_class"]]
    counts, class_count = np.array(metrics["confusion"]), len(labels)
    group_size = ceil(class_count / _MAX_CELLS_PER_AXIS)
    group_starts = np.arange(0, class_count, group_size)
    merged = np.add.reduceat(np.add.reduceat(counts, group_starts), group_starts, axis=1)
    fractions = merged / np.maximum(merged.sum(axis=1, keepdims=True), 1)
    legend = "fraction of the true class"
    if group_size > 1:
        legend += f", classes in groups of {group_size}"
    edge = len(group_starts) * group_size - 0.5
    extent = -0.5, edge, edge, -0.5
    _draw_heatmap(ax, counts, fractions, legend, extent=extent, interpolation="nearest")
    label_length = max(len(truncate_label(label)) for label in labels)
    is_rotated = class_count * label_length > _MAX_HORIZONTAL_CHARACTERS
    _label_axis(ax.xaxis, labels, "predicted class", rotation=90 * is_rotated)
    _label_axis(ax.yaxis, labels, "true class")


def confusion_matrix(evaluation: Evaluation, ax: Axes | None = None) -> Axes:
    """Plot the true against the predicted classes of a `gpubp.evaluate` result.

    A multilabel gets four counts for each label. With too many classes for a matrix, the plot is a
    histogram of their recall. Raises ValueError for a regression.
    """
    metrics = evaluation.figures
    if metrics["task"] == "regression":
        raise ValueError("a regression has no confusion matrix; plot its residuals")
    ax, suffix = get_or_create_axes(ax, (6.6, 5.4)), ""
    if metrics["task"] == "multilabel":
        _draw_multilabel_counts(evaluation, ax)
        suffix = ", all labels right"
    elif "confusion" in metrics:
        _draw_class_counts(metrics, ax)
    else:
        recalls = [entry["recall"] for entry in metrics["per_class"] if entry["support"]]
        ax.hist(recalls, _RECALL_BINS, range=(0, 1))
        ax.set(xlabel="recall", ylabel="classes")
    ax.set_title(f"accuracy {metrics['accuracy']:.2%} on {metrics['rows']:,} rows{suffix}")
    return ax
