"""Fitting the input scaler: a piecewise-linear encoding for a table, else standardization."""

import numpy as np

from gpubp.backends.host import to_numpy
from gpubp.model.moments import Moments
from gpubp.model.piecewise_linear import find_numeric_columns, fit_piecewise_linear
from gpubp.model.scaler import Scaler
from gpubp.training.dataset import SplitDataset
from gpubp.utils.arrays import Array, DType

# More bins resolve sharper steps, but each bin costs as much time as a column.
_MIN_BINS, _MAX_BINS, _TOTAL_BINS = 4, 32, 300
_MAX_TABLE_NUMERIC_COLUMNS = 250
_MIN_QUANTILE_ROWS, _MAX_QUANTILE_ROWS, _QUANTILE_VALUES = 500, 20_000, 1 << 23


def fit_input_scaler(dataset: SplitDataset, dtype: DType, max_bins: int | None) -> Scaler:
    """Fit to the training set. `max_bins` is for each numeric column; 0 only standardizes."""
    moments, roles = dataset.get_input_moments(dtype), get_input_roles(dataset)
    moments.check_finite("X")
    if max_bins is None:
        max_bins = _select_bin_count(moments, dataset.sparse_cost)
    if not max_bins or not moments.is_varying.any():
        return Scaler.fit_inputs(moments, is_indicator=np.isin(roles, ("flag", "category")))
    return fit_piecewise_linear(
        moments, *_sample_columns(dataset, find_numeric_columns(moments)), roles, max_bins
    )


def get_input_roles(dataset: SplitDataset) -> list[str]:
    """Return the role of each column of the encoded X."""
    preprocessor = dataset.preprocessor
    if not preprocessor.column_encoders:
        return ["number"] * preprocessor.width
    return [entry.role for entry in preprocessor.inputs]


def _select_bin_count(moments: Moments, sparse_cost: float) -> int:
    """Return 0 for wide, homogeneous inputs such as pixels, embeddings and sparse text."""
    numeric_count = int(find_numeric_columns(moments).sum())
    if sparse_cost < 1 or numeric_count > _MAX_TABLE_NUMERIC_COLUMNS or moments.has_common_unit:
        return 0
    return min(max(_TOTAL_BINS // max(numeric_count, 1), _MIN_BINS), _MAX_BINS)


def _sample_columns(dataset: SplitDataset, column_mask: Array) -> tuple[Array, Array | None]:
    """Return the masked columns and the weights of a sample of all ranks' training rows."""
    communicator = dataset.communicator
    max_rows = max(_QUANTILE_VALUES // len(column_mask), _MIN_QUANTILE_ROWS)
    sample = dataset.training.subsample(min(max_rows, _MAX_QUANTILE_ROWS), 0, communicator)
    values = np.concatenate(communicator.allgather(to_numpy(sample.X[:])[:, column_mask]))
    if sample.weights is None:
        return values, None
    return values, np.concatenate(communicator.allgather(sample.weights))
