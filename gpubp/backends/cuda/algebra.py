"""Products, sums and concatenation in forms that a CUDA graph can capture.

CuPy's matmul and its concat of many arrays cannot be captured, and its sum along an axis of a tall
matrix uses few threads. This module does not import CuPy, so it can be tested on a CPU's BLAS.
"""

from collections.abc import Callable, Sequence
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gpubp.backends.cuda import estimates
from gpubp.backends.cuda.limits import MAX_ELEMENTS
from gpubp.utils.arrays import Array, Function, Fuse, Namespace

_CACHED_ONES = 1 << 18  # a longer sum makes its own vector of ones


class Operand(NamedTuple):
    """A matrix in the BLAS's terms: column-major memory, and perhaps transposed."""

    array: Array
    transposed: bool
    leading: int  # the leading dimension, in elements
    stride: int  # elements between the matrices of a stack; 0 if one is broadcast


class Kernels(NamedTuple):
    """The device's operations, from which the namespace's functions are built."""

    # gemm(m, n, k, A, B, C, count) sets each of `count` m x n matrices C to A B.
    gemm: Callable[[int, int, int, Operand, Operand, Operand, int], None]
    fuse: Fuse
    copy_arrays: Callable[[Sequence[Array], Sequence[Array]], None]
    compute_partial_products: Callable[[Sequence[tuple[Array, Array]]], Array | None]
    invert_symmetric: Function


def _make_transposed_operand(x: Array) -> Operand:
    """Return x' as an operand: a row-major matrix is its transpose in column-major order."""
    stride = x.strides[0] // x.itemsize if x.ndim == 3 and x.shape[0] > 1 else 0
    for transposed, order in ((False, 1), (True, -1)):
        (count, length), (outer, inner) = x.shape[-2:][::order], x.strides[-2:][::order]
        # The stride of an axis of length 1 is arbitrary.
        leading, remainder = divmod(outer, x.itemsize) if count > 1 else (length, 0)
        is_contiguous = (length == 1 or inner == x.itemsize) and not remainder
        if is_contiguous and length <= leading <= MAX_ELEMENTS and stride >= 0:
            return Operand(x, transposed, leading, stride)
    return _make_transposed_operand(x.copy(order="C"))


def _sum_last_axis(xp: Namespace, x: Array) -> Array:
    return xp.sum(x, axis=-1, keepdims=True)


def _dot_last_axis(xp: Namespace, a: Array, b: Array) -> Array:
    return xp.sum(a * b, axis=-1, keepdims=True)


def _put_row(matrix: Array, index: Array, row: Array) -> Array:
    matrix[index] = row
    return matrix


class Algebra:
    """`xp` is a copy of a namespace with this class's functions."""

    def __init__(self, library: Namespace, kernels: Kernels) -> None:
        self._library, self._kernels = library, kernels
        # These are never replaced, since graphs point into them.
        ones = [library.asarray(np.ones(_CACHED_ONES, dtype)) for dtype in "fd"]
        self._ones = {vector.dtype: vector for vector in ones}
        functions: dict[str, Any] = {
            "matmul": self.matmul,
            "sum": self.sum,
            "concat": self.concat,
            "put_row": _put_row,
            "join_grouped_products": self.join_grouped_products,
            "supports_out": True,
            "linalg": SimpleNamespace(
                inv=kernels.invert_symmetric, diagonal=library.linalg.diagonal
            ),
        }
        names = {name: getattr(library, name) for name in dir(library) if name[0] != "_"}
        self.xp = SimpleNamespace(**names | functions)

    def _run_fused(self, function: Function, *arrays: Array) -> Array:
        return self._kernels.fuse(function)(self.xp, *arrays)

    def matmul(self, a: Array, b: Array, out: Array | None = None) -> Array:
        """Return a b, computed as the column-major product b' a', which has the same memory.

        Either may be a stack of matrices. `out` is row-major, with any leading dimension.
        """
        is_float = a.dtype == b.dtype and a.dtype in self._ones
        if not (is_float and 0 < a.ndim <= 3 and 0 < b.ndim <= 3):
            return self._library.matmul(a, b)
        left, right = a if a.ndim > 1 else a[None, :], b if b.ndim > 1 else b[:, None]
        (m, k), n = left.shape[-2:], right.shape[-1]
        if k != right.shape[-2]:
            raise ValueError(f"a mismatch between the shapes {a.shape} and {b.shape} of a product")
        if max(m, n, k) > MAX_ELEMENTS:
            raise ValueError(
                f"a product of the shapes {a.shape} and {b.shape} exceeds cuBLAS's limit of "
                f"{MAX_ELEMENTS:,} along an axis; use smaller layers, or the cpu backend"
            )
        stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        is_small_dot = n == 1 and m <= estimates.MAX_FUSED_DOTS and left.strides[-1] == a.itemsize
        if is_small_dot and out is None and 0 < k <= estimates.MAX_REDUCED_COLUMNS:
            product = self._run_fused(_dot_last_axis, left, right.mT)  # cuBLAS takes two launches
        else:
            product = self._library.empty((*stack, m, n), dtype=a.dtype) if out is None else out
            if not k:
                product[...] = 0
            elif product.size:
                A, B, C = map(_make_transposed_operand, (right, left, product))
                self._kernels.gemm(n, m, k, A, B, C, prod(stack))
        return product[..., slice(None) if a.ndim > 1 else 0, slice(None) if b.ndim > 1 else 0]

    def _get_ones(self, length: int, like: Array) -> Array:
        if length <= _CACHED_ONES:
            return self._ones[like.dtype][:length]
        return self._library.ones(length, dtype=like.dtype)

    def sum(
        self, x: Array, axis: int | None = None, keepdims: bool = False, out: Array | None = None
    ) -> Array:
        """Sum all values, or along either axis of matrices, as a product with ones."""
        if x.dtype in self._ones and axis is None and not keepdims:
            return self.matmul(self._get_ones(x.size, x), x if x.ndim == 1 else x.reshape(-1))
        if x.dtype not in self._ones or not keepdims or axis not in (-1, -2) or x.ndim < 2:
            return self._library.sum(x, axis=axis, keepdims=keepdims)
        ones = self._get_ones(x.shape[axis], x)
        left, right = (ones[None], x) if axis == -2 else (x, ones[:, None])
        if out is None:  # which selects cuBLAS, since an unfused dot product calls this method
            out = self._library.empty(
                (*x.shape[:-2], left.shape[-2], right.shape[-1]), dtype=x.dtype
            )
        return self.matmul(left, right, out)

    def join_grouped_products(self, products: Sequence[tuple[Array | None, Array]]) -> Array | None:
        """As `layout.join_products`, in one or two launches; None if cuBLAS is faster."""
        example = products[0][1]
        ones = np.broadcast_to(self._ones[example.dtype][:1], (1, example.shape[-2]))
        pairs = [(ones if left is None else left, right) for left, right in products]
        partials = self._kernels.compute_partial_products(pairs)
        if partials is None:
            return None
        if len(partials) > 1:
            partials = self._run_fused(_sum_last_axis, partials.transpose(1, 2, 0))
        return partials.reshape(*example.shape[:-2], -1)

    def concat(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        first = arrays[0]
        if axis not in (-1, first.ndim - 1) or any(x.dtype != first.dtype for x in arrays):
            return self._library.concat(arrays, axis=axis)
        length = sum(array.shape[-1] for array in arrays)
        joined = self._library.empty((*first.shape[:-1], length), dtype=first.dtype)
        targets, start = [], 0
        for array in arrays:
            targets.append(joined[..., start : start + array.shape[-1]])
            start += array.shape[-1]
        self._kernels.copy_arrays(targets, arrays)
        return joined
