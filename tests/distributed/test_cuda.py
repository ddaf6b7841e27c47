"""MPI ranks on a GPU replay graphs, and give the CPU's results."""

from tests.conftest import require_gpu

PROGRAM = """
from importlib import import_module

import numpy as np
from mpi4py import MPI

import gpubp.backends.cuda
from tests.backends.cuda.cases import make_problem

gpubp.backends.cuda.count_devices()  # which imports CuPy without its deprecation warnings
graphs = import_module("gpubp.backends.cuda.graphs")
launches, launch = [], graphs._Graph.launch
graphs._Graph.launch = lambda graph: launches.append(launch(graph))
comm, problem = MPI.COMM_WORLD, make_problem(rows=400)
rows = slice(150) if comm.rank else slice(150, None)
local = problem | {name: problem[name][rows] for name in ("X", "Y", "sample_weight")}
params = gpubp.init_params(problem["layers"])
for method, settings, step_count in [
    ("gd", {"learning_rate": 0.1}, 3),
    ("adam", {"batch_size": 100, "dropout": 0.2}, 12),
]:
    results = []
    for backend in ("cpu", "cuda"):
        with gpubp.Objective(**local, backend=backend, comm=comm) as objective:
            launches.clear()
            results.append(gpubp.minimize(objective, params, method, 3, **settings).params)
    np.testing.assert_allclose(*results, atol=1e-10)
    assert len(launches) >= step_count - 1, len(launches)  # the first run precedes the capture
"""


def test_each_rank_replays_a_graph_for_each_step(request, mpi):
    require_gpu(request.config)
    job = mpi.run(2, "-c", PROGRAM)
    assert job.returncode == 0, job.stderr
