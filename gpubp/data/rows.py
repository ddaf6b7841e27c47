"""Lazy row access: a matrix stays in its stored form until a block of rows is requested."""

import os
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np
from array_api_compat import is_cupy_array

from gpubp.backends import Backend, get_backend
from gpubp.backends.base import WorkloadSize
from gpubp.backends.cpu.sparse import SparseMatrix
from gpubp.backends.cuda.limits import MAX_HOST_CONVERSION_BYTES
from gpubp.backends.host import is_on_gpu, to_numpy
from gpubp.distributed.communicator import Communicator
from gpubp.utils import checks
from gpubp.utils.arrays import Array, Function, get_namespace
from gpubp.utils.devices import use_device_of
from gpubp.utils.logs import suppress_messages

_DEFAULT_CACHE_BYTES = 1 << 24
_CONVERSION_FLOPS, _CONVERSION_BYTES = 60, 16  # approximate cost of converting one value
_SPARSE_COST_PER_NONZERO = 16  # in SciPy, relative to one dense value in the BLAS


def is_sparse(matrix: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(matrix)


def estimate_sparse_cost(matrix: Any) -> float:
    """Return the estimated time of a product with `matrix`, relative to a dense product."""
    matrix = matrix.values if type(matrix) is SparseMatrix else matrix
    if not is_sparse(matrix):
        return 1.0
    return min(
        _SPARSE_COST_PER_NONZERO * matrix.nnz / max(matrix.shape[0] * matrix.shape[1], 1), 1.0
    )


def as_matrix(name: str, values: Any, communicator: Communicator | None = None) -> Any:
    """Return `values` as a real NumPy, CuPy or sparse matrix, without a copy if possible."""
    communicator = communicator or Communicator()
    if any(communicator.allgather(isinstance(values, str | os.PathLike))):
        from gpubp.io.read import read_inputs
        from gpubp.preprocessing.preprocessor import Preprocessor

        with suppress_messages(communicator.rank > 0):
            table = read_inputs(values)
            values = Preprocessor.fit(table, gather=communicator.allgather).transform(table)
    if is_sparse(values):
        values = sys.modules["scipy.sparse"].csr_array(values)
    elif is_on_gpu(values) and find_spec("cupy"):
        from gpubp.backends.cuda.transfer import as_cupy

        values = as_cupy(values)
    elif not isinstance(values, np.memmap):
        values = to_numpy(values)
    checks.check_real(np, name, values)
    return values


def check_finite(name: str, matrix: Any, first_row: int = 0) -> None:
    if not is_sparse(matrix):
        with use_device_of(matrix):
            checks.check_finite(get_namespace(matrix), name, matrix, first_row)
    elif (nonfinite := np.flatnonzero(~np.isfinite(matrix.data))).size:
        row = int(np.searchsorted(matrix.indptr, nonfinite[0], side="right")) - 1 + first_row
        column, value = matrix.indices[nonfinite[0]], matrix.data[nonfinite[0]]
        raise ValueError(
            f"{name}[{row}, {column}] is {value}, but NaN and infinity are not allowed"
        )


class Transform(Protocol):
    """Converts a block of stored rows into a network's inputs or targets."""

    @property
    def width(self) -> int:
        """The number of output columns."""

    @property
    def affine(self) -> tuple[Array, Array] | None:
        """The shift and scale if the transform is affine, so sparse rows can stay sparse."""

    def make_converter(self, backend: Backend, dtype: Any) -> Function:
        """Return a recordable function that converts a block on `backend` to `dtype`."""


@dataclass(frozen=True)
class Rows:
    """A selection of rows of a stored matrix, with their transform.

    The values are assumed finite. Indexing returns a dense block in the stored dtype.
    """

    stored: Any  # NumPy, memory-mapped, CuPy or sparse
    index: Array | None = None  # the selected row indices; None selects all
    transform: Transform | None = None  # None only casts the dtype
    max_cache_bytes: float = _DEFAULT_CACHE_BYTES  # the size limit for a cached converted copy

    @property
    def width(self) -> int:
        """The number of columns after the transform."""
        return self.transform.width if self.transform else self.stored.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape[0] if self.index is None else len(self.index), self.width

    def __getitem__(self, rows: Any) -> Array:
        with use_device_of(self.stored):
            block = self.stored[rows if self.index is None else self.index[rows]]
        if is_sparse(block):
            return block.toarray()
        return block if is_cupy_array(block) else np.asarray(block)

    def make_converter(self, backend: Backend, dtype: Any) -> Function:
        """Return the function that converts a block of `get_source(backend)` to `dtype`."""
        if self.transform:
            return self.transform.make_converter(backend, dtype)
        return (lambda block: block) if self.is_ready(dtype) else make_cast(backend, dtype)

    def is_ready(self, dtype: Any) -> bool:
        """Return whether the stored values are usable as `dtype` without conversion."""
        return self.transform is None and self.stored.dtype == dtype

    def get_source(self, backend: Backend) -> Any:
        """Return the stored array if `backend` can slice it directly, else this object."""
        is_native = backend.is_resident(self.stored) or type(self.stored) is SparseMatrix
        return self.stored if is_native and self.index is None else self

    def copy_sparse_rows(self) -> Any:
        """Return the selected rows of a sparse matrix in float64, with duplicate entries summed."""
        copy = self.stored.copy() if self.index is None else self.stored[self.index]
        copy.data = copy.data.astype(np.float64, copy=False)
        copy.sum_duplicates()
        return copy

    @np.errstate(all="ignore")
    def as_sparse(self, backend: Backend, dtype: Any) -> SparseMatrix | None:
        """Return the converted rows in sparse form, or None if dense products are preferable."""
        affine = self.transform.affine if self.transform else None
        densifies = self.transform is not None and affine is None
        if backend.name != "cpu" or estimate_sparse_cost(self.stored) == 1 or densifies:
            return None
        return SparseMatrix.from_csr(self.copy_sparse_rows(), affine, dtype)

    def move_to_backend(self, backend: Backend, dtype: Any) -> Rows:
        """Return these rows on `backend`: converted if that fits in memory, else as stored."""
        sparse = (
            self.stored if type(self.stored) is SparseMatrix else self.as_sparse(backend, dtype)
        )
        if sparse:
            return Rows(sparse)
        row_count, width = self.shape
        nbytes = row_count * width * np.dtype(dtype).itemsize
        is_small = nbytes <= MAX_HOST_CONVERSION_BYTES and isinstance(self.stored, np.ndarray)
        if is_small and backend.name != "cpu" and backend.fits_in_memory(nbytes):
            converted = replace(self, max_cache_bytes=nbytes).move_to_backend(
                get_backend("cpu"), dtype
            )
            if converted.is_ready(dtype) and converted.index is None:
                return Rows(backend.asarray(converted.stored))
        on_backend = self
        is_whole_dense = self.index is None and not is_sparse(self.stored)
        if is_whole_dense and (
            backend.is_resident(self.stored) or backend.fits_in_memory(self.stored.nbytes)
        ):
            on_backend = replace(self, stored=backend.asarray(self.stored))
            if on_backend.is_ready(dtype):
                return on_backend
        source = on_backend.get_source(backend)
        # Copied to the device in every pass.
        is_streamed = source is on_backend and backend.name != "cpu"
        if not (
            row_count
            and (is_streamed or nbytes <= self.max_cache_bytes)
            and backend.fits_in_memory(nbytes)
        ):
            return on_backend

        convert = on_backend.make_converter(backend, dtype)
        cached = backend.xp.empty((row_count, width), dtype=dtype)

        def convert_block(block: Array, target: Array) -> None:
            target[...] = convert(block)

        workload = WorkloadSize(row_count, _CONVERSION_FLOPS * width, _CONVERSION_BYTES * width, 0)
        backend.map_rows(convert_block, [source, cached], workload)
        return Rows(cached)


def make_cast(backend: Backend, dtype: Any) -> Function:
    return lambda block: backend.xp.astype(block, dtype, copy=False)


def take_rows(backend: Backend, source: Any, rows: Array) -> Array:
    """Return the rows of `source` at the indices `rows`, an array on `backend`."""
    if backend.is_resident(source):
        return backend.xp.take(source, rows, axis=0)
    return backend.asarray(source[to_numpy(rows)])
