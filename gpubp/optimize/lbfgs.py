"""Compact L-BFGS (Byrd, Nocedal and Schnabel, 1994), with an optional preconditioner as H0.

The rows of S and Y are the correction pairs: the steps s and the gradient differences y. Each loop
of the two-loop recursion is a triangular solve with R, the upper triangle of S Y'. The inverse of R
is updated incrementally, so a direction takes a fixed number of matrix-vector products for any
history length.

Storing the newest pair, computing the direction and evaluating the unit step need no device-to-host
transfer, so they are recorded as one step. The host tests the strong Wolfe conditions, and
continues the line search if they fail.
"""

from dataclasses import dataclass
from functools import partial
from math import inf
from typing import ClassVar, NamedTuple

import numpy as np

from gpubp.optimize.line_search import Trial, search_from_point, search_strong_wolfe
from gpubp.optimize.method import StepResult, compute_descent_direction, evaluate_initial_point
from gpubp.optimize.problem import Problem
from gpubp.utils.arrays import Array, Function, Namespace, make_zeros, put_row, subtract

_H0_SCALE = 1.4  # empirical; the standard scaling s'y / y'H0y gives too short steps here
_MIN_RELATIVE_CURVATURE = 1e-4  # s'y over -s'grad; a pair below it is not stored
_MIN_CURVATURE = 1e-30  # of s'y, so that its reciprocal is finite in float32
_WORKING_VECTOR_COUNT = 14  # in addition to S and Y


class CorrectionPairs(NamedTuple):
    """The L-BFGS history. A step writes one row of S and Y in place, and replaces the rest."""

    S: Array  # a ring buffer with one free row
    Y: Array
    R_inverse: Array  # zero in the row and column of each pair that is not in use
    sy: Array  # the diagonal of R
    s: Array  # the newest pair, which the next step stores
    y: Array
    trial_scalars: Array  # the latest unit step's cost, and its slopes at both ends


class LbfgsState(NamedTuple):
    params: Array
    cost: float
    grad: Array
    pairs: tuple[Array, ...]  # the fields of CorrectionPairs
    free_row: int  # of S and Y, where the next pair is stored
    has_pairs: bool
    preconditioner_state: tuple[Array, ...]  # empty without a preconditioner
    iteration: int


def _update_triangular_inverse(
    xp: Namespace,
    R_inverse: Array,
    R_inverse_u: Array,
    sy: Array,
    is_newest: Array,
    *row_masks: Array,
) -> Array:
    """inv([R, u; 0, sy]) = [inv(R), -inv(R) u/sy; 0, 1/sy], with the oldest pair's row zeroed."""
    is_newest_row, is_kept_row = row_masks
    return (R_inverse + (is_newest_row - R_inverse_u) / sy * is_newest) * is_kept_row


def _set_masked_entry(xp: Namespace, vector: Array, is_newest: Array, value: Array) -> Array:
    return vector * (1 - is_newest) + is_newest * value


def _apply_h0_scaling(xp: Namespace, vector: Array, scale: float, sy: Array, yHy: Array) -> Array:
    return vector * (scale * sy / yHy)


def _multiply_add(xp: Namespace, total: Array, a: Array, b: Array) -> Array:
    return total + a * b


@dataclass(frozen=True)
class _LbfgsStepper:
    """Stores the newest pair and evaluates the unit step along -H grad."""

    batch_size: ClassVar = None
    ring_count: ClassVar = 2
    records_immediately: ClassVar = True

    def build_step(self, problem: Problem) -> Function:
        xp, fuse, matmul = problem.xp, problem.fuse, problem.xp.matmul
        difference, field_count = partial(fuse(subtract), xp), len(CorrectionPairs._fields)

        def store_newest_pair(
            pairs: CorrectionPairs, row_index: Array, masks: Array
        ) -> tuple[CorrectionPairs, Array]:
            """`masks[0]` is 1 only at the newest pair, and `masks[1]` is 0 only at the oldest."""
            S, Y, R_inverse, diagonal, s, y, _ = pairs
            S, Y = put_row(xp, S, row_index, s), put_row(xp, Y, row_index, y)
            sy, is_newest = matmul(s, y), masks[0, :]
            R_inverse_u = matmul(R_inverse, matmul(S, y))[:, None]
            row_masks = masks.mT[:, :1], masks.mT[:, 1:]
            R_inverse = fuse(_update_triangular_inverse)(
                xp, R_inverse, R_inverse_u, sy, is_newest, *row_masks
            )
            diagonal = fuse(_set_masked_entry)(xp, diagonal, is_newest, sy)
            return CorrectionPairs(S, Y, R_inverse, diagonal, *pairs[4:]), sy

        def apply_inverse_hessian(
            pairs: CorrectionPairs, sy: Array, grad: Array, preconditioner_state: tuple[Array, ...]
        ) -> Array:
            """Return H grad, where H is H0 scaled by the newest pair and updated by all pairs."""
            S, Y, R_inverse, diagonal, _, y, _ = pairs
            alpha = matmul(R_inverse, matmul(S, grad))
            r, Hy, scale = difference(matmul(alpha, Y), grad), y, 1.0
            if preconditioner_state and problem.preconditioner:
                solve = problem.preconditioner.solve
                r, Hy = solve(preconditioner_state, r), solve(preconditioner_state, y)
                scale = _H0_SCALE
            r = fuse(_apply_h0_scaling)(xp, r, scale, sy, matmul(y, Hy))
            beta = matmul(fuse(_multiply_add)(xp, matmul(Y, r), diagonal, alpha), R_inverse)
            return difference(matmul(beta, S), r)

        def step(*arrays: Array) -> tuple[Array, ...]:
            params, grad, row_index, masks, *preconditioner_state = arrays[field_count:]
            pairs, sy = store_newest_pair(CorrectionPairs(*arrays[:field_count]), row_index, masks)
            trial = difference(
                params, apply_inverse_hessian(pairs, sy, grad, tuple(preconditioner_state))
            )
            s = difference(trial, params)
            J, trial_grad = problem.compute(trial)
            trial_scalars = xp.concat(
                [J[None], matmul(grad[None, :], s), matmul(trial_grad[None, :], s)]
            )
            return *pairs[:4], s, difference(trial_grad, grad), trial_scalars, trial, trial_grad

        return step


@dataclass(frozen=True)
class Lbfgs:
    State: ClassVar = LbfgsState
    is_monotone: ClassVar = True
    batch_size: ClassVar = None

    history: int | None = None  # the number of pairs; None uses `Problem.history`
    precondition: bool = True

    def init(self, problem: Problem, params: Array) -> LbfgsState:
        ring_size, size = (self.history or problem.history) + 1, params.shape[0]
        problem.require_vectors(2 * ring_size + _WORKING_VECTOR_COUNT, "the history of L-BFGS")
        cost, grad = evaluate_initial_point(problem, params)
        ring_shape = ring_size, size
        shapes = ring_shape, ring_shape, (ring_size, ring_size), ring_size, size, size, 3
        pairs = tuple(make_zeros(problem.xp, shape, params) for shape in shapes)
        return LbfgsState(params, cost, grad, pairs, 0, False, (), 0)

    def step(self, problem: Problem, state: LbfgsState, max_iterations: int) -> StepResult:
        preconditioner = problem.preconditioner if self.precondition else None
        if preconditioner is None:
            state = state._replace(preconditioner_state=())
        elif state.iteration % preconditioner.interval == 0 or not state.preconditioner_state:
            preconditioner_state = preconditioner.estimate_curvature(
                state.params, state.grad, state.iteration
            )
            state = state._replace(preconditioner_state=preconditioner_state)

        evaluations = 0
        if state.has_pairs:
            step_result = _try_quasi_newton_step(problem, state)
            if step_result.costs:
                return step_result
            state, evaluations = step_result.state, step_result.evaluations
        # First iteration, or the line search failed: restart with H0 alone, then steepest descent.
        preconditioned = (
            [preconditioner.solve(state.preconditioner_state, state.grad)] if preconditioner else []
        )
        for gradient in (*preconditioned, state.grad):
            point = state.params, state.cost, state.grad
            direction = compute_descent_direction(problem, gradient)
            start, end, extra_evaluations = search_from_point(problem, *point, direction, 1.0)
            evaluations += extra_evaluations
            if end is not start:
                state = _advance_state(problem, _reset_history(problem, state), start, end)
                return StepResult(state, [end.cost], evaluations)
        return StepResult(_reset_history(problem, state), [], evaluations)


def _get_ring_tables(problem: Problem, ring_size: int, template: Array) -> tuple[Array, Array]:
    """Return the row index and the masks for each position in the ring buffer."""
    if ring_size not in problem.constant_cache:
        newest = np.eye(ring_size)
        masks = np.stack([newest, 1 - np.roll(newest, 1, axis=1)], axis=1)
        tables = np.arange(ring_size)[:, None], masks
        problem.constant_cache[ring_size] = tuple(
            problem.make_constant(table, template) for table in tables
        )
    return problem.constant_cache[ring_size]


def _try_quasi_newton_step(problem: Problem, state: LbfgsState) -> StepResult:
    """Search along -H grad. After a failure, `costs` is empty but S and Y may be new arrays."""
    ring_size = state.pairs[0].shape[0]
    oldest_row = (state.free_row + 1) % ring_size
    indices, masks = _get_ring_tables(problem, ring_size, state.params)
    *arrays, params, grad = problem.make_loop(_LbfgsStepper())(
        *state.pairs,
        state.params,
        state.grad,
        indices[state.free_row, ...],
        masks[state.free_row, ...],
        *state.preconditioner_state,
    )
    pairs = CorrectionPairs(*arrays)
    state = state._replace(pairs=(pairs.S, pairs.Y, *state.pairs[2:]))
    cost, initial_slope, slope = problem.read_values(pairs.trial_scalars)
    if not -inf < initial_slope < 0:
        return StepResult(state, [], 1)
    start = Trial(0.0, state.cost, initial_slope, state.params, state.grad)
    first_trial = Trial.from_evaluation(1.0, cost, slope, params, grad)
    end, extra_evaluations = search_strong_wolfe(problem, start, pairs.s, first_trial)
    if end is start:
        return StepResult(state, [], 1 + extra_evaluations)
    if _satisfies_curvature_condition(start, end):
        state = state._replace(pairs=tuple(pairs), free_row=oldest_row)
    pair = (pairs.s, pairs.y) if end is first_trial else None
    state = _advance_state(problem, state, start, end, pair)
    return StepResult(state, [end.cost], 1 + extra_evaluations)


def _satisfies_curvature_condition(start: Trial, end: Trial) -> bool:
    sy = end.t * (end.slope - start.slope)
    return sy > max(-_MIN_RELATIVE_CURVATURE * end.t * start.slope, _MIN_CURVATURE)


def _advance_state(
    problem: Problem,
    state: LbfgsState,
    start: Trial,
    end: Trial,
    pair: tuple[Array, Array] | None = None,
) -> LbfgsState:
    """Return the state at `end`, with the new pair if it satisfies the curvature condition."""
    pairs, has_pairs = CorrectionPairs(*state.pairs), state.has_pairs
    if _satisfies_curvature_condition(start, end):
        difference = partial(problem.fuse(subtract), problem.xp)
        s, y = pair or (difference(end.params, start.params), difference(end.grad, start.grad))
        pairs, has_pairs = pairs._replace(s=s, y=y), True
    return state._replace(
        params=end.params,
        cost=end.cost,
        grad=end.grad,
        pairs=tuple(pairs),
        has_pairs=has_pairs,
        iteration=state.iteration + 1,
    )


def _reset_history(problem: Problem, state: LbfgsState) -> LbfgsState:
    pairs = CorrectionPairs(*state.pairs)
    pairs = pairs._replace(R_inverse=problem.xp.zeros_like(pairs.R_inverse))
    return state._replace(pairs=tuple(pairs), has_pairs=False)
