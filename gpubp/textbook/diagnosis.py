"""`gpubp.diagnose`: locating the first mistake in a learner's cost function."""

import inspect
import traceback
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import product, starmap, takewhile
from typing import Any, NamedTuple

import numpy as np

from gpubp.backends.host import to_numpy
from gpubp.model.parameters import init_params, roll
from gpubp.textbook.functions import cost_and_gradient, one_hot
from gpubp.textbook.mistakes import Candidates, Case, ReferenceSolution
from gpubp.utils.arrays import Array, Function

# (layers, row count, standard deviation of X, lam). In the first of each list all numbers differ,
# so that a wrong factor is identifiable. The others expose size-dependent mistakes.
_SHALLOW_CASES = [
    ((4, 5, 3), 11, 1.0, 2.5),
    ((2, 2, 2), 2, 1.0, 0.3),
    ((3, 1, 4), 1, 1.0, 1.0),
    ((13, 6, 12), 300, 3.0, 40.0),
]
_DEEP_CASES = [((3, 6, 4, 5), 11, 1.0, 2.5), ((3, 4, 4, 4, 2), 7, 1.0, 0.3)]

# Relative to the largest expected entry. Both allow for the 1e-8 that many add inside a logarithm.
_TOLERANCE, _FLOAT32_TOLERANCE = 1e-6, 1e-5
_UNEXPLAINED_COST = "and should be"  # in the message of a wrong cost with no known cause


@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose`; true if it passed.

    Attributes
    ----------
    passed : bool
    message : str
        A description of the first mistake, if any.
    case : Case or None
        The failing arguments, for `trace(*case)`.
    """

    passed: bool
    message: str
    case: Case | None = None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.message


class Answer(NamedTuple):
    """A function's cost and gradient for one case, or an error message."""

    J: Array = None
    grad: Array = None
    error: str = ""

    @property
    def tolerance(self) -> float:
        """The relative tolerance for the gradient's dtype."""
        return _FLOAT32_TOLERANCE if self.grad.dtype == np.float32 else _TOLERANCE


def make_cases(deep: bool = False) -> list[Case]:
    """Return three cases for each test network: unregularized, regularized, and the first again."""
    cases = []
    for seed, (layers, m, std, lam) in enumerate(_DEEP_CASES if deep else _SHALLOW_CASES):
        rng = np.random.default_rng([seed, 1])
        X = std * rng.standard_normal((m, layers[0]))
        Y = one_hot(rng.permutation(m) % layers[-1], range(layers[-1]))
        case = Case(init_params(layers, seed, epsilon=1.0), layers, X, Y, 0.0)
        cases += [case, case._replace(lam=lam), case]
    return cases


def parse_answer(case: Case, J: Any, grad: Any) -> Answer:
    """Validate the shapes and dtypes of a function's results. The gradient may be a column."""
    try:
        J, grad = np.array(to_numpy(J)), np.array(to_numpy(grad))
    except ValueError:
        return Answer(error="The gradient is not one vector: unroll the Thetas' gradients")
    if J.size != 1 or J.dtype.kind not in "fiu":
        problem = f"has shape {J.shape}" if J.size != 1 else f"is {J.item()!r}"
        return Answer(error=f"The cost must be one real number, but {problem}")
    if grad.squeeze().shape != case.params.shape or grad.dtype.kind not in "fiu":
        problem = f"has shape {grad.shape}" if grad.ndim else f"is {grad.item()!r}"
        expected = f"a vector of {case.params.size} real numbers, like params"
        return Answer(error=f"The gradient must be {expected}, but {problem}")
    return Answer(J.reshape(()), grad.ravel())


class _CourseConvention(NamedTuple):
    """How a Python port of the course's seven-argument nnCostFunction takes its arguments."""

    is_row_major: bool  # NumPy's default for reshape; the course unrolls by columns
    first_label: int
    is_y_column: bool

    def get_param_order(self, case: Case) -> Array:
        """Return the index in `case.params` of each parameter that the function receives."""
        indices = np.arange(case.params.size)
        thetas = roll(indices, case.layers)
        return np.concatenate([Theta.ravel() for Theta in thetas]) if self.is_row_major else indices

    def make_arguments(self, case: Case) -> tuple[Any, ...]:
        params = case.params[self.get_param_order(case)] if self.is_row_major else case.params
        y = case.Y.argmax(axis=1) + self.first_label
        return params, *case.layers, case.X, y[:, None] if self.is_y_column else y, case.lam

    def describe(self) -> str:
        order = "rows" if self.is_row_major else "columns"
        return f"It was given labels from {self.first_label}, and Thetas unrolled by {order}."


def _run_case(
    function: Function, case: Case, convention: _CourseConvention | None = None
) -> Answer:
    arguments = deepcopy(case)
    try:
        results = function(*(convention.make_arguments(arguments) if convention else arguments))
    except Exception as exception:
        callee = traceback.extract_tb(exception.__traceback__)[1:2]
        line = f" at `{callee[0].line}`" if callee and callee[0].line else ""
        return Answer(error=f"The function raised {type(exception).__name__}{line}: {exception}")
    for name in ("params", "X", "Y"):
        if not np.array_equal(getattr(arguments, name), getattr(case, name)):
            return Answer(error=f"The function changes its argument {name}: work on a copy")
    if not isinstance(results, tuple | list) or len(results) != 2:
        return Answer(error="The function must return two values, J and grad")
    answer = parse_answer(case, *results)
    if convention and not answer.error:
        return answer._replace(grad=answer.grad[np.argsort(convention.get_param_order(case))])
    return answer


def _is_close(actual: Array, expected: Array, tolerance: float) -> bool:
    return bool(np.max(np.abs(actual - expected)) <= tolerance * np.max(np.abs(expected)))


def _identify_mistake(
    actual: Array,
    base: Array,
    candidates: Candidates,
    solution: ReferenceSolution,
    tolerance: float,
) -> str:
    """Return the mistake, possibly with a wrong factor, that turns `base` into `actual`, or ""."""
    if not np.isfinite(actual).all():
        return "it has NaN or infinity"
    candidate_list = list(candidates)
    for factor, wrong_factor in solution.list_factors():
        for value, mistake in candidate_list:
            if _is_close(actual, base + factor * value, tolerance):
                return ", and ".join(filter(None, [mistake, wrong_factor]))
    return ""


def _diagnose_cost(case: Case, answer: Answer) -> str:
    expected = cost_and_gradient(*case)[0]
    if _is_close(answer.J, expected, answer.tolerance):
        return ""
    solution = ReferenceSolution(case)
    base = solution.intermediates["J"] if case.lam else 0
    candidates = solution.list_penalties() if case.lam else solution.list_costs()
    cause = _identify_mistake(answer.J, base, candidates, solution, answer.tolerance)
    cause = cause or f"it is {answer.J - base:.7g} {_UNEXPLAINED_COST} {expected - base:.7g}"
    if case.lam:
        return f"The cost is right with lam = 0, but its penalty is wrong: {cause}"
    return f"The cost is wrong, even with lam = 0: {cause}"


def _diagnose_gradient(case: Case, answer: Answer) -> str:
    """Describe the mistake in the last incorrect Theta, which backpropagation reaches first."""
    solution = ReferenceSolution(case)
    actual_grads = roll(answer.grad, case.layers)
    expected_grads = roll(cost_and_gradient(*case)[1], case.layers)
    for l in reversed(solution.thetas):
        actual, expected = actual_grads[l - 1], expected_grads[l - 1]
        if _is_close(actual, expected, answer.tolerance):
            continue
        base = solution.intermediates[f"Theta{l}_grad"] if case.lam else 0
        candidates = solution.list_penalty_gradients(l) if case.lam else solution.list_gradients(l)
        cause = _identify_mistake(actual, base, candidates, solution, answer.tolerance)
        if not cause and _is_close(actual[:, 1:], expected[:, 1:], answer.tolerance):
            cause = "its first column, that of the bias, is not as it should be"
        if case.lam:
            cause = cause or f"it should be lam/m times Theta{l}, with a first column of zeros"
            return f"The cost is right, but the penalty in Theta{l}'s gradient is wrong: {cause}"
        cause = cause or f"compare your d{l + 1} and Delta{l} with the right ones"
        return f"The cost is right, but Theta{l}'s gradient is wrong: {cause}"
    return ""


def _run_checks(cases: Sequence[Case], answers: Sequence[Answer]) -> Iterator[tuple[Case, str]]:
    """Yield the message of each check, or "" if it passes, in the order of the exercise."""
    pairs = list(zip(cases, answers, strict=True))
    for start in range(0, len(pairs), 3):
        unregularized, regularized, repeated = pairs[start : start + 3]
        for case, answer in (unregularized, regularized, repeated):
            yield case, answer.error
        (case, first), (_, second) = unregularized, repeated
        before, after = np.append(first.grad, first.J), np.append(second.grad, second.J)
        if np.isfinite(before).all() and not _is_close(after, before, first.tolerance):
            yield case, "A second call gives another answer: the function is stateful or random"
        for diagnose_part in (_diagnose_cost, _diagnose_gradient):
            for case, answer in (unregularized, regularized):
                yield case, diagnose_part(case, answer)


def diagnose_answers(cases: Sequence[Case], answers: Sequence[Answer]) -> Diagnosis:
    """Diagnose the answers to the cases of `make_cases`."""
    for case, mistake in _run_checks(cases, answers):
        if mistake:
            context = f"layers {case.layers}, m = {len(case.X)}, lam = {case.lam:g}"
            return Diagnosis(False, f"{mistake.rstrip('. ')} ({context}).", case)
    network_count = len({case.layers for case in cases})
    return Diagnosis(
        True, f"The cost and its gradient are right on all {network_count} test networks."
    )


def _accepts_arguments(function: Function, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError, ValueError:
        return False
    return True


def _diagnose_course_function(function: Function) -> Diagnosis:
    """Diagnose under the convention that passes the most checks, or else explains the mistake."""
    cases, attempts = make_cases(), []
    for convention in starmap(_CourseConvention, product((False, True), (1, 0), (False, True))):
        answers = [_run_case(function, case, convention) for case in cases]
        diagnosis = diagnose_answers(cases, answers)
        passed_count = len(list(takewhile(lambda check: not check[1], _run_checks(cases, answers))))
        score = diagnosis.passed, passed_count, _UNEXPLAINED_COST not in diagnosis.message
        attempts.append((score, f"{diagnosis.message}\n{convention.describe()}", diagnosis))
        if diagnosis.passed:
            break
    _, message, diagnosis = max(attempts, key=lambda attempt: attempt[0])
    return replace(diagnosis, message=message)


def diagnose(function: Function) -> Diagnosis:
    """Compare a cost function with `cost_and_gradient`, and describe its first mistake.

    Parameters
    ----------
    function : callable
        `function(params, layers, X, Y, lam) -> (J, grad)`, for sigmoid units and the logistic loss.
        It gets NumPy arrays: X without a column of ones, and a one-hot Y. It need not accept more
        than one hidden layer, but if it does, it must be correct there too.
        Or the course's `function(nn_params, input_layer_size, hidden_layer_size, num_labels, X, y,
        lam)`, with labels from 1 or 0, and Thetas unrolled by columns or by rows.

    Returns
    -------
    Diagnosis
    """
    if _accepts_arguments(function, 7) and not _accepts_arguments(function, 5):
        return _diagnose_course_function(function)
    shallow, deep = make_cases(), make_cases(deep=True)
    answers = [_run_case(function, case) for case in shallow]
    diagnosis = diagnose_answers(shallow, answers)
    if not diagnosis.passed:
        return diagnosis
    deep_answers = [_run_case(function, case) for case in deep]
    if all(answer.error for answer in deep_answers):
        return Diagnosis(
            True,
            "The cost and its gradient are right for one hidden layer, as the course asks.\n"
            f"More hidden layers do not work. {deep_answers[0].error}.",
        )
    return diagnose_answers(shallow + deep, answers + deep_answers)
