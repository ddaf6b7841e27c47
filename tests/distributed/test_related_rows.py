import json

import pandas as pd
import pytest

from tests.cli.test_cli import run_for_json
from tests.training.test_related_rows import MEASUREMENTS, SERIES, VISITS

CASES = {
    "groups": (MEASUREMENTS, ["--group", "subject", "--validation", 0.2]),
    "time": (SERIES, ["--time", "day"]),
    "detected groups": (VISITS, []),
    "duplicates": (pd.concat([VISITS.drop(columns="patient")[:200]] * 3), []),
    "entities": (MEASUREMENTS, []),
}


@pytest.mark.parametrize("name", CASES)
def test_scores_are_independent_of_the_rank_count(mpi, tmp_path, name):
    frame, flags = CASES[name]
    frame.to_csv(tmp_path / "data.csv", index=False)
    arguments = "train", tmp_path / "data.csv", "--dtype", "float64", *flags, "--out"
    expected = run_for_json(*arguments, "one", cwd=tmp_path)["held_out"]
    job = mpi.run(3, "-m", "gpubp", *arguments, tmp_path / "three", "--mpi", "--json")
    assert job.returncode == 0, job.stderr
    actual, key = json.loads(job.stdout)["held_out"], "rmse" if "rmse" in expected else "log_loss"
    assert (actual["scope"], actual["rows"]) == (expected["scope"], expected["rows"])
    assert actual[key] == pytest.approx(expected[key], rel=0.01)


EMPTY_RANK_SCRIPT = """
import gpubp
from mpi4py.MPI import COMM_WORLD as comm
from tests.training.test_related_rows import SERIES

X, y = ([], []) if comm.rank == 0 else (SERIES[["day", "x"]], SERIES["y"].to_numpy())
for options in ({}, {"time": "day"}, {"groups": "day"}):
    held_out = gpubp.train(X, y, hidden=4, comm=comm, **options).history.held_out
    assert "'day'" in held_out["scope"], held_out
"""


def test_a_rank_may_have_no_rows(mpi):
    job = mpi.run(2, "-m", "mpi4py", "-c", EMPTY_RANK_SCRIPT)
    assert job.returncode == 0, job.stderr
