"""The row-space solver, for data with far more columns than rows.

The loss depends only on the component of the first layer's weights in the row space of X, and the
L2 penalty drives the orthogonal component to 0. So the rows' coordinates in an orthonormal basis
of that space give an equivalent problem, with at most as many inputs as rows.
"""

from dataclasses import replace

import numpy as np

from gpubp.backends import Backend
from gpubp.data.dataset import Dataset
from gpubp.model.model import Model
from gpubp.model.scaler import Scaler
from gpubp.network import layout
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.training.dataset import SplitDataset
from gpubp.utils.arrays import Array

_MIN_COLUMNS_PER_ROW = 4
# The basis costs one evaluation for every 2 * units rows, and a run takes at least 40 evaluations.
# This limits the basis to half of a run.
_MAX_ROWS_PER_UNIT = 40
_RANK_TOLERANCE = 1e-13  # relative to the largest eigenvalue
_MIN_EIGENVALUE = 1e-100  # avoids a division by zero for constant X


def is_profitable(model: Model, dataset: SplitDataset, backend: Backend) -> bool:
    """Whether this is one network on standardized, wide data in the memory of one process."""
    input_count, unit_count = model.architecture.layers[:2]
    max_rows = min(input_count / _MIN_COLUMNS_PER_ROW, _MAX_ROWS_PER_UNIT * unit_count)
    return (
        1 < dataset.row_count <= max_rows
        and model.members == dataset.communicator.size == 1
        and model.scaler.affine is not None
        and type(dataset.training.X.stored) is np.ndarray
        and backend.name == "cpu"
    )


class RowSpace:
    """`model` and `dataset` are the projected problem; `lift_model` maps its solution back."""

    def __init__(self, model: Model, dataset: SplitDataset, backend: Backend) -> None:
        self._original_model, dtype = model, model.params.dtype

        def scale_rows(subset: Dataset) -> Array:
            """Use float64, since the Gram matrix squares the condition number."""
            rows = replace(subset.X, transform=model.scaler).move_to_backend(backend, np.float64)
            return rows.make_converter(backend, np.float64)(rows[:])

        def replace_inputs(subset: Dataset, coordinates: Array) -> Dataset:
            return Dataset.from_matrix(coordinates.astype(dtype), subset.y, subset.weights)

        def project_holdout(subset: Dataset | None) -> Dataset | None:
            return subset and replace_inputs(subset, scale_rows(subset) @ X.T @ self._coefficients)

        self._X = X = scale_rows(dataset.training)
        eigenvalues, eigenvectors = np.linalg.eigh(X @ X.T)
        is_nonzero = eigenvalues >= _RANK_TOLERANCE * eigenvalues[-1]
        singular_values = np.sqrt(np.maximum(eigenvalues[is_nonzero], _MIN_EIGENVALUE))
        left_vectors, rank = eigenvectors[:, is_nonzero], len(singular_values)
        self._coefficients = left_vectors / singular_values  # the basis is X.T @ coefficients
        self.dataset = replace(
            dataset,
            preprocessor=Preprocessor(rank),
            has_final_inputs=False,
            training=replace_inputs(dataset.training, left_vectors * singular_values),
            validation=project_holdout(dataset.validation),
            test=project_holdout(dataset.test),
        )
        weights = self._coefficients.T @ (X @ _get_input_weights(model))
        projected = _replace_input_weights(model, weights)
        self.model = replace(
            projected, encoding=Preprocessor(rank), scaler=Scaler.make_identity(rank)
        )

    def lift_model(self, model: Model) -> Model:
        """Return the equivalent model on the original inputs, without the optimizer state."""
        weights = self._X.T @ (self._coefficients @ _get_input_weights(model))
        lifted, original = _replace_input_weights(model, weights), self._original_model
        return replace(lifted, encoding=original.encoding, scaler=original.scaler, run=None)


def _get_input_weights(model: Model) -> Array:
    """Return the first layer's weights, of shape (input_count, unit_count)."""
    return layout.split_thetas(np, model.params, model.architecture.layers)[0][1:]


def _replace_input_weights(model: Model, weights: Array) -> Model:
    first, *others = layout.split_thetas(np, model.params, model.architecture.layers)
    arrays = (first[0], weights, *others)
    params = np.concatenate([array.ravel() for array in arrays], dtype=first.dtype)
    layers = (len(weights), *model.architecture.layers[1:])
    return replace(model, architecture=replace(model.architecture, layers=layers), params=params)
