"""The launch configuration of a traced function, from the shapes and strides of its arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from gpubp.backends.codegen.cuda import WARP_SIZE, ElementwiseRenderer
from gpubp.backends.codegen.cuda_tiles import (
    SCRATCH_PADDING,
    RowTileRenderer,
    TileShape,
    list_staged_nodes,
)
from gpubp.backends.codegen.ir import REDUCTIONS, Node, Trace
from gpubp.backends.cuda import estimates, tuning
from gpubp.backends.cuda.limits import (
    MAX_ELEMENTS,
    MAX_GRID_HEIGHT,
    MAX_SHARED_BYTES,
    THREADS_PER_BLOCK,
)

_AXIS_COUNT = 3  # members, rows and columns
_MAX_KERNEL_ARRAYS = 100  # at 32 bytes each; a kernel's parameters are limited to 4 KiB

type Shape = tuple[int, ...]
type Layout = tuple[Shape, Shape] | None  # an array's shape and byte strides; None for a number
type Variant = int | TileShape  # the lanes of an elementwise kernel, or the shape of a tile


@dataclass(frozen=True)
class Launch:
    variant: Variant
    grid: Shape
    threads: int
    sizes: list[Any]  # the kernel's leading arguments
    shared_bytes: int = 0


def get_strides(shape: Shape, byte_strides: Sequence[int], itemsize: int) -> list[np.int32]:
    """Return the strides in elements along members, rows and columns; 0 for a broadcast axis."""
    pairs = zip(shape, byte_strides, strict=True)
    strides = [stride // itemsize * (length > 1) for length, stride in pairs]
    return list(map(np.int32, [0] * (_AXIS_COUNT - len(shape)) + strides))


def is_indexable(shape: Shape, byte_strides: Sequence[int], itemsize: int) -> bool:
    """Whether an array is not empty, and a kernel's 32-bit indices reach all of it."""
    steps = [step * (length > 1) for length, step in zip(shape, byte_strides, strict=True)]
    extent = sum((length - 1) * step for length, step in zip(shape, steps, strict=True))
    is_short = extent // itemsize < MAX_ELEMENTS and all(0 <= x <= MAX_ELEMENTS for x in steps)
    return len(shape) <= _AXIS_COUNT and all(shape) and is_short


def infer_shapes(trace: Trace, layouts: Sequence[Layout]) -> dict[Node, Shape]:
    pairs = zip(trace.parameters, layouts, strict=True)
    shapes = {node: layout[0] if layout else () for node, layout in pairs}
    for node in trace.nodes:
        operands = [shapes[operand] for operand in node.operands]
        if node.operation == "matmul":
            left, right = operands
            if left[-1] != right[-2]:
                raise ValueError(f"the shapes {left} and {right} of a product do not match")
            shapes[node] = (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
        elif node.operation in REDUCTIONS:
            shapes[node] = (*operands[0][:-1], 1)
        elif not node.is_parameter:
            shapes[node] = np.broadcast_shapes(*operands)
    return shapes


def render_source(trace: Trace, launch: Launch) -> str:
    if isinstance(launch.variant, TileShape):
        return RowTileRenderer(trace, launch.variant).render_source()
    return ElementwiseRenderer(trace, launch.variant, launch.threads).render_source()


def plan_launch(trace: Trace, shapes: dict[Node, Shape], variant: Any) -> Launch | None:
    """Return None if no generated kernel supports the shapes, or if cuBLAS is faster.

    A `variant` other than None selects the kernel.
    """
    if any(len(x) > _AXIS_COUNT or not 0 < prod(x) <= MAX_ELEMENTS for x in shapes.values()):
        return None
    return (_plan_tiles if trace.products else _plan_elementwise)(trace, shapes, variant)


def _choose_lanes(columns: int) -> int:
    """A row is reduced by one thread, by one warp or by a block of WARP_SIZE warps."""
    return next((n for n in (1, WARP_SIZE) if columns <= WARP_SIZE * n), WARP_SIZE**2)


def _plan_elementwise(trace: Trace, shapes: dict[Node, Shape], variant: Any) -> Launch | None:
    sizes = np.broadcast_shapes((1,) * _AXIS_COUNT, *shapes.values())
    reduced = [shapes[node.operands[0]] for node in trace.nodes if node.operation in REDUCTIONS]
    columns = sizes[-1]
    if (
        (reduced and columns > estimates.MAX_REDUCED_COLUMNS)
        or any(shape[-1] != columns for shape in reduced)
        or any(prod(shapes[node]) != prod(sizes) for node in trace.updates)
    ):
        return None
    lanes = variant or (_choose_lanes(columns) if reduced else 0)
    threads = max(THREADS_PER_BLOCK, lanes)
    grid = (-(-prod(sizes[:-1]) * (lanes or columns) // threads),)
    if grid[0] * threads > MAX_ELEMENTS:
        return None
    return Launch(lanes, grid, threads, list(map(np.uint32, sizes)))


def _plan_tiles(trace: Trace, shapes: dict[Node, Shape], variant: Any) -> Launch | None:
    staged, dtype = list_staged_nodes(trace), trace.products[0].dtype
    *members, rows, _ = shapes[trace.products[-1]]
    member_count = prod(members)
    sizes = [(rows, *shapes[node.operands[1]][-2:]) for node in trace.products]
    if (
        trace.updates
        or member_count > MAX_GRID_HEIGHT
        or len(trace.parameters) + len(trace.outputs) > _MAX_KERNEL_ARRAYS
        or any(node.dtype != dtype for node in staged)
        or not all(node.operands[1].is_parameter for node in trace.products)
        or not (variant or tuning.is_row_kernel_faster(sizes, member_count))
    ):
        return None
    widths = [shapes[node][-1] for node in staged]
    for tile in [variant] if variant else tuning.list_tile_shapes(rows * member_count):
        column_bytes = tile.rows * dtype.itemsize
        columns = min(
            sum(widths) + tile.span * (tile.threads + SCRATCH_PADDING),
            MAX_SHARED_BYTES // column_bytes,
        )
        if columns - sum(widths) >= tile.span * (tile.threads // 2 + SCRATCH_PADDING):
            arguments = [rows, columns, *widths, *[shapes[node][-1] for node in trace.outputs]]
            grid = -(-rows // tile.rows), member_count
            shared_bytes = columns * column_bytes
            return Launch(tile, grid, tile.threads, list(map(np.int32, arguments)), shared_bytes)
    return None
