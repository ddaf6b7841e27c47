"""Many small independent products or copies in one launch."""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from math import prod
from typing import Any

import cupy
import numpy as np

from gpubp.backends.codegen.cuda import render_copies
from gpubp.backends.codegen.cuda_tiles import TileShape, render_grouped_products
from gpubp.backends.cuda import tuning
from gpubp.backends.cuda.fusion import compile_kernel
from gpubp.backends.cuda.launches import get_strides, is_indexable
from gpubp.backends.cuda.limits import MAX_ELEMENTS, MAX_GRID_HEIGHT, THREADS_PER_BLOCK
from gpubp.utils.arrays import Array, DType

_GROUP_SIZE = 8  # operations in a launch; a shorter group is padded, so one kernel serves all
# A block computes _TILE_WIDTH rows and _TILE_BYTES of columns of a product, _TILE_DEPTH terms at a
# time. The inner axis is split into chunks until there are _MIN_BLOCKS.
_TILE_WIDTH, _TILE_BYTES, _TILE_DEPTH = 64, 64, 256
_TILE_SPAN, _TILE_THREADS = 2, 128
_MIN_BLOCKS = 1000


def _split_groups[T](items: list[T]) -> list[list[T]]:
    return [items[start : start + _GROUP_SIZE] for start in range(0, len(items), _GROUP_SIZE)]


def _are_indexable(*arrays: Array) -> bool:
    return all(is_indexable(x.shape, x.strides, x.itemsize) for x in arrays)


def _list_array_arguments(array: Array) -> list[Any]:
    return [array, *get_strides(array.shape, array.strides, array.itemsize)]


@cache
def _get_copy_kernel(itemsize: int) -> Any:
    source = render_copies(_GROUP_SIZE, f"int{8 * itemsize}", THREADS_PER_BLOCK)
    return compile_kernel(source, "copy_arrays")


def copy_arrays(targets: Sequence[Array], sources: Sequence[Array]) -> None:
    """Copy each source to its target, which has the same shape and dtype."""
    groups: dict[int, list[tuple[Array, Array]]] = {4: [], 8: []}
    for target, source in zip(targets, sources, strict=True):
        is_small = target.ndim <= 2 and _are_indexable(target, source)
        if is_small and target.itemsize in groups:
            groups[target.itemsize].append((target, source))
        elif target.ndim == 3 and target.flags.c_contiguous and source.flags.c_contiguous:
            copy_arrays([target.reshape(-1)], [source.reshape(-1)])
        else:
            target[...] = source
    for itemsize, pairs in groups.items():
        for group in _split_groups(pairs):
            arguments = [
                [
                    *map(np.uint32, (1, 1, *target.shape)[-2:]),
                    *_list_array_arguments(target),
                    *_list_array_arguments(source),
                ]
                for target, source in group
            ]
            arguments += arguments[:1] * (_GROUP_SIZE - len(group))
            grid = -(-max(target.size for target, _ in group) // THREADS_PER_BLOCK), len(group)
            _get_copy_kernel(itemsize)(grid, (THREADS_PER_BLOCK,), tuple(chain(*arguments)))


@cache
def _get_product_kernel(dtype: DType) -> Any:
    tile = TileShape(_TILE_BYTES // dtype.itemsize, _TILE_SPAN, _TILE_THREADS)
    source = render_grouped_products(_GROUP_SIZE, dtype, tile, _TILE_WIDTH, _TILE_DEPTH)
    return compile_kernel(source, "grouped_products")


def compute_partial_products(pairs: Sequence[tuple[Array, Array]]) -> Array | None:
    """Return the unrolled products of (left, right) pairs, end to end, in several partial sums.

    The products have one inner length. The result is chunks x members x elements, to be added along
    the first axis; it is None if cuBLAS is faster.
    """
    example = pairs[0][1]
    inner_length, member_count = example.shape[-2], prod(example.shape[:-2])
    sizes = [(left.shape[-2], inner_length, right.shape[-1]) for left, right in pairs]
    length = sum(m * n for m, _, n in sizes)
    if (
        not all(_are_indexable(*pair) for pair in pairs)
        or member_count * length > MAX_ELEMENTS
        or member_count > MAX_GRID_HEIGHT
        or not tuning.is_grouped_kernel_faster(sizes, member_count)
    ):
        return None
    tile_columns = _TILE_BYTES // example.itemsize
    tile_counts = [-(-m // _TILE_WIDTH) * -(-n // tile_columns) for m, _, n in sizes]
    chunk_count = min(
        -(-_MIN_BLOCKS // (member_count * sum(tile_counts))), -(-inner_length // _TILE_DEPTH)
    )
    chunk_length = -(-inner_length // chunk_count)
    chunk_count = -(-inner_length // chunk_length)
    partials = cupy.empty((chunk_count, member_count, length), example.dtype)
    leading = np.int32(inner_length), np.int32(chunk_length), *_list_array_arguments(partials)
    offset = 0
    for group in _split_groups(list(zip(pairs, sizes, tile_counts, strict=True))):
        arguments, first_tile = [], 0
        for (left, right), (m, _, n), tile_count in group:
            operands = [*_list_array_arguments(left), *_list_array_arguments(right)]
            arguments += [*map(np.int32, (first_tile, offset, m, n)), *operands]
            first_tile, offset = first_tile + tile_count, offset + m * n
        # No block selects the padding, which starts after the last tile.
        arguments += [*map(np.int32, (first_tile, 0, 0, 0)), *operands] * (_GROUP_SIZE - len(group))
        grid = first_tile, chunk_count, member_count
        _get_product_kernel(example.dtype)(grid, (_TILE_THREADS,), (*leading, *arguments))
    return partials
