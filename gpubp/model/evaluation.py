"""`gpubp.evaluate`: a model's metrics on labelled rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpubp.backends import Backend
from gpubp.backends.host import to_numpy
from gpubp.io.read import Data, read_examples
from gpubp.model.metrics import (
    Metrics,
    RowResults,
    add_class_weighted_loss,
    add_threshold_metrics,
    make_scorer,
)
from gpubp.model.model import Model
from gpubp.model.prediction import compute_logits
from gpubp.model.summary import format_metrics
from gpubp.model.targets import Targets, as_targets
from gpubp.model.weight_column import read_sample_weights
from gpubp.preprocessing.labels import match_target_columns
from gpubp.utils import checks
from gpubp.utils.arrays import Array


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `evaluate`. Printing it gives a short summary.

    Attributes
    ----------
    figures : dict
        The metrics, as `gpubp evaluate --json` prints them.
    actual, predicted : ndarray of shape (row_count,) or (row_count, target_count)
        The targets and the predictions.
    weights : ndarray of shape (row_count,) or None
        The sample weights.
    probabilities, is_positive : ndarray of shape (row_count,) or None
        With two classes, the positive one's probability, and whether it is the row's class.
    """

    figures: Metrics
    actual: Array
    predicted: Array
    weights: Array | None = None
    probabilities: Array | None = None
    is_positive: Array | None = None

    def __repr__(self) -> str:
        return format_metrics(self.figures)


def read_labelled_rows(model: Model, X: Any, y: Any) -> tuple[Any, Array]:
    """Return X and its targets, without unlabelled rows. X may be a path, and y a column name."""
    return _match_targets(model, read_examples(X, y, model.encoding, classes=model.classes))


def _match_targets(model: Model, data: Data) -> tuple[Any, Array]:
    y = as_targets(data.y, data.X.shape[0])
    checks.check_not_empty(len(y))
    y = match_target_columns(y, data.target_names, model.targets.names)
    return data.X, model.targets.encode_elements(y) if model.task == "regression" else y


def encode_with_unseen_labels(targets: Targets, y: Array) -> tuple[Array, list[str]]:
    """Return the encoded y, and the labels not seen in training, whose codes follow the classes'.

    Raises ValueError if every label is unseen.
    """
    if not targets.one_class_per_row:
        return targets.encode(y), []
    assert targets.classes is not None
    encoded = targets.encode(y, unknown_code=-1)
    is_unseen = encoded[:, 0] < 0
    if is_unseen.all():
        raise ValueError(
            f"no label in y, such as {y[:1].tolist()[0]!r}, is among the model's "
            f"{targets.describe()}; check that it is the right column"
        )
    labels, inverse = np.unique(y[is_unseen].astype(str), return_inverse=True)
    encoded[is_unseen, 0] = len(targets.classes) + inverse
    return encoded, labels.tolist()


@np.errstate(over="ignore")  # an overflow in a sigmoid correctly gives 0
def evaluate(
    model: Model,
    X: Any,
    y: Any,
    backend: str | Backend | None = None,
    *,
    sample_weight: Any = None,
    threshold: float | None = None,
) -> Evaluation:
    """Compute a model's metrics, and those of the best constant baseline.

    Parameters
    ----------
    model : Model
    X : array of shape (row_count, column_count), data frame or path
    y : array of shape (row_count,) or (row_count, target_count), or column names of X
    backend, threshold : optional
        As in `Model.predict`.
    sample_weight : array of shape (row_count,), or a column name of X, optional
        Weights every metric and baseline.

    Returns
    -------
    Evaluation
        For classes: accuracy, log loss, per-class metrics, the confusion matrix and, if there are
        two, AUC, average precision, and precision and recall at each threshold. For a regression:
        R2, RMSE, MAE and, under the poisson loss, the deviance.

    Raises
    ------
    ValueError
        If X is empty, X and y differ in length or index, or no label in y is a class of the model.
    """
    targets, threshold = model.targets, model.targets.check_threshold(threshold)
    checks.check_same_index({"X": X, "y": y, "sample_weight": sample_weight})
    data = read_examples(X, y, model.encoding, classes=model.classes)
    X, y = _match_targets(model, data)
    if (weights := read_sample_weights(data, sample_weight)) is not None:
        checks.check_total_weight(weights.sum())
    actual, unseen_labels = encode_with_unseen_labels(targets, y)
    scorer = make_scorer(targets, unseen_labels, threshold)
    blocks, start = [], 0
    for _, (z,) in model.apply_blocks(compute_logits, X, backend):
        blocks.append(scorer.score_rows(to_numpy(z), actual[start : start + len(z)]))
        start += len(z)
    results = RowResults.concatenate(blocks)
    predicted = results.predicted[:, 0] if y.ndim == 1 else results.predicted
    if targets.classes is not None:
        predicted = targets.classes.take(predicted)
    metrics = scorer.aggregate_metrics(results, actual, weights)
    if class_weights := model.history.settings.get("class_weights"):
        add_class_weighted_loss(metrics, class_weights)
    if not targets.has_two_classes:
        return Evaluation(metrics, y, predicted, weights)
    is_positive = actual[:, 0] == targets.positive_index
    thresholds = {"best_f1": model.best_threshold, "requested": threshold}
    add_threshold_metrics(metrics, thresholds, results.probabilities, is_positive, weights)
    return Evaluation(metrics, y, predicted, weights, results.probabilities, is_positive)
