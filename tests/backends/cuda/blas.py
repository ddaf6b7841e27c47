"""A CPU BLAS behind the same pointers and leading dimensions that cuBLAS is given."""

import ctypes
from functools import cache

from scipy.linalg import cython_blas


@cache
def _load_routine(name):
    capsule = cython_blas.__pyx_capi__[name]
    get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    label = get_capsule_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = get_capsule_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, label)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)(address)


def gemm(m, n, k, A, B, C, count):
    for index in range(count):
        _multiply_matrices(m, n, k, A, B, C, index)


def _multiply_matrices(m, n, k, A, B, C, index):
    assert A.leading >= (k if A.transposed else m) >= 1
    assert B.leading >= (n if B.transposed else k) >= 1
    assert C.leading >= m and not C.transposed
    name, real = ("sgemm", ctypes.c_float) if C.array.itemsize == 4 else ("dgemm", ctypes.c_double)

    def pass_integer(number):
        return ctypes.byref(ctypes.c_int(number))

    def pass_matrix(operand):
        start = operand.array.ctypes.data + index * operand.stride * operand.array.itemsize
        return start, pass_integer(operand.leading)

    _load_routine(name)(
        *[b"T" if operand.transposed else b"N" for operand in (A, B)],
        *map(pass_integer, (m, n, k)),
        ctypes.byref(real(1)),
        *pass_matrix(A),
        *pass_matrix(B),
        ctypes.byref(real(0)),
        *pass_matrix(C),
    )
