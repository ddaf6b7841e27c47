"""CUDA device selection that creates no context on other devices. CuPy is imported lazily."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from array_api_compat import is_cupy_array


def has_context(index: int) -> bool:
    """Return whether this process has a CUDA context on the current device, `index`."""
    import cupy

    if cupy.cuda.driver.ctxGetCurrent():
        return True
    try:
        from cuda.bindings import driver
    except ImportError:  # installed with nvmath-python
        return True
    # This thread has no current context, but another thread may have created one.
    status, _, active = driver.cuDevicePrimaryCtxGetState(index)
    return not status and bool(active)


@contextmanager
def select_device(index: int) -> Iterator[None]:
    """Make device `index` current, and restore the previous device if it has a context.

    Selecting a device creates a context, which takes about 500 MB and fails if memory is full.
    """
    from cupy.cuda import runtime

    previous_index = runtime.getDevice()
    should_restore = previous_index != index and has_context(previous_index)
    try:
        if previous_index != index:
            runtime.setDevice(index)
        yield
    finally:
        if should_restore:
            runtime.setDevice(previous_index)


def use_device_of(array: Any) -> AbstractContextManager[Any]:
    """Return a context that selects the device of `array`; CuPy computes on the current one."""
    return select_device(array.device.id) if is_cupy_array(array) else nullcontext()
