"""The search for lam along a regularization path, scored by the out-of-fold or validation loss.

Each step warm-starts a few iterations of L-BFGS from the previous one. The best step gives the
final run its lam and its initial weights. The constants were tuned with the benchmarks `accuracy`
and `defaults`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from gpubp.data.dataset import Dataset
from gpubp.model.model import Model
from gpubp.objective.objective import Objective
from gpubp.optimize.driver import minimize
from gpubp.optimize.result import Interrupted, Result
from gpubp.training import defaults
from gpubp.training.adaptive_ridge import compute_penalty_factors, fold_penalty_factors
from gpubp.training.checkpoint import copy_result_to_host
from gpubp.training.context import TrainingContext
from gpubp.training.dataset import SplitDataset, compute_input_moments
from gpubp.training.early_stopping import EarlyStopping
from gpubp.training.evaluator import OutOfFoldEvaluator
from gpubp.training.initialization import init_ensemble_params, make_baseline_params
from gpubp.training.regularization_path import (
    MAX_STEPS,
    ChallengerPath,
    PathStep,
    RegularizationPath,
)
from gpubp.training.solver import ResolvedSolver
from gpubp.utils.arrays import Array
from gpubp.utils.progress import open_progress_bar

_MIN_VALIDATION_ROWS = 20  # below this, lam is set by compute_default_lam
_PIECEWISE_LINEAR_VARIANCE = 1.7  # the total over the inputs that encode one column
_VARIANCE_SAMPLE_ROWS = 1000  # for estimating the variance of standardized inputs
_MIN_VARIANCE = 1e-12  # keeps lam positive for constant inputs or targets
# Fitted noise matters less with more rows, so above this row count the path starts lower.
_SMALL_ROW_COUNT, _INITIAL_LAM_EXPONENT = 300, 1 / 3


def is_search_incomplete(model: Model) -> bool:
    """Whether the model is from a checkpoint that was saved during the search."""
    return bool(model.history.path) and model.history.best_stage is None


def search_lam(
    model: Model,
    solver: ResolvedSolver,
    context: TrainingContext,
    best_params: Array | None = None,
    path_type: Callable[..., RegularizationPath] = RegularizationPath,
) -> Model:
    """Return the model of the best step, with the selected lam in `history.settings`.

    With too few validation rows, return `model` itself. `best_params` comes from a checkpoint.
    """
    dataset, communicator = context.dataset, context.communicator
    if dataset.validation:
        sample = dataset.training.subsample(defaults.MAX_SEARCH_ROWS, solver.seed, communicator)
        weights, fold_masks = sample.weights, None
    else:
        folds = dataset.split.folds
        sample, fold_masks = dataset.training.select_rows(folds.rows), folds.masks[: model.members]
        if sum(communicator.allgather(int(fold_masks.sum()))) < _MIN_VALIDATION_ROWS:
            return model
        # Each ensemble member gives the rows of its own fold, and any later ones, zero weight.
        is_training = ~folds.exclusion_masks[: model.members]
        weights = is_training * (1.0 if sample.weights is None else sample.weights)
        weights = weights if model.members > 1 else weights[0]

    with context.make_objective(replace(sample, weights=weights), model, solver.lam) as objective:
        if dataset.validation:
            holdout = dataset.validation.subsample(
                defaults.MAX_SEARCH_ROWS, solver.seed, communicator
            )
            evaluator = context.get_holdout_evaluator(holdout, model)
        else:
            evaluator = OutOfFoldEvaluator(
                objective, sample, model.targets, communicator, fold_masks
            )
        row_count, total_weight = sample.compute_size(communicator)
        initial_lam = _compute_initial_lam(model, dataset, sample, row_count)
        default_lam = defaults.compute_default_lam(model.architecture, row_count)
        path = path_type(
            initial_lam=initial_lam * total_weight / row_count,
            default_lam=default_lam * total_weight / row_count,
            baseline_loss=objective.mean_loss(make_baseline_params(model, dataset)) / model.members,
            validation_row_count=evaluator.count_rows(),
            is_regression=model.task == "regression",
        )
        lam_scale = sqrt(dataset.total_weight / total_weight)
        search = PathSearch(
            model, best_params, solver, context, path, objective, evaluator, lam_scale
        )
        return search.run_steps()


def _compute_initial_lam(
    model: Model, dataset: SplitDataset, sample: Dataset, row_count: int
) -> float:
    """Estimate the smallest lam at which a network does not fit pure noise, for unit weights.

    The base lam matches the noise of one row; that of a sum grows with sqrt(row_count).
    """
    communicator, mean = dataset.communicator, dataset.target_mean
    target_variance = 1.0 if model.task == "regression" else float(np.mean(mean * (1 - mean)))
    if model.scaler.affine:
        sample = sample.subsample(_VARIANCE_SAMPLE_ROWS, 0, communicator)
        if sample is dataset.training:
            moments = dataset.get_input_moments()
        else:
            moments = compute_input_moments(sample, communicator)
        input_variance = float(np.sum((np.sqrt(moments.variance) * model.scaler.scale) ** 2))
    else:
        input_variance = _PIECEWISE_LINEAR_VARIANCE * len(dataset.preprocessor.input_slices)
    variance = max(input_variance * target_variance, _MIN_VARIANCE)
    noise_lam = defaults.compute_base_lam(model.architecture, variance) * sqrt(row_count)
    return noise_lam * min(_SMALL_ROW_COUNT / row_count, 1) ** _INITIAL_LAM_EXPONENT


@dataclass
class PathSearch:
    """A search in progress. A checkpoint stores only `model` and `best_params`."""

    model: Model  # after the last step, with the optimizer state
    best_params: Array | None
    solver: ResolvedSolver
    context: TrainingContext
    path: RegularizationPath
    objective: Objective
    evaluator: OutOfFoldEvaluator
    lam_scale: float  # from the sample to the whole training set

    @property
    def _steps(self) -> list[PathStep]:
        return self.model.history.path

    def run_steps(self) -> Model:
        """Follow the path to its end or to the deadline, and return the best step's model."""
        context, deadline = self.context, self.context.deadline
        # A checkpoint holds whole steps, so with a checkpointer the deadline never truncates one.
        can_truncate = context.callbacks.checkpointer is None
        try:
            with open_progress_bar(
                MAX_STEPS, "step", context.show_progress, len(self._steps)
            ) as bar:
                while not self.path.should_stop(self._steps):
                    self._run_step(deadline.remaining_seconds if can_truncate else None)
                    bar(f"validation loss {self._steps[-1]['loss']:.4g}")
                    (is_expired,) = self.objective.allreduce_any((deadline.remaining_seconds == 0,))
                    self._save_checkpoint(force=is_expired)
                    if is_expired:
                        return self._build_best_model("time_limit", deadline.stop_message)
        except Interrupted as interruption:
            self._save_checkpoint(force=True)
            interruption.model = replace(self.model, params=interruption.result.params)
            if self._steps:
                interruption.model = self._build_best_model("interrupted", str(interruption))
            raise
        return self._build_best_model()

    def _save_checkpoint(self, force: bool) -> None:
        checkpointer = self.context.callbacks.checkpointer
        if checkpointer and self._steps and (force or checkpointer.is_save_due()):
            checkpointer.save_state(self.model, EarlyStopping(best_params=self.best_params))

    def _prepare_step(self) -> tuple[Array | Result, Array | None]:
        """Return the next step's starting point and its per-feature penalty factors."""
        model = self.model
        if model.run is None:
            return model.params, None
        seed = self.solver.seed + len(self._steps)
        noise = init_ensemble_params(model.architecture, model.members, seed, model.params.dtype)
        if self.path.is_at_baseline(self._steps[-1]):
            return noise, None
        state = model.run.state._replace(params=model.params + self.path.reinit_noise_scale * noise)
        return replace(model.run, state=state), compute_penalty_factors(model)

    def _run_step(self, time_limit: float | None) -> None:
        model, steps, objective = self.model, self._steps, self.objective
        start, penalty_factors = self._prepare_step()
        objective.set_penalty(self.path.compute_next_lam(steps), penalty_factors)
        settings = self.solver.settings if self.solver.name == "lbfgs" else {}
        max_iter = self.path.compute_next_max_iter(steps)
        result = minimize(objective, start, "lbfgs", max_iter, time_limit=time_limit, **settings)
        # Ranks may round differently.
        result = self.context.communicator.broadcast(copy_result_to_host(result))
        iteration_count = result.iterations - (start.iterations if isinstance(start, Result) else 0)
        step = {  # the keys are part of the file format
            "lam": objective.lam,
            "loss": self.evaluator.compute_loss(result.params),
            "training_loss": objective.mean_loss(result.params) / model.members,
            "iteration": iteration_count + (steps[-1]["iteration"] if steps else 0),
        }
        history = replace(model.history, cost=result.history, path=[*steps, step])
        if self.path.find_best_index(history.path) == len(steps):
            self.best_params = result.params
        self.model = replace(model, params=result.params, run=result, history=history)

    def _build_best_model(self, reason: str = "", stop_message: str = "") -> Model:
        """After Ctrl-C the metrics are skipped, so that the call returns at once."""
        best_index, params = self.path.find_best_index(self._steps), self.best_params
        lam = self._steps[best_index]["lam"] * self.lam_scale
        history = replace(
            self.model.history,
            settings=self.model.history.settings | {"lam": lam},
            cost=[],
            best_stage=best_index,
            reason=reason,
            stop=stop_message,
        )
        if reason != "interrupted":
            context, evaluator = self.context, self.evaluator
            history.held_out = evaluator.compute_metrics(params, context.dataset.class_weights)
            if not isinstance(self.path, ChallengerPath):  # whose history is discarded
                history.calibration = context.calibrate_intervals(evaluator, params)
        return fold_penalty_factors(replace(self.model, params=params, run=None, history=history))
