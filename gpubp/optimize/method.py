"""The interface of an optimization method, and functions that the methods share."""

from collections.abc import Sequence
from math import isfinite
from typing import Any, ClassVar, NamedTuple, Protocol

from gpubp.optimize.problem import Problem
from gpubp.utils.arrays import Array, Namespace


class StepResult(NamedTuple):
    """The result of `Method.step`. Empty `costs` means that no step decreases the cost."""

    state: Any
    costs: Sequence[float]  # one for each iteration
    evaluations: int


class Method(Protocol):
    """An optimizer's settings, with `init` and `step` over an explicit state.

    A state is a NamedTuple of arrays, tuples of arrays and numbers, which includes `params` and
    `cost`. Its field order and the settings' names are part of the checkpoint format. If `step` is
    interrupted, its input state remains valid.
    """

    State: ClassVar[Any]
    is_monotone: ClassVar[bool]  # whether the cost never increases

    @property
    def batch_size(self) -> int | None: ...

    def init(self, problem: Problem, params: Array) -> Any: ...

    def step(self, problem: Problem, state: Any, max_iterations: int) -> StepResult:
        """Run between 1 and `max_iterations` iterations."""


def evaluate_initial_point(problem: Problem, params: Array) -> tuple[float, Array]:
    """Return the cost and gradient at `params`. Raise ValueError unless they are finite."""
    J, grad = problem.evaluate(params)
    cost, grad_sum = problem.read_values(J, problem.xp.sum(grad))
    if not isfinite(cost) or not isfinite(grad_sum):
        raise ValueError(
            f"the cost ({cost:g}) or its gradient is not finite at the starting point; scale the "
            "data or the parameters down"
        )
    return cost, grad


def _negate_and_normalize(xp: Namespace, grad: Array, tiny: float) -> Array:
    direction = grad / -(xp.max(xp.abs(grad), axis=-1, keepdims=True) + tiny)
    return direction / (xp.sqrt(xp.sum(direction * direction, axis=-1, keepdims=True)) + tiny)


def compute_descent_direction(problem: Problem, grad: Array) -> Array:
    """Return -grad / norm(grad), prescaled by the largest magnitude to prevent overflow."""
    tiny = float(problem.xp.finfo(grad.dtype).smallest_normal)
    return problem.fuse(_negate_and_normalize)(problem.xp, grad, tiny)
