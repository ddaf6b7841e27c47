"""Asking for a GPU that cannot be used gives the cause and the remedy."""

import subprocess
import sys

import pytest

import gpubp
from gpubp.backends import select_backend
from gpubp.backends.cuda import NoGpuError
from gpubp.backends.cuda.opening import open_device

WITH_COUNT = """
class cuda:
    class runtime:
        class CUDARuntimeError(RuntimeError):
            status = {status}

        @classmethod
        def getDeviceCount(cls):
            if cls.CUDARuntimeError.status:
                raise cls.CUDARuntimeError("cudaErrorUnknown")
            return 1
"""


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise PermissionError('/.cupy')", "set CUPY_CACHE_DIR"),
        (
            "raise ImportError('\\n=====\\nFailed to import\\nmore')",
            r"\(Failed to import\); install",
        ),
        (WITH_COUNT.format(status=35), "driver is missing.*--gpus all"),
        (WITH_COUNT.format(status=100), "CUDA_VISIBLE_DEVICES"),
        (WITH_COUNT.format(status=999), "cudaErrorUnknown.*nvidia-smi"),
        (WITH_COUNT.format(status=0), "no cuda:3; the last visible GPU is cuda:0"),
    ],
    ids=["cache", "import", "driver", "device", "other", "index"],
)
def test_a_cupy_that_cannot_start(source, message, tmp_path, monkeypatch):
    (tmp_path / "cupy.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "cupy", None)  # so that the original is restored
    del sys.modules["cupy"]
    with pytest.raises(NoGpuError, match=message):
        open_device(3, "float32", "")


def test_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(NoGpuError, match=r"not installed.*cuda12 or cuda13"):
        open_device(0, "float32", "")


def test_the_package_loads_without_cupy():
    code = (
        "import sys; sys.modules['cupy'] = sys.modules['nvmath'] = None; import gpubp.cli.selfcheck"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_small_job_does_not_import_cupy(monkeypatch):
    monkeypatch.delenv("GPUBP_BACKEND", raising=False)
    small = select_backend(None, "auto", job_flops=1e9)
    assert small.name == "cpu" and "before a GPU had started" in small.reason
    assert select_backend(None, "auto", job_flops=1e13) is gpubp.get_backend()
    code = "import sys, gpubp; gpubp.train([[0], [1], [2]], [0, 1, 1]); print(*sys.modules)"
    assert "cupy" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
