"""The CUDA backend. CuPy is loaded only when a GPU is requested."""

import os
import warnings
from importlib.util import find_spec

from gpubp.backends.base import FallBackWarning

__all__ = ["FallBackWarning", "NoGpuError", "device_count"]

_FORK_MESSAGE = (
    "CUDA cannot be used in a process that was forked after its parent had used it; start "
    "processes with multiprocessing's spawn method, or use the cpu backend in them"
)
_CAUSES = {  # by CUDA's status number
    3: f"the NVIDIA driver cannot start, perhaps because {_FORK_MESSAGE}",
    35: (
        "the NVIDIA driver is missing or older than CuPy's CUDA; install or update it, or start "
        "the container with --gpus all"
    ),
    100: "the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES",
}


class NoGpuError(RuntimeError):
    """No usable GPU. The message has the cause and, after a semicolon, the remedy."""

    @property
    def cause(self) -> str:
        return str(self).rpartition("; ")[0]


def get_first_line(error: Exception) -> str:
    lines = (line.strip() for line in str(error).splitlines())
    return next((line for line in lines if line.strip("=")), type(error).__name__)


_cuda_process_ids: list[int] = []  # of the process that initialized CUDA, if any


def check_not_forked() -> None:
    if _cuda_process_ids and _cuda_process_ids[0] != os.getpid():
        raise NoGpuError(_FORK_MESSAGE)


def count_devices() -> int:
    """Return the number of visible GPUs, or raise NoGpuError if there is none."""
    check_not_forked()
    if find_spec("cupy") is None:
        raise NoGpuError(
            "CuPy is not installed; install gpubp's extra cuda12 or cuda13 to use a GPU"
        )
    try:
        # CuPy imports names that NumPy has deprecated.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            import cupy
    except OSError as error:
        raise NoGpuError(
            f"CuPy cannot start ({error}); set CUPY_CACHE_DIR to a writable directory"
        ) from error
    except ImportError as error:
        raise NoGpuError(
            f"CuPy cannot be loaded ({get_first_line(error)}); install exactly one of gpubp's "
            "extras cuda12 and cuda13"
        ) from error
    try:
        count = int(cupy.cuda.runtime.getDeviceCount())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        cause = _CAUSES.get(error.status, f"CUDA cannot start ({error}); check nvidia-smi")
        raise NoGpuError(cause) from error
    if not count:
        raise NoGpuError(_CAUSES[100])
    _cuda_process_ids[:] = [os.getpid()]
    return count
