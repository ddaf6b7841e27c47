"""The CPU counterpart of a CUDA graph: a step recorded as NumPy calls on fixed buffers.

For a small network, interpreter and allocation overhead exceed the arithmetic, and the GIL
serializes that overhead across threads. A tape stores only the calls that compute. Views are free
on replay, because their buffers do not move.
"""

import threading
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from math import prod
from operator import setitem
from typing import Any
from weakref import ref

import numpy as np

from gpubp.backends.base import Recording
from gpubp.backends.cpu.threads import cores
from gpubp.utils.arrays import Array, DType, Function

_CACHE_LINE_BYTES = 64


def allocate_aligned(shape: tuple[int, ...], dtype: DType) -> Array:
    """Return an uninitialized array aligned to a cache line, so no SIMD load spans two lines."""
    buffer = np.empty(prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, -_get_address(buffer) % _CACHE_LINE_BYTES)


class _Tape:
    """One thread's recorded calls. Buffers of dead arrays are reused, for cache locality."""

    def __init__(self) -> None:
        self.calls: list[Function] = []
        self._free_buffers: dict[int, list[Array]] = defaultdict(list)
        self._used_buffers: dict[int, tuple[ref[Array], Array]] = {}  # keyed by id(weak reference)
        self._dead_references: list[ref[Array]] = []

    def trace_call(self, function: Function, *args: Any) -> Any:
        previous_tape, _thread_state.tape = _thread_state.tape, self
        try:
            return function(*args)
        finally:
            _thread_state.tape = previous_tape

    def append_call(self, function: Function, *args: Any, **kwargs: Any) -> None:
        self.calls.append(partial(function, *args, **kwargs))

    def empty(self, shape: tuple[int, ...], dtype: DType, strides: Any = None) -> Array:
        """Return an uninitialized array backed by one of the tape's buffers."""
        nbytes = prod(shape) * np.dtype(dtype).itemsize
        # Lets blocks of similar size share buffers.
        granularity = max(1 << nbytes.bit_length() >> 4, _CACHE_LINE_BYTES)
        size = (nbytes // granularity + 1) * granularity
        while self._dead_references:
            _, released = self._used_buffers.pop(id(self._dead_references.pop(0)))
            self._free_buffers[released.size].append(released)
        free_buffers = self._free_buffers[size]
        buffer = free_buffers.pop() if free_buffers else allocate_aligned((size,), np.uint8)
        array = TracedArray(shape, dtype, buffer.data, strides=strides)
        array.tape_buffer = buffer
        # A Python-level callback could swallow KeyboardInterrupt.
        reference = ref(array, self._dead_references.append)
        self._used_buffers[id(reference)] = reference, buffer
        return array

    def copy_to_buffer(self, result: Array) -> Array:
        """Return a copy of `result` in one of the tape's buffers."""
        buffered = self.empty(result.shape, result.dtype, result.strides)
        _unwrap_array(buffered)[...] = result
        return buffered

    def launch(self) -> None:
        for call in self.calls:
            call()


class _ThreadState(threading.local):
    tape: Any = None


_thread_state = _ThreadState()


class TracedArray(np.ndarray):
    """An array that records its operations on the tape, and rejects unreplayable ones."""

    tape_buffer: Array | None = None  # None for a view, which keeps its base alive

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Array:
        tape, out_arguments = _thread_state.tape, kwargs.pop("out", None)
        args = [_unwrap_array(value) for value in inputs]
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        if out_arguments:
            result = out_arguments[0]
            function(*args, **kwargs, out=_unwrap_array(result))
        else:
            result = tape.copy_to_buffer(np.asarray(function(*args, **kwargs)))
        out = _unwrap_array(result)
        if method != "__call__" or kwargs:
            tape.append_call(function, *args, **kwargs, out=out)
        elif ufunc is np.matmul:  # dot has less overhead, but copies a non-contiguous operand
            is_contiguous = out.flags.c_contiguous and all(x.flags.forc for x in args)
            use_dot = is_contiguous and out.ndim <= 2 and out.size < 4096
            tape.append_call(args[0].dot if use_dot else partial(ufunc, args[0]), args[1], out)
        else:  # convert Python scalars once, not at each replay
            dtype = np.result_type(*args)
            args = [np.asarray(x, dtype) if isinstance(x, int | float) else x for x in args]
            tape.append_call(ufunc, *args, out=out)
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Array:
        if function is not np.concatenate:
            raise TypeError(f"{function.__name__} cannot be recorded")
        pieces = [_unwrap_array(piece) for piece in args[0]]
        result = _thread_state.tape.copy_to_buffer(function(pieces, **kwargs))
        _thread_state.tape.append_call(function, pieces, **kwargs, out=_unwrap_array(result))
        return result

    def __getitem__(self, index: Any) -> Array:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, np.ndarray | list) for part in parts):
            raise TypeError("indexing by an array cannot be recorded")
        # A 0-d view, never a scalar.
        return super().__getitem__(parts if ... in parts else (*parts, ...))

    def __setitem__(self, index: Any, values: Any) -> None:
        _thread_state.tape.append_call(
            _unwrap_array(self[index]).__setitem__, ..., _unwrap_array(values)
        )
        _thread_state.tape.calls[-1]()

    def astype(self, dtype: Any, order: Any = "K", copy: bool = True) -> Array:  # type: ignore[override]
        plain = _unwrap_array(self)
        if (result := plain.astype(dtype, order, copy=copy)) is plain:
            return self
        result = _thread_state.tape.copy_to_buffer(result)
        result[...] = self
        return result

    def reshape(self, shape: Any) -> Array:  # type: ignore[override]
        try:
            return np.ndarray.reshape(self, shape, copy=False)
        except ValueError:
            return np.ndarray.reshape(self.astype(self.dtype, "C"), shape)

    def _reject_read(self, *args: Any) -> Any:
        raise TypeError("reading an array's value cannot be recorded")

    __bool__ = __float__ = __int__ = __index__ = item = tolist = copy = _reject_read  # type: ignore[assignment]


def _unwrap_array(value: Any) -> Any:
    """Return a plain ndarray on the same memory, with no reference to the TracedArray."""
    if not isinstance(value, TracedArray):
        return value
    owner: Any = value
    while isinstance(owner, TracedArray) and owner.tape_buffer is None:
        owner = owner.base
    if not isinstance(owner, TracedArray) or owner.tape_buffer is None:
        return value.view(np.ndarray)
    start = 0 if owner is value else _get_address(value) - _get_address(owner)
    return np.ndarray(value.shape, value.dtype, owner.tape_buffer, start, value.strides)


def _get_address(array: Array) -> int:
    return array.__array_interface__["data"][0]


def trace_array(block: Array) -> Array:
    """Return `block`, traced while recording so that derived values are recomputed on replay."""
    return (
        block.view(TracedArray)
        if _thread_state.tape and not isinstance(block, TracedArray)
        else block
    )


def take(x: Array, indices: Array, axis: int = 0) -> Array:
    """A recordable np.take. NumPy does not dispatch `__array_function__` on `indices`."""
    if x.flags.f_contiguous and not x.flags.c_contiguous:  # ndarray.take would copy all of x
        return take(x.T, indices, x.ndim - 1 - axis).T
    source, plain_indices = _unwrap_array(x), _unwrap_array(indices)
    if x.flags.c_contiguous:
        result = source.take(plain_indices, axis)
    else:
        result = source[(index := (slice(None),) * axis + (plain_indices,))]
    if not isinstance(indices, TracedArray) and not isinstance(x, TracedArray):
        return result
    out = _unwrap_array(result := _thread_state.tape.copy_to_buffer(result))
    if x.flags.c_contiguous:
        # Mode="raise" would buffer the output.
        _thread_state.tape.append_call(source.take, plain_indices, axis, out, "wrap")
    else:
        _thread_state.tape.append_call(lambda: np.copyto(out, source[index]))
    return result


def call_and_record(function: Function, *arguments: Any) -> None:
    """Call `function`, whose in-place writes tracing cannot detect, and record the call."""
    arguments = tuple(map(_unwrap_array, arguments))
    if _thread_state.tape:
        _thread_state.tape.append_call(function, *arguments)
    function(*arguments)


def put_row(matrix: Array, row_index: Array, row: Array) -> Array:
    """Set matrix[row_index] = row, where `row_index` is an array of length 1."""
    call_and_record(setitem, matrix, row_index, row)
    return matrix


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    return _thread_state.tape.empty(shape, dtype) if _thread_state.tape else np.empty(shape, dtype)


def run_parallel(tasks: Sequence[Function]) -> list[Any]:
    """Run `tasks` on threads. While recording, each gets a tape that replays on a thread too."""
    if not _thread_state.tape or len(tasks) == 1:
        return cores.run_tasks(tasks)
    tapes = [_Tape() for _ in tasks]
    _thread_state.tape.append_call(cores.run_tasks, [tape.launch for tape in tapes])
    return cores.run_tasks(
        [partial(tape.trace_call, task) for tape, task in zip(tapes, tasks, strict=True)]
    )


def record(step: Function, inputs: Sequence[Array]) -> Recording:
    """Run step(*inputs) once, and return a recording that replays it on the same memory."""
    tape = _Tape()
    outputs = tape.trace_call(step, *[array.view(TracedArray) for array in inputs])
    return Recording(tape.launch, [_unwrap_array(output) for output in outputs], tape.calls.clear)
