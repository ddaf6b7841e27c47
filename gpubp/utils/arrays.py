"""Type aliases and utilities for Array API arrays."""

from collections.abc import Callable, Sequence
from typing import Any

from array_api_compat import array_namespace, device, is_numpy_array

type Array = Any
type Namespace = Any
type DType = Any
type Function = Callable[..., Any]
# Maps function(xp, *arguments) to an equivalent fused kernel, where the backend supports it. The
# function must be elementwise, except for sums and maxima along the last axis with keepdims=True.
type Fuse = Callable[[Function], Function]


def get_namespace(array: Array) -> Namespace:
    """Return the Array API namespace of `array`. NumPy's own loads faster than its wrapper."""
    return array.__array_namespace__() if is_numpy_array(array) else array_namespace(array)


def asarray_like(xp: Namespace, values: Any, template: Array) -> Array:
    """Return `values` as an array with the dtype and device of `template`."""
    return xp.asarray(values, dtype=template.dtype, device=device(template))


def make_zeros(xp: Namespace, shape: int | tuple[int, ...], template: Array) -> Array:
    """Return zeros of `shape` with the dtype and device of `template`."""
    return xp.zeros(shape, dtype=template.dtype, device=device(template))


def assign_at(array: Array, index: Any, values: Array | float) -> Array:
    """Set array[index], in place where the library allows it, and return the array."""
    if hasattr(array, "at"):  # JAX arrays are immutable
        return array.at[index].set(values)
    array[index] = values
    return array


def matmul_like(xp: Namespace, a: Array, b: Array, template: Array) -> Array:
    """Return a @ b, in the memory order of `template` if the backend supports that."""
    return xp.matmul_like(a, b, template) if hasattr(xp, "matmul_like") else xp.matmul(a, b)


def put_row(xp: Namespace, matrix: Array, row_index: Array, row: Array) -> Array:
    """Set matrix[row_index[0]] = row. A backend does so without reading the index on the host."""
    if hasattr(xp, "put_row"):
        return xp.put_row(matrix, row_index, row)
    return assign_at(matrix, (int(row_index[0]), ...), row)


def subtract(xp: Namespace, a: Array, b: Array) -> Array:
    """Return a - b. When fused, one kernel handles every shape and memory order."""
    return a - b


def skip_fusion(function: Function) -> Function:
    """Return `function` unchanged: the `Fuse` of a library without kernel fusion."""
    return function


def repeat_step(step: Function, arrays: Sequence[Array], times: int) -> Sequence[Array]:
    """Call `step` `times` times, passing its results back as its leading arguments."""
    results: Sequence[Array] = ()
    for _ in range(times):
        results = step(*results, *arrays[len(results) :])
    return results
