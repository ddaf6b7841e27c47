"""Sample weights from an array or from a column of the data."""

from typing import Any

import numpy as np

from gpubp.backends.host import to_numpy
from gpubp.io.read import Data
from gpubp.preprocessing.encoders import NumberEncoder
from gpubp.preprocessing.frames import wrap_matrix
from gpubp.preprocessing.table import Table, TextColumn, get_cell_text
from gpubp.utils import checks
from gpubp.utils.arrays import Array


def read_sample_weights(data: Data, sample_weight: Any) -> Array | None:
    """Return the weights of the labelled rows, given a column name or a weight for every row."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, str):
        return _read_column(data.X, sample_weight)
    weights = to_numpy(sample_weight)
    checks.check_real(np, "sample_weight", weights)
    row_count = data.X.shape[0] if data.labelled is None else len(data.labelled)
    checks.check_weights(np, weights, row_count)
    return (weights if data.labelled is None else weights[data.labelled]).astype(float)


def _read_column(X: Any, name: str) -> Array:
    if not isinstance(X, Table | np.ndarray):
        raise ValueError(f"sample_weight is {name!r}, but X has no named columns; give an array")
    table = X if isinstance(X, Table) else wrap_matrix(X)
    table = table.select_columns(table.get_indices([name], "for sample_weight"))
    blocks = [np.empty(0)]
    for row_numbers, get_column in table.iter_blocks():
        if isinstance(column := get_column(0), TextColumn):
            weights = NumberEncoder(name).parse_text(column)[0][column.codes]
        elif column.dtype.kind in "biuf":
            weights = column.astype(float)
        else:
            weights = np.full(len(column), np.nan)
        for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
            raise ValueError(
                f"the sample_weight column {name!r} has {get_cell_text(column, row)!r} in row "
                f"{row_numbers[row]}, but a weight must be a finite number of at least 0"
            )
        blocks.append(weights)
    return np.concatenate(blocks)
