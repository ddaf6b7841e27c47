"""The limits of CUDA and cuBLAS, the memory budget, and the block planner that keeps to both."""

from collections.abc import Sequence

from gpubp.backends.base import WorkloadSize
from gpubp.backends.cuda import estimates

MAX_ELEMENTS = (1 << 31) - 1  # cuBLAS's sizes and the generated kernels' indices have 32 bits
MAX_GRID_HEIGHT = 65_535  # blocks along the second or third axis of a grid
MAX_SHARED_BYTES = 48 << 10  # of a thread block, on every GPU
THREADS_PER_BLOCK = 256  # of an elementwise kernel; it divides every GPU's resident threads

DATA_SHARE = 2 / 3  # of the free memory, that data may take; blocks shrink to fit the rest
BLOCKS_IN_TOTAL_MEMORY, BLOCKS_IN_FREE_MEMORY = 8, 3  # that must fit
MIN_BLOCK_BYTES, MAX_BLOCK_BYTES = 16 << 20, 2 << 30  # the least is assumed to fit, unchecked
MAX_IDLE_BYTES = 64 << 20  # that the shared pool may keep while a graph's pool is filled
MAX_HOST_CONVERSION_BYTES = 64 << 20  # of a scaled copy of the data that is made on the host

_MIN_ITEMSIZE = 4  # of a temporary array
_STREAMED_BYTES_PER_VALUE = 3 * 8  # three blocks are in flight, of at most 8 bytes a value


def get_row_bytes(workload: WorkloadSize, streamed_width: int) -> int:
    """Return the device memory that one row of a block takes."""
    return max(workload.row_bytes + _STREAMED_BYTES_PER_VALUE * streamed_width, 1)


def plan_block_rows(
    workload: WorkloadSize, source_widths: Sequence[int], streamed_width: int, block_bytes: int
) -> int:
    """Return the most rows of a block. None of its arrays has more than MAX_ELEMENTS elements.

    `source_widths` has the columns of each source, of which `streamed_width` come from the host.
    """
    max_width = max(*source_widths, workload.row_bytes // _MIN_ITEMSIZE, 1)
    if max_width > MAX_ELEMENTS:
        raise ValueError(f"one row takes {max_width:,} values, but CUDA allows {MAX_ELEMENTS:,}")
    row_count = min(
        block_bytes // get_row_bytes(workload, streamed_width), MAX_ELEMENTS // max_width
    )
    if streamed_width:
        row_count = min(row_count, estimates.STREAMED_VALUES // streamed_width)
    return max(row_count, 1)
