import pytest

from gpubp.backends.cuda import count_devices
from tests.conftest import require_gpu


@pytest.fixture
def gpu(request):
    return require_gpu(request.config)


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


@pytest.fixture
def two_gpus(gpu):
    if count_devices() < 2:
        pytest.skip("there is one GPU")


@pytest.fixture
def pool(cupy):
    pool = cupy.get_default_memory_pool()
    yield pool
    pool.set_limit(size=0)
