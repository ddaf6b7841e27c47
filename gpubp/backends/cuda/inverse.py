"""The inverse of symmetric positive definite matrices, computed in float64.

cuSOLVER's LU inverse launches several kernels for each column of a matrix. Here a small matrix is
one launch, and a larger one is split by its Schur complement, which takes only products.
"""

from math import prod

import cupy
import numpy as np

from gpubp.backends.base import Backend
from gpubp.backends.codegen.cuda import render_inverse
from gpubp.backends.cuda.fusion import compile_kernel
from gpubp.backends.cuda.launches import get_strides
from gpubp.utils.arrays import Array, Namespace

_MAX_DIRECT_WIDTH, _THREADS = 64, 512  # the matrix must fit in shared memory


def _set_negative(xp: Namespace, x: Array) -> None:
    x[...] = -x


def _set_sum(xp: Namespace, target: Array, a: Array, b: Array) -> None:
    target[...] = a + b


def _invert_into(backend: Backend, out: Array, matrix: Array) -> None:
    width, xp = matrix.shape[-1], backend.xp
    if width <= _MAX_DIRECT_WIDTH:
        source = render_inverse(matrix.dtype, _MAX_DIRECT_WIDTH, _THREADS)
        arguments = [np.int32(width)]
        for array in (matrix, out):
            arguments += [array, *get_strides(array.shape, array.strides, array.itemsize)]
        compile_kernel(source, "invert")((prod(matrix.shape[:-2]),), (_THREADS,), tuple(arguments))
        return
    # With C = -inv(A) B and S = D + B' C:
    # inv([A, B; B', D]) = [inv(A) + C inv(S) C', C inv(S); inv(S) C', inv(S)].
    half = -(-width // (2 * _MAX_DIRECT_WIDTH)) * _MAX_DIRECT_WIDTH
    top, bottom = slice(half), slice(half, None)
    A_inverse, S_inverse = out[..., top, top], out[..., bottom, bottom]
    B = matrix[..., top, bottom]
    _invert_into(backend, A_inverse, matrix[..., top, top])
    C = xp.matmul(A_inverse, B)
    backend.fuse(_set_negative)(xp, C)
    S = xp.matmul(B.mT, C)
    backend.fuse(_set_sum)(xp, S, S, matrix[..., bottom, bottom])
    _invert_into(backend, S_inverse, S)
    corner = xp.matmul(C, S_inverse, out=out[..., top, bottom])
    xp.matmul(S_inverse, C.mT, out=out[..., bottom, top])
    backend.fuse(_set_sum)(xp, A_inverse, A_inverse, xp.matmul(corner, C.mT))


def invert_symmetric(backend: Backend, matrix: Array) -> Array:
    """Return the inverse of a matrix or of each of a stack."""
    dtype = matrix.dtype
    if matrix.shape[-1] > _MAX_DIRECT_WIDTH:
        matrix = matrix.astype(np.float64, copy=False)
    inverse = cupy.empty(matrix.shape, matrix.dtype)
    _invert_into(backend, inverse, matrix)
    return inverse.astype(dtype, copy=False)
