"""Row keys: the group and the time of each row, which constrain the splits."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpubp.backends.base import split_range
from gpubp.backends.host import to_numpy
from gpubp.data.rows import Rows, is_sparse
from gpubp.distributed.communicator import Communicator
from gpubp.preprocessing import cells
from gpubp.preprocessing.dates import DateEncoder
from gpubp.preprocessing.encoders import ColumnEncoder, NumberEncoder
from gpubp.preprocessing.frames import to_table_or_matrix
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.preprocessing.table import Column, Table, TextColumn, to_text, truncate_text
from gpubp.utils.arrays import Array
from gpubp.utils.logs import suppress_messages

MISSING_HASH = 0
_HASH_BLOCK_VALUES = 1 << 18


class RowKeys(NamedTuple):
    """The keys of one MPI rank's rows. Without any, the rows are independent."""

    groups: Array | None = None  # uint64; rows with equal values stay in one fold
    time: Array | None = None  # float64; validation rows have larger values than training rows
    scope: str = ""  # describes the validation rows, as in "new values of 'patient'"

    def select_rows(self, rows: Array | slice | None) -> RowKeys:
        groups, time = (key if key is None or rows is None else key[rows] for key in self[:2])
        return RowKeys(groups, time, self.scope)


def hash_column(column: Column) -> Array:
    """Return a uint64 for each cell that is equal on all ranks; MISSING_HASH for a missing one."""
    if isinstance(column, TextColumn):
        from mmh3 import hash64

        texts = (value.strip() for value in column.values)
        hashes = [
            MISSING_HASH
            if text in cells.MISSING_TOKENS
            else hash64(text.encode(errors="replace"), signed=False)[0]
            for text in texts
        ]
        return np.array(hashes, np.uint64)[column.codes]
    values = column if column.ndim == 1 else column[:, 0]
    dtype = "M8[us]" if values.dtype.kind == "M" else np.float64
    return np.where(values != values, MISSING_HASH, mix_bits(~values.astype(dtype).view(np.uint64)))


def mix_bits(words: Array) -> Array:
    """A bijection of uint64 in which each output bit depends on many input bits."""
    words = (words ^ (words >> 32)) * 0x9E3779B97F4A7C15
    return words ^ (words >> 29)


def hash_rows(X: Table | Rows) -> Array:
    """Return a uint64 for each row, which is equal for equal rows."""
    return np.concatenate([np.empty(0, np.uint64), *_iter_row_hashes(X)])


def _iter_row_hashes(X: Table | Rows) -> Iterator[Array]:
    if isinstance(X, Table):
        for row_numbers, get_column in X.iter_blocks():
            hashes = np.zeros(len(row_numbers), np.uint64)
            for index in range(len(X.names)):
                hashes = mix_bits(hashes) + hash_column(get_column(index))
            yield hashes
    elif is_sparse(X.stored):
        matrix = X.copy_sparse_rows()
        terms = mix_bits(hash_column(matrix.data) + matrix.indices.astype(np.uint64))
        totals = np.cumsum(np.insert(terms * (matrix.data != 0), 0, 0))
        yield np.diff(totals[matrix.indptr])
    else:
        factors = None
        for block in split_range(0, X.shape[0], max(_HASH_BLOCK_VALUES // max(X.width, 1), 1)):
            words: Array = np.ascontiguousarray(to_numpy(X[block])).view(np.uint8)
            words = words if words.shape[1] % 4 else words.view(np.uint32)
            if factors is None:
                factors = np.random.default_rng(0).integers(
                    1 << 64, size=words.shape[1], dtype="u8"
                )
            yield np.einsum("ij,j->i", words, factors)


def select_key_column(parameter: str, value: Any, X: Any, row_mask: Array | None) -> Table:
    """Return a table of the one column that `value` names or holds.

    `row_mask` selects the rows of an array that remain in X; None selects all.
    """
    if isinstance(value, str):
        if not isinstance(X, Table):
            raise ValueError(
                f"{parameter}={value!r} is a column name, but X has no named columns; "
                "give an array with a value for each row"
            )
        return X.select_columns(X.get_indices([value], f"for {parameter}"))
    values = np.array(value, object) if isinstance(value, list | tuple) else to_numpy(value)
    row_count = X.shape[0] if row_mask is None else len(row_mask)
    if values.shape != (row_count,):
        actual = f"an array of shape {values.shape}" if values.ndim else repr(value)
        raise ValueError(
            f"{parameter} must be a column name or an array of shape ({row_count},), not {actual}"
        )
    table = to_table_or_matrix({parameter: values})
    return table if row_mask is None else table[row_mask]


def read_groups(column: Table) -> Array:
    """Hash the text of each cell, so that the dtype of a block does not matter."""
    blocks = (hash_column(to_text(get_column(0))) for _, get_column in column.iter_blocks())
    return np.concatenate([np.empty(0, np.uint64), *blocks])


def parse_times(column: Table, encoder: ColumnEncoder) -> Array:
    """Return the numbers or Unix times of a table of one column, with NaN for a missing one."""
    blocks = [np.empty(0)]
    for row_numbers, get_column in column.iter_blocks():
        parsed = encoder.parse_column(get_column(0), row_numbers)
        is_missing = False if parsed.missing_mask is None else parsed.missing_mask
        blocks.append(np.where(is_missing, np.nan, parsed.values.astype(float)))
    return np.concatenate(blocks)


def read_times(column: Table, date_order: str | None, communicator: Communicator) -> Array:
    """Infer the type of the column, as for an input, and parse it. Other text gives NaN."""
    try:
        with suppress_messages(True):
            fitted = Preprocessor.fit(column, gather=communicator.allgather, date_order=date_order)
    except ValueError as error:
        if not str(error).startswith("no column is left"):
            raise ValueError(f"time is invalid: {error}") from None
        return np.full(len(column), np.nan)
    [encoder] = fitted.column_encoders
    if isinstance(encoder, DateEncoder | NumberEncoder):
        return parse_times(column, encoder)
    return np.full(len(column), np.nan)


def check_keys(
    parameter: str, column: Table, keys: Array, is_invalid: Array, communicator: Communicator
) -> None:
    """Raise on every rank if a key is invalid, or if all rows have the same one."""
    invalid_rows = np.flatnonzero(is_invalid)
    row = int(invalid_rows[0]) if len(invalid_rows) else 0
    text = next(column[row : row + 1].iter_text_rows(), ("",))[0]
    local = int(column.rows[row]) + 1 if len(invalid_rows) else 0, truncate_text(text)
    source = parameter if column.names == (parameter,) else f"{parameter}={column.names[0]!r}"
    expected = "a group" if parameter == "groups" else "a date or a number"
    for row_number, cell in communicator.allgather(local):
        if row_number:
            raise ValueError(
                f"{source} has {repr(cell) if cell else 'no value'} in row {row_number}; "
                f"give every row {expected}"
            )
    extremes = communicator.allgather([keys.min(), keys.max()] if len(keys) else [])
    if len({key for pair in extremes for key in pair}) < 2:
        cell = max(communicator.allgather(local[1]))
        raise ValueError(f"{source} is {cell!r} in every row, but a split requires two values")
