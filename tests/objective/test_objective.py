import copy
import gc
import itertools
import linecache
import multiprocessing
import os
import pickle
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

import gpubp
from gpubp.backends import cpu
from gpubp.backends.base import FallBackWarning
from gpubp.backends.cpu import namespace, tiles
from gpubp.backends.cpu.threads import cores
from gpubp.backends.host import to_numpy
from gpubp.backends.replay import Replay
from tests import oracle

LAYERS = (100, 30, 5)  # with 3,000 rows, large enough for threads


def assert_results_close(result, expected, atol=1e-12):
    assert float(result[0]) == pytest.approx(float(expected[0]), abs=atol)
    np.testing.assert_allclose(to_numpy(result[1]), expected[1], rtol=0, atol=atol)


@pytest.fixture(scope="module")
def multithreaded_case():
    params, X, Y = oracle.make_random_case(LAYERS, 3001, "logistic")
    return gpubp.Objective(LAYERS, X, Y, 1, backend="cpu"), params


@pytest.mark.parametrize("mode", ["recorded", "uneven blocks on threads", "both"])
@given(
    layers=st.lists(st.integers(1, 20), min_size=2, max_size=6),
    rows=st.integers(1, 90),
    activation=st.sampled_from(list(oracle.ACTIVATIONS)),
    loss=st.sampled_from(list(oracle.LOSSES)),
    lam=st.sampled_from([0, 1.5]),
    weighted=st.booleans(),
)
def test_matches_the_per_example_reference(mode, layers, rows, activation, loss, lam, weighted):
    params, X, Y = oracle.make_random_case(layers, rows, loss)
    weights = np.arange(rows) % 3 + 0.5 if weighted else None
    problem = layers, X, Y, lam, activation, loss
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu.Cpu, "runs_before_recording", 0)
        if mode != "recorded":
            patch.setattr(cpu.Cpu, "can_record", lambda *_: mode == "both")
            patch.setattr(cpu, "_choose_block_rows", lambda work: 7)
            patch.setattr(cpu, "_choose_thread_count", lambda work: 3)
        objective = gpubp.Objective(*problem, backend="cpu", sample_weight=weights)
        for point in (params, -0.5 * params):
            assert_results_close(
                objective(point), oracle.cost_and_gradient(point, *problem, weights)
            )


@pytest.mark.parametrize("rows", [40, 3001])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_results_keep_the_dtype_and_are_not_overwritten(backend, rows, dtype):
    params, X, Y = oracle.make_random_case(LAYERS, rows, "softmax")
    expected = gpubp.cost_and_gradient(params, LAYERS, X, Y, 1, "tanh", "softmax")
    X = X.astype(dtype)
    X.flags.writeable = Y.flags.writeable = params.flags.writeable = False
    with gpubp.Objective(LAYERS, X, Y, 1, "tanh", "softmax", backend) as objective:
        result = objective(params)
        objective(2 * params)
    assert result[0].dtype == result[1].dtype == dtype
    assert_results_close(result, expected, 1e-5 if dtype == "float32" else 1e-12)


def test_accepts_arrays_of_any_library(lib, backend):
    params, X, Y = oracle.make_random_case((3, 4, 2), 5, "logistic")
    objective = gpubp.Objective((3, 4, 2), lib.array(X), lib.array(Y), 1, backend=backend)
    assert_results_close(
        objective(lib.array(params)), gpubp.cost_and_gradient(params, (3, 4, 2), X, Y, 1)
    )


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda X: np.repeat(X, 2, axis=1)[:, ::2],
        lambda X: X.astype(np.uint8),
        lambda X: X.astype(">f8"),
        lambda X: X.tolist(),
        scipy.sparse.csc_matrix,
    ],
)
def test_any_storage_gives_the_same_result(backend, convert):
    params, X, Y = oracle.make_random_case((6, 4, 2), 50, "logistic")
    X = np.floor(abs(X))
    objective = gpubp.Objective((6, 4, 2), convert(X), Y > 0, 1, backend=backend, dtype="float64")
    reference = gpubp.Objective((6, 4, 2), X, Y, 1, backend=backend)
    assert_results_close(objective(params), gpubp.cost_and_gradient(params, (6, 4, 2), X, Y, 1))
    runs = [gpubp.minimize(o, params, "adam", 2, batch_size=16) for o in (objective, reference)]
    np.testing.assert_allclose(*[to_numpy(run.params) for run in runs], atol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize(
    ("layers", "rows"), [((400, 25, 10), 1237), ((701, 25, 10), 1280), ((70, 90, 100, 3), 1801)]
)
def test_tiled_products_match_the_reference(monkeypatch, layers, rows, members, dtype):
    """Tiling is forced, because it is otherwise enabled only for AVX-512 kernels."""
    params, X, Y = oracle.make_random_case(layers, rows, "logistic")
    J, grad = gpubp.cost_and_gradient(params, layers, X, Y, 1)
    split_calls, split_into_tiles = [], tiles._split_into_tiles
    monkeypatch.setattr(tiles, "has_small_matrix_kernels", lambda: True)
    monkeypatch.setattr(
        tiles,
        "_split_into_tiles",
        lambda *args: split_calls.append(args) or split_into_tiles(*args),
    )
    monkeypatch.setattr(cpu.Cpu, "runs_before_recording", 1)
    objective = gpubp.Objective(layers, X.astype(dtype), Y, 1, backend="cpu", members=members)
    for threads in (None, None, None, 1, None):
        with threadpool_limits(threads):
            result = objective(np.tile(params, members))
        assert_results_close(result, (members * J, np.tile(grad, members)), 1e-5)
    source = objective._evaluator._all_rows_sources[0]
    assert split_calls and isinstance(source, tiles.TiledRows) == (layers[1] == 25)


def test_cholesky_inverse_matches_numpy():
    rng = np.random.default_rng(0)
    a = rng.normal(size=(2, 90, 201)) * np.logspace(-3, 3, 201)
    matrices = a.mT @ a
    matrices += 1e-4 * matrices * np.eye(201)
    scales = np.logspace(-3, 3, 201) * np.logspace(-3, 3, 201)[:, None]
    error = (namespace.invert_symmetric(matrices) - np.linalg.inv(matrices)) * scales
    assert abs(error).max() < 1e-6 * abs(np.linalg.inv(matrices) * scales).max()


def test_objective_is_freed_without_garbage_collection(backend):
    params, X, Y = oracle.make_random_case((30, 20, 3), 100, "logistic")
    gc.disable()
    try:
        objective = gpubp.Objective((30, 20, 3), X, Y, 1, backend=backend)
        for method in ("lbfgs", "adam"):
            gpubp.minimize(objective, params, method, 17)
        references = [weakref.ref(reference) for reference in (objective, objective._evaluator)]
        del objective
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_tiny_losses_keep_their_precision():
    objective = gpubp.Objective((1, 1), np.ones((2000, 1)), np.ones(2000), backend="cpu")
    assert objective([0, 50])[0] == pytest.approx(np.exp(-50), rel=1e-12)


def test_concurrent_calls_are_bit_identical(multithreaded_case):
    objective, params = multithreaded_case
    points = [params * k for k in (1, 2, 3, 4)] * 3
    with ThreadPoolExecutor(4) as pool:
        for result, point in zip(pool.map(objective, points), points, strict=True):
            assert_results_close(result, objective(point), atol=0)


def test_restores_blas_threads_and_error_state(multithreaded_case):
    before = threadpool_info(), np.geterr()
    gpubp.minimize(*multithreaded_case, max_iter=2)
    with pytest.raises(ValueError):
        multithreaded_case[0]([1.0])
    assert (threadpool_info(), np.geterr()) == before


def test_respects_a_thread_limit_set_between_calls(multithreaded_case, monkeypatch):
    objective, params = multithreaded_case
    objective(params)
    with threadpool_limits(1), cores.acquire():
        assert cores.count_available() == 1
    monkeypatch.setattr(cores, "_task_queues", [None] * 64)  # dispatching a task would now fail
    with threadpool_limits(1):
        assert np.isfinite(objective(params)[0])


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_respects_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        with cores.acquire():
            assert cores.count_available() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_survives_a_fork(multithreaded_case):
    objective, params = multithreaded_case
    expected = objective(params)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_results_close(objective(params), expected, atol=0), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_worker_exception_propagates():
    with cores.acquire(), pytest.raises(ZeroDivisionError):
        cores.run_tasks([int, lambda: 1 / 0])


def test_extra_memory_does_not_grow_with_the_rows():
    def measure_peak_memory(rows):
        X, Y = np.ones((rows, 20), np.float32), np.ones((rows, 8), np.float32)
        tracemalloc.start()
        with threadpool_limits(1):
            gpubp.Objective((20, 64, 8), X, Y, backend="cpu")(gpubp.init_params((20, 64, 8)))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(600_000) < 1.1 * measure_peak_memory(150_000) < 20e6


def test_recording_with_a_stale_constant_is_rejected():
    replay = Replay(gpubp.get_backend("cpu"), lambda x: (x + np.array(x),), record=True)
    with pytest.warns(FallBackWarning, match="differs from the reference implementation"):
        for _ in range(20):
            assert replay(np.ones(3))[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "copier", [copy.copy, copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))]
)
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_a_copy_drops_its_recordings(backend, copier, convert):
    params, X, Y = oracle.make_random_case((4, 5, 2), 30, "logistic")
    X[1:] = 0
    objective = gpubp.Objective((4, 5, 2), convert(X), Y, 1, backend=backend)
    gpubp.minimize(objective, params, max_iter=20)
    for _ in range(20):
        objective(params)
    duplicate = copier(objective)
    objective.set_penalty(9)
    for k in range(20):
        assert_results_close(
            duplicate(k * params), gpubp.cost_and_gradient(k * params, (4, 5, 2), X, Y, 1)
        )


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("loss", oracle.LOSSES)
def test_ensemble_members_are_independent(backend, loss, convert):
    layers, rng = (40, 6, 5, 1 + (loss == "softmax")), np.random.default_rng(0)
    _, X, Y = oracle.make_random_case(layers, 90, loss)
    X *= rng.random(X.shape) < 0.05
    starts = [oracle.make_random_case(layers, 1, loss, seed)[0] for seed in range(3)]
    weights = rng.integers(3, size=(3, 90))
    objective = gpubp.Objective(
        layers, convert(X), Y, 2, "tanh", loss, backend, members=3, sample_weight=weights
    )
    expected = [
        oracle.cost_and_gradient(start, layers, X, Y, 2, "tanh", loss, w)
        for start, w in zip(starts, weights, strict=True)
    ]
    for _ in range(18):  # the later calls are replayed
        result = objective(np.concatenate(starts))
        assert_results_close(
            result, (sum(J for J, _ in expected), np.concatenate([g for _, g in expected]))
        )
    logits = objective.logits(np.concatenate(starts))
    for z, start in zip(logits, starts, strict=True):
        np.testing.assert_allclose(z, gpubp.trace(start, layers, X, Y, 0, "tanh", loss)["z4"])


@pytest.mark.parametrize("first_lam", [0, 3])
def test_set_penalty(backend, first_lam):
    """A penalty factor is equivalent to scaling its input by 1 / sqrt(factor)."""
    layers, factors = (3, 4, 2), np.array([0.25, 1, 16])
    params, X, Y = oracle.make_random_case(layers, 30, "logistic")
    objective = gpubp.Objective(layers, X, Y, first_lam, backend=backend)
    for _ in range(18):
        objective(params)
    objective.set_penalty(0.5)
    assert_results_close(objective(params), gpubp.cost_and_gradient(params, layers, X, Y, 0.5))
    objective.set_penalty(0.5, factors)
    Theta1, Theta2 = gpubp.roll(params, layers)
    replace_scaler = gpubp.unroll([Theta1 * np.r_[1, factors**0.5], Theta2])
    J, _ = gpubp.cost_and_gradient(replace_scaler, layers, X / factors**0.5, Y, 0.5)
    assert objective(params)[0] == pytest.approx(J, rel=1e-12)


def test_keyboard_interrupt_at_any_line_releases_the_lock(backend):
    params, X, Y = oracle.make_random_case((3, 2), 5, "logistic")
    objective = gpubp.Objective((3, 2), X, Y, backend=backend, record=False)
    filenames = ("locks.py", "threads.py", "device.py")

    def is_interrupted_at(step):
        steps = itertools.count()

        def trace(frame, event, argument):
            if not frame.f_code.co_filename.endswith(filenames):
                return None
            # Python delivers no signal on entering a `try` or on exiting a `with`.
            text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
            is_uninterruptible = text.startswith(("with ", "try:"))
            if event == "line" and not is_uninterruptible and next(steps) == step:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            objective(params)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    for step in itertools.takewhile(is_interrupted_at, itertools.count()):
        thread = threading.Thread(target=objective, args=[params], daemon=True)
        thread.start()
        thread.join(20)
        assert not thread.is_alive(), step
    assert step > 10


def test_backend_selection(monkeypatch):
    monkeypatch.delenv("GPUBP_BACKEND", raising=False)
    if (auto := gpubp.get_backend()).name == "cpu":
        with pytest.raises(RuntimeError) as error:
            gpubp.get_backend("cuda")
        assert auto.reason in str(error.value)
    monkeypatch.setenv("GPUBP_BACKEND", "cpu")
    assert gpubp.get_backend().name == "cpu" and "GPUBP_BACKEND" in gpubp.get_backend().reason
    monkeypatch.setenv("GPUBP_BACKEND", "tpu")
    assert gpubp.get_backend("cpu").name == "cpu"
    with pytest.raises(ValueError, match="unknown backend 'tpu' from GPUBP_BACKEND"):
        gpubp.get_backend()
