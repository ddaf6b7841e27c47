"""`gpubp.Model`: the public interface of a trained ensemble."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from gpubp.backends import Backend
from gpubp.backends.host import to_numpy
from gpubp.data.rows import Rows, as_matrix
from gpubp.io.read import read_inputs
from gpubp.model import file as model_file
from gpubp.model.ensemble import Ensemble
from gpubp.model.intervals import MIN_CALIBRATION_ROWS
from gpubp.model.parameters import unroll
from gpubp.model.prediction import BlockFunction, BoundModel, Predictor
from gpubp.model.scaler import Scaler
from gpubp.model.summary import format_model
from gpubp.model.targets import REGRESSION_LOSSES, Targets, make_targets
from gpubp.network.architecture import Architecture
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.utils import checks
from gpubp.utils.arrays import Array
from gpubp.utils.memory import require_memory
from gpubp.utils.paths import PathLike

_BLOCK_OUTPUTS = 1 << 20  # values in each block of `predict_blocks`


def _predict_block(bound: BoundModel, block: Array, threshold: float | None) -> tuple[Array]:
    z = bound.compute_logits(bound.scale_inputs(block))
    return (bound.targets.decode(bound.xp, z, threshold),)


def _predict_block_proba(bound: BoundModel, block: Array) -> tuple[Array]:
    z = bound.compute_logits(bound.scale_inputs(block))
    return (bound.targets.compute_probabilities(bound.xp, z),)


def _predict_block_spread(bound: BoundModel, block: Array) -> tuple[Array]:
    inputs = bound.scale_inputs(block)
    return (bound.compute_spread(inputs, bound.compute_logits(inputs)),)


def _differentiate_block(bound: BoundModel, block: Array) -> tuple[Array]:
    return (bound.compute_input_gradient(block),)


class Model(Ensemble):
    """A trained ensemble with its preprocessing, stored on the host.

    Create one with `gpubp.train`, `gpubp.load` or `Model.from_thetas`.
    """

    @classmethod
    def from_thetas(
        cls,
        thetas: Sequence[Any],
        classes: Any = None,
        activation: str = "sigmoid",
        loss: str = "logistic",
        multilabel: bool = False,
    ) -> Self:
        """Create a model that applies weight matrices to raw inputs.

        Parameters
        ----------
        thetas : sequence of arrays of shape (s(l+1), s(l) + 1)
            The bias is in column 0.
        classes : sequence, optional
            A label for each output, by default 1 to K as in the course. For a single output, two
            labels, by default 0 and 1.
        activation, loss : str
            The squared and poisson losses make a regression.
        multilabel : bool
            Whether each output is an independent label.

        Raises
        ------
        ValueError
            If the shapes are inconsistent, a weight is not finite, or `classes` does not match.
        """
        thetas = [to_numpy(theta) for theta in thetas]
        params = unroll(thetas)
        checks.check_real(np, "the Thetas", params)
        checks.check_finite(np, "the unrolled Thetas", params)
        width = thetas[0].shape[1] - 1
        architecture = Architecture.make_validated([width, *map(len, thetas)], activation, loss)
        targets = _make_output_targets(len(thetas[-1]), loss, classes, multilabel)
        params = params.astype(np.result_type(params, np.float32))
        return cls(architecture, params, Preprocessor(width), Scaler.make_identity(width), targets)

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Load a safetensors model file. `gpubp.load` also opens .mat files."""
        return cls.unpack(path, *model_file.read_file(path))

    @classmethod
    def unpack(
        cls, path: PathLike, description: dict[str, Any], tensors: model_file.Tensors
    ) -> Self:
        """Create a model from the contents of a model file. Errors name `path`."""
        return cls(**vars(model_file.unpack_ensemble(path, description, tensors)))

    def save(self, path: PathLike) -> None:
        """Write the model as safetensors, atomically.

        Raises
        ------
        ValueError
            If `path` ends in .mat or .onnx.
        OSError
            If `path` cannot be written, or exists and is not a model file.
        """
        model_file.check_name(path)
        model_file.write_file(path, *model_file.pack_ensemble(self))

    def __repr__(self) -> str:
        sizes = "-".join(map(str, self.architecture.layers))
        multiplier = f"{self.members} x " if self.members > 1 else ""
        return f"<gpubp model {multiplier}{sizes}, {self.activation}: {self.targets.describe()}>"

    def __str__(self) -> str:
        return format_model(self)

    def __getstate__(self) -> dict[str, Any]:
        """Return only the dataclass fields, so that a pickle holds no device arrays."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def activation(self) -> str:
        """The activation function of the hidden layers."""
        return self.architecture.activation

    @property
    def loss(self) -> str:
        """The training loss."""
        return self.architecture.loss

    @property
    def task(self) -> str:
        """One of "binary", "multiclass", "multilabel" and "regression"."""
        return self.targets.task

    @property
    def classes(self) -> Array | None:
        """The label of each column of `predict_proba`; None unless each row has one class."""
        return self.targets.classes if self.targets.one_class_per_row else None

    @property
    def positive(self) -> Any:
        """The label of the positive class; None unless there are two classes."""
        if self.classes is None or not self.targets.has_two_classes:
            return None
        return self.classes.tolist()[self.targets.positive_index]

    @property
    def best_threshold(self) -> float | None:
        """The threshold with the best validation F1; None without two classes and validation."""
        thresholds = (self.history.held_out or {}).get("thresholds", {})
        return thresholds.get("best_f1", {}).get("threshold")

    @cached_property
    def predictor(self) -> Predictor:
        """The inference engine. It holds a shallow copy, to avoid a reference cycle."""
        return Predictor(Ensemble(**self.__getstate__()))

    def preprocess_rows(self, X: Any) -> Any:
        """Return the raw inputs of X: a matrix with a column for each of `encoding.input_names`."""
        return self.encoding.transform(read_inputs(X, self.encoding))

    def encode(self, X: Any) -> Array:
        """Convert X, as `predict` takes it, to the input of the ONNX export.

        Returns
        -------
        ndarray of shape (row_count, encoding.width)
            float32, or float64 if a column's values are too large and close for float32.
        """
        matrix, dtype = as_matrix("X", self.preprocess_rows(X)), self.export_dtype
        nbytes = matrix.shape[0] * matrix.shape[1] * dtype.itemsize
        require_memory(nbytes, "the encoded rows", "encode fewer at a time")
        return np.ascontiguousarray(to_numpy(Rows(matrix)[:]), dtype)

    def predict(
        self, X: Any, backend: str | Backend | None = None, *, threshold: float | None = None
    ) -> Array:
        """Predict the targets of each row.

        Parameters
        ----------
        X : array or sparse matrix of shape (row_count, column_count), data frame or path
        backend : str or Backend, optional
            By default the GPU that holds a CuPy input, and otherwise the CPU.
        threshold : float, optional
            For two classes: predict `positive` where its probability is at least this. By default
            the more probable class is predicted.

        Returns
        -------
        array of shape (row_count,) or (row_count, target_count)
            Labels, multilabel indicators or float64 values.

        Raises
        ------
        ValueError
            If X does not match the training columns, is not finite, or overflows the network.
        """
        function = partial(_predict_block, threshold=self.targets.check_threshold(threshold))
        # Labels need float64 only to agree with a threshold on `predict_proba`.
        precise = self.targets.classes is None or threshold is not None
        return self.predictor.apply(function, self.preprocess_rows(X), backend, precise)[0]

    def predict_interval(
        self, X: Any, coverage: float = 0.9, backend: str | Backend | None = None
    ) -> tuple[Array, Array]:
        """Predict bounds that contain the target with the probability `coverage`.

        The probability is the average over rows like the validation rows. X and `backend` are as in
        `predict`.

        Returns
        -------
        lower, upper : arrays shaped like the predictions

        Raises
        ------
        ValueError
            If the model is not a calibrated regression, or `coverage` is not between 0 and 1.
        """
        compute_bounds, matrix = self._make_interval_function(coverage), self.preprocess_rows(X)
        function = partial(_predict_block, threshold=None)
        return compute_bounds(matrix, self.predictor.apply(function, matrix, backend)[0])

    def _make_interval_function(
        self, coverage: float
    ) -> Callable[[Any, Array], tuple[Array, Array]]:
        """Return the function from raw inputs and their predictions to the intervals' bounds."""
        if self.task != "regression":
            raise ValueError(
                f"an interval with coverage={coverage!r} requires a regression, but the model is "
                f"for {self.targets.describe()}"
            )
        checks.check_number("coverage", coverage, positive=True, below=1)
        if (calibration := self.history.calibration) is None:
            raise ValueError(
                "the model has no calibration for prediction intervals, which requires at least "
                f"{MIN_CALIBRATION_ROWS} validation rows; train it again with the default "
                "settings, or with validation"
            )
        minimum = 0 if self.loss == "poisson" else -np.inf
        return partial(calibration.compute_bounds, calibration.find_score_bounds(coverage), minimum)

    def predict_proba(self, X: Any, backend: str | Backend | None = None) -> Array:
        """Predict class probabilities. The parameters are those of `predict`.

        Returns
        -------
        array of shape (row_count, class_count)
            A column for each of `classes`, or for each label of a multilabel model.

        Raises
        ------
        ValueError
            If the model is a regression.
        """
        matrix, width = self.preprocess_rows(X), self.targets.width
        return self.predictor.apply(_predict_block_proba, matrix, backend, values_per_row=width)[0]

    def predict_spread(self, X: Any, backend: str | Backend | None = None) -> Array:
        """Compute the ensemble's standard deviation. The parameters are those of `predict`.

        Returns
        -------
        array, shaped like the predictions
            For a classifier, the deviation of the predicted class's probability.

        Raises
        ------
        ValueError
            If the ensemble size is 1.
        """
        self._require_ensemble()
        return self.predictor.apply(_predict_block_spread, self.preprocess_rows(X), backend)[0]

    def _require_ensemble(self) -> None:
        if self.members == 1:
            raise ValueError("a single network has no spread; train an ensemble, with members > 1")

    def input_gradient(self, X: Any, backend: str | Backend | None = None) -> Array:
        """Compute each row's Jacobian. The parameters are those of `predict`.

        Returns
        -------
        array of shape (row_count, output_count, input_count)
            The derivative of each value or probability with respect to each raw input. With one
            output, such as the second of two classes, the middle axis is dropped.
        """
        matrix, size = self.preprocess_rows(X), self.targets.width * self.encoding.width
        (jacobian,) = self.predictor.apply(
            _differentiate_block, matrix, backend, values_per_row=size
        )
        return jacobian[:, 0] if self.targets.width == 1 else jacobian

    def predict_blocks(
        self,
        X: Any,
        proba: bool = False,
        backend: str | Backend | None = None,
        spread: bool = False,
        *,
        threshold: float | None = None,
        coverage: float | None = None,
    ) -> Iterator[tuple[Array, ...]]:
        """Predict one block of rows at a time, in bounded memory.

        Parameters
        ----------
        X, backend, threshold
            As in `predict`.
        proba, spread : bool
            Whether to add the results of `predict_proba` and of `predict_spread`.
        coverage : float, optional
            Adds the two results of `predict_interval`.

        Yields
        ------
        tuple
            The predictions, the probabilities or None, and then any spread and any bounds.
        """
        threshold = self.targets.check_threshold(threshold)
        compute_bounds = None if coverage is None else self._make_interval_function(coverage)
        if spread:
            self._require_ensemble()

        def predict_block(bound: BoundModel, block: Array) -> list[Array]:
            inputs = bound.scale_inputs(block)
            z = bound.compute_logits(inputs)
            results = [self.targets.decode(bound.xp, z, threshold)]
            if proba:
                results.append(self.targets.compute_probabilities(bound.xp, z))
            if spread:
                results.append(bound.compute_spread(inputs, z))
            return results

        precise = proba or spread or self.targets.classes is None or threshold is not None
        for block, (predictions, *extras) in self.apply_blocks(predict_block, X, backend, precise):
            if compute_bounds:
                extras += compute_bounds(block, predictions)
            yield (predictions, *extras) if proba else (predictions, None, *extras)

    def apply_blocks(
        self, function: BlockFunction, X: Any, backend: str | Backend | None, precise: bool = True
    ) -> Iterator[tuple[Any, Sequence[Array]]]:
        """Yield each consecutive block of X's raw inputs, with its result of `Predictor.apply`."""
        width = self.targets.width
        block_rows, first_row = max(1, _BLOCK_OUTPUTS // width), 0
        reported: set[str] = set()
        for matrix in self.encoding.transform_blocks(read_inputs(X, self.encoding)):
            for start in range(0, matrix.shape[0], block_rows):
                block = matrix[start : start + block_rows]
                yield (
                    block,
                    self.predictor.apply(
                        function, block, backend, precise, width, first_row, reported
                    ),
                )
                first_row += block.shape[0]


def _make_output_targets(width: int, loss: str, classes: Any, multilabel: bool) -> Targets:
    if loss in REGRESSION_LOSSES:
        return make_targets("regression", loss, width)
    if (width == 1 and loss != "softmax") or multilabel:  # a softmax of one output is one class
        task, default_labels = "binary" if width == 1 else "multilabel", np.arange(2)
    else:
        task, default_labels = "multiclass", np.arange(1, width + 1)
    labels = default_labels if classes is None else np.array(list(classes))
    if labels.shape != default_labels.shape or len(set(labels.tolist())) < len(labels):
        raise ValueError(f"classes must list {len(default_labels)} distinct labels, not {labels}")
    return make_targets(task, loss, width, labels)
