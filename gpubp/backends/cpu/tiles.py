"""Tall-and-skinny products as batches of tiles, for OpenBLAS's AVX-512 small-matrix kernels.

Those kernels skip packing, which for a network with few hidden units costs as much as the
arithmetic.
"""

from dataclasses import dataclass, field
from functools import cache

import numpy as np

from gpubp.backends.base import split_range
from gpubp.backends.cpu import tape
from gpubp.backends.cpu.threads import get_blas_controller
from gpubp.utils.arrays import Array

_MAX_UNPACKED_VOLUME = 100**3  # the largest m*n*k that these kernels multiply without packing
_SMALL_MATRIX_ARCHITECTURES = {"SkylakeX", "Cooperlake", "SapphireRapids"}
_TILE_BYTES = 256  # one column of a tile: the kernel's four 64-byte registers
_MIN_TILE_ROWS = 48  # with fewer, call overhead and partial sums cancel the gain
_MIN_TILE_COUNT = 4
_MIN_INPUT_COUNT = 64  # with fewer, the product with X is a small part of the work
_MAX_UNIT_COUNT = 48  # with more, packing is negligible relative to the arithmetic
_MAX_COPY_BYTES = 64 << 20  # the size limit for the tiled copy of X


@cache
def has_small_matrix_kernels() -> bool:
    return any(
        lib.get("architecture") in _SMALL_MATRIX_ARCHITECTURES
        for lib in get_blas_controller().info()
    )


def _split_into_tiles(matrix: Array, tile_rows: int) -> tuple[Array, Array]:
    """Return views of the stack of full tiles and of the remaining rows."""
    tiled_rows = len(matrix) - len(matrix) % tile_rows
    return matrix[:tiled_rows].reshape((-1, tile_rows, matrix.shape[1])), matrix[tiled_rows:]


def _choose_tile_rows(row_count: int, *widths: int) -> int:
    """Return the rows per tile, given the other two dimensions, or 0 if tiling is unprofitable."""
    tile_rows = _MAX_UNPACKED_VOLUME // max(widths[0] * widths[1], 1)
    is_too_small = tile_rows < _MIN_TILE_ROWS or row_count < _MIN_TILE_COUNT * tile_rows
    if is_too_small or not has_small_matrix_kernels():
        return 0
    tile_count = -(-row_count // tile_rows)
    # A tile count that divides row_count avoids extra calls for a remainder.
    candidates = range(tile_count, tile_count + tile_count // 4 + 2)
    return next((row_count // count for count in candidates if not row_count % count), tile_rows)


def matmul_row_major(a: Array, W: Array) -> Array | None:
    """Return a W for a tall row-major `a`, or None if tiling is unprofitable."""
    tile_rows = _choose_tile_rows(len(a), *W.shape)
    if not tile_rows or not a.flags.c_contiguous:
        return None
    W = W.astype(W.dtype, order="C", copy=False)
    product = tape.empty((len(a), W.shape[1]), W.dtype)
    parts, destinations = _split_into_tiles(a, tile_rows), _split_into_tiles(product, tile_rows)
    for part, destination in zip(parts, destinations, strict=True):
        if part.size:
            np.matmul(part, W, out=destination)
    return product


def matmul_transposed(a: Array, d: Array) -> Array | None:
    """Return a' d for tall matrices, or None if tiling is unprofitable."""
    # The kernels vectorize along the second operand's rows, which should be long and contiguous.
    if a.flags.c_contiguous and (a.shape[1] > d.shape[1] or not d.flags.c_contiguous):
        product = matmul_transposed(d, a)
        return None if product is None else product.T
    tile_rows = _choose_tile_rows(len(a), a.shape[1], d.shape[1])
    if not tile_rows or not d.flags.c_contiguous:
        return None
    a_tiles, a_remainder = _split_into_tiles(a, tile_rows)
    d_tiles, d_remainder = _split_into_tiles(d, tile_rows)
    tile_count = len(a_tiles) + bool(len(a_remainder))
    partial_sums = tape.empty((tile_count, a.shape[1], d.shape[1]), d.dtype)
    np.matmul(a_tiles.mT, d_tiles, out=partial_sums[: len(a_tiles)])
    if len(a_remainder):
        np.matmul(a_remainder.T, d_remainder, out=partial_sums[-1])
    total = np.matmul(np.ones(tile_count, d.dtype), partial_sums.reshape((tile_count, -1)))
    return total.reshape(partial_sums.shape[1:])


@dataclass(frozen=True)
class TiledBlock:
    """A block of rows of X, with a copy in column-major tiles."""

    rows: Array
    tiles: Array  # tile_count x input_count x tile_rows; the last tile is zero-padded

    @classmethod
    def from_rows(cls, rows: Array) -> TiledBlock:
        tile_rows = _TILE_BYTES // rows.itemsize
        full_tiles, remainder = _split_into_tiles(rows, tile_rows)
        tile_count = -(-len(rows) // tile_rows)
        tiles = tape.allocate_aligned((tile_count, rows.shape[1], tile_rows), rows.dtype)
        tiles[-1] = 0
        tiles[: len(full_tiles)] = full_tiles.mT
        tiles[len(full_tiles) :, :, : len(remainder)] = remainder.T
        return cls(rows, tiles)

    @property
    def mT(self) -> Array:
        return self.rows.T

    def __matmul__(self, W: Array) -> Array:
        """Return X W, computed as (W' X')' and so column-major. `W` may be a stack."""
        tile_count, input_count, tile_rows = self.tiles.shape
        *stack_shape, _, unit_count = W.shape
        product = None
        for part in split_range(0, input_count, _MAX_UNPACKED_VOLUME // (tile_rows * unit_count)):
            term = tape.empty((*stack_shape, unit_count, tile_count, tile_rows), W.dtype)
            # Each tile is multiplied by every W while it is in the cache.
            tiles = self.tiles[:, None, part] if stack_shape else self.tiles[:, part]
            order = (2, 0, 1, 3) if stack_shape else (1, 0, 2)
            np.matmul(W[..., part, :].mT, tiles, out=term.transpose(order))
            product = term if product is None else np.add(product, term, out=product)
        assert product is not None
        padded = product.reshape((*stack_shape, unit_count, tile_count * tile_rows))
        return padded[..., : len(self.rows)].mT


@dataclass(frozen=True)
class TiledRows:
    """A source of TiledBlocks. Each is copied on first use, by the thread that uses it."""

    matrix: Array
    _blocks: dict[tuple[int, int], TiledBlock] = field(default_factory=dict)

    @staticmethod
    def is_profitable(matrix: Array, unit_count: int) -> bool:
        """Return whether tiling speeds up products with a first layer of `unit_count` units."""
        (row_count, input_count), tile_rows = matrix.shape, _TILE_BYTES // matrix.itemsize
        return (
            matrix.flags.c_contiguous
            and matrix.nbytes <= _MAX_COPY_BYTES
            and input_count >= max(_MIN_INPUT_COUNT, 2 * unit_count)
            and unit_count <= _MAX_UNIT_COUNT
            and row_count >= _MIN_TILE_COUNT * tile_rows
            and has_small_matrix_kernels()
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    def __getitem__(self, rows: slice) -> TiledBlock:
        block = self._blocks.get((rows.start, rows.stop))
        if block is None:
            for start, stop in list(self._blocks):  # evict blocks made for another thread count
                if start < rows.stop and rows.start < stop:
                    self._blocks.pop((start, stop), None)
            block = self._blocks[rows.start, rows.stop] = TiledBlock.from_rows(self.matrix[rows])
        return block
