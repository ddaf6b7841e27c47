"""Full-batch gradient descent, with a fixed learning rate or a line search."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gpubp.optimize.line_search import search_from_point
from gpubp.optimize.method import StepResult, compute_descent_direction, evaluate_initial_point
from gpubp.optimize.problem import Problem
from gpubp.utils.arrays import Array, Function, Namespace, make_zeros

_RATE_GROWTH = 1.5  # initial trial step over the previous step, so that steps can grow


class DescentState(NamedTuple):
    params: Array
    cost: float
    grad: Array
    velocity: Array  # a step is -rate * velocity
    rate: float  # of the previous step; 0 before the first


@dataclass(frozen=True)
class _GradientDescent:
    State: ClassVar = DescentState
    batch_size: ClassVar = None
    momentum: float = 0.0

    def init(self, problem: Problem, params: Array) -> DescentState:
        cost, grad = evaluate_initial_point(problem, params)
        return DescentState(params, cost, grad, problem.xp.zeros_like(params), 0.0)


@dataclass(frozen=True)
class LineSearchDescent(_GradientDescent):
    """Gradient descent with a line search that starts from the previous step length."""

    is_monotone: ClassVar = True

    def step(self, problem: Problem, state: DescentState, max_iterations: int) -> StepResult:
        point, evaluations = (state.params, state.cost, state.grad), 0
        if state.rate:
            velocity = state.grad + self.momentum * state.velocity
            t = _RATE_GROWTH * state.rate
            start, end, evaluations = search_from_point(problem, *point, -velocity, t)
            if end is not start:
                state = DescentState(end.params, end.cost, end.grad, velocity, end.t)
                return StepResult(state, [end.cost], evaluations)
        # First iteration, or the momentum direction failed: use steepest descent.
        direction = compute_descent_direction(problem, state.grad)
        start, end, extra_evaluations = search_from_point(problem, *point, direction, 1.0)
        if end is start:
            return StepResult(state, [], evaluations + extra_evaluations)
        rate = end.t / -start.slope  # the unit direction is -grad / -start.slope
        state = DescentState(end.params, end.cost, end.grad, state.grad, rate)
        return StepResult(state, [end.cost], evaluations + extra_evaluations)


def _apply_momentum_update(
    xp: Namespace, params: Array, velocity: Array, grad: Array, rate: Array, momentum: Array
) -> tuple[Array, Array]:
    velocity = momentum * velocity + grad
    return params - rate * velocity, velocity


@dataclass(frozen=True)
class _FixedRateStepper:
    """One update. The rate and momentum are array arguments, so one recording serves any value."""

    batch_size: ClassVar = None
    ring_count: ClassVar = 0
    records_immediately: ClassVar = False

    def build_step(self, problem: Problem) -> Function:
        xp, apply_update = problem.xp, problem.fuse(_apply_momentum_update)

        def step(
            params: Array, velocity: Array, grad: Array, costs: Array, settings: Array
        ) -> tuple[Array, ...]:
            params, velocity = apply_update(xp, params, velocity, grad, settings[0], settings[1])
            J, grad = problem.compute(params)
            return params, velocity, grad, xp.concat([costs[1:], xp.reshape(J, (1,))])

        return step


@dataclass(frozen=True)
class FixedRateDescent(_GradientDescent):
    """Gradient descent that replays several steps and reads their costs in one transfer."""

    is_monotone: ClassVar = False
    learning_rate: float = 1.0

    def step(self, problem: Problem, state: DescentState, max_iterations: int) -> StepResult:
        step_count = min(max_iterations, problem.steps_per_read)
        recent_costs = make_zeros(problem.xp, problem.steps_per_read + 1, state.params)
        settings = problem.make_constant([self.learning_rate, self.momentum], state.params)
        params, velocity, grad, recent_costs = problem.make_loop(_FixedRateStepper())(
            state.params, state.velocity, state.grad, recent_costs, settings, times=step_count
        )
        costs = problem.read_values(recent_costs)[-step_count:]
        state = DescentState(params, costs[-1], grad, velocity, self.learning_rate)
        return StepResult(state, costs, step_count)
