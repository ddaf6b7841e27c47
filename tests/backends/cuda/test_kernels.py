"""The generated tile kernels and inverses match NumPy, on shapes that divide no tile."""

import numpy as np
import pytest

import gpubp
from gpubp.backends.base import WorkloadSize
from gpubp.backends.cuda import estimates
from gpubp.network.layout import Product, join_products
from tests.backends.cuda.cases import assert_matches_reference, make_problem

TOLERANCES = {"float32": 1e-5, "float64": 1e-12}


@pytest.fixture
def xp(gpu):
    with gpu.open_session(WorkloadSize(1, 1, 1, 1)):
        yield gpu.xp


@pytest.fixture(params=["tiles", "cublas"])
def product_route(request, monkeypatch):
    rate = np.inf if request.param == "tiles" else 1.0
    monkeypatch.setattr(estimates, "TILE_FLOPS_PER_SECOND", rate)
    return request.param


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("rows", "layers"),
    [(1, (1, 1)), (7, (3, 1, 2)), (13, (530, 70, 33, 3)), (9, (5, 1100, 2)), (2003, (37, 9, 4))],
)
def test_the_gradient_matches_on_either_route(gpu, product_route, rows, layers, dtype):
    rows += product_route == "cublas"  # a launch plan is cached for each shape
    arguments = make_problem(layers, "tanh", "softmax" if layers[-1] > 1 else "squared", rows)
    with gpubp.Objective(**arguments, backend=gpu, dtype=dtype) as objective:
        assert_matches_reference(objective, arguments, tolerance=TOLERANCES[dtype])


@pytest.mark.parametrize("inner_length", [1, 255, 700])
@pytest.mark.parametrize("stack", [(), (3,)])
def test_more_products_than_one_group(gpu, xp, product_route, inner_length, stack):
    rng = np.random.default_rng(0)
    shapes = [(1, 1), (70, 17), (2, 33), *[(3, 2)] * 6]
    lefts = [rng.integers(-4, 5, (inner_length, m)).astype("f") for m, _ in shapes]
    rights = [rng.integers(-4, 5, (*stack, inner_length, n)).astype("f") for _, n in shapes]

    def compute_vector(xp, convert):
        pairs = zip(map(convert, lefts), map(convert, rights), strict=True)
        products = [Product(left.T, right) for left, right in pairs]
        return join_products(xp, [*products, Product.from_column_sums(products[1].right)])

    expected = compute_vector(np, np.asarray)
    np.testing.assert_array_equal(compute_vector(xp, gpu.asarray).get(), expected, strict=True)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(1, 1), (3, 25, 25), (64, 64), (65, 65), (2, 200, 200)], ids=str)
def test_an_ill_conditioned_matrix_is_inverted(gpu, xp, shape, dtype):
    root = np.random.default_rng(0).standard_normal(shape)[..., : -(-shape[-1] // 2)]
    matrix = (root @ root.mT / shape[-1] + 1e-3 * np.eye(shape[-1])).astype(dtype)
    inverse, expected = (
        xp.linalg.inv(gpu.asarray(matrix)).get(),
        np.linalg.inv(matrix.astype(float)),
    )
    assert inverse.dtype == dtype
    assert np.linalg.norm(inverse - expected) < max(TOLERANCES[dtype], 1e-9) * np.linalg.norm(
        expected
    )


@pytest.mark.parametrize("length", [1, 33, 1025, 5000])
def test_dot_products_of_every_length(gpu, xp, length):
    matrix = np.random.default_rng(0).integers(-4, 5, (3, length)).astype("f")
    product = xp.matmul(gpu.asarray(matrix), gpu.asarray(matrix[0]))
    np.testing.assert_array_equal(product.get(), matrix @ matrix[0], strict=True)


def test_the_calibration_measures_every_estimate(gpu):
    calibration = gpu.calibrate()
    assert set(calibration) == {name for name in vars(estimates) if name.isupper()}
    for name, values in calibration.items():
        assert values["estimate"] == getattr(estimates, name) and np.isfinite(values["measured"])
