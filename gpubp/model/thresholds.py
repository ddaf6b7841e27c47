"""Ranking metrics and decision thresholds for two classes.

In each function, `is_positive` and the optional `weights` have shape (row_count,).
"""

from itertools import count
from typing import NamedTuple, Self

import numpy as np

from gpubp.utils.arrays import Array

DEFAULT_THRESHOLD = 0.5
_MIN_THRESHOLD_DIGITS = 2


class ThresholdCurve(NamedTuple):
    """The weight of the rows at or above each distinct score, in descending order of score."""

    scores: Array
    true_positives: Array
    false_positives: Array

    @classmethod
    def from_scores(cls, scores: Array, is_positive: Array, weights: Array | None) -> Self:
        """Return the curve of the rows with a nonzero weight."""
        order = np.argsort(-scores)
        order = order if weights is None else order[weights[order] > 0]
        scores, is_positive = scores[order], is_positive[order]
        weights = np.ones(len(scores)) if weights is None else weights[order]
        # There is a threshold at the last index of each run of tied scores.
        indices = np.append(np.flatnonzero(np.diff(scores)), len(scores) - 1)
        counts = (np.cumsum(weights * mask)[indices] for mask in (is_positive, ~is_positive))
        return cls(scores[indices], *counts)

    @property
    def has_both_classes(self) -> bool:
        return bool(self.true_positives[-1] and self.false_positives[-1])

    @property
    def precision(self) -> Array:
        return self.true_positives / (self.true_positives + self.false_positives)

    @property
    def recall(self) -> Array:
        return self.true_positives / self.true_positives[-1]

    def compute_ranking_metrics(self) -> dict[str, float | None]:
        """Return the ROC AUC and the average precision; both are None if one class is absent."""
        if not self.has_both_classes:
            return {"auc": None, "average_precision": None}
        recall = np.append(0, self.recall)
        false_positive_rate = np.append(0, self.false_positives / self.false_positives[-1])
        return {
            "auc": float(np.trapezoid(recall, false_positive_rate)),
            "average_precision": float(np.diff(recall) @ self.precision),
        }


def find_best_threshold(
    probabilities: Array, is_positive: Array, weights: Array | None
) -> float | None:
    """Return a threshold with the highest F1, or None if one class is absent.

    It has few digits, so that the printed value selects the same rows.
    """
    curve = ThresholdCurve.from_scores(probabilities, is_positive, weights)
    if not curve.has_both_classes:
        return None
    predicted_positives = curve.true_positives + curve.false_positives
    index = np.argmax(curve.true_positives / (predicted_positives + curve.true_positives[-1]))
    upper, lower = np.append(curve.scores, 0)[index : index + 2].tolist()
    midpoint = (lower + upper) / 2
    if midpoint == lower:
        return upper
    rounded = (float(f"{midpoint:.{digits}g}") for digits in count(_MIN_THRESHOLD_DIGITS))
    return next(threshold for threshold in rounded if lower < threshold <= upper)


def score_threshold(
    threshold: float, probabilities: Array, is_positive: Array, weights: Array | None
) -> dict[str, float]:
    """Return the positive class's precision, recall and F1. An undefined ratio is 0."""
    is_predicted = probabilities >= threshold
    true_positives, predicted, support = (
        float(mask.sum() if weights is None else weights @ mask)
        for mask in (is_predicted & is_positive, is_predicted, is_positive)
    )
    return {
        "threshold": threshold,
        "precision": true_positives and true_positives / predicted,
        "recall": true_positives and true_positives / support,
        "f1": true_positives and 2 * true_positives / (predicted + support),
    }
