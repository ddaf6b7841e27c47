"""The choice between cuBLAS and a generated tile kernel, and of that kernel's tile."""

from collections.abc import Sequence
from math import prod

from gpubp.backends.codegen.cuda_tiles import TileShape
from gpubp.backends.cuda import estimates

type ProductSize = tuple[int, ...]  # m, k and n

MIN_PRODUCT_WIDTH = 64  # a narrower product takes about as long as one of this width
_MIN_CUBLAS_TILES = 128  # of that width, which fill a GPU
_FEW_ROWS_TILE = TileShape(rows=4, span=2, threads=512)
_MANY_ROWS_TILE = TileShape(rows=8, span=2, threads=128)
_MANY_ROWS = 2000  # from which the larger tile still occupies every multiprocessor


def _count_padded_flops(size: ProductSize) -> int:
    return 2 * prod(max(length, MIN_PRODUCT_WIDTH) for length in size)


def is_row_kernel_faster(sizes: Sequence[ProductSize], member_count: int) -> bool:
    """Compare one kernel with a cuBLAS call and an elementwise kernel for each product."""
    flops = member_count * sum(map(_count_padded_flops, sizes))
    launch_seconds = 2 * len(sizes) * estimates.NODE_SECONDS
    cublas_seconds = flops / estimates.PRODUCT_FLOPS_PER_SECOND + launch_seconds
    return flops / estimates.TILE_FLOPS_PER_SECOND < cublas_seconds


def is_grouped_kernel_faster(sizes: Sequence[ProductSize], member_count: int) -> bool:
    """Compare one kernel with a cuBLAS call for each product.

    cuBLAS does not split the inner axis of a stack, so a small result leaves most of a GPU idle.
    """
    cublas_seconds = 0.0
    for m, k, n in sizes:
        tile_count = member_count * -(-m // MIN_PRODUCT_WIDTH) * -(-n // MIN_PRODUCT_WIDTH)
        occupancy = min(tile_count / _MIN_CUBLAS_TILES, 1) if member_count > 1 else 1
        rate = occupancy * estimates.PRODUCT_FLOPS_PER_SECOND
        cublas_seconds += member_count * _count_padded_flops((m, k, n)) / rate
        cublas_seconds += estimates.NODE_SECONDS
    flops = 2 * member_count * sum(map(prod, sizes))
    return flops / estimates.TILE_FLOPS_PER_SECOND < cublas_seconds


def list_tile_shapes(row_count: int) -> list[TileShape]:
    """Return the candidates, of which the first that fits in shared memory is used."""
    return [_MANY_ROWS_TILE, _FEW_ROWS_TILE] if row_count >= _MANY_ROWS else [_FEW_ROWS_TILE]
