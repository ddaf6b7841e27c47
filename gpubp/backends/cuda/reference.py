"""The reference implementation on a GPU: CuPy's own functions, a kernel for each."""

import warnings
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, closing
from functools import reduce
from math import prod
from operator import iadd
from typing import Any

import array_api_compat.cupy
import cupy
import numpy as np

from gpubp.backends.base import Backend, WorkloadSize, split_range
from gpubp.backends.cuda import FallBackWarning, estimates, limits, transfer
from gpubp.backends.cuda.device import Gpu
from gpubp.utils.arrays import Array, Function, Namespace, subtract
from gpubp.utils.memory import require_memory


class ReferenceCuda(Backend):
    xp: Namespace = array_api_compat.cupy
    steps_per_read = estimates.STEPS_PER_READ
    call_flops = estimates.CALL_SECONDS * estimates.PRODUCT_FLOPS_PER_SECOND
    runs_before_recording = 1

    def __init__(self, gpu: Gpu, precision: str, reason: str) -> None:
        self.gpu, self.name, self.precision, self.reason = gpu, gpu.name, precision, reason

    def run_smoke_test(self) -> None:
        """Run a product and a compiled kernel: a missing library shows only at its first use."""
        a = np.arange(6, dtype=np.float32).reshape(2, 3)
        with self.gpu.acquire():
            product = self.xp.matmul(self.asarray(a), self.asarray(a).T[:, :1])
            difference = self.fuse(subtract)(self.xp, product, product[:1])
            if not np.array_equal(difference.get(), [[0], [9]]):
                raise ArithmeticError("a small product is wrong")

    def get_versions(self) -> dict[str, str]:
        return self.gpu.get_versions()

    def asarray(self, values: Any, dtype: Any = None) -> Array:
        with self.gpu.acquire():
            return transfer.to_gpu(values, dtype)

    def copy(self, array: Array) -> Array:
        copy = cupy.ndarray(array.shape, array.dtype) if array.ndim < 2 else cupy.empty_like(array)
        self.copy_into(copy, array)
        return copy

    def copy_into(self, target: Array, source: Array) -> None:
        """A direct copy needs no kernel, and takes a third of the host time of an assignment."""
        is_alike = target.dtype == source.dtype and target.shape == source.shape
        if is_alike and target.flags.c_contiguous and source.flags.c_contiguous:
            target.data.copy_from_device_async(source.data, source.nbytes)
        else:
            target[...] = source

    def is_resident(self, source: Any) -> bool:
        return isinstance(source, cupy.ndarray) and source.device.id == self.gpu.index

    def fits_in_memory(self, nbytes: int) -> bool:
        return nbytes <= self.gpu.get_free_bytes() * limits.DATA_SHARE

    def require_memory(self, nbytes: int, description: str, advice: str) -> None:
        require_memory(nbytes, f"on {self.name}, {description}", advice, self.gpu.get_free_bytes)

    def read_values(self, *arrays: Array) -> list[float]:
        with self.gpu.acquire():
            vectors = [array.reshape(-1) for array in arrays]
            return (self.xp.concat(vectors) if vectors[1:] else vectors[0]).get().tolist()

    def estimate_inverse_flops(self, width: int) -> float:
        return width * estimates.INVERSE_SECONDS_PER_COLUMN * estimates.PRODUCT_FLOPS_PER_SECOND

    def open_session(self, workload: WorkloadSize) -> AbstractContextManager[Any]:
        return self.gpu.acquire()

    def sum_rows(self, function: Function, sources: Sequence[Any], workload: WorkloadSize) -> Array:
        with self.gpu.acquire(), closing(self._iterate_blocks(sources, workload)) as blocks:
            return reduce(iadd, (function(*block) for block in blocks))

    def map_rows(
        self, function: Function, sources: Sequence[Any], workload: WorkloadSize
    ) -> list[Any]:
        with self.gpu.acquire(), closing(self._iterate_blocks(sources, workload)) as blocks:
            return [function(*block) for block in blocks]

    def plan_block_rows(self, sources: Sequence[Any], workload: WorkloadSize) -> int:
        widths = [prod(source.shape[1:]) for source in sources]
        streamed_width = sum(
            w for w, x in zip(widths, sources, strict=True) if not self.is_resident(x)
        )
        block_bytes = self.gpu.choose_block_bytes(
            workload.row_count * limits.get_row_bytes(workload, streamed_width)
        )
        return limits.plan_block_rows(workload, widths, streamed_width, block_bytes)

    def _iterate_blocks(
        self, sources: Sequence[Any], workload: WorkloadSize
    ) -> Generator[list[Array]]:
        row_slices = split_range(0, workload.row_count, self.plan_block_rows(sources, workload))
        blocks = ([source[rows] for source in sources] for rows in row_slices)
        is_resident = all(map(self.is_resident, sources))
        yield from blocks if is_resident else transfer.stream_blocks(self.gpu.copy_stream, blocks)

    def report_fallback(self, cause: str) -> None:
        if not self.gpu.has_warned:
            warnings.warn(
                f"an optimization failed on {self.name} ({cause}), so the slower reference "
                "implementation runs; run gpubp check",
                FallBackWarning,
                stacklevel=2,
            )
            self.gpu.has_warned = True  # not reached if warnings are errors, so each one raises
