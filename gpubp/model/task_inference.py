"""Inference of the task and the classes from y."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpubp.distributed.communicator import Communicator
from gpubp.model.targets import (
    REGRESSION_LOSSES,
    TASKS,
    Targets,
    as_targets,
    make_targets,
    split_label_blocks,
)
from gpubp.network.losses import LOSSES
from gpubp.preprocessing.labels import parse_amounts
from gpubp.utils import checks
from gpubp.utils.arrays import Array
from gpubp.utils.logs import log_message

_MAX_CLASSES = 100_000
_MAX_ARBITRARY_CODES = 20  # up to this many distinct integers are classes, whatever their values
# More must be consecutive from 0 or 1, with no rare value, since scores have thin tails.
_MIN_CLASS_SIZE = 5
_MIN_RELATIVE_CLASS_SIZE = 0.1  # as a fraction of the mean class size
_IDENTIFIER_RATIO = 0.9  # distinct labels per row, above which y is an identifier
_MAX_AMOUNT_CLASSES = 12  # up to this many distinct amounts, such as doses, are classes
_MIN_AMOUNT_FRACTION = 0.6  # of the distinct labels; any others are then rejected
_MAX_PARSED_LABELS = 1000
_PLAIN_NUMBER = re.compile(r"[-+.\d]+")
_MIN_DISTINCT_COUNTS = 4
_MIN_OUTLIER_RATIO = 20  # of the largest value to the next
# The largest count is in only a few rows, or in this many if its frequency drops by this factor.
_MAX_TAIL_ROWS, _MIN_TAIL_DECAY = 50, 3
_MAX_ROOT_RISE = 2  # of the square root of a frequency, away from the peak: 3 standard errors
# Reported counts heap at round numbers, so with this many values the root may rise by this
# fraction of the peak's.
_MIN_HEAPED_COUNTS, _MAX_HEAPING = 10, 0.2

type ValueCounts = tuple[Array, Array]  # the sorted distinct labels, and the count of each


def _count_values(y: Array) -> ValueCounts:
    try:
        return np.unique(y, return_counts=True)
    except TypeError:
        types = sorted({type(label).__name__ for label in y.flat})
        raise ValueError(f"y mixes {' and '.join(types)}; give every label the same type") from None


def _merge_counts(partial_counts: Iterable[ValueCounts]) -> ValueCounts:
    """Sum value counts, keeping at most one label more than `_MAX_CLASSES`."""
    limit = _MAX_CLASSES + 1
    labels: Array = np.empty(0)
    counts: Array = np.empty(0)
    for new_labels, new_counts in partial_counts:
        if not len(labels):
            labels, counts = new_labels[:limit], new_counts[:limit]
        elif len(new_labels):
            combined = np.concatenate([labels, new_labels[:limit]])
            labels = _count_values(combined)[0]
            indices = np.searchsorted(labels, combined)
            counts = np.bincount(indices, np.append(counts, new_counts[:limit]))
            labels, counts = labels[:limit], counts[:limit]
    return labels, counts


def _are_counts(values: Array, counts: Array) -> bool:
    """Return whether the frequencies of integers have one peak, and then a tail that dies out.

    The frequencies of class codes have no order. Zero is exempt, since counts often have an excess.
    """
    if values[-1] > _MIN_OUTLIER_RATIO * values[-2]:  # a missing-value code
        values, counts = values[:-1], counts[:-1]
    if len(values) < _MIN_DISTINCT_COUNTS or values[0] < 0 or values[2] - values[0] > 2:
        return False
    previous, last = counts[-2:]
    max_last = min(max(previous / _MIN_TAIL_DECAY, _MIN_CLASS_SIZE), _MAX_TAIL_ROWS)
    if last > min(max_last, _MIN_RELATIVE_CLASS_SIZE * counts.max()):
        return False
    roots = np.sqrt(counts[values > 0])  # which have a standard deviation of 1/2
    slopes = roots[roots.argmax() :], roots[roots.argmax() :: -1]
    heaping = _MAX_HEAPING * np.sqrt(counts.max()) if len(values) >= _MIN_HEAPED_COUNTS else 0
    rise = max((slope - np.minimum.accumulate(slope)).max() for slope in slopes)
    return bool(rise <= max(_MAX_ROOT_RISE, heaping))


def _are_amounts(labels: Array, counts: Array) -> bool:
    """Return whether text labels are numbers that have a unit or that rarely repeat."""
    if labels.dtype.kind != "U" or len(labels) <= _MAX_AMOUNT_CLASSES:
        return False
    sample = labels[:: len(labels) // _MAX_PARSED_LABELS + 1]
    is_parsed = np.isfinite(parse_amounts(sample))
    if is_parsed.mean() < _MIN_AMOUNT_FRACTION:
        return False
    has_unit = not all(map(_PLAIN_NUMBER.fullmatch, sample[is_parsed].tolist()))
    return bool(has_unit or counts.mean() < 2)


def _are_class_codes(values: Array, counts: Array) -> bool:
    if (values != np.round(values)).any() or counts.mean() < 2:
        return False
    if len(values) <= _MAX_ARBITRARY_CODES:
        return not _are_counts(values.astype(float), counts)
    are_consecutive = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    min_count = max(_MIN_CLASS_SIZE, _MIN_RELATIVE_CLASS_SIZE * counts.mean())
    return bool(are_consecutive and counts.min() >= min_count)


def _infer_single_column_task(labels: Array, counts: Array) -> str:
    """Return "classification" or "regression", and log the choice if it is ambiguous."""
    if _are_amounts(labels, counts):
        log_message(
            f"Targets such as {labels[:1].tolist()[0]!r} are parsed as numbers, so this is a "
            "regression. If they are labels, set the task to classification."
        )
        return "regression"
    if labels.dtype.kind not in "iuf" or len(labels) <= 2:
        if len(labels) > max(_MAX_ARBITRARY_CODES, _IDENTIFIER_RATIO * counts.sum()):
            raise ValueError(
                f"y has {len(labels):,} different labels in {counts.sum():,.0f} rows, such as "
                f"{labels[:1].tolist()[0]!r}; check that it is the right column, or set the task "
                "to classification"
            )
        return "classification"
    if _are_class_codes(labels, counts):
        log_message(
            f"The targets are treated as {len(labels):,} classes, {labels[0]:g} to {labels[-1]:g}. "
            "If they are quantities, set the task to regression."
        )
        return "classification"
    if len(labels) <= _MAX_ARBITRARY_CODES or (labels == np.round(labels)).all():
        log_message(
            "The targets are treated as quantities, so this is a regression. If they are labels, "
            "set the task to classification."
        )
    return "regression"


def _infer_multicolumn_task(width: int, labels: Array, task: str) -> str:
    is_indicator = width > 1 and labels.dtype.kind in "biuf" and set(labels.tolist()) <= {0, 1}
    if is_indicator and task == "auto":
        log_message(
            f"The {width} target columns are treated as multilabel indicators. For one class in "
            "each row, give one column of labels."
        )
    if is_indicator and task in ("auto", "classification", "multilabel"):
        return "multilabel"
    if task == "auto" and labels.dtype.kind in "iuf":
        return "regression"
    raise ValueError(
        f"y has {width} column(s), which does not suit the task {task}: classes take one "
        "column of labels, multilabel several of 0 and 1, and regression numbers"
    )


def _resolve_class_task(labels: Array, task: str, loss: str | None, min_count: int) -> str:
    if len(labels) < min_count:
        raise ValueError(
            f"y has only one class, {labels.tolist()[0]!r}; training needs at least two"
        )
    max_count = 2 if task == "binary" else _MAX_CLASSES
    if len(labels) > max_count:
        raise ValueError(f"y has more than {max_count:,} classes, too many for the task {task}")
    if task == "classification" and loss == "softmax":
        return "multiclass"
    return "binary" if len(labels) == 2 and task != "multiclass" else "multiclass"


def infer_targets(
    y: Array,
    task: str,
    classes: Any,
    names: tuple[str, ...] | None,
    communicator: Communicator,
    loss: str | None = None,
    min_class_count: int = 2,
) -> Targets:
    """Infer the task and the classes from the y of all MPI ranks. No target scaler is fitted.

    Parameters
    ----------
    y : ndarray of shape (row_count,) or (row_count, target_count)
    task : str
        "auto", "classification" or one of `TASKS`.
    classes : sequence or None
        All class labels; by default those in y.
    names : tuple of str or None
        The names of the target columns.
    communicator : Communicator
    loss : str, optional
        If given, it determines whether "auto" is a classification or a regression.
    min_class_count : int
        The minimum number of classes.

    Raises
    ------
    ValueError
        If y, the task and the loss are incompatible.
    """
    checks.check_name("task", task, ("auto", "classification", *TASKS))
    if loss is not None:
        checks.check_name("loss", loss, LOSSES)
    if loss is not None and task == "auto":
        task = "regression" if loss in REGRESSION_LOSSES else "classification"
    width = max(shape[1] if len(shape) == 2 else 1 for shape in communicator.allgather(y.shape))
    if task == "regression":
        return make_targets(task, loss, width, names=names)

    local_counts = _merge_counts(_count_values(y[rows]) for rows in split_label_blocks(y))
    labels, counts = _merge_counts(communicator.allgather(local_counts))
    if width > 1 or task == "multilabel":
        task = _infer_multicolumn_task(width, labels, task)
        indicators = np.array([0, 1], labels.dtype) if task == "multilabel" else None
        return make_targets(task, loss, width, indicators, names=names)

    if classes is not None:
        classes = as_targets(classes if hasattr(classes, "shape") else list(classes))
        labels = _count_values(classes)[0]
    elif task == "auto" and _infer_single_column_task(labels, counts) == "regression":
        return make_targets("regression", loss, 1, names=names)
    task = _resolve_class_task(labels, task, loss, min_class_count)
    return make_targets(task, loss, 1 if task == "binary" else len(labels), labels, names=names)
