import pickle

import numpy as np
import pytest

from tests.distributed import cases


@pytest.fixture(scope="module")
def results(mpi, tmp_path_factory):
    """For each number of ranks, the results of each rank."""
    results_by_size = {}
    for size in (1, 2, 3):
        directory = tmp_path_factory.mktemp("ranks")
        job = mpi.run(size, "-m", "tests.distributed.cases", directory)
        assert job.returncode == 0, job.stderr
        paths = [directory / f"{rank}.pickle" for rank in range(size)]
        results_by_size[size] = [pickle.loads(path.read_bytes()) for path in paths]
    return results_by_size


def assert_all_match(results, name, expected, tolerance):
    for size, rank_results in results.items():
        for rank in rank_results:
            for key, value in expected.items():
                error = np.max(np.abs(np.subtract(rank[name][key], value)), initial=0)
                assert error <= tolerance * np.max(np.abs(value), initial=0), (size, key)
                np.testing.assert_array_equal(rank[name][key], rank_results[0][name][key])


@pytest.mark.parametrize("name", cases.GRADIENTS)
def test_cost_and_gradient_are_independent_of_the_rank_count(results, name):
    assert_all_match(results, name, cases.GRADIENTS[name](None), 1e-12)


@pytest.mark.parametrize("name", cases.RUNS)
def test_training_is_independent_of_the_rank_count(results, name):
    assert_all_match(results, name, cases.RUNS[name](None), 1e-10)


def test_shards_with_different_categories_get_one_preprocessor(results):
    J, grad = results[1][0]["sharded_files"]
    for rank in results[2] + results[3]:
        np.testing.assert_allclose(np.append(*rank["sharded_files"]), np.append(J, grad), 1e-12)


def test_evaluation_is_one_allreduce(results):
    assert [rank["record_collectives"] for rank in results[3]] == [["Allreduce"]] * 3


@pytest.mark.parametrize("name", ["lam", "max_iter", "hidden", "checkpoint", "validation"])
def test_mismatched_settings_raise_on_every_rank(results, name):
    (message,) = {rank["mismatch_errors"][name] for rank in results[3]}
    assert message.startswith(f"{name} is ")
    assert message.endswith("on rank 1; give every rank the same")


def test_ranks_divide_the_cores(results):
    expected = {"free": 4, "confined together": 2, "pinned": 2, "a communicator each": 4}
    assert [rank["count_threads"] for rank in results[2]] == [expected] * 2


def test_each_rank_opens_only_its_own_gpu(results):
    assert [rank["record_opened_gpus"] for rank in results[3]] == [[0], [1], [0]]


PRELUDE = """
import sys, gpubp
from mpi4py.MPI import COMM_WORLD as comm
from tests.distributed.cases import *
def fail(progress=None):
    if comm.rank:
        raise KeyError("the" + " cause")
"""
FAILURES = {
    "between calls": "problem = make_objective(comm); fail(); problem(START)",
    "on every rank": (
        "def fail(progress): raise KeyError('the' + ' cause')\nrun_train(comm, callback=fail)"
    ),
    "caught": (
        "try: gpubp.minimize(make_objective(comm), START, callback=fail)\n"
        "except KeyError: sys.exit(0)"
    ),
}


@pytest.mark.parametrize("name", FAILURES)
def test_error_aborts_the_job_and_is_printed_once(mpi, name):
    job = mpi.run(2, "-c", PRELUDE + FAILURES[name])
    assert job.returncode != 0
    assert job.stderr.count("KeyError: 'the cause'") == 1
