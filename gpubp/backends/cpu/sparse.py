"""Sparse inputs, standardized and multiplied without densification."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpubp.utils.arrays import Array

_MAX_IMPLICIT_OFFSET = 4  # subtracting more after the product would cause cancellation
_BLOCK_ELEMENTS = 1 << 16  # of an outer product, so that it stays in the cache


@dataclass(frozen=True)
class SparseMatrix:
    """A CSR matrix minus an implicit row of offsets, which would make it dense if subtracted.

    It supports the operations of a network's input: row slicing, transposition and products.
    """

    values: Any
    offsets: Array | None = None
    transposed: bool = False
    ndim = 2

    @classmethod
    def from_csr(cls, values: Any, affine: tuple[Array, Array] | None, dtype: Any) -> SparseMatrix:
        """Return (values - shift) * scale. `values` must be float64, and may be overwritten."""
        offsets = None
        if affine:
            shift, scale = affine
            # Such columns have few zeros.
            if (is_large := np.abs(shift * scale) > _MAX_IMPLICIT_OFFSET).any():
                csr_class = type(values)
                values = values - csr_class(np.ones((values.shape[0], 1))) @ csr_class(
                    (is_large * shift)[None]
                )
            values.data *= scale[values.indices]
            offsets = np.where(is_large, 0, shift * scale).astype(dtype)
        values.data = values.data.astype(dtype, copy=False)
        return cls(values, offsets if offsets is not None and offsets.any() else None)

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[::-1] if self.transposed else self.values.shape

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def T(self) -> SparseMatrix:
        return replace(self, transposed=not self.transposed)

    mT = T

    def __getitem__(self, rows: Any) -> SparseMatrix:
        is_all_rows = isinstance(rows, slice) and rows == slice(0, self.shape[0])
        return self if is_all_rows else SparseMatrix(self.values[rows], self.offsets)

    def __matmul__(self, other: Array) -> Array:
        product = (self.values.T if self.transposed else self.values) @ other
        if self.offsets is not None and self.transposed:
            column_sums = other.sum(axis=0)
            block_rows = max(_BLOCK_ELEMENTS // len(column_sums), 1)
            for start in range(0, len(product), block_rows):
                product[start : start + block_rows] -= (
                    self.offsets[start : start + block_rows, None] * column_sums
                )
        elif self.offsets is not None:
            product -= self.offsets @ other
        return product

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        dense = self.values.toarray()
        if self.offsets is not None:
            dense -= self.offsets
        return np.asarray(dense.T if self.transposed else dense, dtype)
