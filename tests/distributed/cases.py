"""The computations of the MPI tests. Each takes a communicator or None, and returns named arrays.

One job runs them all, since launching it takes longer than they do.
"""

import pickle
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

import gpubp
from gpubp.training import defaults

ROWS, LAYERS = 600, (6, 7, 5, 3)
# Uneven shards. The rows are sorted by class, so ranks lack classes; rank 0 of 3 is empty.
SHARD_BOUNDS = {1: [0, ROWS], 2: [0, 130, ROWS], 3: [0, 0, 350, ROWS]}

_rng = np.random.default_rng(0)
y = np.sort(_rng.integers(3, size=ROWS))
X = _rng.normal(size=(ROWS, 6)) * [1, 2, 3, 1, 1, 1] + y[:, None] * [1, -1, 2, 0, 0, 1]
Y, weights = gpubp.one_hot(y, range(3)).astype(float), _rng.random(ROWS) * (np.arange(ROWS) > 140)
pixels = (np.clip(X, -4, 4) * 30 + 128).astype(np.uint8)
START = gpubp.init_params(LAYERS, 0)


def get_shard(comm, values):
    rank, size = (comm.rank, comm.size) if comm else (0, 1)
    return values[SHARD_BOUNDS[size][rank] : SHARD_BOUNDS[size][rank + 1]]


def make_objective(comm, loss="logistic", weighted=False):
    w = get_shard(comm, weights) if weighted else None
    return gpubp.Objective(
        LAYERS,
        get_shard(comm, X),
        get_shard(comm, Y),
        0.7,
        "tanh",
        loss,
        sample_weight=w,
        comm=comm,
    )


def compute_gradient(comm, **options):
    J, grad = make_objective(comm, **options)(START)
    return {"J": J, "grad": grad}


def run_minimize(comm, method, **settings):
    start = gpubp.init_params(LAYERS, comm.rank if comm else 0)  # only rank 0's is used
    result = gpubp.minimize(make_objective(comm, weighted=True), start, method, 12, **settings)
    return {"params": result.params, "history": result.history, "count": result.evaluations}


def stop_from_last_rank(comm):
    is_last_rank = not comm or comm.rank == comm.size - 1
    callback = (lambda progress: progress.iteration == 3) if is_last_rank else None
    result = gpubp.minimize(make_objective(comm), START, "gd", 50, callback, learning_rate=0.1)
    assert (result.iterations, result.reason) == (3, "callback")
    return {"params": result.params}


def time_out_on_one_rank(comm):
    limit = 1000 if comm and comm.rank else 0
    result = gpubp.minimize(make_objective(comm), START, time_limit=limit)
    assert (result.iterations, result.reason) == (1, "time_limit")
    return {"params": result.params}


def resume_from_root_result(comm):
    problem = make_objective(comm)
    result = gpubp.minimize(problem, START, max_iter=3)
    result = gpubp.minimize(problem, comm.bcast(result) if comm else result, max_iter=3)
    return {"params": result.params, "count": result.evaluations}


def _summarize_model(model):
    history = model.history
    return {
        "params": model.params,
        "shift": model.scaler.shift,
        "scale": model.scaler.scale,
        "cost": history.cost,
        "validation": history.validation_loss,
    }


def run_train(comm, X=X, y=y, weighted=False, **options):
    options = {"hidden": 8, "max_iter": 8, "dtype": "float64", "activation": "tanh", **options}
    w = get_shard(comm, weights) if weighted else None
    return _summarize_model(
        gpubp.train(get_shard(comm, X), get_shard(comm, y), sample_weight=w, comm=comm, **options)
    )


def train_on_columns(comm):
    """Train with categories that some ranks lack, and with imputation by the global mean."""
    columns = {
        "size": np.where(np.arange(ROWS) % 7, X[:, 0], np.nan),
        "colour": np.array(["red", "green", "blue"])[np.arange(ROWS) // 250],
    }
    local = {name: get_shard(comm, column) for name, column in columns.items()}
    labels = get_shard(comm, np.array(["ant", "bee", "cricket"])[y]).tolist()
    model = gpubp.train(local, labels, 5, max_iter=8, dtype="float64", comm=comm, verbose=False)
    assert model.classes.tolist() == ["ant", "bee", "cricket"]
    assert model.encoding.input_names == ("size", "colour=blue", "colour=green", "colour=red")
    return _summarize_model(model)


def train_with_defaults(comm, search_rows=ROWS, **options):
    """Run the default ensemble and path search, on all rows or on a sample of `search_rows`."""
    with patch.multiple(defaults, MAX_SEARCH_ROWS=search_rows, _MIN_TEST_ROWS=50):
        model = gpubp.train(
            get_shard(comm, X), get_shard(comm, y), dtype="float64", comm=comm, **options
        )
    held_out = model.history.held_out
    path = [list(step.values()) for step in model.history.path]
    return _summarize_model(model) | {
        "path": path,
        "held out": [held_out["rows"], held_out["log_loss"]],
    }


def train_with_empty_rank_of_other_dtype(comm):
    local = get_shard(comm, X).astype(np.float32)
    local = local if len(local) else np.empty((0, 6))
    assert gpubp.Objective(LAYERS, local, get_shard(comm, Y), comm=comm).dtype == np.float32
    return _summarize_model(
        gpubp.train(local, get_shard(comm, y), 4, max_iter=5, dtype="float64", comm=comm)
    )


def train_with_mixed_dtypes(comm):
    local = get_shard(comm, pixels).astype(np.float32 if comm and comm.rank == 1 else np.float64)
    J, grad = gpubp.Objective(LAYERS, local, get_shard(comm, Y), comm=comm)(START)
    model = gpubp.train(local, get_shard(comm, y), 4, max_iter=5, dtype="float64", comm=comm)
    return {"J": J, "grad": grad, **_summarize_model(model)}


GRADIENTS = {
    f"{loss}{', weighted' * weighted}": partial(compute_gradient, loss=loss, weighted=weighted)
    for loss in ("logistic", "softmax", "squared")
    for weighted in (False, True)
}
RUNS = {
    "lbfgs": partial(run_minimize, method="lbfgs"),
    "plain lbfgs": partial(run_minimize, method="lbfgs", precondition=False),
    "gd": partial(run_minimize, method="gd"),
    "fixed gd": partial(run_minimize, method="gd", learning_rate=0.3),
    "adam": partial(run_minimize, method="adam", batch_size=64, dropout=0.2),
    "sgd": partial(run_minimize, method="sgd", batch_size=128, shuffle=False),
    "train": run_train,
    "train adam": partial(run_train, solver="adam", max_iter=2),
    "train bytes": partial(run_train, X=pixels),
    "train binary": partial(run_train, y=y > 1),
    "train multilabel": partial(run_train, y=X[:, :3] > 1),
    "train regression": partial(run_train, y=X[:, :2] * 50 + 9, validation=0.25),
    "train validation": partial(run_train, validation=0.2, class_weight="balanced", weighted=True),
    "default": train_with_defaults,
    "default, balanced": partial(train_with_defaults, class_weight="balanced", validation=0.2),
    "default, large": partial(train_with_defaults, search_rows=300),
    **{
        case.__name__: case
        for case in (
            stop_from_last_rank, time_out_on_one_rank, resume_from_root_result,
            train_on_columns, train_with_empty_rank_of_other_dtype, train_with_mixed_dtypes,
        )
    },
}  # fmt: skip


def collect_mismatch_errors(comm):
    """Return the error for each mismatched setting. The communicator stays usable after each."""
    rank, local = comm.rank, (get_shard(comm, X), get_shard(comm, y))
    calls = {
        "lam": lambda: gpubp.Objective(LAYERS, local[0], get_shard(comm, Y), rank, comm=comm),
        "max_iter": lambda: gpubp.minimize(make_objective(comm), START, max_iter=5 + rank),
        "hidden": lambda: gpubp.train(*local, hidden=4 + rank, comm=comm),
        "checkpoint": lambda: gpubp.train(*local, checkpoint="c" if rank else None, comm=comm),
        "validation": lambda: gpubp.train(*local, validation=0.1 if rank else None, comm=comm),
    }
    results = {}
    for name, call in calls.items():
        try:
            call()
        except ValueError as error:
            results[name] = str(error)
    return results


def record_collectives(comm):
    """Return the names of the communicator's methods that one evaluation calls."""
    from mpi4py import MPI

    calls = []

    class RecordingComm(MPI.Intracomm):
        def __getattribute__(self, name):
            attribute = super().__getattribute__(name)
            if callable(attribute):
                calls.append(name)
            return attribute

    problem = make_objective(RecordingComm(comm))
    calls.clear()
    problem(START)
    return calls


def evaluate_sharded_files(comm, directory):
    """Evaluate an Objective on one Parquet file for each rank, each with different categories."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    colours = np.array(["red", "green", "blue"])[np.arange(ROWS) // 250]
    path = directory / f"{comm.rank}.parquet"
    pq.write_table(
        pa.table({"x": get_shard(comm, X[:, 0]), "colour": get_shard(comm, colours)}), path
    )
    local = path if len(get_shard(comm, X)) else np.empty((0, 4))
    return gpubp.Objective((4, 3), local, get_shard(comm, Y), comm=comm)(
        gpubp.init_params((4, 3), 0)
    )


def count_threads(comm):
    """Return a rank's thread count on eight cores, for several CPU affinities."""
    from mpi4py import MPI

    from gpubp.backends.cpu import threads
    from gpubp.distributed.communicator import Communicator

    def count_available_threads(allowed, comm):
        with (
            patch("os.sched_getaffinity", return_value=allowed, create=True),
            patch.object(threads, "_get_cpu_quota", return_value=8),
            patch.object(threads.get_blas_controller(), "lib_controllers", []),
        ):
            Communicator(comm).select_backend(None, "cpu")
            with threads.cores.acquire():
                return threads.cores.count_available()

    pair = {2 * comm.rank, 2 * comm.rank + 1}
    return {
        "free": count_available_threads(set(range(8)), comm),
        "confined together": count_available_threads(set(range(4)), comm),
        "pinned": count_available_threads(pair, comm),
        "a communicator each": count_available_threads(set(range(8)), MPI.COMM_SELF),
    }


def record_opened_gpus(comm):
    """Return the GPUs that a rank opens on a node with two."""
    from gpubp.backends import cuda
    from gpubp.distributed.communicator import Communicator

    with (
        patch.object(cuda, "count_devices", return_value=2),
        patch("gpubp.backends.cuda.opening.open_device") as opening,
    ):
        opening.return_value.name = "cuda:N"
        Communicator(comm).select_backend(None, "cuda")
    return [call.args[0] for call in opening.call_args_list]


if __name__ == "__main__":
    from mpi4py.MPI import COMM_WORLD as world

    directory = Path(sys.argv[1])
    results = {"mismatch_errors": collect_mismatch_errors(world)} if world.size > 1 else {}
    results |= {name: case(world) for name, case in (GRADIENTS | RUNS).items()}
    results |= {
        case.__name__: case(world)
        for case in (record_collectives, count_threads, record_opened_gpus)
    }
    results["sharded_files"] = evaluate_sharded_files(world, directory)
    (directory / f"{world.rank}.pickle").write_bytes(pickle.dumps(results))
