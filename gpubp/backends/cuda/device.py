"""One GPU: its lock, its streams and its memory."""

import threading
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import cupy
from cupy.cuda import runtime

from gpubp.backends import cuda
from gpubp.backends.cuda import limits
from gpubp.utils.devices import select_device
from gpubp.utils.locks import GeneratorContext, is_lock_owned
from gpubp.utils.memory import format_bytes

_NO_CONTEXT = nullcontext()


class _GpuContext(GeneratorContext):
    def __init__(self, gpu: Gpu, steps: Generator[None]) -> None:
        super().__init__(steps)
        self._gpu = gpu

    def __exit__(self, *exception: Any) -> None:
        super().__exit__()
        if isinstance(exception[1], cupy.cuda.memory.OutOfMemoryError):
            raise MemoryError(self._gpu.explain_memory_error(exception[1])) from None


class Gpu:
    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"
        self.has_warned = False
        self._lock = threading.RLock()
        self._fixed_block_bytes: int | None = None
        with select_device(index):
            self.total_bytes: int = runtime.memGetInfo()[1]
            self.side_stream = cupy.cuda.Stream(non_blocking=True)  # for captures
            self.copy_stream = cupy.cuda.Stream(non_blocking=True)
            self._release_event = cupy.cuda.Event(disable_timing=True)
        self._is_event_pending = False  # whether the last user had another stream than the default

    def acquire(self) -> AbstractContextManager[None]:
        """Return a re-entrant context in which one thread uses the device.

        Work goes to that thread's current stream, and so stays in order with the caller's arrays.
        """
        cuda.check_not_forked()
        is_current = runtime.getDevice() == self.index
        if is_current and is_lock_owned(self._lock):
            return _NO_CONTEXT
        return _GpuContext(
            self, self._hold_lock(_NO_CONTEXT if is_current else select_device(self.index))
        )

    def _hold_lock(self, selection: AbstractContextManager[None]) -> Generator[None]:
        """Graphs and the cuBLAS workspace may still be busy on the previous user's stream.

        An event orders the streams. The default stream outlives its user, so its event is recorded
        only when another stream needs it.
        """
        is_nested = is_lock_owned(self._lock)
        with self._lock, selection:
            stream = cupy.cuda.get_current_stream()
            if is_nested or not (stream.ptr or self._is_event_pending):
                yield
                return
            if not self._is_event_pending:
                self._release_event.record(cupy.cuda.Stream.null)
            stream.wait_event(self._release_event)
            self._is_event_pending = bool(stream.ptr)
            try:
                yield
            finally:
                self._release_event.record(stream)

    def explain_memory_error(self, error: BaseException) -> str:
        return (
            f"{self.name}, which has {format_bytes(self.total_bytes)}, ran "
            f"{str(error).rstrip('.').lower()}; use smaller layers or batches, float32, or the cpu "
            "backend, or close other objectives and programs on the GPU"
        )

    def get_free_bytes(self) -> int:
        """Return the bytes that can be allocated, given the device and CUPY_GPU_MEMORY_LIMIT."""
        with self.acquire():
            pool = cupy.get_default_memory_pool()
            free_bytes = runtime.memGetInfo()[0] + pool.free_bytes()
            if limit := pool.get_limit():
                free_bytes = min(free_bytes, limit - pool.used_bytes())
            return max(free_bytes, 0)

    def choose_block_bytes(self, requested_bytes: int) -> int:
        """Return the memory limit for the temporaries of one block.

        The block size affects rounding, so it depends on the device's total memory. It is halved
        only when free memory is low.
        """
        if requested_bytes <= limits.MIN_BLOCK_BYTES:
            return limits.MIN_BLOCK_BYTES
        if self._fixed_block_bytes:
            return self._fixed_block_bytes
        size = min(self.total_bytes // limits.BLOCKS_IN_TOTAL_MEMORY, limits.MAX_BLOCK_BYTES)
        free_bytes = self.get_free_bytes()
        while (
            min(size, requested_bytes) > free_bytes // limits.BLOCKS_IN_FREE_MEMORY
            and size > limits.MIN_BLOCK_BYTES
        ):
            size //= 2
        return size

    @contextmanager
    def fix_block_size(self) -> Iterator[None]:
        """Choose the block size now, so that a capture makes no query to the device."""
        self._fixed_block_bytes = self.choose_block_bytes(self.total_bytes)
        try:
            yield
        finally:
            self._fixed_block_bytes = None

    def get_versions(self) -> dict[str, str]:
        def format_version(number: int) -> str:
            return f"{number // 1000}.{number % 1000 // 10}"

        properties = runtime.getDeviceProperties(self.index)
        return {
            "GPU": (
                f"{properties['name'].decode()}, sm_{properties['major']}{properties['minor']}, "
                f"{format_bytes(self.total_bytes)}"
            ),
            "driver": f"for CUDA {format_version(runtime.driverGetVersion())}",
            "CUDA runtime": format_version(runtime.runtimeGetVersion()),
            "NVRTC": ".".join(map(str, cupy.cuda.nvrtc.getVersion())),
        }


_GPU_CACHE_LOCK = threading.Lock()
_make_gpu = cache(Gpu)


def get_gpu(index: int) -> Gpu:
    """Return the single Gpu of this index, which all its backends share."""
    with _GPU_CACHE_LOCK:
        return _make_gpu(index)
