"""The arguments that cuBLAS is given, tried on a CPU's BLAS."""

from itertools import product

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from gpubp.backends.cuda.algebra import Algebra, Kernels
from gpubp.backends.cuda.limits import MAX_ELEMENTS
from gpubp.utils.arrays import skip_fusion
from tests.backends.cuda import blas

LAYOUTS = {
    "rows": lambda x: x,
    "columns": np.asfortranarray,
    "padded rows": lambda x: np.pad(x, 2, constant_values=np.nan)[2:-2, 2:-2],
    "padded columns": lambda x: np.pad(x.T.copy(), 2, constant_values=np.nan)[2:-2, 2:-2].T,
    "strided": lambda x: np.repeat(np.repeat(x, 2, 0), 2, 1)[::2, ::2],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
}
COPIED = ("strided", "reversed")


def copy_arrays(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target[...] = source


def make_namespace(gemm):
    return Algebra(np, Kernels(gemm, skip_fusion, copy_arrays, lambda _: None, np.linalg.inv)).xp


xp = make_namespace(blas.gemm)


def make_integers(*shape, dtype="float64"):
    """Small integers, whose products are exact."""
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("left", "right"), list(product(LAYOUTS, repeat=2)))
def test_matrix_product_in_every_layout(left, right, dtype):
    for m, k, n in product((0, 1, 4), (0, 1, 3), (0, 1, 5)):
        a, b = make_integers(m, k, dtype=dtype), make_integers(k, n, dtype=dtype)
        assert_equal(xp.matmul(LAYOUTS[left](a), LAYOUTS[right](b)), a @ b)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_vector_products(layout):
    a = LAYOUTS[layout](make_integers(4, 4))
    for vector in (a[1, :], a[:, 1], np.broadcast_to(2.0, 4)):
        assert_equal(xp.matmul(a, vector), a @ vector)
        assert_equal(xp.matmul(vector, a), vector @ a)
        assert_equal(xp.matmul(vector, a[2]), np.asarray(vector @ a[2]))


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name not in COPIED])
def test_operands_are_used_in_place(layout):
    calls = []
    a = LAYOUTS[layout](make_integers(4, 4))
    make_namespace(lambda *call: calls.append(call)).matmul(a, a)
    ((*_, A, B, _, _),) = calls
    assert A.array is a and B.array is a
    assert A.transposed == B.transposed == ("columns" in layout)


def test_stacks_are_multiplied_into_views():
    a, b = make_integers(3, 4, 5), make_integers(3, 5, 2)
    for left, right in product((a, a[0], a[:1], a.mT.copy().mT, a[::-1]), (b, b.mT.copy().mT)):
        vectors = np.zeros((3, 11))
        xp.matmul(left, right, out=vectors[:, 2:10].reshape(3, 4, 2))
        assert_equal(vectors, np.pad((left @ right).reshape(3, 8), [(0, 0), (2, 1)]))


def test_no_size_or_leading_dimension_overflows_32_bits():
    """The arrays are views of a few elements, which the recording gemm never reads."""
    calls, memory = [], np.ones(4, "f")
    recording = make_namespace(lambda *call: calls.append(call))
    long_row = np.broadcast_to(memory[:1], (2, MAX_ELEMENTS + 1))
    with pytest.raises(ValueError, match="exceeds cuBLAS's limit of 2,147,483,647"):
        recording.matmul(long_row, long_row.T)

    class Strided(np.ndarray):
        def copy(self, order):
            return np.ones(self.shape, self.dtype, order)

    sparse_rows = as_strided(memory, (2, 2), (4 * (MAX_ELEMENTS + 1), 4)).view(Strided)
    recording.matmul(sparse_rows, memory.reshape(2, 2))
    assert [operand.leading for operand in calls[0][3:6]] == [2, 2, 2]


def test_other_products_fall_back_to_the_library():
    a = make_integers(3, 3)
    for left, right in [(a, a.astype("f")), (a.astype(int),) * 2, (make_integers(2, 2, 3, 3), a)]:
        assert_equal(xp.matmul(left, right), left @ right)
    with pytest.raises(ValueError, match="mismatch"):
        xp.matmul(a, make_integers(4, 3))


@pytest.mark.parametrize("shape", [(5, 3), (1, 1), (0, 3), (300_000, 2), (4,)])
def test_sums(shape):
    for dtype, axis, keepdims in product(
        ("f", "d", "i"), (None, 0, -1, -len(shape)), (False, True)
    ):
        x = make_integers(*shape, dtype=dtype)
        assert_equal(xp.sum(x, axis=axis, keepdims=keepdims), x.sum(axis, keepdims=keepdims))


@pytest.mark.parametrize("count", [1, 8, 9, 16, 21])
def test_concat(count):
    for tail in [(), (2,)]:
        pieces = [make_integers(length, *tail, dtype="float32") for length in range(count)]
        assert_equal(xp.concat(pieces), np.concat(pieces))
        transposed = [piece.T for piece in pieces]
        assert_equal(xp.concat(transposed, axis=-1), np.concat(transposed, axis=-1))
