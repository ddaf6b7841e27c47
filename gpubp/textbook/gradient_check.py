"""`gpubp.check_gradient`: comparison of a gradient with central finite differences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_array_api_obj

from gpubp.backends.host import to_numpy
from gpubp.network import layout
from gpubp.objective.objective import Objective
from gpubp.utils import checks
from gpubp.utils.arrays import Array, Function, asarray_like, get_namespace
from gpubp.utils.devices import use_device_of

_MAX_EXHAUSTIVE_PARAMETERS = 500
_RANDOM_DIRECTIONS = 10
_NOISE_SAMPLES = 10
_NOISE_STEP_RATIO = 0.1  # of the shortest step: so short that only rounding error remains
_ERROR_MARGIN = 3  # times the estimated finite-difference error, allowed for a correct gradient


def _compute_norm(vector: Array) -> Array:
    return np.sqrt(np.sum(vector * vector))  # NumPy's own would wake the BLAS's threads


class _Precision(NamedTuple):
    steps: tuple[float, ...]  # a long step has less rounding error, a short one less truncation
    min_tolerance: float
    max_tolerance: float


_FLOAT64 = _Precision((1e-4, 1e-5, 1e-6), 1e-6, 1e-6)
_FLOAT32 = _Precision((3e-1, 3e-2, 3e-3), 1e-5, 2e-2)


@dataclass(frozen=True)
class GradientCheck:
    """The result of `check_gradient`; true if it passed.

    Attributes
    ----------
    relative_difference : float
        norm(numerical - analytic) / norm(numerical + analytic).
    tolerance : float
        The largest difference attributable to finite-difference error.
    numerical, analytic : ndarray of shape (direction_count,)
        The directional derivatives, from finite differences and from the gradient.
    wrong_thetas : tuple of str
        After a failure, such as ("Theta1",), if the layers are known.
    """

    relative_difference: float
    tolerance: float
    numerical: Array
    analytic: Array
    wrong_thetas: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether the relative difference is below the tolerance."""
        return self.relative_difference < self.tolerance

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        location = f" in {' and '.join(self.wrong_thetas)}" if self.wrong_thetas else ""
        failure = f"FAILED{location} (expected below {self.tolerance:.0e})"
        return (
            f"<gradient check {'passed' if self.passed else failure}: relative difference "
            f"{self.relative_difference:.1e} over {len(self.numerical)} directions>"
        )


class _Comparison(NamedTuple):
    """The directional derivatives at one step size. `difference` and `error_bound` are relative."""

    numerical: Array
    analytic: Array
    difference: float
    error_bound: float  # the difference that truncation and rounding could cause


@dataclass(frozen=True)
class _GradientChecker:
    """Checks the entries of the gradient at `indices`."""

    function: Function
    params: Array
    grad: Array
    indices: Array | slice
    precision: _Precision
    directions: int | None
    seed: int

    def generate_directions(self) -> Iterator[Array]:
        """Yield unit vectors over `indices`, the same ones at each call."""
        params = to_numpy(self.params)[self.indices].astype(float)
        if self.directions is None and self.grad.size <= _MAX_EXHAUSTIVE_PARAMETERS:
            yield from np.eye(params.size)
            return
        rng = np.random.default_rng(self.seed)
        for _ in range(self.directions or _RANDOM_DIRECTIONS):
            vector = rng.standard_normal(params.size)
            yield vector / _compute_norm(vector)
        if self.directions is None and params.any():
            yield params / _compute_norm(params)  # along which an error in the penalty accumulates

    def probe_direction(self, direction: Array, step: float) -> tuple[float, float, float, float]:
        """Return the central difference, the analytic slope, the truncation error and abs(cost)."""
        offset = np.zeros(self.grad.size)
        offset[self.indices] = step * direction
        offset = asarray_like(get_namespace(self.params), offset, self.params)
        costs, slopes = [], []
        for params in (self.params + offset, self.params - offset):
            J, grad = self.function(params)
            costs.append(float(J))
            slopes.append(np.sum(to_numpy(grad)[self.indices] * direction))
        slope = np.sum(self.grad[self.indices] * direction)
        # The central difference is the mean slope over the step; this bounds its error at a kink.
        truncation = (slopes[0] + slopes[1]) / 2 - slope
        return (costs[0] - costs[1]) / (2 * step), slope, truncation, abs(costs[0])

    @cached_property
    def rounding_error(self) -> float:
        """The measured rounding error in a difference of two costs, and at least half an ulp."""
        step = _NOISE_STEP_RATIO * min(self.precision.steps)
        directions = islice(self.generate_directions(), _NOISE_SAMPLES)
        samples = [self.probe_direction(direction, step) for direction in directions]
        numerical, analytic, _, cost = np.array(samples).T
        measured = 2 * step * np.sqrt(np.mean((numerical - analytic) ** 2))
        epsilon = np.finfo(np.result_type(self.grad, np.float32)).eps
        return float(max(measured, epsilon * cost.max() / 2))

    def compare_at_best_step(self) -> _Comparison:
        """Return the comparison at the step size with the smallest error bound."""
        comparisons = []
        for step in self.precision.steps:
            probes = [self.probe_direction(u, step) for u in self.generate_directions()]
            numerical, analytic, truncation, _ = np.array(probes).T
            norm = float(max(_compute_norm(numerical + analytic), np.finfo(float).tiny))
            difference = float(_compute_norm(numerical - analytic)) / norm
            if difference < self.precision.min_tolerance:
                return _Comparison(numerical, analytic, difference, 0.0)
            rounding = self.rounding_error / (2 * step) * np.sqrt(len(probes))
            error_bound = _ERROR_MARGIN * float(_compute_norm(truncation) + rounding) / norm
            comparisons.append(_Comparison(numerical, analytic, difference, error_bound))
        return min(comparisons, key=lambda entry: np.nan_to_num(entry.error_bound, nan=np.inf))

    def find_wrong_thetas(self, layers: Sequence[int]) -> Iterator[str]:
        """Yield the name of each Theta that fails by itself, across all ensemble members."""
        member_indices = np.arange(self.grad.size).reshape(-1, layout.count_parameters(layers))
        for l in range(1, len(layers)):
            start, stop = (layout.count_parameters(layers[:end]) for end in (l, l + 1))
            result = replace(
                self, indices=member_indices[:, start:stop].ravel()
            ).compare_at_best_step()
            if not result.difference <= max(result.error_bound, self.precision.min_tolerance):
                yield f"Theta{l}"


def check_gradient(
    function: Function,
    params: Any,
    step: float | None = None,
    directions: int | None = None,
    seed: int = 0,
    layers: Sequence[int] | None = None,
) -> GradientCheck:
    """Compare a gradient with central finite differences of its cost.

    Parameters
    ----------
    function : callable
        `function(params) -> (J, grad)`, such as an Objective.
    params : array of shape (parameter_count,)
    step : float, optional
        By default the best of three step sizes.
    directions : int, optional
        The number of random directions. The default is every coordinate for up to 500 parameters,
        and otherwise 10 random directions and that of `params`.
    seed : int
    layers : sequence of int, optional
        Lets a failed check name the incorrect Thetas. An Objective supplies its own.

    Returns
    -------
    GradientCheck

    Raises
    ------
    ValueError
        If `params` is not a float vector, or the gradient has another shape.
    """
    params = params if is_array_api_obj(params) else np.asarray(params, dtype=float)
    xp = get_namespace(params)
    if params.ndim != 1 or not params.shape[0] or not xp.isdtype(params.dtype, "real floating"):
        raise ValueError("params must be a vector of floats; gpubp.unroll makes one from Thetas")
    if directions is not None:
        directions = checks.check_count("directions", directions)
    if isinstance(function, Objective):
        layers = function.layers
    elif layers is not None:
        layers = checks.check_layers(layers)
        checks.check_vector(params, layout.count_parameters(layers), layers)

    with use_device_of(params):
        grad = np.array(to_numpy(function(xp.asarray(params, copy=True))[1]))
        if grad.shape != tuple(params.shape):
            raise ValueError(f"the gradient has shape {grad.shape}, but params has {params.shape}")
        precision = _FLOAT32 if grad.dtype == np.float32 or params.dtype == xp.float32 else _FLOAT64
        if step is not None:
            precision = precision._replace(steps=(checks.check_number("step", step, True),))

        checker = _GradientChecker(function, params, grad, slice(None), precision, directions, seed)
        result = checker.compare_at_best_step()
        tolerance = min(precision.max_tolerance, max(result.error_bound, precision.min_tolerance))
        check = GradientCheck(result.difference, tolerance, result.numerical, result.analytic)
        if check.passed or layers is None:
            return check
        return replace(check, wrong_thetas=tuple(checker.find_wrong_thetas(layers)))
