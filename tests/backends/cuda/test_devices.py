"""Results are correct on any device and stream, and no other GPU gets a context."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpubp
from gpubp.backends.base import WorkloadSize
from gpubp.backends.host import to_numpy
from tests.backends.cuda.cases import assert_matches_reference, make_problem

pytestmark = pytest.mark.usefixtures("two_gpus")


def test_arrays_on_another_gpu(cupy):
    with cupy.cuda.Device(1):
        arguments = make_problem(
            X=cupy.asarray(make_problem()["X"]), Y=cupy.asarray(make_problem()["Y"])
        )
        start = cupy.asarray(gpubp.init_params(arguments["layers"]))
    for name, index in (("auto", 1), ("cuda:0", 0)):
        with gpubp.Objective(**arguments, backend=name) as objective:
            assert_matches_reference(objective, arguments)
            assert gpubp.minimize(objective, start, max_iter=4).params.device.id == index
    assert cupy.cuda.runtime.getDevice() == 0


def test_a_plain_function_is_minimised_on_its_own_gpu(cupy):
    with cupy.cuda.Device(1):
        start = cupy.zeros(3)
    result = gpubp.minimize(lambda x: (((x - 1) ** 2).sum(), 2 * (x - 1)), start)
    assert result.params.device.id == 1
    np.testing.assert_allclose(to_numpy(result.params), 1)


def test_an_array_is_read_after_the_work_on_its_own_device(cupy):
    with cupy.cuda.Stream(non_blocking=True):  # of device 0
        with cupy.cuda.Device(1):
            values = cupy.zeros(4) + 3
        assert to_numpy(values).tolist() == [3] * 4


def test_a_copy_between_gpus_is_complete_before_its_source_changes(gpu, cupy):
    with cupy.cuda.Device(1):
        values = cupy.zeros(4) + 3
    with cupy.cuda.Stream(non_blocking=True):
        copy = gpu.asarray(values)
        with cupy.cuda.Device(1):
            values += 1
            cupy.cuda.get_current_stream().synchronize()
        assert copy.tolist() == [3] * 4


def test_a_gpu_that_is_not_in_use_is_never_selected(cupy, monkeypatch):
    """Selecting one would make a context on it."""
    from gpubp.backends.cuda import device
    from gpubp.utils import devices

    selected, select = [], cupy.cuda.runtime.setDevice
    monkeypatch.setattr(devices, "has_context", lambda index: False)
    monkeypatch.setattr(cupy.cuda.runtime, "setDevice", lambda i: selected.append(i) or select(i))
    try:
        with (
            device.Gpu(1).acquire(),
            gpubp.Objective(**make_problem(), backend="cuda:1") as objective,
        ):
            assert_matches_reference(objective, make_problem())
        with gpubp.get_backend("cuda:1").open_session(WorkloadSize(1, 1, 1, 1)):
            pass
        assert set(selected) == {1} == {cupy.cuda.runtime.getDevice()}
    finally:
        select(0)


@pytest.mark.parametrize("active", [0, 1])
def test_a_new_thread_asks_the_driver_whether_a_gpu_is_in_use(cupy, monkeypatch, active):
    """The driver's answers are mocked, since the emulated device has no contexts."""
    from cuda.bindings import driver

    with cupy.cuda.Device(1):
        values = cupy.zeros(2)
    answer = driver.CUresult.CUDA_SUCCESS, 0, active
    monkeypatch.setattr(cupy.cuda.driver, "ctxGetCurrent", lambda: 0)
    monkeypatch.setattr(driver, "cuDevicePrimaryCtxGetState", lambda index: answer)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(to_numpy, values).result()
        assert thread.submit(cupy.cuda.runtime.getDevice).result() == (0 if active else 1)
