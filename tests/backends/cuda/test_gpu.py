"""Tests that need a GPU. A fallback gives a warning, and so fails any of them."""

import copy
import gc
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.optimize

import gpubp
from gpubp.backends.base import WorkloadSize
from gpubp.backends.cuda import FallBackWarning, NoGpuError
from gpubp.backends.host import to_numpy
from gpubp.backends.replay import Replay
from gpubp.cli import selfcheck
from tests.backends.cuda.cases import (
    METHODS,
    NETWORKS,
    assert_matches_reference,
    make_problem,
    run_optimizer,
)


def get_free_bytes(cupy):
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    return cupy.cuda.runtime.memGetInfo()[0]


def test_the_self_check_passes(gpu):
    found = list(selfcheck.run_checks(gpu))
    assert [finding for finding in found if not finding.passed] == []
    assert {"plain", "fused", "graph", "streamed"} <= {finding.name for finding in found}
    assert {"GPU", "driver", "cuBLAS"} <= set(selfcheck.get_versions(gpu))


@pytest.mark.parametrize("network", NETWORKS, ids=str)
def test_replayed_steps_match_the_cpu(gpu, network):
    for method in METHODS:
        result, expected = (
            run_optimizer(on, make_problem(*network), *method) for on in (gpu, "cpu")
        )
        np.testing.assert_allclose(to_numpy(result.params), expected.params, atol=1e-9)


def test_a_replay_survives_other_allocations_and_a_freed_pool(gpu, cupy, pool):
    arguments = make_problem(rows=3000)
    with gpubp.Objective(**arguments, backend=gpu) as objective:
        assert_matches_reference(objective, arguments)
        first = objective(gpu.asarray(gpubp.init_params(objective.layers)))[1]
        saved = first.get()
        other_arrays = [cupy.full(1 << size, 7.0) for size in range(20) for _ in range(4)]
        assert_matches_reference(objective, arguments, seed=1)
        assert all(bool((array == 7).all()) for array in other_arrays)
        del other_arrays
        pool.free_all_blocks()
        assert_matches_reference(objective, arguments, seed=2)
    np.testing.assert_array_equal(first.get(), saved)


def test_many_fits_leak_nothing(gpu, cupy, pool):
    def run_fits(count):
        for i in range(count):
            run_optimizer(gpu, make_problem(), *[("lbfgs", {}), *METHODS][i % 5])
        return get_free_bytes(cupy), pool.used_bytes()

    (free, used), (free_after, used_after) = run_fits(5), run_fits(40)
    assert used_after <= used and free - free_after < 16 << 20


def test_close_frees_the_graph_and_a_later_call_records_again(gpu, cupy):
    arguments = make_problem((6, 500, 3), rows=4000)  # 16 MB in each hidden matrix
    with gpubp.Objective(**arguments, backend=gpu) as objective:
        assert_matches_reference(objective, arguments)
        free_before = get_free_bytes(cupy)
        objective.close()
        assert get_free_bytes(cupy) - free_before > 16e6
        assert_matches_reference(objective, arguments)


def test_cupy_input_is_used_in_place(gpu, cupy):
    X = cupy.asarray(make_problem()["X"])
    assert gpu.asarray(X) is X
    wide = cupy.concatenate([X, X], axis=1)
    for layout in (X, cupy.asfortranarray(X), wide[:, :6], wide[:, ::2]):
        arguments = make_problem(X=layout)
        with gpubp.Objective(**arguments) as objective:
            layout *= 2
            assert_matches_reference(objective, arguments)


@pytest.mark.parametrize("backend_name", ["cuda", "cpu"])
def test_train_and_predict_take_cupy_input(cupy, backend_name):
    X = make_problem(rows=400)["X"]
    y, on_gpu = X[:, :3].argmax(axis=1), cupy.asarray(X)
    model = gpubp.train(on_gpu, cupy.asarray(y), 8, validation=0.2, backend=backend_name)
    predicted = model.predict(on_gpu)
    assert isinstance(predicted, cupy.ndarray) and np.mean(predicted.get() == y) > 0.85
    for rows, name in ((on_gpu, None), (on_gpu, "cpu"), (X, "cuda")):
        found = to_numpy(model.predict_proba(rows, name))
        np.testing.assert_allclose(found, model.predict_proba(X), atol=1e-5)


def test_host_arrays_of_any_kind(gpu):
    large = np.arange(3 << 20, dtype=">f8").reshape(-1, 3)
    for values in (large, large.T, large[:5, ::2], large[:5].astype(np.longdouble), 2.5, [1, 2]):
        np.testing.assert_array_equal(gpu.asarray(values).get(), values)
        assert gpu.asarray(values, np.float32).dtype == np.float32


def test_a_tensor_on_the_gpu_is_not_copied(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    tensor = torch.ones(3, device="cuda", requires_grad=True)
    assert gpu.asarray(tensor).data.ptr == tensor.data_ptr()


def test_float32_is_not_tf32_unless_asked(gpu):
    a = np.random.default_rng(0).standard_normal((512, 512), np.float32)
    exact = a.astype(float) @ a

    def compute_error(backend):
        with backend.open_session(WorkloadSize(1, 1, 1, 1)):
            product = backend.xp.matmul(backend.asarray(a), backend.asarray(a)).get()
        return np.linalg.norm(product - exact) / np.linalg.norm(exact)

    tf32 = gpubp.get_backend("cuda", precision="tf32")
    assert compute_error(gpu) < 5e-6 and compute_error(tf32) < 2e-3
    arguments = make_problem((64, 64, 8), rows=512)
    with gpubp.Objective(**arguments, backend=tf32, dtype="float32") as objective:
        assert_matches_reference(objective, arguments, tolerance=2e-2)


def test_activations_that_do_not_fit_go_in_blocks(gpu, pool):
    arguments = make_problem((6, 1000, 3), rows=10_000)  # 80 MB in each hidden matrix
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + (64 << 20))
    with gpubp.Objective(**arguments, backend=gpu) as objective:
        assert_matches_reference(objective, arguments)


def test_data_that_does_not_fit_is_streamed_in_its_stored_dtype(gpu, tmp_path):
    np.save(tmp_path / "X.npy", np.random.default_rng(0).integers(3, size=(1001, 6), dtype="u1"))
    X, small_gpu = np.load(tmp_path / "X.npy", mmap_mode="r"), copy.copy(gpu)
    small_gpu.fits_in_memory, small_gpu.plan_block_rows = (
        lambda nbytes: False,
        lambda work, width: 64,
    )
    blocks = small_gpu.map_rows(lambda block: block, [X], WorkloadSize(len(X), 1, 1, 0))
    assert len(blocks) == 16
    np.testing.assert_array_equal(np.concat([b.get() for b in blocks]), np.array(X), strict=True)
    arguments = make_problem(rows=len(X), X=X, dtype="float64")
    for method in METHODS:
        result, expected = (run_optimizer(on, arguments, *method, 1) for on in (small_gpu, "cpu"))
        np.testing.assert_allclose(to_numpy(result.params), expected.params, atol=1e-9)


def test_running_out_of_memory_names_the_sizes_and_the_remedy(gpu):
    message = r"cuda:0, which has \d.*allocating [\d,]+ bytes.*use smaller layers"
    with pytest.raises(MemoryError, match=message), gpu.open_session(WorkloadSize(1, 1, 1, 1)):
        gpu.xp.empty(1 << 42, dtype=np.uint8)
    with pytest.raises(MemoryError, match=r"on cuda:0.*needs.*available; use smaller layers"):
        gpubp.Objective(**make_problem((6, 10**6, 10**6, 3)), backend=gpu)


def test_a_step_that_cannot_be_captured_falls_back_with_one_warning(gpu, monkeypatch):
    monkeypatch.setattr(gpu.gpu, "has_warned", False)
    with pytest.warns(FallBackWarning) as caught, gpu.open_session(WorkloadSize(1, 1, 1, 1)):
        for _ in range(2):
            replay = Replay(gpu, lambda x: (x * float(x[0]),), record=True)
            for _ in range(6):
                assert replay(gpu.asarray([2.0, 3.0]))[0].tolist() == [4, 6]
    assert len(caught) == 1
    with gpubp.Objective(**make_problem(), backend=gpu) as objective:
        assert_matches_reference(objective, make_problem())


def test_an_invalidated_capture_is_retried(gpu, cupy):
    """A thread that ends destroys its cuBLAS handle, and that waits for the whole device."""
    captures = []

    def step(x):
        if cupy.cuda.get_current_stream().is_capturing():
            captures.append(True)
            if len(captures) == 1:
                cupy.cuda.runtime.deviceSynchronize()
        return (x * 2,)

    with gpu.open_session(WorkloadSize(1, 1, 1, 1)):
        replay = Replay(gpu, step, record=True)
        for k in range(6):
            assert replay(gpu.asarray([1.0, k]))[0].tolist() == [2, 2 * k]
    assert len(captures) == 2 and replay._recordings


@pytest.mark.parametrize(("method", "settings"), [("lbfgs", {}), *METHODS[:2]])
def test_a_recording_that_lacks_memory_falls_back(gpu, cupy, monkeypatch, method, settings):
    expected = run_optimizer(gpu, make_problem(), method, settings, 6)
    pool_of_graphs = cupy.cuda.MemoryPool

    def make_full_pool():
        pool = pool_of_graphs()
        pool.set_limit(size=1)
        return pool

    monkeypatch.setattr(cupy.cuda, "MemoryPool", make_full_pool)
    assert run_optimizer(gpu, make_problem(), method, settings, 6).history == expected.history


@pytest.mark.parametrize(
    ("method", "settings", "vector_count"),
    [
        ("lbfgs", {"history": 20, "precondition": False}, vector_count)
        for vector_count in (66, 74, 90)
    ]
    + [("adam", {}, 14)],
)
def test_a_run_that_fits_without_recordings_fits(
    gpu, cupy, monkeypatch, method, settings, vector_count
):
    """The memory limit is counted in parameter vectors, over every pool."""
    arguments = make_problem((400, 400, 2), rows=8, dtype="float32")
    start = gpu.asarray(gpubp.init_params(arguments["layers"]), "f")
    with gpubp.Objective(**arguments, backend=gpu, record=False) as objective:
        expected = gpubp.minimize(objective, start, method, 4, **settings).history
    pools, new_pool = [cupy.get_default_memory_pool()], cupy.cuda.MemoryPool
    gc.collect()
    limit = pools[0].used_bytes() + vector_count * start.nbytes

    class Limited(cupy.cuda.MemoryHook):
        def malloc_preprocess(self, mem_size, **details):
            used = pools[0].used_bytes() + sum(pool.total_bytes() for pool in pools[1:])
            if used + mem_size > limit:
                raise cupy.cuda.memory.OutOfMemoryError(mem_size, used, limit)

    monkeypatch.setattr(cupy.cuda, "MemoryPool", lambda: pools.append(new_pool()) or pools[-1])
    with Limited(), gpubp.Objective(**arguments, backend=gpu) as objective:
        assert gpubp.minimize(objective, start, method, 4, **settings).history == expected


def test_an_objective_holds_few_graphs_however_it_is_used(gpu, cupy):
    def run_optimizers(objective, rounds):
        for i in rounds:
            settings = {"learning_rate": 0.01 / i, "seed": i, "batch_size": 8 + i}
            gpubp.minimize(objective, gpubp.init_params(objective.layers), "adam", 2, **settings)
        for i in rounds:
            gpubp.minimize(objective, gpubp.init_params(objective.layers), max_iter=3, history=i)
        return get_free_bytes(cupy)

    with gpubp.Objective(**make_problem(), backend=gpu) as objective:
        assert (
            run_optimizers(objective, range(1, 6)) - run_optimizers(objective, range(6, 20))
            < 1 << 20
        )
        assert sum(len(loop._recordings) for loop in objective._loops.values()) <= 6


def test_a_wrong_kernel_is_not_used(gpu, monkeypatch):
    monkeypatch.setattr(gpu.gpu, "has_warned", False)
    fused = gpu.fuse(lambda xp, z: z + (0.1 if hasattr(z, "shape") else 0.2))  # a symbol has none
    with pytest.warns(FallBackWarning, match="differs"):
        assert fused(gpu.xp, gpu.asarray([1.0])).tolist() == [1.1]


@pytest.mark.parametrize("classes", [2, 32, 33, 70])
def test_short_and_long_rows_are_reduced(gpu, classes):
    arguments = make_problem((6, 5, classes), "relu", "softmax", rows=9)
    with gpubp.Objective(**arguments, backend=gpu) as objective:
        assert_matches_reference(objective, arguments)


def test_numpy_parameters_give_numpy_results(gpu, cupy):
    arguments, seen = make_problem(), []
    with gpubp.Objective(**arguments, backend=gpu) as objective:
        start = gpubp.init_params(objective.layers)
        result = gpubp.minimize(objective, start, max_iter=3, callback=seen.append)
        again = gpubp.minimize(objective, result, max_iter=60)
        arrays = *objective(start), result.params, again.params, seen[0].params
        assert {type(array) for array in arrays} == {np.float64, np.ndarray}
        assert b"cupy" not in pickle.dumps(again)
        assert gpubp.minimize(lambda p: objective(p), again, max_iter=1).cost <= again.cost
        scipy_result = scipy.optimize.minimize(objective, again.params, jac=True, method="L-BFGS-B")
        assert scipy_result.fun == pytest.approx(again.cost, rel=1e-3)
        on_gpu = cupy.asarray(start)
        arrays = *objective(on_gpu), gpubp.minimize(objective, on_gpu, max_iter=2).params
        assert {type(array) for array in arrays} == {cupy.ndarray}
        with pytest.raises(ValueError, match="overflow"):
            objective(start * 1e200)


def test_another_librarys_gpu_array_is_used_in_place(gpu, cupy):
    X = cupy.asarray(make_problem()["X"])

    class Foreign:
        ndim, __dlpack__, __dlpack_device__ = 2, X.__dlpack__, X.__dlpack_device__

    with gpubp.Objective(**make_problem(X=Foreign())) as objective:
        X *= 2
        assert_matches_reference(objective, make_problem(X=X))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_the_cpu_or_a_clear_error(gpu):
    objective = gpubp.Objective(**make_problem(), backend=gpu)

    def run_child():
        assert gpubp.get_backend().name == "cpu" and "forked" in gpubp.get_backend().reason
        assert run_optimizer("auto", make_problem(), "lbfgs", {}).iterations == 3
        for use in (lambda: gpubp.get_backend("cuda"), lambda: objective(np.zeros(objective.size))):
            with pytest.raises(NoGpuError, match="spawn"):
                use()

    process = multiprocessing.get_context("fork").Process(target=run_child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_threads_on_their_own_streams_share_an_objective(gpu, cupy):
    arguments = make_problem(rows=5000)

    def run_on_stream(seed):
        with cupy.cuda.Stream(non_blocking=True):
            assert_matches_reference(shared, arguments, seed)
            return run_optimizer(gpu, make_problem(), *METHODS[1]).cost

    with gpubp.Objective(**arguments, backend=gpu) as shared, ThreadPoolExecutor(4) as threads:
        costs = list(threads.map(run_on_stream, range(16)))
    assert costs == pytest.approx(
        [run_optimizer("cpu", make_problem(), *METHODS[1]).cost] * 16, rel=1e-9
    )
