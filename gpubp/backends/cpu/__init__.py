"""The NumPy backend: blocks of rows on worker threads, summed in a deterministic order."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial, reduce
from operator import iadd
from typing import Any

import numpy as np

from gpubp.backends.base import Backend, Recording, WorkloadSize, split_range
from gpubp.backends.cpu import namespace, tape, updates
from gpubp.backends.cpu.sparse import SparseMatrix
from gpubp.backends.cpu.threads import cores
from gpubp.backends.cpu.tiles import TiledBlock, TiledRows
from gpubp.backends.host import to_numpy
from gpubp.utils.arrays import Array, Function
from gpubp.utils.memory import get_available_memory, require_memory

_BLOCK_BYTES = 8 << 20  # a block's temporaries: large enough to amortize calls, yet cached
_MAX_BLOCK_BYTES = 24 << 20
_MIN_BLAS_THREADING_FLOPS = 500_000  # below this, no BLAS starts a thread
_MIN_FLOPS_PER_THREAD = 12_000_000  # amortizes the cost of waking a thread
_MIN_ROWS_PER_THREAD = 128  # with fewer, packing the weights dominates a thread's time
_MAX_TAPE_BLOCKS = 32  # recording costs several passes and stores every block's calls
_MAX_TAPE_FLOPS = 300_000_000
_MAX_TAPE_FLOPS_PER_BYTE = 120  # above both limits, the interpreter overhead is negligible
_SMALL_DATA_BYTES = 1 << 24  # assumed to fit, without querying the system
_INVERSE_FLOP_COST = 6  # time per flop in `linalg.inv`, relative to a matrix product


@cache
def _raise_mmap_threshold() -> None:
    """Stop glibc from returning freed temporaries to the kernel, which causes page faults.

    Its dynamic mmap threshold rises to the size of the largest mapping freed so far (at most 32
    MiB). This allocation is never accessed, so it uses no physical memory.
    """
    np.empty(31 << 20, np.uint8)


def _choose_thread_count(work: WorkloadSize) -> int:
    """Return the number of Python threads for `work`. With 1, the BLAS may use the cores."""
    thread_count = min(
        work.row_count * work.row_flops // _MIN_FLOPS_PER_THREAD,
        work.row_count // _MIN_ROWS_PER_THREAD,
    )
    return min(thread_count, cores.count_available()) if thread_count > 1 else 1


def _set_blas_threads(work: WorkloadSize) -> None:
    """Let the BLAS use all available cores, unless `work` is small or uses Python threads."""
    available = cores.count_available()
    use_blas_threads = (
        work.row_count * work.row_flops >= _MIN_FLOPS_PER_THREAD and _choose_thread_count(work) == 1
    )
    cores.limit_blas(available if use_blas_threads else 1)


def _choose_block_rows(work: WorkloadSize) -> int:
    """Return the rows per block. Large networks get more, to amortize packing and summation."""
    size = min(max(_BLOCK_BYTES, 16 * work.sum_bytes), max(_MAX_BLOCK_BYTES, work.sum_bytes))
    return max(size // work.row_bytes, 16)


class Cpu(Backend):
    name = "cpu"
    xp = namespace.optimized_namespace
    steps_per_read = 1
    call_flops = 1.5e5
    runs_before_recording = 15  # the replays needed to amortize recording and verification

    def __init__(self, reason: str) -> None:
        self.reason = reason
        _raise_mmap_threshold()

    def asarray(self, values: Any, dtype: Any = None) -> Array:
        if type(values) in (SparseMatrix, TiledBlock):
            return values
        return np.asarray(values if type(values) is np.ndarray else to_numpy(values), dtype)

    def is_resident(self, source: Any) -> bool:
        return isinstance(source, np.ndarray)

    def fits_in_memory(self, nbytes: int) -> bool:
        return nbytes <= _SMALL_DATA_BYTES or nbytes <= get_available_memory() // (
            3 * cores.local_process_count
        )

    def require_memory(self, nbytes: int, what: str, advice: str) -> None:
        require_memory(nbytes, what, advice)

    def read_values(self, *arrays: Array) -> list[float]:
        return [value for array in arrays for value in array.ravel().tolist()]

    def estimate_inverse_flops(self, width: int) -> float:
        return _INVERSE_FLOP_COST * 2.0 * width**3

    def open_session(self, work: WorkloadSize) -> AbstractContextManager[Any]:
        if work.row_count * work.row_flops < _MIN_BLAS_THREADING_FLOPS:
            return cores.acquire()
        return cores.acquire(partial(_set_blas_threads, work))

    def sum_rows(self, function: Function, sources: Sequence[Any], work: WorkloadSize) -> Array:
        return reduce(iadd, self._map_blocks(partial(reduce, iadd), function, sources, work))

    def map_rows(self, function: Function, sources: Sequence[Any], work: WorkloadSize) -> list[Any]:
        return reduce(iadd, self._map_blocks(list, function, sources, work))

    def _map_blocks(
        self, collect: Function, function: Function, sources: Sequence[Any], work: WorkloadSize
    ) -> list[Any]:
        """Apply `function` to each block; return `collect` of the results of each thread's rows."""

        def get_block(source: Any, rows: slice) -> Array:  # a `Rows` source may be stored on a GPU
            return (
                tape.trace_array(source[rows])
                if self.is_resident(source)
                else self.asarray(source[rows])
            )

        def process_range(row_range: slice) -> Any:
            blocks = split_range(row_range.start, row_range.stop, _choose_block_rows(work))
            return collect(
                function(*[get_block(source, rows) for source in sources]) for rows in blocks
            )

        with self.open_session(work):
            row_ranges = split_range(
                0, work.row_count, -(-work.row_count // _choose_thread_count(work))
            )
            return tape.run_parallel(
                [partial(process_range, row_range) for row_range in row_ranges]
            )

    def arrange_targets(self, targets: Array) -> Array:
        is_small = targets.nbytes <= _BLOCK_BYTES
        if is_small and namespace.prefers_column_major(*targets.shape, targets.itemsize):  # type: ignore[call-arg]
            return np.asfortranarray(targets)
        return targets

    def prepare_product_inputs(self, inputs: Array, units: int) -> Any:
        return TiledRows(inputs) if TiledRows.is_profitable(inputs, units) else inputs

    def can_record(self, work: WorkloadSize) -> bool:
        is_memory_bound = work.row_flops <= _MAX_TAPE_FLOPS_PER_BYTE * work.row_bytes
        return (
            (is_memory_bound or work.row_count * work.row_flops <= _MAX_TAPE_FLOPS)
            and work.row_count <= _MAX_TAPE_BLOCKS * _choose_block_rows(work)
            and work.sum_bytes <= _BLOCK_BYTES
        )

    def plan_updates(self, size: int, steps: float) -> None:
        updates.loops.plan_updates(size, steps)

    def fuse_update(self, function: Function) -> Function:
        return partial(updates.loops.run_update, self, function)

    def get_recording_key(self) -> Hashable:
        return cores.cached_count, updates.loops.is_enabled

    def record(self, step: Function, inputs: Sequence[Array]) -> Recording:
        return tape.record(step, inputs)
