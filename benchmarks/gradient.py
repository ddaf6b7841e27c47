"""One cost and gradient: gpubp beside its peers and the machine's GEMM rate."""

import statistics
from functools import partial
from itertools import pairwise

import numpy as np

import gpubp
from benchmarks import cases, peers
from benchmarks.harness import (
    IS_SMALL,
    Contenders,
    compute_median_ratio,
    filter_installed,
    format_duration,
    measure_median_seconds,
    print_heading,
    print_row,
    warm_up,
)

EXERCISE_4 = 5000, (400, 25, 10)
SHARED_SHAPES = [
    (*EXERCISE_4, "float32"),
    (*EXERCISE_4, "float64"),
    (150, (4, 8, 3), "float32"),
    (3000, (50, 70, 7), "float32"),
    (8000, (120, 30, 20, 4), "float32"),
    (200_000, (20, 64, 2), "float32"),
    (60_000, (784, 128, 10), "float32"),
]
CPU_SHAPES = [*SHARED_SHAPES, (10_000, (784, 1024, 1024, 10), "float32")]
GPU_SHAPES = SHARED_SHAPES + [(60_000, (784, 1024, 1024, 10), mode) for mode in ("float32", "tf32")]
QUEUED_CALLS = 20  # between two reads, when a GPU's throughput is measured
SECONDS_PER_ROUND = 0.1


def get_dtype_and_precision(mode):
    return ("float32", "tf32") if mode == "tf32" else (mode, "float32")


def make_measurement(library, row_count, layers, mode, backend):
    """Each round gives the cost, the seconds with a read of it, and the seconds without one."""
    dtype, precision = get_dtype_and_precision(mode)
    is_exercise = (row_count, layers) == EXERCISE_4
    case = cases.make_exercise4_case() if is_exercise else cases.make_random_case(row_count, layers)
    evaluate = getattr(peers, f"make_{library}_gradient")(case.astype(dtype), backend, precision)

    def time_calls(call_count):
        def run_calls():
            for _ in range(call_count - 1):
                evaluate()
            return float(evaluate())

        return (
            measure_median_seconds(run_calls, SECONDS_PER_ROUND / len(call_counts), 1, warm=False)
            / call_count
        )

    warm_up(lambda: float(evaluate()))
    call_counts = [1] if backend == "cpu" or IS_SMALL else [1, QUEUED_CALLS]
    return lambda _: (float(evaluate()), *map(time_calls, call_counts))


def measure_gemm_rate(mode, backend):
    """Return the flops a second of a large square product, in its fastest memory order."""
    dtype, precision = get_dtype_and_precision(mode)
    selected = gpubp.get_backend(backend, precision)
    n = 128 if IS_SMALL else 2048 if backend == "cpu" else 8192
    a, b = (selected.asarray(np.random.default_rng(i).random((n, n)), dtype) for i in range(2))

    def multiply(right):
        return float(selected.xp.matmul(a, right)[0, 0])

    return (
        2 * n**3 / min(measure_median_seconds(partial(multiply, right), 0.3) for right in (b, b.T))
    )


def compare_libraries(contenders, *shape):
    """Return each library's seconds in each round for each timing, once their costs agree."""
    results = contenders.run_rounds(make_measurement, *shape)
    columns = [list(zip(*rounds, strict=True)) for rounds in results.values()]
    costs, *timings = zip(*columns, strict=True)
    np.testing.assert_allclose(costs, costs[0][0], rtol=1e-3)
    return timings


def main(backend):
    shapes = CPU_SHAPES if backend == "cpu" else GPU_SHAPES
    names = filter_installed("torch", "jax", "sklearn" if backend == "cpu" else "torch_graph")
    with Contenders(["gpubp", *names], backend) as contenders:
        modes = dict.fromkeys(mode for *_, mode in shapes)
        pool = contenders.pools["gpubp"]
        rates = {mode: pool.submit(measure_gemm_rate, mode, backend).result() for mode in modes}
        title = ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {mode}" for mode, rate in rates.items())
        columns = "rows, network, dtype", "gpubp", *names, "ratio", "of GEMM rate"
        print_heading(f"One cost and gradient. GEMM rate: {title}.", *columns)
        for row_count, layers, mode in shapes:
            weight_count = sum(a * b for a, b in pairwise(layers))
            flops = row_count * (6 * weight_count - 2 * layers[0] * layers[1])
            name = f"{row_count:,}, {'-'.join(map(str, layers))}, {mode}"
            timings = compare_libraries(contenders, row_count, layers, mode, backend)
            for label, times in zip((name, "the same, queued"), timings, strict=False):
                medians = list(map(statistics.median, times))
                ratio = f"{compute_median_ratio(*times):.2f}" if names else "-"
                share = flops / medians[0] / rates[mode]
                print_row(label, *map(format_duration, medians), ratio, f"{share:.0%}")
