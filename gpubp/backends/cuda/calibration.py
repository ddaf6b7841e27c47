"""Measurements of the constants in `estimates.py` on this machine, for `gpubp check --json`."""

import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from math import ceil
from time import perf_counter
from typing import Any

import cupy
import numpy as np

from gpubp.backends.base import Backend, WorkloadSize
from gpubp.backends.cuda import estimates
from gpubp.backends.cuda.fusion import FusedFunction
from gpubp.backends.cuda.tuning import MIN_PRODUCT_WIDTH
from gpubp.utils.arrays import Array, Function, Namespace

_MIN_SECONDS = 0.005  # of a timing
_MAX_CALL_SECONDS = 0.015  # a sweep over sizes ends after a longer call
_ROUNDS, _GRAPH_REPEATS = 3, 10
_NEAR_BEST = 0.95  # of the best rate, from which a size is sufficient
_READ_SHARE, _SMALL_STEP_NODES = 0.05, 8  # of a small step's time, that reads may take
_STREAMED_BLOCKS = 4
_WIDE, _NARROW = 1024, MIN_PRODUCT_WIDTH  # layer widths
_CPU_JOB_FLOPS = 6 * 5000 * 41_110 * 20  # the rows, weights and iterations of the next program
_JOB_PROGRAM = """
import sys, time, gpubp
X, y = gpubp.load_digits()
def time_training(backend, step, max_iter):
    start = time.perf_counter()
    gpubp.train(X[::step], y[::step], 100, "lbfgs", max_iter, lam=1, backend=backend, verbose=False)
    return time.perf_counter() - start
print(min(time_training("cpu", 1, 20) for _ in range(2)))
print(time_training(sys.argv[1], 50, 3) - time_training(sys.argv[1], 50, 3))
"""


def _time_call(function: Callable[[], Any]) -> float:
    """Return the seconds of a call in a sequence, including the device's work."""

    def time_sequence(count: int) -> float:
        start = perf_counter()
        for _ in range(count):
            function()
        cupy.cuda.get_current_stream().synchronize()
        return (perf_counter() - start) / count

    time_sequence(1)
    count = ceil(_MIN_SECONDS / time_sequence(1))
    return min(time_sequence(count) for _ in range(_ROUNDS))


def _time_in_graph(backend: Backend, function: Function, *arrays: Array) -> float:
    """Return the device's seconds for function(*arrays), without the host's."""
    recording = backend.record(lambda: [function(*arrays) for _ in range(_GRAPH_REPEATS)], [])
    try:
        return _time_call(recording.launch) / _GRAPH_REPEATS
    finally:
        recording.close()


def _sweep_sizes(measure: Callable[[int], float], sizes: Iterable[int]) -> dict[int, float]:
    """Return the seconds at each of increasing sizes, up to the first slow one."""
    seconds = {}
    for size in sizes:
        seconds[size] = measure(size)
        if seconds[size] > _MAX_CALL_SECONDS:
            break
    return seconds


def _find_sufficient_size(seconds: dict[int, float]) -> int:
    rates = {size: size / duration for size, duration in seconds.items()}
    return min(size for size, rate in rates.items() if rate >= _NEAR_BEST * max(rates.values()))


@contextmanager
def _override_estimate(name: str, value: float) -> Iterator[None]:
    original = getattr(estimates, name)
    setattr(estimates, name, value)
    try:
        yield
    finally:
        setattr(estimates, name, original)


def _multiply(xp: Namespace, a: Array, b: Array) -> Array:
    return xp.matmul(a, b)


def _dot(xp: Namespace, a: Array, b: Array) -> Array:
    return xp.sum(a * b, axis=-1, keepdims=True)


class _Calibration:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._xp = backend, backend.xp

    def _make_array(self, *shape: int) -> Array:
        """Repeated random values, since zeros take less power and so run faster."""
        values = np.random.default_rng(0).random(shape[-1], np.float32)
        array = self._xp.empty(shape, dtype=np.float32)
        array[...] = self._backend.asarray(values)
        return array

    def _time_fused(self, function: Function, override: tuple[str, float], *arrays: Array) -> float:
        with _override_estimate(*override):
            fused = partial(FusedFunction(self._backend, function), self._xp)
            return _time_in_graph(self._backend, fused, *arrays)

    def measure_products(self) -> dict[str, float]:
        wide, narrow = self._make_array(_WIDE, _WIDE), self._make_array(_WIDE // 2, _NARROW)
        row_counts = [1 << bits for bits in range(4, 17, 2)]

        def time_wide(rows: int) -> float:
            return _time_call(partial(self._xp.matmul, self._make_array(rows, _WIDE), wide))

        def time_tiles(rows: int) -> float:
            operands = self._make_array(rows, len(narrow)), narrow
            return self._time_fused(_multiply, ("TILE_FLOPS_PER_SECOND", np.inf), *operands)

        cublas, tiles = _sweep_sizes(time_wide, row_counts), _sweep_sizes(time_tiles, row_counts)
        small = self._make_array(_NARROW, _NARROW)
        return {
            "PRODUCT_FLOPS_PER_SECOND": max(2 * wide.size * m / t for m, t in cublas.items()),
            "TILE_FLOPS_PER_SECOND": max(2 * narrow.size * m / t for m, t in tiles.items()),
            "NODE_SECONDS": _time_in_graph(self._backend, self._xp.matmul, small, small),
            "CALL_SECONDS": _time_call(partial(self._xp.matmul, small, small)),
        }

    def measure_inverse(self) -> dict[str, float]:
        def time_inverse(width: int) -> float:
            matrix = self._backend.asarray(np.eye(width) + 1 / width, np.float32)
            return _time_call(partial(self._xp.linalg.inv, matrix))

        width, seconds = _sweep_sizes(time_inverse, (64, 256, _WIDE)).popitem()
        return {"INVERSE_SECONDS_PER_COLUMN": seconds / width}

    def measure_reductions(self) -> dict[str, float]:
        """Find the largest sizes at which a generated kernel is faster than cuBLAS."""

        def compare_dots(rows: int, columns: int) -> float:
            matrix, vector = self._make_array(rows, columns), self._make_array(columns)
            with _override_estimate("MAX_FUSED_DOTS", 0):
                cublas = _time_in_graph(self._backend, self._xp.matmul, matrix, vector)
            fused = self._time_fused(_dot, ("MAX_REDUCED_COLUMNS", columns), matrix, vector)
            return fused if fused <= cublas else np.inf

        by_columns = _sweep_sizes(partial(compare_dots, 1), [1 << bits for bits in range(11, 20)])
        by_rows = _sweep_sizes(lambda m: compare_dots(m, 8 * _WIDE), [1 << i for i in range(11)])
        return {
            name: max((size for size in seconds if seconds[size] < np.inf), default=0)
            for name, seconds in (("MAX_REDUCED_COLUMNS", by_columns), ("MAX_FUSED_DOTS", by_rows))
        }

    def measure_transfers(self) -> dict[str, float]:
        backend, sizes = self._backend, [1 << bits for bits in range(16, 24)]
        values = np.ones(_STREAMED_BLOCKS * sizes[-1], np.float32)

        def time_copy(size: int) -> float:
            return _time_call(partial(self._xp.empty(size, dtype=np.float32).set, values[:size]))

        def time_streaming(size: int) -> float:
            source = values[: _STREAMED_BLOCKS * size]
            workload = WorkloadSize(len(source), 1, 0, 0)
            with _override_estimate("STREAMED_VALUES", size):
                return _time_call(partial(backend.map_rows, len, [source], workload))

        vector = self._make_array(1)
        step_seconds = _SMALL_STEP_NODES * estimates.NODE_SECONDS
        read_seconds = _time_call(partial(backend.read_values, vector))
        return {
            "STAGED_BYTES": values.itemsize * _find_sufficient_size(_sweep_sizes(time_copy, sizes)),
            "STREAMED_VALUES": _find_sufficient_size(_sweep_sizes(time_streaming, sizes)),
            "STEPS_PER_READ": ceil(read_seconds / (_READ_SHARE * step_seconds)),
        }

    def measure_jobs(self) -> dict[str, float]:
        """Time training in a new process. The second process finds its kernels in CuPy's cache."""
        command = [sys.executable, "-c", _JOB_PROGRAM, self._backend.name]
        outputs = [subprocess.check_output(command) for _ in range(2)]
        cpu_seconds, start_seconds = map(float, outputs[-1].split())
        return {
            "START_SECONDS": start_seconds,
            "CPU_FLOPS_PER_SECOND": _CPU_JOB_FLOPS / cpu_seconds,
        }


def measure_estimates(backend: Backend) -> dict[str, dict[str, float]]:
    """Return each constant's `estimate` and its `measured` value, by name."""
    calibration = _Calibration(backend)
    with backend.open_session(WorkloadSize(1, 1, 1, 1)):
        measured = (
            calibration.measure_products()
            | calibration.measure_inverse()
            | calibration.measure_reductions()
            | calibration.measure_transfers()
        )
    measured |= calibration.measure_jobs()
    return {
        name: {"estimate": getattr(estimates, name), "measured": value}
        for name, value in measured.items()
    }
