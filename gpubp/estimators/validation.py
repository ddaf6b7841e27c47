"""Validation of X and y as in scikit-learn, with a shortcut for well-formed numeric input."""

from typing import Any

import numpy as np
from array_api_compat import is_cupy_array
from sklearn.base import BaseEstimator
from sklearn.utils.validation import column_or_1d, validate_data

from gpubp.backends.host import to_numpy
from gpubp.data.rows import is_sparse
from gpubp.model.targets import as_targets
from gpubp.utils.arrays import Array


def _get_matching_matrix(estimator: BaseEstimator, X: Any) -> Any:
    """Return X as a matrix if it is numeric and has the training columns, else None."""
    names = vars(estimator).get("feature_names_in_")
    if hasattr(X, "columns") != (names is not None):
        return None
    if names is not None:
        X = X.to_numpy() if list(X.columns) == names.tolist() and hasattr(X, "to_numpy") else None
    elif type(X) is list:
        X = np.asarray(X)
    if type(X) is not np.ndarray and not is_sparse(X):
        return None
    has_valid_shape = X.shape[1:] == (estimator.n_features_in_,) and X.shape[0]
    return X if has_valid_shape and X.dtype.kind in "biuf" else None


def validate_inputs(estimator: BaseEstimator, X: Any, reset: bool = False) -> Any:
    """Return X as a matrix, which may contain NaN. `reset` stores its columns in the estimator."""
    matrix = None if reset else _get_matching_matrix(estimator, X)
    if matrix is not None:
        return matrix
    if is_cupy_array(X):
        if X.ndim != 2:
            raise ValueError(f"X must have a row per example, but has shape {X.shape}")
        return validate_data(estimator, X, reset=reset, skip_check_array=True)
    matrix = validate_data(estimator, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)
    return X if isinstance(X, np.memmap) and X.dtype == matrix.dtype else matrix


def validate_targets(estimator: BaseEstimator, y: Any, row_count: int) -> Array:
    """Return y on the host, with one dimension if it has one column."""
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None")
    y = to_numpy(y.toarray() if is_sparse(y) else y)
    if y.dtype.kind == "c":
        raise ValueError("Complex data not supported; y must be real")
    return as_targets(column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y, row_count)
