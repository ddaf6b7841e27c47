"""Resolving a `SolverConfig` for one dataset and architecture, and selecting the backend."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from gpubp.backends import Backend
from gpubp.model.history import History
from gpubp.model.model import Model
from gpubp.network.architecture import Architecture
from gpubp.optimize.method import Method
from gpubp.optimize.settings import make_method
from gpubp.training import defaults
from gpubp.training.config import ModelConfig, TrainConfig
from gpubp.training.dataset import SplitDataset
from gpubp.utils import checks

_MINIBATCH_SOLVERS = ("adam", "sgd")
_MINIBATCH_SETTINGS = ("dropout", "batch_size", "learning_rate")  # each implies Adam
_TOL_FACTOR_AFTER_SEARCH = 3  # a table classifier's search ends near the optimum
_MIN_REFIT_ITERATIONS = 6
_TYPICAL_ITERATIONS = 50  # for L-BFGS to converge, and for a search
_FLOPS_PER_WEIGHT = 6  # a multiplication and an addition in each of three matrix products
_MIN_PARAMETER_VECTORS = 12  # that any solver allocates


@dataclass(frozen=True)
class ResolvedSolver:
    """A `SolverConfig` with every default filled in."""

    name: str
    lam: float  # if `searches_lam`, only the fallback for too few validation rows
    max_iter: int
    tol: float | None
    settings: dict[str, Any]  # keywords of `minimize`
    method: Method  # the optimizer with those settings
    seed: int
    ensemble_size: int
    has_default_tol: bool  # if so, an initial plateau does not count as convergence
    searches_lam: bool
    refit_fraction: float
    is_automatic: bool  # whether the defaults determine the architecture and the whole solver
    is_truncated: bool = False  # whether the search set `max_iter`, so reaching it is convergence

    @property
    def iteration_unit(self) -> str:
        return "epoch" if self.name in _MINIBATCH_SOLVERS else "iteration"

    def serialize_settings(self) -> dict[str, Any]:
        """Return the entries of `history.settings`. The keys are part of the file format."""
        return {
            "solver": self.name,
            "lam": self.lam,
            "seed": self.seed,
            "max_iter": self.max_iter,
            "tol": self.tol,
            "members": self.ensemble_size,
        } | {keyword: getattr(self.method, keyword, None) for keyword in self.settings}

    def format_summary(self) -> str:
        batches = f" in batches of {self.method.batch_size}" if self.method.batch_size else ""
        lam = "chosen from the data" if self.searches_lam else f"{self.lam:.3g}"
        return f"{self.name}{batches}, lam {lam}, up to {self.max_iter} {self.iteration_unit}s"

    def apply_search_result(self, history: History) -> ResolvedSolver:
        """Adopt the selected lam, and truncate the final run if the path ended by overfitting.

        The validation loss was measured before convergence, so a long run would overfit as well.
        """
        if not self.searches_lam or history.best_stage is None:
            return self
        solver = replace(self, lam=history.settings["lam"])
        if not self.has_default_tol:
            return solver
        if history.settings["tol"] is None:  # the search selected a fixed iteration count
            max_iter = history.settings["max_iter"]
            return replace(solver, max_iter=max_iter, tol=None, is_truncated=True)
        losses = [step["loss"] for step in history.path]
        path_iterations = history.path[history.best_stage]["iteration"]
        max_iter = max(int(self.refit_fraction * path_iterations), _MIN_REFIT_ITERATIONS)
        if losses[-1] == min(losses) or max_iter >= self.max_iter:
            return solver
        return replace(solver, max_iter=max_iter, is_truncated=True)

    def replace_learning_rate(self, learning_rate: float, max_iter: int) -> ResolvedSolver:
        settings = self.settings | {"learning_rate": learning_rate}
        method: Any = self.method
        method = replace(method, learning_rate=learning_rate)
        return replace(self, max_iter=max_iter, settings=settings, method=method)


def get_searched_lam(model: Model | None) -> float | None:
    """Return the model's lam if a search selected it."""
    if model is None or model.history.best_stage is None:
        return None
    return model.history.settings["lam"]


def _is_automatic(config: TrainConfig) -> bool:
    solver = config.solver
    overrides = solver.max_iter, solver.tol, *solver.settings.values()
    return config.model == ModelConfig() and all(value is None for value in overrides)


def _may_select_linear_model(config: TrainConfig, dataset: SplitDataset) -> bool:
    """Whether X is like embeddings of many classes, for which the search is worth its time."""
    return (
        _is_automatic(config)
        and config.solver.lam is None
        and config.warm_start is None
        and dataset.targets.width >= defaults.MIN_EMBEDDING_OUTPUTS
        and dataset.row_count <= defaults.MAX_EMBEDDING_ROWS
        and dataset.get_input_moments(config.working_dtype).is_dense
    )


def resolve_solver(
    config: TrainConfig,
    dataset: SplitDataset,
    architecture: Architecture,
    ensemble_size: int,
    is_piecewise_linear: bool,
) -> ResolvedSolver:
    """Fill in each value that is None or "auto".

    The search for lam uses L-BFGS, so it precedes Adam only where Adam is the default for a large
    table. On other large data it would take longer than the final run.
    """
    requested, row_count = config.solver, dataset.row_count
    name, max_iter, tol = requested.solver, requested.max_iter, requested.tol
    settings = {key: value for key, value in requested.settings.items() if value is not None}
    if name == "auto" and any(map(settings.get, _MINIBATCH_SETTINGS)):
        name = "adam"
    is_default_for_table = name == "auto" and is_piecewise_linear
    if name == "auto":
        count = defaults.count_multiplications(architecture, row_count, dataset.sparse_cost)
        name = defaults.select_solver(row_count, ensemble_size * count)
        if not is_piecewise_linear and _may_select_linear_model(config, dataset):
            name = "lbfgs"

    lam = get_searched_lam(config.warm_start) if requested.lam is None else requested.lam
    can_search = requested.allow_search and lam is None and not config.warm_start
    searches_lam = can_search and (name == "lbfgs" or is_default_for_table)
    if lam is None:
        lam = defaults.compute_default_lam(architecture, dataset.total_weight)
    has_default_tol = name == "lbfgs" and max_iter is None and tol is None
    if has_default_tol:
        is_near_optimum = searches_lam and is_piecewise_linear and architecture.loss != "squared"
        factor = _TOL_FACTOR_AFTER_SEARCH if is_near_optimum else 1
        tol = defaults.compute_default_tol(dataset.total_weight) * factor
    if name in _MINIBATCH_SOLVERS:
        batch_size = settings.get("batch_size", defaults.compute_batch_size(row_count))
        batch_size = checks.check_count("batch_size", batch_size)
        max_iter = int(
            max_iter or defaults.compute_epoch_count(row_count, batch_size, searches_lam)
        )
        if "learning_rate" not in settings:
            rate = defaults.compute_peak_rate(name, architecture, dataset.sparse_cost)
            settings = {"learning_rate": rate, **defaults.make_decay_settings(max_iter), **settings}
        settings |= {"batch_size": batch_size, "seed": int(config.seed)}
    return ResolvedSolver(
        name=name,
        lam=float(lam),
        max_iter=int(max_iter or requested.default_max_iter or defaults.MAX_ITER[name]),
        tol=None if tol is None else float(tol),
        settings=settings,
        method=make_method(name, settings, row_count),
        seed=int(config.seed),
        ensemble_size=ensemble_size,
        has_default_tol=has_default_tol,
        searches_lam=searches_lam,
        refit_fraction=requested.refit_fraction,
        is_automatic=searches_lam and _is_automatic(config),
    )


def estimate_job_flops(
    dataset: SplitDataset, architecture: Architecture, solver: ResolvedSolver
) -> float:
    """Estimate the size of the search and the final run, by which `backend="auto"` decides."""
    passes = solver.max_iter if solver.tol is None else min(solver.max_iter, _TYPICAL_ITERATIONS)
    if solver.searches_lam:
        passes += ceil(_TYPICAL_ITERATIONS * min(defaults.MAX_SEARCH_ROWS / dataset.row_count, 1))
    count = defaults.count_multiplications(architecture, dataset.row_count, dataset.sparse_cost)
    return passes * _FLOPS_PER_WEIGHT * solver.ensemble_size * count


def select_training_backend(
    config: TrainConfig, dataset: SplitDataset, architecture: Architecture, solver: ResolvedSolver
) -> Backend:
    """Select the backend, and raise MemoryError if the parameters cannot fit in its memory."""
    job_flops = estimate_job_flops(dataset, architecture, solver)
    backend = dataset.communicator.select_backend(
        dataset.training.X.stored, config.backend, config.precision, job_flops=job_flops
    )
    parameter_count = solver.ensemble_size * architecture.size
    backend.require_memory(
        _MIN_PARAMETER_VECTORS * parameter_count * config.working_dtype.itemsize,
        f"a network of {architecture.layers} with {parameter_count:,} parameters",
        "use smaller hidden layers",
    )
    return backend
