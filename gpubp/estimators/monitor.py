"""Training callbacks for scikit-learn's loss curve, stopping criteria and adaptive rate."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

import numpy as np

from gpubp.estimators.solver_config import StoppingRules
from gpubp.model.model import Model
from gpubp.optimize.result import Progress
from gpubp.training.callbacks import TrainingCallbacks
from gpubp.training.config import SolverConfig
from gpubp.training.dataset import SplitDataset
from gpubp.training.early_stopping import EarlyStopping
from gpubp.utils.arrays import Array

_RATE_DIVISOR, _MIN_RATE = 5, 1e-6  # of learning_rate="adaptive", as in scikit-learn


@dataclass
class TrainingLog:
    """The state that persists across warm starts and calls of `partial_fit`."""

    losses: list[float] = field(default_factory=list)
    validation_scores: list[float] = field(default_factory=list)
    best_validation_score: float | None = None  # at the lowest validation loss
    seen_row_count: int = 0
    best_loss: float = inf
    stall_count: int = 0  # iterations since the training loss last decreased by tol
    rate_divisor: float = 1.0  # of an adaptive learning rate


@dataclass
class ConvergenceMonitor:
    """The callbacks of one call of `fit` or `partial_fit`."""

    estimator: Any
    rules: StoppingRules
    log: TrainingLog
    dataset: SplitDataset
    compute_score: Callable[[Array, Array, Array | None], float]  # of y, predictions and weights
    iteration_count: int = 0
    exceeded_limit: str | None = None  # "max_iter" or "max_fun", if reached before convergence
    _best_validation_loss: float = inf

    def apply_rate_reduction(self, solver: SolverConfig) -> SolverConfig:
        """Start at the adaptive learning rate that earlier calls reached."""
        if self.rules.adaptive_rate is None:
            self.log.stall_count = 0
            return solver
        rate = self.rules.adaptive_rate / self.log.rate_divisor
        return replace(solver, settings=solver.settings | {"learning_rate": rate})

    def make_callbacks(self) -> TrainingCallbacks:
        patience = self.estimator.n_iter_no_change + 1 if self.estimator.early_stopping else None
        return TrainingCallbacks(
            early_stopping=EarlyStopping(patience, self.rules.tol),
            on_iteration=self._record_iteration,
            on_validation_logits=self._record_validation,
            on_stop=self._handle_stop,
        )

    @property
    def _has_stalled(self) -> bool:
        return self.log.stall_count > self.estimator.n_iter_no_change

    def _record_iteration(self, progress: Progress) -> bool:
        """Return True to stop the run."""
        log, loss = self.log, progress.cost
        self.iteration_count += 1
        log.losses.append(loss)
        log.seen_row_count += self.dataset.row_count
        if self.rules.monitors_training_loss:
            has_improved = loss <= log.best_loss - self.rules.tol
            log.stall_count = 0 if has_improved else log.stall_count + 1
        log.best_loss = min(log.best_loss, loss)
        if self.estimator.verbose:
            print(f"Iteration {len(log.losses)}, loss = {loss:.8f}")
        # An optimizer that continues from a warm start also counts its earlier evaluations.
        is_continued = progress.iteration > self.iteration_count
        prior_evaluations = self.rules.prior_evaluations if is_continued else 0
        if progress.evaluations - prior_evaluations >= self.rules.max_fun:
            self.exceeded_limit = "max_fun"
        return self.exceeded_limit is not None or self._has_stalled

    def _record_validation(self, model: Model, z: Array, loss: float) -> None:
        targets, validation = model.targets, self.dataset.validation
        assert validation is not None
        predicted = targets.decode(np, z) if targets.classes is None else targets.predict_codes(z)
        y = validation.y.reshape(predicted.shape)
        score = self.compute_score(y, predicted, validation.weights)
        self.log.validation_scores.append(score)
        if loss < self._best_validation_loss:
            self._best_validation_loss, self.log.best_validation_score = loss, score

    def _handle_stop(self, model: Model) -> float | None:
        """Return the reduced learning rate if an adaptive run has stalled."""
        log, rules, reason, rate = self.log, self.rules, model.history.reason, None
        is_stalled = reason == "early_stopping" or self._has_stalled
        if (
            is_stalled
            and rules.adaptive_rate
            and rules.adaptive_rate / log.rate_divisor > _MIN_RATE
        ):
            log.rate_divisor, log.stall_count = _RATE_DIVISOR * log.rate_divisor, 0
            rate = rules.adaptive_rate / log.rate_divisor
        can_improve = (rate or reason == "max_iter") and log.best_loss > rules.tol
        if can_improve and self.iteration_count >= rules.max_iter:
            self.exceeded_limit = "max_iter"
        return rate
