"""The base estimator: it builds the arguments of `fit_model`, and sets the fitted attributes."""

import warnings
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning

from gpubp.backends.host import to_numpy
from gpubp.data.keys import RowKeys
from gpubp.data.rows import as_matrix, is_sparse
from gpubp.distributed.communicator import Communicator
from gpubp.estimators.monitor import ConvergenceMonitor, TrainingLog
from gpubp.estimators.online_scaler import OnlineScaler
from gpubp.estimators.parameters import ACTIVATIONS, MLPParameters, is_auto, resolve_seed
from gpubp.estimators.solver_config import build_solver_config, compute_lam_per_alpha
from gpubp.estimators.validation import validate_inputs, validate_targets
from gpubp.estimators.weights import WeightsMixin
from gpubp.model.model import Model
from gpubp.model.targets import Targets
from gpubp.network.architecture import Architecture
from gpubp.objective.arguments import validate_sample_weights
from gpubp.optimize.result import Interrupted
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.training.config import ModelConfig, ReadConfig, SolverConfig, TrainConfig, Validation
from gpubp.training.dataset import Examples, SplitDataset, build_dataset
from gpubp.training.fit import fit_model
from gpubp.training.initialization import replace_optimizer_rate
from gpubp.utils import checks
from gpubp.utils.arrays import Array, DType

_OUTPUT_ACTIVATIONS = {"squared": "identity", "poisson": "exp"}  # scikit-learn's, by loss
_MAX_FLOAT64_MULTIPLICATIONS = 2e6  # up to this problem size, float64 is as fast as float32
_MIN_ROWS_TO_FREEZE_SCALER = 1000  # after a `fit` on fewer rows, `partial_fit` updates the scaler


def check_partial_fit_support(estimator: Any) -> bool:
    if estimator.solver == "lbfgs":
        raise AttributeError("partial_fit requires solver='adam' or 'sgd', not 'lbfgs'")
    return True


class BaseMLP(MLPParameters, WeightsMixin, BaseEstimator):  # type: ignore[misc]
    _training_log: TrainingLog

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, X_val: Any = None, y_val: Any = None
    ) -> Self:
        """Train on X and y. `X_val` and `y_val` replace `validation_fraction`."""
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val must both be given, or both be None")
        if not self.warm_start:
            self.__dict__.pop("model_", None)
        validation = None if X_val is None else (X_val, y_val)
        return self._fit_network(X, y, sample_weight, is_partial=False, validation=validation)

    def predict(self, X: Any) -> Array:
        raise NotImplementedError

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return a classifier's accuracy, or a regressor's R2."""
        predicted = to_numpy(self.predict(X))
        y = to_numpy(y.toarray() if is_sparse(y) else y)
        weights, _ = validate_sample_weights(sample_weight, len(predicted), Communicator())
        return self._compute_score(y, predicted, weights)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validate_targets(self, y: Any, row_count: int) -> Array:
        return validate_targets(self, y, row_count)

    def _infer_targets(self, y: Array, classes: Any) -> Targets:
        raise NotImplementedError

    def _compute_score(self, y: Array, predicted: Array, weights: Array | None) -> float:
        raise NotImplementedError

    def _fit_network(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        is_partial: bool,
        validation: tuple[Any, Any] | None = None,
        classes: Any = None,
    ) -> Self:
        self._validate_parameters()
        previous: Model | None = vars(self).get("model_")
        X = as_matrix("X", validate_inputs(self, X, reset=previous is None))
        y = self._validate_targets(y, X.shape[0])
        hidden, activation = self._validate_hidden_sizes(), ACTIVATIONS[self.activation]
        targets = previous.targets if previous else self._infer_targets(y, classes)
        config = TrainConfig(
            ReadConfig(
                loss=targets.loss,  # with an explicit loss, no outlier is excluded
                class_weight=vars(self).get("class_weight"),
                validation=self._resolve_validation(validation, is_partial),
            ),
            ModelConfig(hidden, activation, scale=self.scale or previous is not None),
            seed=previous.history.settings["seed"] if previous else resolve_seed(self.random_state),
            backend=self.backend,
        )
        dataset = self._build_dataset(X, y, sample_weight, targets, config)
        network = Architecture((X.shape[1], *hidden, targets.width), activation, targets.loss)
        solver, rules = build_solver_config(self, network, dataset, is_partial)

        if previous is None:
            self._training_log, self._is_float32 = TrainingLog(), X.dtype == np.float32
            is_online = self.scale and (is_partial or len(y) < _MIN_ROWS_TO_FREEZE_SCALER)
            self._online_scaler = OnlineScaler().add_batch(dataset) if is_online else None
        monitor = ConvergenceMonitor(self, rules, self._training_log, dataset, self._compute_score)
        solver = monitor.apply_rate_reduction(solver)
        if previous is None:
            config = replace(config, solver=solver, dtype=self._select_dtype(X, hidden, solver))
        else:
            warm_start = self._prepare_warm_start(previous, dataset, solver, is_partial)
            config = replace(config, solver=solver, warm_start=warm_start)
        try:
            self._store_model(fit_model(dataset, config, monitor.make_callbacks()), monitor)
        except Interrupted as interruption:
            self._store_model(interruption.model, monitor)
            raise
        if monitor.exceeded_limit and not is_partial:
            warnings.warn(
                f"{solver.solver} had not converged after {monitor.iteration_count} iterations; "
                f"raise {monitor.exceeded_limit} if the loss is still decreasing",
                ConvergenceWarning,
                stacklevel=3,
            )
        return self

    def _resolve_validation(self, pair: tuple[Any, Any] | None, is_partial: bool) -> Validation:
        if self.early_stopping and is_partial:
            raise ValueError("partial_fit does not support early_stopping=True; set it to False")
        if pair:
            X = validate_inputs(self, pair[0])
            return X, self._validate_targets(pair[1], X.shape[0])
        if not self.early_stopping:
            return None
        return checks.check_number("validation_fraction", self.validation_fraction, positive=True)

    def _build_dataset(
        self, X: Any, y: Array, weights: Any, targets: Targets, config: TrainConfig
    ) -> SplitDataset:
        if self.__sklearn_is_fitted__():
            preprocessor = self.model_.encoding
        elif (names := vars(self).get("feature_names_in_")) is not None:
            preprocessor = Preprocessor.from_column_names(
                names
            )  # so a saved model matches columns by name
        else:
            preprocessor = Preprocessor(X.shape[1])
        weights = np.full(len(y), weights) if isinstance(weights, Real) else weights
        examples = Examples(X, y, weights, targets, lambda *_: preprocessor, RowKeys())
        dataset = build_dataset(examples, config)
        if dataset.validation and len(dataset.validation.y) < 2:
            raise ValueError(
                "The validation set is too small. Increase validation_fraction or the size of "
                "your data set, or set early_stopping=False"
            )
        return dataset

    def _select_dtype(self, X: Any, hidden: tuple[int, ...], solver: SolverConfig) -> DType:
        if not is_auto(self.dtype):
            return self.dtype
        is_small = X.shape[0] * X.shape[1] * max(sum(hidden), 1) <= _MAX_FLOAT64_MULTIPLICATIONS
        # After a search, the default tol stops far above the precision of float32.
        has_loose_tol = solver.allow_search and solver.lam is None and solver.max_iter is None
        needs_float64 = X.dtype != np.float32 and not has_loose_tol
        return np.float64 if is_small and needs_float64 else np.float32

    def _prepare_warm_start(
        self, model: Model, dataset: SplitDataset, solver: SolverConfig, is_partial: bool
    ) -> Model:
        if is_partial and self._online_scaler:
            self._online_scaler = self._online_scaler.add_batch(dataset)
            model = self._online_scaler.rescale_model(model)
        if is_partial and model.run:  # the optimizer would copy the cost history for every batch
            model = replace(model, run=replace(model.run, history=[], iterations=0))
        return replace_optimizer_rate(model, solver.settings.get("learning_rate"))

    def _store_model(self, model: Model, monitor: ConvergenceMonitor) -> None:
        log, history = monitor.log, model.history
        self.loss_ = log.losses[-1] if log.losses else model.run and model.run.cost
        # The optimizer state is several times the size of the model, so keep it only if usable.
        if not (self.warm_start or monitor.rules.has_constant_rate):
            model = replace(model, run=None)
        self.model_ = model
        lam_per_alpha = compute_lam_per_alpha(self, monitor.dataset.row_count)
        self.alpha_ = history.settings["lam"] / lam_per_alpha
        self.n_iter_, self.t_ = monitor.iteration_count, log.seen_row_count
        self.n_layers_, self.n_outputs_ = len(model.layers), model.layers[-1]
        self.out_activation_ = _OUTPUT_ACTIVATIONS.get(model.loss, model.loss)
        self.loss_curve_, self.validation_scores_ = log.losses, log.validation_scores or None
        self.best_loss_ = None if history.best_iteration else log.best_loss
        self.best_validation_score_ = log.best_validation_score if history.best_iteration else None
