"""The loss and the metrics on rows that were not trained on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpubp.backends import get_backend
from gpubp.data.dataset import Dataset
from gpubp.distributed.communicator import Communicator
from gpubp.model.metrics import Metrics, compute_metrics
from gpubp.model.targets import Targets
from gpubp.network import units
from gpubp.network.losses import LOSSES
from gpubp.objective.objective import Objective
from gpubp.utils.arrays import Array


@dataclass(frozen=True)
class OutOfFoldEvaluator:
    """Predicts each row by the ensemble member that did not train on it.

    Without `fold_masks` the rows are a holdout set, and the whole ensemble predicts each row.
    """

    objective: Objective  # bound to the rows of `dataset`
    dataset: Dataset
    targets: Targets
    communicator: Communicator
    fold_masks: Array | None = None  # shape (ensemble_size, row_count); True marks a validation row

    @cached_property
    def _validation_set(self) -> Dataset:
        masks = self.fold_masks
        return self.dataset.select_rows(
            None if masks is None else np.flatnonzero(masks.any(axis=0))
        )

    def count_rows(self) -> int:
        """Count the validation rows of all ranks."""
        return self.communicator.locate_rows(len(self._validation_set.y))[1]

    def compute_logits(self, params: Array) -> Array:
        z = self.objective.logits(params)
        if self.fold_masks is None:
            return z.mean(axis=0)
        row_indices, member_indices = np.nonzero(self.fold_masks.T)
        return z[member_indices, row_indices]

    def compute_loss(self, params: Array) -> float:
        """Return the weighted mean loss, without the penalty."""
        if self.fold_masks is None and self.objective.members == 1:
            return self.objective.mean_loss(params)  # which does not store the logits
        return self.compute_loss_from_logits(self.compute_logits(params))

    def compute_loss_from_logits(self, z: Array) -> float:
        y, weights = self._validation_set.y, self._validation_set.weights
        z = z.astype(float)
        Y = self.targets.make_rows(y).make_converter(get_backend("cpu"), z.dtype)(y)
        loss = LOSSES[self.targets.loss]
        with np.errstate(all="ignore"):  # the optimizer reports divergence
            row_losses = units.compute_loss_and_delta(np, loss, z, Y, None)[0][:, 0]
        weights = np.ones(len(z)) if weights is None else weights
        rank_sums = self.communicator.allgather((row_losses @ weights, weights.sum()))
        total_loss, total_weight = np.sum(rank_sums, axis=0)
        return float(total_loss / total_weight)

    def compute_metrics(self, params: Array, class_weights: Array | None) -> Metrics:
        """Return the metrics of `evaluate`, under the rows' weights without `class_weights`."""
        y, weights = self._validation_set.y, self._validation_set.weights
        if weights is not None and class_weights is not None:
            weights = weights / np.where(class_weights > 0, class_weights, 1)[y[:, 0]]
        if all(self.communicator.allgather(weights is None or bool((weights == 1).all()))):
            weights = None
        z = self.compute_logits(params)
        return compute_metrics(self.targets, z, y, weights, self.communicator)
