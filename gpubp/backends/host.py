"""Locating an array of any library, and copying it to the host."""

from typing import Any

import numpy as np
from array_api_compat import is_cupy_array, is_torch_array

from gpubp.utils.arrays import Array
from gpubp.utils.devices import use_device_of

_DLPACK_GPU_KINDS = (2, 13)  # kDLCUDA and kDLCUDAManaged


def get_gpu_index(values: Any) -> int | None:
    """Return the index of the GPU that holds an array of any library, or None."""
    if type(values) is np.ndarray:
        return None
    if is_cupy_array(values):
        return int(values.device.id)
    if not hasattr(values, "__dlpack_device__") or not hasattr(values, "ndim"):
        return None
    kind, index = values.__dlpack_device__()
    return int(index) if kind in _DLPACK_GPU_KINDS else None


def is_on_gpu(values: Any) -> bool:
    return get_gpu_index(values) is not None


def to_numpy(values: Any) -> Array:
    """Convert to a NumPy array, with no copy if `values` is in host memory."""
    if is_cupy_array(values):
        with use_device_of(values):  # so that the copy follows the work on that device's stream
            return values.get()
    if is_torch_array(values):
        return values.detach().cpu().numpy()
    if isinstance(values, np.ndarray) or not hasattr(values, "__dlpack__"):
        return np.asarray(values)
    try:
        return np.asarray(values)
    except RuntimeError, TypeError:  # the library does not copy from its device implicitly
        return np.asarray(values.to_device(values.__array_namespace__().asarray(0).device))
