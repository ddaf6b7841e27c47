"""Early stopping, checkpointing, progress reporting and the time limit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from gpubp.data.dataset import Dataset
from gpubp.model.model import Model
from gpubp.optimize.result import Progress
from gpubp.training.checkpoint import Checkpointer
from gpubp.training.early_stopping import EarlyStopping
from gpubp.utils.arrays import Array


@dataclass(frozen=True)
class TrainingCallbacks:
    """The functions are called during the final run, not during the search for lam."""

    early_stopping: EarlyStopping = field(default_factory=EarlyStopping)
    checkpointer: Checkpointer | None = None
    time_limit: float | None = None  # in seconds, for the search and the final run together
    verbose: bool | None = False  # True logs the configuration; None shows a bar on a terminal
    # After each iteration. A true result stops the run.
    on_iteration: Callable[[Progress], Any] | None = None
    # After each iteration: the current model, the validation set, and whether its loss is the best.
    on_validation: Callable[[Model, Dataset, bool], Any] | None = None
    # After each iteration: the run's initial model, the validation logits and their loss.
    on_validation_logits: Callable[[Model, Array, float], Any] | None = None
    # When the run stops: a learning rate at which to continue, or None to finish.
    on_stop: Callable[[Model], float | None] | None = None


@dataclass(frozen=True)
class Deadline:
    """A time limit that starts at construction."""

    time_limit: float | None = None
    start_time: float = field(default_factory=monotonic)

    @property
    def remaining_seconds(self) -> float | None:
        return self.time_limit and max(self.time_limit - (monotonic() - self.start_time), 0)

    @property
    def stop_message(self) -> str:
        return f"The time limit of {self.time_limit:g} s was reached."
