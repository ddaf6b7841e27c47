import numpy as np
import pytest
from array_api_compat import device

import gpubp
from gpubp.backends.host import to_numpy
from tests import oracle
from tests.conftest import require_gpu

parametrize_activation = pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
parametrize_loss = pytest.mark.parametrize("loss", oracle.LOSSES)


@parametrize_activation
@parametrize_loss
@pytest.mark.parametrize("lam", [0, 2.5])
def test_gradient_matches_a_per_example_loop(lib, activation, loss, lam):
    rng = np.random.default_rng(len(activation) * len(loss))
    for rows in (1, 7):
        layers = tuple(rng.integers(1, 6, rng.integers(2, 6)).tolist())
        params, X, Y = oracle.make_random_case(layers, rows, loss)
        weights = rng.random(rows) if lam else None
        J, grad = gpubp.cost_and_gradient(
            lib.array(params), layers, lib.array(X), lib.array(Y), lam, activation, loss,
            None if weights is None else lib.array(weights),
        )  # fmt: skip
        expected = oracle.cost_and_gradient(params, layers, X, Y, lam, activation, loss, weights)
        assert float(J) == pytest.approx(expected[0], abs=1e-12)
        np.testing.assert_allclose(to_numpy(grad), expected[1], rtol=0, atol=1e-12)


@parametrize_activation
@parametrize_loss
@pytest.mark.parametrize("lam", [0, 3])
def test_gradient_matches_finite_differences(activation, loss, lam):
    params, X, Y = oracle.make_random_case((3, 5, 4, 3), 6, loss)
    check = gpubp.check_gradient(
        lambda p: gpubp.cost_and_gradient(p, (3, 5, 4, 3), X, Y, lam, activation, loss), params
    )
    assert check.relative_difference < 1e-8


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_library_dtype_and_device_are_preserved_and_inputs_unchanged(lib, dtype):
    params, X, Y = (a.astype(dtype) for a in oracle.make_random_case((3, 4, 2), 5, "logistic"))
    arguments = [lib.array(a) for a in (params, X, Y)]
    intermediates = gpubp.trace(
        arguments[0], (3, 4, 2), *arguments[1:], np.float64(1.5), "identity"
    )
    thetas = gpubp.roll(arguments[0], (3, 4, 2))
    for result in [*intermediates.values(), *thetas, gpubp.unroll(thetas)]:
        assert (result.dtype, device(result)) == (arguments[1].dtype, device(arguments[1]))
    assert type(intermediates["grad"]) is type(arguments[1])
    for before, after in zip((params, X, Y), arguments, strict=True):
        np.testing.assert_array_equal(to_numpy(after), before)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("loss", "cost"), [("logistic", 1e4), ("softmax", 1e4)])
def test_saturated_outputs_are_exact(lib, dtype, loss, cost):
    params, X, Y = [0, 0, 1e4, -1e4], [[1], [1]], [[1, 0], [0, 1]]
    params, X, Y = (lib.array(np.array(a, dtype)) for a in (params, X, Y))
    J, grad = gpubp.cost_and_gradient(params, (1, 2), X, Y, loss=loss)
    assert float(J) == cost
    assert to_numpy(grad).tolist() == [0.5, -0.5, 0.5, -0.5]


def test_integer_weights_equal_repeated_or_dropped_rows():
    params, X, Y = oracle.make_random_case((3, 4, 2), 4, "logistic")
    rows = [0, 0, 2, 3]
    weighted = gpubp.cost_and_gradient(params, (3, 4, 2), X, Y, 2, sample_weight=[2, 0, 1, 1])
    repeated = gpubp.cost_and_gradient(params, (3, 4, 2), X[rows], Y[rows], 2)
    np.testing.assert_allclose(np.r_[weighted], np.r_[repeated], atol=1e-14)


def test_thetas_are_unrolled_in_column_major_order(lib):
    thetas = gpubp.roll(lib.array(np.arange(9.0)), (2, 2, 1))
    assert [to_numpy(theta).tolist() for theta in thetas] == [[[0, 2, 4], [1, 3, 5]], [[6, 7, 8]]]
    assert to_numpy(gpubp.unroll(thetas)).tolist() == list(range(9))


def test_init_params_is_determined_by_the_seed():
    params = gpubp.init_params((400, 25, 10), seed=0, epsilon=0.12)
    assert params[0] == pytest.approx(0.12 * 0.2739233746429086)
    assert 0.119 < abs(params).max() <= 0.12
    assert not np.array_equal(params, gpubp.init_params((400, 25, 10), seed=1, epsilon=0.12))


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        ([2, 0, 2], [2, 1, 0]),
        (np.array([[2], [0], [2]], np.uint8), [2, 1, 0]),
        (np.array([2.0, 0.0, 2.0]), np.array([2, 1, 0])),
        (["c", "a", "c"], ["c", "b", "a"]),
    ],
)
def test_one_hot_takes_labels_in_any_form(y, classes):
    assert gpubp.one_hot(y, classes).tolist() == [[1, 0, 0], [0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gpubp.one_hot([1, 10], range(10)), r"y\[1\] is 10"),
        (lambda: gpubp.one_hot([1, np.nan]), r"y\[1\] is nan"),
        (lambda: gpubp.one_hot([1], [1, 1]), "twice"),
        (lambda: gpubp.unroll([np.ones((2, 3)), np.ones((1, 2))]), "Theta2 needs 3 columns"),
        (lambda: gpubp.roll(np.ones(4), (2, 1)), "vector of 3"),
        (lambda: gpubp.init_params((3, 0, 1)), r"layers\[1\]"),
    ],
)
def test_invalid_layouts_and_labels_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def set_element(array, value):
    array = array.copy()
    array[(2, 1)[: array.ndim]] = value
    return array


PARAMS, X, Y = oracle.make_random_case((3, 4, 2), 5, "softmax")


@pytest.mark.parametrize("level", ["textbook", "objective"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": X[:, :2]}, "X has 2 columns, but the input layer has 3"),
        ({"X": np.c_[np.ones(5), X]}, "column of ones"),
        ({"X": X[0]}, "X must be a matrix"),
        ({"X": X[:4]}, "X has 4 rows, but Y has 5"),
        ({"X": X[:0], "Y": Y[:0]}, "X is empty"),
        ({"X": set_element(X, np.nan)}, r"X\[2, 1\] is nan"),
        ({"X": X.astype(str)}, "X must hold real numbers"),
        ({"X": X + 1j}, "X must hold real numbers"),
        ({"Y": set_element(Y, np.inf)}, r"Y\[2, 1\] is inf"),
        ({"Y": set_element(Y, 7)}, r"Y\[2, 1\] is 7"),
        ({"Y": Y[:, 0]}, "one_hot"),
        ({"Y": 0 * Y, "loss": "softmax"}, "row 0 of Y sums to 0"),
        ({"params": PARAMS[1:]}, "vector of 26"),
        ({"params": set_element(PARAMS, np.nan)}, r"params\[2\] is nan"),
        ({"X": 1e200 * X, "activation": "relu", "loss": "squared"}, "overflow"),
        ({"lam": -1}, "lam must be"),
        ({"lam": np.nan}, "lam must be"),
        ({"activation": "swish"}, "unknown activation 'swish'; use one of sigmoid"),
        ({"loss": "hinge"}, "unknown loss 'hinge'"),
        ({"layers": (3,)}, "input and output sizes"),
        ({"sample_weight": [1, 1, -1, 1, 1]}, r"sample_weight\[2\] is -1"),
        ({"sample_weight": np.zeros(5)}, "zero for every row"),
        ({"sample_weight": np.ones(4)}, "sample_weight has shape"),
    ],
)
def test_invalid_input_is_rejected(level, change, message):
    arguments = {"params": PARAMS, "layers": (3, 4, 2), "X": X, "Y": Y} | change
    with pytest.raises(ValueError, match=message):
        if level == "textbook":
            gpubp.cost_and_gradient(**arguments)
        else:
            params = arguments.pop("params")
            gpubp.Objective(**arguments, backend="cpu")(params)


def test_non_finite_value_is_located_in_any_library(lib):
    with pytest.raises(ValueError, match=r"X\[2, 1\] is -inf"):
        gpubp.trace(lib.array(PARAMS), (3, 4, 2), lib.array(set_element(X, -np.inf)), lib.array(Y))


def test_gradient_check_meets_the_course_bound(lib):
    params, X, Y = map(lib.array, oracle.make_random_case((3, 5, 3), 5, "logistic"))
    check = gpubp.check_gradient(lambda p: gpubp.cost_and_gradient(p, (3, 5, 3), X, Y, 3), params)
    assert check.passed and check.relative_difference < 1e-9 and len(check.numerical) == 38


@pytest.mark.parametrize("layers", [(3, 5, 3), (60, 30, 3)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gradient_check_detects_a_missing_penalty(layers, dtype):
    params, X, Y = (a.astype(dtype) for a in oracle.make_random_case(layers, 5, "logistic"))
    regularized, unregularized = (gpubp.Objective(layers, X, Y, lam) for lam in (3, 0))
    assert gpubp.check_gradient(regularized, params).passed
    check = gpubp.check_gradient(lambda p: (regularized(p)[0], unregularized(p)[1]), params)
    assert not check.passed and "FAILED" in repr(check)


@pytest.fixture(scope="module")
def exercise_4(digits):
    """Exercise 4 in float32, where a mistake is a small part of a large gradient."""
    X, y = digits
    params = gpubp.init_params((400, 25, 10), epsilon=0.12, dtype="float32")
    return params, ((400, 25, 10), X.astype("float32"), gpubp.one_hot(y, dtype="float32"))


@pytest.mark.parametrize("activation", ["sigmoid", "relu"])
def test_float32_check_of_exercise_4_detects_a_missing_penalty(exercise_4, activation):
    params, problem = exercise_4
    regularized, unregularized = (
        gpubp.Objective(*problem, lam, activation, backend="cpu") for lam in (1, 0)
    )
    assert gpubp.check_gradient(regularized, params).passed
    assert not gpubp.check_gradient(
        lambda p: (regularized(p)[0], unregularized(p)[1]), params
    ).passed


def test_float32_check_of_exercise_4_detects_a_derivative_at_the_activation(exercise_4):
    params, (layers, X, Y) = exercise_4

    def function(params):
        intermediates = gpubp.trace(params, layers, X[::10], Y[::10], 1)
        double_sigmoid = 1 / (1 + np.exp(-intermediates["a2"][:, 1:]))
        d2 = (
            intermediates["d3"]
            @ gpubp.roll(params, layers)[1][:, 1:]
            * double_sigmoid
            * (1 - double_sigmoid)
        )
        Theta1_grad = (
            intermediates["Theta1_grad"] + (d2 - intermediates["d2"]).T @ intermediates["a1"] / 500
        )
        return intermediates["J"], gpubp.unroll([Theta1_grad, intermediates["Theta2_grad"]])

    check = gpubp.check_gradient(function, params, layers=layers)
    assert not check.passed and "FAILED in Theta1 (" in repr(check)


@parametrize_activation
@parametrize_loss
@pytest.mark.parametrize("layers", [(3, 5, 3), (20, 30, 20, 3)])
def test_correct_float32_gradient_passes(activation, loss, layers):
    _, X, Y = (a.astype("float32") for a in oracle.make_random_case(layers, 50, loss))
    objective = gpubp.Objective(layers, X, Y, 1, activation, loss, "cpu")
    assert gpubp.check_gradient(objective, gpubp.init_params(layers, dtype="float32")).passed


def test_kink_within_the_longest_step_passes():
    assert gpubp.check_gradient(lambda p: (abs(p).sum(), np.sign(p)), [1, 3e-5]).passed


@pytest.mark.parametrize("layers", [(3, 5, 4, 3), (60, 30, 4, 3)])
@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_failed_check_of_an_objective_names_the_theta(layers, factor):
    class CorruptedObjective(gpubp.Objective):
        def __call__(self, params):
            J, grad = super().__call__(params)
            thetas = gpubp.roll(grad, layers)
            return J, gpubp.unroll([thetas[0], factor * thetas[1], thetas[2]])

    params, X, Y = oracle.make_random_case(layers, 5, "logistic")
    check = gpubp.check_gradient(CorruptedObjective(layers, X, Y, 1, backend="cpu"), params)
    assert not check and check.wrong_thetas == ("Theta2",)


def test_results_stay_on_a_second_gpu(request):
    require_gpu(request.config)
    cupy = pytest.importorskip("cupy")
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        params, X_device, y = map(cupy.asarray, (PARAMS, X, Y.argmax(axis=1)))
    Y_device = gpubp.one_hot(y, range(2))
    for arguments in (params, PARAMS, cupy.asarray(PARAMS)):
        intermediates = gpubp.trace(
            arguments, (3, 4, 2), X_device, Y_device, 1, sample_weight=np.ones(5)
        )
        expected = gpubp.cost_and_gradient(PARAMS, (3, 4, 2), X, np.eye(2)[Y.argmax(axis=1)], 1)
        np.testing.assert_allclose(to_numpy(intermediates["grad"]), expected[1])
    thetas = gpubp.roll(params, (3, 4, 2))
    results = [*intermediates.values(), *thetas, gpubp.unroll(thetas), Y_device]
    assert {result.device.id for result in results} == {1}
    problem = (3, 4, 2), X_device, Y_device
    assert gpubp.check_gradient(lambda p: gpubp.cost_and_gradient(p, *problem), params, None, 2)
    assert gpubp.check_gradient(gpubp.Objective(*problem), params, directions=2)
    assert cupy.cuda.Device().id == 0


@pytest.mark.parametrize("weights", [None, [2, 0, 1, 1, 3]])
def test_replayed_cost_is_bit_identical_and_still_validated(weights):
    def evaluate_cost(params=PARAMS, X=X):
        return gpubp.cost_and_gradient(params, (3, 4, 2), X, Y, 0.7, sample_weight=weights)

    first, other = evaluate_cost(), evaluate_cost(-PARAMS, np.asfortranarray(2 * X))
    replayed = [evaluate_cost() for _ in range(30)]
    np.testing.assert_array_equal(
        np.r_[evaluate_cost(-PARAMS, np.asfortranarray(2 * X))], np.r_[other]
    )
    for J, grad in replayed:
        assert type(J) is np.float64 and first[0] == J and np.array_equal(grad, first[1])
    with pytest.raises(ValueError, match=r"params\[2\] is inf"):
        evaluate_cost(set_element(PARAMS, np.inf))
