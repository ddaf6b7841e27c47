"""The record of a model's training."""

from dataclasses import dataclass, field
from typing import Any

from gpubp.model.intervals import Calibration


@dataclass
class History:
    """The settings, learning curves and validation metrics of a training run.

    Attributes
    ----------
    settings : dict
        The hyperparameters used, including those chosen by default.
    cost, validation_loss : list of float
        For each iteration, the regularized training cost and the unregularized validation loss.
    best_iteration : int or None
        The iteration whose weights early stopping restored.
    reason, stop : str
        The termination reason, as a keyword and as a sentence.
    path : list of dict
        The regularization path: each step's `lam`, validation `loss`, `training_loss` and last
        `iteration`.
    best_stage : int or None
        The index in `path` of the selected step.
    held_out : dict or None
        The out-of-fold or validation metrics, with the keys of `Evaluation.figures`.
    calibration : Calibration or None
        For a regression's prediction intervals, from the residuals of the same rows.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    cost: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    best_iteration: int | None = None
    reason: str = ""
    stop: str = ""
    path: list[dict[str, Any]] = field(default_factory=list)
    best_stage: int | None = None
    held_out: dict[str, Any] | None = None
    calibration: Calibration | None = field(default=None, repr=False, compare=False)

    @property
    def best_path_loss(self) -> float:
        """The validation loss of the selected step of the search."""
        assert self.best_stage is not None
        return self.path[self.best_stage]["loss"]
