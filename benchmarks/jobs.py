"""Whole jobs with default settings, through `train` and the command, on each backend.

A first run is the first in its process, with kernels in CuPy's disk cache. A run without that cache
also compiles them. The command's time includes starting Python, reading the file and saving.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import gpubp
from benchmarks import cases, tables
from benchmarks.harness import (
    IS_SMALL,
    SMALL_ROW_COUNT,
    format_duration,
    print_heading,
    print_row,
    run_isolated,
    time_call,
)

WARM_RUN_COUNT = 1 if IS_SMALL else 3
SYNTHETIC_SHAPE = 1_000_000, 20


def load_table(name):
    source = tables.LARGE_TABLES[name]
    frame = tables.read_table(source)
    return frame.drop(columns=source.target), frame[source.target].to_numpy(float)


def make_million_rows():
    """Friedman's first regression problem."""
    rng = np.random.default_rng(0)
    X = rng.random(SYNTHETIC_SHAPE, np.float32)
    y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + 10 * X[:, 3]
    return X, y + 5 * X[:, 4] + rng.standard_normal(len(X))


JOBS = {
    "digits": gpubp.load_digits,
    "Fashion-MNIST": cases.load_fashion,
    "diamonds": lambda: load_table("all diamonds"),
    "nycflights13": lambda: load_table("all flights"),
    "a million rows": make_million_rows,
}


def load_job(name):
    X, y = JOBS[name]()
    step = len(y) // SMALL_ROW_COUNT if IS_SMALL else 1
    return X[::step], y[::step]


def write_job(name, directory):
    """Return the command's arguments that name the data."""
    X, y = load_job(name)
    if isinstance(X, np.ndarray):
        np.savez(path := directory / "data.npz", X=X, y=y)
        return [path]
    X.assign(target=y).to_parquet(path := directory / "data.parquet", index=False)
    return [path, "--target", "target"]


def time_library(name, backend, **environment):
    """Return the seconds of the first and of a warm run, and the validation loss."""
    os.environ.update(environment)
    X, y = load_job(name)
    runs = [
        time_call(lambda: gpubp.train(X, y, backend=backend, verbose=False))
        for _ in range(1 + WARM_RUN_COUNT)
    ]
    metrics = runs[0][1].history.held_out
    loss = metrics.get("rmse") or metrics["log_loss"]
    return runs[0][0], statistics.median(seconds for seconds, _ in runs[1:]), loss


def time_command(data_arguments, directory, backend, **environment):
    """Return the seconds, and the backend that ran."""
    command = [sys.executable, "-m", "gpubp", "train", *data_arguments, "--json"]
    command += ["--backend", backend, "--out", directory / "model.safetensors"]
    options = {"env": os.environ | environment, "stdout": subprocess.PIPE, "check": True}
    seconds, process = time_call(lambda: subprocess.run(command, **options))
    return seconds, json.loads(process.stdout)["backend"]


def main(backend):
    measurements = "first", "warm", "loss", "command"
    columns = [f"{name}, {what}" for name in ("cpu", "cuda") for what in measurements]
    print_heading(
        __doc__, "job", *columns, "cuda, command, no cache", "auto, command", "auto's choice"
    )
    for name in JOBS:
        with tempfile.TemporaryDirectory() as temporary:
            directory = Path(temporary)
            command = write_job(name, directory), directory
            cache = {"CUPY_CACHE_DIR": str(directory / "kernels")}
            uncached = time_command(*command, backend, **cache)[0]
            cells = []
            for each in ("cpu", backend):
                first, warm, loss = run_isolated(time_library, name, each, **cache)
                seconds = time_command(*command, each, **cache)[0]
                cells += [
                    format_duration(first),
                    format_duration(warm),
                    f"{loss:.4g}",
                    format_duration(seconds),
                ]
            seconds, choice = time_command(*command, "auto", **cache)
            print_row(name, *cells, format_duration(uncached), format_duration(seconds), choice)
