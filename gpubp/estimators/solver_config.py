"""Translating scikit-learn's parameters into a `SolverConfig` and stopping rules."""

from dataclasses import dataclass
from math import inf
from typing import Any

from gpubp.estimators.parameters import MLPParameters, is_auto
from gpubp.network.architecture import Architecture
from gpubp.training import defaults
from gpubp.training.config import SolverConfig
from gpubp.training.dataset import SplitDataset

# scikit-learn's defaults, which define the meaning of some parameters.
_BATCH_SIZE, _ALPHA, _TOL, _MAX_ITER = 200, 1e-4, 1e-4, 200
# Setting one of these implies Adam, which is scikit-learn's default solver.
_RATE_PARAMETERS = ("learning_rate", "learning_rate_init")
_MINIBATCH_PARAMETERS = ("batch_size", "shuffle", "dropout", "beta_1", "beta_2", "epsilon")
_SMALL_ROW_COUNT = 4000  # below this, `train`'s smaller batches would be slower than scikit-learn's
# With fewer rows, one validation fold is too noisy to select alpha.
_MIN_SEARCH_ROWS_REGRESSION, _MIN_SEARCH_ROWS_CLASSIFICATION = 100, 250
# The remaining constants were tuned with the benchmark `defaults`.
_REFIT_FRACTION = 1 / 2
# Under a weak penalty, only a low learning rate keeps a long run from overfitting.
_WEAK_LAM_FRACTION = 0.1  # of the default lam
_LONG_RUN_EPOCHS = 50
_WEAK_LAM_RATE_FACTOR, _CONSTANT_RATE_FACTOR = 1 / 4, 1 / 3  # times the peak of a decay schedule


@dataclass(frozen=True)
class StoppingRules:
    """The rules that `ConvergenceMonitor` applies, in addition to those of `fit_model`."""

    tol: float  # the minimum decrease of the loss that counts as an improvement
    monitors_training_loss: bool  # whether a stall of the training loss stops the run
    max_iter: float = inf  # reaching it warns; infinite for a decay schedule, which must finish
    max_fun: float = inf
    prior_evaluations: int = 0  # in the optimizer state of a warm start
    has_constant_rate: bool = False  # whether `partial_fit` can continue the optimizer
    adaptive_rate: float | None = None  # the initial rate, if a stall reduces it


def _is_any_set(parameters: MLPParameters, *names: str) -> bool:
    return any(getattr(parameters, name) != getattr(MLPParameters, name) for name in names)


def _resolve_auto(value: Any, default: Any) -> Any:
    return default if is_auto(value) else value


def compute_lam_per_alpha(parameters: MLPParameters, row_count: int) -> float:
    """scikit-learn divides the penalty by the batch size, and gpubp by the row count."""
    if parameters.solver == "lbfgs":
        return 1
    return max(row_count / _resolve_auto(parameters.batch_size, _BATCH_SIZE), 1)


def build_solver_config(
    parameters: MLPParameters, network: Architecture, dataset: SplitDataset, is_partial: bool
) -> tuple[SolverConfig, StoppingRules]:
    """`is_partial` means one epoch over a batch."""
    lam, is_weak_lam, row_count = None, False, dataset.row_count
    if is_partial or not is_auto(parameters.alpha):
        lam = _resolve_auto(parameters.alpha, _ALPHA) * compute_lam_per_alpha(parameters, row_count)
        default_lam = defaults.compute_default_lam(network, dataset.total_weight)
        is_weak_lam = lam < _WEAK_LAM_FRACTION * default_lam
    solver = _select_solver(parameters, network, dataset, is_partial or is_weak_lam)
    if solver == "lbfgs":
        return _build_lbfgs_config(parameters, dataset, lam)

    is_constant = is_partial or parameters.warm_start or _is_any_set(parameters, *_RATE_PARAMETERS)
    peak_rate = defaults.compute_peak_rate(solver, network, dataset.sparse_cost)
    if is_constant:
        epoch_count = 1 if is_partial else _resolve_auto(parameters.max_iter, _MAX_ITER)
        rate = _resolve_auto(parameters.learning_rate_init, _CONSTANT_RATE_FACTOR * peak_rate)
        batch_size = _resolve_auto(parameters.batch_size, _BATCH_SIZE)
        settings = {"batch_size": batch_size, "learning_rate": rate}
    else:
        epoch_count, settings = _make_decay_schedule(parameters, row_count, peak_rate, is_weak_lam)
    is_monitored = is_constant or _has_explicit_tol(parameters)
    rules = StoppingRules(
        tol=_resolve_auto(parameters.tol, _TOL),
        monitors_training_loss=is_monitored and not parameters.early_stopping,
        max_iter=epoch_count if is_constant else inf,
        has_constant_rate=is_constant,
        adaptive_rate=settings["learning_rate"] if parameters.learning_rate == "adaptive" else None,
    )
    settings |= _get_minibatch_settings(parameters, solver)
    return SolverConfig(solver, lam, epoch_count, settings=settings), rules


def _has_explicit_tol(parameters: MLPParameters) -> bool:
    return _is_any_set(parameters, "tol", "n_iter_no_change")


def _select_solver(
    parameters: MLPParameters, network: Architecture, dataset: SplitDataset, prefers_adam: bool
) -> str:
    if not is_auto(parameters.solver):
        return parameters.solver
    if prefers_adam or _is_any_set(parameters, *_RATE_PARAMETERS, *_MINIBATCH_PARAMETERS):
        return "adam"
    if _is_any_set(parameters, "max_fun"):
        return "lbfgs"
    count = defaults.count_multiplications(network, dataset.row_count, dataset.sparse_cost)
    return defaults.select_solver(dataset.row_count, count)


def _build_lbfgs_config(
    parameters: MLPParameters, dataset: SplitDataset, lam: float | None
) -> tuple[SolverConfig, StoppingRules]:
    max_iter, has_tol = _resolve_auto(parameters.max_iter, _MAX_ITER), _has_explicit_tol(parameters)
    is_regression, previous = dataset.targets.classes is None, vars(parameters).get("model_")
    min_rows = _MIN_SEARCH_ROWS_REGRESSION if is_regression else _MIN_SEARCH_ROWS_CLASSIFICATION
    config = SolverConfig(
        solver="lbfgs",
        lam=lam,
        max_iter=max_iter if has_tol else None,
        settings={"dropout": parameters.dropout or None},  # so that L-BFGS rejects it by name
        default_max_iter=max_iter,
        allow_search=dataset.row_count >= min_rows,
        refit_fraction=_REFIT_FRACTION,
        allow_row_space=not parameters.warm_start,  # which needs the optimizer state
    )
    return config, StoppingRules(
        tol=_resolve_auto(parameters.tol, _TOL),
        monitors_training_loss=has_tol and not parameters.early_stopping,
        max_iter=max_iter,
        max_fun=parameters.max_fun,
        prior_evaluations=previous.run.evaluations if previous and previous.run else 0,
    )


def _make_decay_schedule(
    parameters: MLPParameters, row_count: int, peak_rate: float, is_weak_lam: bool
) -> tuple[int, dict[str, Any]]:
    """Return the epoch count and the settings of a run whose learning rate decays to 0."""
    is_small = row_count < _SMALL_ROW_COUNT
    batch_size = _BATCH_SIZE if is_small else defaults.compute_batch_size(row_count)
    default_epochs = defaults.compute_epoch_count(row_count, batch_size)
    epoch_count = _resolve_auto(parameters.max_iter, default_epochs)
    if not _has_explicit_tol(parameters):  # max_iter alone is only an upper bound
        epoch_count = min(epoch_count, default_epochs)
    can_overfit = is_weak_lam and default_epochs > _LONG_RUN_EPOCHS
    return epoch_count, {
        "batch_size": _resolve_auto(parameters.batch_size, max(batch_size, _BATCH_SIZE)),
        "learning_rate": _WEAK_LAM_RATE_FACTOR * peak_rate if can_overfit else peak_rate,
        **defaults.make_decay_settings(epoch_count),
    }


def _get_minibatch_settings(parameters: MLPParameters, solver: str) -> dict[str, Any]:
    """Return the parameters that pass unchanged to Adam or SGD."""
    settings = {"shuffle": parameters.shuffle, "dropout": parameters.dropout}
    if solver == "adam":
        betas = {"beta1": parameters.beta_1, "beta2": parameters.beta_2}
        return settings | betas | {"epsilon": parameters.epsilon}
    return settings | {
        "momentum": parameters.momentum,
        "nesterov": parameters.nesterovs_momentum,
        "inverse_power": parameters.power_t if parameters.learning_rate == "invscaling" else 0.0,
    }
