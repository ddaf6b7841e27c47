"""`gpubp.MLPRegressor`."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if

from gpubp.distributed.communicator import Communicator
from gpubp.estimators.base import BaseMLP, check_partial_fit_support
from gpubp.estimators.validation import validate_inputs
from gpubp.model.targets import Targets
from gpubp.model.task_inference import infer_targets
from gpubp.utils import checks
from gpubp.utils.arrays import Array

_LOSSES = {"squared_error": "squared", "poisson": "poisson"}


@dataclass(eq=False, repr=False, init=False)
class _LossParameter:
    """A separate base class, so that `loss` is the first parameter, as it is in scikit-learn."""

    loss: str = "squared_error"


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, BaseMLP, _LossParameter):  # type: ignore[misc]
    """A multilayer perceptron with the parameters of `sklearn.neural_network.MLPRegressor`.

    A parameter at "auto" is selected from the data. It adds `backend`, `dropout`, `scale` and
    `dtype`; `model_` is the fitted `gpubp.Model`. docs/scikit-learn.md lists every difference.
    """

    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"

    score = BaseMLP.score

    @available_if(check_partial_fit_support)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch on these rows."""
        return self._fit_network(X, y, sample_weight, is_partial=True)

    def predict(self, X: Any) -> Array:
        """Return a value, or a row of values, for each row of X."""
        model, X = self._get_model(), validate_inputs(self, X)
        return self._cast_output(X, model.predict(X))

    def _validate_targets(self, y: Any, row_count: int) -> Array:
        y = super()._validate_targets(y, row_count)
        if y.dtype.kind == "O":
            y = y.astype(np.float64)
            checks.check_finite(np, "y", y)
        checks.check_real(np, "y", y)
        return y

    def _infer_targets(self, y: Array, classes: Any) -> Targets:
        checks.check_name("loss", self.loss, _LOSSES)
        return infer_targets(y, "regression", None, None, Communicator(), _LOSSES[self.loss])

    def _compute_score(self, y: Array, predicted: Array, weights: Array | None) -> float:
        is_numeric_vector = y.ndim == 1 and y.shape == predicted.shape and y.dtype.kind in "iuf"
        if is_numeric_vector and np.isfinite(y).all():
            y = y.astype(np.float64)
            variance = np.average((y - np.average(y, weights=weights)) ** 2, weights=weights)
            if variance > 0:
                return float(1 - np.average((y - predicted) ** 2, weights=weights) / variance)
        return float(r2_score(y, predicted, sample_weight=weights))  # slower, due to validation
