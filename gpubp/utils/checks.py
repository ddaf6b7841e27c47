"""Argument validation. Each function raises a ValueError that names the parameter and the value."""

import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from math import isfinite
from numbers import Integral, Real
from typing import Any

from gpubp.utils.arrays import Array, Function, Namespace

_BLOCK_VALUES = 1 << 18  # checked at a time, so that the boolean mask stays in the cache
_SUM_TOLERANCE = 1e-4  # for the sum of float32 probabilities


def check_name(parameter: str, name: Any, choices: Collection[str]) -> None:
    """Require `name` to be one of the allowed strings."""
    if not isinstance(name, str) or name not in choices:
        raise ValueError(f"unknown {parameter} {name!r}; use one of {', '.join(choices)}")


def check_boolean(name: str, value: Any) -> bool:
    """Return `value` as a bool. Only True, False, 1 and 0 are accepted, since "no" is truthy."""
    if isinstance(value, Collection) or value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, which must be an integer and not below the minimum."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def check_number(
    name: str, value: Any, positive: bool = False, below: float | None = None
) -> float:
    """Return a finite, non-negative `value` as a Python float, which does not promote float32."""
    number = float(value) if isinstance(value, Real) else -1.0
    if not isfinite(number) or number < 0 or (positive and number == 0):
        expected = "above 0" if positive else "of at least 0"
        raise ValueError(f"{name} must be a finite number {expected}, not {reprlib.repr(value)}")
    if below is not None and number >= below:
        raise ValueError(f"{name} must be below {below:g}, not {value!r}")
    return number


def check_layers(layers: Any) -> tuple[int, ...]:
    """Return `layers` as a tuple of at least two positive integers."""
    if not isinstance(layers, Collection) or isinstance(layers, str) or len(layers) < 2:
        raise ValueError(f"layers must list at least the input and output sizes, not {layers!r}")
    return tuple(check_count(f"layers[{i}]", size) for i, size in enumerate(layers))


def check_vector(params: Array, length: int, layers: Sequence[int]) -> None:
    """Require `params` to have shape (length,), as `layers` implies."""
    if tuple(params.shape) != (length,):
        raise ValueError(
            f"params has shape {tuple(params.shape)}, but layers {tuple(layers)} need a vector "
            f"of {length} numbers"
        )


def check_shapes(layers: Sequence[int], X: Sequence[int], Y: Sequence[int]) -> None:
    """Require the shapes X and Y to be (row_count, layers[0]) and (row_count, layers[-1])."""
    if len(X) != 2:
        raise ValueError(f"X must be a matrix with a row per example, but has shape {tuple(X)}")
    if X[1] != layers[0]:
        hint = "; omit the column of ones" if X[1] == layers[0] + 1 else ""
        raise ValueError(f"X has {X[1]} columns, but the input layer has {layers[0]} units{hint}")
    if len(Y) != 2 or Y[1] != layers[-1]:
        raise ValueError(
            f"Y has shape {tuple(Y)}, but the output layer has {layers[-1]} units and needs a "
            "column for each; gpubp.one_hot makes them from labels"
        )
    if Y[0] != X[0]:
        raise ValueError(f"X has {X[0]} rows, but Y has {Y[0]}")


def check_same_index(arguments: Mapping[str, Any]) -> None:
    """Require equal row labels of all `arguments` that have them, as pandas objects do.

    Unequal labels are not aligned, because a default index may or may not identify the rows.
    """
    members = dict(arguments)
    for name, value in arguments.items():
        if type(value) is dict:
            members |= {f"{name}[{key!r}]": column for key, column in value.items()}
    indexed = [
        (name, value.index)
        for name, value in members.items()
        if hasattr(getattr(value, "index", None), "is_unique")
    ]
    for (first, first_index), (second, second_index) in pairwise(indexed):
        if len(first_index) == len(second_index) and not first_index.equals(second_index):
            raise ValueError(
                f"{first} and {second} have different indices; match the rows by label with "
                f"{second}.loc[{first}.index], or by position with {second}.to_numpy()"
            )


def check_not_empty(row_count: int) -> None:
    """Require X to have at least one row."""
    if row_count == 0:
        raise ValueError("X is empty: it has no rows")


def check_real(xp: Namespace, name: str, array: Array) -> None:
    """Require a boolean, integer or real floating dtype."""
    kind = getattr(array.dtype, "kind", None)  # NumPy's isdtype rejects string and object dtypes
    is_real = kind in "biuf" if kind else not xp.isdtype(array.dtype, "complex floating")
    if not is_real:
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")


def _iterate_blocks(array: Array) -> Iterator[tuple[int, Array]]:
    row_count, block_rows = array.shape[0], max(1, _BLOCK_VALUES // max((*array.shape[1:], 1)))
    for start in range(0, row_count, block_rows):
        yield start, array[start : min(start + block_rows, row_count), ...]


def _require_all(
    xp: Namespace,
    name: str,
    array: Array,
    predicate: Function,
    message_suffix: str,
    first_row: int = 0,
) -> None:
    """Raise for the first element that fails `predicate`, checking one block at a time."""
    for start, block in _iterate_blocks(array):
        is_valid = predicate(block)
        if not xp.all(is_valid):
            index = [int(indices[0]) for indices in xp.nonzero(~is_valid)]
            value = float(block[tuple(index)])
            index[0] += first_row + start
            raise ValueError(f"{name}{index} is {value:g}{message_suffix}")


def check_finite(xp: Namespace, name: str, array: Array, first_row: int = 0) -> None:
    """Reject NaN and infinity. `first_row` offsets the row index in the message."""
    if xp.isdtype(array.dtype, "real floating"):
        _require_all(
            xp, name, array, xp.isfinite, ", but NaN and infinity are not allowed", first_row
        )


def check_targets(xp: Namespace, Y: Array, loss: str) -> None:
    """Require targets for which the loss has a minimum and the derivative h - Y."""
    if loss == "squared":
        check_finite(xp, "Y", Y)
    elif loss == "poisson" and Y.dtype != xp.bool:
        check_finite(xp, "Y", Y)
        message_suffix = ", but the poisson loss needs targets of at least 0"
        _require_all(xp, "Y", Y, lambda block: block >= 0, message_suffix)
    elif Y.dtype != xp.bool:  # NaN fails this test too
        message_suffix = f", but the {loss} loss needs targets from 0 to 1; see gpubp.one_hot"
        _require_all(xp, "Y", Y, lambda block: (block >= 0) & (block <= 1), message_suffix)
    if loss == "softmax":
        for start, block in _iterate_blocks(Y):
            sums = xp.sum(xp.astype(block, xp.float32), axis=1)
            is_invalid = xp.abs(sums - 1) > _SUM_TOLERANCE
            if xp.any(is_invalid):
                row = int(xp.nonzero(is_invalid)[0][0])
                raise ValueError(
                    f"row {start + row} of Y sums to {float(sums[row]):g}, but the softmax loss "
                    "needs each to sum to 1; the logistic loss allows several labels or none"
                )


def check_weights(xp: Namespace, weights: Array, row_count: int) -> None:
    """Require finite, non-negative sample weights of shape (row_count,)."""
    if tuple(weights.shape) != (row_count,):
        raise ValueError(
            f"sample_weight has shape {tuple(weights.shape)}, but X has {row_count} rows"
        )
    check_finite(xp, "sample_weight", weights)
    _require_all(
        xp, "sample_weight", weights, lambda block: block >= 0, ", but none may be negative"
    )


def check_total_weight(m: float) -> None:
    """Require a nonzero total sample weight `m`."""
    if m == 0:
        raise ValueError("sample_weight is zero for every row")


def check_no_overflow(xp: Namespace, *results: Array) -> None:
    """Require finite results, given that they were computed from finite inputs."""
    if not all(xp.all(xp.isfinite(result)) for result in results):
        raise ValueError(
            f"the network's values overflow {results[0].dtype}; scale the data or the parameters "
            "down"
        )
