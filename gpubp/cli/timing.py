"""The timing of a backend on this machine, for `gpubp check`."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import ceil
from time import perf_counter
from typing import Any, NamedTuple

from gpubp.backends import Backend
from gpubp.cli.selfcheck import make_learnable_data
from gpubp.model.parameters import init_params
from gpubp.objective.objective import Objective
from gpubp.optimize.driver import minimize
from gpubp.optimize.result import Progress
from gpubp.utils.arrays import Array

BATCH_SIZE = 200
_SHAPES = (((400, 25, 10), 5000), ((784, 1024, 1024, 10), 1000))
_MIN_SECONDS = 0.2  # of each timing, at least
_MAX_ITERATIONS = 60  # after which L-BFGS may have converged


class Timing(NamedTuple):
    """Seconds in float32, once the steps are recorded."""

    backend: str
    layers: tuple[int, ...]
    rows: int
    seconds: float  # of one cost and gradient, with the cost read back
    lbfgs_seconds: float  # of an iteration, with its share of the refreshes
    adam_seconds: float  # of one batch


def _time_evaluation(objective: Objective, params: Array, warm_up: int) -> float:
    for _ in range(warm_up):
        objective(params)
    times: list[float] = []
    while sum(times) < _MIN_SECONDS:
        start = perf_counter()
        objective.backend.read_values(objective(params)[0])
        times.append(perf_counter() - start)
    return min(times)


def _time_iteration(objective: Objective, params: Array, warm_up: int, **settings: Any) -> float:
    end_times: list[float] = []

    def record_time(progress: Progress) -> bool:
        if progress.iteration >= warm_up:
            end_times.append(perf_counter())
        return len(end_times) > 1 and end_times[-1] - end_times[0] >= _MIN_SECONDS

    minimize(objective, params, max_iter=_MAX_ITERATIONS, callback=record_time, tol=0, **settings)
    return (end_times[-1] - end_times[0]) / (len(end_times) - 1)


def measure_timings(backends: Sequence[Backend]) -> Iterator[Timing]:
    """Time each backend on a small and a large network."""
    for (layers, rows), backend in product(_SHAPES, backends):
        with Objective(
            layers, *make_learnable_data(layers, rows), 1.0, backend=backend
        ) as objective:
            params = backend.asarray(init_params(layers, dtype="float32"))
            warm_up, batches = backend.runs_before_recording + 1, ceil(rows / BATCH_SIZE)
            epoch = _time_iteration(objective, params, 1, method="adam", batch_size=BATCH_SIZE)
            evaluation = _time_evaluation(objective, params, warm_up)
            iteration = _time_iteration(objective, params, warm_up + 1)
            yield Timing(backend.name, layers, rows, evaluation, iteration, epoch / batches)
