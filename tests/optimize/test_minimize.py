"""`minimize` on plain callables."""

import math

import numpy as np
import pytest
from array_api_compat import device
from scipy.optimize import rosen, rosen_der

import gpubp
from gpubp.backends.host import to_numpy


def rosenbrock(x):
    return rosen(x), rosen_der(x)


def make_quadratic(lib, dtype="float64"):
    hessian_diagonal = lib.array(np.linspace(1, 10, 6, dtype=dtype))
    return lambda x: (lib.xp.sum(hessian_diagonal * (x - 1) ** 2) / 2, hessian_diagonal * (x - 1))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("lbfgs", {"history": 3}),
        ("gd", {}),
        ("gd", {"momentum": 0.5}),
        ("gd", {"learning_rate": 0.1, "momentum": 0.3}),
        ("sgd", {"learning_rate": 0.05, "momentum": 0.6, "nesterov": True}),
        ("adam", {"learning_rate": 0.2, "beta1": 0.6}),
    ],
)
def test_every_method_works_in_every_library(lib, dtype, method, settings):
    start = lib.array(np.zeros(6, dtype))
    result = gpubp.minimize(make_quadratic(lib, dtype), start, method, 60, **settings)
    np.testing.assert_allclose(to_numpy(result.params), 1, atol=2e-3)
    assert (result.params.dtype, device(result.params)) == (start.dtype, device(start))
    assert len(result.history) == result.iterations and not to_numpy(start).any()


def test_rosenbrock_from_a_distant_start():
    result = gpubp.minimize(rosenbrock, [76, 97, 20, 120, 0.01, 1e4], max_iter=5000)
    assert result.reason == "converged" and abs(rosen_der(result.params)).max() < 1e-6
    # The global or the local minimum.
    assert result.cost < 1e-15 or result.cost == pytest.approx(3.97394, abs=1e-4)


def test_stops_at_a_target_cost_after_few_evaluations():
    result = gpubp.minimize(rosenbrock, [-1.2, 1.0], target_cost=1e-12)
    assert result.reason == "target_cost" and result.evaluations < 60


def test_cost_is_monotone_up_to_rounding():
    result = gpubp.minimize(
        lambda x: (rosen(x) + 1, rosen_der(x)), np.zeros(30), max_iter=2000, tol=0
    )
    assert np.diff(result.history).max() < 1e-14 and result.cost == pytest.approx(1)


@pytest.mark.parametrize("method", ["lbfgs", "gd"])
def test_nan_beyond_a_radius_is_a_failed_trial(method):
    def nan_outside_radius(x):
        return (np.nan, x * np.nan) if x @ x > 0.01 else (-x.sum(), -np.ones(2))

    result = gpubp.minimize(nan_outside_radius, np.zeros(2), method)
    assert result.cost == pytest.approx(-(0.02**0.5), rel=1e-3)
    assert result.cost == nan_outside_radius(result.params)[0]


def test_resuming_a_converged_run_stays_converged():
    converged = gpubp.minimize(lambda x: (x @ x, 2 * x), np.ones(3))
    resumed = gpubp.minimize(lambda x: (x @ x, 2 * x), converged)
    assert resumed.reason == "converged" and resumed.cost <= converged.cost < 1e-25


def test_float32_converges_to_its_precision():
    def rosenbrock_float32(x):
        return np.float32(rosen(x) + 1), rosen_der(x)

    result = gpubp.minimize(rosenbrock_float32, np.zeros(8, np.float32), max_iter=1000)
    assert result.reason == "converged" and result.params.dtype == np.float32
    np.testing.assert_allclose(result.params, 1, atol=5e-3)


def test_a_callable_may_reuse_its_buffer():
    buffer = np.empty(2)

    def rosenbrock_in_buffer(x):
        buffer[:] = rosen_der(x)
        return rosen(x), buffer

    assert gpubp.minimize(rosenbrock_in_buffer, [-1.2, 1.0]).cost < 1e-15


@pytest.mark.parametrize("method", ["gd", "sgd"])
def test_divergence_reports_iteration_and_learning_rate(method):
    result = gpubp.minimize(lambda x: (x @ x, 2 * x), np.ones(2), method, learning_rate=5)
    assert result.reason == "diverged" and result.cost == 2
    assert f"iteration {result.iterations + 1}" in result.stop and "learning_rate" in result.stop
    assert result.params.tolist() == [1, 1]


def test_stop_reasons():
    reports = []
    start = np.zeros(5)
    stopped = gpubp.minimize(
        rosenbrock, start, callback=lambda progress: reports.append(progress) or len(reports) > 2
    )
    assert (stopped.reason, [progress.iteration for progress in reports]) == ("callback", [1, 2, 3])
    assert [progress.cost for progress in reports] == stopped.history
    assert gpubp.minimize(rosenbrock, start, time_limit=0).reason == "time_limit"
    limited = gpubp.minimize(rosenbrock, start, max_iter=4)
    assert (limited.reason, limited.iterations) == ("max_iter", 4)
    assert gpubp.minimize(rosenbrock, start, max_iter=0).cost == 4


@pytest.mark.parametrize("method", ["lbfgs", "gd", "adam"])
def test_keyboard_interrupt_carries_a_resumable_result(method):
    calls = iter(range(100))

    def interrupt_after_25_calls(x):
        if next(calls) == 25:
            raise KeyboardInterrupt
        return rosenbrock(x)

    with pytest.raises(gpubp.Interrupted) as caught:
        gpubp.minimize(interrupt_after_25_calls, np.zeros(5), method)
    result = caught.value.result
    assert result.reason == "interrupted" and result.cost == min(result.history)
    resumed = gpubp.minimize(rosenbrock, result, max_iter=30 - result.iterations)
    assert resumed.history == gpubp.minimize(rosenbrock, np.zeros(5), method, 30).history


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "newton"}, "unknown method 'newton'"),
        ({"learning_rate": 0.1}, "lbfgs has no setting 'learning_rate'"),
        ({"dropout": 0.5}, "line search"),
        ({"method": "adam", "batch_size": 10}, "need a gpubp.Objective"),
        ({"method": "adam", "learning_rate": 0}, "learning_rate must be"),
        (
            {"method": "adam", "warmup_epochs": 3, "decay_epochs": 3},
            r"less than decay_epochs \(3\), not 3",
        ),
        ({"method": "gd", "momentum": 1}, "momentum must be below 1"),
        ({"max_iter": -1}, "max_iter must be"),
        ({"params": [1, np.nan]}, r"params\[1\] is nan"),
        ({"params": [1e200, 1]}, "not finite at the starting point"),
        ({"params": np.ones((2, 2))}, "must be a vector"),
        ({"objective": lambda x: (1.0, x[1:])}, "the gradient has shape"),
    ],
)
def test_invalid_arguments_raise(settings, message):
    with pytest.raises(ValueError, match=message):
        gpubp.minimize(**{"objective": rosenbrock, "params": np.zeros(2)} | settings)


WRONG_GRADIENTS = {
    "negated": lambda x: -rosen_der(x),
    "reversed": lambda x: rosen_der(x)[::-1],
    "shifted": lambda x: rosen_der(x) + 1,
    "missing component": lambda x: rosen_der(x) * (np.arange(4) > 0),
    "missing term": lambda x: 2 * (x - 2),
    "zero": np.zeros_like,
    "absolute value": lambda x: abs(rosen_der(x)),
}


@pytest.mark.parametrize("name", WRONG_GRADIENTS)
def test_wrong_gradient_is_detected(name):
    start = np.array([-1.2, 1, 0.5, 2])
    result = gpubp.minimize(lambda x: (rosen(x), WRONG_GRADIENTS[name](x)), start, max_iter=2000)
    assert result.reason == "wrong_gradient" and "check_gradient" in result.stop


@pytest.mark.parametrize("method", ["lbfgs", "gd"])
def test_nonsmooth_minimum_is_not_a_wrong_gradient(method):
    result = gpubp.minimize(lambda x: (abs(x - 0.3).sum(), np.sign(x - 0.3)), [2.0, -1.7], method)
    assert result.reason == "converged"


def test_badly_scaled_parameters_are_not_a_wrong_gradient():
    data = np.random.default_rng(0).normal(5000, 2, 200)

    def negative_log_likelihood(p):
        z = (data - p[0]) / p[1]
        return math.log(p[1]) + np.mean(z * z) / 2, np.array([-z.mean(), 1 - np.mean(z * z)]) / p[1]

    x = np.linspace(545, 555, 101)

    def gaussian_fit_loss(p):
        u = (x - p[1]) / p[2]
        gaussian = np.exp(-u * u / 2)
        error = p[0] * gaussian - 900 * np.exp(-2 * (x - 550) ** 2)
        jacobian = np.array([gaussian, p[0] * gaussian * u / p[2], p[0] * gaussian * u * u / p[2]])
        return error @ error / 2, jacobian @ error

    assert gpubp.minimize(negative_log_likelihood, [4999.5, 2.5]).reason == "converged"
    assert gpubp.minimize(gaussian_fit_loss, [800, 550.2, 0.6], max_iter=1000).reason == "converged"
