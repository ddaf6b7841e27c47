"""NumPy's namespace, with optimized replacements for functions that are slow on MLP shapes."""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.introspect import opt_func_info

from gpubp.backends.cpu import tape, tiles
from gpubp.utils.arrays import Array

_MAX_COLUMN_MAJOR_WIDTH = {4: 16, 8: 48}  # by itemsize
_MAX_THIN_COLUMNS, _MIN_THIN_RATIO = 32, 8  # such a result is faster to compute transposed
_MIN_REDUCTION_RATIO = 4  # k / max(m, n) above which the inner axis is the data rows
_MAX_DIRECT_INVERSE_SIZE = 48  # up to this order, `np.linalg.inv` is as fast
_MIN_CLIP_SIZE = 8192  # elements from which `clip` amortizes its call overhead
_MIN_LOG1P_EMULATION_SIZE = 512  # elements below which one scalar log1p beats six SIMD calls
_HAS_SIMD_LOG1P = any(
    not loop["current"].startswith("baseline")
    for loop in opt_func_info("^log1p$", "float32").get("log1p", {}).values()
)


def prefers_column_major(rows: int, columns: int, itemsize: int) -> bool:
    """Return whether a result of this shape should be stored in column-major order.

    NumPy has an overhead per contiguous run, so short rows slow every broadcast and reduction.
    OpenBLAS's float32 kernel prefers row-major results, which lowers the float32 limit.
    """
    return columns <= _MAX_COLUMN_MAJOR_WIDTH.get(itemsize, 0) and rows >= 2 * columns


def _is_column_major(x: Array) -> bool:
    return bool(x.strides[-2] == x.itemsize and x.shape[-1] > 1)


def _matmul_transposed(a: Array, d: Array) -> Array | None:
    """Return a' d, or None if a single row-major BLAS call is the fastest method."""
    product = tiles.matmul_transposed(a, d)
    is_thin = d.shape[1] <= _MAX_THIN_COLUMNS and a.shape[1] >= _MIN_THIN_RATIO * d.shape[1]
    if product is None and (is_thin or _is_column_major(d)) and not _is_column_major(a):
        return np.matmul(d.T, a).T
    return product


def _matmul_broadcast(a: Array, stack: Array) -> Array:
    """Multiply `a` by each matrix of `stack` in a single product, so that `a` is read once."""
    stack_size, k, n = stack.shape
    concatenated = stack.mT.reshape((stack_size * n, k)).T
    if not isinstance(a, np.ndarray):
        product = a @ concatenated
    else:
        product = _matmul_transposed(a.T, concatenated) if _is_column_major(a) else None
        product = np.matmul(concatenated.T, a.T).T if product is None else product
    return product.T.reshape((stack_size, n, a.shape[0])).mT


def _matmul_batched(a: Array, b: Array) -> Array:
    """Return a batched product. A result with one row per example is column-major."""
    if a.ndim == 2:
        return _matmul_broadcast(a, b)
    if a.shape[-1] == 1:
        return (b.mT * a.mT).mT
    return np.matmul(b.mT, a.mT).mT if a.shape[-2] > b.shape[-1] else np.matmul(a, b)


def _try_specialized_matmul(a: Array, b: Array) -> Array | None:
    """Return a @ b by a shape-specific method, or None if a single BLAS call is the fastest."""
    if type(a) is tiles.TiledBlock or a.ndim < 2 or b.ndim < 2:
        return a @ b
    if a.ndim > 2 or b.ndim > 2:
        return _matmul_batched(a, b)
    if not isinstance(a, np.ndarray):
        return a @ b
    (m, k), n = a.shape, b.shape[1]
    if k == 1:
        # Np.matmul does not use the BLAS for an outer product.
        return (b.T * a.T).T if prefers_column_major(m, n, a.itemsize) else a * b
    is_thin = min(m, k) >= _MIN_THIN_RATIO * n
    if k > _MIN_REDUCTION_RATIO * max(m, n) or (_is_column_major(a) and (k > m or is_thin)):
        return _matmul_transposed(a.T, b)
    return None if prefers_column_major(m, n, a.itemsize) else tiles.matmul_row_major(a, b)


def matmul(a: Array, b: Array, out: Array | None = None) -> Array:
    product = _try_specialized_matmul(a, b)
    if out is None and product is None:
        is_column_major = prefers_column_major(a.shape[0], b.shape[1], a.itemsize)
        return np.matmul(b.T, a.T).T if is_column_major else np.matmul(a, b)
    if out is None:
        return product
    if product is None:
        return np.matmul(a, b, out=out)
    out[...] = product
    return out


def matmul_like(a: Array, b: Array, template: Array) -> Array:
    """Return a @ b in the memory order of `template`, with which it is combined next."""
    is_column_major_by_default = prefers_column_major(a.shape[-2], b.shape[-1], template.itemsize)
    if template.ndim > 2 or _is_column_major(template) == is_column_major_by_default:
        return matmul(a, b)
    return np.matmul(b.T, a.T).T if _is_column_major(template) else np.matmul(a, b)


def compute_sum(x: Array, axis: int | None = None, keepdims: Any = False, **out: Array) -> Array:
    """np.sum, with column sums as a matrix product and a sum over one column as a no-op."""
    if axis == -2 and keepdims and x.dtype.kind == "f":
        return np.matmul(np.ones((1, x.shape[-2]), x.dtype), x, **out)
    if axis == -1 and keepdims and x.shape[-1] == 1 and not out:
        return x
    return np.add.reduce(x, axis, keepdims=keepdims, **out)


def _invert_lower_triangular(lower: Array) -> Array:
    """inv([A, 0; B, D]) = [inv(A), 0; -inv(D) B inv(A), inv(D)]."""
    if lower.shape[-1] <= _MAX_DIRECT_INVERSE_SIZE:
        return np.linalg.inv(lower)
    half = lower.shape[-1] // 2
    top, bottom = slice(half), slice(half, None)
    inverse = np.zeros_like(lower)
    inverse[..., top, top] = _invert_lower_triangular(lower[..., top, top])
    inverse[..., bottom, bottom] = _invert_lower_triangular(lower[..., bottom, bottom])
    corner = inverse[..., bottom, bottom] @ lower[..., bottom, top] @ inverse[..., top, top]
    inverse[..., bottom, top] = -corner
    return inverse


def invert_symmetric(matrix: Array) -> Array:
    """Invert a symmetric matrix, by Cholesky factorization if it is large."""
    if matrix.shape[-1] > 2 * _MAX_DIRECT_INVERSE_SIZE:
        with suppress(np.linalg.LinAlgError):  # indefinite, due to rounding or overflow
            inverse_factor = _invert_lower_triangular(np.linalg.cholesky(matrix.astype(np.float64)))
            inverse_factor = inverse_factor.astype(matrix.dtype, copy=False)
            return inverse_factor.mT @ inverse_factor
    return np.linalg.inv(matrix)


def diagonal(x: Array) -> Array:
    return x.diagonal(0, -2, -1)


def compute_max(x: Array, axis: int | None = None, keepdims: Any = False) -> Array:
    return np.maximum.reduce(x, axis, keepdims=keepdims)


def maximum(x: Array, lower_bound: Array | float) -> Array:
    """np.maximum. With a scalar bound, `clip` takes a third of the time."""
    use_clip = isinstance(lower_bound, float) and x.size >= _MIN_CLIP_SIZE
    return x.clip(lower_bound, np.inf) if use_clip else np.maximum(x, lower_bound)


def log1p(x: Array) -> Array:
    """Return log(1 + x), corrected for rounding. np.log1p is vectorized only with AVX-512."""
    if _HAS_SIMD_LOG1P or x.size < _MIN_LOG1P_EMULATION_SIZE:
        return np.log1p(x)
    u = 1 + x
    return np.log(u) + (x - (u - 1)) / u


def reshape(x: Array, shape: tuple[int, ...]) -> Array:
    return x.reshape(shape)


def astype(x: Array, dtype: Any, copy: bool = True) -> Array:
    return x.astype(dtype, copy=copy)


_OVERRIDES = {
    "matmul": matmul,
    "sum": compute_sum,
    "max": compute_max,
    "log1p": log1p,
    "maximum": maximum,
    "reshape": reshape,
    "astype": astype,
    "take": tape.take,
    "empty": tape.empty,
    "linalg": SimpleNamespace(inv=invert_symmetric, diagonal=diagonal),
    "matmul_like": matmul_like,
    "put_row": tape.put_row,
    "supports_out": True,
}
optimized_namespace = SimpleNamespace(**vars(np) | _OVERRIDES)
