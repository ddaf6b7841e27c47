"""Timing in separate processes, and printing tables."""

import importlib.util
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import product

IS_SMALL = "GPUBP_BENCHMARK_SMALL" in os.environ
SMALL_ROW_COUNT = 200
ROUND_COUNT = 1 if IS_SMALL else 5
SPIN_SECONDS = 0.15  # for which a library's threads keep spinning after their last task
_worker_state = {}


def _start_worker():
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def run_isolated(function, *args, **options):
    """Call a function in a new process, so that no library's threads disturb another's."""
    with _start_worker() as pool:
        return pool.submit(function, *args, **options).result()


def _prepare_measurement(make_measurement):
    _worker_state.clear()
    _worker_state["measure"] = make_measurement()


def _run_measurement(round_index):
    return _worker_state["measure"](round_index)


class Contenders(ExitStack):
    """A process for each library. They alternate, so that the machine's drift affects all alike."""

    def __init__(self, names, backend):
        super().__init__()
        self._pause_seconds = SPIN_SECONDS if backend == "cpu" else 0
        self.pools = {name: self.enter_context(_start_worker()) for name in names}

    def run_rounds(self, make_measurement, *args, count=ROUND_COUNT):
        """For each library, the results of make_measurement(library, *args)(round_index)."""
        preparations = [
            pool.submit(_prepare_measurement, partial(make_measurement, name, *args))
            for name, pool in self.pools.items()
        ]
        for preparation in preparations:
            preparation.result()
        results = {name: [] for name in self.pools}
        for round_index, (name, pool) in product(range(count), self.pools.items()):
            time.sleep(self._pause_seconds)
            results[name].append(pool.submit(_run_measurement, round_index).result())
        return results


def compute_median_ratio(gpubp_times, *peer_times):
    """The fastest peer's time over gpubp's in the same round: the median over the rounds."""
    rounds = zip(gpubp_times, *peer_times, strict=True)
    return statistics.median(min(peers) / seconds for seconds, *peers in rounds)


def time_call(function):
    """Return the seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def warm_up(function, call_count=20, seconds=0.3):
    """Call a function until it has been recorded or compiled."""
    function()
    start = time.perf_counter()
    for _ in range(call_count):
        if time.perf_counter() - start < seconds:
            function()


def measure_median_seconds(function, budget=1.0, min_call_count=3, warm=True):
    """Return the median time of warm calls."""
    if warm:
        warm_up(function, seconds=budget / 3)
        time.sleep(SPIN_SECONDS)
    times, total = [], 0.0
    while len(times) < min_call_count or total < budget:
        times.append(time_call(function)[0])
        total += times[-1]
    return statistics.median(times)


def filter_installed(*names):
    return [name for name in names if importlib.util.find_spec(name.partition("_")[0])]


def format_duration(seconds):
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:{'.3g' if seconds * scale < 999.5 else '.0f'}} {unit}"


def print_heading(title, *columns):
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
