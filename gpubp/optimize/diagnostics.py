"""Non-descent diagnostics: detect a run that stalled because its gradient is wrong.

Over a short step, even across a non-differentiable point, the central difference of the cost lies
between the directional derivatives at the two ends. A wrong gradient gives a discrepancy that is
independent of the step length, unlike curvature and rounding error.
"""

from itertools import pairwise
from math import isclose

import numpy as np

from gpubp.optimize.line_search import evaluate_trial
from gpubp.optimize.method import compute_descent_direction
from gpubp.optimize.problem import Problem
from gpubp.utils.arrays import Array

_RELATIVE_STEPS = 1e-3, 1e-4, 1e-5  # relative to each parameter's magnitude
EVALUATION_COUNT = 2 * 2 * len(_RELATIVE_STEPS)  # two directions, two ends
_MIN_PARAMETER_SCALE = 1e-2  # added to each magnitude, so that a zero is perturbed too
_COST_RTOL = 1e-6  # the cost may have been computed in float32, whatever its dtype
_SLOPE_RTOL = 1e-2
_DISCREPANCY_RTOL = 0.2  # two discrepancies within this tolerance count as equal


def _measure_discrepancy(problem: Problem, params: Array, direction: Array, t: float) -> float:
    """Return the central difference minus the analytic slope, or 0 if it is within tolerance."""
    try:
        left, right = (evaluate_trial(problem, params, direction, step) for step in (-t, t))
    except ArithmeticError, ValueError:  # the step left the function's domain: inconclusive
        return 0.0
    mean_slope, slope_range = (right.slope + left.slope) / 2, abs(right.slope - left.slope)
    discrepancy = (right.cost - left.cost) / (2 * t) - mean_slope
    rounding_error = _COST_RTOL * (abs(left.cost) + abs(right.cost)) / t
    tolerance = slope_range + _SLOPE_RTOL * abs(mean_slope) + rounding_error
    return discrepancy if abs(discrepancy) > tolerance else 0.0


def is_gradient_wrong(problem: Problem, params: Array, grad: Array) -> bool:
    """Return whether finite differences contradict `grad`, along it or a random direction."""
    scales = problem.xp.abs(params) + _MIN_PARAMETER_SCALE
    noise = problem.make_constant(np.random.default_rng(0).standard_normal(params.shape[0]), params)
    directions = [scales * compute_descent_direction(problem, v) for v in (scales * grad, noise)]
    discrepancies = [
        [_measure_discrepancy(problem, params, direction, step) for step in _RELATIVE_STEPS]
        for direction in directions
    ]
    return any(
        at_longer_step and isclose(at_longer_step, at_shorter_step, rel_tol=_DISCREPANCY_RTOL)
        for per_step in discrepancies
        for at_longer_step, at_shorter_step in pairwise(per_step)
    )
