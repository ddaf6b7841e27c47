"""Opening a GPU with the optimized implementation, or else with the reference implementation."""

from gpubp.backends.base import Backend, FallBackWarning
from gpubp.backends.cuda import NoGpuError, count_devices, get_first_line


def open_device(index: int, precision: str, reason: str) -> Backend:
    """Return the backend for one GPU, after a product has run on it."""
    count = count_devices()
    if index >= count:
        raise NoGpuError(f"there is no cuda:{index}; the last visible GPU is cuda:{count - 1}")
    try:
        return _open_backend(index, precision, reason)
    except FallBackWarning:  # where warnings are errors
        raise
    except MemoryError as error:
        raise NoGpuError(f"cuda:{index} has no free memory; stop other processes on it") from error
    except Exception as error:  # each of CUDA's libraries has error types of its own
        raise NoGpuError(
            f"cuda:{index} cannot compute ({get_first_line(error)}); install gpubp's extra cuda12 "
            "or cuda13, whichever matches the driver and the GPU"
        ) from error


def _open_backend(index: int, precision: str, reason: str) -> Backend:
    from gpubp.backends.cuda.device import get_gpu
    from gpubp.backends.cuda.reference import ReferenceCuda

    reference = ReferenceCuda(get_gpu(index), precision, reason)
    try:
        from gpubp.backends.cuda.optimized import OptimizedCuda

        optimized = OptimizedCuda(reference)
        optimized.run_smoke_test()
    except Exception as error:
        reference.run_smoke_test()
        reference.report_fallback(f"{type(error).__name__}: {get_first_line(error)}")
        return reference
    return optimized
