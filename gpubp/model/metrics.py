"""Classification and regression metrics, defined as in scikit-learn, with a constant baseline.

Each task has a scorer. It first reduces a block of logits to a few values for each row, and then
aggregates the values of all rows into metrics.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gpubp.distributed.communicator import Communicator
from gpubp.model.targets import Targets
from gpubp.model.thresholds import (
    DEFAULT_THRESHOLD,
    ThresholdCurve,
    find_best_threshold,
    score_threshold,
)
from gpubp.network.losses import logistic_loss
from gpubp.preprocessing.labels import format_label
from gpubp.utils.arrays import Array

type Metrics = dict[str, Any]  # JSON-serializable

_MAX_CONFUSION_CLASSES = 2000
_MIN_PROBABILITY = np.finfo(float).eps  # probabilities are clipped to this in the log loss
_MAX_LOG_LOSS = -np.log(_MIN_PROBABILITY)
_TINY = np.finfo(float).tiny  # replaces 0 in a logarithm


class RowResults(NamedTuple):
    """The per-row values from which metrics are aggregated."""

    predicted: Array  # encoded like the targets
    losses: Array  # the log loss or the squared error
    # With two classes, the positive one's ranking score and its probability; otherwise empty.
    scores: Array = np.empty(0)
    probabilities: Array = np.empty(0)

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        """Join the results of consecutive blocks of rows."""
        return cls(*map(np.concatenate, zip(*blocks, strict=True)))


def _divide_or_zero(numerator: Array, denominator: Array) -> Array:
    return np.divide(numerator, denominator, out=np.zeros(len(numerator)), where=denominator > 0)


def _average_rows(values: Array, weights: Array | None) -> Array:
    return values.mean(axis=0, dtype=float) if weights is None else weights @ values / weights.sum()


def _compute_entropy(probabilities: Array) -> float:
    return float(-np.sum(probabilities * np.log(np.maximum(probabilities, _MIN_PROBABILITY))))


def _to_records(**columns: list[Any]) -> list[Metrics]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _compute_class_metrics(
    labels: list[Any], true_positives: Array, predicted_counts: Array, support: Array
) -> list[Metrics]:
    return _to_records(
        label=labels,
        precision=_divide_or_zero(true_positives, predicted_counts).tolist(),
        recall=_divide_or_zero(true_positives, support).tolist(),
        f1=_divide_or_zero(2 * true_positives, predicted_counts + support).tolist(),
        support=support.tolist(),
    )


class Scorer(ABC):
    """Computes the metrics of one task on the host.

    In its methods, `z` holds logits of shape (row_count, targets.width), `actual` the encoded
    targets, and `weights` sample weights of shape (row_count,) or None.
    """

    def __init__(
        self, targets: Targets, unseen_labels: Sequence[str], threshold: float | None
    ) -> None:
        self.targets, self.threshold = targets, threshold
        self.names: list[Any] = list(targets.names or range(1, targets.width + 1))
        labels = [] if targets.classes is None else [*targets.classes.tolist(), *unseen_labels]
        self.labels = [format_label(v) if isinstance(v, bytes) else v for v in labels]

    @abstractmethod
    def compute_losses(self, z: Array, actual: Array) -> Array:
        """Return each row's log loss or squared error, with shape (row_count,)."""

    def to_loss_metric(self, mean_loss: float) -> float:
        """Convert the mean of `compute_losses` to the reported metric: log loss or RMSE."""
        return mean_loss

    @abstractmethod
    def score_rows(self, z: Array, actual: Array) -> RowResults:
        """Return the predictions, losses and ranking scores of a block of rows."""

    @abstractmethod
    def _aggregate(self, results: RowResults, actual: Array, weights: Array | None) -> Metrics: ...

    def aggregate_metrics(
        self, results: RowResults, actual: Array, weights: Array | None
    ) -> Metrics:
        """Return the metrics of all rows, and under "baseline" those of the best constant."""
        header: Metrics = {"task": self.targets.task, "rows": len(actual)}
        if weights is not None:
            header["total_weight"] = float(weights.sum())
        return header | self._aggregate(results, actual, weights)


class _ClassScorer(Scorer):
    """A label not seen in training counts as a misclassification, in a class of its own."""

    def compute_losses(self, z: Array, actual: Array) -> Array:
        h, codes = self.targets.compute_probabilities(np, z), actual[:, 0]
        is_known = codes < h.shape[1]
        likelihoods = h[np.arange(len(h)), codes * is_known] * is_known
        return -np.log(np.maximum(likelihoods, _MIN_PROBABILITY), dtype=float)

    def score_rows(self, z: Array, actual: Array) -> RowResults:
        targets = self.targets
        codes = targets.decide_codes(np, z, self.threshold)
        results = RowResults(codes[:, None], self.compute_losses(z, actual))
        if not targets.has_two_classes:
            return results
        if targets.width == 1:
            scores = z[:, 0] if targets.positive_index else -z[:, 0]
        else:
            scores = targets.compute_positive_probability(np, z.astype(float))
        probabilities = targets.compute_positive_probability(np, z)
        return results._replace(scores=scores, probabilities=probabilities)

    def _aggregate(self, results: RowResults, actual: Array, weights: Array | None) -> Metrics:
        actual, predicted = actual[:, 0].astype(np.intp), results.predicted[:, 0]
        class_count, is_correct = len(self.labels), actual == predicted
        support = np.bincount(actual, weights, class_count)
        priors = support / support.sum()
        metrics: Metrics = {
            "accuracy": float(_average_rows(is_correct, weights)),
            "log_loss": float(_average_rows(results.losses, weights)),
        }
        baseline = {
            "guess": self.labels[priors.argmax()],
            "accuracy": float(priors.max()),
            "log_loss": _compute_entropy(priors),
        }
        if self.targets.has_two_classes:
            positive_index = self.targets.positive_index
            curve = ThresholdCurve.from_scores(results.scores, actual == positive_index, weights)
            metrics |= {"positive": self.labels[positive_index]} | curve.compute_ranking_metrics()
            baseline |= {"auc": 0.5, "average_precision": float(priors[positive_index])}
        metrics["baseline"] = baseline
        correct_weights = None if weights is None else weights[is_correct]
        true_positives = np.bincount(actual[is_correct], correct_weights, class_count)
        metrics["per_class"] = _compute_class_metrics(
            self.labels, true_positives, np.bincount(predicted, weights, class_count), support
        )
        losses = results.losses if weights is None else results.losses * weights
        class_losses = _divide_or_zero(np.bincount(actual, losses, class_count), support)
        for record, loss in zip(metrics["per_class"], class_losses.tolist(), strict=True):
            record["log_loss"] = loss
        if class_count <= _MAX_CONFUSION_CLASSES:
            counts = np.bincount(actual * class_count + predicted, weights, class_count**2)
            metrics["confusion"] = counts.reshape(class_count, class_count).tolist()
        return metrics


class _MultilabelScorer(Scorer):
    """Reports subset accuracy (exact match), and the log loss averaged over labels."""

    def compute_losses(self, z: Array, actual: Array) -> Array:
        _, terms = logistic_loss(np, z, actual.astype(z.dtype))
        return np.minimum(terms, _MAX_LOG_LOSS).mean(axis=1, dtype=float)

    def score_rows(self, z: Array, actual: Array) -> RowResults:
        return RowResults(z > 0, self.compute_losses(z, actual))

    def _aggregate(self, results: RowResults, actual: Array, weights: Array | None) -> Metrics:
        actual, predicted = actual > 0, results.predicted
        counts = [
            mask.sum(axis=0) if weights is None else weights @ mask
            for mask in (actual & predicted, predicted, actual)
        ]
        priors = _average_rows(actual, weights)
        majority = priors > 1 / 2
        return {
            "accuracy": float(_average_rows((actual == predicted).all(axis=1), weights)),
            "log_loss": float(_average_rows(results.losses, weights)),
            "baseline": {
                "guess": majority.astype(int).tolist(),
                "accuracy": float(_average_rows((actual == majority).all(axis=1), weights)),
                "log_loss": (_compute_entropy(priors) + _compute_entropy(1 - priors)) / len(priors),
            },
            "per_class": _compute_class_metrics(self.names, *counts),
        }


class _RegressionScorer(Scorer):
    def compute_losses(self, z: Array, actual: Array) -> Array:
        return self.score_rows(z, actual).losses

    def to_loss_metric(self, mean_loss: float) -> float:
        return mean_loss**0.5

    def score_rows(self, z: Array, actual: Array) -> RowResults:
        predicted = self.targets.compute_outputs(np, z)
        return RowResults(predicted, np.mean((predicted - actual) ** 2, axis=1))

    def _aggregate(self, results: RowResults, actual: Array, weights: Array | None) -> Metrics:
        def compute_mse_and_mae(predicted: Array) -> tuple[Array, Array]:
            errors = np.abs(predicted - actual)
            return _average_rows(errors * errors, weights), _average_rows(errors, weights)

        mean = _average_rows(actual, weights)
        mse, mae = compute_mse_and_mae(results.predicted)
        variance, baseline_mae = compute_mse_and_mae(mean)
        r2 = np.where(variance > 0, 1 - _divide_or_zero(mse, variance), mse == 0)
        return {
            "r2": float(r2.mean()),
            "rmse": self.to_loss_metric(float(mse.mean())),
            "mae": float(mae.mean()),
            "baseline": {
                "guess": mean.tolist() if len(mean) > 1 else mean.item(),
                "r2": 0.0,
                "rmse": self.to_loss_metric(float(variance.mean())),
                "mae": float(baseline_mae.mean()),
            },
            "per_target": _to_records(
                target=self.names, r2=r2.tolist(), rmse=np.sqrt(mse).tolist(), mae=mae.tolist()
            ),
        }


class _PoissonScorer(_RegressionScorer):
    """Adds the mean Poisson deviance."""

    def _aggregate(self, results: RowResults, actual: Array, weights: Array | None) -> Metrics:
        def compute_deviance(predicted: Array) -> float:
            log_ratios = np.log(np.maximum(actual, _TINY)) - np.log(np.maximum(predicted, _TINY))
            deviances = 2 * (actual * log_ratios - actual + predicted)
            return float(_average_rows(deviances, weights).mean())

        actual = actual.astype(float)
        metrics = super()._aggregate(results, actual, weights)
        metrics["baseline"]["deviance"] = compute_deviance(_average_rows(actual, weights))
        return {"deviance": compute_deviance(results.predicted)} | metrics


_SCORERS: dict[str, type[Scorer]] = {
    "binary": _ClassScorer,
    "multiclass": _ClassScorer,
    "multilabel": _MultilabelScorer,
    "regression": _RegressionScorer,
}


def make_scorer(
    targets: Targets, unseen_labels: Sequence[str] = (), threshold: float | None = None
) -> Scorer:
    """Return the task's scorer. The codes of `unseen_labels` follow those of the classes."""
    scorer_class = _PoissonScorer if targets.loss == "poisson" else _SCORERS[targets.task]
    return scorer_class(targets, unseen_labels, threshold)


def add_threshold_metrics(
    metrics: Metrics,
    thresholds: dict[str, float | None],
    probabilities: Array,
    is_positive: Array,
    weights: Array | None,
) -> None:
    """Add precision, recall and F1 at 0.5, and at each of `thresholds` that is not None."""
    metrics["thresholds"] = {
        name: score_threshold(threshold, probabilities, is_positive, weights)
        for name, threshold in ({"default": DEFAULT_THRESHOLD} | thresholds).items()
        if threshold is not None
    }


def add_class_weighted_loss(metrics: Metrics, class_weights: Sequence[float]) -> None:
    """Add the log loss under `class_weights` to `metrics` and to its baseline."""
    records = metrics["per_class"][: len(class_weights)]  # an unseen label has no weight
    weights = np.array([record["support"] for record in records]) * class_weights
    if weights.any():
        priors = weights / weights.sum()
        metrics["weighted_log_loss"] = float(priors @ [record["log_loss"] for record in records])
        metrics["baseline"]["weighted_log_loss"] = _compute_entropy(priors)


def compute_metrics(
    targets: Targets,
    logits: Array,
    actual: Array,
    weights: Array | None = None,
    communicator: Communicator | None = None,
) -> Metrics:
    """Compute the metrics of `evaluate` over the validation rows of all MPI ranks.

    Parameters
    ----------
    targets : Targets
    logits : ndarray of shape (row_count, targets.width)
    actual : ndarray of shape (row_count, 1) or (row_count, targets.width)
        The encoded targets.
    weights : ndarray of shape (row_count,), optional
        Given on every rank or on none.
    communicator : Communicator, optional
    """
    scorer = make_scorer(targets)
    with np.errstate(over="ignore"):  # an overflow in a sigmoid correctly gives 0
        local = scorer.score_rows(logits, actual), actual, weights
    gathered = (communicator or Communicator()).allgather(local)
    rank_results, rank_actual, rank_weights = zip(*gathered, strict=True)
    results, actual = RowResults.concatenate(rank_results), np.concatenate(rank_actual)
    weights = None if weights is None else np.concatenate(rank_weights)
    metrics = scorer.aggregate_metrics(results, actual, weights)
    if targets.has_two_classes:
        rows = results.probabilities, actual[:, 0] == targets.positive_index, weights
        add_threshold_metrics(metrics, {"best_f1": find_best_threshold(*rows)}, *rows)
    return metrics
