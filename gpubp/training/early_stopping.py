"""Early stopping on the validation loss."""

from dataclasses import dataclass, replace
from math import inf

from gpubp.utils.arrays import Array


@dataclass(frozen=True)
class EarlyStopping:
    """The stopping criterion and its state."""

    patience: float | None = None  # iterations without improvement; None only records the losses
    min_delta: float = 0.0  # the minimum decrease of the loss that counts as an improvement
    losses: tuple[float, ...] = ()
    best_loss: float = inf
    best_iteration: int = 0
    best_params: Array | None = None
    stall_count: int = 0  # iterations since the last improvement

    @property
    def should_stop(self) -> bool:
        return self.patience is not None and self.stall_count >= self.patience

    @property
    def restores_best(self) -> bool:
        """Whether `best_params` replaces the last iteration's parameters."""
        return self.patience is not None and self.best_params is not None

    def record_loss(self, iteration: int, loss: float, params: Array) -> EarlyStopping:
        stall_count = 0 if loss < self.best_loss - self.min_delta else self.stall_count + 1
        updated = replace(self, losses=(*self.losses, loss), stall_count=stall_count)
        if loss < self.best_loss:
            return replace(updated, best_loss=loss, best_iteration=iteration, best_params=params)
        return updated
