"""Target encoding and decoding: one class for each task, from y to the outputs and back."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np

from gpubp.backends import Backend, get_backend, host
from gpubp.backends.base import split_range
from gpubp.data.rows import Rows
from gpubp.distributed.communicator import Communicator
from gpubp.model.moments import compute_moments
from gpubp.model.scaler import Scaler
from gpubp.network.activations import sigmoid
from gpubp.network.losses import softmax
from gpubp.preprocessing.labels import format_label, match_classes, parse_amounts, to_labels
from gpubp.utils import checks
from gpubp.utils.arrays import Array, Function, Namespace
from gpubp.utils.logs import escape_text

_BLOCK_LABELS = 1 << 20  # sorting takes several times the labels' own memory
_MAX_LISTED_CLASSES = 4


def as_targets(y: Any, row_count: int | None = None) -> Array:
    """Return y as a host array of shape (row_count,), or (row_count, k) for k > 1 columns.

    Raises ValueError if y is None, not finite, or not of that shape.
    """
    if y is None:
        raise ValueError("y is missing; give a target for each row of X")
    y = to_labels(host.to_numpy(y) if host.is_on_gpu(y) else y)
    if y.ndim not in (1, 2) or y.shape[1:] == (0,):
        raise ValueError(f"y must have one or two dimensions, but has shape {y.shape}")
    if row_count is not None and len(y) != row_count:
        raise ValueError(f"X has {row_count} rows, but y has {len(y)}")
    if y.dtype.kind == "f":
        checks.check_finite(np, "y", y)
    return y[:, 0] if y.shape[1:] == (1,) else y


def split_label_blocks(y: Array) -> Iterator[slice]:
    """Yield row slices of y that are small enough to sort in bounded memory."""
    column_count = y.shape[1] if y.ndim == 2 else 1
    return split_range(0, len(y), max(_BLOCK_LABELS // column_count, 1))


@dataclass(frozen=True)
class OneHot:
    """The transform from a column of class codes to `width` one-hot columns."""

    width: int
    affine = None

    def make_converter(self, backend: Backend, dtype: Any) -> Function:
        """Return a function that one-hot encodes a block of codes on `backend`."""
        class_codes = backend.xp.arange(self.width, dtype=np.int32)
        return lambda codes: backend.xp.astype(codes == class_codes, dtype)


@dataclass(frozen=True, eq=False)
class Targets(ABC):
    """The target encoder of a task. In its methods, `z` is logits of shape (row_count, width)."""

    task: ClassVar[str]
    losses: ClassVar[tuple[str, ...]]  # those that support the task; the first is the default
    one_class_per_row: ClassVar[bool] = False

    loss: str
    width: int  # the number of output units
    classes: Array | None = None  # a label for each output, or the negative and positive labels
    scaler: Scaler | None = None  # of a regression's targets
    names: tuple[str, ...] | None = None  # of the target columns
    positive_index: int = 1  # in `classes`, if there are two

    @property
    def has_two_classes(self) -> bool:
        """Whether each row has one of exactly two classes, so that one is the positive class."""
        return self.one_class_per_row and self.classes is not None and len(self.classes) == 2

    def require_two_classes(self, parameter: str, value: Any) -> None:
        """Raise ValueError, naming the parameter and its value, unless there are two classes."""
        if not self.has_two_classes:
            raise ValueError(
                f"{parameter}={value!r} requires two classes, but the model is for "
                f"{self.describe()}; omit {parameter}"
            )

    def check_threshold(self, threshold: Any) -> float | None:
        """Return None, or a probability threshold as a float."""
        if threshold is None:
            return None
        self.require_two_classes("threshold", threshold)
        if not (isinstance(threshold, Real) and 0 <= float(threshold) <= 1):
            raise ValueError(f"threshold must be a probability from 0 to 1, not {threshold!r}")
        return float(threshold)

    def describe(self) -> str:
        """Return a phrase such as "3 classes (a, b, c)" or "regression with 1 target"."""
        return f"{self.task} with {self.width} target{'s' * (self.width > 1)}"

    # Encoding: from y to the network.

    def encode(self, y: Array, unknown_code: int | None = None) -> Array:
        """Encode y as a matrix: one column of class codes, or `width` indicators or values.

        Raises ValueError for a wrong shape or, unless `unknown_code` is given, an unknown label.
        """
        column_count = 1 if self.one_class_per_row else self.width
        if not len(y):
            return np.empty((0, column_count), np.float64 if self.classes is None else np.int32)
        if y.size != len(y) * column_count:
            raise ValueError(f"y has shape {y.shape}, but the model is for {self.describe()}")
        return self.encode_elements(y, unknown_code).reshape(-1, column_count)

    @abstractmethod
    def encode_elements(self, y: Array, unknown_code: int | None = None) -> Array:
        """Encode each element of y as a number, preserving the shape."""

    def make_rows(self, encoded: Array) -> Rows:
        """Return the network's Y, whose blocks are computed from the encoded targets on demand."""
        return Rows(encoded, transform=self.scaler)

    def fit_scaler(self, encoded: Array, weights: Array | None, communicator: Communicator) -> Self:
        """Return these targets with, for a regression, a scaler fitted to all ranks' rows."""
        return self

    def replace_scaler(self, standard_scaler: Scaler | None) -> Self:
        """Return these targets with, for a regression, a scaler derived from `standard_scaler`."""
        return self

    def find_positive_index(self, label: Any) -> int:
        """Return the index in `classes` of the argument `positive`, or raise ValueError."""
        self.require_two_classes("positive", label)
        code = -1 if np.ndim(label) else self.encode_elements(to_labels([label]), -1).item()
        if code < 0:
            raise ValueError(f"positive={label!r} is not among the {self.describe()}")
        return code

    def select_positive(self, label: Any, encoded: Array, communicator: Communicator) -> Self:
        """Return these targets with `label`, or else the minority class, as the positive class."""
        if label is not None:
            return replace(self, positive_index=self.find_positive_index(label))
        if not self.has_two_classes:
            return self
        surplus = sum(communicator.allgather(2 * np.count_nonzero(encoded) - len(encoded)))
        return replace(self, positive_index=int(surplus <= 0))

    # Decoding: from the network to predictions.

    def predict_codes(self, z: Array) -> Array:
        """Return the code of each predicted label."""
        return (z > 0).astype(np.intp)

    def compute_positive_probability(self, xp: Namespace, z: Array) -> Array:
        """Return the float64 probability of the positive class, with shape (row_count,)."""
        return xp.astype(self.compute_probabilities(xp, z)[:, self.positive_index], np.float64)

    def decide_codes(self, xp: Namespace, z: Array, threshold: float | None) -> Array:
        """Return `predict_codes`, or the positive code where its probability >= `threshold`."""
        if threshold is None:
            return self.predict_codes(z)
        is_positive = self.compute_positive_probability(xp, z) >= threshold
        return xp.astype(is_positive if self.positive_index else ~is_positive, np.intp)

    @abstractmethod
    def decode(self, xp: Namespace, z: Array, threshold: float | None = None) -> Array:
        """Return the predictions: numbers on the device of `z`, and text on the host."""

    @abstractmethod
    def compute_outputs(self, xp: Namespace, z: Array) -> Array:
        """Return a probability, or a value in the targets' units, for each logit."""

    @abstractmethod
    def differentiate_output(self, xp: Namespace, z: Array, unit: int) -> Array:
        """Return the derivative of output `unit` with respect to each logit, shaped like `z`."""

    def compute_probabilities(self, xp: Namespace, z: Array) -> Array:
        """Return a column for each class or multilabel label. A regression raises ValueError."""
        return self.compute_outputs(xp, z)

    def select_predicted(self, xp: Namespace, z: Array, values: Array) -> Array:
        """Return the elements of `values`, shaped like `z`, that correspond to the predictions."""
        return values[:, 0] if self.width == 1 else values

    def unscale_theta(self, Theta: Array) -> Array:
        """Return the output layer's Theta with the inverse target scaling folded in."""
        return Theta


class _Classification(Targets):
    """The base of the tasks whose targets are labels."""

    classes: Array

    def describe(self) -> str:
        if not self.one_class_per_row:
            return super().describe()
        count = len(self.classes)
        labels = self.classes[:_MAX_LISTED_CLASSES].tolist()
        listed = escape_text(", ".join(map(format_label, labels)))
        ellipsis = ", ..." * (count > _MAX_LISTED_CLASSES)
        return f"{count} class{'es' * (count > 1)} ({listed}{ellipsis})"

    def encode_elements(self, y: Array, unknown_code: int | None = None) -> Array:
        dtype = np.min_scalar_type(len(self.classes)) if unknown_code is None else np.int32
        codes = np.empty(y.shape, dtype)
        for rows in split_label_blocks(y):
            block = y[rows]
            try:
                labels, inverse = np.unique(block, return_inverse=True)
            except TypeError:  # labels of mixed types cannot be sorted
                labels, inverse = block.ravel(), np.arange(block.size).reshape(block.shape)
            label_codes = self._look_up_codes(labels, unknown_code)
            if None in label_codes:
                index = label_codes.index(None)
                row = rows.start + int(np.argwhere(inverse == index)[0, 0])
                label = labels.tolist()[index]
                raise ValueError(f"y[{row}] is {label!r}, which is not among the {self.describe()}")
            codes[rows] = np.array(label_codes, dtype)[inverse]
        return codes

    def _look_up_codes(self, labels: Array, unknown_code: int | None) -> list[int | None]:
        code_by_label = {label: code for code, label in enumerate(self.classes.tolist())}
        if not all(label in code_by_label for label in labels.tolist()):
            labels = match_classes(labels, self.classes)  # normalizes variants: "Yes." to "yes"
        return [code_by_label.get(label, unknown_code) for label in labels.tolist()]

    def decode(self, xp: Namespace, z: Array, threshold: float | None = None) -> Array:
        codes = self.decide_codes(xp, z, threshold)
        if isinstance(codes, np.ndarray):
            return self.classes[codes]
        if self.classes.dtype.kind in "biuf":
            return xp.asarray(self.classes)[codes]
        return self.classes[codes.get()]

    def compute_outputs(self, xp: Namespace, z: Array) -> Array:
        return sigmoid(xp, z)

    def differentiate_output(self, xp: Namespace, z: Array, unit: int) -> Array:
        return sigmoid(xp, z) * sigmoid(xp, -z) * (xp.arange(self.width) == unit)


class Binary(_Classification):
    """Two classes, with one output for the probability of the second."""

    task = "binary"
    losses = ("logistic",)
    one_class_per_row = True

    def predict_codes(self, z: Array) -> Array:
        return super().predict_codes(z[:, 0])

    def compute_probabilities(self, xp: Namespace, z: Array) -> Array:
        return sigmoid(xp, xp.concat([-z, z], axis=1))


class Multilabel(_Classification):
    """An independent output for each label; a row may have any number of labels."""

    task = "multilabel"
    losses = ("logistic",)


class Multiclass(_Classification):
    """An output for each class. With the logistic loss, one-vs-rest sigmoids are normalized."""

    task = "multiclass"
    losses = ("softmax", "logistic")
    one_class_per_row = True

    def make_rows(self, encoded: Array) -> Rows:
        return Rows(encoded, transform=OneHot(self.width))

    def predict_codes(self, z: Array) -> Array:
        return z.argmax(axis=1)

    def compute_outputs(self, xp: Namespace, z: Array) -> Array:
        if self.loss == "logistic":
            z = -xp.logaddexp(0.0, -z)  # log(sigmoid(z))
        return softmax(xp, z)

    def differentiate_output(self, xp: Namespace, z: Array, unit: int) -> Array:
        h = self.compute_outputs(xp, z)
        d = h[:, unit, None] * ((xp.arange(self.width) == unit) - h)
        return d * sigmoid(xp, -z) if self.loss == "logistic" else d

    def select_predicted(self, xp: Namespace, z: Array, values: Array) -> Array:
        return xp.take_along_axis(values, self.predict_codes(z)[:, None], axis=1)[:, 0]


class Regression(Targets):
    """An output for each target, which is standardized for training."""

    task = "regression"
    losses = ("squared",)

    def encode_elements(self, y: Array, unknown_code: int | None = None) -> Array:
        if y.dtype.kind in "biuf":
            return y
        values = parse_amounts(y) if y.dtype.kind in "OU" else np.full(y.shape, np.nan)
        if invalid := y[~np.isfinite(values)][:1].tolist():
            raise ValueError(f"regression needs numbers in one unit, but y holds {invalid[0]!r}")
        return values

    def fit_scaler(self, encoded: Array, weights: Array | None, communicator: Communicator) -> Self:
        moments = compute_moments(Rows(encoded), weights, get_backend("cpu"), communicator)
        return self.replace_scaler(Scaler.fit_targets(moments))

    def replace_scaler(self, standard_scaler: Scaler | None) -> Self:
        return replace(self, scaler=standard_scaler)

    def decode(self, xp: Namespace, z: Array, threshold: float | None = None) -> Array:
        return self.select_predicted(xp, z, self.compute_outputs(xp, z))

    def compute_outputs(self, xp: Namespace, z: Array) -> Array:
        return self._unscale_outputs(xp, xp.astype(z, np.float64))

    def _unscale_outputs(self, xp: Namespace, h: Array) -> Array:
        if not self.scaler:
            return h
        return h / xp.asarray(self.scaler.scale) + xp.asarray(self.scaler.shift)

    def differentiate_output(self, xp: Namespace, z: Array, unit: int) -> Array:
        d = xp.zeros(z.shape)
        d[:, unit] = 1 / self.scaler.scale[unit] if self.scaler else 1
        return d

    def compute_probabilities(self, xp: Namespace, z: Array) -> Array:
        raise ValueError("a regression has no probabilities; use its predictions")

    def unscale_theta(self, Theta: Array) -> Array:
        if self.scaler:
            Theta = Theta / self.scaler.scale[:, None]
            Theta[:, 0] += self.scaler.shift
        return Theta


class Poisson(Regression):
    """A regression of counts or rates with a log link. Targets are scaled to a mean of 1."""

    losses = ("poisson",)

    def encode_elements(self, y: Array, unknown_code: int | None = None) -> Array:
        y = super().encode_elements(y)
        if y.min(initial=0) < 0:
            index = np.argwhere(y < 0)[0].tolist()
            raise ValueError(
                f"y{index} is {y[tuple(index)]:g}, but the poisson loss needs targets of at least 0"
            )
        return y

    def replace_scaler(self, standard_scaler: Scaler | None) -> Self:
        if standard_scaler is None:
            return super().replace_scaler(None)
        mean = np.where(standard_scaler.shift > 0, standard_scaler.shift, 1.0)
        return super().replace_scaler(Scaler(np.zeros(self.width), 1 / mean))

    def compute_outputs(self, xp: Namespace, z: Array) -> Array:
        h = xp.exp(xp.astype(z, np.float64))
        if not xp.isfinite(h).all():
            raise FloatingPointError
        return self._unscale_outputs(xp, h)

    def differentiate_output(self, xp: Namespace, z: Array, unit: int) -> Array:
        return self.compute_outputs(xp, z) * (xp.arange(self.width) == unit)

    def unscale_theta(self, Theta: Array) -> Array:
        if self.scaler:
            Theta = Theta.copy()
            Theta[:, 0] -= np.log(self.scaler.scale)
        return Theta


_TARGET_TYPES = (Binary, Multiclass, Multilabel, Regression, Poisson)
TASKS = tuple(dict.fromkeys(cls.task for cls in _TARGET_TYPES))
REGRESSION_LOSSES = Regression.losses + Poisson.losses


def make_targets(
    task: str,
    loss: str | None,
    width: int,
    classes: Array | None = None,
    scaler: Scaler | None = None,
    names: tuple[str, ...] | None = None,
) -> Targets:
    """Create the `Targets` of a task, with its default loss if `loss` is None.

    Raises ValueError if the task is unknown or does not support the loss.
    """
    checks.check_name("task", task, TASKS)
    types = {name: cls for cls in _TARGET_TYPES if cls.task == task for name in cls.losses}
    loss = loss or next(iter(types))
    if loss not in types:
        raise ValueError(f"the {loss} loss does not suit the task {task}; use {' or '.join(types)}")
    return types[loss](loss, width, classes, scaler, names)
