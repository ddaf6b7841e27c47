"""Class weights, and their product with the sample weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpubp.distributed.communicator import Communicator
from gpubp.utils import checks
from gpubp.utils.arrays import Array


def compute_class_weights(
    class_weight: Any, classes: Array, y: Array, weights: Array | None, communicator: Communicator
) -> Array:
    """Return a weight for each class. `class_weight` is "balanced" or maps labels to weights."""
    labels = classes.tolist()
    if isinstance(class_weight, Mapping):
        if unknown := [label for label in class_weight if label not in labels]:
            raise ValueError(f"class_weight has {unknown[0]!r}, which is not a class of y")
        return np.array(
            [checks.check_number(f"class_weight[{k!r}]", class_weight.get(k, 1)) for k in labels]
        )
    if not isinstance(class_weight, str) or class_weight != "balanced":
        raise ValueError(
            f"class_weight must be 'balanced' or a dict of labels, not {class_weight!r}"
        )
    counts = np.sum(communicator.allgather(np.bincount(y[:, 0], weights, len(labels))), axis=0)
    return counts.sum() / np.count_nonzero(counts) / np.where(counts > 0, counts, np.inf)


def apply_class_weights(
    class_weights: Array | None, y: Array, weights: Array | None = None
) -> Array | None:
    """Return each row's weight: its class weight times its sample weight."""
    if class_weights is None:
        return weights
    return class_weights[y[:, 0]] if weights is None else class_weights[y[:, 0]] * weights
