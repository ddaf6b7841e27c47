"""Replaying a step from a recording: a CUDA graph, or a list of NumPy calls.

A step takes arrays and returns a tuple of arrays. It reads no array's value into Python, and any
Python number that it uses is a constant of the recording.
"""

from collections.abc import Hashable, Sequence
from math import prod

import numpy as np

from gpubp.backends.base import Backend, Recording
from gpubp.backends.host import to_numpy
from gpubp.backends.verification import verify_against_reference
from gpubp.utils.arrays import Array, Function, repeat_step

MAX_CAPTURE_ATTEMPTS = 3  # another thread can invalidate the capture of a valid step
_MAX_RECORDINGS = 4  # of one step: for example two batch sizes at two thread counts
_ALIGNMENT = 256  # bytes, as in an allocation by CUDA


class _PackedBuffer:
    """Several arrays in one buffer, so that one call copies them all."""

    def __init__(self, backend: Backend, templates: Sequence[Array]) -> None:
        self._backend = backend
        self._fields, size = [], 0
        for template in templates:
            self._fields.append((size, template.shape, template.dtype))
            size += -(-template.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._buffer = backend.xp.zeros(size, dtype=np.uint8)
        self.arrays = self._make_views(self._buffer)

    def _make_views(self, buffer: Array) -> list[Array]:
        return [
            buffer[offset : offset + prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
            for offset, shape, dtype in self._fields
        ]

    def copy_arrays(self) -> list[Array]:
        return self._make_views(self._backend.copy(self._buffer))


class _RecordedStep:
    """A step that changes none of its arguments, recorded on private arrays."""

    def __init__(self, backend: Backend, step: Function, arrays: Sequence[Array]) -> None:
        self._backend = backend
        self.inputs = [_make_perturbed_copy(backend, array) for array in arrays]
        self.recording: Recording = backend.record(step, self.inputs)

    def run_recording(self, arrays: Sequence[Array], times: int) -> Sequence[Array]:
        for recorded_input, array in zip(self.inputs, arrays, strict=True):
            self._backend.copy_into(recorded_input, array)
        self.recording.launch()
        return list(map(self._backend.copy, self.recording.outputs))  # a launch overwrites them


class _RecordedLoop:
    """A step whose results are stored in its leading arguments, so that launches can repeat."""

    def __init__(
        self,
        backend: Backend,
        step: Function,
        arrays: Sequence[Array],
        ring_count: int,
        result_count: int,
    ) -> None:
        self._backend, self._step = backend, step
        self._ring_count, self._result_count = ring_count, result_count
        self._packed = _PackedBuffer(backend, arrays[ring_count:result_count])
        for recorded_input, array in zip(self._packed.arrays, arrays[ring_count:], strict=False):
            recorded_input[...] = _make_perturbed_copy(backend, array)
        constants = [_make_perturbed_copy(backend, array) for array in arrays[result_count:]]
        self.inputs = [*arrays[:ring_count], *self._packed.arrays, *constants]
        # For each input, an array that is known to have the same values, and so needs no copy.
        self._equal_arrays: list[Array | None] = [None] * len(arrays)
        self._in_place: set[int] = set()  # the inputs that the step updates in place
        self.recording: Recording = backend.record(self._run_and_store, self.inputs)

    def _run_and_store(self, *inputs: Array) -> Sequence[Array]:
        outputs = self._step(*inputs)
        self._in_place = {i for i, output in enumerate(outputs) if output is inputs[i]}
        changed = [i for i in range(len(outputs)) if i not in self._in_place]
        self._backend.copy_arrays([inputs[i] for i in changed], [outputs[i] for i in changed])
        return ()

    def run_recording(self, arrays: Sequence[Array], times: int) -> Sequence[Array]:
        # Reset first, since none is known after a KeyboardInterrupt.
        equal_arrays, self._equal_arrays = self._equal_arrays, [None] * len(arrays)
        for recorded_input, equal, array in zip(self.inputs, equal_arrays, arrays, strict=True):
            if array is not recorded_input and array is not equal:
                self._backend.copy_into(recorded_input, array)
        for _ in range(times):
            self.recording.launch()
        results = [*self.inputs[: self._ring_count], *self._packed.copy_arrays()]
        current = (*results, *arrays[self._result_count :])
        self._equal_arrays = [None if i in self._in_place else x for i, x in enumerate(current)]
        return results


def _make_perturbed_copy(backend: Backend, array: Array) -> Array:
    """With other values, a value that became a constant of the recording fails verification."""
    if array.dtype.kind != "f":
        return backend.copy(array)
    return backend.asarray(0.75 * to_numpy(array) + 0.02)  # nonnegative values stay so


class Replay:
    """A step, with a recording for each set of shapes with which it is called often.

    With a `ring_count` it is a loop: it returns the next values of its leading arguments, and may
    update those in place, so the caller passes arrays that it no longer needs. The first
    `ring_count` are ring buffers: the step writes only an unused row, and they are never copied.
    """

    def __init__(
        self,
        backend: Backend,
        step: Function,
        record: bool,
        ring_count: int | None = None,
        records_immediately: bool = False,
    ) -> None:
        self._backend, self._step, self._ring_count = backend, step, ring_count
        self._remaining_attempts = MAX_CAPTURE_ATTEMPTS if record else 0
        self._warm_up_runs = 0 if records_immediately else backend.runs_before_recording
        self._run_counts: dict[Hashable, int] = {}
        self._recordings: dict[Hashable, _RecordedStep | _RecordedLoop] = {}

    def __call__(self, *arrays: Array, times: int = 1) -> Sequence[Array]:
        key = (self._backend.get_recording_key(), *[array.shape for array in arrays])
        recorded = self._recordings.get(key)
        if recorded:
            return recorded.run_recording(arrays, times)
        self._run_counts[key] = self._run_counts.get(key, 0) + times
        if not self._remaining_attempts or self._run_counts[key] <= self._warm_up_runs:
            return repeat_step(self._step, arrays, times)
        # Two runs verify that the results are stored in the inputs.
        results = self._record_step(key, arrays, min(times, 2))
        return self(*results, *arrays[len(results) :], times=times - 2) if times > 2 else results

    def writes_to(self, array: Array) -> bool:
        """Whether this array object is an input of a recording."""
        return any(array is x for recorded in self._recordings.values() for x in recorded.inputs)

    def close(self) -> None:
        """Free the recordings."""
        while self._recordings:
            self._recordings.popitem()[1].recording.close()

    def stop_recording(self) -> None:
        self._remaining_attempts = 0
        self.close()

    def _run_reference(self, arrays: Sequence[Array], times: int) -> Sequence[Array]:
        if (count := self._ring_count) is not None:
            arrays = [*arrays[:count], *map(self._backend.copy, arrays[count:])]
        return repeat_step(self._step, arrays, times)

    def _record_step(self, key: Hashable, arrays: Sequence[Array], times: int) -> Sequence[Array]:
        """Return the step's results. Its recording is kept only if it gives the same."""
        backend, ring_count = self._backend, self._ring_count or 0
        expected = self._run_reference(arrays, times)
        recorded: _RecordedStep | _RecordedLoop | None = None
        try:
            if self._ring_count is None:
                recorded = _RecordedStep(backend, self._step, arrays)
            else:
                recorded = _RecordedLoop(backend, self._step, arrays, ring_count, len(expected))
            results = recorded.run_recording(arrays, times)
            verify_against_reference(results[ring_count:], expected[ring_count:])
        except Exception as error:
            if recorded:
                recorded.recording.close()
            self._count_failure(error)
            # The attempt may have written perturbed values into the ring buffers' unused rows.
            return self._run_reference(arrays, times) if ring_count else expected
        if len(self._recordings) == _MAX_RECORDINGS:
            self._recordings.pop(next(iter(self._recordings))).recording.close()
        self._recordings[key] = recorded
        return results

    def _count_failure(self, error: Exception) -> None:
        """A MemoryError gives no warning: the step needs less memory without a recording."""
        if isinstance(error, MemoryError):
            self._remaining_attempts = 0
            return
        self._remaining_attempts -= 1
        if not self._remaining_attempts:
            self._backend.report_fallback(f"{type(error).__name__}: {error}")
