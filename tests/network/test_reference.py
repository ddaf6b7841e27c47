"""Reference values from the course, from Octave and from PyTorch's autograd."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.io

import gpubp
from gpubp.backends.host import to_numpy

CASES = json.loads((Path(__file__).parents[1] / "fixtures" / "gradients.json").read_text())
COURSE_CLASSES = [*range(1, 10), 0]


def make_arguments(lib, case):
    Y = gpubp.one_hot(lib.array(case["y"]), range(1, case["layers"][-1] + 1))
    return lib.array(case["params"]), case["layers"], lib.array(case["X"]), Y


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@pytest.mark.parametrize("suffix", ["_lam0", ""])
def test_reference_gradients(lib, case, suffix):
    J, grad = gpubp.cost_and_gradient(*make_arguments(lib, case), lam=0 if suffix else case["lam"])
    assert float(J) == pytest.approx(case["cost" + suffix], abs=1e-12)
    np.testing.assert_allclose(to_numpy(grad), case["grad" + suffix], rtol=0, atol=1e-12)


def test_deltas_of_the_course_test_case(lib):
    traced = gpubp.trace(*make_arguments(lib, CASES[0]), lam=4)
    d3 = [0.888659, 0.907427, 0.923305, -0.063351]
    np.testing.assert_allclose(to_numpy(traced["d3"])[0], d3, atol=1e-6)
    np.testing.assert_allclose(to_numpy(traced["d2"])[0], [0.79393, 1.05281], atol=1e-5)


def test_digits_match_the_course_matrix(digits):
    X, y = digits
    assert (X.shape, X.dtype) == ((5000, 400), np.float64)
    assert X.sum() == pytest.approx(262678.26015968, abs=1e-7)
    np.testing.assert_allclose(X[0, 67:70], [8.56059680e-06, 1.94035948e-06, -7.37438725e-04])
    assert np.bincount(y).tolist() == [500] * 10


@pytest.mark.parametrize(
    ("lam", "cost", "gradient_sum"),
    [
        (0, 0.2876291651613189, 0.026047433852894),
        (1, 0.3837698590909236, 0.009955936585681),
        (3, 0.5760512469501331, None),
    ],
)
def test_course_weights(digits, course_weights, backend, lam, cost, gradient_sum):
    (X, y), thetas = digits, scipy.io.loadmat(course_weights)
    params = gpubp.unroll([thetas["Theta1"], thetas["Theta2"]])
    problem = (400, 25, 10), X, gpubp.one_hot(y, COURSE_CLASSES), lam
    traced = gpubp.trace(params, *problem)
    assert np.mean(np.take(COURSE_CLASSES, traced["a3"].argmax(1)) == y) == 0.9752
    for J, grad in (
        (traced["J"], traced["grad"]),
        gpubp.Objective(*problem, backend=backend)(params),
    ):
        assert float(J) == pytest.approx(cost, abs=1e-12)
        assert gradient_sum is None or float(grad.sum()) == pytest.approx(gradient_sum, abs=1e-12)


def test_trace_has_the_shapes_of_exercise_4(digits):
    X, y = digits
    traced = gpubp.trace(gpubp.init_params((400, 25, 10)), (400, 25, 10), X, gpubp.one_hot(y), 1)
    expected_shapes = {
        "a1": (5000, 401),
        "z2": (5000, 25),
        "a2": (5000, 26),
        "z3": (5000, 10),
        "a3": (5000, 10),
        "d3": (5000, 10),
        "d2": (5000, 25),
        "Delta1": (25, 401),
        "Delta2": (10, 26),
        "Theta1_grad": (25, 401),
        "Theta2_grad": (10, 26),
        "J": (),
        "grad": (10285,),
    }
    assert {name: matrix.shape for name, matrix in traced.items()} == expected_shapes
    np.testing.assert_allclose(traced["Delta1"], traced["d2"].T @ traced["a1"], atol=1e-10)
