"""Launches and copies, as counted by an emulated device. A GPU has no such counters."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest

import gpubp
from tests.backends.cuda.cases import make_problem

pytestmark = pytest.mark.skipif("SOFTGPU" not in os.environ, reason="needs the emulated device")

COPIES = ("copies_to_device", "copies_to_host", "copies_on_device")
CALLS = ("kernels", "gemms", "solver_calls", "memsets", "graph_launches", *COPIES)
EXERCISE_4 = (400, 25, 10)


def count_events(function, *arguments, **options):
    import softgpu

    before = softgpu.counters()
    result = function(*arguments, **options)
    return result, softgpu.counters() - before


def count_calls(counts):
    return sum(counts[name] for name in CALLS)


@pytest.fixture
def exercise(gpu, digits):
    X, y = digits
    with gpubp.Objective(EXERCISE_4, X.astype("f"), gpubp.one_hot(y), 1, backend=gpu) as objective:
        yield objective, gpu.asarray(gpubp.init_params(EXERCISE_4), "f")


def test_an_evaluation_is_one_graph_of_6_nodes_and_never_synchronizes(exercise):
    objective, params = exercise
    for _ in range(3):
        _, counts = count_events(objective, params)
    assert counts["graph_launches"] == 1 and counts["nodes_launched"] <= 6
    assert counts["syncs"] == counts["gemms"] == 0


def test_an_iteration_of_lbfgs_makes_15_calls_and_synchronizes_once(exercise):
    objective, params = exercise
    start = gpubp.minimize(objective, params, max_iter=16)
    length = 2 * objective.preconditioner.interval
    result, counts = count_events(gpubp.minimize, objective, start, max_iter=length)
    assert count_calls(counts) <= 15 * length
    assert counts["syncs"] <= result.evaluations - start.evaluations + 1  # one checks the start


@pytest.mark.parametrize("dropout", [0, 0.2])
def test_a_step_of_adam_is_10_nodes_and_an_epoch_synchronizes_once(gpu, dropout):
    arguments = make_problem(
        (6, 9, 8, 3), "relu", "softmax", 80, sample_weight=None, dtype="float32"
    )
    with gpubp.Objective(**arguments, backend=gpu) as objective:
        params = gpu.asarray(gpubp.init_params(objective.layers))
        start = gpubp.minimize(objective, params, "adam", 1, batch_size=16, dropout=dropout)
        _, counts = count_events(gpubp.minimize, objective, start, max_iter=4)
    assert counts["graph_launches"] == 4 * 5 and counts["nodes_launched"] <= 4 * 5 * 10
    assert counts["syncs"] <= 4 + 1


def test_fixed_steps_synchronize_every_few_steps(gpu):
    with gpubp.Objective(**make_problem(), backend=gpu) as objective:
        params = gpu.asarray(gpubp.init_params(objective.layers))
        start = gpubp.minimize(objective, params, "gd", 3, learning_rate=0.1)
        _, counts = count_events(gpubp.minimize, objective, start, max_iter=3 * gpu.steps_per_read)
    assert counts["graph_launches"] == 3 * gpu.steps_per_read and counts["syncs"] <= 3 + 1


@pytest.mark.parametrize(
    ("method", "name", "values"),
    [
        ("gd", "learning_rate", (0.1, 0.2, 0.3)),
        ("adam", "seed", (0, 1, 2)),
        ("adam", "beta1", (0.9, 0.5, 0.7)),
        ("sgd", "inverse_power", (0.5, 0.3, 0.1)),
    ],
)
def test_another_setting_is_no_other_graph_or_kernel(gpu, method, name, values):
    with gpubp.Objective(**make_problem(), backend=gpu) as objective:
        params = gpubp.init_params(objective.layers)
        first, _, last = (
            count_events(gpubp.minimize, objective, params, method, 3, **{name: value})[1]
            for value in values
        )
    assert first["captures"] and last["captures"] == last["modules_loaded"] == 0


def test_sixteen_members_take_no_more_calls_than_one(gpu):
    def count_iteration_calls(members):
        """The most frequent count: that of an iteration with one evaluation and no refresh."""
        import softgpu

        arguments, totals = make_problem((20, 30, 3), "tanh", "softmax", 200), []
        with gpubp.Objective(**arguments, backend=gpu, members=members) as objective:
            start = np.concatenate(
                [gpubp.init_params((20, 30, 3), seed) for seed in range(members)]
            )
            gpubp.minimize(
                objective,
                start,
                "lbfgs",
                14,
                lambda _: totals.append(count_calls(softgpu.counters())),
            )
            evaluation = [count_calls(count_events(objective, start)[1]) for _ in range(3)][-1]
        return np.bincount(np.diff(totals)).argmax(), evaluation

    assert count_iteration_calls(16) == count_iteration_calls(1)


def test_each_streamed_block_and_batch_is_one_graph(gpu):
    small_gpu = copy.copy(gpu)
    small_gpu.fits_in_memory, small_gpu.plan_block_rows = lambda _: False, lambda *_: 16
    with gpubp.Objective(**make_problem(rows=64), backend=small_gpu) as objective:
        params = gpubp.init_params(objective.layers)
        for _ in range(2):
            _, evaluation = count_events(objective, params)
            _, epoch = count_events(gpubp.minimize, objective, params, "adam", 1, batch_size=16)
    assert evaluation["graph_launches"] == epoch["graph_launches"] == 4
    assert evaluation["gemms"] == epoch["gemms"] == 0


FIRST_TRAIN = """
import gpubp, numpy, softgpu
{data}
gpubp.train(X, y, backend="cuda")
print(softgpu.counters()["kernels_compiled"])
"""
DATA = {
    "digits": "X, y = (part[::50] for part in gpubp.load_digits())",
    "table": "X, y = numpy.split(numpy.random.default_rng(0).normal(size=(100, 6)), [5], 1)",
}


@pytest.mark.parametrize("name", DATA)
def test_a_first_train_compiles_50_kernels(gpu, name):
    settings = os.environ | {"CUPY_CACHE_IN_MEMORY": "1"}
    command = [sys.executable, "-W", "error", "-c", FIRST_TRAIN.format(data=DATA[name])]
    assert 0 < int(subprocess.check_output(command, env=settings)) <= 50
