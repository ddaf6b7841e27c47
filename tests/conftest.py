import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from hypothesis import settings

import gpubp
from gpubp.backends.cuda import NoGpuError, estimates

settings.register_profile(
    "deterministic", derandomize=True, database=None, deadline=None, max_examples=40
)
settings.load_profile("deterministic")
os.environ.setdefault("JAX_ENABLE_X64", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail, not skip, when there is no GPU")


def require_gpu(config):
    try:
        return gpubp.get_backend("cuda")
    except NoGpuError as error:
        (pytest.fail if config.getoption("--gpu") else pytest.skip)(str(error))


@dataclass
class ArrayLibrary:
    name: str
    xp: Any
    device: Any = None

    def array(self, values):
        return self.xp.asarray(np.array(values), device=self.device)


@pytest.fixture(params=["numpy", "strict", "cupy", "torch", "jax"])
def lib(request):
    """Each installed Array API library."""
    name = request.param
    if name == "strict":
        xp = pytest.importorskip("array_api_strict")
        return ArrayLibrary(name, xp, xp.Device("device1"))
    if name == "cupy":
        require_gpu(request.config)
        return ArrayLibrary(name, pytest.importorskip("array_api_compat.cupy"))
    return ArrayLibrary(name, pytest.importorskip("jax.numpy" if name == "jax" else name))


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    """Each available backend."""
    return gpubp.get_backend("cpu") if request.param == "cpu" else require_gpu(request.config)


@pytest.fixture
def log_messages():
    """The messages logged to the gpubp logger during the test."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("gpubp").addHandler(handler)
    yield messages
    logging.getLogger("gpubp").removeHandler(handler)


@pytest.fixture(scope="session")
def digits():
    X, y = gpubp.load_digits()
    X.flags.writeable = y.flags.writeable = False
    return X, y


@pytest.fixture(scope="session")
def course_weights():
    """The path of the course's ex4weights.mat, which may not be redistributed."""
    path = Path(__file__).parents[2] / "shared" / "reference" / "ex4weights.mat"
    if not path.exists():
        pytest.skip("the course's ex4weights.mat is not available")
    return path


@pytest.fixture(autouse=True)
def prefer_cublas_on_emulator(request, monkeypatch):
    """An emulator runs a tile kernel's threads in turn, so only the backend's tests use them."""
    if "SOFTGPU" in os.environ and request.path.parent.name != "cuda":
        monkeypatch.setattr(estimates, "TILE_FLOPS_PER_SECOND", 1.0)
