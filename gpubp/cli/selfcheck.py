"""The verification of a backend on this machine, for `gpubp check`."""

import copy
import platform
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from gpubp import __version__
from gpubp.backends import Backend, get_backend
from gpubp.backends.base import FallBackWarning, WorkloadSize
from gpubp.backends.cpu.threads import get_blas_controller
from gpubp.backends.host import to_numpy
from gpubp.backends.replay import MAX_CAPTURE_ATTEMPTS
from gpubp.model.parameters import init_params
from gpubp.network.activations import ACTIVATIONS
from gpubp.network.losses import LOSSES
from gpubp.objective.objective import Objective
from gpubp.optimize.driver import minimize
from gpubp.textbook.functions import cost_and_gradient, one_hot
from gpubp.utils.arrays import Array, Function

_PACKAGES = ("numpy", "cupy", "cupy-cuda12x", "cupy-cuda13x", "nvmath-python")
_LAYERS = (60, 40, 30, 7)
_SMALL_ROW_COUNT, _THREADED_ROW_COUNT = 150, 2000
# Rounding gives about 1e-7 and 1e-16. TF32 or a float16 in a kernel would give 1e-4 or more.
_TOLERANCES = {"float32": 1e-5, "float64": 1e-12}
_TRAINING_TOLERANCE = 1e-8
_METHODS: dict[str, dict[str, Any]] = {
    "lbfgs": {},
    "gd": {"learning_rate": 0.2, "momentum": 0.5},
    "adam": {"learning_rate": 0.01, "batch_size": 64, "dropout": 0.1},
    "sgd": {"learning_rate": 0.05, "batch_size": 64},
}
_TRAINING_ITERATIONS = 20


class CheckResult(NamedTuple):
    backend: str
    name: str
    passed: bool
    detail: str

    @property
    def title(self) -> str:
        return f"{self.backend} {self.name}"

    def __str__(self) -> str:
        verdict = "ok" if self.passed else "FAILED"
        return f"{self.title:<18}{verdict:<8}{self.detail}"


def list_backends_to_check(selected: Backend) -> list[Backend]:
    return [selected] if selected.name == "cpu" else [get_backend("cpu"), selected]


def get_versions(backend: Backend) -> dict[str, str]:
    found = {"gpubp": __version__, "Python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    for library in get_blas_controller().lib_controllers:
        found["BLAS"] = f"{library.internal_api} {library.version}, threads: {library.num_threads}"
    return found | backend.get_versions()


def make_learnable_data(layers: Sequence[int], rows: int) -> tuple[Array, Array]:
    """Return learnable classes. X is exact in float32, so every dtype sees the same problem."""
    X = np.random.default_rng(0).standard_normal((rows, layers[0]), np.float32)
    return X, one_hot(X[:, : layers[-1]].argmax(axis=1), range(layers[-1]))


def _override_backend(backend: Backend, record: bool, **methods: Function) -> Backend:
    """Return a copy of a backend that uses one implementation for every workload."""
    clone = copy.copy(backend)
    vars(clone).update(methods, can_record=lambda workload: record, runs_before_recording=0)
    return clone


@cache
def _compute_reference(
    activation: str, loss: str, rows: int
) -> tuple[dict[str, Any], Array, Array, Array]:
    """Return a problem, parameters, and their cost and gradient in float64 NumPy."""
    X, Y = make_learnable_data(_LAYERS, rows)
    problem: dict[str, Any] = {
        "layers": _LAYERS,
        "X": X.astype(float),
        "Y": Y,
        "lam": 0.7,
        "activation": activation,
        "loss": loss,
        "sample_weight": 1.0 + np.arange(rows) % 3,
    }
    params = init_params(_LAYERS, dtype="float32").astype(float)
    return problem, params, *cost_and_gradient(params, **problem)


def _compute_relative_error(actual: Any, expected: Any) -> float:
    return float(np.linalg.norm(to_numpy(actual) - expected) / np.linalg.norm(expected))


def _check_gradients(backend: Backend, rows: int) -> tuple[bool, str]:
    max_errors = dict.fromkeys(_TOLERANCES, 0.0)
    for activation, loss, dtype in product(ACTIVATIONS, LOSSES, _TOLERANCES):
        problem, params, *expected = _compute_reference(activation, loss, rows)
        with Objective(**problem, backend=backend, dtype=dtype) as objective:
            for _ in range(MAX_CAPTURE_ATTEMPTS):  # so that the checked result is a replay
                objective(-params)
            errors = list(map(_compute_relative_error, objective(params), expected))
        error = float(np.max(errors))
        if not error <= _TOLERANCES[dtype]:
            return False, f"{activation} with the {loss} loss is off by {error:.1e} in {dtype}"
        max_errors[dtype] = max(max_errors[dtype], error)
    return True, "off by " + ", ".join(
        f"{error:.0e} in {dtype}" for dtype, error in max_errors.items()
    )


def _check_threads(cpu: Backend) -> tuple[bool, str]:
    threads = set()

    def sum_rows(function: Function, sources: Sequence[Any], workload: WorkloadSize) -> Array:
        def record_thread(*blocks: Array) -> Array:
            threads.add(threading.get_ident())
            return function(*blocks)

        return cpu.sum_rows(record_thread, sources, workload)

    passed, detail = _check_gradients(
        _override_backend(cpu, False, sum_rows=sum_rows), _THREADED_ROW_COUNT
    )
    return passed, f"{detail}; threads: {len(threads)}"


def _check_training(backend: Backend, method: str) -> tuple[bool, str]:
    problem, params, start, _ = _compute_reference("tanh", "softmax", _SMALL_ROW_COUNT)

    def compute_final_cost(backend: Backend) -> float:
        with Objective(**problem, backend=backend) as objective:
            return minimize(
                objective, params, method, _TRAINING_ITERATIONS, **_METHODS[method]
            ).cost

    cost = compute_final_cost(backend)
    passed, detail = bool(cost < start / 2), f"the cost goes from {start:.3f} to {cost:.3f}"
    if method == "lbfgs":  # its history and preconditioner follow the backend, and so its steps
        return passed, detail
    error = _compute_relative_error(
        cost, compute_final_cost(_override_backend(get_backend("cpu"), False))
    )
    return passed and error <= _TRAINING_TOLERANCE, f"{detail}, off plain NumPy's by {error:.0e}"


def _list_checks(backend: Backend) -> Iterator[tuple[str, Callable[[], tuple[bool, str]]]]:
    def make_gradient_check(
        base: Backend, record: bool, **methods: Function
    ) -> Callable[[], tuple[bool, str]]:
        return partial(
            _check_gradients, _override_backend(base, record, **methods), _SMALL_ROW_COUNT
        )

    yield "plain", make_gradient_check(backend.reference, False)
    if backend.name == "cpu":
        yield "recorded", make_gradient_check(backend, True)
        yield "threaded", partial(_check_threads, backend)
    elif backend.reference is backend:
        yield "fast path", lambda: (False, "cuBLAS cannot be called through nvmath-python")
    else:
        yield "fused", make_gradient_check(backend, False)
        yield "graph", make_gradient_check(backend, True)
        yield (
            "streamed",
            make_gradient_check(
                backend, True, fits_in_memory=lambda _: False, plan_block_rows=lambda *_: 32
            ),
        )
    for method in _METHODS:
        yield method, partial(_check_training, backend, method)


def run_checks(backend: Backend) -> Iterator[CheckResult]:
    """Compare each implementation with float64 NumPy, and run each optimizer briefly."""
    for name, check in _list_checks(backend):
        try:
            with warnings.catch_warnings(action="error", category=FallBackWarning):
                passed, detail = check()
        except Exception as error:  # any exception of a broken installation fails the check
            passed, detail = False, f"{type(error).__name__}: {error}"
        yield CheckResult(backend.name, name, passed, detail)
