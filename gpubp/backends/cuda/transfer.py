"""Copying arrays to the current GPU: whole, or in blocks that overlap with computation."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np
from array_api_compat import is_torch_array

from gpubp.backends.base import split_range
from gpubp.backends.cuda.estimates import STAGED_BYTES
from gpubp.backends.host import get_gpu_index, to_numpy
from gpubp.utils.arrays import Array
from gpubp.utils.devices import select_device


def _get_device_dtype(dtype: Any) -> Any:
    """Return the nearest dtype of a GPU: files may hold big-endian numbers or long doubles."""
    return np.dtype(float) if dtype.char == "g" else dtype.newbyteorder("=")


def _copy_from_host(values: Array, dtype: Any) -> Array:
    dtype = _get_device_dtype(values.dtype) if dtype is None else dtype
    if values.nbytes <= STAGED_BYTES:
        return cupy.asarray(np.asarray(values, dtype, order="C"))
    # cupy.asarray would copy all of it into pinned memory, and then keep that memory.
    array, rows = cupy.empty(values.shape, dtype), len(values)
    for block in split_range(0, rows, max(rows * STAGED_BYTES // values.nbytes, 1)):
        array[block].set(np.ascontiguousarray(values[block], dtype))
    return array


def _copy_from_other_gpu(values: Array) -> Array:
    """Synchronize before and after the copy, since the streams of two devices are not ordered."""
    with select_device(values.device.id):
        values = values.astype(values.dtype, order="C", copy=False)
        cupy.cuda.get_current_stream().synchronize()
    array = cupy.empty(values.shape, values.dtype)
    cupy.copyto(array, values)
    cupy.cuda.get_current_stream().synchronize()
    return array


def as_cupy(values: Any) -> Array | None:
    """Return a CuPy view of any library's GPU array, or None for an array on the host."""
    if isinstance(values, cupy.ndarray):
        return values
    index = get_gpu_index(values)
    if index is not None:
        with select_device(index):
            return cupy.from_dlpack(values.detach() if is_torch_array(values) else values)
    return cupy.asarray(values) if hasattr(values, "__cuda_array_interface__") else None


def to_gpu(values: Any, dtype: Any = None) -> Array:
    """Convert any library's array to one on the current GPU, with no copy if it is there."""
    array = as_cupy(values)
    if array is None:
        return _copy_from_host(to_numpy(values), dtype)
    if array.device.id != cupy.cuda.runtime.getDevice():
        array = _copy_from_other_gpu(array)
    return array if dtype is None else array.astype(dtype, copy=False)


def _copy_to_pinned(values: Array) -> Array:
    """`cupyx.empty_pinned` is equivalent, but importing cupyx loads SciPy."""
    dtype = _get_device_dtype(values.dtype)
    memory = cupy.cuda.alloc_pinned_memory(values.size * dtype.itemsize)
    pinned = np.ndarray(values.shape, dtype, memory)
    pinned[...] = values
    return pinned


def stream_blocks(copy_stream: Any, blocks: Iterable[Sequence[Any]]) -> Iterator[list[Array]]:
    """Yield each block on the GPU, while `copy_stream` prefetches the next.

    The caller closes the generator, since pinned memory must outlive the copies from it.
    """
    compute_stream = cupy.cuda.get_current_stream()
    in_flight: deque[tuple[Any, list[Array]]] = deque()  # each copy's event and pinned buffers

    def start_transfer(parts: Sequence[Any]) -> tuple[Any, list[Array]]:
        if len(in_flight) == 2:
            in_flight[0][0].synchronize()
            in_flight.popleft()
        arrays, copies = [], []
        for part in parts:
            if isinstance(part, np.ndarray):
                pinned = _copy_to_pinned(part)
                arrays.append(cupy.empty(pinned.shape, pinned.dtype))
                copies.append((arrays[-1], pinned))
            else:
                arrays.append(to_gpu(part))
        # The pool may have returned memory that queued kernels still use.
        copy_stream.wait_event(compute_stream.record())
        copied = cupy.cuda.Event(disable_timing=True)
        in_flight.append((copied, [pinned for _, pinned in copies]))
        for array, pinned in copies:
            array.set(pinned, stream=copy_stream)
        copied.record(copy_stream)
        return copied, arrays

    try:
        transfers = map(start_transfer, blocks)
        prefetched = next(transfers, None)
        while prefetched:
            (copied, arrays), prefetched = prefetched, next(transfers, None)
            compute_stream.wait_event(copied)
            yield arrays
    finally:
        copy_stream.synchronize()
