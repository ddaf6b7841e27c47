"""`minimize`: the iteration loop and the stopping criteria that all methods share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf, isclose, isfinite
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_array_api_obj

from gpubp.optimize import diagnostics
from gpubp.optimize.method import Method, StepResult, evaluate_initial_point
from gpubp.optimize.problem import CallableProblem, Problem
from gpubp.optimize.result import Interrupted, Progress, Result
from gpubp.optimize.settings import get_method_name, make_method
from gpubp.utils import checks
from gpubp.utils.arrays import Array, Function, get_namespace

_TOL_WINDOW = 10  # iterations over which `tol` is measured
_DIVERGENCE_FACTOR = 1e4  # a cost above this multiple of the initial cost has diverged
_ROUNDING_ULPS = 4  # the default `tol` of a monotone method
_RESUME_COST_RTOL = 1e-5  # a larger change on resuming indicates a different function


class Termination(NamedTuple):
    reason: str
    message: str


_RUNNING = Termination("running", "The run goes on.")  # the message is stored in checkpoints
_WRONG_GRADIENT = Termination(
    "wrong_gradient",
    "The run stalled where the gradient contradicts the cost; test it with gpubp.check_gradient.",
)


@dataclass(frozen=True)
class _StoppingCriteria:
    """The stopping criteria that the caller passed to `minimize`."""

    max_iter: int
    tol: float | None
    target_cost: float | None
    time_limit: float | None
    callback: Callable[[Progress], Any] | None
    start_time: float


def _map_arrays(function: Function, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_map_arrays(function, part) for part in value)
    return function(value) if is_array_api_obj(value) else value


class _OptimizationRun:
    """A method's state, with the cost history, evaluation count and best state."""

    def __init__(
        self, problem: Problem, method: Method, start: Array, criteria: _StoppingCriteria
    ) -> None:
        self.problem, self.method, self.criteria = problem, method, criteria
        self.caller_params = start.params if isinstance(start, Result) else start
        self.history: list[float] = []
        self.evaluations = 0
        self._synchronize_settings(start)
        problem.plan_run(criteria.max_iter, method.batch_size)
        self.penalty, self.history_start = problem.penalty, 0
        if isinstance(start, Result):
            self._resume(start)
        else:
            self.state = method.init(problem, problem.prepare_params(start))
            self.evaluations += hasattr(self.state, "grad")
        self.best_state = self.state_before_best = self.state
        costs = self.history[self.history_start :]
        self.initial_cost = costs[0] if costs else self.state.cost
        self.final_iteration = len(self.history) + criteria.max_iter
        self.tol = criteria.tol
        if self.tol is None and method.is_monotone:
            self.tol = _ROUNDING_ULPS * float(problem.xp.finfo(self.state.params.dtype).eps)

    def _synchronize_settings(self, start: Array) -> None:
        criteria = self.criteria
        start_iteration = len(start.history) if isinstance(start, Result) else None
        settings = {
            "the method": self.method,
            "the starting iteration": start_iteration,
            "max_iter": criteria.max_iter,
            "tol": criteria.tol,
            "target_cost": criteria.target_cost,
            "having a time_limit": criteria.time_limit is not None,  # the values may differ
        }
        self.problem.check_consistent(settings)
        needs_each_iteration = bool(criteria.callback) or criteria.target_cost is not None
        (self.checks_each_iteration,) = self.problem.allreduce_any((needs_each_iteration,))

    def _resume(self, result: Result) -> None:
        """Copy the state of `result`, so that `result` can be continued more than once."""
        problem = self.problem
        problem.prepare_params(result.state.params)  # validates the parameters
        self.history, self.evaluations = list(result.history), result.evaluations
        self.history_start = min(result.history_start, len(self.history))
        self.state = self.method.State(*_map_arrays(problem.copy, result.state))
        has_new_penalty = result.penalty not in (None, problem.penalty)
        if has_new_penalty or not problem.identity or problem.identity != result.identity:
            self._reevaluate_state(has_new_penalty)

    def _reevaluate_state(self, has_changed: bool) -> None:
        """Recompute the state's cost and gradient, because the function may have changed."""
        state = self.state
        if hasattr(state, "grad"):
            cost, grad = evaluate_initial_point(self.problem, state.params)
            is_same_cost = isclose(cost, state.cost, rel_tol=_RESUME_COST_RTOL)
            has_changed |= bool(self.history) and not is_same_cost
            state = state._replace(cost=cost, grad=grad)
            self.evaluations += 1
        elif has_changed:
            state = state._replace(cost=inf)
        if has_changed:  # the cost history and the preconditioner are stale
            self.history_start = len(self.history)
            if hasattr(state, "preconditioner_state"):
                state = state._replace(preconditioner_state=())
        self.best_state = self.state_before_best = self.state = state

    def _retry_without_recordings[T](self, operation: Callable[[], T]) -> T:
        """Run `operation`. On MemoryError, free the recordings and retry once."""
        try:
            return operation()
        except MemoryError:
            if not self.problem.stop_recording():
                raise
        return operation()

    def _run_step(self, max_iterations: int) -> StepResult:
        with self.problem.open_session(self.method.batch_size):
            return self.method.step(self.problem, self.state, max_iterations)

    def _accept_step(self, step_result: StepResult) -> Termination | None:
        """Store `step_result`, or return the termination if the step stalled or diverged."""
        self.evaluations += step_result.evaluations
        if not step_result.costs:
            dtype = str(self.state.params.dtype).rpartition(".")[2]
            return self._diagnose_convergence(f"No step lowers the cost any further in {dtype}.")
        for i, cost in enumerate(step_result.costs, start=len(self.history) + 1):
            if not isfinite(cost) or cost > _DIVERGENCE_FACTOR * (1 + abs(self.initial_cost)):
                return Termination(
                    "diverged",
                    f"The run diverged at iteration {i}, where the cost became {cost:g}; lower "
                    "learning_rate, scale the data, or use lbfgs, which needs no rate.",
                )
        previous_state = self.state
        # One statement, so that KeyboardInterrupt cannot separate the two assignments.
        self.state, self.history[len(self.history) :] = step_result.state, step_result.costs
        if self.initial_cost == inf:
            self.initial_cost = step_result.costs[0]
        if self.state.cost <= self.best_state.cost or self.method.is_monotone:
            self.best_state, self.state_before_best = self.state, previous_state
        return None

    def _diagnose_convergence(self, message: str) -> Termination:
        """Return "converged", or "wrong_gradient" if a user-supplied gradient fails the check."""
        if not self.problem.has_trusted_gradient:
            params = self.state.params
            self.evaluations += diagnostics.EVALUATION_COUNT
            grad = getattr(self.state, "grad", params)
            with self.problem.open_session():
                if diagnostics.is_gradient_wrong(self.problem, params, grad):
                    return _WRONG_GRADIENT
        return Termination("converged", message)

    def _has_stalled(self) -> bool:
        if self.tol is None or len(self.history) - self.history_start <= _TOL_WINDOW:
            return False
        old_cost, new_cost = self.history[-_TOL_WINDOW - 1], min(self.history[-_TOL_WINDOW:])
        return old_cost - new_cost <= self.tol * abs(new_cost)

    def check_termination(self) -> Termination | None:
        """Return the termination if a stopping criterion is met, else None."""
        target, decay_epochs = self.criteria.target_cost, getattr(self.method, "decay_epochs", None)
        if target is not None and self.state.cost <= target:
            return Termination("target_cost", f"The cost reached the target of {target:g}.")
        if self._has_stalled():
            assert self.tol is not None
            return self._diagnose_convergence(
                f"The run converged: the last {_TOL_WINDOW} iterations lowered the cost by "
                f"less than {100 * self.tol:.2g}%."
            )
        if len(self.history) >= self.final_iteration:
            return Termination(
                "max_iter", f"The limit of {self.final_iteration} iterations was reached."
            )
        if decay_epochs and len(self.history) >= decay_epochs:
            return Termination(
                "max_iter", f"The learning rate has decayed to 0 after {decay_epochs} epochs."
            )
        return None

    def run_iteration(self) -> Termination | None:
        problem, criteria = self.problem, self.criteria
        remaining = self.final_iteration - len(self.history)
        run_step = partial(self._run_step, 1 if self.checks_each_iteration else remaining)
        if termination := self._accept_step(self._retry_without_recordings(run_step)):
            return termination
        callback, time_limit = criteria.callback, criteria.time_limit
        stop_requested = callback is not None and bool(callback(self._make_progress()))
        if problem.penalty != self.penalty:  # changed by the callback
            with problem.open_session(self.method.batch_size):
                self._reevaluate_state(has_changed=True)
            self.penalty, self.initial_cost = problem.penalty, self.state.cost
        timed_out = time_limit is not None and monotonic() - criteria.start_time >= time_limit
        stop_requested, timed_out = problem.allreduce_any((stop_requested, timed_out))
        if stop_requested:
            return Termination(
                "callback", f"The callback stopped the run at iteration {len(self.history)}."
            )
        if timed_out:
            return Termination("time_limit", f"The time limit of {time_limit:g} s was reached.")
        return None

    def _make_progress(self) -> Progress:
        problem, params, caller_params = self.problem, self.state.params, self.caller_params

        def fetch_params() -> Array:
            with problem.open_session(self.method.batch_size):
                return problem.convert_for_caller(problem.copy(params), caller_params)

        return Progress(
            len(self.history), self.state.cost, self.evaluations, self.make_result, fetch_params
        )

    def make_result(self, termination: Termination = _RUNNING) -> Result:
        point = self.best_state if termination.reason in ("diverged", "interrupted") else self.state
        # An epoch's cost precedes its last update, which may be the one that diverged.
        is_cost_stale = termination.reason == "diverged" and not hasattr(point, "grad")
        params = (self.state_before_best if is_cost_stale else point).params
        params = self.problem.convert_for_caller(params, self.caller_params)
        state = self.state
        if termination is not _RUNNING:

            def detach(array: Array) -> Array:
                return self.problem.detach_array(array, self.caller_params)

            fields = self._retry_without_recordings(partial(_map_arrays, detach, state))
            state = self.method.State(*fields)
        return Result(
            params=params,
            cost=point.cost,
            iterations=len(self.history),
            evaluations=self.evaluations,
            reason=termination.reason,
            stop=termination.message,
            history=list(self.history),
            method=self.method,
            state=state,
            identity=self.problem.identity,
            penalty=self.penalty,
            history_start=self.history_start,
        )

    def run_to_termination(self) -> Result:
        try:
            termination = None
            while not termination:
                termination = self.check_termination() or self.run_iteration()
        except KeyboardInterrupt:
            message = f"The run was interrupted after {len(self.history)} iterations."
            raise Interrupted(self.make_result(Termination("interrupted", message))) from None
        return self.make_result(termination)


def _make_problem(objective: Problem | Function, start: Any) -> tuple[Problem, Any]:
    if isinstance(objective, Problem):
        return objective, start
    if isinstance(start, Result):
        return CallableProblem(objective, start.params), start
    params = start if is_array_api_obj(start) else np.asarray(start, dtype=float)
    xp = get_namespace(params)
    if params.ndim != 1 or not params.shape[0]:
        raise ValueError(f"params must be a vector, but has shape {tuple(params.shape)}")
    if params.dtype not in (xp.float32, xp.float64):
        params = xp.astype(params, xp.float64)
    return CallableProblem(objective, params), params


def minimize(
    objective: Problem | Function,
    params: Array | Result,
    method: str | None = None,
    max_iter: int = 200,
    callback: Callable[[Progress], Any] | None = None,
    *,
    tol: float | None = None,
    target_cost: float | None = None,
    time_limit: float | None = None,
    **settings: Any,
) -> Result:
    """Minimize a function of a parameter vector.

    Parameters
    ----------
    objective : Objective or callable
        A callable maps `params` to `(J, grad)`, in any Array API library.
    params : array of shape (parameter_count,) or Result
        The initial point, or a run to continue with its method, settings and state.
    method : {"lbfgs", "gd", "adam", "sgd"}, optional
        Default: the method of the continued run, else "lbfgs".
    max_iter : int, default=200
        The maximum number of additional iterations (epochs for Adam and SGD).
    callback : callable, optional
        Called with a `Progress` after each iteration. Returning True stops the run.
    tol : float, optional
        Stop when 10 iterations decrease the cost by less than this fraction. Default: the
        dtype's rounding error for a method with a line search, else disabled.
    target_cost : float, optional
        Stop when the cost is at or below this value.
    time_limit : float, optional
        Stop after the first iteration that ends later than this many seconds.
    **settings
        The method's settings, such as `learning_rate`; see docs/optimisers.md.

    Returns
    -------
    Result

    Raises
    ------
    Interrupted
        On Ctrl-C. Its `result` holds the best point so far.
    """
    criteria = _StoppingCriteria(
        checks.check_count("max_iter", max_iter, minimum=0),
        None if tol is None else checks.check_number("tol", tol),
        target_cost,
        None if time_limit is None else checks.check_number("time_limit", time_limit),
        callback,
        monotonic(),
    )
    problem, start = _make_problem(objective, params)
    previous_method = start.method if isinstance(start, Result) else None
    name = method or (get_method_name(previous_method) if previous_method else "lbfgs")
    optimizer = make_method(name, settings, problem.rows, previous_method)
    if previous_method and previous_method.State is not optimizer.State:
        start = start.params
    with problem.guard_collectives(), problem.reserve_loops() as reserved_problem:
        with reserved_problem.open_session(optimizer.batch_size):
            run = _OptimizationRun(reserved_problem, optimizer, start, criteria)
        return run.run_to_termination()
