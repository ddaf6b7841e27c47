"""The fitted model, and its weights as scikit-learn's `coefs_` and `intercepts_`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from gpubp.estimators.online_scaler import OnlineScaler
from gpubp.model.model import Model
from gpubp.model.parameters import unroll
from gpubp.model.scaler import Scaler
from gpubp.optimize.minibatch import EpochState
from gpubp.optimize.result import Result
from gpubp.utils import checks
from gpubp.utils.arrays import Array
from gpubp.utils.devices import use_device_of


class _WeightList(list[Array]):
    """Read-only copies of a model's weights. Assigning an item assigns the whole list."""

    def __init__(self, arrays: Iterable[Array], setter: Callable[[list[Array]], None]) -> None:
        super().__init__(arrays)
        self._setter = setter
        for array in self:
            array.flags.writeable = False

    def __setitem__(self, index: Any, value: Any) -> None:
        changed = list(self)
        changed[index] = value
        self._setter(changed)
        super().__setitem__(index, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a plain list, with no reference to the estimator."""
        return list, (list(self),)


def _reset_optimizer(run: Result | None, params: Array) -> Result | None:
    """Return the optimizer state for new weights, keeping only the learning rate schedule."""
    if run is None or not isinstance(run.state, EpochState):
        return None
    moments = tuple(np.zeros_like(params) for _ in run.state.moments)
    state = run.state._replace(params=params, moments=moments, steps=0)
    return replace(run, params=params, state=state, history=[], iterations=0)


class WeightsMixin:
    model_: Model
    _online_scaler: OnlineScaler | None  # None once the scaling is frozen
    _is_float32: bool  # whether the first X was, so that weights and predictions are too

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def _get_model(self) -> Model:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self.model_

    def _cast_output(self, X: Any, values: Array) -> Array:
        """As in scikit-learn, results are float32 where both X and the training data are."""
        dtype = np.float32 if self._is_float32 and X.dtype == np.float32 else np.float64
        with use_device_of(values):
            return values.astype(dtype, copy=False)

    @property
    def coefs_(self) -> list[Array]:
        """Each layer's weights, of shape (fan_in, fan_out), for unscaled data."""
        return self._get_weights("coefs_", slice(1, None))

    @coefs_.setter
    def coefs_(self, coefs: Any) -> None:
        self._set_weights(coefs, self.intercepts_)

    @property
    def intercepts_(self) -> list[Array]:
        """Each layer's biases, for unscaled data."""
        return self._get_weights("intercepts_", 0)

    @intercepts_.setter
    def intercepts_(self, intercepts: Any) -> None:
        self._set_weights(self.coefs_, intercepts)

    def _get_weights(self, name: str, index: int | slice) -> list[Array]:
        thetas = self._get_model().thetas
        dtype = np.float32 if self._is_float32 else np.float64
        arrays = (theta.T[index].astype(dtype) for theta in thetas)
        return _WeightList(arrays, lambda changed: setattr(self, name, changed))

    def _set_weights(self, coefs: Any, intercepts: Any) -> None:
        """The weights apply to raw data, so the model's scalers are removed."""
        model = self._get_model()
        shapes = [[np.shape(array) for array in arrays] for arrays in (coefs, intercepts)]
        expected = [[array.shape for array in arrays] for arrays in (self.coefs_, self.intercepts_)]
        if shapes != expected:
            raise ValueError(
                f"coefs_ and intercepts_ must have the shapes {expected}, not {shapes}"
            )
        thetas = [np.vstack([b, W]).T for W, b in zip(coefs, intercepts, strict=True)]
        params = unroll(thetas).astype(np.float64)
        checks.check_finite(np, "the weights", params)
        scaler, targets = Scaler.make_identity(model.layers[0]), model.targets.replace_scaler(None)
        run = _reset_optimizer(model.run, params)
        self.model_ = replace(model, params=params, scaler=scaler, targets=targets, run=run)
        self._online_scaler = None
