"""Training from files of 4 GB, and on two MPI ranks. It needs 9 GB of temporary disk space."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil

import gpubp
from benchmarks.cases import load_fashion, make_fashion_case
from benchmarks.harness import (
    filter_installed,
    format_duration,
    print_heading,
    print_row,
    run_isolated,
    time_call,
)

FILE_BYTES = 4e9
HIDDEN = (64,)


def write_dataset(path, X, y):
    """Write the rows once and ten times over, as .npy or Parquet. Return (path, y) of each."""
    single_copy_path = path.with_stem("first")
    if path.suffix == ".npy":
        np.save(single_copy_path, X)
        header = np.lib.format.header_data_from_array_1_0(X) | {"shape": (10 * len(X), X.shape[1])}
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(10):
                file.write(X.data)
            os.fsync(file.fileno())  # keeps write-back out of the timings
    else:
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(
            pa.table({f"x{j}": x for j, x in enumerate(X.T.copy())}), single_copy_path, 1 << 15
        )
        path.mkdir()
        for i in range(10):
            (path / f"part-{i}.parquet").hardlink_to(single_copy_path)
    return (single_copy_path, y), (path, np.tile(y, 10))


def measure_training(path, y, solver, iterations, load=False):
    """Return the duration, the best rows per second after iteration 1, and the peak memory."""
    peak, samples = [0], []

    def monitor_memory():
        process = psutil.Process()
        while True:
            memory_info = process.memory_info()
            # Excludes the page cache.
            peak[0] = max(peak[0], memory_info.rss - getattr(memory_info, "shared", 0))
            time.sleep(0.02)

    def record_progress(progress):
        samples.append(
            (time.perf_counter(), progress.iteration if solver == "adam" else progress.evaluations)
        )

    threading.Thread(target=monitor_memory, daemon=True).start()
    X = np.load(path) if load else path
    options = {"backend": "cpu", "callback": record_progress, "verbose": False}
    seconds, _ = time_call(lambda: gpubp.train(X, y, HIDDEN, solver, iterations, **options))
    rate = max(len(y) * (n1 - n0) / (t1 - t0) for (t0, n0), (t1, n1) in pairwise(samples))
    return seconds, rate, peak[0]


def benchmark_out_of_core():
    print_heading(
        "Two iterations of 784-64-10 on 4 GB of repeated Fashion-MNIST, in the page cache. "
        "Targets: 1 GB of memory, 80% of the rate in memory, 11 times a tenth's time.",
        "file",
        "rows",
        "solver",
        "memory",
        "rows/s",
        "in memory",
        "fraction",
        "time",
        "time / tenth",
    )
    pixels, labels = load_fashion()
    in_memory_rates = {}
    for name, dtype, solvers in [
        ("float32.npy", np.float32, ["lbfgs", "adam"]),
        ("uint8.npy", np.uint8, ["lbfgs", "adam"]),
        ("float32.parquet", np.float32, ["adam"]),
    ]:
        rows = np.arange(int(FILE_BYTES / 10 / 784 / np.dtype(dtype).itemsize) + 1) % len(pixels)
        with tempfile.TemporaryDirectory() as directory:
            tenth, full = write_dataset(
                Path(directory, name), pixels[rows].astype(dtype), labels[rows]
            )
            for solver in solvers:
                if (dtype, solver) not in in_memory_rates:
                    in_memory_rates[dtype, solver] = run_isolated(
                        measure_training, *tenth, solver, 3, load=True
                    )[1]
                tenth_seconds = run_isolated(measure_training, *tenth, solver, 2)[0]
                seconds, rate, peak = run_isolated(measure_training, *full, solver, 2)
                in_memory_rate = in_memory_rates[dtype, solver]
                print_row(
                    name,
                    f"{len(full[1]):,}",
                    solver,
                    f"{peak / 1e6:.0f} MB",
                    f"{rate:,.0f}",
                    f"{in_memory_rate:,.0f}",
                    f"{rate / in_memory_rate:.0%}",
                    format_duration(seconds),
                    f"{seconds / tenth_seconds:.1f}x",
                )


def run_mpi_worker():
    """Time each job on rank 0 alone and on both ranks, interleaved so that drift cancels."""
    from mpi4py import MPI

    comm, case = MPI.COMM_WORLD, make_fashion_case(HIDDEN).astype(np.float32)
    start, (X, y) = case.make_params(), load_fashion()

    def make_jobs(rows, comm):
        objective = gpubp.Objective(
            case.layers, case.X[rows], case.Y[rows], case.lam, backend="cpu", comm=comm
        )

        def train(solver, iterations):
            gpubp.train(X[rows], y[rows], HIDDEN, solver, iterations, backend="cpu", comm=comm)

        return {
            "a cost and gradient": (15, lambda: objective(start)),
            "`train`, 20 iterations of L-BFGS": (3, lambda: train("lbfgs", 20)),
            "`train`, 2 epochs of Adam in batches of 400": (3, lambda: train("adam", 2)),
        }

    def wait_for_all_ranks():
        request = comm.Ibarrier()
        while not request.Test():  # a blocking barrier would busy-wait on its core
            time.sleep(0.002)
        comm.Barrier()

    single_rank_jobs, all_rank_jobs = (
        make_jobs(slice(None), None),
        make_jobs(slice(comm.rank, None, comm.size), comm),
    )
    times = {}
    for name, (repeats, job) in all_rank_jobs.items():
        pairs = []
        for _ in range(repeats):
            single_seconds = 0 if comm.rank else time_call(single_rank_jobs[name][1])[0]
            wait_for_all_ranks()
            pairs.append((single_seconds, time_call(job)[0]))
        times[name] = np.median(pairs, axis=0).tolist()
    allreduce_times = []
    for size in (1, len(start) + 1, 1_000_000):
        send_buffer, receive_buffer = np.ones((2, size), np.float32)
        seconds = [
            time_call(lambda a=send_buffer, b=receive_buffer: comm.Allreduce(a, b))[0]
            for _ in range(200)
        ]
        allreduce_times.append((size, np.median(seconds)))
    if not comm.rank:
        print(json.dumps([times, allreduce_times]))


def benchmark_mpi():
    search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if not (filter_installed("mpi4py") and (mpiexec := shutil.which("mpiexec", path=search_path))):
        return print("\nThe MPI benchmark needs mpi4py and mpiexec.")
    command = [mpiexec, "-n", "2", sys.executable, "-m", "mpi4py", "-m", __spec__.name]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.check_output(command, env=environment, timeout=300)
    times, allreduce_times = json.loads(output)
    print_heading(
        "Fashion-MNIST, 784-64-10, float32, one thread a rank. Target: 1.8x on the full batch.",
        "work",
        "1 rank",
        "2 ranks",
        "speed-up",
    )
    for name, (single_seconds, parallel_seconds) in times.items():
        print_row(
            name,
            format_duration(single_seconds),
            format_duration(parallel_seconds),
            f"{single_seconds / parallel_seconds:.2f}x",
        )
    print_heading("An all-reduce of float32 between two ranks on one machine", "values", "time")
    for size, seconds in allreduce_times:
        print_row(f"{size:,}", format_duration(seconds))


def main():
    benchmark_out_of_core()
    benchmark_mpi()


if __name__ == "__main__":
    run_mpi_worker()
