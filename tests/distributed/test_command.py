import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import gpubp
from tests.distributed.cases import ROWS, X, y
from tests.distributed.conftest import TIMEOUT

TRAIN = "-m", "gpubp", "train"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """One table in two formats, sorted by class, with missing values and a late category."""
    directory = tmp_path_factory.mktemp("data")
    columns = {f"x{j}": pa.array(x, mask=np.arange(ROWS) % 11 == j) for j, x in enumerate(X.T)}
    columns["colour"] = np.array(["red", "green", "blue"])[np.arange(ROWS) // 250]
    table = pa.table(columns | {"kind": np.array(["ant", "bee", "cricket"])[y]})
    pyarrow.csv.write_csv(table, directory / "table.csv")
    pq.write_table(table, directory / "table.parquet", row_group_size=70)
    return directory


def assert_same_model(path, other):
    model, expected = gpubp.load(path), gpubp.load(other)
    assert model.encoding.input_names == expected.encoding.input_names
    np.testing.assert_array_equal(model.classes, expected.classes)
    np.testing.assert_allclose(model.history.cost, expected.history.cost, rtol=1e-4)
    np.testing.assert_allclose(model.params, expected.params, atol=1e-3)


@pytest.mark.parametrize("name", ["table.csv", "table.parquet"])
def test_ranks_train_one_model_and_log_once(mpi, data, tmp_path, name):
    arguments = data / name, "--max-iter", 5, "--activation", "tanh", "--validation", 0.2, "--json"
    single_rank_job = mpi.run(1, *TRAIN, *arguments, "--out", tmp_path / "alone")
    job = mpi.run(3, *TRAIN, *arguments, "--out", tmp_path / "together", "--mpi")
    assert job.returncode == 0, job.stderr
    assert job.stderr == single_rank_job.stderr
    assert json.loads(job.stdout)["iterations"] == 5
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone", "together"]
    assert_same_model(tmp_path / "together", tmp_path / "alone")


def test_several_processes_without_mpi_are_rejected(mpi, data, tmp_path):
    job = mpi.run(2, *TRAIN, data / "table.csv", "--out", tmp_path / "model")
    assert job.returncode != 0
    assert "add --mpi" in job.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("mpi")
def test_launcher_of_another_mpi_is_rejected(data, tmp_path):
    job = subprocess.run(
        [sys.executable, *TRAIN, data / "table.csv", "--out", tmp_path / "model", "--mpi"],
        env=os.environ | {"SLURM_STEP_NUM_TASKS": "4"},
        capture_output=True, text=True, timeout=TIMEOUT,
    )  # fmt: skip
    assert job.returncode == 1
    assert "MPI sees each alone" in job.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "out", "cause"),
    [("absent.csv", "model", "does not exist"), ("table.csv", "table.csv", "is also an input")],
)
def test_error_on_all_ranks_is_one_line(mpi, data, name, out, cause):
    job = mpi.run(3, *TRAIN, data / name, "--out", data / out, "--mpi")
    assert (job.returncode, job.stdout) == (1, "")
    (line,) = job.stderr.splitlines()
    assert cause in line


def test_usage_error_is_printed_once(mpi):
    job = mpi.run(3, *TRAIN, "--mpi", "--unknown")
    assert (job.returncode, job.stderr.count("Error:")) == (2, 1)


def test_error_on_some_ranks_aborts_with_the_lowest_ranks_message(mpi, tmp_path):
    np.save(tmp_path / "X.npy", np.where(np.isin(np.arange(ROWS), [300, 500])[:, None], np.nan, X))
    np.save(tmp_path / "y.npy", y)
    files = tmp_path / "X.npy", "--labels", tmp_path / "y.npy", "--out", tmp_path / "model"
    job = mpi.run(3, *TRAIN, *files, "--mpi")
    assert job.returncode != 0
    assert "Error: X[300, 0] is nan" in job.stderr
    assert job.stderr.count("Error:") == 1
    assert "Traceback" not in job.stderr


@pytest.fixture(scope="module")
def long_run(mpi, data):
    """The arguments of a run that lasts long enough to be stopped, and its uninterrupted model."""
    arguments = (
        *TRAIN, data / "table.csv", "--solver", "gd", "--learning-rate", 0.02, "--max-iter", 3000,
        "--hidden", 4, "--activation", "tanh", "--class-weight", "balanced", "--mpi",
    )  # fmt: skip
    assert mpi.run(1, *arguments, "--out", data / "uninterrupted").returncode == 0
    return arguments, data / "uninterrupted"


def start_until_checkpoint(mpi, arguments, out):
    job = mpi.start(2, *arguments, "--out", out, "--checkpoint-every", 0)
    deadline = time.monotonic() + TIMEOUT
    while not out.with_suffix(".checkpoint").exists():
        assert job.poll() is None and time.monotonic() < deadline, mpi.finish(job).stderr
        time.sleep(0.005)
    return job, [p for p in psutil.Process(job.pid).children(recursive=True) if not p.children()]


@pytest.mark.parametrize(("size", "stop"), [(3, "kill"), (1, "terminate"), (2, "interrupt")])
def test_stopped_job_resumes_on_any_rank_count(mpi, long_run, tmp_path, size, stop):
    (arguments, uninterrupted), out = long_run, tmp_path / "model"
    job, processes = start_until_checkpoint(mpi, arguments, out)
    if stop == "interrupt":
        job.send_signal(signal.SIGINT)
    else:
        getattr(processes[-1], stop)()
    stopped = mpi.finish(job)
    assert stopped.returncode != 0
    assert stopped.stderr.count("add --resume") == (stop != "kill")
    assert not psutil.wait_procs(processes, TIMEOUT)[1]
    assert not out.exists()

    resumed = mpi.run(size, *arguments, "--out", out, "--resume")
    assert resumed.returncode == 0, resumed.stderr
    assert resumed.stderr.count("Resuming after iteration") == 1
    assert not out.with_suffix(".checkpoint").exists()
    assert_same_model(out, uninterrupted)
