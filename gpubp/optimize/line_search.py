"""The strong Wolfe line search, with cubic interpolation (Nocedal and Wright, section 3.5)."""

from math import inf, isfinite, sqrt
from typing import NamedTuple, Self

from gpubp.optimize.problem import Problem
from gpubp.utils.arrays import Array, Namespace

_WOLFE_C1 = 1e-4  # sufficient decrease (Armijo) condition
_WOLFE_C2 = 0.9  # curvature condition
_MAX_TRIALS = 40
_ROUNDING_ULPS = 4  # costs that differ by less are treated as equal
_BRACKET_MARGIN = 0.1  # fraction excluded at each end, so that the bracket shrinks
_MIN_EXTRAPOLATION, _MAX_EXTRAPOLATION = 2, 10  # factors on a step that is too short
_MIN_RELATIVE_BRACKET_WIDTH = 1e-3  # relative to the step; the search stops below it


class Trial(NamedTuple):
    """The function at params + t * direction. `slope` is the directional derivative."""

    t: float
    cost: float  # infinite for a failed trial
    slope: float
    params: Array
    grad: Array

    @classmethod
    def from_evaluation(
        cls, t: float, cost: float, slope: float, params: Array, grad: Array
    ) -> Self:
        return cls(t, cost if isfinite(cost + slope) else inf, slope, params, grad)


def _add_step(xp: Namespace, params: Array, t: float, direction: Array) -> Array:
    return params + t * direction


def evaluate_trial(problem: Problem, params: Array, direction: Array, t: float) -> Trial:
    """Evaluate the function at params + t * direction, with one device-to-host transfer."""
    params = problem.fuse(_add_step)(problem.xp, params, t, direction)
    J, grad = problem.evaluate(params)
    cost, slope = problem.read_values(J, problem.xp.matmul(grad, direction))
    return Trial.from_evaluation(t, cost, slope, params, grad)


def _find_cubic_minimizer(a: Trial, b: Trial) -> float | None:
    """Return the minimizer of the cubic that matches both costs and slopes, or None."""
    d1 = a.slope + b.slope - 3 * (a.cost - b.cost) / (a.t - b.t)
    discriminant = d1 * d1 - a.slope * b.slope
    if not 0 <= discriminant < inf:
        return None
    d2 = sqrt(discriminant) if b.t > a.t else -sqrt(discriminant)
    denominator = b.slope - a.slope + 2 * d2
    return b.t - (b.t - a.t) * (b.slope + d2 - d1) / denominator if denominator else None


def _interpolate_step(low: Trial, high: Trial) -> float:
    """Return the next step length inside a bracket (the zoom phase)."""
    minimizer = _find_cubic_minimizer(low, high) if isfinite(high.cost) else low.t
    fraction = 0.5 if minimizer is None else (minimizer - low.t) / (high.t - low.t)
    return low.t + min(max(fraction, _BRACKET_MARGIN), 1 - _BRACKET_MARGIN) * (high.t - low.t)


def _extrapolate_step(previous: Trial, last: Trial) -> float:
    """Return the next step length before a minimum is bracketed."""
    minimizer = _find_cubic_minimizer(previous, last)
    if minimizer is None or minimizer < last.t:
        return _MAX_EXTRAPOLATION * last.t
    return min(max(minimizer, _MIN_EXTRAPOLATION * last.t), _MAX_EXTRAPOLATION * last.t)


def search_strong_wolfe(
    problem: Problem, start: Trial, direction: Array, trial: Trial
) -> tuple[Trial, int]:
    """Search from a first trial. Return the accepted trial and the extra evaluation count.

    If no trial satisfies the strong Wolfe conditions, the finite trial of lowest cost is returned,
    which may be `start` itself.
    """
    cost_tolerance = _ROUNDING_ULPS * float(problem.xp.finfo(direction.dtype).eps) * abs(start.cost)
    # Steps that differ by less than this have costs that differ only by rounding.
    step_tolerance = max(-_BRACKET_MARGIN * cost_tolerance / start.slope, 1e-300)
    low, high = start, None  # the bracket: the best trial so far, and the opposite end
    evaluations = 0
    while True:
        armijo_bound = start.cost + _WOLFE_C1 * trial.t * start.slope
        has_decreased = trial.cost <= armijo_bound and trial.cost < low.cost
        # Near a minimum the decrease is below the rounding error, so only the slope is reliable.
        is_within_rounding = (
            abs(trial.cost - start.cost) <= cost_tolerance
            and trial.cost <= low.cost + cost_tolerance
        )
        if (has_decreased or is_within_rounding) and abs(trial.slope) <= -_WOLFE_C2 * start.slope:
            return trial, evaluations
        previous = low
        if not (has_decreased or is_within_rounding):
            high = trial
        elif trial.slope * (trial.t - low.t) >= 0:
            low, high = trial, low
        else:
            low = trial
        width = inf if high is None else abs(high.t - low.t)
        is_too_narrow = width <= max(_MIN_RELATIVE_BRACKET_WIDTH * low.t, step_tolerance)
        if is_too_narrow or evaluations == _MAX_TRIALS:
            return (low if low.cost < start.cost else start), evaluations
        t = _extrapolate_step(previous, low) if high is None else _interpolate_step(low, high)
        trial = evaluate_trial(problem, start.params, direction, t)
        evaluations += 1


def search_from_point(
    problem: Problem, params: Array, cost: float, grad: Array, direction: Array, t: float
) -> tuple[Trial, Trial, int]:
    """Search with initial step `t`. Return the start and end trials and the evaluation count."""
    (slope,) = problem.read_values(problem.xp.matmul(grad, direction))
    start = Trial(0.0, cost, slope, params, grad)
    if not -inf < slope < 0:
        return start, start, 0
    end, extra_evaluations = search_strong_wolfe(
        problem, start, direction, evaluate_trial(problem, params, direction, t)
    )
    return start, end, 1 + extra_evaluations
