"""Recording a step as a CUDA graph."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import cupy

from gpubp.backends.base import Recording
from gpubp.backends.cuda.device import Gpu
from gpubp.backends.cuda.limits import MAX_IDLE_BYTES
from gpubp.utils.arrays import Array, Function


class _Graph:
    """A graph keeps no array alive, so it allocates from a private memory pool."""

    def __init__(self) -> None:
        self.pool = cupy.cuda.MemoryPool()
        self.graph: Any = None
        self.outputs: list[Array] = []

    def launch(self) -> None:
        self.graph.launch()

    def close(self) -> None:
        cupy.cuda.get_current_stream().synchronize()
        self.graph = None
        self.outputs.clear()
        self.pool.free_all_blocks()


def _capture_graph(
    stream: Any, step: Function, inputs: Sequence[Array]
) -> tuple[Any, Sequence[Array]]:
    was_gc_enabled = gc.isenabled()
    gc.disable()  # collecting an old graph would free device memory, which can invalidate a capture
    try:
        stream.begin_capture()
        try:
            outputs = step(*inputs)
        except BaseException:
            with suppress(cupy.cuda.runtime.CUDARuntimeError):  # the first error has the cause
                stream.end_capture()
            raise
        return stream.end_capture(), outputs
    finally:
        if was_gc_enabled:
            gc.enable()


def record_graph(gpu: Gpu, step: Function, inputs: Sequence[Array]) -> Recording:
    """Run step(*inputs) once, to compile its kernels and fill its pool, and then capture it."""
    cupy.cuda.get_current_stream().synchronize()  # the side stream waits for no other
    default_pool = cupy.get_default_memory_pool()
    if default_pool.free_bytes() > MAX_IDLE_BYTES:
        default_pool.free_all_blocks()  # earlier temporaries, which no other pool can use
    recorded = _Graph()
    try:
        with (
            gpu.fix_block_size(),
            gpu.side_stream as stream,
            cupy.cuda.using_allocator(recorded.pool.malloc),
        ):
            try:
                step(*inputs)
            finally:
                stream.synchronize()
            recorded.graph, recorded.outputs[:] = _capture_graph(stream, step, inputs)
    except BaseException:
        recorded.close()
        raise
    return Recording(recorded.launch, recorded.outputs, recorded.close)
