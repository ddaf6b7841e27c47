"""One run of the optimizer, with validation, progress reporting and checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from gpubp.backends.host import to_numpy
from gpubp.data.dataset import Dataset
from gpubp.model.model import Model
from gpubp.objective.objective import Objective
from gpubp.optimize.driver import minimize
from gpubp.optimize.result import Interrupted, Progress, Result
from gpubp.training.checkpoint import copy_result_to_host
from gpubp.training.context import TrainingContext
from gpubp.training.early_stopping import EarlyStopping
from gpubp.training.initialization import make_baseline_params
from gpubp.training.solver import ResolvedSolver
from gpubp.utils.progress import open_progress_bar

# Training can start on a plateau near the constant baseline. While the cost exceeds this fraction
# of the baseline loss, the default tol is multiplied by this factor. A search for lam has already
# left the plateau.
_PLATEAU_COST_FRACTION, _PLATEAU_TOL_FACTOR = 0.8, 0.01


@dataclass
class TrainingRun:
    model: Model  # the initial model; the optimizer continues from any state that it holds
    solver: ResolvedSolver
    context: TrainingContext
    objective: Objective
    early_stopping: EarlyStopping
    # The optimizer and early stopping states after the same iteration, for a checkpoint.
    _snapshot: tuple[Result, EarlyStopping] | None = field(default=None, init=False)

    def optimize_model(self) -> Model:
        """Run until a stopping criterion is met. Ctrl-C raises `Interrupted` with a model."""
        solver, context = self.solver, self.context
        if validation := context.dataset.validation:  # allocate before the optimizer does
            context.get_holdout_evaluator(validation, self.model)
        unit, completed = solver.iteration_unit, self.count_iterations(self.model.run)
        try:
            with open_progress_bar(solver.max_iter, unit, context.show_progress, completed) as bar:
                result = self._minimize_cost(partial(self._handle_iteration, bar))
        except Interrupted as interruption:
            self._save_checkpoint()
            interruption.model = self._build_model(interruption.result, self.early_stopping)
            raise
        if result.reason == "diverged":
            raise ValueError(result.stop)
        if result.reason == "time_limit":  # `minimize` knows only the remaining time
            result = replace(result, stop=context.deadline.stop_message)
        if result.reason == "max_iter" and solver.is_truncated:
            message = "The weights selected on the validation rows were refitted on all rows."
            result = replace(result, reason="converged", stop=message)
        if self.early_stopping.should_stop:
            best = f"{unit} {self.early_stopping.best_iteration}"
            message = f"The validation loss was lowest at {best}, whose weights are kept."
            result = replace(result, reason="early_stopping", stop=message)
        elif result.reason in ("callback", "time_limit"):
            self._save_checkpoint()
        model = self._build_model(result, self.early_stopping)
        if context.communicator.size > 1:  # ranks may round differently, but return one model
            model = replace(model, params=context.communicator.broadcast(model.params))
        return model

    def count_iterations(self, result: Result | None) -> int:
        """Count the iterations that `max_iter` limits, which excludes those before a warm start."""
        return result.iterations - self.model.history.settings["started_after"] if result else 0

    def _minimize_cost(self, callback: Callable[[Progress], bool]) -> Result:
        solver, model = self.solver, self.model

        def continue_run(start: Result | None, tol: float | None, target: float | None) -> Result:
            remaining = solver.max_iter - self.count_iterations(start)
            return minimize(
                self.objective,
                start or model.params,
                solver.name,
                0 if self.early_stopping.should_stop else remaining,
                callback,
                tol=tol,
                target_cost=target,
                time_limit=self.context.deadline.remaining_seconds,
                **solver.settings,
            )

        result = continue_run(model.run, solver.tol, None)
        can_plateau = solver.has_default_tol and model.history.best_stage is None
        if can_plateau and solver.tol and result.reason == "converged":
            baseline = self.objective.mean_loss(make_baseline_params(model, self.context.dataset))
            if result.cost > (plateau_cost := _PLATEAU_COST_FRACTION * baseline):
                result = continue_run(result, _PLATEAU_TOL_FACTOR * solver.tol, plateau_cost)
            if result.reason == "target_cost":
                result = continue_run(result, solver.tol, None)
        return result

    def _handle_iteration(self, advance_bar: Callable[[str], None], progress: Progress) -> bool:
        """Return True to stop the run."""
        callbacks, status = self.context.callbacks, f"cost {progress.cost:.4g}"
        if validation := self.context.dataset.validation:
            status += f", validation {self._evaluate_iteration(validation, progress):.4g}"
        if callbacks.checkpointer:
            self._snapshot = progress.result(), self.early_stopping
            if callbacks.checkpointer.is_save_due():
                self._save_checkpoint()
        advance_bar(status)
        is_stop_requested = callbacks.on_iteration and callbacks.on_iteration(progress)
        return bool(is_stop_requested) or self.early_stopping.should_stop

    def _evaluate_iteration(self, validation: Dataset, progress: Progress) -> float:
        """Return the validation loss, after passing it to early stopping and the callbacks."""
        callbacks, params = self.context.callbacks, progress.params
        evaluator = self.context.get_holdout_evaluator(validation, self.model)
        if callbacks.on_validation_logits:
            z = evaluator.compute_logits(params)
            loss = evaluator.compute_loss_from_logits(z)
            callbacks.on_validation_logits(self.model, z, loss)
        else:
            loss = evaluator.compute_loss(params)
        self.early_stopping = self.early_stopping.record_loss(progress.iteration, loss, params)
        if callbacks.on_validation:
            is_best = self.early_stopping.best_iteration == progress.iteration
            callbacks.on_validation(
                replace(self.model, params=to_numpy(params)), validation, is_best
            )
        return loss

    def _save_checkpoint(self) -> None:
        if (checkpointer := self.context.callbacks.checkpointer) and self._snapshot:
            result, early_stopping = self._snapshot
            checkpointer.save_state(self._build_model(result, early_stopping), early_stopping)

    def _build_model(self, result: Result, early_stopping: EarlyStopping) -> Model:
        restores_best = early_stopping.restores_best
        history = replace(
            self.model.history,
            cost=result.history,
            validation_loss=list(early_stopping.losses),
            best_iteration=early_stopping.best_iteration if restores_best else None,
            reason=result.reason,
            stop=result.stop,
        )
        params = to_numpy(early_stopping.best_params if restores_best else result.params)
        return replace(self.model, params=params, history=history, run=copy_result_to_host(result))
