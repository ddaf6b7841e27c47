"""The state that the search for lam and the final run share."""

from copy import copy
from dataclasses import replace

from gpubp.backends import Backend
from gpubp.data.dataset import Dataset
from gpubp.model.intervals import Calibration
from gpubp.model.model import Model
from gpubp.model.scaler import Scaler
from gpubp.objective.objective import Objective
from gpubp.training.calibration import fit_calibration
from gpubp.training.callbacks import Deadline, TrainingCallbacks
from gpubp.training.dataset import SplitDataset
from gpubp.training.evaluator import OutOfFoldEvaluator
from gpubp.utils.arrays import Array


class TrainingContext:
    def __init__(
        self, dataset: SplitDataset, backend: Backend, callbacks: TrainingCallbacks
    ) -> None:
        self.dataset, self.backend, self.callbacks = dataset, backend, callbacks
        self.communicator = dataset.communicator
        self.deadline = Deadline(callbacks.time_limit)
        self.show_progress = False if self.communicator.rank else callbacks.verbose
        self._evaluator: OutOfFoldEvaluator | None = None
        self._evaluator_scaler: Scaler | None = None

    def make_objective(self, dataset: Dataset, model: Model, lam: float) -> Objective:
        """Scale the rows for the model, and transfer them to the backend."""
        return Objective(
            model.architecture.layers,
            replace(dataset.X, transform=model.scaler),
            model.targets.make_rows(dataset.y),
            lam,
            model.activation,
            model.loss,
            self.backend,
            sample_weight=dataset.weights,
            members=model.members,
            dtype=model.params.dtype,
            comm=self.communicator.comm,
        )

    def get_holdout_evaluator(self, holdout: Dataset, model: Model) -> OutOfFoldEvaluator:
        """Return an evaluator, which is cached until the rows or the model's scaler change."""
        cached = self._evaluator
        if cached and cached.dataset is holdout and self._evaluator_scaler is model.scaler:
            return cached
        del cached  # so that its device memory is free before the next allocation
        self.close()
        objective = self.make_objective(holdout, model, 0)
        self._evaluator = OutOfFoldEvaluator(objective, holdout, model.targets, self.communicator)
        self._evaluator_scaler = model.scaler
        return self._evaluator

    def calibrate_intervals(
        self, evaluator: OutOfFoldEvaluator, params: Array
    ) -> Calibration | None:
        """Fit a regression's prediction intervals to the evaluator's residuals."""
        dataset = self.dataset
        if dataset.targets.task != "regression" or not dataset.examples.calibrates_intervals:
            return None
        return fit_calibration(evaluator, params, dataset.has_final_inputs)

    def exclude_checkpoints(self) -> TrainingContext:
        """Return a context for work that a resumed job repeats from its start.

        With a checkpointer it has no deadline, since a short one would prevent any progress.
        """
        if self.callbacks.checkpointer is None:
            return self
        self.close()
        context = copy(self)
        context.callbacks = replace(self.callbacks, checkpointer=None)
        context.deadline = Deadline(None)
        return context

    def close(self) -> None:
        if self._evaluator:
            self._evaluator.objective.close()
        self._evaluator = None
