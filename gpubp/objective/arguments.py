"""Validation of an objective's dtype, rows and sample weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpubp.backends.host import to_numpy
from gpubp.data.rows import Rows, as_matrix, check_finite, is_sparse
from gpubp.distributed.communicator import Communicator
from gpubp.utils import checks
from gpubp.utils.arrays import Array, DType, get_namespace
from gpubp.utils.devices import use_device_of


def resolve_working_dtype(stored: DType, requested: DType) -> DType:
    """Return the requested dtype, or else the smaller float dtype that holds the stored values."""
    if requested is None:
        return np.dtype(np.float32 if np.can_cast(stored, np.float32) else np.float64)
    if np.dtype(requested) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {np.dtype(requested)}")
    return np.dtype(requested)


def validate_rows(
    layers: Sequence[int], X: Any, Y: Any, loss: str, communicator: Communicator
) -> tuple[Rows, Rows]:
    if isinstance(X, Rows) and isinstance(Y, Rows):
        return X, Y
    X, Y = (
        as_matrix("X", X, communicator),
        as_matrix("Y", Y.toarray() if is_sparse(Y) else Y, communicator),
    )
    if Y.ndim == 1 and layers[-1] == 1:
        Y = Y[:, None]
    checks.check_shapes(layers, X.shape, Y.shape)
    check_finite("X", X)
    with use_device_of(Y):
        checks.check_targets(get_namespace(Y), Y, loss)
    return Rows(X), Rows(Y)


def validate_sample_weights(
    weights: Any, rows: int, communicator: Communicator
) -> tuple[Array | None, float]:
    """Return this rank's weights, or None if no rank has any; and m, the sum over all ranks."""
    if not any(communicator.allgather(weights is not None)):
        return None, float(communicator.locate_rows(rows)[1])
    weights = np.ones(rows) if weights is None else to_numpy(weights)
    checks.check_real(np, "sample_weight", weights)
    weights = weights.astype(float)
    checks.check_weights(np, weights, rows)
    m = sum(communicator.allgather(float(weights.sum())))
    checks.check_total_weight(m)
    return weights, m


def make_weight_columns(
    weights: Any, members: int, rows: int, communicator: Communicator
) -> tuple[Array | None, list[float]]:
    """Return one column of weights with a mean of 1, or one for each member; and each one's m."""
    is_per_member = members > 1 and any(communicator.allgather(np.ndim(weights) == 2))
    if is_per_member and np.shape(weights) != (members, rows):
        raise ValueError(
            f"sample_weight has shape {np.shape(weights)}, but {members} members on {rows} rows "
            f"need ({members}, {rows}) or ({rows},)"
        )
    columns = [
        validate_sample_weights(row, rows, communicator)
        for row in (weights if is_per_member else [weights])
    ]
    totals = [m for _, m in columns]
    if columns[0][0] is None:
        return None, totals
    total_row_count = communicator.locate_rows(rows)[1]  # normalized weights cannot overflow
    return np.stack([w * (total_row_count / m) for w, m in columns if w is not None]).T, totals
