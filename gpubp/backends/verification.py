"""Verification of generated code and recorded steps against the reference implementation."""

from collections.abc import Sequence
from itertools import count
from math import sqrt
from typing import Any

import numpy as np

from gpubp.backends.codegen.ir import Trace, map_leaves, split_arguments
from gpubp.backends.host import to_numpy
from gpubp.utils.arrays import Array, Function

_SAMPLE_LENGTH = 45  # of an axis: more than a warp, and no multiple of one
_MAX_SAMPLE_INTEGER = 1000


def _is_close(actual: Array, expected: Array) -> bool:
    if actual.dtype != expected.dtype or actual.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return bool(np.array_equal(actual, expected))
    norm = np.abs(expected).sum(dtype=float)
    if not np.isfinite(norm):  # nothing can be compared, and the caller detects the overflow
        return True
    limits = np.finfo(expected.dtype)
    # Half of the digits must agree. A GPU flushes subnormal numbers to zero.
    tolerance = limits.eps**0.5 * norm + expected.size * limits.smallest_normal
    return bool(np.abs(actual - expected).sum(dtype=float) <= tolerance)


@np.errstate(all="ignore")
def verify_against_reference(results: Sequence[Array], reference: Sequence[Array]) -> None:
    """Raise ArithmeticError unless the arrays are equal up to rounding."""
    for actual, expected in zip(results, reference, strict=True):
        if not _is_close(to_numpy(actual), to_numpy(expected)):
            raise ArithmeticError("its first result differs from the reference implementation's")


def _make_samples(trace: Trace, arguments: Sequence[Any]) -> Any:
    """Return small random arguments on the host. All but the weights are positive."""
    rng, indices = np.random.default_rng(0), count()

    def make_sample(value: Any) -> Any:
        if not split_arguments([value])[1]:
            return value
        is_weights = next(indices) in trace.weight_indices
        if not hasattr(value, "dtype"):
            return value
        if is_weights:
            return (rng.standard_normal(value.shape) / sqrt(value.shape[-2])).astype(value.dtype)
        # The columns of a product's left operand must still match the weights.
        kept_axes = 1 if trace.products else 0
        shape = [
            length if axis >= value.ndim - kept_axes else min(length, _SAMPLE_LENGTH)
            for axis, length in enumerate(value.shape)
        ]
        high = 1 if value.dtype.kind == "f" else _MAX_SAMPLE_INTEGER
        return rng.uniform(0.1, high, shape).astype(value.dtype)

    return map_leaves(make_sample, arguments)


def _list_arrays(tree: Any) -> list[Array]:
    return [value for value in split_arguments(tree)[1] if hasattr(value, "dtype")]


@np.errstate(all="ignore")
def verify_generated_code(
    trace: Trace, generated: Function, arguments: Sequence[Any], to_device: Function
) -> None:
    """Compare generated(*samples) with the traced function on NumPy, for random samples."""
    on_host = _make_samples(trace, arguments)
    on_device = map_leaves(lambda x: to_device(x.copy()) if type(x) is np.ndarray else x, on_host)
    actual = _list_arrays([generated(*on_device), on_device])
    verify_against_reference(actual, _list_arrays([trace.function(np, *on_host), on_host]))
