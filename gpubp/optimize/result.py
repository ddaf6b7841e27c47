"""The result of an optimization run, and its progress reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gpubp.optimize.method import Method
from gpubp.utils.arrays import Array


@dataclass(frozen=True)
class Result:
    """The result of `minimize`. Pass it in place of `params` to continue the run.

    Attributes
    ----------
    params : array of shape (parameter_count,)
        The final parameters; the best ones if the run diverged or was interrupted.
    cost : float
        The final cost. For Adam and SGD, the mean over an epoch's batches.
    iterations, evaluations : int
        The iteration count and the gradient evaluation count, including continued runs.
    reason : str
        "converged", "wrong_gradient", "max_iter", "target_cost", "time_limit", "callback",
        "diverged" or "interrupted".
    stop : str
        The termination message.
    history : list of float
        The cost after each iteration.
    """

    params: Array = field(repr=False)
    cost: float
    iterations: int
    evaluations: int
    reason: str
    stop: str
    history: list[float] = field(repr=False)
    method: Method = field(repr=False)
    state: Any = field(repr=False)
    identity: str | None = field(default=None, repr=False)  # `Problem.identity` of the run
    penalty: str | None = field(default=None, repr=False)  # `Problem.penalty` of the run
    history_start: int = field(default=0, repr=False)  # earlier costs belong to another function


@dataclass(frozen=True)
class Progress:
    """The argument of a `minimize` callback, after each iteration.

    Attributes
    ----------
    iteration, evaluations : int
        The iteration count and the gradient evaluation count so far.
    cost : float
        The cost after this iteration.
    params : array of shape (parameter_count,)
        A copy of the current parameters.
    result : callable
        Returns the `Result` so far, which is valid only during the callback.
    """

    iteration: int
    cost: float
    evaluations: int
    result: Callable[[], Result] = field(repr=False)
    _fetch_params: Callable[[], Array] = field(repr=False)

    @cached_property
    def params(self) -> Array:
        """A copy of the parameters, transferred from the device on first access."""
        return self._fetch_params()


class Interrupted(KeyboardInterrupt):
    """The `KeyboardInterrupt` that `minimize` and `train` raise on Ctrl-C.

    Attributes
    ----------
    result : Result
        The best point so far. Pass it to `minimize` to continue.
    model : Model or None
        The same point as a model, if `train` was interrupted.
    """

    model: Any = None

    def __init__(self, result: Result) -> None:
        super().__init__(result.stop)
        self.result = result
