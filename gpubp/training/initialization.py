"""The initial model: its architecture, ensemble size, scalers and weights."""

from dataclasses import replace
from math import sqrt
from numbers import Real
from typing import Any

import numpy as np

from gpubp.backends import Backend
from gpubp.model.history import History
from gpubp.model.model import Model
from gpubp.model.parameters import init_params
from gpubp.model.scaler import Scaler
from gpubp.network.architecture import Architecture
from gpubp.training import defaults
from gpubp.training.config import TrainConfig
from gpubp.training.dataset import SplitDataset
from gpubp.training.input_scaling import fit_input_scaler
from gpubp.training.solver import ResolvedSolver, resolve_solver, select_training_backend
from gpubp.utils import checks
from gpubp.utils.arrays import Array, DType

# Initialization gains between hidden layers, which preserve the variance of the activations.
_GAINS = {"relu": sqrt(2), "identity": 1.0, "tanh": 1.0, "sigmoid": 4.0}
_LOG_EPSILON = 1e-7


def initialize_training(
    dataset: SplitDataset, config: TrainConfig
) -> tuple[Model, ResolvedSolver, Backend]:
    """Resolve every default, and return the initial model with its solver and its backend."""
    warm_start, dtype = config.warm_start, config.working_dtype
    scaler = warm_start.scaler if warm_start else _fit_scaler(dataset, config)
    architecture, ensemble_size = _resolve_architecture(dataset, config, scaler)
    solver = resolve_solver(config, dataset, architecture, ensemble_size, not scaler.affine)
    backend = select_training_backend(config, dataset, architecture, solver)
    if warm_start:
        return prepare_warm_start(warm_start, solver, backend), solver, backend

    targets = dataset.targets
    if config.model.scale and targets.task == "regression":
        targets = targets.replace_scaler(Scaler.fit_targets(dataset.target_moments))
    params = init_ensemble_params(architecture, ensemble_size, solver.seed, dtype)
    history = _make_history(solver, backend)
    model = Model(architecture, params, dataset.preprocessor, scaler, targets, history)
    if model.loss == "poisson":  # counts may be unscaled, so the bias starts at their log mean
        _set_baseline_bias(params, model, dataset)
    return model, solver, backend


def _fit_scaler(dataset: SplitDataset, config: TrainConfig) -> Scaler:
    requested = config.model
    if not requested.scale:
        return Scaler.make_identity(dataset.preprocessor.width)
    # The piecewise-linear encoding is a ReLU layer, so it fits into a ReLU perceptron only.
    is_relu = (requested.activation or defaults.ACTIVATION) == "relu"
    is_default_network = requested.hidden is None and is_relu
    max_bins = 0 if requested.knots is None and not is_default_network else requested.knots
    return fit_input_scaler(dataset, config.working_dtype, max_bins)


def _resolve_architecture(
    dataset: SplitDataset, config: TrainConfig, scaler: Scaler
) -> tuple[Architecture, int]:
    """Return the architecture of one member, and the ensemble size."""
    hidden: Any = config.model.hidden
    activation, ensemble_size = config.model.activation, config.model.members
    warm_start, targets = config.warm_start, dataset.targets
    if warm_start:
        hidden = warm_start.architecture.layers[1:-1] if hidden is None else hidden
        activation, ensemble_size = activation or warm_start.activation, warm_start.members
    elif hidden is None:
        ensemble_size, hidden = defaults.select_ensemble(
            dataset.row_count, targets.width, not scaler.affine, ensemble_size
        )
    hidden = [hidden] if isinstance(hidden, Real | str) else hidden
    sizes = [checks.check_count("each hidden size", size) for size in hidden]
    layers = (scaler.width, *sizes, targets.width)
    architecture = Architecture.make_validated(
        layers, activation or defaults.ACTIVATION, targets.loss
    )
    if warm_start and architecture != warm_start.architecture:
        raise ValueError(
            f"warm_start keeps the model's own architecture, {warm_start.architecture.layers} "
            f"with {warm_start.activation}, not {layers} with {architecture.activation}"
        )
    return architecture, int(ensemble_size or 1)


def init_ensemble_params(
    architecture: Architecture, ensemble_size: int, seed: int, dtype: DType
) -> Array:
    """Concatenate `init_params` for each ensemble member, with the gain of the activation."""
    seeds = np.random.default_rng([seed, 4]).integers(1 << 32, size=ensemble_size - 1).tolist()
    params = np.concatenate(
        [
            init_params(architecture.layers, member_seed, dtype=dtype)
            for member_seed in (seed, *seeds)
        ]
    )
    for ThetaT in architecture.split_by_member(np, params)[1:-1]:
        ThetaT[:, 1:] *= _GAINS[architecture.activation]
        if architecture.activation == "sigmoid":  # whose outputs are centered on 1/2
            ThetaT[:, 0] -= ThetaT[:, 1:].sum(axis=1) / 2
    return params


def make_baseline_params(model: Model, dataset: SplitDataset) -> Array:
    """Return the parameters of the best constant predictor."""
    params = np.zeros_like(model.params)
    _set_baseline_bias(params, model, dataset)
    return params


def _set_baseline_bias(params: Array, model: Model, dataset: SplitDataset) -> None:
    """Set the output biases to the constant logits with the lowest training loss."""
    logits = mean = dataset.target_mean
    if scaler := model.targets.scaler:
        logits = mean = (mean - scaler.shift) * scaler.scale
    if model.loss != "squared":
        logits = np.log(np.maximum(mean, _LOG_EPSILON))
    if model.loss == "logistic":
        logits = logits - np.log(np.maximum(1 - mean, _LOG_EPSILON))
    model.architecture.split_by_member(np, params)[-1][:, 0] = logits


def prepare_warm_start(model: Model, solver: ResolvedSolver, backend: Backend) -> Model:
    """Start a new history, and keep the optimizer state if `solver` can continue from it."""
    can_continue = (
        model.run is not None
        and model.run.method == solver.method
        and "decay_epochs" not in solver.settings  # a decay schedule restarts
        and not model.history.best_iteration  # restored weights do not match the optimizer state
    )
    run = model.run if can_continue else None
    history = _make_history(solver, backend, run.iterations if run else 0)
    history.path, history.best_stage = model.history.path, model.history.best_stage
    history.validation_loss = model.history.validation_loss if run else []
    return replace(model, run=run, history=history)


def replace_optimizer_rate(model: Model, learning_rate: float | None) -> Model:
    """Change the learning rate in the optimizer state, so that a warm start keeps its moments."""
    method: Any = model.run and model.run.method
    current_rate = getattr(method, "learning_rate", None)
    if not (model.run and learning_rate and current_rate) or current_rate == learning_rate:
        return model
    method = replace(method, learning_rate=learning_rate)
    return replace(model, run=replace(model.run, method=method))


def _make_history(solver: ResolvedSolver, backend: Backend, prior_iterations: int = 0) -> History:
    run_settings = {"backend": backend.name, "started_after": prior_iterations}
    return History(solver.serialize_settings() | run_settings)
