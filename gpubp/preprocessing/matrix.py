"""Assembly of the input matrix from a table: in memory, in blocks or in a temporary file."""

import shutil
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from gpubp.preprocessing.encoders import ColumnEncoder
from gpubp.preprocessing.table import Table, format_names
from gpubp.utils.logs import log_message
from gpubp.utils.memory import format_bytes, require_memory

MAX_IN_MEMORY_BYTES = 1 << 28  # of the matrix of a table that is on disk
_CHUNK_CELLS = 1 << 22  # a chunk is written column by column, and then transposed
_TILE_ROWS = 256  # transposed at a time, to fit in the cache
_TRANSPOSE_THREADS = 2  # transposing a chunk takes twice as long as encoding it
_MAX_UNSEEN_PER_BLOCK, _MAX_REPORTED_COLUMNS = 100, 5
_MAX_MISSING_INCREASE = 0.5  # in a column's fraction of missing values, from training to prediction
_MIN_MISSING_ROWS = 100  # to report an empty column that was mostly empty in training too


def _get_matrix_dtype(table: Table, encoders: Sequence[ColumnEncoder]) -> np.dtype:
    """Return the dtype that all inputs share, or else the smallest float that holds them all."""
    source_dtypes = map(table.source.get_dtype, table.source_indices)
    dtypes = {e.get_dtype(dtype) for e, dtype in zip(encoders, source_dtypes, strict=True)}
    return dtypes.pop() if len(dtypes) == 1 else np.result_type(np.float32, *dtypes)


def _log_cells(message: str, cells: dict[str, dict[str, None]]) -> None:
    items = [f"{format_names(list(new), 3)} in column {name!r}" for name, new in cells.items()]
    omitted_count = len(items) - _MAX_REPORTED_COLUMNS
    suffix = f" and values in {omitted_count} more columns" if omitted_count > 0 else ""
    listed = "; ".join(items[:_MAX_REPORTED_COLUMNS])
    log_message(f"{message}: {listed}{suffix}.")


def _log_missing_values(
    encoders: Sequence[ColumnEncoder], missing_counts: Sequence[int], row_count: int
) -> None:
    """Report the columns that are far emptier than they were in training."""
    names_by_message: dict[str, list[str]] = {}
    for encoder, count in zip(encoders, missing_counts, strict=True):
        is_empty = count == row_count
        is_emptier = count / row_count > encoder.missing_fraction + _MAX_MISSING_INCREASE
        if (is_emptier and count > 1) or (is_empty and count >= _MIN_MISSING_ROWS):
            message = "Every cell is missing in" if is_empty else "Most cells are missing in"
            names_by_message.setdefault(message, []).append(encoder.name)
    for message, names in names_by_message.items():
        log_message(f"{message}: {format_names(names)}.")


def _iter_chunks(
    table: Table, encoders: Sequence[ColumnEncoder], dtype: np.dtype
) -> Iterator[np.ndarray]:
    """Yield the transposed matrix in chunks, then log missing and unknown cells."""
    width = sum(encoder.width for encoder in encoders)
    step = min(len(table), max(_TILE_ROWS, _CHUNK_CELLS // width))
    missing_counts = [0] * len(encoders)
    cells_by_message: dict[str, dict[str, dict[str, None]]] = {}  # and then by column
    for row_numbers, get_column in table.iter_blocks():
        parsed_columns = []
        for index, encoder in enumerate(encoders):
            parsed = encoder.parse_column(get_column(index), row_numbers)
            parsed_columns.append((encoder, parsed))
            missing_counts[index] += parsed.missing_count
            for message, cells in (
                ("Categories unseen in training are encoded as unknown", parsed.unseen_categories),
                ("Unparseable cells are read as missing", parsed.imputed_cells),
            ):
                for cell in cells[:_MAX_UNSEEN_PER_BLOCK]:
                    cells_by_message.setdefault(message, {}).setdefault(encoder.name, {})[cell] = (
                        None
                    )
        for start in range(0, len(row_numbers), step):
            row_count = min(step, len(row_numbers) - start)
            # An odd stride avoids cache set conflicts between the columns of a tile.
            stride = (row_count | 64) + 1 if row_count > _TILE_ROWS else row_count
            chunk, offset = np.empty((width, stride), dtype)[:, :row_count], 0
            for encoder, parsed in parsed_columns:
                out = chunk[offset : offset + encoder.width]
                encoder.write_inputs(parsed.slice_rows(start, start + step), out)
                offset += encoder.width
            yield chunk
    _log_missing_values(encoders, missing_counts, max(len(table), 1))
    for message, cells_by_column in cells_by_message.items():
        _log_cells(message, cells_by_column)


def _transpose_chunk(chunk: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write `chunk.T` to the first rows of `out`."""
    for start in range(0, chunk.shape[1], _TILE_ROWS):
        tile = chunk[:, start : start + _TILE_ROWS].T
        out[start : start + len(tile)] = tile
    return out


def _transpose_in_parallel(chunks: Iterator[np.ndarray], out: np.ndarray) -> None:
    """Transpose with a bounded queue, so that the matrix is never in memory twice."""
    from concurrent.futures import Future, ThreadPoolExecutor

    pending: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(_TRANSPOSE_THREADS) as pool:
        for chunk in chunks:
            pending.append(pool.submit(_transpose_chunk, chunk, out))
            out = out[chunk.shape[1] :]
            if len(pending) > _TRANSPOSE_THREADS:
                pending.popleft().result()
        for future in pending:
            future.result()


def iter_matrix_blocks(table: Table, encoders: Sequence[ColumnEncoder]) -> Iterator[np.ndarray]:
    """Yield the matrix in blocks of bounded size. `table` has one column for each encoder."""
    for chunk in _iter_chunks(table, encoders, _get_matrix_dtype(table, encoders)):
        yield _transpose_chunk(chunk, np.empty(chunk.shape[::-1], chunk.dtype))


def build_matrix(table: Table, encoders: Sequence[ColumnEncoder]) -> np.ndarray:
    """Return the whole matrix, memory-mapped if it is large and `table` is on disk."""
    shape = len(table), sum(encoder.width for encoder in encoders)
    dtype = _get_matrix_dtype(table, encoders)
    byte_count = shape[0] * shape[1] * dtype.itemsize
    subject = f"a matrix of {shape[0]:,} rows and {shape[1]:,} inputs"
    if table.on_disk and byte_count > MAX_IN_MEMORY_BYTES:
        directory = tempfile.gettempdir()
        try:
            free_bytes = shutil.disk_usage(directory).free
            if byte_count > free_bytes:
                raise OSError(f"{format_bytes(free_bytes)} is free")
            with tempfile.TemporaryFile() as file:
                for block in iter_matrix_blocks(table, encoders):
                    file.write(block.data)
                file.flush()
                return np.memmap(file, dtype, "r+", shape=shape)
        except OSError as error:
            raise OSError(
                f"{subject} needs {format_bytes(byte_count)} of disk space in {directory} "
                f"({error.strerror or error}); free some, or set TMPDIR to a larger disk"
            ) from error
    require_memory(
        byte_count, subject, "use fewer rows or categories, or train from a Parquet file"
    )
    matrix = out = np.empty(shape, dtype)
    chunks = _iter_chunks(table, encoders, dtype)
    if matrix.size > _CHUNK_CELLS:
        _transpose_in_parallel(chunks, matrix)
    else:
        for chunk in chunks:
            out = _transpose_chunk(chunk, out)[chunk.shape[1] :]
    return matrix
